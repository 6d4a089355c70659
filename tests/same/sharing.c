/* Sequences that share pages get the bits that they get alone. */
#include "support/rig.h"
#include "support/test.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_SEQS = 48,
    MAX_PAGES = 128, /* of a sequence */
    MAX_ROWS = 4096,
    CHUNK = 3, /* the tokens of those that do not decode */
};

typedef struct family {
    isb_heads heads;
    int32_t window;
    float soft_cap;
    int32_t n_seqs;
    int32_t prompt_tokens; /* of the first sequence, from which all others descend */
    int32_t most_own;      /* tokens that a sequence adds to those it takes */
} family;

/* A layer, and sequences whose last tokens are still to run. */
typedef struct scene {
    test_rig rig;
    isb_runner *runner;
    isb_latent_attention call;
    uint64_t seed;
    size_t qkv_width, output_width, value_bytes;
    int32_t n_pages;
    int32_t tables[MAX_SEQS][MAX_PAGES];
    int32_t lengths[MAX_SEQS];
} scene;

static void attend(void *context)
{
    scene *s = context;
    if (s->call.key.data)
        s->rig.ops->attend_latent(s->runner, &s->call);
    else
        s->rig.ops->attend(s->runner, &s->call.attention);
}

static void set_up_layer(scene *s, const family *f)
{
    test_rig *rig = &s->rig;
    const isb_heads *heads = &f->heads;
    size_t width = (size_t)heads->width;
    s->value_bytes = (size_t)rig->device->activation_bytes;
    s->qkv_width = (size_t)(heads->n_query + (heads->latent_width ? 0 : 2 * heads->n_kv)) * width;
    s->output_width = (size_t)heads->n_query * (size_t)isb_value_width(heads);
    s->runner =
        rig_runner(rig, (isb_runner_limits){.max_rows = MAX_ROWS,
                                            .max_seqs = MAX_SEQS,
                                            .max_context = MAX_PAGES * rig->device->page_tokens,
                                            .views = {{*heads, f->window}},
                                            .n_views = 1});
    size_t n_tokens = (size_t)f->prompt_tokens + (size_t)f->n_seqs * (size_t)(f->most_own + CHUNK);
    size_t pool_bytes = (n_tokens / (size_t)rig->device->page_tokens + 2 * (size_t)f->n_seqs) *
                        rig_page_bytes(rig, *heads);
    s->call.attention = (isb_attention){
        .heads = *heads,
        .window = f->window,
        .soft_cap = f->soft_cap,
        .scale = 1.5F / sqrtf((float)width),
        .qkv = rig_allocate(rig, MAX_ROWS * s->qkv_width * s->value_bytes),
        .output = rig_allocate(rig, MAX_ROWS * s->output_width * s->value_bytes),
        .pages = rig_allocate(rig, pool_bytes),
    };
    rig->ops->poison(s->runner, s->call.attention.pages, pool_bytes);
    if (!heads->latent_width)
        return;
    /* Any numbers will do for the norm and for RoPE, if they are the same in every row. */
    float *numbers = random_floats(&s->seed, MAX_ROWS * width, 0.5F, 0.5F);
    size_t n_rotated = width - (size_t)heads->latent_width;
    for (size_t i = n_rotated; i < MAX_ROWS * width; i++)
        numbers[i] = numbers[i - n_rotated];
    s->call.attention.rotary_table = rig_copy(rig, numbers, MAX_ROWS * width);
    s->call.attention.key_norm = (isb_norm){rig_copy(rig, numbers, width), 1e-3F};
    free(numbers);
    char *unrotated = rig_allocate(rig, MAX_ROWS * s->qkv_width * s->value_bytes);
    s->call.unrotated = (isb_places){unrotated, (int64_t)s->qkv_width, heads->width};
    s->call.key = (isb_places){unrotated, (int64_t)s->qkv_width, 0};
}

