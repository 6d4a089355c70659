/* The public Mamba2 mixer: its own device, weights and buffers around the models' code. */
#include "backend/mamba2.h"
#include "base/memory.h"
#include "ops/module.h"

#include <stdlib.h>

struct isb_mamba2 {
    isb_module module;
    isb_mamba2_shape shape;
    int32_t hidden_size;
    size_t slot_bytes;

    isb_matrix in, out;
    const float *in_bias, *out_bias;
    isb_mamba2_buffers layer;
    void *hidden; /* activations: the input, and later the output */
    isb_rows x, y;
};

static isb_status load_weights(isb_mamba2 *mixer, const isb_mamba2_options *from, isb_error *err)
{
    int32_t inner = isb_mamba2_inner(&mixer->shape);
    int32_t channels = isb_mamba2_channels(&mixer->shape);
    int32_t projected = isb_mamba2_projected(&mixer->shape);
    isb_mamba2_buffers *layer = &mixer->layer;
    const isb_module_vector vectors[] = {
        {"in_proj_bias", from->in_proj_bias, &mixer->in_bias, projected, .optional = true},
        {"conv1d_weight", from->conv1d_weight, &layer->conv_weight, channels * from->conv_width,
         .optional = false},
        {"conv1d_bias", from->conv1d_bias, &layer->conv_bias, channels, .optional = true},
        {"a_log", from->a_log, &layer->a, from->n_heads, .map = isb_mamba2_decay},
        {"d", from->d, &layer->d, from->n_heads, .optional = false},
        {"dt_bias", from->dt_bias, &layer->dt_bias, from->n_heads, .optional = false},
        {"norm_weight", from->norm_weight, &layer->norm_weight, inner, .optional = false},
        {"out_proj_bias", from->out_proj_bias, &mixer->out_bias, from->hidden_size,
         .optional = true},
    };
    for (size_t i = 0; i < ISB_COUNT(vectors); i++)
        ISB_TRY(isb_module_load_vector(&mixer->module, &vectors[i], err));
    ISB_TRY(isb_module_load_matrix(&mixer->module, "in_proj_weight", from->in_proj_weight,
                                   projected, from->hidden_size, &mixer->in, err));
    return isb_module_load_matrix(&mixer->module, "out_proj_weight", from->out_proj_weight,
                                  from->hidden_size, inner, &mixer->out, err);
}

static isb_status fill_mixer(isb_mamba2 *mixer, const isb_ops *like,
                             const isb_mamba2_options *options, isb_error *err)
{
    mixer->shape = (isb_mamba2_shape){options->n_heads,
                                      options->head_width,
                                      options->n_groups,
                                      options->state_width,
                                      options->conv_width,
                                      isb_epsilon_or_default(options->epsilon),
                                      {options->dt_limit[0], options->dt_limit[1]}};
    mixer->hidden_size = options->hidden_size;
    ISB_TRY(isb_check_count("hidden_size", options->hidden_size, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_mamba2_measure(like->device, &mixer->shape, &mixer->slot_bytes, err));

    size_t inner = (size_t)isb_mamba2_inner(&mixer->shape);
    ISB_TRY(isb_module_init(&mixer->module, like, options->dtype, options->max_tokens,
                            ISB_MAX(options->hidden_size, (int32_t)inner), err));
    ISB_TRY(load_weights(mixer, options, err));

    size_t column_bytes =
        (size_t)options->max_tokens * (size_t)mixer->module.ops.device->activation_bytes;
    isb_mamba2_buffers *layer = &mixer->layer;
    ISB_TRY(isb_module_allocate(&mixer->module, column_bytes * (size_t)options->hidden_size,
                                &mixer->hidden, err));
    ISB_TRY(isb_module_allocate(&mixer->module, column_bytes * (size_t)mixer->in.shape.n_rows,
                                &layer->projected, err));
    ISB_TRY(isb_module_allocate(&mixer->module, column_bytes * inner, &layer->scanned, err));
    return isb_module_allocate(&mixer->module,
                               column_bytes * (size_t)isb_mamba2_channels(&mixer->shape),
                               &layer->output, err);
}

isb_status isb_mamba2_create(const isb_ops *ops, const isb_mamba2_options *options,
                             isb_mamba2 **out, isb_error *err)
{
    *out = NULL;
    isb_mamba2_options chosen;
    ISB_TRY(isb_read_arguments(&chosen, sizeof chosen, options, "isb_mamba2_options", err));
    isb_mamba2 *mixer = calloc(1, sizeof *mixer);
    if (!mixer)
        return isb_fail_memory(err);
    isb_status status = fill_mixer(mixer, ops, &chosen, err);
    if (status == ISB_OK)
        *out = mixer;
    else
        isb_mamba2_destroy(mixer);
    return status;
}

void isb_mamba2_destroy(isb_mamba2 *mixer)
{
    if (mixer)
        isb_module_release(&mixer->module);
    free(mixer);
}

size_t isb_mamba2_slot_bytes(const isb_mamba2 *mixer)
{
    return mixer->slot_bytes;
}

static void run_mixer(void *context)
{
    isb_mamba2 *mixer = context;
    isb_runner *runner = mixer->module.ops.runner;
    const isb_backend *ops = runner->device->ops;
    isb_rows hidden = isb_activation_rows(runner->device, mixer->hidden, mixer->hidden_size, 0);
    isb_projection in = {.input = mixer->hidden,
                         .matrix = &mixer->in,
                         .bias = mixer->in_bias,
                         .output = mixer->layer.projected};
    isb_projection out = {.input = mixer->layer.output,
                          .matrix = &mixer->out,
                          .bias = mixer->out_bias,
                          .output = mixer->hidden};
    ops->convert(runner, hidden, mixer->x, mixer->hidden_size);
    ops->project(runner, &in);
    isb_mamba2_mix(runner, &mixer->shape, &mixer->layer);
    ops->project(runner, &out);
    ops->convert(runner, mixer->y, hidden, mixer->hidden_size);
}

isb_status isb_mamba2_run(isb_mamba2 *mixer, const isb_batch *batch, isb_rows x, isb_rows y,
                          isb_state state, isb_error *err)
{
    isb_batch tokens;
    ISB_TRY(isb_check_state(&state, mixer->slot_bytes, err));
    ISB_TRY(isb_module_read_batch(&mixer->module, "mixer", batch, &state, &tokens, err));
    int flags = ISB_ANY_LAYOUT | isb_rows_flags(&tokens);
    ISB_TRY(isb_check_rows(&mixer->module.ops, "x", &x, mixer->hidden_size, flags, err));
    ISB_TRY(isb_check_rows(&mixer->module.ops, "y", &y, mixer->hidden_size, flags, err));
    mixer->x = x;
    mixer->y = y;
    mixer->layer.state = state;
    return isb_ops_run(&mixer->module.ops, &tokens, true, run_mixer, mixer, err);
}
