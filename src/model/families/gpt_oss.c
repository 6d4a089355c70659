/* gpt-oss: attention sinks, a window in every other block, and experts with biases. As in
 * transformers, swiglu_limit and hidden_act are passed over. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    const isb_config *config = build->config;
    bool bias = isb_config_flag(config, "attention_bias", true);
    isb_decoder_traits traits = {
        .window = ISB_SOME_LAYERS_SLIDE,
        .full_period = 2,
        .attention = {.qkv_bias = bias, .output_bias = bias, .sinks = true},
        .has_experts = isb_every_block,
        .experts =
            {
                .router = isb_read_softmax_router(config, "num_local_experts", true),
                .width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
                .form = ISB_CLAMPED_EXPERTS,
                .names.router = "router",
            },
        .default_head_width = 64,
        .default_context = 131072,
    };
    isb_finish_experts_spec(&traits.experts, config);
    isb_decoder_describe(build, &traits);
}

const isb_family isb_gpt_oss = {
    "gpt_oss", "GptOssForCausalLM", describe,
    .defaults =
        "{\"rms_norm_eps\": 1e-5, \"sliding_window\": 128, \"num_key_value_heads\": 8, "
        "\"rope_theta\": 150000, \"rope_parameters\": {\"rope_type\": \"yarn\", \"factor\": 32, "
        "\"truncate\": false, \"original_max_position_embeddings\": 4096}}",
    .spelling = {.transposed = ISB_NAMES("gate_up_proj", "gate_up_proj.weight", "down_proj",
                                         "down_proj.weight"),
                 .interleaves_gates = true}};
