/* However a cache is filled, it ends with the bytes that the tests of attention give it. */
#include "support/ops_test.h"
#include "support/planned_case.h"

#include <stdlib.h>

enum {
    GAP = 8,
    MAX_PIECE = 23,
    MAX_ROWS = PLANNED_MAX_SEQS * (MAX_PIECE + 1) + 2
};

/* One call's tokens. Sequences with a negative slot have tokens too, which must go nowhere. */
typedef struct piece {
    int32_t n_rows;
    int32_t cu_seqlens[PLANNED_MAX_SEQS + 1];
    int32_t positions[PLANNED_MAX_SEQS];
    int32_t slots[PLANNED_MAX_SEQS];
    int32_t seq_idx[MAX_ROWS];
    int32_t sources[MAX_ROWS]; /* rows of the case; -1 for padding */
} piece;

/* Moves `lengths` on. Returns whether any keys were left to append. */
static bool cut_piece(const planned_case *c, int32_t *lengths, uint64_t *state, piece *cut)
{
    bool any_left = false;
    memset(cut, 0xFF, sizeof *cut);
    cut->n_rows = cut->cu_seqlens[0] = 1;
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        int32_t n_left = c->spec.n_keys[seq] - lengths[seq];
        int32_t n_drawn = random_below(state, 2) ? 1 : random_below(state, MAX_PIECE + 1);
        int32_t n_tokens = ISB_MIN(n_drawn, n_left);
        bool is_real = random_below(state, 5) > 0;
        cut->positions[seq] = is_real ? lengths[seq] : 0;
        cut->slots[seq] = is_real ? seq : -1;
        for (int32_t i = 0; i < n_tokens; i++, cut->n_rows++) {
            cut->seq_idx[cut->n_rows] = seq;
            cut->sources[cut->n_rows] = is_real ? c->first_key[seq] + lengths[seq]++ : -1;
        }
        cut->cu_seqlens[seq + 1] = cut->n_rows;
        any_left |= n_left > 0;
    }
    cut->n_rows++;
    return any_left;
}

/* Padding is finite, so that it would show among the cache's NaNs. */
static isb_head_rows gather(const planned_case *c, const piece *cut, const float *from,
                            int32_t width)
{
    ptrdiff_t n_values = (ptrdiff_t)c->spec.heads.n_kv * width;
    float *values = host_array((size_t)(cut->n_rows * (n_values + GAP)), sizeof *values);
    for (ptrdiff_t row = 0; row < cut->n_rows; row++)
        if (cut->sources[row] >= 0)
            memcpy(values + row * (n_values + GAP), from + cut->sources[row] * n_values,
                   (size_t)n_values * sizeof *values);
    void *data =
        ops_copy_as(&on, c->spec.element, values, (size_t)(cut->n_rows * (n_values + GAP)));
    free(values);
    return (isb_head_rows){data, .token_stride = n_values + GAP};
}

static isb_status append_piece(const planned_case *c, const planned_buffers *cache, piece *cut,
                               bool by_index, isb_error *err)
{
    size_t n_blocks = on.rig.n_blocks;
    const piece *there = ops_copy(&on, cut, sizeof *cut);
    isb_batch batch = {sizeof batch,
                       cut->n_rows,
                       c->spec.n_seqs,
                       by_index ? NULL : there->cu_seqlens,
                       by_index ? there->seq_idx : NULL,
                       there->slots,
                       .stream = on.stream};
    planned_heads heads = c->spec.heads;
    int32_t n_listed = cache->page_indptr[c->spec.n_seqs];
    isb_cache_append append = {
        .size = sizeof append,
        .element = c->spec.element,
        .n_kv_heads = heads.n_kv,
        .head_dim_qk = heads.qk,
        .head_dim_vo = heads.vo,
        .page_tokens = cache->layout.page_tokens,
        .n_pages = cache->call.n_keys,
        .n_listed = n_listed,
        .positions = there->positions,
        .page_indptr = ops_copy(&on, cache->page_indptr, sizeof cache->page_indptr),
        .pages = ops_copy(&on, cache->pages, (size_t)n_listed * sizeof(int32_t)),
        .k = gather(c, cut, c->k, heads.qk),
        .v = gather(c, cut, c->v, heads.vo),
        .k_cache = cache->call.k,
        .v_cache = cache->call.v,
    };
    isb_status status = isb_cache_append_run(on.ops, &batch, &append, err);
    ops_wait(&on);
    rig_rewind(&on.rig, n_blocks);
    return status;
}

