/* Checks the options of attention, and hands them to the back end with any mask packed. */
#include "ops/attention_plan.h"

#include "backend/public_ops.h"
#include "base/memory.h"
#include "ops/heads.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static isb_status check_indptr(const char *name, const int32_t *indptr, int32_t n_seqs,
                               isb_error *err)
{
    if (!indptr)
        return isb_fail(err, ISB_INVALID, "%s is NULL", name);
    for (int32_t i = 0, least = 0; i <= n_seqs; least = indptr[i++])
        if (indptr[i] < least)
            return isb_fail(err, ISB_INVALID, "%s[%d] is %d, but must be at least %d", name, i,
                            indptr[i], least);
    return ISB_OK;
}

static isb_status check_factor(const char *name, float value, isb_error *err)
{
    if (value == 0 || (value >= FLT_MIN && value <= FLT_MAX))
        return ISB_OK;
    return isb_fail(err, ISB_INVALID, "%s is %g, but must be positive and finite, or 0", name,
                    (double)value);
}

static isb_status check_shapes(const isb_attention_options *options, isb_error *err)
{
    ISB_TRY(isb_check_count("n_seqs", options->n_seqs, 0, ISB_MAX_BATCH_SEQS, err));
    ISB_TRY(isb_check_count("n_qo_heads", options->n_qo_heads, 1, ISB_MAX_HEADS, err));
    if (options->n_kv_heads < 1 || options->n_qo_heads % options->n_kv_heads != 0)
        return isb_fail(err, ISB_INVALID, "n_kv_heads, %d, does not divide n_qo_heads, %d",
                        options->n_kv_heads, options->n_qo_heads);
    ISB_TRY(isb_check_count("head_dim_qk", options->head_dim_qk, 1, ISB_MAX_OPS_HEAD_WIDTH, err));
    ISB_TRY(isb_check_count("head_dim_vo", options->head_dim_vo, 1, ISB_MAX_OPS_HEAD_WIDTH, err));
    ISB_TRY(isb_check_count("page_tokens", options->page_tokens, 0, ISB_MAX_PAGE_TOKENS, err));
    ISB_TRY(isb_check_count("window", options->window, 0, INT32_MAX, err));
    ISB_TRY(check_factor("scale", options->scale, err));
    ISB_TRY(check_factor("soft_cap", options->soft_cap, err));
    ISB_TRY(check_indptr("qo_indptr", options->qo_indptr, options->n_seqs, err));
    return check_indptr("kv_indptr", options->kv_indptr, options->n_seqs, err);
}

/* Finds how many rows or pages the keys need. */
static isb_status measure_keys(const isb_attention_options *options, int64_t *n_needed,
                               isb_error *err)
{
    *n_needed = options->page_tokens ? 0 : options->kv_indptr[options->n_seqs];
    if (!options->page_tokens && (options->page_indptr || options->pages))
        return isb_fail(err, ISB_INVALID, "pages are given, but page_tokens is 0");
    if (!options->page_tokens)
        return ISB_OK;
    ISB_TRY(check_indptr("page_indptr", options->page_indptr, options->n_seqs, err));
    if (!options->pages && options->page_indptr[options->n_seqs] > 0)
        return isb_fail(err, ISB_INVALID, "pages is NULL");
    for (int32_t seq = 0; seq < options->n_seqs; seq++) {
        int32_t first = options->page_indptr[seq];
        int32_t n_listed = options->page_indptr[seq + 1] - first;
        int64_t n_keys = options->kv_indptr[seq + 1] - options->kv_indptr[seq];
        int32_t n_used = (int32_t)ISB_CEIL_DIV(n_keys, options->page_tokens);
        if (n_listed < n_used)
            return isb_fail(err, ISB_INVALID,
                            "sequence %d has %d pages, and its %" PRId64 " keys need %d", seq,
                            n_listed, n_keys, n_used);
        for (int32_t i = first; options->pages && i < first + n_used; i++) {
            if (options->pages[i] < 0)
                return isb_fail(err, ISB_INVALID, "pages[%d] is %d", i, options->pages[i]);
            *n_needed = ISB_MAX(*n_needed, (int64_t)options->pages[i] + 1);
        }
    }
    return ISB_OK;
}

static int64_t count_pairs(const isb_attention_options *options, int32_t seq)
{
    return (int64_t)(options->qo_indptr[seq + 1] - options->qo_indptr[seq]) *
           (options->kv_indptr[seq + 1] - options->kv_indptr[seq]);
}

