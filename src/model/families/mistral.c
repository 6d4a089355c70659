/* Mistral, Ministral 3 and Mixtral. */
#include "model/families/families.h"

static void describe_mistral(isb_builder *build)
{
    isb_decoder_describe(
        build, &(isb_decoder_traits){.window = ISB_ALL_LAYERS_SLIDE, .default_context = 131072});
}

static void describe_ministral3(isb_builder *build)
{
    isb_decoder_traits traits = {
        .window = ISB_ALL_LAYERS_SLIDE,
        .rotary.grows_queries = true,
        .default_head_width = 128,
        .default_context = 262144,
    };
    isb_decoder_describe(build, &traits);
}

static void describe_mixtral(isb_builder *build)
{
    const isb_config *config = build->config;
    isb_decoder_traits traits = {
        .window = ISB_ALL_LAYERS_SLIDE,
        .has_experts = isb_every_block,
        .experts.router = isb_read_softmax_router(config, "num_local_experts", true),
        .experts.width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
        .default_context = 131072,
    };
    isb_finish_experts_spec(&traits.experts, config);
    isb_decoder_describe(build, &traits);
}

const isb_family isb_mistral = {"mistral", "MistralForCausalLM", describe_mistral,
                                .defaults =
                                    "{\"sliding_window\": 4096, \"num_key_value_heads\": 8}"};
const isb_family isb_ministral3 = {"ministral3", "Ministral3ForCausalLM", describe_ministral3,
                                   .defaults =
                                       "{\"rms_norm_eps\": 1e-5, \"num_key_value_heads\": 8}"};
const isb_family isb_mixtral = {
    "mixtral", "MixtralForCausalLM", describe_mixtral,
    .defaults = "{\"rms_norm_eps\": 1e-5, \"num_key_value_heads\": 8, \"rope_theta\": 1e6}",
    .spelling.renames = ISB_NAMES(".block_sparse_moe.", ".mlp.", ".w1.", ".gate_proj.", ".w3.",
                                  ".up_proj.", ".w2.", ".down_proj.")};
