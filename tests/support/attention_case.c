#include "support/attention_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

attention_case attention_make(attention_spec spec)
{
    size_t width = (size_t)spec.heads.width;
    size_t rank = (size_t)spec.heads.latent_width;
    attention_case c = {
        .spec = spec,
        .qkv_width = (size_t)(spec.heads.n_query + (rank ? 0 : 2 * spec.heads.n_kv)) * width,
        .output_width = (size_t)spec.heads.n_query * (size_t)isb_value_width(&spec.heads),
        .scale = 1.5F / sqrtf((float)width),
        .rotary_scale = 1.125F,
    };
    for (; c.n_seqs < MAX_SEQS && spec.lengths[c.n_seqs] > 0; c.n_seqs++)
        c.first_rows[c.n_seqs + 1] = c.n_rows += spec.lengths[c.n_seqs];

    uint64_t state = c.qkv_width << 32 | (uint64_t)c.n_rows;
    c.qkv = random_floats(&state, (size_t)c.n_rows * c.qkv_width, 0, 2);
    round_to_bf16(c.qkv, (size_t)c.n_rows * c.qkv_width);
    if (rank > 0) {
        c.latent_keys = random_floats(&state, (size_t)c.n_rows * width, 0, 2);
        round_to_bf16(c.latent_keys, (size_t)c.n_rows * width);
        c.key_norm = random_floats(&state, width, 1, 0.5F);
    } else if (spec.has_norms) {
        c.query_norm = random_floats(&state, width, 1, 0.5F);
        c.key_norm = random_floats(&state, width, 1, 0.5F);
    }
    if (spec.has_rotary) {
        c.frequencies = host_array(width / 2, sizeof(float));
        for (size_t pair = 0; pair < width / 2; pair++)
            c.frequencies[pair] = (float)isb_exp(-18.0 * (double)pair / (double)(width - rank));
    }
    return c;
}

void attention_free(attention_case *c)
{
    free(c->qkv);
    free(c->latent_keys);
    free(c->query_norm);
    free(c->key_norm);
    free(c->frequencies);
}

void attention_describe(const test_rig *rig, attention_spec spec)
{
    (void)fprintf(stderr, "%s, dtype %d: %d/%d heads of %d, norms %d, rotary %d, first length %d\n",
                  rig->device->name, rig->device->dtype, spec.heads.n_query, spec.heads.n_kv,
                  spec.heads.width, spec.has_norms, spec.has_rotary, spec.lengths[0]);
}

typedef struct attention_call {
    isb_runner *runner;
    isb_rotary rotary;
    isb_attention attention;
    isb_latent_attention latent; /* all but its `attention` */
} attention_call;

static void attend(void *context)
{
    attention_call *call = context;
    const isb_backend *ops = call->runner->device->ops;
    if (call->rotary.frequencies)
        ops->rotary(call->runner, &call->rotary);
    call->latent.attention = call->attention;
    if (call->latent.key.data)
        ops->attend_latent(call->runner, &call->latent);
    else
        ops->attend(call->runner, &call->attention);
}

