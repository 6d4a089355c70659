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
    isb_activation activation = layer->spec.activation;
    /* A GPU's GEMMs have no GELU without a gate. */
    bool is_fused = layer->spec.gated || activation == ISB_RELU2;
    isb_pass_read(pass, base, layer->up,
                  (isb_epilogue){is_fused ? activation : ISB_IDENTITY, ISB_STORE}, inner);
    if (!is_fused) {
        isb_mapping mapping = isb_map_rows(inner, false, inner, false, layer->spec.width);
        mapping.activation = activation;
        pass->ops->map(pass->runner, &mapping);
    }
    isb_pass_add(pass, base, inner, layer->down);
}

isb_activation isb_read_gelu(const isb_config *config, const char *key, const char *fallback)
{
    const char *name = isb_config_string(config, key, fallback);
    for (const char *const *known = ISB_NAMES("gelu_new", "gelu_fast", "gelu_pytorch_tanh"); *known;
         known++)
        if (strcmp(name, *known) == 0)
            return ISB_GELU_TANH;
    if (strcmp(name, "gelu") != 0)
        isb_config_fail(config, ISB_UNSUPPORTED, "%s \"%s\" is not supported, only a GELU", key,
                        name);
    return ISB_GELU;
}

void isb_build_mlp(isb_builder *build, const isb_mlp_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    mlp_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    isb_part gate = {isb_name_or(spec->names.gate, "gate_proj"), spec->width};
    isb_part up = {isb_name_or(spec->names.up, "up_proj"), spec->width};
    isb_part down = {isb_name_or(spec->names.down, "down_proj"), hidden};
    if (spec->names.gate_up)
        up = (isb_part){spec->names.gate_up, 2 * spec->width};
    layer->spec = *spec;
    if (spec->activation == ISB_IDENTITY)
        layer->spec.activation = spec->gated ? ISB_SILU : ISB_RELU2;
    bool has_two = spec->gated && !spec->names.gate_up;
    layer->up = isb_build_linear(build, spec->gated ? ISB_GATED_MATRIX : ISB_MATRIX,
                                 has_two ? ISB_PARTS(gate, up) : ISB_PARTS(up), hidden, spec->bias);
    layer->down = isb_build_linear(build, ISB_MATRIX, ISB_PARTS(down), spec->width, spec->bias);
}
