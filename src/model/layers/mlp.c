/* A feed-forward layer: two GEMMs, of which the first applies the activation. */
#include "model/layers/layers.h"

typedef struct mlp_layer {
    isb_layer base;
    isb_mlp_spec spec;
    isb_linear up, down;
} mlp_layer;

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    (void)device;
    (void)err;
    isb_take_activations(&needs->scratch, (size_t)((const mlp_layer *)base)->spec.width);
    return ISB_OK;
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const mlp_layer *layer = (const mlp_layer *)base;
    void *inner = isb_take_activations(&pass->scratch, (size_t)layer->spec.width);
    isb_epilogue epilogue = {layer->spec.gated ? ISB_SILU : ISB_RELU2, ISB_STORE};
    isb_pass_read(pass, base, layer->up, epilogue, inner);
    isb_pass_add(pass, base, inner, layer->down);
}

void isb_build_mlp(isb_builder *build, const isb_mlp_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    mlp_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    isb_part gate = {"gate_proj", spec->width};
    isb_part up = {"up_proj", spec->width};
    layer->spec = *spec;
    layer->up =
        isb_build_linear(build, spec->gated ? ISB_GATED_MATRIX : ISB_MATRIX,
                         spec->gated ? ISB_PARTS(gate, up) : ISB_PARTS(up), hidden, spec->bias);
    layer->down = isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"down_proj", hidden}), spec->width,
                                   spec->bias);
}
