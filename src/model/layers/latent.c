/* Multi-head latent attention (MLA), as in DeepSeek-V3. The cache holds one key for all heads: a
 * latent, and a part that is rotated.
 *
 * It always runs in the absorbed form: queries are moved into the latent's space, and the outputs
 * out of it. Expanding a prompt's keys instead would give other bits than decoding does. */
#include "model/layers/layers.h"

#include "backend/measure.h"
#include "base/memory.h"

#include <math.h>

typedef struct latent_layer {
    isb_layer base;
    isb_latent_spec spec;
    float scale;
    isb_linear in; /* gives the key; with query_rank 0, the queries and then the key */
    isb_linear query_down, query_up, out;
    isb_norm_weights query_norm, latent_norm;
    const isb_weight *first_absorb, *first_expand; /* of stacks, by head */
} latent_layer;

static isb_heads heads_of(const isb_latent_spec *spec)
{
    return (isb_heads){spec->n_heads, 1, spec->latent_width + spec->rotated_width,
                       spec->latent_width, 0};
}

static int32_t query_width(const isb_latent_spec *spec)
{
    return spec->plain_width + spec->rotated_width;
}

static isb_places take_heads(isb_arena *scratch, const isb_latent_spec *spec, int32_t width)
{
    void *data = isb_take_activations(scratch, (size_t)spec->n_heads * (size_t)width);
    return isb_dense_places(data, spec->n_heads, width);
}

typedef struct buffers {
    float *low_rank;
    isb_places queries, key, absorbed, attended, values;
} buffers;

static buffers take_buffers(isb_arena *scratch, const isb_latent_spec *spec)
{
    buffers taken;
    int32_t key_width = heads_of(spec).width;
    taken.low_rank = isb_take_floats(scratch, (size_t)spec->query_rank);
    if (spec->query_rank > 0) {
        taken.queries = take_heads(scratch, spec, query_width(spec));
        taken.key = (isb_places){isb_take_activations(scratch, (size_t)key_width), key_width, 0};
    } else { /* one GEMM writes both into each row */
        int64_t n_queries = (int64_t)spec->n_heads * query_width(spec);
        void *rows = isb_take_activations(scratch, (size_t)(n_queries + key_width));
        taken.queries = (isb_places){rows, n_queries + key_width, query_width(spec)};
        taken.key =
            (isb_places){isb_skip_activations(scratch, rows, n_queries), n_queries + key_width, 0};
    }
    taken.absorbed = take_heads(scratch, spec, key_width);
    taken.attended = take_heads(scratch, spec, spec->latent_width);
    taken.values = take_heads(scratch, spec, spec->value_width);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const latent_layer *layer = (const latent_layer *)base;
    const isb_latent_spec *spec = &layer->spec;
    take_buffers(&needs->scratch, spec);
    isb_needs_groups(needs, spec->n_heads, spec->n_heads,
                     ISB_MAX(spec->latent_width, spec->plain_width));
    ISB_TRY(isb_needs_view(needs, device, (isb_view){heads_of(spec), 0}, err));
    /* Each head's share of o_proj's columns must itself be a size that the device takes. */
    isb_matrix_shape share = layer->out.matrix->matrix.shape;
    share.n_inputs = spec->value_width;
    return isb_measure_matrix(device, "v_head_dim", &share, err);
}

static void project_queries_and_key(isb_pass *pass, const latent_layer *layer, const buffers *own)
{
    if (layer->spec.query_rank == 0) {
        isb_pass_read(pass, &layer->base, layer->in, ISB_TO_ACTIVATIONS, own->queries.data);
        return;
    }
    const void *normed = isb_pass_read_normed(pass, &layer->base);
    isb_pass_project(pass, normed, ISB_NO_NORM, layer->query_down, ISB_TO_F32, own->low_rank);
    isb_pass_project(pass, normed, ISB_NO_NORM, layer->in, ISB_TO_ACTIVATIONS, own->key.data);
    isb_pass_project(pass, own->low_rank, layer->query_norm, layer->query_up, ISB_TO_ACTIVATIONS,
                     own->queries.data);
}

