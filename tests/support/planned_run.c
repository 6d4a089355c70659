/* Lays a planned_case out on the device, and runs it through the public header. */
#include "support/planned_case.h"

#include <math.h>
#include <stdlib.h>

enum {
    GAP = 8,
    SPARE_PAGES = 3
};

/* A buffer on the host. */
typedef struct staged {
    isb_head_rows rows;
    int32_t n_heads, width;
    size_t n_values;
    float *values;
} staged;

static staged stage(planned_layout layout, int32_t n_pages, int32_t n_tokens, int32_t n_heads,
                    int32_t width)
{
    int64_t gap = layout.gaps ? GAP : 0;
    int64_t inner = width + gap;
    int64_t outer = inner * ISB_MAX(layout.heads_first ? n_tokens : n_heads, 1) + gap;
    int64_t page = outer * (layout.heads_first ? n_heads : n_tokens) + gap;
    size_t n_values = (size_t)(n_pages * page);
    isb_head_rows rows = {NULL, layout.heads_first ? outer : inner,
                          layout.heads_first ? inner : outer, page};
    return (staged){rows, n_heads, width, n_values, host_nans(n_values)};
}

static void place_token(staged *to, int64_t page, int64_t token, const float *from, int64_t row)
{
    for (int64_t head = 0; head < to->n_heads; head++)
        memcpy(to->values + page * to->rows.page_stride + token * to->rows.token_stride +
                   head * to->rows.head_stride,
               from + (row * to->n_heads + head) * to->width, (size_t)to->width * sizeof(float));
}

/* Frees the staged values. A dense buffer is given no strides. */
static isb_head_rows upload(ops_rig *on, isb_element element, planned_layout layout, staged from,
                            int64_t n_earlier_pages)
{
    size_t n_skipped = (size_t)(n_earlier_pages * from.rows.page_stride);
    size_t value_bytes = isb_element_bytes(element);
    char *data = rig_allocate(&on->rig, ISB_MAX((n_skipped + from.n_values) * value_bytes, 1));
    ops_write(on, element, data + n_skipped * value_bytes, from.values, from.n_values);
    free(from.values);
    isb_head_rows rows = layout.gaps || layout.heads_first ? from.rows : (isb_head_rows){0};
    rows.data = data;
    return rows;
}

/* Shuffled, with a few that nobody uses. Returns how many there are. */
static int32_t deal_pages(const planned_case *c, planned_buffers *buffers)
{
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++)
        buffers->page_indptr[seq + 1] =
            buffers->page_indptr[seq] +
            ISB_CEIL_DIV(c->spec.n_keys[seq], buffers->layout.page_tokens);
    int32_t n_pages = buffers->page_indptr[c->spec.n_seqs] + SPARE_PAGES;
    buffers->pages = host_array((size_t)n_pages, sizeof *buffers->pages);
    uint64_t state = c->spec.seed;
    for (int32_t i = 0; i < n_pages; i++) {
        int32_t other = random_below(&state, i + 1);
        buffers->pages[i] = buffers->pages[other];
        buffers->pages[other] = buffers->layout.first_page + i;
    }
    return n_pages;
}

static void load_keys(ops_rig *on, const planned_case *c, planned_buffers *buffers)
{
    planned_layout layout = buffers->layout;
    planned_heads heads = c->spec.heads;
    int32_t page_tokens = layout.page_tokens;
    int32_t n_pages = page_tokens ? deal_pages(c, buffers) : 1;
    int32_t n_tokens =
        page_tokens ? page_tokens : c->first_key[c->spec.n_seqs] + 2 * layout.n_padding;
    staged k = stage(layout, n_pages, n_tokens, heads.n_kv, heads.qk);
    staged v = stage(layout, n_pages, n_tokens, heads.n_kv, heads.vo);
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        for (int32_t key = 0; key < c->spec.n_keys[seq]; key++) {
            int32_t row = c->first_key[seq] + key;
            int32_t page = page_tokens
                               ? buffers->pages[buffers->page_indptr[seq] + key / page_tokens] -
                                     layout.first_page
                               : 0;
            int32_t token = page_tokens ? key % page_tokens : layout.n_padding + row;
            place_token(&k, page, token, c->k, row);
            place_token(&v, page, token, c->v, row);
        }
    }
    buffers->call.n_keys = page_tokens ? layout.first_page + n_pages : n_tokens;
    buffers->call.k = upload(on, c->spec.element, layout, k, layout.first_page);
    buffers->call.v = upload(on, c->spec.element, layout, v, layout.first_page);
}

planned_buffers planned_load(ops_rig *on, const planned_case *c, planned_layout layout)
{
    planned_heads heads = c->spec.heads;
    int32_t n_queries = c->first_query[c->spec.n_seqs];
    int32_t n_rows = n_queries + 2 * layout.n_padding;
    planned_buffers buffers = {
        .layout = layout,
        .call = {sizeof buffers.call, c->spec.element, n_rows, .stream = on->stream},
        .n_earlier_blocks = on->rig.n_blocks};
    staged q = stage(layout, 1, n_rows, heads.n_qo, heads.qk);
    for (int32_t row = 0; row < n_queries; row++)
        place_token(&q, 0, layout.n_padding + row, c->q, row);
    buffers.call.q = upload(on, c->spec.element, layout, q, 0);
    load_keys(on, c, &buffers);

    staged out = stage(layout, 1, n_rows, heads.n_qo, heads.vo);
    buffers.out_strides = out.rows;
    buffers.n_out_values = out.n_values;
    buffers.call.out = upload(on, c->spec.element, layout, out, 0);
    buffers.call.lse = rig_allocate(&on->rig, ((size_t)n_rows * heads.n_qo + 1) * sizeof(float));
    return buffers;
}