static attention_call prepare_call(test_rig *rig, const attention_case *c, int32_t max_rows)
{
    const isb_heads *heads = &c->spec.heads;
    size_t width = (size_t)heads->width;
    size_t value_bytes = (size_t)rig->device->activation_bytes;
    isb_runner_limits limits = {
        .max_rows = max_rows, .max_seqs = c->n_seqs, .views = {{*heads, 0}}, .n_views = 1};
    for (int32_t seq = 0; seq < c->n_seqs; seq++)
        limits.max_context = ISB_MAX(limits.max_context, c->spec.lengths[seq]);
    float *table = c->frequencies ? rig_allocate(rig, max_rows * width * sizeof(float)) : NULL;
    attention_call call = {
        .runner = rig_runner(rig, limits),
        .rotary = {rig_copy(rig, c->frequencies, width / 2),
                   (heads->width - heads->latent_width) / 2, c->rotary_scale, table},
        .attention = {.heads = *heads, .rotary_table = table, .scale = c->scale},
    };
    call.attention.query_norm = (isb_norm){rig_copy(rig, c->query_norm, width), ATTENTION_EPSILON};
    call.attention.key_norm = (isb_norm){rig_copy(rig, c->key_norm, width), ATTENTION_EPSILON};
    call.attention.qkv = rig_allocate(rig, max_rows * c->qkv_width * value_bytes);
    call.attention.output = rig_allocate(rig, max_rows * c->output_width * value_bytes);
    if (c->latent_keys) {
        call.latent.key =
            (isb_places){rig_allocate(rig, max_rows * width * value_bytes), heads->width, 0};
        char *unrotated = rig_allocate(rig, max_rows * c->qkv_width * value_bytes);
        call.latent.unrotated = (isb_places){unrotated + heads->latent_width * value_bytes,
                                             (int64_t)c->qkv_width, heads->width};
        call.latent.adjacent_pairs = c->spec.has_norms;
    }
    return call;
}

/* Gives the call its pool, and each sequence its table in the array that is returned. */
static int32_t *place_pages(test_rig *rig, const attention_case *c, attention_schedule *schedule,
                            attention_call *call, const int32_t *tables[MAX_SEQS])
{
    int32_t *pages = host_array((size_t)c->n_rows, sizeof *pages);
    int32_t n_pages = 0;
    for (int32_t seq = 0; seq < c->n_seqs; seq++) {
        tables[seq] = pages + n_pages;
        n_pages += ISB_CEIL_DIV(c->spec.lengths[seq], rig->device->page_tokens);
    }
    for (int32_t i = 0; i < n_pages; i++) {
        int32_t other = schedule->seed ? random_below(&schedule->seed, i + 1) : i;
        pages[i] = pages[other];
        pages[other] = schedule->first_page + i;
    }

    for (int32_t i = 0; i < schedule->n_shared / rig->device->page_tokens; i++)
        pages[tables[1] - pages + i] = pages[i];

    size_t page_bytes = rig_page_bytes(rig, c->spec.heads);
    char *pool = rig_allocate(rig, (size_t)(schedule->first_page + n_pages) * page_bytes);
    if (schedule->poisoned)
        rig->ops->poison(call->runner, pool + schedule->first_page * page_bytes,
                         n_pages * page_bytes);
    call->attention.pages = pool;
    return pages;
}

typedef struct planned_step {
    int32_t n_seqs;
    int32_t first_rows[MAX_SEQS]; /* in the case */
    int32_t cu_seqlens[MAX_SEQS + 1];
    int32_t start_positions[MAX_SEQS];
    const int32_t *page_tables[MAX_SEQS];
} planned_step;

static planned_step plan_step(const attention_case *c, attention_schedule *schedule,
                              const int32_t *const *tables, int32_t n_done[MAX_SEQS])
{
    planned_step plan = {0};
    int32_t first_seq = schedule->seed ? random_below(&schedule->seed, c->n_seqs) : 0;
    for (int32_t i = 0; i < c->n_seqs && !(schedule->alone && plan.n_seqs > 0); i++) {
        int32_t seq = (first_seq + i) % c->n_seqs;
        int32_t n_tokens = schedule->max_chunk;
        /* A third of the turns are single tokens, as in decoding. */
        if (schedule->seed)
            n_tokens =
                random_below(&schedule->seed, 3) ? random_below(&schedule->seed, n_tokens) : 1;
        int32_t n_left = c->spec.lengths[seq] - n_done[seq];
        n_tokens = ISB_MIN(n_tokens, ISB_MAX(n_left - schedule->n_decoded, n_left > 0));
        if (n_tokens == 0 || (seq == 1 && n_done[0] < schedule->n_shared))
            continue;
        int32_t slot = plan.n_seqs++;
        plan.first_rows[slot] = c->first_rows[seq] + n_done[seq];
        plan.cu_seqlens[slot + 1] = plan.cu_seqlens[slot] + n_tokens;
        plan.start_positions[slot] = n_done[seq];
        plan.page_tables[slot] = tables[seq];
        n_done[seq] += n_tokens;
    }
    return plan;
}

