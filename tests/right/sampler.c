/* The sampler against one that sorts the vocabulary and works in float64.
 *
 * A back end's exp is a few ulp from the reference's. So that tokens can be compared exactly, the
 * reference moves top_p, min_p and the random point away from the boundaries between tokens. */
#include "support/sampler_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* For log-probabilities, times 1 + their size. */
#define TOLERANCE 2e-6
/* The least distance from a boundary, as a share of the whole mass. */
#define CLEARANCE 1e-6

typedef struct candidate {
    int32_t token;
    float logit;
    double scaled; /* (logit - maximum) / temperature */
    double mass;
} candidate;

static int by_rank(const void *left, const void *right)
{
    const candidate *a = left;
    const candidate *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1) : a->token - b->token;
}

static int by_token(const void *left, const void *right)
{
    return ((const candidate *)left)->token - ((const candidate *)right)->token;
}

static void rank(candidate *list, int32_t n, float temperature)
{
    qsort(list, (size_t)n, sizeof *list, by_rank);
    for (int32_t i = 0; i < n; i++) {
        list[i].scaled = (list[i].logit - list[0].logit) / temperature;
        list[i].mass = exp(list[i].scaled);
    }
}

static double total_mass(const candidate *list, int32_t n)
{
    double total = 0;
    for (int32_t i = 0; i < n; i++)
        total += list[i].mass;
    return total;
}

/* The first entry with room to aim at whose mass ends past `*share`, which moves to its middle. */
static int32_t aim(const candidate *list, int32_t n, double *share)
{
    double total = total_mass(list, n);
    double wanted = *share;
    double end = 0;
    int32_t found = -1;
    for (int32_t i = 0; i < n && (found < 0 || end < wanted); i++) {
        double width = list[i].mass / total;
        end += width;
        if (width > 2 * CLEARANCE) {
            found = i;
            *share = end - width / 2;
        }
    }
    assert_true(found >= 0);
    return found;
}

static int32_t count_kept(const candidate *ranked, int32_t n, isb_sample_row *row)
{
    if (row->top_k > 0)
        n = ISB_MIN(n, row->top_k);
    if (row->top_p < 1) {
        double share = row->top_p;
        n = aim(ranked, n, &share) + 1;
        row->top_p = (float)share;
    }
    int32_t n_kept = 1;
    while (n_kept < n && ranked[n_kept].mass >= fmaxf(row->min_p, 1 / ISB_FULL_MASS))
        n_kept++;
    if (n_kept < n && row->min_p > 0 && row->min_p < 1)
        row->min_p = (float)((ranked[n_kept - 1].mass + ranked[n_kept].mass) / 2);
    return n_kept;
}

static void report(const candidate *ranked, int32_t n, int32_t n_top, sampler_outcome *outcome)
{
    double log_total = log(total_mass(ranked, n));
    for (int32_t i = 0; i < n_top; i++)
        outcome->top[i] = (isb_token_value){-1, -INFINITY};
    for (int32_t i = 0; i < n; i++) {
        isb_token_value entry = {ranked[i].token, (float)(ranked[i].scaled - log_total)};
        if (entry.token == outcome->chosen.token)
            outcome->chosen = entry;
        if (i < n_top && isfinite(entry.value))
            outcome->top[i] = entry;
    }
}

