/* Ouro: Llama's layers with a norm after each half too, run several times over. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_decoder_describe(build, &(isb_decoder_traits){.default_context = 32768});
    for (int32_t i = 0; i < network->n_blocks; i++) {
        isb_block *block = &network->blocks[i];
        isb_build_under(build, "model.layers.%d.", i);
        block->mixer.output_norm = isb_build_norm(build, "input_layernorm_2");
        block->feed_forward.output_norm = isb_build_norm(build, "post_attention_layernorm_2");
    }
    isb_build_under(build, "model.");
    const isb_part *gate = ISB_PARTS({"early_exit_gate", 1});
    network->exit_gate.matrix = isb_build_weight(build, ISB_GATE, gate, network->hidden_size);
    network->exit_gate.bias = isb_build_weight(build, ISB_BIASES, gate, 1);

    network->n_passes = isb_config_count(config, "total_ut_steps", 4, ISB_MAX_PASSES);
    /* No pass depends on a later one, so those after a fixed exit need not run. */
    if (isb_config_has(config, "early_exit_step"))
        network->n_passes =
            isb_config_index(config, "early_exit_step", 0, network->n_passes - 1) + 1;
    else
        network->exit_threshold =
            (float)isb_config_number(config, "early_exit_threshold", 1, 0, 1e6);
}

const isb_family isb_ouro = {"ouro", "OuroForCausalLM", describe};
