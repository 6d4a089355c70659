/* Attention, with its norms and rotation, against float64. */
#include "support/attention_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* Values are up to 2 in size. In bf16 the error is that of rounding queries, keys and weights. */
#define F32_TOLERANCE 2e-5
#define BF16_TOLERANCE 4e-2
#define BF16_RMS_TOLERANCE 4e-3

static void norm_head(double *x, int32_t width, const float *norm)
{
    double squares = 0;
    for (int32_t i = 0; i < width; i++)
        squares += x[i] * x[i];
    for (int32_t i = 0; norm && i < width; i++)
        x[i] *= norm[i] / sqrt(squares / width + ATTENTION_EPSILON);
}

static void rotate_head(const attention_case *c, double *head, int32_t position)
{
    const isb_heads *heads = &c->spec.heads;
    ptrdiff_t n_pairs = (heads->width - heads->latent_width) / 2;
    bool adjacent = heads->latent_width && c->spec.has_norms;
    for (ptrdiff_t i = 0; c->frequencies && i < n_pairs; i++) {
        double *first = head + heads->latent_width + (adjacent ? 2 * i : i);
        double *second = first + (adjacent ? 1 : n_pairs);
        double angle = (float)position * c->frequencies[i];
        double a = *first * c->rotary_scale;
        double b = *second * c->rotary_scale;
        *first = a * cos(angle) - b * sin(angle);
        *second = b * cos(angle) + a * sin(angle);
    }
}

/* Of the queries, keys and values, or the queries and a latent's key. */
static size_t row_width(const attention_case *c)
{
    return c->qkv_width + (c->latent_keys ? (size_t)c->spec.heads.width : 0);
}

static double *prepare_sequence(const attention_case *c, int32_t seq)
{
    const isb_heads *heads = &c->spec.heads;
    double *qkv = host_array((size_t)c->spec.lengths[seq] * row_width(c), sizeof *qkv);
    for (int32_t position = 0; position < c->spec.lengths[seq]; position++) {
        size_t row = (size_t)c->first_rows[seq] + (size_t)position;
        double *x = qkv + position * row_width(c);
        for (size_t i = 0; i < row_width(c); i++)
            x[i] = i < c->qkv_width ? c->qkv[row * c->qkv_width + i]
                                    : c->latent_keys[row * (size_t)heads->width + i - c->qkv_width];
        for (int32_t head = 0; head < heads->n_query + heads->n_kv; head++, x += heads->width) {
            norm_head(x, isb_value_width(heads),
                      head < heads->n_query ? c->query_norm : c->key_norm);
            rotate_head(c, x, position);
        }
    }
    return qkv;
}

/* Scores here are small enough to need no maximum. */
static void attend(const attention_case *c, const double *qkv, int32_t position, ptrdiff_t head,
                   double *output)
{
    const isb_heads *heads = &c->spec.heads;
    ptrdiff_t width = heads->width;
    const double *query = qkv + position * row_width(c) + head * width;
    const double *key = qkv + (heads->n_query + head / (heads->n_query / heads->n_kv)) * width;
    double total = 0;
    ptrdiff_t value_width = isb_value_width(heads);
    ptrdiff_t key_to_value = heads->latent_width ? 0 : heads->n_kv * width;
    memset(output, 0, (size_t)value_width * sizeof *output);
    for (int32_t seen = 0; seen <= position; seen++, key += row_width(c)) {
        double score = 0;
        for (ptrdiff_t i = 0; i < width; i++)
            score += query[i] * key[i];
        double weight = exp(score * c->scale);
        total += weight;
        for (ptrdiff_t i = 0; i < value_width; i++)
            output[i] += weight * key[key_to_value + i];
    }
    for (ptrdiff_t i = 0; i < value_width; i++)
        output[i] /= total;
}

