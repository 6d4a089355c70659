#include "model/cache.h"

#include "base/memory.h"

#include <stdlib.h>

static isb_status lay_out(isb_cache *cache, const isb_network *network, isb_error *err)
{
    cache->layers =
        calloc((size_t)network->n_passes * (size_t)network->n_layers, sizeof *cache->layers);
    if (!cache->layers)
        return isb_fail_memory(err);
    for (int32_t pass = 0; pass < network->n_passes; pass++) {
        for (const isb_layer *layer = network->first_layer; layer; layer = layer->next) {
            isb_needs needs = {.limits = &(isb_runner_limits){0}};
            ISB_TRY(layer->kind->measure(layer, cache->runner->device, &needs, err));
            isb_page_kind kind = isb_page_kind_of(needs.window);
            cache->layers[cache->n_layers++] = (isb_layer_cache){
                kind, needs.page_bytes, cache->pools[kind].page_bytes, cache->slot_bytes};
            cache->pools[kind].page_bytes += needs.page_bytes;
            cache->slot_bytes += needs.slot_bytes;
        }
    }
    return ISB_OK;
}

isb_status isb_cache_init(isb_cache *cache, const isb_network *network, isb_runner *runner,
                          int32_t n_pages, int32_t n_window_pages, int32_t n_slots, isb_error *err)
{
    *cache = (isb_cache){.runner = runner,
                         .pools = {{.n_pages = n_pages}, {.n_pages = n_window_pages}},
                         .n_slots = n_slots};
    ISB_TRY(lay_out(cache, network, err));
    for (isb_page_memory *pool = cache->pools; pool < cache->pools + ISB_PAGE_KINDS; pool++)
        ISB_TRY(isb_device_allocate(runner->device, (size_t)pool->n_pages * pool->page_bytes,
                                    "a cache of cache_tokens", &pool->data, err));
    return isb_device_allocate(runner->device, (size_t)n_slots * cache->slot_bytes,
                               "a sequence's state", &cache->slots, err);
}

void isb_cache_release(isb_cache *cache)
{
    if (!cache->runner)
        return;
    const isb_device *device = cache->runner->device;
    for (isb_page_memory *pool = cache->pools; pool < cache->pools + ISB_PAGE_KINDS; pool++)
        device->ops->release(device, pool->data, (size_t)pool->n_pages * pool->page_bytes);
    device->ops->release(device, cache->slots, (size_t)cache->n_slots * cache->slot_bytes);
    free(cache->layers);
}

static const isb_backend *ops_of(const isb_cache *cache)
{
    return cache->runner->device->ops;
}

static char *page_memory(const isb_cache *cache, const isb_layer_cache *layer, int32_t page)
{
    const isb_page_memory *pool = &cache->pools[layer->kind];
    return (char *)pool->data + (size_t)pool->n_pages * layer->pages_offset +
           (size_t)page * layer->page_bytes;
}

static char *slot_memory(const isb_cache *cache, int32_t slot)
{
    return (char *)cache->slots + (size_t)slot * cache->slot_bytes;
}

void isb_cache_lend(const isb_cache *cache, size_t index, isb_pass *pass)
{
    const isb_layer_cache *layer = &cache->layers[index];
    pass->pages = cache->pools[layer->kind].data ? page_memory(cache, layer, 0) : NULL;
    if (cache->slots)
        pass->state = (isb_state){slot_memory(cache, 0) + layer->slot_offset, cache->n_slots,
                                  cache->slot_bytes};
}

void isb_cache_copy_slot(const isb_cache *cache, int32_t to, int32_t from)
{
    if (to != from)
        ops_of(cache)->copy(cache->runner, slot_memory(cache, to), slot_memory(cache, from),
                            cache->slot_bytes);
}

void isb_cache_copy_page(const isb_cache *cache, isb_page_kind kind, int32_t to, int32_t from)
{
    for (const isb_layer_cache *at = cache->layers; at < cache->layers + cache->n_layers; at++)
        if (at->kind == kind && at->page_bytes > 0)
            ops_of(cache)->copy(cache->runner, page_memory(cache, at, to),
                                page_memory(cache, at, from), at->page_bytes);
}

void isb_cache_discard_pages(const isb_cache *cache, isb_page_kind kind, int32_t first_page)
{
    for (const isb_layer_cache *at = cache->layers; at < cache->layers + cache->n_layers; at++)
        if (at->kind == kind && at->page_bytes > 0)
            ops_of(cache)->discard(page_memory(cache, at, first_page),
                                   (size_t)(cache->pools[kind].n_pages - first_page) *
                                       at->page_bytes);
}

void isb_cache_discard_slot(const isb_cache *cache, int32_t slot)
{
    ops_of(cache)->discard(slot_memory(cache, slot), cache->slot_bytes);
}

static void poison_page(const isb_cache *cache, isb_page_kind kind, int32_t page)
{
    for (const isb_layer_cache *at = cache->layers; at < cache->layers + cache->n_layers; at++)
        if (at->kind == kind && at->page_bytes > 0)
            ops_of(cache)->poison(cache->runner, page_memory(cache, at, page), at->page_bytes);
}

void isb_cache_poison(const isb_cache *cache, const isb_step *step)
{
    int32_t page_tokens = cache->runner->device->page_tokens;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t start = step->start_positions[seq];
        int32_t end = start + step->cu_seqlens[seq + 1] - step->cu_seqlens[seq];
        if (step->slots && start == 0)
            ops_of(cache)->poison(cache->runner, slot_memory(cache, step->slots[seq]),
                                  cache->slot_bytes);
        for (int32_t i = ISB_CEIL_DIV(start, page_tokens); i * page_tokens < end; i++)
            for (isb_page_kind kind = 0; kind < ISB_PAGE_KINDS; kind++)
                poison_page(cache, kind, isb_page_table(step, kind, seq)[i]);
    }
}