static sampler_outcome sample_plainly(sampler_case *c, size_t index)
{
    isb_sample_row *row = &c->rows[index];
    int32_t n = c->vocab_size;
    candidate *raw = host_array(2 * (size_t)n, sizeof *raw);
    candidate *adjusted = raw + n;
    for (int32_t token = 0; token < n; token++)
        raw[token] = adjusted[token] = (candidate){token, c->logits[index * n + token], 0, 0};
    for (int32_t i = 0; i < row->n_adjustments; i++) {
        const isb_adjustment *change = &c->adjustments[row->first_adjustment + i];
        adjusted[change->token].logit = isb_adjust(raw[change->token].logit, change);
    }
    for (int32_t token = 0; row->mask && token < n; token++)
        if (!(row->mask[token / 32] >> token % 32 & 1))
            adjusted[token].logit = -INFINITY;

    sampler_outcome outcome = {.chosen.token = row->forced_token};
    int32_t n_kept = n;
    rank(adjusted, n, row->temperature > 0 ? row->temperature : 1);
    if (row->forced_token < 0 && row->temperature == 0) {
        outcome.chosen.token = adjusted[0].token;
    } else if (row->forced_token < 0) {
        n_kept = count_kept(adjusted, n, row);
        qsort(adjusted, (size_t)n_kept, sizeof *adjusted, by_token);
        double share = (double)row->random * 0x1p-64;
        outcome.chosen.token = adjusted[aim(adjusted, n_kept, &share)].token;
        row->random = (uint64_t)(share * 0x1p64);
        qsort(adjusted, (size_t)n_kept, sizeof *adjusted, by_rank);
    }
    if (row->processed && row->forced_token < 0) {
        report(adjusted, n_kept, row->n_top, &outcome);
    } else {
        rank(raw, n, 1);
        report(raw, n, row->n_top, &outcome);
    }
    free(raw);
    return outcome;
}

static bool agree(isb_token_value expected, isb_token_value actual)
{
    return expected.token == actual.token &&
           (expected.value == actual.value ||
            fabs((double)expected.value - actual.value) <= TOLERANCE * (1 + fabsf(actual.value)));
}

static void check_against_sorting(test_rig *rig, int32_t n_rows, int32_t vocab_size)
{
    sampler_case c = sampler_make_varied(n_rows, vocab_size);
    sampler_outcome *expected = host_array((size_t)n_rows, sizeof *expected);
    sampler_add_masks(&c);
    for (int32_t i = 0; i < n_rows; i += 10)
        c.rows[i].top_k = 255 + i % 3; /* where a GPU changes its method */
    for (int32_t i = 0; i < n_rows; i++)
        expected[i] = sample_plainly(&c, (size_t)i);
    sampler_outcome *actual = sampler_run(rig, &c, 0, n_rows);
    for (int32_t i = 0; i < n_rows; i++) {
        const isb_sample_row *row = &c.rows[i];
        for (int32_t place = -1; place < row->n_top; place++) {
            isb_token_value a = place < 0 ? expected[i].chosen : expected[i].top[place];
            isb_token_value b = place < 0 ? actual[i].chosen : actual[i].top[place];
            if (!agree(a, b))
                fail_msg("vocabulary %d, row %d (temperature %g, top_k %d, top_p %g, min_p %g, "
                         "processed %d), place %d: expected %d at %.8g, got %d at %.8g",
                         vocab_size, i, row->temperature, row->top_k, row->top_p, row->min_p,
                         row->processed, place, a.token, a.value, b.token, b.value);
        }
    }
    free(actual);
    free(expected);
    sampler_free(&c);
}

static void every_setting_matches_a_sorting_sampler(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    check_against_sorting(&rig, 20, 1);
    check_against_sorting(&rig, 200, 7);
    check_against_sorting(&rig, 400, 259);
    check_against_sorting(&rig, 200, 3001);
    check_against_sorting(&rig, 12, 151936);
    rig_close(&rig);
}

/* Equal logits have exact masses, so the boundaries themselves can be tested. */
static void ties_go_to_the_lowest_ids(void **state)
{
    (void)state;
    static const struct {
        float temperature;
        int32_t top_k;
        float top_p;
        int32_t token;
        uint64_t random;
    } cases[] = {
        {0, 0, 1, 0, UINT64_MAX},
        {1, 0, 1, 0, 0},
        {1, 0, 1, 4095, UINT64_MAX},
        {1, 0, 1, 2047, UINT64_MAX / 2},
        {1, 0, 1, 2048, UINT64_MAX / 2 + 1},
        {1, 700, 1, 699, UINT64_MAX},
        {1, 0, 0.25F, 1023, UINT64_MAX},
        {1, 0, 0.2501F, 1024, UINT64_MAX},
        {1, 100, 0.5F, 49, UINT64_MAX},
        {1, 0, 1e-30F, 0, UINT64_MAX},
        {1e-30F, 0, 1, 4095, UINT64_MAX},
        {1e30F, 3, 1, 2, UINT64_MAX},
    };
    sampler_case c = sampler_make_plain(ISB_COUNT(cases), 4096);
    for (int32_t i = 0; i < c.n_rows; i++) {
        c.logits[(size_t)i * c.vocab_size] = -0.0F;
        c.rows[i].temperature = cases[i].temperature;
        c.rows[i].top_k = cases[i].top_k;
        c.rows[i].top_p = cases[i].top_p;
        c.rows[i].random = cases[i].random;
    }
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *outcomes = sampler_run(&rig, &c, 0, c.n_rows);
    for (int32_t i = 0; i < c.n_rows; i++)
        assert_int_equal(outcomes[i].chosen.token, cases[i].token);
    free(outcomes);
    rig_close(&rig);
    sampler_free(&c);
}

