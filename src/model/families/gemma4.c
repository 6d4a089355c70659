/* Gemma 4. Its full layers have wider heads than those that slide. Some sizes have experts beside
 * the MLP; others have embeddings for each block, and late blocks that read earlier ones' caches.
 */
#include "model/families/families.h"

#include <math.h>
#include <stdlib.h>

typedef struct gemma4 {
    int32_t n_blocks, first_borrower;
    isb_attention_spec attention[2]; /* full, and sliding */
    bool has_lent[2];
    isb_experts_spec experts;           /* none without a width */
    isb_token_inputs_spec token_inputs; /* likewise */
} gemma4;

/* transformers saves the full layers' sizes under per_layer_config. */
static isb_heads read_heads(const isb_config *config, const isb_attention_spec *kind, int32_t block)
{
    isb_heads heads = kind->heads;
    isb_config all = isb_config_section(config, "per_layer_config");
    if (!all.json && kind->window == 0) {
        heads.width = isb_config_count(config, "global_head_dim", 512, ISB_MAX_HEAD_WIDTH);
        if (kind->keys_are_values)
            heads.n_kv =
                isb_config_count(config, "num_global_key_value_heads", heads.n_kv, heads.n_query);
    }
    for (void *at = json_object_iter(all.json); at; at = json_object_iter_next(all.json, at)) {
        if (strtol(json_object_iter_key(at), NULL, 10) != block)
            continue;
        isb_config own = isb_config_section(&all, json_object_iter_key(at));
        isb_config_refuse_others(&own, ISB_NAMES("head_dim", "num_key_value_heads"));
        heads.width = isb_config_count(&own, "head_dim", heads.width, ISB_MAX_HEAD_WIDTH);
        heads.n_kv = isb_config_count(&own, "num_key_value_heads", heads.n_kv, heads.n_query);
    }
    isb_check_config_heads(config, &heads);
    return heads;
}

/* The first block of each kind sets its heads and its rotary. */
static isb_attention_spec read_attention(isb_builder *build, gemma4 *model, int32_t block)
{
    const isb_config *config = build->config;
    bool slides = isb_block_slides(config, block, 6) && block < model->n_blocks - 1;
    isb_attention_spec *kind = &model->attention[slides];
    isb_heads heads = read_heads(config, kind, block);
    if (kind->rotary == ISB_NO_ROTARY) {
        isb_rotary_keys keys = {.layer_type = slides ? "sliding_attention" : "full_attention",
                                .share = slides ? NULL : "partial_rotary_factor"};
        kind->heads = heads;
        kind->rotary = isb_build_rotary(build, keys, heads.width);
    }
    if (heads.width != kind->heads.width || heads.n_kv != kind->heads.n_kv)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "per_layer_config: layer %d differs from others of its type", block);
    isb_attention_spec spec = *kind;
    *(block < model->first_borrower ? &spec.lends : &spec.borrows) = 1 + slides;
    model->has_lent[slides] |= spec.lends != 0;
    if (!model->has_lent[slides])
        isb_config_fail(config, ISB_DAMAGED,
                        "num_kv_shared_layers leaves no cache for layer %d to share", block);
    return spec;
}

static void describe_block(isb_builder *build, gemma4 *model, int32_t block)
{
    const isb_config *config = build->config;
    int32_t hidden = build->network->hidden_size;
    isb_attention_spec attention = read_attention(build, model, block);
    isb_build_under(build, "model.layers.%d.", block);
    isb_norm_weights norm = isb_build_norm(build, "input_layernorm", hidden);
    isb_build_under(build, "model.layers.%d.self_attn.", block);
    isb_build_attention(build, &attention, norm);
    isb_build_under(build, "model.layers.%d.", block);
    isb_build_output_norm(build, "post_attention_layernorm");

    isb_mlp_spec mlp = {
        .width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE / 2),
        .gated = true,
        .activation = ISB_GELU_TANH,
        .names = {.gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"},
    };
    if (isb_config_flag(config, "use_double_wide_mlp", false) && attention.borrows)
        mlp.width *= 2;
    isb_build_mlp(build, &mlp, isb_build_norm(build, "pre_feedforward_layernorm", hidden));
    isb_build_output_norm(build, model->experts.width ? "post_feedforward_layernorm_1"
                                                      : "post_feedforward_layernorm");
    if (model->experts.width) {
        norm = isb_build_norm(build, "pre_feedforward_layernorm_2", hidden);
        isb_build_experts(build, &model->experts, norm);
        isb_build_output_norm(build, "post_feedforward_layernorm_2");
        isb_build_in_parallel(build, "post_feedforward_layernorm");
    }
    if (model->token_inputs.width) {
        isb_build_token_gate(build, &model->token_inputs, block);
        isb_build_output_norm(build, "post_per_layer_input_norm");
    }
    isb_build_stream_scale(build, "layer_scalar");
}

