/* What may not change a bit of ops.h's attention. An argument picks tests by a pattern. */
#include "support/ops_test.h"
#include "support/planned_case.h"

#include <math.h>
#include <stdlib.h>

/* Sanitizers look for stray accesses, which fewer cases show as well. */
#ifdef __SANITIZE_ADDRESS__
#define STEP 5
#else
#define STEP 1
#endif

static const planned_layout dense = {0};

/* Frees `actual`, the result of `c`. */
static void expect(const char *what, const planned_case *c, planned_layout layout,
                   const float *expected, float *actual)
{
    bool same = same_bits(expected, actual, planned_rows(c), planned_columns(c));
    free(actual);
    if (!same) {
        planned_describe(c, layout);
        fail_msg("%s changed the bits", what);
    }
}

static void expect_run(const char *what, const planned_case *c, planned_layout layout,
                       const float *expected)
{
    expect(what, c, layout, expected, planned_run(&on, c, layout));
}

static void expect_slice(const planned_case *c, const float *whole, int32_t seq, int32_t first,
                         int32_t n_queries, planned_layout layout)
{
    planned_case slice = planned_slice(c, seq, first, n_queries);
    size_t row = (size_t)(c->first_query[seq] + first) * (size_t)c->spec.heads.n_qo;
    float *actual = planned_run(&on, &slice, layout);
    bool same = same_bits(whole + row * planned_columns(c), actual, planned_rows(&slice),
                          planned_columns(c));
    free(actual);
    planned_free(&slice);
    if (!same) {
        planned_describe(c, layout);
        fail_msg("%d queries of sequence %d, from its query %d, differ when run alone", n_queries,
                 seq, first);
    }
}

static void expect_each_alone(const planned_case *c, const float *whole)
{
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++)
        expect_slice(c, whole, seq, 0, c->spec.n_queries[seq], dense);
}

/* `kinds` are one case: causal, with that as a mask, and with a mask that is all false. */
static void check_calls_in_turn(planned_case kinds[3], int32_t n_seqs,
                                const planned_buffers *buffers, const float *whole,
                                const float *nothing)
{
    static const char *const names[] = {"the causal call", "the causal mask", "the false mask"};
    static const int orders[2][6] = {{0, 1, 2, 0, 2, 1}, {1, 0, 2, 1, 2, 0}};
    isb_attention_plan *plans[3] = {NULL};
    for (size_t i = 0; i < ISB_COUNT(orders[0]); i++) {
        int kind = orders[n_seqs % 2][i];
        planned_case batch = kinds[kind];
        batch.spec.n_seqs = n_seqs;
        plans[kind] = plans[kind] ? plans[kind] : planned_plan(&on, &batch, buffers);
        expect(names[kind], &batch, dense, kind == 2 ? nothing : whole,
               planned_call(&on, &batch, buffers, plans[kind]));
    }
    for (size_t i = 0; i < ISB_COUNT(plans); i++)
        isb_attention_plan_destroy(plans[i]);
}

static void a_mask_belongs_to_its_plan_alone(void **state)
{
    (void)state;
    for (int i = 0; i < planned_count_stale_mask_specs(); i += STEP) {
        planned_case c = planned_make(planned_stale_mask_spec(i));
        float *whole = planned_run(&on, &c, dense);
        expect_each_alone(&c, whole);
        expect_run("paging", &c, (planned_layout){.page_tokens = 16}, whole);
        float *nothing = host_array(planned_rows(&c) * planned_columns(&c), sizeof *nothing);
        for (size_t row = 1; row <= planned_rows(&c); row++)
            nothing[row * planned_columns(&c) - 1] = -INFINITY;

        planned_case kinds[] = {c, c, c};
        planned_spell_mask(&kinds[1]);
        kinds[2].mask = host_array((size_t)c.first_pair[c.spec.n_seqs], 1);
        planned_buffers buffers = planned_load(&on, &c, dense);
        for (int32_t n_seqs = 1; n_seqs <= c.spec.n_seqs; n_seqs += STEP)
            check_calls_in_turn(kinds, n_seqs, &buffers, whole, nothing);
        planned_unload(&on, &buffers);
        free(kinds[1].mask);
        free(kinds[2].mask);
        free(nothing);
        free(whole);
        planned_free(&c);
    }
}

