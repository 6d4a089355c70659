/* A network whose layers differ in heads, window and soft cap. However its sequences are cut into
 * steps, each layer's attention has the bits that isb_attention_run gives for whole sequences. */
#include "model/cache.h"
#include "model/forward.h"
#include "model/layers/layers.h"
#include "model/model.h"
#include "support/ops_rig.h"
#include "support/test.h"

#include <stdlib.h>

enum {
    N_SEQS = 2,
    N_LAYERS = 4,
    HIDDEN = 128,
    VOCAB = 300,
    MAX_ROWS = 320,
    MAX_PAGES = 48, /* of a sequence */
    N_TOKENS = 1330,
};

static const int32_t starts[N_SEQS + 1] = {0, 1200, N_TOKENS};

static const isb_attention_spec specs[N_LAYERS] = {
    {{4, 2, 64, 0, 0}, .window = 40, .soft_cap = 1.5F, .rotary = ISB_NO_ROTARY},
    {{3, 1, 128, 0, 0}, .rotary = ISB_NO_ROTARY},
    {{4, 2, 64, 0, 0}, .window = 600, .rotary = ISB_NO_ROTARY},
    {{3, 1, 128, 0, 0}, .soft_cap = 2, .rotary = ISB_NO_ROTARY},
};

static size_t query_width(const isb_heads *heads)
{
    return (size_t)heads->n_query * (size_t)heads->width;
}

static size_t qkv_width(const isb_heads *heads)
{
    return query_width(heads) + 2 * (size_t)heads->n_kv * (size_t)heads->width;
}

/* What went into each layer's kernel and came out: in the last step, and for all tokens. */
static struct {
    const isb_backend *real;
    isb_runner *runner;
    struct {
        void *step_qkv, *step_output;
        float *qkv, *output;
    } layers[N_LAYERS];
} watch;

static void watched_attend(isb_runner *runner, const isb_attention *attention)
{
    size_t index = 0;
    while (specs[index].window != attention->window || specs[index].soft_cap != attention->soft_cap)
        index++;
    size_t column_bytes = MAX_ROWS * (size_t)runner->device->activation_bytes;
    watch.runner = runner;
    watch.real->copy(runner, watch.layers[index].step_qkv, attention->qkv,
                     column_bytes * qkv_width(&attention->heads));
    watch.real->attend(runner, attention);
    watch.real->copy(runner, watch.layers[index].step_output, attention->output,
                     column_bytes * query_width(&attention->heads));
}

static void build_network(isb_model *model)
{
    isb_network *network = &model->network;
    isb_error fault = {ISB_OK, ""};
    isb_builder build = {network, &(isb_config){.fault = &fault}, .epsilon = 1e-6F};
    *network = (isb_network){.vocab_size = VOCAB,
                             .hidden_size = HIDDEN,
                             .context_tokens = 2048,
                             .n_passes = 1,
                             .exit_threshold = 1};
    isb_build_vocabulary(&build, "embeddings", true);
    network->final_norm = isb_build_norm(&build, "norm", HIDDEN);
    for (int32_t i = 0; i < N_LAYERS; i++) {
        isb_build_under(&build, "layers.%d.", i);
        isb_build_attention(&build, &specs[i], isb_build_norm(&build, "first", HIDDEN));
        isb_build_mlp(&build, &(isb_mlp_spec){64 * (i + 1), .gated = true},
                      isb_build_norm(&build, "second", HIDDEN));
    }
    assert_int_equal(fault.status, ISB_OK);
    assert_ok(isb_weights_load(&network->weights, model->device, NULL, (isb_progress){0}, &err));
}

static void keep_rows(float *to, const void *from, size_t width, const isb_step *step,
                      const int32_t *first_tokens)
{
    size_t value_bytes = (size_t)watch.runner->device->activation_bytes;
    for (int32_t seq = 0; seq < step->n_seqs; seq++)
        rig_read(watch.runner, to + (size_t)first_tokens[seq] * width,
                 (const char *)from + (size_t)step->cu_seqlens[seq] * width * value_bytes,
                 (size_t)(step->cu_seqlens[seq + 1] - step->cu_seqlens[seq]) * width, value_bytes);
}

/* Half of the steps decode, and the rest take chunks of any length. */
static void run_sequences(isb_forward *forward, uint64_t seed)
{
    int32_t pages[N_SEQS][MAX_PAGES];
    for (int32_t i = 0; i < N_SEQS * MAX_PAGES; i++)
        pages[i % N_SEQS][i / N_SEQS] = i;
    for (int32_t n_done[N_SEQS] = {0}; n_done[0] + n_done[1] < N_TOKENS;) {
        int32_t tokens[MAX_ROWS];
        int32_t cu_seqlens[N_SEQS + 1] = {0};
        int32_t positions[N_SEQS];
        int32_t first_tokens[N_SEQS];
        const int32_t *tables[N_SEQS];
        isb_step step = {0, 0, tokens, cu_seqlens, positions, .page_tables = tables};
        bool decodes = random_below(&seed, 2);
        for (int32_t seq = 0; seq < N_SEQS; seq++) {
            int32_t wanted = decodes ? 1 : 1 + random_below(&seed, seq ? 20 : 150);
            int32_t n_tokens = ISB_MIN(wanted, starts[seq + 1] - starts[seq] - n_done[seq]);
            if (n_tokens == 0)
                continue;
            positions[step.n_seqs] = n_done[seq];
            first_tokens[step.n_seqs] = starts[seq] + n_done[seq];
            tables[step.n_seqs] = pages[seq];
            for (int32_t i = 0; i < n_tokens; i++)
                tokens[step.n_rows++] = random_below(&seed, VOCAB);
            cu_seqlens[++step.n_seqs] = step.n_rows;
            n_done[seq] += n_tokens;
        }
        assert_ok(isb_forward_launch(forward, &step, true, &err));
        for (size_t i = 0; i < N_LAYERS; i++) {
            keep_rows(watch.layers[i].qkv, watch.layers[i].step_qkv, qkv_width(&specs[i].heads),
                      &step, first_tokens);
            keep_rows(watch.layers[i].output, watch.layers[i].step_output,
                      query_width(&specs[i].heads), &step, first_tokens);
        }
    }
}