static gemma4 read_model(isb_builder *build)
{
    const isb_config *config = build->config;
    gemma4 model = {
        .n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS)};
    model.first_borrower =
        model.n_blocks - isb_config_index(config, "num_kv_shared_layers", 0, model.n_blocks - 1);
    bool bias = isb_config_flag(config, "attention_bias", false);
    model.attention[0] = model.attention[1] = (isb_attention_spec){
        .heads = isb_read_heads(build, 256),
        .scale = 1,
        .rotary = ISB_NO_ROTARY,
        .qkv_bias = bias,
        .output_bias = bias,
        .qk_norm = true,
        .value_norm = true,
    };
    model.attention[0].keys_are_values = isb_config_flag(config, "attention_k_eq_v", false);
    model.attention[1].window = isb_config_count(config, "sliding_window", 512, INT32_MAX);
    if (isb_config_flag(config, "enable_moe_block", false)) {
        model.experts = (isb_experts_spec){
            .router = isb_read_softmax_router(config, "num_experts", true),
            .form = ISB_GEGLU_EXPERTS,
            .norms_router = true,
            .names.router = "router.proj",
        };
        isb_finish_experts_spec(&model.experts, config);
    }
    model.token_inputs = (isb_token_inputs_spec){
        isb_config_count(config, "vocab_size_per_layer_input", 262144, ISB_MAX_VOCAB),
        model.n_blocks,
        isb_config_index(config, "hidden_size_per_layer_input", 0, ISB_MAX_SIZE / model.n_blocks)};
    if (model.token_inputs.width && model.token_inputs.n_tokens < build->network->vocab_size)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "a vocab_size_per_layer_input below vocab_size is not supported");
    return model;
}

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "hidden_activation", "\"gelu_pytorch_tanh\"");
    isb_config_only(config, "use_bidirectional_attention", "\"vision\"");
    isb_config_refuse(config, "rope_scaling");
    isb_decoder_read_sizes(build, 131072);
    network->rounded_embedding_scale = sqrtf((float)network->hidden_size);
    network->logit_cap = (float)isb_config_number(config, "final_logit_softcapping", 0, 0, 1e6);
    gemma4 model = read_model(build);
    network->weights.first_borrower =
        model.first_borrower < model.n_blocks ? model.first_borrower : 0;

    isb_build_vocabulary(build, "model.embed_tokens",
                         isb_config_flag(config, "tie_word_embeddings", true));
    isb_build_under(build, "model.");
    network->final_norm = isb_build_norm(build, "norm", network->hidden_size);
    if (model.token_inputs.width)
        isb_build_token_inputs(build, &model.token_inputs);
    for (int32_t i = 0; i < model.n_blocks; i++)
        describe_block(build, &model, i);
}

#define DEFAULTS                                                                              \
    "{\"num_key_value_heads\": 4, \"rope_parameters\": {"                                     \
    "\"sliding_attention\": {\"rope_theta\": 1e4}, "                                          \
    "\"full_attention\": {\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25, " \
    "\"rope_theta\": 1e6}}, "

const isb_family isb_gemma4 = {"gemma4_text", "Gemma4ForCausalLM", describe,
                               .defaults = DEFAULTS "\"hidden_size_per_layer_input\": 256}"};
const isb_family isb_gemma4_unified = {
    "gemma4_unified_text", "Gemma4UnifiedForCausalLM", describe,
    .defaults = DEFAULTS "\"sliding_window\": 1024, \"max_position_embeddings\": 262144}"};
