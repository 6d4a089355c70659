/* Attention over a paged KV cache: one GEMM for queries, keys and values, the kernel, and one GEMM
 * for the output. What the kernel cannot do to its heads is done before it or after it. */
#include "model/layers/layers.h"

#include "base/memory.h"

#include <math.h>

enum {
    MAX_PADDED_WIDTH = 512
};

typedef struct attention_layer {
    isb_layer base;
    isb_attention_spec spec;
    isb_linear qkv, out;
    isb_norm_weights query_norm, key_norm;
    float epsilon;
    const isb_weight *sinks;
    const isb_frequencies *rotary; /* or NULL */
} attention_layer;

/* As the device holds them. */
static isb_heads pad_heads(isb_heads heads, const isb_device *device)
{
    int32_t width = device->least_head_width ? device->least_head_width : heads.width;
    while (width < heads.width)
        width *= 2;
    heads.width = width <= MAX_PADDED_WIDTH ? width : heads.width;
    return heads;
}

static bool needs_arranging(const attention_layer *layer, const isb_heads *held)
{
    const isb_attention_spec *spec = &layer->spec;
    const isb_frequencies *rotary = layer->rotary;
    return spec->gated || spec->borrows || spec->layout == ISB_QKV_BY_HEAD ||
           held->width != spec->heads.width ||
           (rotary && (2 * rotary->n_pairs != held->width || rotary->query_growth != 0));
}

static int32_t count_queries(const isb_attention_spec *spec)
{
    return (spec->gated ? 2 : 1) * spec->heads.n_query * spec->heads.width;
}

typedef struct buffers {
    isb_heads held;
    isb_places queries, keys, values; /* where the first GEMM leaves them */
    void *qkv, *attended;             /* of the held heads */
    void *unpadded;
    float *log_totals;
} buffers;

static buffers take_buffers(isb_arena *scratch, const attention_layer *layer,
                            const isb_device *device)
{
    const isb_attention_spec *spec = &layer->spec;
    buffers taken = {.held = pad_heads(spec->heads, device)};
    int64_t width = spec->heads.width;
    int64_t n_queries = count_queries(spec);
    int64_t n_keys = spec->heads.n_kv * width;
    int64_t stride = n_queries + (spec->borrows ? 0 : 2 * n_keys);
    void *rows = isb_take_activations(scratch, (size_t)stride);
    bool by_head = spec->layout == ISB_QKV_BY_HEAD;
    int64_t step = by_head ? 3 * width : width;
    taken.queries = (isb_places){rows, stride, spec->gated ? 2 * width : step};
    if (!spec->borrows) {
        void *keys = isb_skip_activations(scratch, rows, by_head ? width : n_queries);
        taken.keys = taken.values = (isb_places){keys, stride, step};
        taken.values.data = isb_skip_activations(scratch, keys, by_head ? width : n_keys);
    }

    size_t n_query = (size_t)taken.held.n_query;
    size_t n_held = (n_query + 2 * (size_t)taken.held.n_kv) * (size_t)taken.held.width;
    taken.qkv = needs_arranging(layer, &taken.held) ? isb_take_activations(scratch, n_held) : rows;
    taken.attended = isb_take_activations(scratch, n_query * (size_t)taken.held.width);
    taken.unpadded = taken.held.width == width
                         ? taken.attended
                         : isb_take_activations(scratch, n_query * (size_t)width);
    taken.log_totals = isb_take_floats(scratch, spec->sinks ? n_query : 0);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const attention_layer *layer = (const attention_layer *)base;
    buffers own = take_buffers(&needs->scratch, layer, device);
    ISB_TRY(isb_needs_view(needs, device, (isb_view){own.held, layer->spec.window}, err));
    if (layer->spec.borrows)
        needs->page_bytes = 0;
    /* A GEMM writes several values at once, and so needs rows of a size that the device takes. */
    return device->ops->measure_width(device, (int32_t)own.queries.row_stride, err);
}