static void run_step(scene *s, isb_step step, const float *qkv, float *outputs)
{
    static const int32_t tokens[MAX_ROWS];
    step.tokens = tokens;
    step.n_rows = step.cu_seqlens[step.n_seqs];
    size_t n_rows = (size_t)step.n_rows;
    s->rig.ops->poison(s->runner, s->call.attention.output,
                       n_rows * s->output_width * s->value_bytes);
    assert_ok(s->rig.ops->collect(s->runner, NULL, &err));
    rig_write(&s->rig, s->call.attention.qkv, qkv, n_rows * s->qkv_width, s->value_bytes);
    if (s->call.key.data)
        rig_write(&s->rig, s->call.key.data, qkv, n_rows * s->qkv_width, s->value_bytes);
    assert_ok(s->rig.ops->run_step(s->runner, &step, attend, s, &err));
    if (outputs)
        rig_read(s->runner, outputs, s->call.attention.output, n_rows * s->output_width,
                 s->value_bytes);
}

static void run_alone(scene *s, const int32_t *table, int32_t start, int32_t n_tokens,
                      const float *qkv, float *outputs)
{
    const int32_t cu_seqlens[] = {0, n_tokens};
    isb_step step = {
        .n_seqs = 1, .cu_seqlens = cu_seqlens, .start_positions = &start, .page_tables = &table};
    run_step(s, step, qkv, outputs);
}

static float *make_rows(scene *s, int32_t n_rows)
{
    float *qkv = random_floats(&s->seed, (size_t)n_rows * s->qkv_width, 0, 2);
    round_to_bf16(qkv, (size_t)n_rows * s->qkv_width);
    return qkv;
}

/* It takes the prompt's full pages, or any number of an earlier sequence's. In the last sequence's
 * own tokens, one is not finite. */
static void add_sequence(scene *s, const family *f, int32_t seq)
{
    int32_t page_tokens = s->rig.device->page_tokens;
    int32_t n_taken = seq ? f->prompt_tokens / page_tokens : 0;
    int32_t parent = seq ? random_below(&s->seed, seq) : 0;
    if (seq && random_below(&s->seed, 3) == 0) {
        int32_t n_full = s->lengths[parent] / page_tokens;
        n_taken = n_full - random_below(&s->seed, random_below(&s->seed, 2) ? 2 : n_full + 1);
        n_taken = ISB_MAX(n_taken, 0);
    } else {
        parent = 0;
    }
    bool is_last = seq == f->n_seqs - 1;
    int32_t n_own = seq ? ISB_MAX(random_below(&s->seed, f->most_own), is_last) : f->prompt_tokens;
    s->lengths[seq] = n_taken * page_tokens + n_own;
    assert_true(s->lengths[seq] + CHUNK <= MAX_PAGES * page_tokens);
    for (int32_t i = 0; i < ISB_CEIL_DIV(s->lengths[seq] + CHUNK, page_tokens); i++)
        s->tables[seq][i] = i < n_taken ? s->tables[parent][i] : s->n_pages++;
    if (n_own == 0)
        return;
    float *qkv = make_rows(s, n_own);
    for (size_t i = 0; is_last && i < s->qkv_width; i++)
        qkv[(size_t)(n_own - 1) * s->qkv_width + i] = INFINITY;
    run_alone(s, s->tables[seq], n_taken * page_tokens, n_own, qkv, NULL);
    free(qkv);
}

