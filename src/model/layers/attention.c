/* Attention over a paged KV cache: one GEMM for queries, keys and values, the kernel, and one GEMM
 * for the output. */
#include "model/layers/layers.h"

#include <math.h>

typedef struct attention_layer {
    isb_layer base;
    isb_attention_spec spec;
    isb_linear qkv, out;
    isb_norm_weights query_norm, key_norm;
} attention_layer;

typedef struct buffers {
    void *qkv, *attended;
} buffers;

static buffers take_buffers(isb_arena *scratch, const isb_heads *heads)
{
    buffers taken;
    size_t width = (size_t)heads->width;
    taken.qkv = isb_take_activations(scratch, (size_t)(heads->n_query + 2 * heads->n_kv) * width);
    taken.attended = isb_take_activations(scratch, (size_t)heads->n_query * width);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const isb_attention_spec *spec = &((const attention_layer *)base)->spec;
    take_buffers(&needs->scratch, &spec->heads);
    return isb_needs_view(needs, device, (isb_view){spec->heads, spec->window}, err);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const attention_layer *layer = (const attention_layer *)base;
    const isb_attention_spec *spec = &layer->spec;
    buffers own = take_buffers(&pass->scratch, &spec->heads);
    isb_pass_read(pass, base, layer->qkv, ISB_TO_ACTIVATIONS, own.qkv);
    isb_attention attention = {
        .heads = spec->heads,
        .window = spec->window,
        .soft_cap = spec->soft_cap,
        .qkv = own.qkv,
        .query_norm = isb_norm_of(layer->query_norm),
        .key_norm = isb_norm_of(layer->key_norm),
        .rotary_table = spec->rotary == ISB_NO_ROTARY ? NULL : pass->rotary_tables[spec->rotary],
        .scale = 1.0F / sqrtf((float)spec->heads.width),
        .pages = pass->pages,
        .output = own.attended,
    };
    pass->ops->attend(pass->runner, &attention);
    isb_pass_add(pass, base, own.attended, layer->out);
}

isb_heads isb_read_heads(const isb_builder *build, int32_t default_width)
{
    const isb_config *config = build->config;
    isb_heads heads = {0};
    heads.n_query = isb_config_count(config, "num_attention_heads", ISB_REQUIRED,
                                     ISB_MAX_SIZE / ISB_MAX_HEAD_WIDTH);
    heads.n_kv = isb_config_count(config, "num_key_value_heads", heads.n_query, heads.n_query);
    heads.width = isb_config_count(config, "head_dim",
                                   default_width ? default_width
                                                 : build->network->hidden_size / heads.n_query,
                                   ISB_MAX_HEAD_WIDTH);
    if (heads.n_query % heads.n_kv != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "num_key_value_heads %d does not divide num_attention_heads %d", heads.n_kv,
                        heads.n_query);
    if (heads.width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED, "head_dim %d is odd, so it cannot be rotated in pairs",
                        heads.width);
    return heads;
}

void isb_build_attention(isb_builder *build, const isb_attention_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    attention_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    const isb_heads *heads = &spec->heads;
    int32_t hidden = build->network->hidden_size;
    int32_t queries = heads->n_query * heads->width;
    int32_t keys = heads->n_kv * heads->width;
    layer->spec = *spec;
    layer->qkv = isb_build_linear(
        build, ISB_MATRIX, ISB_PARTS({"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}),
        hidden, spec->qkv_bias);
    if (spec->qk_norm) {
        layer->query_norm = isb_build_norm(build, "q_norm", heads->width);
        layer->key_norm = isb_build_norm(build, "k_norm", heads->width);
    }
    layer->out = isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"o_proj", hidden}), queries,
                                  spec->output_bias);
}