static void write_rows(test_rig *rig, const planned_step *plan, void *to, const float *from,
                       size_t width)
{
    size_t value_bytes = (size_t)rig->device->activation_bytes;
    for (int32_t i = 0; i < plan->n_seqs; i++)
        rig_write(rig, (char *)to + plan->cu_seqlens[i] * width * value_bytes,
                  from + plan->first_rows[i] * width,
                  (plan->cu_seqlens[i + 1] - plan->cu_seqlens[i]) * width, value_bytes);
}

static void run_planned(test_rig *rig, const attention_case *c, attention_call *call,
                        const planned_step *plan, int32_t n_padding, float *outputs)
{
    size_t value_bytes = (size_t)rig->device->activation_bytes;
    size_t n_tokens = (size_t)plan->cu_seqlens[plan->n_seqs];
    char *qkv = call->attention.qkv;
    char *output = call->attention.output;
    rig->ops->poison(call->runner, qkv, (n_tokens + n_padding) * c->qkv_width * value_bytes);
    rig->ops->poison(call->runner, output, n_tokens * c->output_width * value_bytes);
    RIG_OK(rig->ops->collect(call->runner, NULL, &err));
    write_rows(rig, plan, qkv, c->qkv, c->qkv_width);
    if (c->latent_keys) {
        const isb_heads *heads = &c->spec.heads;
        write_rows(rig, plan,
                   (char *)call->latent.unrotated.data - heads->latent_width * value_bytes, c->qkv,
                   c->qkv_width);
        write_rows(rig, plan, call->latent.key.data, c->latent_keys, (size_t)heads->width);
    }

    int32_t *tokens = host_array(n_tokens, sizeof *tokens);
    isb_step step = {
        .n_rows = (int32_t)n_tokens + n_padding,
        .n_seqs = plan->n_seqs,
        .tokens = tokens,
        .cu_seqlens = plan->cu_seqlens,
        .start_positions = plan->start_positions,
        .page_tables = plan->page_tables,
    };
    RIG_OK(rig->ops->run_step(call->runner, &step, attend, call, &err));
    for (int32_t i = 0; i < plan->n_seqs; i++)
        rig_read(call->runner, outputs + plan->first_rows[i] * c->output_width,
                 output + plan->cu_seqlens[i] * c->output_width * value_bytes,
                 (plan->cu_seqlens[i + 1] - plan->cu_seqlens[i]) * c->output_width, value_bytes);
    free(tokens);
}

float *attention_run(test_rig *rig, const attention_case *c, attention_schedule schedule)
{
    size_t n_blocks = rig->n_blocks;
    schedule.max_chunk = schedule.max_chunk ? schedule.max_chunk : c->n_rows;
    int32_t max_rows = ISB_MIN(c->n_rows, c->n_seqs * schedule.max_chunk) + schedule.n_padding;
    attention_call call = prepare_call(rig, c, max_rows);
    const int32_t *tables[MAX_SEQS] = {0};
    int32_t *pages = place_pages(rig, c, &schedule, &call, tables);

    float *outputs = host_array((size_t)c->n_rows * c->output_width, sizeof *outputs);
    int32_t n_done[MAX_SEQS] = {0, schedule.n_shared};
    for (int32_t n_left = c->n_rows - schedule.n_shared; n_left > 0;) {
        planned_step plan = plan_step(c, &schedule, tables, n_done);
        if (plan.n_seqs > 0)
            run_planned(rig, c, &call, &plan, schedule.n_padding, outputs);
        n_left -= plan.cu_seqlens[plan.n_seqs];
    }
    rig->ops->runner_destroy(call.runner);
    rig_rewind(rig, n_blocks);
    free(pages);
    return outputs;
}
