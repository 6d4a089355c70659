/* Granite: Llama with four multipliers. The hybrid has Mamba2 in most blocks, and may have experts.
 */
#include "model/families/families.h"

enum {
    MAX_WIDTH = 1024
};

static isb_decoder_traits read_traits(isb_builder *build)
{
    const isb_config *config = build->config;
    build->network->embedding_scale = (float)isb_config_positive(config, "embedding_multiplier", 1);
    build->network->logit_scale = (float)(1 / isb_config_positive(config, "logits_scaling", 1));
    bool bias = isb_config_flag(config, "attention_bias", false);
    float scale = (float)isb_config_positive(config, "attention_multiplier", 1);
    bool has_usual_scale = json_is_null(json_object_get(config->json, "attention_multiplier"));
    return (isb_decoder_traits){
        .attention = {.scale = has_usual_scale ? 0 : scale, .qkv_bias = bias, .output_bias = bias},
        .output_scale = (float)isb_config_positive(config, "residual_multiplier", 1),
        .default_context = 2048,
    };
}

static void describe_dense(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build);
    traits.mlp.bias = isb_config_flag(build->config, "mlp_bias", false);
    isb_decoder_describe(build, &traits);
}

static isb_mamba2_spec read_mamba2(const isb_builder *build)
{
    const isb_config *config = build->config;
    /* With more, transformers and Mamba's own kernels disagree on the gated norm. */
    isb_config_only(config, "mamba_n_groups", "1");
    isb_mamba2_spec spec = {.shape.n_groups = 1};
    spec.bias = isb_config_flag(config, "mamba_proj_bias", false);
    spec.conv_bias = isb_config_is_on_by_default(config, "mamba_conv_bias");
    isb_mamba2_shape *shape = &spec.shape;
    shape->n_heads = isb_config_count(config, "mamba_n_heads", 128, ISB_MAX_MAMBA2_HEADS);
    int32_t inner = isb_config_count(config, "mamba_expand", 2, 16) * build->network->hidden_size;
    shape->head_width = inner / shape->n_heads;
    if (inner % shape->n_heads != 0 || shape->head_width > MAX_WIDTH)
        isb_config_fail(config, ISB_DAMAGED, "mamba_n_heads %d does not make heads of %d values",
                        shape->n_heads, inner);
    shape->state_width = isb_config_count(config, "mamba_d_state", 256, MAX_WIDTH);
    shape->conv_width = isb_config_count(config, "mamba_d_conv", 4, MAX_WIDTH);
    isb_finish_mamba2_shape(shape, config, "time_step_limit");
    return spec;
}

static bool build_mixer(isb_builder *build, int32_t block, isb_norm_weights norm)
{
    const char *const *kinds =
        ISB_NAMES("\"mamba\"", "\"linear_attention\"", "\"attention\"", "\"full_attention\"");
    if (isb_config_choice(build->config, "layer_types", block, kinds) >= 2)
        return false;
    isb_mamba2_spec spec = read_mamba2(build);
    isb_build_under(build, "model.layers.%d.mamba.", block);
    isb_build_mamba2(build, &spec, norm);
    return true;
}

static void describe_hybrid(isb_builder *build)
{
    const isb_config *config = build->config;
    isb_config_only(config, "normalization_function", "\"rmsnorm\"");
    isb_decoder_traits traits = read_traits(build);
    traits.build_mixer = build_mixer;
    traits.has_no_rotary = !isb_json_is(isb_config_get(config, "position_embedding_type"), "rope");
    traits.mlp_prefix = "";
    traits.mlp = (isb_mlp_spec){
        .width = isb_config_count(config, "shared_intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
        .names = {.gate_up = "shared_mlp.input_linear", .down = "shared_mlp.output_linear"},
    };
    if (isb_config_index(config, "num_local_experts", 0, ISB_MAX_EXPERTS) > 0) {
        traits.has_experts = isb_every_block;
        traits.experts = (isb_experts_spec){
            .router = isb_read_softmax_router(config, "num_local_experts", true),
            .width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
            .names = {.router = "block_sparse_moe.router",
                      .experts = "block_sparse_moe.experts",
                      .shared = "shared_mlp",
                      .shared_gate_up = "input_linear",
                      .shared_down = "output_linear"},
        };
        isb_finish_experts_spec(&traits.experts, config);
        isb_read_shared_expert(&traits.experts, config, "shared_intermediate_size");
    }
    isb_decoder_describe(build, &traits);
}

const isb_family isb_granite = {"granite", "GraniteForCausalLM", .describe = describe_dense};
const isb_family isb_granite_hybrid = {
    "granitemoehybrid", "GraniteMoeHybridForCausalLM", describe_hybrid,
    .defaults = "{\"num_local_experts\": 8, \"num_experts_per_tok\": 2, "
                "\"shared_intermediate_size\": 1024}",
    .spelling.renames =
        ISB_NAMES("moe.input_linear.weight", "moe.experts.gate_up_proj", "moe.output_linear.weight",
                  "moe.experts.down_proj", ".router.layer.", ".router.")};