void planned_unload(ops_rig *on, planned_buffers *buffers)
{
    rig_rewind(&on->rig, buffers->n_earlier_blocks);
    free(buffers->pages);
}

/* The spare bits of each sequence's last byte are set. */
static int64_t pack_mask(const planned_case *c, uint8_t *bits)
{
    int64_t n_bytes = 0;
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        int64_t n_pairs = c->first_pair[seq + 1] - c->first_pair[seq];
        for (int64_t i = 0; i < ISB_ROUND_UP(n_pairs, 8); i++)
            if (i >= n_pairs || c->mask[c->first_pair[seq] + i])
                bits[n_bytes + i / 8] |= (uint8_t)(1U << i % 8);
        n_bytes += ISB_CEIL_DIV(n_pairs, 8);
    }
    return n_bytes;
}

isb_attention_plan *planned_plan(ops_rig *on, const planned_case *c, const planned_buffers *buffers)
{
    const planned_spec *spec = &c->spec;
    int32_t qo_indptr[PLANNED_MAX_SEQS + 1];
    int32_t kv_indptr[PLANNED_MAX_SEQS + 1];
    for (int32_t i = 0; i <= spec->n_seqs; i++) {
        qo_indptr[i] = c->first_query[i] + buffers->layout.n_padding;
        kv_indptr[i] = c->first_key[i] + buffers->layout.n_padding;
    }
    isb_attention_options options = {
        sizeof options,
        spec->n_seqs,
        spec->heads.n_qo,
        spec->heads.n_kv,
        spec->heads.qk,
        spec->heads.vo,
        qo_indptr,
        kv_indptr,
        .page_tokens = buffers->layout.page_tokens,
        .page_indptr = buffers->pages ? buffers->page_indptr : NULL,
        .pages = buffers->pages,
        .causal = spec->causal,
        .window = spec->window,
        .scale = spec->scale,
        .soft_cap = spec->soft_cap,
    };
    size_t n_pairs = c->mask ? (size_t)c->first_pair[spec->n_seqs] : 0;
    uint8_t *mask = host_array(n_pairs, 1);
    if (c->mask) {
        options.mask_packed = buffers->layout.packed_mask;
        options.mask_bytes = options.mask_packed ? pack_mask(c, mask) : (int64_t)n_pairs;
        options.mask = options.mask_packed ? mask : memcpy(mask, c->mask, n_pairs);
    }
    isb_attention_plan *plan = NULL;
    RIG_OK(isb_attention_plan_create(on->ops, &options, &plan, &err));
    /* The plan has its own copy. */
    explicit_bzero(mask, n_pairs);
    free(mask);
    return plan;
}

/* Moves a head's output and log-sum-exp to `to`, and leaves NaN. NULL: it is of no sequence. */
static bool take_head(float *to, float *out, float lse, size_t width)
{
    bool right = to || lse == -INFINITY;
    for (size_t i = 0; !to && i < width; i++)
        right &= isb_float_bits(out[i]) == 0;
    if (to) {
        memcpy(to, out, width * sizeof *out);
        to[width] = lse;
    }
    memset(out, 0xFF, width * sizeof *out);
    return right;
}

float *planned_call(ops_rig *on, const planned_case *c, const planned_buffers *buffers,
                    const isb_attention_plan *plan)
{
    planned_heads heads = c->spec.heads;
    int32_t n_queries = c->first_query[c->spec.n_seqs];
    int32_t n_padding = buffers->layout.n_padding;
    isb_attention_buffers call = buffers->call;
    call.n_queries = n_queries + 2 * n_padding;
    size_t n_out = buffers->layout.heads_first
                       ? buffers->n_out_values
                       : (size_t)(call.n_queries * buffers->out_strides.token_stride);
    size_t n_lse = (size_t)call.n_queries * (size_t)heads.n_qo;
    on->rig.ops->poison(on->runner, call.out.data, n_out * isb_element_bytes(call.element));
    on->rig.ops->poison(on->runner, call.lse, (n_lse + 1) * sizeof(float));
    RIG_OK(on->rig.ops->collect(on->runner, NULL, &err));
    RIG_OK(isb_attention_run(on->ops, plan, &call, &err));
    float *out = ops_read(on, call.element, call.out.data, n_out);
    float *lse = ops_read(on, ISB_F32, call.lse, n_lse + 1);

    float *result = host_array(planned_rows(c) * planned_columns(c), sizeof *result);
    float *next = result;
    for (size_t i = 0; i < n_lse; i++) {
        int64_t row = (int64_t)i / heads.n_qo;
        float *head = out + row * buffers->out_strides.token_stride +
                      (int64_t)i % heads.n_qo * buffers->out_strides.head_stride;
        bool real = row >= n_padding && row < n_padding + n_queries;
        if (!take_head(real ? next : NULL, head, lse[i], (size_t)heads.vo)) {
            planned_describe(c, buffers->layout);
            rig_give_up("query %d, of no sequence, is not zeros and -inf", (int)row);
        }
        next += real ? planned_columns(c) : 0;
    }
    for (size_t i = 0; i <= n_out; i++) {
        if (!isnan(i < n_out ? out[i] : lse[n_lse])) {
            planned_describe(c, buffers->layout);
            rig_give_up("value %zu of %zu, which is of no head, was written", i, n_out);
        }
    }
    free(out);
    free(lse);
    return result;
}

float *planned_run(ops_rig *on, const planned_case *c, planned_layout layout)
{
    planned_buffers buffers = planned_load(on, c, layout);
    isb_attention_plan *plan = planned_plan(on, c, &buffers);
    float *result = planned_call(on, c, &buffers, plan);
    isb_attention_plan_destroy(plan);
    planned_unload(on, &buffers);
    return result;
}