/* All run their next tokens together, in a shuffled order, and then again alone. */
static bool step_changes_nothing(scene *s, int32_t n_seqs, bool is_mixed)
{
    int32_t order[MAX_SEQS] = {0};
    for (int32_t i = 0; i < n_seqs; i++) {
        int32_t other = random_below(&s->seed, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    int32_t cu_seqlens[MAX_SEQS + 1] = {0};
    int32_t starts[MAX_SEQS];
    const int32_t *tables[MAX_SEQS];
    for (int32_t i = 0; i < n_seqs; i++) {
        cu_seqlens[i + 1] = cu_seqlens[i] + (is_mixed && i % 7 == 1 ? CHUNK : 1);
        starts[i] = s->lengths[order[i]];
        tables[i] = s->tables[order[i]];
    }
    size_t n_rows = (size_t)cu_seqlens[n_seqs];
    float *qkv = make_rows(s, cu_seqlens[n_seqs]);
    float *together = host_array(n_rows * s->output_width, sizeof *together);
    float *alone = host_array(n_rows * s->output_width, sizeof *alone);
    run_step(s, (isb_step){0, n_seqs, NULL, cu_seqlens, starts, .page_tables = tables}, qkv,
             together);
    for (int32_t i = 0; i < n_seqs; i++) {
        size_t row = (size_t)cu_seqlens[i];
        run_alone(s, tables[i], starts[i], cu_seqlens[i + 1] - cu_seqlens[i],
                  qkv + row * s->qkv_width, alone + row * s->output_width);
        assert_int_equal(isnan(alone[row * s->output_width]) != 0, order[i] == n_seqs - 1);
    }
    for (size_t i = 0; i < n_rows * s->output_width; i++) /* NaN has no fixed bits */
        if (isnan(alone[i]) && isnan(together[i]))
            together[i] = alone[i];
    bool is_same = same_bits(alone, together, n_rows, s->output_width);
    free(qkv);
    free(together);
    free(alone);
    return is_same;
}

static void check_family(const family *f, uint64_t seed)
{
    scene *s = host_array(1, sizeof *s);
    s->rig = rig_open(NULL, rig_dtype((int)seed % rig_count_dtypes()), 1 + (int32_t)seed % 3);
    s->seed = seed;
    set_up_layer(s, f);
    for (int32_t seq = 0; seq < f->n_seqs; seq++)
        add_sequence(s, f, seq);
    for (int is_mixed = 0; is_mixed < 2; is_mixed++)
        if (!step_changes_nothing(s, f->n_seqs, is_mixed))
            fail_msg("seed %d: %d/%d heads of %d, window %d, mixed %d", (int)seed, f->heads.n_query,
                     f->heads.n_kv, f->heads.width, f->window, is_mixed);
    /* The CPU shares no keys once a window has begun to slide. */
    bool slides = f->window && f->window < f->prompt_tokens;
    if (s->runner->n_shared_keys == 0 && !(rig_is_cpu() && slides))
        fail_msg("seed %d: no key was shared, so this shows nothing", (int)seed);
    s->rig.ops->runner_destroy(s->runner);
    rig_close(&s->rig);
    free(s);
}

static void sharing_pages_changes_nothing(void **state)
{
    (void)state;
    static const family families[] = {
        {{4, 2, 64, 0, 0}, 0, 0, 40, 600, 70},      {{7, 1, 128, 0, 0}, 0, 2, 30, 1030, 150},
        {{3, 3, 64, 0, 0}, 0, 0, 48, 300, 3},       {{4, 1, 64, 0, 0}, 700, 0, 24, 1100, 200},
        {{6, 2, 64, 0, 0}, 200, 1.5F, 20, 530, 40}, {{2, 1, 576, 512, 0}, 0, 0, 12, 330, 30},
        {{4, 2, 64, 0, 0}, 560, 0, 30, 520, 80},
    };
    for (size_t i = 0; i < ISB_COUNT(families); i++)
        for (uint64_t round = 0; round < (rig_is_cpu() ? 1 : 3); round++)
            check_family(&families[i], 1 + i + 100 * round);
}

/* Only so much work fills a GPU's tasks with members. */
static void nor_does_it_at_a_real_models_size(void **state)
{
    (void)state;
    static const family families[] = {
        {{32, 8, 128, 0, 0}, 0, 0, 48, 2040, 100},   {{16, 8, 128, 0, 0}, 0, 0, 48, 2048, 600},
        {{8, 8, 64, 0, 0}, 0, 0, 48, 4000, 20},      {{16, 8, 128, 0, 0}, 1024, 0, 48, 1500, 300},
        {{16, 1, 576, 512, 0}, 0, 0, 48, 2000, 100}, {{32, 1, 128, 0, 0}, 0, 0, 48, 3000, 10},
    };
    if (rig_is_cpu())
        skip();
    for (size_t i = 0; i < ISB_COUNT(families); i++)
        check_family(&families[i], 1000 + i);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sharing_pages_changes_nothing),
        cmocka_unit_test(nor_does_it_at_a_real_models_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