static int64_t measure_mask(const isb_attention_options *options, bool packed)
{
    int64_t n_bytes = 0;
    for (int32_t seq = 0; seq < options->n_seqs; seq++)
        n_bytes += ISB_CEIL_DIV(count_pairs(options, seq), packed ? 8 : 1);
    return n_bytes;
}

static isb_status check_mask(const isb_attention_options *options, isb_error *err)
{
    if (!options->mask && options->mask_bytes != 0)
        return isb_fail(err, ISB_INVALID, "mask is NULL, and mask_bytes is %" PRId64,
                        options->mask_bytes);
    int64_t n_needed = measure_mask(options, options->mask_packed);
    if (options->mask && options->mask_bytes != n_needed)
        return isb_fail(err, ISB_INVALID,
                        "the mask has %" PRId64 " bytes, and these lengths need %" PRId64 " as %s",
                        options->mask_bytes, n_needed,
                        options->mask_packed ? "packed bits" : "booleans");
    return ISB_OK;
}

/* The sum carries into the top bit of each byte that is not zero, and the product gathers
 * those bits in the top byte. */
static uint8_t pack_eight(uint64_t booleans)
{
    const uint64_t low_bits = 0x7F7F7F7F7F7F7F7FU;
    uint64_t ones = ((((booleans & low_bits) + low_bits) | booleans) & ~low_bits) >> 7;
    return (uint8_t)(ones * 0x0102040810204080U >> 56);
}

static void pack_mask(const isb_attention_options *options, uint8_t *bits)
{
    const uint8_t *booleans = options->mask;
    for (int32_t seq = 0; seq < options->n_seqs; seq++) {
        const uint8_t *end = booleans + count_pairs(options, seq);
        uint64_t word = 0;
        for (; end - booleans >= 8; booleans += 8) {
            memcpy(&word, booleans, sizeof word);
            *bits++ = pack_eight(word);
        }
        if (booleans < end) {
            word = 0;
            memcpy(&word, booleans, (size_t)(end - booleans));
            *bits++ = pack_eight(word);
        }
        booleans = end;
    }
}

static isb_status hand_over(isb_attention_plan *plan, isb_attention_options options, isb_error *err)
{
    uint8_t *bits = NULL;
    if (options.mask && !options.mask_packed) {
        options.mask_bytes = measure_mask(&options, true);
        bits = malloc((size_t)options.mask_bytes + 1);
        if (!bits)
            return isb_fail_memory(err);
        pack_mask(&options, bits);
        options.mask = bits;
    }
    options.mask_packed = options.mask != NULL;
    options.causal = options.causal && !options.mask;
    if (options.scale == 0)
        options.scale = (float)(1 / sqrt(options.head_dim_qk));
    isb_status status =
        plan->device->ops->public_ops->plan_create(plan->device, &options, &plan->kept, err);
    free(bits);
    return status;
}

isb_status isb_attention_plan_create(const isb_ops *ops, const isb_attention_options *options,
                                     isb_attention_plan **out, isb_error *err)
{
    *out = NULL;
    isb_attention_options chosen;
    int64_t n_keys = 0;
    ISB_TRY(isb_read_arguments(&chosen, sizeof chosen, options, "isb_attention_options", err));
    ISB_TRY(check_shapes(&chosen, err));
    ISB_TRY(measure_keys(&chosen, &n_keys, err));
    ISB_TRY(check_mask(&chosen, err));

    isb_attention_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return isb_fail_memory(err);
    *plan = (isb_attention_plan){
        .device = ops->device,
        .n_qo_heads = chosen.n_qo_heads,
        .n_kv_heads = chosen.n_kv_heads,
        .head_dim_qk = chosen.head_dim_qk,
        .head_dim_vo = chosen.head_dim_vo,
        .page_tokens = chosen.page_tokens,
        .n_queries = chosen.qo_indptr[chosen.n_seqs],
        .n_keys = n_keys,
    };
    isb_status status = hand_over(plan, chosen, err);
    if (status == ISB_OK)
        *out = plan;
    else
        isb_attention_plan_destroy(plan);
    return status;
}

void isb_attention_plan_destroy(isb_attention_plan *plan)
{
    if (plan)
        plan->device->ops->public_ops->plan_destroy(plan->device, plan->kept);
    free(plan);
}