static void draws_follow_the_distribution(void **state)
{
    (void)state;
    enum {
        N_DRAWS = 8000,
        VOCAB_SIZE = 24,
        TOP_K = 16
    };
    sampler_case c = sampler_make_plain(N_DRAWS, VOCAB_SIZE);
    uint64_t seed = 3;
    for (size_t i = 0; i < N_DRAWS; i++) {
        for (int32_t token = 0; token < VOCAB_SIZE; token++)
            c.logits[i * VOCAB_SIZE + token] = -0.125F * (float)(token * 7 % VOCAB_SIZE);
        c.rows[i].temperature = 0.5F;
        c.rows[i].top_k = TOP_K;
        c.rows[i].random = random_bits(&seed);
    }
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *outcomes = sampler_run(&rig, &c, 0, N_DRAWS);
    double counts[TOP_K] = {0};
    for (size_t i = 0; i < N_DRAWS; i++) {
        int32_t place = outcomes[i].chosen.token * 7 % VOCAB_SIZE;
        assert_in_range(place, 0, TOP_K - 1);
        counts[place]++;
    }
    double ratio = exp(-0.25);
    double chi_squared = 0;
    for (int place = 0; place < TOP_K; place++) {
        double expected = N_DRAWS * pow(ratio, place) * (1 - ratio) / (1 - pow(ratio, TOP_K));
        chi_squared += pow(counts[place] - expected, 2) / expected;
    }
    assert_true(chi_squared < 37.7); /* the 99.9th percentile at 15 degrees of freedom */
    free(outcomes);
    rig_close(&rig);
    sampler_free(&c);
}

static void a_row_without_a_choice_fails_alone(void **state)
{
    (void)state;
    enum {
        VOCAB_SIZE = 3
    };
    static const float logits[][VOCAB_SIZE] = {
        {0, 1, NAN}, {INFINITY, 0, 0}, {-INFINITY, -INFINITY, -INFINITY}, {-INFINITY, 0, -INFINITY},
        {0, 0, 0},   {0, 1, NAN},      {-INFINITY, 2, -INFINITY},
    };
    static const int32_t expected[] = {
        ISB_LOGITS_NOT_FINITE,
        ISB_LOGITS_NOT_FINITE,
        ISB_LOGITS_NOT_FINITE,
        ISB_NO_TOKEN_LEFT,
        ISB_NO_TOKEN_LEFT,
        ISB_LOGITS_NOT_FINITE,
        1,
    };
    sampler_case c = sampler_make_plain(ISB_COUNT(logits), VOCAB_SIZE);
    memcpy(c.logits, logits, sizeof logits);
    c.rows[3].n_adjustments = c.rows[4].n_adjustments = 1;
    c.adjustments[c.rows[3].first_adjustment] = (isb_adjustment){1, 1, -INFINITY};
    c.adjustments[c.rows[4].first_adjustment] = (isb_adjustment){1, 1, INFINITY};
    c.rows[5].forced_token = 0;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *outcomes = sampler_run(&rig, &c, 0, c.n_rows);
    for (int32_t i = 0; i < c.n_rows; i++)
        assert_int_equal(outcomes[i].chosen.token, expected[i]);
    free(outcomes);
    rig_close(&rig);
    sampler_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_setting_matches_a_sorting_sampler),
        cmocka_unit_test(ties_go_to_the_lowest_ids),
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(a_row_without_a_choice_fails_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