/* Gives `check` random cases of all heads and types, each with its result. */
static void for_random_cases(uint64_t seed, void (*check)(planned_case *c, const float *whole))
{
    for (int heads = 0; heads < planned_count_heads(); heads++) {
        for (int element = 0; element < ops_count_elements(); element++) {
            for (int i = 0; i < (rig_is_cpu() ? 2 : 6); i++, seed++) {
                if (seed % STEP != 0)
                    continue;
                planned_case c = planned_make(planned_draw(planned_heads_at(heads), element,
                                                           rig_is_cpu() ? 330 : 1200, seed));
                float *whole = planned_run(&on, &c, dense);
                check(&c, whole);
                free(whole);
                planned_free(&c);
            }
        }
        seed++;
    }
}

static void check_alone(planned_case *c, const float *whole)
{
    expect_each_alone(c, whole);
}

static void each_sequence_has_the_bits_it_has_alone(void **state)
{
    (void)state;
    for_random_cases(100, check_alone);
}

static void check_layouts(planned_case *c, const float *whole)
{
    static const planned_layout layouts[] = {
        {.n_padding = 3, .gaps = true},
        {.heads_first = true, .packed_mask = true},
        {.page_tokens = 1},
        {.page_tokens = 16, .n_padding = 70, .heads_first = true},
        {.page_tokens = 37, .gaps = true},
    };
    for (size_t i = 0; i < ISB_COUNT(layouts); i++)
        expect_run("the layout", c, layouts[i], whole);
    planned_spell_mask(c);
    expect_run("spelling out the mask", c, dense, whole);
    expect_run("spelling out the mask", c, (planned_layout){64, .packed_mask = true}, whole);
}

static void the_form_of_keys_and_masks_changes_nothing(void **state)
{
    (void)state;
    for_random_cases(200, check_layouts);
}

static void check_cuts(planned_case *c, const float *whole)
{
    uint64_t state = c->spec.seed;
    for (int32_t first = 0, n = 0; first < c->spec.n_queries[0]; first += n) {
        n = random_below(&state, 3) ? 1 + random_below(&state, c->spec.n_queries[0] - first) : 1;
        expect_slice(c, whole, 0, first, n, dense);
    }
}

static void queries_may_be_cut_anywhere(void **state)
{
    (void)state;
    for_random_cases(300, check_cuts);
}

static void check_long_prompt(planned_spec spec)
{
    static const int32_t lengths[] = {1,   64,   65,   256,  257,  512, 513,
                                      600, 2048, 2049, 2500, 4096, 4097};
    planned_case c = planned_make(spec);
    float *whole = planned_run(&on, &c, dense);
    int32_t n_queries = spec.n_queries[0];
    for (size_t i = 0; i < ISB_COUNT(lengths) && lengths[i] < n_queries; i++) {
        planned_layout layout = {.page_tokens = i % 2 ? 16 : 0};
        expect_slice(&c, whole, 0, lengths[i] - 1, 1, layout);
        if (i % 3 == 0)
            expect_slice(&c, whole, 0, lengths[i] / 2, lengths[i] - lengths[i] / 2 + 4, layout);
    }
    expect_slice(&c, whole, 0, n_queries - 1, 1, dense);
    expect_slice(&c, whole, 0, n_queries - 3, 3, dense);
    expect_slice(&c, whole, 1, 0, 1, dense);
    free(whole);
    planned_free(&c);
}

static void one_query_over_many_keys_equals_its_row_of_the_prompt(void **state)
{
    (void)state;
    int32_t n = rig_is_cpu() ? 530 : 4300;
    for (int i = 0; i < planned_count_heads(); i += rig_is_cpu() ? 2 * STEP : 1) {
        planned_spec spec = {
            planned_heads_at(i), i % ops_count_elements(),         2, {n, 1}, {n, 2 * n + 77},
            .causal = true,      .soft_cap = i % 4 == 2 ? 5.0F : 0};
        check_long_prompt(spec);
        if (i % 2 == 0) {
            spec.window = i % 4 ? n / 6 : n / 2 + 100;
            check_long_prompt(spec);
        } else {
            spec.mask_share = 0.3F;
            check_long_prompt(spec);
        }
    }
}

