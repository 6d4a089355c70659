/* Ouro: Llama's layers with a norm after each half too, run several times over. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_decoder_describe(build, &(isb_decoder_traits){.default_context = 32768});
    int32_t index = 0;
    for (isb_layer *layer = network->first_layer; layer; layer = layer->next, index++) {
        isb_build_under(build, "model.layers.%d.", index / 2);
        layer->output_norm =
            isb_build_norm(build, index % 2 ? "post_attention_layernorm_2" : "input_layernorm_2",
                           network->hidden_size);
    }
    isb_build_under(build, "model.");
    network->exit_gate = isb_build_linear(build, ISB_GATE, ISB_PARTS({"early_exit_gate", 1}),
                                          network->hidden_size, true);

    network->n_passes = isb_config_count(config, "total_ut_steps", 4, ISB_MAX_PASSES);
    /* No pass depends on a later one, so those after a fixed exit need not run. */
    if (isb_config_has(config, "early_exit_step"))
        network->n_passes =
            isb_config_index(config, "early_exit_step", 0, network->n_passes - 1) + 1;
    else
        network->exit_threshold =
            (float)isb_config_number(config, "early_exit_threshold", 1, 0, 1e6);
}

const isb_family isb_ouro = {"ouro", "OuroForCausalLM", .describe = describe};
