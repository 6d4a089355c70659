/* The operations that treat each row, or each head of a row, by itself.
 *
 * Order:   a mean is a lane sum, and a norm's squares are summed as in functions.h.
 * Free:    threading over rows.
 * Padding: never read.
 * Test:    tests/right/mappings.c, tests/same/test_later_families.py */
#ifndef ISB_BACKEND_CPU_KERNELS_MAPPING_H
#define ISB_BACKEND_CPU_KERNELS_MAPPING_H

#include "backend/cpu/kernels/append.h"

KERNEL_INLINE float *locate_group(isb_operand operand, ptrdiff_t row, ptrdiff_t group)
{
    return operand.places.data ? isb_locate_place(operand.places, row, group) : NULL;
}

static float mean_of(const float *x, ptrdiff_t width)
{
    vec sum = vec_set(0);
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES)
        sum = vec_add(sum, vec_load_first(x + at, width - at, 0));
    return vec_sum(sum) / (float)width;
}

static float inverse_deviation(const float *x, ptrdiff_t width, float mean, float epsilon)
{
    vec squares = vec_set(0);
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES) {
        vec centered = vec_sub(vec_load_first(x + at, width - at, mean), vec_set(mean));
        squares = vec_fma(centered, centered, squares);
    }
    return inverse_root_mean(squares, width, epsilon);
}

static void map_group(const isb_mapping *map, ptrdiff_t row, ptrdiff_t group)
{
    const ptrdiff_t width = map->width;
    const float *x = locate_group(map->x, row, group);
    const float *times = locate_group(map->times, row, group);
    const float *plus = locate_group(map->plus, row, group);
    float *output = locate_group(map->output, row, group);
    float mean = x && map->norm == ISB_LAYER_NORM ? mean_of(x, width) : 0;
    float inverse = x && map->norm ? inverse_deviation(x, width, mean, map->epsilon) : 1;
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES) {
        ptrdiff_t n = width - at;
        vec y = x ? vec_load_first(x + at, n, 0) : vec_set(0);
        y = vec_mul(vec_sub(y, vec_set(mean)), vec_set(inverse));
        if (map->gains)
            y = vec_mul(y, vec_load_first(map->gains + at, n, 0));
        if (map->bias)
            y = vec_add(y, vec_load_first(map->bias + at, n, 0));
        if (map->scale != 0)
            y = vec_mul(y, vec_set(map->scale));
        y = activate(map->activation, y);
        if (map->soft_cap != 0)
            y = vec_mul(vec_set(map->soft_cap), vec_tanh(vec_div(y, vec_set(map->soft_cap))));
        if (times)
            y = vec_mul(y, vec_load_first(times + at, n, 0));
        if (plus)
            y = vec_add(y, vec_load_first(plus + at, n, 0));
        vec_store_first(output + at, n, y);
    }
}

static void map_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_mapping *map = context;
    for (ptrdiff_t group = 0; group < map->n_groups; group++)
        map_group(map, row, group);
}

static void arrange_head(const isb_arrangement_job *job, int32_t row, const float *from,
                         isb_norm norm, bool rotates, float *to)
{
    const isb_arrangement *heads = job->arrangement;
    memcpy(to, from, (size_t)heads->width * sizeof *to);
    memset(to + heads->width, 0, (size_t)(heads->heads.width - heads->width) * sizeof *to);
    if (norm.weight)
        norm_head(to, heads->width, norm);
    if (rotates && heads->rotary_table)
        rotate_head(to, heads->n_pairs, heads->rotary_table + (ptrdiff_t)row * 2 * heads->n_pairs);
}

static void arrange_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_arrangement_job *job = context;
    const isb_arrangement *from = job->arrangement;
    const ptrdiff_t width = from->heads.width;
    const ptrdiff_t n_kv = from->heads.n_kv;
    float *to = (float *)from->qkv + row * (from->heads.n_query + 2 * n_kv) * width;
    float factor = isb_query_factor(from, job->positions[row]);
    for (ptrdiff_t head = 0; head < from->heads.n_query; head++, to += width) {
        arrange_head(job, row, isb_locate_place(from->queries, row, head), from->query_norm, true,
                     to);
        for (ptrdiff_t i = 0; factor != 1 && i < width; i++)
            to[i] *= factor;
    }
    for (ptrdiff_t head = 0; from->keys.data && head < n_kv; head++, to += width) {
        arrange_head(job, row, isb_locate_place(from->keys, row, head), from->key_norm, true, to);
        arrange_head(job, row, isb_locate_place(from->values, row, head), (isb_norm){NULL, 0},
                     false, to + n_kv * width);
    }
}

static void swiglu_pairs(const float *sums, const float *bias, ptrdiff_t n_pairs, float *output)
{
    for (ptrdiff_t at = 0; at < n_pairs; at += ISB_LANES) {
        float gates[ISB_LANES] = {0};
        float values[ISB_LANES] = {0};
        for (ptrdiff_t i = 0; i < ISB_MIN(n_pairs - at, ISB_LANES); i++) {
            ptrdiff_t pair = 2 * (at + i);
            gates[i] = isb_clamp_gate(sums[pair] + bias[pair]);
            values[i] = isb_clamp_value(sums[pair + 1] + bias[pair + 1]);
        }
        vec gate = vec_load(gates);
        gate = vec_mul(gate, vec_sigmoid(vec_mul(gate, vec_set(ISB_CLAMPED_SLOPE))));
        vec_store_first(output + at, n_pairs - at, vec_mul(gate, vec_load(values)));
    }
}

static void bias_experts_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_expert_biases *job = context;
    const ptrdiff_t width = job->width;
    for (ptrdiff_t place = 0; place < job->n_places; place++) {
        ptrdiff_t index = (ptrdiff_t)row * job->n_places + place;
        float *sums = (float *)job->sums + index * width;
        const float *bias = job->biases + job->experts[index] * width;
        if (job->gated)
            swiglu_pairs(sums, bias, width / 2, (float *)job->gated + index * (width / 2));
        for (ptrdiff_t i = 0; !job->gated && i < width; i++)
            sums[i] += bias[i];
    }
}

#endif
