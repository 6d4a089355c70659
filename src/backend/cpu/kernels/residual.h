/* What changes the residual other than by a product: joining terms to it, and ending a pass.
 *
 * Order:   weighted terms are one FMA chain from zero, which is then added to the residual. Norms
 *          are those of functions.h, and the gate's product is a lane sum of FMAs.
 * Free:    threading over rows.
 * Padding: never read.
 * Test:    tests/same/experts.c */
#ifndef ISB_BACKEND_CPU_KERNELS_RESIDUAL_H
#define ISB_BACKEND_CPU_KERNELS_RESIDUAL_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/functions.h"

KERNEL_INLINE vec load_normed(const float *x, ptrdiff_t at, ptrdiff_t width, vec scale,
                              isb_norm norm)
{
    return vec_mul(vec_mul(vec_load_first(x + at, width - at, 0), scale),
                   vec_load_first(norm.weight + at, width - at, 0));
}

static void store_normed(float *to, const float *x, ptrdiff_t width, isb_norm norm)
{
    vec scale = vec_set(inverse_rms(x, width, norm.epsilon));
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES)
        vec_store_first(to + at, width - at, load_normed(x, at, width, scale, norm));
}

static void add_terms(const isb_join *join, ptrdiff_t row, float *x)
{
    ptrdiff_t width = join->width;
    const float *terms = (const float *)join->terms + row * join->n_terms * width;
    const bool is_normed = join->term_norm.weight != NULL;
    vec scale = vec_set(is_normed ? inverse_rms(terms, width, join->term_norm.epsilon) : 1);
    vec term_scale = vec_set(join->term_scale != 0 ? join->term_scale : 1);
    vec stream_scale = vec_set(join->stream_scale ? *join->stream_scale : 1);
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES) {
        vec sum = join->weights ? vec_set(0)
                  : is_normed   ? load_normed(terms, at, width, scale, join->term_norm)
                                : vec_load_first(terms + at, width - at, 0);
        for (ptrdiff_t i = 0; join->weights && i < join->n_terms; i++)
            sum = vec_fma(vec_load_first(terms + i * width + at, width - at, 0),
                          vec_set(join->weights[row * join->n_terms + i]), sum);
        sum = vec_add(vec_load_first(x + at, width - at, 0), vec_mul(sum, term_scale));
        vec_store_first(x + at, width - at, vec_mul(sum, stream_scale));
    }
}

static void join_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_join *join = context;
    ptrdiff_t width = join->width;
    float *x = join->residual + row * width;
    if (join->n_terms > 0)
        add_terms(join, row, x);
    if (join->norm.weight)
        store_normed((float *)join->output + row * width, x, width, join->norm);
}

static float chance_of_staying(const isb_pass_end *end, const float *x)
{
    ptrdiff_t width = end->width;
    vec scale = vec_set(inverse_rms(x, width, end->norm.epsilon));
    vec sum = vec_set(0);
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES)
        sum = vec_fma(load_normed(x, at, width, scale, end->norm),
                      vec_load_first(end->gate + at, width - at, 0), sum);
    return vec_first(vec_sigmoid(vec_set(-(vec_sum(sum) + *end->gate_bias))));
}

static void end_pass_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_pass_end *end = context;
    ptrdiff_t width = end->width;
    float *x = end->residual + row * width;
    if (end->gate && (end->is_first || !(end->chances[row] < 0))) {
        float chance = (end->is_first ? 1 : end->chances[row]) * chance_of_staying(end, x);
        bool leaves = end->is_last || chance <= end->least_chance;
        end->chances[row] = leaves ? -1 : chance;
        if (leaves)
            memcpy(end->exits + row * width, x, (size_t)width * sizeof *x);
    }
    store_normed(x, x, width, end->norm);
}

#endif