static void fill_key(planned_case *c, int32_t seq, int32_t key, float value)
{
    planned_heads heads = c->spec.heads;
    ptrdiff_t first_head = (ptrdiff_t)(c->first_key[seq] + key) * heads.n_kv;
    for (ptrdiff_t i = 0; i < heads.n_kv * heads.qk; i++)
        c->k[first_head * heads.qk + i] = i % 3 ? value : -value;
    for (ptrdiff_t i = 0; i < heads.n_kv * heads.vo; i++)
        c->v[first_head * heads.vo + i] = i % 3 ? value : -value;
}

static void poison_unseen_keys(planned_case *c)
{
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        for (int32_t key = 0; key < c->spec.n_keys[seq]; key++) {
            bool seen = false;
            for (int32_t query = 0; query < c->spec.n_queries[seq] && !seen; query++)
                seen = planned_sees(c, seq, query, key);
            if (!seen)
                fill_key(c, seq, key, key % 4 ? NAN : INFINITY);
        }
    }
}

static void check_unseen_nans(planned_case *c, const float *whole)
{
    poison_unseen_keys(c);
    expect_run("NaN in unseen keys", c, dense, whole);
    expect_run("NaN in unseen keys", c, (planned_layout){.page_tokens = 16}, whole);

    /* And again with holes among the keys that are seen. */
    planned_spell_mask(c);
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++)
        for (int64_t i = 0; i < c->first_pair[seq + 1] - c->first_pair[seq]; i++)
            c->mask[c->first_pair[seq] + i] &= i % c->spec.n_keys[seq] % 7 != 3;
    float *holed = planned_run(&on, c, dense);
    poison_unseen_keys(c);
    expect_run("NaN in masked keys", c, dense, holed);
    free(holed);
}

static void a_key_that_no_row_sees_may_be_nan(void **state)
{
    (void)state;
    for_random_cases(400, check_unseen_nans);
}

/* Spoils two keys of each sequence, and compares the rows that see neither. */
static void check_spoiled_keys(planned_case *c, const float *whole, float value)
{
    int32_t spoiled[PLANNED_MAX_SEQS][2];
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        spoiled[seq][0] = c->spec.n_keys[seq] - 1;
        spoiled[seq][1] = ISB_MAX(c->spec.n_keys[seq] - 1 - c->spec.n_queries[seq] / 2, 0);
        for (int i = 0; i < 2 && c->spec.n_keys[seq] > 0; i++)
            fill_key(c, seq, spoiled[seq][i], value);
    }
    float *actual = planned_run(&on, c, dense);
    size_t query_values = (size_t)c->spec.heads.n_qo * planned_columns(c);
    for (int32_t seq = 0; seq < c->spec.n_seqs; seq++) {
        for (int32_t query = 0; query < c->spec.n_queries[seq] && c->spec.n_keys[seq]; query++) {
            size_t at = (size_t)(c->first_query[seq] + query) * query_values;
            if (!planned_sees(c, seq, query, spoiled[seq][0]) &&
                !planned_sees(c, seq, query, spoiled[seq][1]))
                continue;
            assert_true(isfinite(value) || isnan(actual[at]));
            memcpy(actual + at, whole + at, query_values * sizeof *actual);
        }
    }
    expect("a key that only other rows see", c, dense, whole, actual);
}

static void check_huge_keys(planned_case *c, const float *whole)
{
    check_spoiled_keys(c, whole, c->spec.element == ISB_F16 ? 65504 : 0x1.FEp127F);
    if (rig_is_cpu())
        check_spoiled_keys(c, whole, NAN);
}

static void a_huge_key_changes_no_row_that_cannot_see_it(void **state)
{
    (void)state;
    for_random_cases(500, check_huge_keys);
}