static void norm_groups(const isb_pass *pass, isb_places from, isb_places to, int32_t n_groups,
                        int32_t width, isb_norm_weights norm)
{
    isb_mapping mapping = {
        .x = {.places = from},
        .output = {.places = to},
        .n_groups = n_groups,
        .width = width,
        .norm = ISB_RMS_NORM,
        .epsilon = norm.epsilon,
        .gains = isb_weight_vector(norm.gains),
    };
    pass->ops->map(pass->runner, &mapping);
}

static void project_heads(isb_pass *pass, const attention_layer *layer, const buffers *own)
{
    const isb_attention_spec *spec = &layer->spec;
    const isb_heads *heads = &spec->heads;
    isb_pass_read_strided(pass, &layer->base, layer->qkv, own->queries);
    if (spec->value_norm && !spec->borrows)
        norm_groups(pass, spec->keys_are_values ? own->keys : own->values, own->values, heads->n_kv,
                    heads->width, (isb_norm_weights){.epsilon = layer->epsilon});
    if (spec->norms_all_heads) {
        norm_groups(pass, own->queries, own->queries, 1, heads->n_query * heads->width,
                    layer->query_norm);
        norm_groups(pass, own->keys, own->keys, 1, heads->n_kv * heads->width, layer->key_norm);
    }
}

/* Takes the norms and the rotation over from `attention`. */
static void arrange_heads(const isb_pass *pass, const attention_layer *layer, const buffers *own,
                          isb_attention *attention)
{
    const isb_frequencies *rotary = layer->rotary;
    isb_arrangement arrangement = {
        .queries = own->queries,
        .keys = own->keys,
        .values = own->values,
        .width = layer->spec.heads.width,
        .query_norm = attention->query_norm,
        .key_norm = attention->key_norm,
        .rotary_table = attention->rotary_table,
        .n_pairs = rotary ? rotary->n_pairs : 0,
        .query_growth = rotary ? rotary->query_growth : 0,
        .growth_tokens = rotary ? rotary->growth_tokens : 0,
        .heads = own->held,
        .qkv = own->qkv,
    };
    pass->ops->arrange(pass->runner, &arrangement);
    attention->query_norm.weight = attention->key_norm.weight = attention->rotary_table = NULL;
}

/* Applies the gates, and drops the zeros that filled up the heads. */
static void finish_heads(const isb_pass *pass, const attention_layer *layer, const buffers *own)
{
    const isb_heads *heads = &layer->spec.heads;
    isb_mapping mapping = {
        .x = {.places = isb_dense_places(own->attended, heads->n_query, own->held.width)},
        .output = {.places = isb_dense_places(own->unpadded, heads->n_query, heads->width)},
        .n_groups = heads->n_query,
        .width = heads->width,
    };
    if (layer->spec.gated) {
        mapping.times = mapping.x;
        mapping.x.places = own->queries;
        mapping.x.places.data =
            isb_skip_activations(&pass->scratch, own->queries.data, heads->width);
        mapping.activation = ISB_SIGMOID;
    }
    pass->ops->map(pass->runner, &mapping);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const attention_layer *layer = (const attention_layer *)base;
    const isb_attention_spec *spec = &layer->spec;
    buffers own = take_buffers(&pass->scratch, layer, pass->runner->device);
    project_heads(pass, layer, &own);
    if (spec->lends)
        pass->lent_pages[spec->lends - 1] = pass->pages;
    isb_attention attention = {
        .heads = own.held,
        .window = spec->window,
        .soft_cap = spec->soft_cap,
        .qkv = own.qkv,
        .query_norm = isb_norm_of(spec->norms_all_heads ? ISB_NO_NORM : layer->query_norm),
        .key_norm = isb_norm_of(spec->norms_all_heads ? ISB_NO_NORM : layer->key_norm),
        .rotary_table = layer->rotary ? pass->rotary_tables[spec->rotary] : NULL,
        .scale = spec->scale != 0 ? spec->scale : 1.0F / sqrtf((float)spec->heads.width),
        .pages = spec->borrows ? pass->lent_pages[spec->borrows - 1] : pass->pages,
        .output = own.attended,
        .only_reads = spec->borrows != 0,
        .sinks = isb_weight_vector(layer->sinks),
        .log_totals = own.log_totals,
    };
    if (needs_arranging(layer, &own.held))
        arrange_heads(pass, layer, &own, &attention);
    pass->ops->attend(pass->runner, &attention);
    if (spec->gated || own.unpadded != own.attended)
        finish_heads(pass, layer, &own);
    isb_pass_add(pass, base, own.unpadded, layer->out);
}

