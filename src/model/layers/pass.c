/* How layers read the residual and add to it.
 *
 * A plain sum is added by the layer's last GEMM. A sum that needs more, such as weighing experts,
 * stays pending until the next layer's norm, and the two then share a kernel. */
#include "model/layers/layer.h"

#include "base/memory.h"

enum {
    ALIGNMENT_BYTES = 1024
};

void *isb_take_bytes(isb_arena *scratch, size_t n_bytes)
{
    size_t offset = scratch->n_bytes;
    scratch->n_bytes += ISB_ROUND_UP(n_bytes, ALIGNMENT_BYTES);
    return scratch->memory ? scratch->memory + offset : NULL;
}

void *isb_take_activations(isb_arena *scratch, size_t n_values)
{
    return isb_take_bytes(scratch, scratch->n_rows * n_values * scratch->activation_bytes);
}

float *isb_take_floats(isb_arena *scratch, size_t n_values)
{
    return isb_take_bytes(scratch, scratch->n_rows * n_values * sizeof(float));
}

isb_status isb_needs_view(isb_needs *needs, const isb_device *device, isb_view view, isb_error *err)
{
    isb_runner_limits *limits = needs->limits;
    int32_t index = isb_find_view(limits, view);
    if (index == ISB_MAX_VIEWS)
        return isb_fail(err, ISB_UNSUPPORTED, "the model has more than %d kinds of attention",
                        ISB_MAX_VIEWS);
    limits->views[index] = view;
    needs->window = view.window;
    limits->n_views += index == limits->n_views;
    return device->ops->measure_attention(device, &view, &needs->page_bytes, err);
}

void isb_needs_groups(isb_needs *needs, int32_t n_places, int32_t n_matrices, int32_t n_inputs)
{
    isb_runner_limits *limits = needs->limits;
    limits->max_places = ISB_MAX(limits->max_places, n_places);
    limits->max_matrices = ISB_MAX(limits->max_matrices, n_matrices);
    limits->max_place_inputs = ISB_MAX(limits->max_place_inputs, (int64_t)n_places * n_inputs);
}

void isb_pass_project(const isb_pass *pass, const void *input, isb_norm_weights norm,
                      isb_linear linear, isb_epilogue epilogue, void *output)
{
    isb_projection projection = {
        .input = input,
        .norm = isb_norm_of(norm),
        .matrix = &linear.matrix->matrix,
        .bias = isb_weight_vector(linear.bias),
        .epilogue = epilogue,
        .output = output,
    };
    pass->ops->project(pass->runner, &projection);
}

static void keep_rows(const isb_pass *pass, const isb_kept_rows *kept, void *record,
                      const void *rows, size_t row_bytes)
{
    if (record)
        pass->ops->copy(pass->runner, (char *)record + kept->first_record_row * row_bytes,
                        (const char *)rows + (size_t)kept->first_row * row_bytes,
                        (size_t)kept->n_rows * row_bytes);
}

void isb_pass_keep_inputs(const isb_pass *pass)
{
    for (int32_t i = 0; i < pass->step->n_kept; i++) {
        const isb_kept_rows *kept = &pass->step->kept[i];
        keep_rows(pass, kept, kept->records[pass->index].inputs, pass->residual,
                  (size_t)pass->hidden_size * sizeof(float));
    }
}

void isb_pass_keep_experts(const isb_pass *pass, const int32_t *experts, int32_t n_places)
{
    for (int32_t i = 0; i < pass->step->n_kept; i++) {
        const isb_kept_rows *kept = &pass->step->kept[i];
        keep_rows(pass, kept, kept->records[pass->index].experts, experts,
                  (size_t)n_places * sizeof *experts);
    }
}

static void join_pending(isb_pass *pass, isb_norm_weights norm)
{
    isb_join join = pass->pending;
    join.residual = pass->residual;
    join.width = pass->hidden_size;
    join.terms = pass->terms;
    join.norm = isb_norm_of(norm);
    join.output = pass->normed;
    pass->ops->join(pass->runner, &join);
    pass->pending = (isb_join){0};
}

void *isb_pass_read_normed(isb_pass *pass, const isb_layer *layer)
{
    join_pending(pass, layer->norm);
    isb_pass_keep_inputs(pass);
    return pass->normed;
}

void isb_pass_read(isb_pass *pass, const isb_layer *layer, isb_linear linear, isb_epilogue epilogue,
                   void *output)
{
    if (pass->pending.n_terms > 0) {
        isb_pass_project(pass, isb_pass_read_normed(pass, layer), ISB_NO_NORM, linear, epilogue,
                         output);
        return;
    }
    isb_pass_keep_inputs(pass);
    isb_pass_project(pass, pass->residual, layer->norm, linear, epilogue, output);
}

void isb_pass_add(isb_pass *pass, const isb_layer *layer, const void *input, isb_linear linear)
{
    if (!layer->output_norm.gains) {
        isb_pass_project(pass, input, ISB_NO_NORM, linear,
                         (isb_epilogue){ISB_IDENTITY, ISB_ADD_F32}, pass->residual);
        return;
    }
    isb_pass_project(pass, input, ISB_NO_NORM, linear, ISB_TO_ACTIVATIONS, pass->terms);
    pass->pending = (isb_join){.n_terms = 1, .term_norm = isb_norm_of(layer->output_norm)};
}

void isb_pass_add_terms(isb_pass *pass, int32_t n_terms)
{
    pass->pending = (isb_join){.n_terms = n_terms, .weights = pass->term_weights};
}

void isb_pass_settle(isb_pass *pass)
{
    if (pass->pending.n_terms > 0)
        join_pending(pass, ISB_NO_NORM);
}