static void each_packed_mask_begins_a_new_byte(void **state)
{
    (void)state;
    static const uint8_t booleans[] = {1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 1};
    planned_case c =
        planned_make((planned_spec){{1, 1, 64, 64}, ISB_BF16, 2, {3, 2}, {3, 5}, .mask_share = 1});
    memcpy(c.mask, booleans, sizeof booleans);
    float *expected = planned_run(&on, &c, dense);
    isb_attention_options options = {sizeof options,
                                     2,
                                     1,
                                     1,
                                     64,
                                     64,
                                     c.first_query,
                                     c.first_key,
                                     .mask = (const uint8_t[]){0x99, 0x01, 0x26, 0x03},
                                     .mask_bytes = 4,
                                     .mask_packed = true};
    isb_attention_plan *plan = NULL;
    assert_ok(isb_attention_plan_create(on.ops, &options, &plan, &err));
    planned_buffers buffers = planned_load(&on, &c, dense);
    expect("packing", &c, dense, expected, planned_call(&on, &c, &buffers, plan));
    isb_attention_plan_destroy(plan);
    planned_unload(&on, &buffers);
    free(expected);
    planned_free(&c);
}

static void a_sequence_may_have_no_queries_or_no_keys(void **state)
{
    (void)state;
    const planned_spec specs[] = {
        {{4, 1, 128, 128}, ISB_BF16, 3, {1, 0, 1}, {4, 0, 6}, .causal = true},
        {{4, 1, 128, 128}, ISB_F16, 3, {2, 0, 1}, {0, 5, 0}, .mask_share = 1},
        {{4, 1, 128, 128}, ISB_BF16, .n_seqs = 0},
    };
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        planned_case c = planned_make(specs[i]);
        float *whole = planned_run(&on, &c, dense);
        expect_each_alone(&c, whole);
        expect_run("padding", &c, (planned_layout){.page_tokens = 4, .n_padding = 2}, whole);
        free(whole);
        planned_free(&c);
    }
}

static void leaving_out_the_log_sum_exp_changes_nothing(void **state)
{
    (void)state;
    planned_case c = planned_make(
        (planned_spec){{4, 1, 128, 128}, ISB_BF16, 2, {9, 1}, {9, 700}, .causal = true});
    planned_buffers buffers = planned_load(&on, &c, (planned_layout){.n_padding = 1});
    isb_attention_plan *plan = planned_plan(&on, &c, &buffers);
    float *outputs[2];
    for (int i = 0; i < 2; i++) {
        isb_attention_buffers call = buffers.call;
        call.lse = i == 0 ? NULL : call.lse;
        assert_ok(isb_attention_run(on.ops, plan, &call, &err));
        outputs[i] = ops_read(&on, ISB_BF16, call.out.data, buffers.n_out_values);
    }
    assert_true(same_bits(outputs[1], outputs[0], buffers.n_out_values / 128, 128));
    free(outputs[0]);
    free(outputs[1]);
    isb_attention_plan_destroy(plan);
    planned_unload(&on, &buffers);
    planned_free(&c);
}

static void pages_may_lie_beyond_two_billion_values(void **state)
{
    (void)state;
    planned_case c = planned_make(
        (planned_spec){{8, 8, 128, 128}, ISB_BF16, 2, {40, 1}, {40, 40}, .causal = true});
    float *expected = planned_run(&on, &c, (planned_layout){.page_tokens = 16});
    expect_run("the place of the pages", &c, (planned_layout){16, .first_page = 2097152 / 16},
               expected);
    free(expected);
    planned_free(&c);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mask_belongs_to_its_plan_alone),
        cmocka_unit_test(each_sequence_has_the_bits_it_has_alone),
        cmocka_unit_test(the_form_of_keys_and_masks_changes_nothing),
        cmocka_unit_test(queries_may_be_cut_anywhere),
        cmocka_unit_test(one_query_over_many_keys_equals_its_row_of_the_prompt),
        cmocka_unit_test(a_key_that_no_row_sees_may_be_nan),
        cmocka_unit_test(a_huge_key_changes_no_row_that_cannot_see_it),
        cmocka_unit_test(each_packed_mask_begins_a_new_byte),
        cmocka_unit_test(a_sequence_may_have_no_queries_or_no_keys),
        cmocka_unit_test(leaving_out_the_log_sum_exp_changes_nothing),
        cmocka_unit_test(pages_may_lie_beyond_two_billion_values),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
