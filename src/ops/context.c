#include "ops/context.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    MAX_TOKENS = 1 << 30,
    SLOT_ALIGNMENT = 64
};

isb_status isb_ops_init(isb_ops *ops, const char *device, const char *isa, isb_element dtype,
                        isb_runner_limits limits, isb_error *err)
{
    limits.max_seqs = ISB_MAX_BATCH_SEQS;
    limits.max_state_width = ISB_MAX_STATE_WIDTH;
    ISB_TRY(isb_device_open(device, isa, dtype, &ops->device, err));
    return ops->device->ops->runner_create(ops->device, &limits, &ops->runner, err);
}

void isb_ops_release(isb_ops *ops)
{
    if (ops->runner)
        ops->device->ops->runner_destroy(ops->runner);
    if (ops->device)
        ops->device->ops->close(ops->device);
}

isb_status isb_ops_create(const isb_ops_options *options, isb_ops **out, isb_error *err)
{
    *out = NULL;
    isb_ops_options chosen = {0};
    ISB_TRY(isb_read_sized(&chosen, sizeof chosen, options, "isb_ops_options", err));
    ISB_TRY(isb_check_count("threads", chosen.threads, 0, ISB_MAX_THREADS, err));
    isb_ops *ops = calloc(1, sizeof *ops);
    if (!ops)
        return isb_fail_memory(err);
    isb_runner_limits limits = {.threads = chosen.threads, .attends_by_plan = true};
    isb_status status =
        isb_ops_init(ops, chosen.device ? chosen.device : "cpu", chosen.isa, ISB_BF16, limits, err);
    if (status == ISB_OK)
        *out = ops;
    else
        isb_ops_destroy(ops);
    return status;
}

void isb_ops_destroy(isb_ops *ops)
{
    if (ops)
        isb_ops_release(ops);
    free(ops);
}

isb_status isb_read_arguments(void *ours, size_t our_size, const void *theirs,
                              const char *type_name, isb_error *err)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return isb_fail(err, ISB_INVALID, "the %s is NULL", type_name);
    return isb_read_sized(ours, our_size, theirs, type_name, err);
}

isb_status isb_check_element(const char *name, isb_element element, isb_error *err)
{
    if (element == ISB_BF16 || element == ISB_F16 || element == ISB_F32)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID, "%s has element type %d, which is no isb_element", name,
                    (int)element);
}

static isb_status check_cu_seqlens(const isb_batch *batch, isb_error *err)
{
    for (int32_t i = 0, least = 0; i <= batch->n_seqs; least = batch->cu_seqlens[i++])
        if (batch->cu_seqlens[i] < least || batch->cu_seqlens[i] > batch->n_tokens)
            return isb_fail(err, ISB_INVALID,
                            "cu_seqlens[%d] is %d, but must be from %d to n_tokens, %d", i,
                            batch->cu_seqlens[i], least, batch->n_tokens);
    return ISB_OK;
}

/* One bit for each sequence that a batch may have. */
typedef struct marks {
    uint64_t words[(ISB_MAX_BATCH_SEQS + 1) / 64];
} marks;

static bool mark_again(marks *seen, int32_t number)
{
    uint64_t *word = &seen->words[(size_t)number / 64 % ISB_COUNT(seen->words)];
    uint64_t bit = UINT64_C(1) << number % 64;
    bool again = *word & bit;
    *word |= bit;
    return again;
}

static isb_status check_seq_idx(const isb_batch *batch, isb_error *err)
{
    marks seen = {{0}};
    for (int32_t i = 0; i < batch->n_tokens; i++) {
        int32_t seq = batch->seq_idx[i];
        if (seq < -1 || seq >= batch->n_seqs)
            return isb_fail(err, ISB_INVALID, "seq_idx[%d] is %d, and n_seqs is %d", i, seq,
                            batch->n_seqs);
        if (seq >= 0 && (i == 0 || batch->seq_idx[i - 1] != seq) && mark_again(&seen, seq))
            return isb_fail(err, ISB_INVALID,
                            "seq_idx[%d] is %d again: a sequence's tokens must be consecutive", i,
                            seq);
    }
    return ISB_OK;
}

static isb_status check_slots(const isb_batch *batch, int32_t n_slots, isb_error *err)
{
    marks seen = {{0}};
    for (int32_t seq = 0; seq < batch->n_seqs; seq++) {
        int32_t slot = batch->slots[seq];
        if (slot >= n_slots)
            return isb_fail(err, ISB_INVALID, "slots[%d] is %d, and the state has %d slots", seq,
                            slot, n_slots);
        /* Slots may be more than there are marks, so a mark only says where to look. */
        bool suspect = slot >= 0 && mark_again(&seen, slot);
        for (int32_t earlier = 0; suspect && earlier < seq; earlier++)
            if (batch->slots[earlier] == slot)
                return isb_fail(err, ISB_INVALID, "slots[%d] and slots[%d] are both %d", earlier,
                                seq, slot);
    }
    return ISB_OK;
}

