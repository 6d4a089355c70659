#include "support/planned_case.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static const planned_heads cpu_heads[] = {
    {2, 2, 64, 64}, {4, 1, 192, 128}, {7, 1, 21, 37}, {6, 3, 1, 3}, {1, 1, 300, 270},
};
static const int32_t gpu_widths[][2] = {{64, 64}, {128, 128}, {192, 192}, {256, 256}, {192, 128}};
static const int32_t gpu_groups[][2] = {{2, 2}, {8, 2}, {7, 1}};

int planned_count_heads(void)
{
    return rig_is_cpu() ? ISB_COUNT(cpu_heads) : ISB_COUNT(gpu_widths) * ISB_COUNT(gpu_groups);
}

planned_heads planned_heads_at(int index)
{
    if (rig_is_cpu())
        return cpu_heads[index];
    const int32_t *counts = gpu_groups[(size_t)index % ISB_COUNT(gpu_groups)];
    const int32_t *widths = gpu_widths[(size_t)index / ISB_COUNT(gpu_groups)];
    return (planned_heads){counts[0], counts[1], widths[0], widths[1]};
}

planned_spec planned_draw(planned_heads heads, isb_element element, int32_t max_length,
                          uint64_t seed)
{
    planned_spec spec = {heads, element, .seed = seed};
    uint64_t state = seed;
    spec.n_seqs = 2 + random_below(&state, 4);
    for (int32_t seq = 0; seq < spec.n_seqs; seq++) {
        spec.n_queries[seq] = random_below(&state, seq % 2 ? 3 : max_length / 6);
        spec.n_keys[seq] = random_below(&state, seq == 2 ? 4 : max_length);
    }
    /* Consecutive seeds go through every kind. */
    spec.causal = seed % 3 == 1;
    spec.mask_share = seed % 3 != 2 ? 0 : random_below(&state, 2) ? 0.6F : 0.02F;
    spec.window = seed % 2 ? 1 + random_below(&state, max_length / 2) : 0;
    spec.soft_cap = random_below(&state, 3) ? 0 : 2.5F;
    spec.scale = random_below(&state, 3) ? 0 : 0.11F;
    return spec;
}

int planned_count_stale_mask_specs(void)
{
    return rig_is_cpu() ? 6 : 12;
}

planned_spec planned_stale_mask_spec(int index)
{
    static const planned_heads heads[] = {{4, 4, 192, 128}, {4, 4, 128, 128}, {4, 4, 192, 192}};
    planned_spec spec = {
        heads[index % 3], index < 6 ? ISB_BF16 : ISB_F16,    PLANNED_MAX_SEQS,
        .causal = true,   .soft_cap = index % 2 ? 30.0F : 0, .seed = (uint64_t)index};
    for (int32_t seq = 0; seq < spec.n_seqs; seq++) {
        spec.n_queries[seq] = 37;
        spec.n_keys[seq] = 54;
    }
    return spec;
}

static planned_case allocate_case(planned_spec spec)
{
    planned_case c = {.spec = spec};
    for (int32_t seq = 0; seq < spec.n_seqs; seq++) {
        c.first_query[seq + 1] = c.first_query[seq] + spec.n_queries[seq];
        c.first_key[seq + 1] = c.first_key[seq] + spec.n_keys[seq];
        c.first_pair[seq + 1] = c.first_pair[seq] + (int64_t)spec.n_queries[seq] * spec.n_keys[seq];
    }
    size_t n_key_heads = (size_t)c.first_key[spec.n_seqs] * (size_t)spec.heads.n_kv;
    c.q = host_array(planned_rows(&c) * (size_t)spec.heads.qk, sizeof(float));
    c.k = host_array(n_key_heads * (size_t)spec.heads.qk, sizeof(float));
    c.v = host_array(n_key_heads * (size_t)spec.heads.vo, sizeof(float));
    return c;
}

static void randomize(uint64_t *state, isb_element element, float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        values[i] = random_float(state, 2);
    round_to_element(element, values, n);
}

planned_case planned_make(planned_spec spec)
{
    planned_case c = allocate_case(spec);
    uint64_t state = ~spec.seed;
    size_t n_key_heads = (size_t)c.first_key[spec.n_seqs] * (size_t)spec.heads.n_kv;
    randomize(&state, spec.element, c.q, planned_rows(&c) * (size_t)spec.heads.qk);
    randomize(&state, spec.element, c.k, n_key_heads * (size_t)spec.heads.qk);
    randomize(&state, spec.element, c.v, n_key_heads * (size_t)spec.heads.vo);
    if (spec.mask_share > 0)
        c.mask = host_array((size_t)c.first_pair[spec.n_seqs], 1);
    /* Any byte but zero is true. */
    for (int64_t i = 0; c.mask && i < c.first_pair[spec.n_seqs]; i++)
        if (random_float(&state, 0.5F) + 0.5F < spec.mask_share)
            c.mask[i] = (uint8_t)(1 << random_below(&state, 8));
    return c;
}

