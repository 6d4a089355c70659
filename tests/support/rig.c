#include "support/rig.h"

#include "base/random.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void rig_give_up(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    (void)fputc('\n', stderr);
    exit(1);
}

void rig_check(isb_status status, const isb_error *err)
{
    if (status != ISB_OK)
        rig_give_up("%s", err->message);
}

bool rig_is_cpu(void)
{
#ifndef RIG_CPU_ONLY
    const char *name = getenv("ISOBATCH_TEST_DEVICE");
    if (name && strcmp(name, "cuda") == 0)
        return false;
    if (name && strcmp(name, "cpu") != 0)
        rig_give_up("ISOBATCH_TEST_DEVICE must be cpu or cuda");
#endif
    return true;
}

int rig_count_dtypes(void)
{
    return rig_is_cpu() ? 2 : 1;
}

isb_element rig_dtype(int index)
{
    return index == 0 ? ISB_BF16 : ISB_F32;
}

test_rig rig_open(const char *isa, isb_element dtype, int32_t threads)
{
    test_rig rig = {.threads = threads};
#ifndef RIG_CPU_ONLY
    if (!rig_is_cpu())
        RIG_OK(isb_cuda_open(0, &rig.device, &err));
#endif
    if (!rig.device)
        RIG_OK(isb_cpu_open(isa ? isa : getenv("ISOBATCH_ISA"), dtype, &rig.device, &err));
    rig.ops = rig.device->ops;
    return rig;
}

void rig_close(test_rig *rig)
{
    rig_rewind(rig, 0);
    rig->ops->close(rig->device);
}

int32_t rig_input_multiple(const test_rig *rig)
{
    isb_matrix_shape shape = {1, 1, .encoding = ISB_ENCODING_BF16};
    while (rig->ops->measure_matrix(rig->device, &shape, NULL) != ISB_OK)
        shape.n_inputs++;
    return shape.n_inputs;
}

size_t rig_page_bytes(const test_rig *rig, isb_heads heads)
{
    size_t n_bytes = 0;
    (void)rig->ops->measure_attention(rig->device, &(isb_view){heads, 0}, &n_bytes, NULL);
    return n_bytes;
}

void *rig_allocate(test_rig *rig, size_t n_bytes)
{
    if (rig->n_blocks == ISB_COUNT(rig->blocks))
        rig_give_up("the rig holds too many blocks");
    void *memory;
    RIG_OK(rig->ops->allocate(rig->device, n_bytes, &memory, &err));
    rig->blocks[rig->n_blocks].memory = memory;
    rig->blocks[rig->n_blocks++].n_bytes = n_bytes;
    return memory;
}

void rig_rewind(test_rig *rig, size_t n_blocks)
{
    while (rig->n_blocks > n_blocks) {
        size_t last = --rig->n_blocks;
        rig->ops->release(rig->device, rig->blocks[last].memory, rig->blocks[last].n_bytes);
    }
}

float *rig_copy(test_rig *rig, const float *values, size_t n)
{
    if (!values)
        return NULL;
    float *copy = rig_allocate(rig, n * sizeof(float));
    rig_write(rig, copy, values, n, sizeof(float));
    return copy;
}

isb_runner *rig_runner(const test_rig *rig, isb_runner_limits limits)
{
    limits.threads = rig->threads;
    limits.max_rows = ISB_MAX(limits.max_rows, 1);
    limits.max_seqs = ISB_MAX(limits.max_seqs, 1);
    limits.max_context = limits.max_context ? limits.max_context : limits.max_rows;
    limits.max_inputs = limits.max_inputs ? limits.max_inputs : 64;
    limits.max_logit_rows = ISB_MAX(limits.max_logit_rows, 1);
    limits.max_adjustments = ISB_MAX(limits.max_adjustments, 1);
    limits.vocab_size = limits.vocab_size ? limits.vocab_size : 64;
    if (limits.n_views == 0)
        limits.views[limits.n_views++].heads = (isb_heads){1, 1, 64, 0, 0};
    isb_runner *runner;
    RIG_OK(rig->ops->runner_create(rig->device, &limits, &runner, &err));
    return runner;
}

void rig_write(const test_rig *rig, void *to, const float *from, size_t n, size_t value_bytes)
{
    uint16_t *narrow = value_bytes == 2 ? host_array(n, 2) : NULL;
    for (size_t i = 0; narrow && i < n; i++)
        narrow[i] = isb_bf16_round(from[i]);
    const void *bytes = narrow ? (const void *)narrow : from;
    RIG_OK(rig->ops->upload(rig->device, to, bytes, n * value_bytes, &err));
    free(narrow);
}

void rig_read(isb_runner *runner, float *to, const void *from, size_t n, size_t value_bytes)
{
    uint16_t *narrow = value_bytes == 2 ? host_array(n, 2) : NULL;
    void *bytes = narrow ? (void *)narrow : to;
    RIG_OK(runner->device->ops->download(runner, bytes, from, n * value_bytes, &err));
    for (size_t i = 0; narrow && i < n; i++)
        to[i] = isb_bf16_widen(narrow[i]);
    free(narrow);
}

void rig_step(isb_runner *runner, const int32_t *tokens, int32_t n_tokens, int32_t n_padding,
              isb_forward_fn forward, void *context)
{
    int32_t *zeros = host_array((size_t)n_tokens, sizeof *zeros);
    const int32_t *page_table = zeros;
    isb_step step = {
        .n_rows = n_tokens + n_padding,
        .n_seqs = 1,
        .tokens = tokens ? tokens : zeros,
        .cu_seqlens = (int32_t[]){0, n_tokens},
        .start_positions = zeros,
        .page_tables = &page_table,
    };
    RIG_OK(runner->device->ops->run_step(runner, &step, forward, context, &err));
    RIG_OK(runner->device->ops->collect(runner, NULL, &err));
    free(zeros);
}

void *host_array(size_t count, size_t bytes_each)
{
    void *array = calloc(ISB_MAX(count, 1), bytes_each);
    if (!array)
        rig_give_up("out of memory");
    return array;
}

uint64_t random_bits(uint64_t *state)
{
    return isb_mix(*state += 0x9E3779B97F4A7C15U);
}

int32_t random_below(uint64_t *state, int32_t bound)
{
    return (int32_t)(random_bits(state) % (uint64_t)bound);
}

float random_float(uint64_t *state, float bound)
{
    return (float)((int64_t)(random_bits(state) >> 24) - ((int64_t)1 << 39)) * 0x1p-39F * bound;
}

float *random_floats(uint64_t *state, size_t n, float center, float bound)
{
    float *values = host_array(n, sizeof *values);
    for (size_t i = 0; i < n; i++)
        values[i] = center + random_float(state, bound);
    return values;
}

void round_to_bf16(float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        values[i] = isb_bf16_widen(isb_bf16_round(values[i]));
}

bool same_bits(const float *expected, const float *actual, size_t n_rows, size_t n_columns)
{
    for (size_t i = 0; i < n_rows * n_columns; i++) {
        if (isb_float_bits(expected[i]) != isb_float_bits(actual[i])) {
            (void)fprintf(stderr, "row %zu, column %zu: expected %a, got %a\n", i / n_columns,
                          i % n_columns, expected[i], actual[i]);
            return false;
        }
    }
    return true;
}