/* The pages of one cache that are in use or spare, as the host last saw them. */
typedef struct snapshot {
    char *data;
    size_t n_values;
    float *values;
} snapshot;

static snapshot take_snapshot(const planned_case *c, const planned_buffers *cache,
                              isb_head_rows rows, int32_t width)
{
    planned_layout layout = cache->layout;
    size_t page_values = rows.page_stride ? (size_t)rows.page_stride
                                          : (size_t)layout.page_tokens * c->spec.heads.n_kv * width;
    snapshot shot = {(char *)rows.data +
                         layout.first_page * page_values * isb_element_bytes(c->spec.element),
                     .n_values = (size_t)(cache->call.n_keys - layout.first_page) * page_values};
    shot.values = ops_read(&on, c->spec.element, shot.data, shot.n_values);
    return shot;
}

static void expect_snapshots(const planned_case *c, const planned_buffers *cache, snapshot shots[2])
{
    for (int i = 0; i < 2; i++) {
        float *actual = ops_read(&on, c->spec.element, shots[i].data, shots[i].n_values);
        if (!same_bits(shots[i].values, actual, 1, shots[i].n_values)) {
            planned_describe(c, cache->layout);
            fail_msg("the cache of %s differs", i ? "values" : "keys");
        }
        free(actual);
        free(shots[i].values);
    }
}

static void check_filling(planned_spec spec, planned_layout layout)
{
    planned_case c = planned_make(spec);
    planned_buffers cache = planned_load(&on, &c, layout);
    snapshot shots[] = {take_snapshot(&c, &cache, cache.call.k, spec.heads.qk),
                        take_snapshot(&c, &cache, cache.call.v, spec.heads.vo)};
    for (int i = 0; i < 2; i++) {
        float *nans = host_nans(shots[i].n_values);
        ops_write(&on, spec.element, shots[i].data, nans, shots[i].n_values);
        free(nans);
    }
    int32_t lengths[PLANNED_MAX_SEQS] = {0};
    uint64_t state = spec.seed;
    piece cut;
    while (cut_piece(&c, lengths, &state, &cut))
        assert_ok(append_piece(&c, &cache, &cut, random_below(&state, 2), &err));
    expect_snapshots(&c, &cache, shots);
    planned_unload(&on, &cache);
    planned_free(&c);
}

static void tokens_may_be_appended_in_any_pieces(void **state)
{
    (void)state;
    static const planned_layout layouts[] = {
        {.page_tokens = 1},
        {.page_tokens = 16, .heads_first = true},
        {.page_tokens = 7, .gaps = true},
    };
    uint64_t seed = 0;
    for (int heads = 0; heads < planned_count_heads(); heads++)
        for (size_t i = 0; i < ISB_COUNT(layouts); i++, seed++)
            check_filling(
                planned_draw(planned_heads_at(heads), (heads + i) % ops_count_elements(), 70, seed),
                layouts[i]);
}

static void pages_may_lie_beyond_two_billion_values(void **state)
{
    (void)state;
    check_filling((planned_spec){{8, 8, 128, 128}, ISB_BF16, 1, .n_keys = {40}},
                  (planned_layout){16, .first_page = 2097152 / 16});
}

/* The CPU refuses them, and a GPU skips them. */
static void tokens_without_a_page_write_nothing(void **state)
{
    (void)state;
    planned_case c =
        planned_make((planned_spec){{2, 2, 64, 64}, ISB_BF16, 4, .n_keys = {4, 4, 4, 4}});
    planned_buffers cache = planned_load(&on, &c, (planned_layout){.page_tokens = 4});
    snapshot shots[] = {take_snapshot(&c, &cache, cache.call.k, 64),
                        take_snapshot(&c, &cache, cache.call.v, 64)};
    piece cut = {4, {0, 1, 2, 3, 4}, {4, -1, 0, 0}, {0, 1, 2, 3}, .sources = {-1, -1, -1, -1}};
    cache.pages[2] = -1;
    cache.pages[3] = cache.call.n_keys;
    assert_int_equal(append_piece(&c, &cache, &cut, false, NULL),
                     rig_is_cpu() ? ISB_INVALID : ISB_OK);
    expect_snapshots(&c, &cache, shots);
    planned_unload(&on, &cache);
    planned_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_may_be_appended_in_any_pieces),
        cmocka_unit_test(pages_may_lie_beyond_two_billion_values),
        cmocka_unit_test(tokens_without_a_page_write_nothing),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