/* Checks every early position and a spread of the later ones. */
static void check(test_rig *rig, attention_spec spec)
{
    attention_case c = attention_make(spec);
    float *outputs = attention_run(rig, &c, (attention_schedule){.poisoned = true});
    double *expected = host_array(c.output_width, sizeof *expected);
    double tolerance = rig->device->dtype == ISB_F32 ? F32_TOLERANCE : BF16_TOLERANCE;
    double squares = 0;
    double n_checked = 0;
    for (int32_t seq = 0; seq < c.n_seqs; seq++) {
        double *qkv = prepare_sequence(&c, seq);
        for (int32_t position = 0; position < spec.lengths[seq];
             position += position < 66 ? 1 : 19) {
            for (ptrdiff_t head = 0; head < spec.heads.n_query; head++)
                attend(&c, qkv, position, head, expected + head * isb_value_width(&spec.heads));
            const float *actual = outputs + (c.first_rows[seq] + position) * c.output_width;
            for (size_t i = 0; i < c.output_width; i++, n_checked++) {
                double error = fabs(actual[i] - expected[i]);
                squares += error * error;
                if (!(error <= tolerance)) {
                    attention_describe(rig, spec);
                    fail_msg("sequence %d, position %d, column %zu: %g, not %g", seq, position, i,
                             actual[i], expected[i]);
                }
            }
        }
        free(qkv);
    }
    assert_true(sqrt(squares / n_checked) <= BF16_RMS_TOLERANCE);
    free(expected);
    free(outputs);
    attention_free(&c);
}

static void attention_matches_float64(void **state)
{
    (void)state;
    static const attention_spec specs[] = {
        {{2, 2, 64, 0, 0}, false, false, {1, 70, 33}}, {{9, 3, 64, 0, 0}, false, true, {300, 2}},
        {{8, 2, 128, 0, 0}, true, true, {65, 260}},    {{7, 1, 64, 0, 0}, true, false, {129}},
        {{8, 1, 128, 0, 0}, false, true, {64, 31}},    {{2, 1, 64, 0, 0}, true, true, {1600}},
        {{3, 1, 2, 0, 0}, true, true, {300, 5}},       {{4, 2, 80, 0, 0}, true, true, {100}},
        {{2, 1, 38, 0, 0}, false, true, {40, 290}},    {{131, 1, 6, 0, 0}, false, true, {40}},
        {{1, 1, 256, 0, 0}, false, true, {70}},        {{3, 1, 576, 512, 0}, true, true, {66, 3}},
        {{2, 1, 576, 512, 0}, false, true, {20}},      {{5, 1, 43, 37, 0}, false, true, {270}},
        {{4, 2, 256, 0, 64}, true, true, {130, 3}},    {{4, 2, 512, 0, 0}, true, true, {270, 3}},
    };
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (size_t i = 0; i < ISB_COUNT(specs); i++)
            if (rig_page_bytes(&rig, specs[i].heads) > 0)
                check(&rig, specs[i]);
        rig_close(&rig);
    }
}

/* Both scores are -131072, below any finite number that might stand for "masked". */
static void very_negative_scores_give_the_mean_of_the_values(void **state)
{
    (void)state;
    enum {
        WIDTH = 128
    };
    attention_case c = attention_make((attention_spec){{1, 1, WIDTH, 0, 0}, false, false, {2}});
    c.scale = 1;
    for (size_t i = 0; i < 2 * c.qkv_width; i++) {
        const float by_head[] = {32, -32, 1, 32, -32, 2};
        c.qkv[i] = by_head[i / WIDTH];
    }
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (int32_t chunk = 1; chunk <= 2; chunk++) {
            float *outputs = attention_run(&rig, &c, (attention_schedule){.max_chunk = chunk});
            for (size_t i = 0; i < WIDTH; i++)
                assert_true(outputs[i] == 1 && outputs[WIDTH + i] == 1.5F);
            free(outputs);
        }
        rig_close(&rig);
    }
    attention_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_matches_float64),
        cmocka_unit_test(very_negative_scores_give_the_mean_of_the_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