void planned_free(planned_case *c)
{
    free(c->q);
    free(c->k);
    free(c->v);
    free(c->mask);
}

void planned_describe(const planned_case *c, planned_layout layout)
{
    const planned_spec *spec = &c->spec;
    (void)fprintf(stderr,
                  "%s, %d/%d heads of %d/%d, causal %d, window %d, mask %d, scale %g, cap %g, seed "
                  "%" PRIu64 "\npages of %d from %d, padding %d, gaps %d, heads first %d, packed "
                  "%d\nqueries x keys:",
                  element_name(spec->element), spec->heads.n_qo, spec->heads.n_kv, spec->heads.qk,
                  spec->heads.vo, spec->causal, spec->window, c->mask != NULL, spec->scale,
                  spec->soft_cap, spec->seed, layout.page_tokens, layout.first_page,
                  layout.n_padding, layout.gaps, layout.heads_first, layout.packed_mask);
    for (int32_t seq = 0; seq < spec->n_seqs; seq++)
        (void)fprintf(stderr, " %dx%d", spec->n_queries[seq], spec->n_keys[seq]);
    (void)fprintf(stderr, "\n(a row is query * %d + head; column %d is the log-sum-exp)\n",
                  spec->heads.n_qo, spec->heads.vo);
}

bool planned_sees(const planned_case *c, int32_t seq, int32_t query, int32_t key)
{
    int32_t position = query + c->spec.n_keys[seq] - c->spec.n_queries[seq];
    if (c->spec.window && key <= position - c->spec.window)
        return false;
    if (c->mask)
        return c->mask[c->first_pair[seq] + (int64_t)query * c->spec.n_keys[seq] + key];
    return !c->spec.causal || key <= position;
}

void planned_spell_mask(planned_case *c)
{
    uint8_t *mask = host_array((size_t)c->first_pair[c->spec.n_seqs], 1);
    uint8_t *next = mask;
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++)
        for (int32_t query = 0; query < c->spec.n_queries[seq]; query++)
            for (int32_t key = 0; key < c->spec.n_keys[seq]; key++)
                *next++ = planned_sees(c, seq, query, key);
    free(c->mask);
    c->mask = mask;
    c->spec.causal = false;
    c->spec.window = 0;
}

planned_case planned_slice(const planned_case *c, int32_t seq, int32_t first, int32_t n_queries)
{
    planned_spec spec = c->spec;
    int32_t n_later = spec.n_queries[seq] - first - n_queries;
    bool is_causal = spec.causal && !c->mask;
    int32_t n_keys = ISB_MAX(spec.n_keys[seq] - (is_causal ? n_later : 0), 0);
    spec.n_seqs = 1;
    spec.n_queries[0] = n_queries;
    spec.n_keys[0] = n_keys;
    planned_case slice = allocate_case(spec);

    size_t q_values = (size_t)spec.heads.n_qo * (size_t)spec.heads.qk;
    size_t k_values = (size_t)spec.heads.n_kv * (size_t)spec.heads.qk;
    size_t v_values = (size_t)spec.heads.n_kv * (size_t)spec.heads.vo;
    memcpy(slice.q, c->q + (c->first_query[seq] + first) * q_values,
           n_queries * q_values * sizeof(float));
    memcpy(slice.k, c->k + c->first_key[seq] * k_values, n_keys * k_values * sizeof(float));
    memcpy(slice.v, c->v + c->first_key[seq] * v_values, n_keys * v_values * sizeof(float));

    /* With its later keys kept, a slice has other positions, and only a mask can say the window. */
    if (c->mask || (spec.window && !is_causal && n_later > 0)) {
        slice.spec.window = n_later > 0 ? 0 : spec.window;
        slice.mask = host_array((size_t)slice.first_pair[1], 1);
        for (int64_t i = 0; i < slice.first_pair[1]; i++)
            slice.mask[i] =
                planned_sees(c, seq, first + (int32_t)(i / n_keys), (int32_t)(i % n_keys));
    }
    return slice;
}