isb_status isb_read_batch(const isb_ops *ops, const isb_batch *given, bool has_tokens,
                          const isb_state *state, isb_batch *out, isb_error *err)
{
    ISB_TRY(isb_read_arguments(out, sizeof *out, given, "isb_batch", err));
    if (!has_tokens)
        *out = (isb_batch){.n_seqs = out->n_seqs, .slots = out->slots, .stream = out->stream};
    ISB_TRY(isb_check_count("n_tokens", out->n_tokens, 0, MAX_TOKENS, err));
    ISB_TRY(isb_check_count("n_seqs", out->n_seqs, 0, ISB_MAX_BATCH_SEQS, err));
    if (out->n_tokens > 0 && !out->cu_seqlens == !out->seq_idx)
        return isb_fail(err, ISB_INVALID, "a batch needs one of cu_seqlens and seq_idx, not %s",
                        out->seq_idx ? "both" : "neither");
    bool has_slots = state && state->data;
    if (has_slots && !out->slots && out->n_seqs > state->n_slots)
        return isb_fail(err, ISB_INVALID, "the batch has %d sequences, and the state has %d slots",
                        out->n_seqs, state->n_slots);
    if (!ops->device->on_host)
        return ISB_OK;
    if (out->cu_seqlens)
        ISB_TRY(check_cu_seqlens(out, err));
    if (out->seq_idx)
        ISB_TRY(check_seq_idx(out, err));
    return has_slots && out->slots ? check_slots(out, state->n_slots, err) : ISB_OK;
}

isb_status isb_check_address(const isb_ops *ops, const char *name, const void *data,
                             size_t value_bytes, int flags, isb_error *err)
{
    if (!data && !(flags & ISB_OPTIONAL))
        return isb_fail(err, ISB_INVALID, "%s is NULL", name);
    size_t alignment =
        ops->device->on_host || (flags & ISB_ANY_LAYOUT) ? value_bytes : ISB_GPU_ALIGNMENT;
    if ((uintptr_t)data % alignment != 0)
        return isb_fail(err, ISB_INVALID, "on %s, %s must start at a multiple of %zu bytes",
                        ops->device->id, name, alignment);
    return ISB_OK;
}

isb_status isb_check_vector(const isb_ops *ops, const char *name, const float *values, int flags,
                            isb_error *err)
{
    return isb_check_address(ops, name, values, sizeof *values, flags, err);
}

isb_status isb_check_rows(const isb_ops *ops, const char *name, isb_rows *rows, int64_t width,
                          int flags, isb_error *err)
{
    ISB_TRY(isb_check_element(name, rows->element, err));
    ISB_TRY(isb_check_address(ops, name, rows->data, isb_element_bytes(rows->element), flags, err));
    rows->stride = rows->stride ? rows->stride : width;
    if (rows->stride < width || rows->stride > INT32_MAX)
        return isb_fail(err, ISB_INVALID,
                        "%s has a stride of %" PRId64 ", and its rows have %" PRId64 " values",
                        name, rows->stride, width);
    if (ops->device->on_host || (flags & ISB_ANY_LAYOUT) || !rows->data)
        return ISB_OK;
    if (rows->element != ISB_BF16)
        return isb_fail(err, ISB_UNSUPPORTED, "on %s, %s must be bf16", ops->device->id, name);
    if (rows->stride % (ISB_GPU_ALIGNMENT / 2) != 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "on %s, the stride of %s must be a multiple of 8, not %" PRId64,
                        ops->device->id, name, rows->stride);
    return ISB_OK;
}

isb_status isb_check_state(isb_state *state, size_t slot_bytes, isb_error *err)
{
    state->slot_stride = state->slot_stride ? state->slot_stride : slot_bytes;
    if (!state->data)
        return ISB_OK;
    if (state->slot_stride < slot_bytes)
        return isb_fail(err, ISB_INVALID, "slot_stride is %zu, and a slot takes %zu bytes",
                        state->slot_stride, slot_bytes);
    if (((uintptr_t)state->data | state->slot_stride) % SLOT_ALIGNMENT != 0)
        return isb_fail(err, ISB_INVALID, "each slot must start at a multiple of %d bytes",
                        SLOT_ALIGNMENT);
    return isb_check_count("n_slots", state->n_slots, 1, INT32_MAX, err);
}

isb_status isb_ops_run(isb_ops *ops, const isb_batch *batch, bool has_tokens,
                       isb_forward_fn forward, void *context, isb_error *err)
{
    if ((has_tokens ? batch->n_tokens : batch->n_seqs) == 0)
        return ISB_OK;
    return ops->device->ops->run_batch(ops->runner, batch, forward, context, err);
}