static void project_heads(const isb_pass *pass, const latent_layer *layer, isb_places input,
                          const isb_weight *first, isb_places output)
{
    isb_grouped_projection projection = {
        .input = input,
        .output = output,
        .n_places = layer->spec.n_heads,
        .first_matrix = &first->matrix,
        .n_matrices = layer->spec.n_heads,
    };
    pass->ops->project_groups(pass->runner, &projection);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const latent_layer *layer = (const latent_layer *)base;
    const isb_latent_spec *spec = &layer->spec;
    buffers own = take_buffers(&pass->scratch, spec);
    project_queries_and_key(pass, layer, &own);
    project_heads(pass, layer, own.queries, layer->first_absorb, own.absorbed);
    isb_latent_attention latent = {
        .unrotated = own.queries, .key = own.key, .adjacent_pairs = spec->adjacent_pairs};
    latent.unrotated.data =
        isb_skip_activations(&pass->scratch, own.queries.data, spec->plain_width);
    latent.attention = (isb_attention){
        .heads = heads_of(spec),
        .qkv = own.absorbed.data,
        .key_norm = isb_norm_of(layer->latent_norm),
        .rotary_table = pass->rotary_tables[spec->rotary],
        .scale = layer->scale,
        .pages = pass->pages,
        .output = own.attended.data,
    };
    pass->ops->attend_latent(pass->runner, &latent);
    project_heads(pass, layer, own.attended, layer->first_expand, own.values);
    isb_pass_add(pass, base, own.values.data, layer->out);
}

static isb_linear build_matrix(isb_builder *build, const isb_part *parts, int32_t n_inputs)
{
    return isb_build_linear(build, ISB_MATRIX, parts, n_inputs, false);
}

static isb_norm_weights build_norm(isb_builder *build, const isb_latent_spec *spec,
                                   const char *name, int32_t width)
{
    return (isb_norm_weights){isb_build_vector(build, ISB_GAINS, name, width), spec->epsilon, NULL};
}

/* For each head, kv_b_proj has the rows that make its key from the latent, then its value's. */
static void build_heads(isb_builder *build, latent_layer *layer)
{
    const isb_latent_spec *spec = &layer->spec;
    int32_t head_rows = spec->plain_width + spec->value_width;
    int32_t n_rows = spec->n_heads * head_rows;
    int32_t rank = spec->latent_width;
    for (int32_t head = 0; head < spec->n_heads; head++)
        isb_build_stack(
            &layer->first_absorb,
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"kv_b_proj", rank}), spec->plain_width),
            (isb_cut){n_rows, rank, head * head_rows, 0, true, 0});
    for (int32_t head = 0; head < spec->n_heads; head++)
        isb_build_stack(
            &layer->first_expand,
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"kv_b_proj", spec->value_width}), rank),
            (isb_cut){n_rows, rank, head * head_rows + spec->plain_width, 0, false, 0});
}

void isb_build_latent(isb_builder *build, const isb_latent_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    latent_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    int32_t n_queries = spec->n_heads * query_width(spec);
    int32_t rank = spec->query_rank;
    isb_part key = {"kv_a_proj_with_mqa", heads_of(spec).width};
    layer->spec = *spec;
    layer->scale =
        build->network->rotaries[spec->rotary].latent_gain / sqrtf((float)query_width(spec));
    layer->in = build_matrix(
        build, rank > 0 ? ISB_PARTS(key) : ISB_PARTS({"q_proj", n_queries}, key), hidden);
    if (rank > 0) {
        layer->query_down = build_matrix(build, ISB_PARTS({"q_a_proj", rank}), hidden);
        layer->query_norm = build_norm(build, spec, "q_a_layernorm", rank);
        layer->query_up = build_matrix(build, ISB_PARTS({"q_b_proj", n_queries}), rank);
    }
    layer->latent_norm = build_norm(build, spec, "kv_a_layernorm", spec->latent_width);
    build_heads(build, layer);
    layer->out =
        build_matrix(build, ISB_PARTS({"o_proj", hidden}), spec->n_heads * spec->value_width);
}
