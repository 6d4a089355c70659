/* What a model remembers of its sequences: the paged KV cache, and slots of recurrent state.
 *
 * A page number means the same tokens in every layer of one kind, with a window or without. But
 * each layer has its own pages, of its own size. A slot holds all the layers' states of one
 * sequence, side by side. */
#ifndef ISB_MODEL_CACHE_H
#define ISB_MODEL_CACHE_H

#include "model/network.h"

/* Of one layer, in one pass. */
typedef struct isb_layer_cache {
    isb_page_kind kind;
    size_t page_bytes;
    size_t pages_offset; /* its pages begin at n_pages times this */
    size_t slot_offset;
} isb_layer_cache;

typedef struct isb_page_memory {
    int32_t n_pages;
    size_t page_bytes; /* of all the kind's layers together */
    void *data;        /* on the device */
} isb_page_memory;

typedef struct isb_cache {
    isb_runner *runner;
    isb_layer_cache *layers; /* [pass][layer] */
    size_t n_layers;
    isb_page_memory pools[ISB_PAGE_KINDS];
    size_t slot_bytes; /* of all layers together */
    int32_t n_slots;
    void *slots; /* on the device */
} isb_cache;

/* Release it whether or not this succeeds, and before the runner. */
isb_status isb_cache_init(isb_cache *cache, const isb_network *network, isb_runner *runner,
                          int32_t n_pages, int32_t n_window_pages, int32_t n_slots, isb_error *err);
void isb_cache_release(isb_cache *cache);

/* Gives the pass the pages and the state of the layer at this index. */
void isb_cache_lend(const isb_cache *cache, size_t index, isb_pass *pass);

void isb_cache_copy_slot(const isb_cache *cache, int32_t to, int32_t from);
void isb_cache_copy_page(const isb_cache *cache, isb_page_kind kind, int32_t to, int32_t from);

/* Where memory is committed lazily, these give it back to the system. */
void isb_cache_discard_pages(const isb_cache *cache, isb_page_kind kind, int32_t first_page);
void isb_cache_discard_slot(const isb_cache *cache, int32_t slot);

/* Fills with NaN the pages and slots that the step is the first to write. */
void isb_cache_poison(const isb_cache *cache, const isb_step *step);

#endif
