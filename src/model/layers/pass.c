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

void *isb_skip_activations(const isb_arena *scratch, void *activations, int64_t n_values)
{
    return activations ? (char *)activations + (size_t)n_values * scratch->activation_bytes : NULL;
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

static isb_projection describe_projection(const void *input, isb_norm_weights norm,
                                          isb_linear linear, isb_epilogue epilogue, void *output)
{
    return (isb_projection){
        .input = input,
        .norm = isb_norm_of(norm),
        .matrix = &linear.matrix->matrix,
        .bias = isb_weight_vector(linear.bias),
        .epilogue = epilogue,
        .output = output,
    };
}

void isb_pass_project(const isb_pass *pass, const void *input, isb_norm_weights norm,
                      isb_linear linear, isb_epilogue epilogue, void *output)
{
    isb_projection projection = describe_projection(input, norm, linear, epilogue, output);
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

static void map_normed(const isb_pass *pass, isb_mapping mapping, isb_norm_weights norm)
{
    mapping.norm = norm.bias ? ISB_LAYER_NORM : norm.gains ? ISB_RMS_NORM : ISB_UNNORMED;
    mapping.epsilon = norm.epsilon;
    mapping.gains = isb_weight_vector(norm.gains);
    mapping.bias = isb_weight_vector(norm.bias);
    pass->ops->map(pass->runner, &mapping);
}

void isb_pass_norm(const isb_pass *pass, isb_norm_weights norm, float scale, void *output)
{
    isb_mapping mapping =
        isb_map_rows(pass->residual, true, output, output == pass->residual, pass->hidden_size);
    mapping.scale = scale;
    map_normed(pass, mapping, norm);
}

/* Joins and GEMMs apply only that kind. */
static bool is_rms(isb_norm_weights norm)
{
    return norm.gains && !norm.bias;
}

void *isb_pass_read_normed(isb_pass *pass, const isb_layer *layer)
{
    if (is_rms(layer->norm)) {
        join_pending(pass, layer->norm);
    } else {
        isb_pass_settle(pass);
        isb_pass_norm(pass, layer->norm, 0, pass->normed);
    }
    isb_pass_keep_inputs(pass);
    return pass->normed;
}

static void read_into(isb_pass *pass, const isb_layer *layer, isb_linear linear,
                      isb_epilogue epilogue, isb_places output)
{
    isb_projection projection =
        describe_projection(pass->residual, layer->norm, linear, epilogue, output.data);
    projection.output_stride = output.row_stride;
    if (pass->pending.n_terms > 0 || !is_rms(layer->norm)) {
        projection.input = isb_pass_read_normed(pass, layer);
        projection.norm.weight = NULL;
    } else {
        isb_pass_keep_inputs(pass);
    }
    pass->ops->project(pass->runner, &projection);
}

void isb_pass_read(isb_pass *pass, const isb_layer *layer, isb_linear linear, isb_epilogue epilogue,
                   void *output)
{
    read_into(pass, layer, linear, epilogue, (isb_places){.data = output});
}

void isb_pass_read_strided(isb_pass *pass, const isb_layer *layer, isb_linear linear,
                           isb_places output)
{
    read_into(pass, layer, linear, ISB_TO_ACTIVATIONS, output);
}

static void leave_pending(isb_pass *pass, const isb_layer *layer, isb_join join)
{
    join.term_scale = layer->output_scale;
    join.stream_scale = isb_weight_vector(layer->stream_scale);
    pass->pending = join;
}

void isb_pass_add(isb_pass *pass, const isb_layer *layer, const void *input, isb_linear linear)
{
    float *branch = pass->branches[0];
    if (layer->next && layer->next->is_parallel) {
        isb_pass_project(pass, input, ISB_NO_NORM, linear, ISB_TO_F32, branch);
        if (layer->output_norm.gains)
            map_normed(pass, isb_map_rows(branch, true, branch, true, pass->hidden_size),
                       layer->output_norm);
        return;
    }
    if (layer->is_parallel) {
        isb_mapping sum = isb_map_rows(branch, true, pass->residual, true, pass->hidden_size);
        sum.plus = sum.output;
        pass->ops->map(pass->runner, &sum);
    }
    if (!isb_layer_adds_a_term(layer)) {
        isb_pass_project(pass, input, ISB_NO_NORM, linear,
                         (isb_epilogue){ISB_IDENTITY, ISB_ADD_F32}, pass->residual);
        return;
    }
    isb_pass_project(pass, input, ISB_NO_NORM, linear, ISB_TO_ACTIVATIONS, pass->terms);
    leave_pending(pass, layer,
                  (isb_join){.n_terms = 1, .term_norm = isb_norm_of(layer->output_norm)});
}

/* Leaves one term: the other layer's output plus the norm of this one's. */
static void merge_branches(const isb_pass *pass, const isb_layer *layer, isb_join join)
{
    join.residual = pass->branches[1];
    join.width = pass->hidden_size;
    join.terms = pass->terms;
    isb_mapping mapping = isb_map_rows(NULL, true, join.residual, true, join.width);
    pass->ops->map(pass->runner, &mapping);
    pass->ops->join(pass->runner, &join);
    mapping = isb_map_rows(join.residual, true, pass->terms, false, join.width);
    mapping.plus = (isb_operand){{pass->branches[0], join.width, 0}, true};
    map_normed(pass, mapping, layer->output_norm);
}

void isb_pass_add_terms(isb_pass *pass, const isb_layer *layer, int32_t n_terms)
{
    isb_join join = {.n_terms = n_terms, .weights = pass->term_weights};
    if (layer->is_parallel) {
        merge_branches(pass, layer, join);
        join = (isb_join){.n_terms = 1, .term_norm = isb_norm_of(layer->sum_norm)};
    }
    leave_pending(pass, layer, join);
}

void isb_pass_settle(isb_pass *pass)
{
    if (pass->pending.n_terms > 0)
        join_pending(pass, ISB_NO_NORM);
}
