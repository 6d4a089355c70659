/* Phi-3 and Phi-4: Llama's blocks, with their matrices stored fused. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_decoder_traits traits = {
        .window = ISB_ALL_LAYERS_SLIDE,
        .rotary.share = "partial_rotary_factor",
        .attention.names.qkv = "qkv_proj",
        .mlp.names.gate_up = "gate_up_proj",
        .default_context = 4096,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_phi3 = {
    "phi3", "Phi3ForCausalLM", describe,
    .defaults = "{\"rms_norm_eps\": 1e-5, \"original_max_position_embeddings\": 4096}"};