void isb_check_config_heads(const isb_config *config, const isb_heads *heads)
{
    if (heads->n_query % heads->n_kv != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "num_key_value_heads %d does not divide num_attention_heads %d",
                        heads->n_kv, heads->n_query);
    if (heads->width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED, "head_dim %d is odd, so it cannot be rotated in pairs",
                        heads->width);
}

isb_heads isb_read_heads(const isb_builder *build, int32_t default_width)
{
    const isb_config *config = build->config;
    /* Families that have wide heads only now and then keep the order of ops.h. */
    isb_heads heads = {.max_segment_keys = default_width > 128 ? 512 : 0};
    heads.n_query = isb_config_count(config, "num_attention_heads", ISB_REQUIRED,
                                     ISB_MAX_SIZE / ISB_MAX_HEAD_WIDTH);
    heads.n_kv = isb_config_count(config, "num_key_value_heads", heads.n_query, heads.n_query);
    heads.width = isb_config_count(config, "head_dim",
                                   default_width ? default_width
                                                 : build->network->hidden_size / heads.n_query,
                                   ISB_MAX_HEAD_WIDTH);
    isb_check_config_heads(config, &heads);
    return heads;
}

isb_heads isb_read_equal_heads(const isb_builder *build, const char *count_key)
{
    int32_t hidden = build->network->hidden_size;
    int32_t n_heads =
        isb_config_count(build->config, count_key, ISB_REQUIRED, ISB_MAX_SIZE / ISB_MAX_HEAD_WIDTH);
    isb_heads heads = {.n_query = n_heads,
                       .n_kv = n_heads,
                       .width = ISB_MIN(hidden / n_heads, ISB_MAX_HEAD_WIDTH)};
    if (n_heads * heads.width != hidden)
        isb_config_fail(build->config, ISB_DAMAGED,
                        "%s %d does not cut %d values into equal heads of up to %d", count_key,
                        n_heads, hidden, ISB_MAX_HEAD_WIDTH);
    isb_check_config_heads(build->config, &heads);
    return heads;
}

static isb_linear build_qkv(isb_builder *build, const isb_attention_spec *spec)
{
    int32_t n_keys = spec->heads.n_kv * spec->heads.width;
    isb_part parts[] = {{"q_proj", count_queries(spec)},
                        {spec->borrows ? NULL : "k_proj", n_keys},
                        {spec->keys_are_values ? NULL : "v_proj", n_keys},
                        {NULL, 0}};
    isb_part fused[] = {{spec->names.qkv, count_queries(spec) + 2 * n_keys}, {NULL, 0}};
    return isb_build_linear(build, ISB_MATRIX, spec->names.qkv ? fused : parts,
                            build->network->hidden_size, spec->qkv_bias);
}

void isb_build_attention(isb_builder *build, const isb_attention_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    attention_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    const isb_heads *heads = &spec->heads;
    layer->spec = *spec;
    layer->epsilon = build->epsilon;
    layer->rotary = spec->rotary == ISB_NO_ROTARY ? NULL : &build->network->rotaries[spec->rotary];
    layer->qkv = build_qkv(build, spec);
    if (spec->qk_norm)
        layer->query_norm =
            isb_build_norm(build, isb_name_or(spec->names.query_norm, "q_norm"),
                           (spec->norms_all_heads ? heads->n_query : 1) * heads->width);
    if (spec->qk_norm && !spec->borrows)
        layer->key_norm = isb_build_norm(build, isb_name_or(spec->names.key_norm, "k_norm"),
                                         (spec->norms_all_heads ? heads->n_kv : 1) * heads->width);
    if (spec->sinks)
        layer->sinks = isb_build_vector(build, ISB_SCORE_BIASES, "sinks", heads->n_query);
    isb_part output = {isb_name_or(spec->names.output, "o_proj"), build->network->hidden_size};
    layer->out = isb_build_linear(build, ISB_MATRIX, ISB_PARTS(output),
                                  heads->n_query * heads->width, spec->output_bias);
}