static void compare_layer(ops_rig *on, isb_element element, size_t index)
{
    test_rig *rig = &on->rig;
    const isb_attention_spec *spec = &specs[index];
    const isb_heads *heads = &spec->heads;
    isb_attention_options options = {sizeof options,
                                     N_SEQS,
                                     heads->n_query,
                                     heads->n_kv,
                                     heads->width,
                                     heads->width,
                                     starts,
                                     starts,
                                     .causal = true,
                                     .window = spec->window,
                                     .soft_cap = spec->soft_cap};
    isb_attention_plan *plan = NULL;
    assert_ok(isb_attention_plan_create(on->ops, &options, &plan, &err));

    size_t value_bytes = isb_element_bytes(element);
    size_t n_outputs = N_TOKENS * query_width(heads);
    int64_t stride = (int64_t)qkv_width(heads);
    char *qkv = rig_allocate(rig, N_TOKENS * (size_t)stride * value_bytes);
    char *keys = qkv + query_width(heads) * value_bytes;
    char *values = keys + (size_t)heads->n_kv * (size_t)heads->width * value_bytes;
    rig_write(rig, qkv, watch.layers[index].qkv, N_TOKENS * (size_t)stride, value_bytes);
    isb_attention_buffers buffers = {sizeof buffers,
                                     element,
                                     N_TOKENS,
                                     N_TOKENS,
                                     .q = {qkv, .token_stride = stride},
                                     .k = {keys, .token_stride = stride},
                                     .v = {values, .token_stride = stride},
                                     .out.data = rig_allocate(rig, n_outputs * value_bytes)};
    buffers.stream = on->stream;
    assert_ok(isb_attention_run(on->ops, plan, &buffers, &err));
    ops_wait(on);

    float *expected = host_array(n_outputs, sizeof *expected);
    rig_read(on->runner, expected, buffers.out.data, n_outputs, value_bytes);
    if (element == ISB_BF16)
        round_to_bf16(watch.layers[index].output, n_outputs);
    assert_true(same_bits(expected, watch.layers[index].output, N_TOKENS, query_width(heads)));
    free(expected);
    isb_attention_plan_destroy(plan);
}

static void check(isb_element dtype, int32_t threads)
{
    test_rig rig = rig_open(NULL, dtype, threads);
    isb_backend watched = *rig.ops;
    watched.attend = watched_attend;
    watch.real = rig.ops;
    rig.device->ops = &watched;
    for (size_t i = 0; i < N_LAYERS; i++) {
        size_t width = qkv_width(&specs[i].heads);
        watch.layers[i].step_qkv = rig_allocate(&rig, MAX_ROWS * width * sizeof(float));
        watch.layers[i].step_output = rig_allocate(&rig, MAX_ROWS * width * sizeof(float));
        watch.layers[i].qkv = host_array(N_TOKENS * width, sizeof(float));
        watch.layers[i].output = host_array(N_TOKENS * width, sizeof(float));
    }
    isb_model model = {.device = rig.device};
    build_network(&model);
    isb_forward *forward = NULL;
    const isb_cache *cache = NULL;
    assert_ok(isb_forward_create(&model, threads, MAX_ROWS, N_SEQS, &forward, &err));
    assert_ok(
        isb_forward_create_cache(forward, N_SEQS * MAX_PAGES, N_SEQS * MAX_PAGES, 0, &cache, &err));
    assert_int_not_equal(cache->layers[0].page_bytes, 0);
    run_sequences(forward, (uint64_t)threads);

    ops_rig on = ops_open(NULL, 0);
    for (size_t i = 0; i < N_LAYERS; i++) {
        compare_layer(&on, dtype, i);
        free(watch.layers[i].qkv);
        free(watch.layers[i].output);
    }
    ops_close(&on);
    isb_forward_destroy(forward);
    isb_network_release(&model.network);
    rig.device->ops = watch.real;
    rig_close(&rig);
}

static void each_layers_attention_equals_the_public_kernel(void **state)
{
    (void)state;
    for (int i = 0; i < rig_count_dtypes(); i++) {
        check(rig_dtype(i), 1);
        check(rig_dtype(i), 3); /* the CPU then shares a long token's segments among threads */
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_layers_attention_equals_the_public_kernel)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
