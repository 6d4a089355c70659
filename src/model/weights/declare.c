/* Declaring weights and checking them against a checkpoint. */
#include "model/weights/weights.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ALIGNMENT_BYTES = 256, /* divides a packed matrix's bytes, so a stack has no gaps */
    MAX_WEIGHTS = 1 << 18,
};

isb_weight *isb_weights_declare(isb_weights *weights, const isb_config *config,
                                isb_weight_kind kind, const char *prefix, const isb_part *parts,
                                int32_t n_inputs)
{
    if (weights->count++ == MAX_WEIGHTS)
        isb_config_fail(config, ISB_UNSUPPORTED, "the model has more than %d weights", MAX_WEIGHTS);
    isb_weight *weight = isb_config_failed(config) ? NULL : calloc(1, sizeof *weight);
    if (!weight) {
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
        return NULL;
    }
    weight->kind = kind;
    const char *suffix = kind >= ISB_DECAYS ? "" : kind == ISB_BIASES ? ".bias" : ".weight";
    isb_matrix_shape *shape = &weight->matrix.shape;
    *shape = (isb_matrix_shape){
        .n_inputs = n_inputs, .encoding = ISB_ENCODING_BF16, .gated = kind == ISB_GATED_MATRIX};
    for (; parts->name; parts++, weight->n_parts++) {
        (void)snprintf(weight->parts[weight->n_parts].name, sizeof weight->parts->name, "%s%s%s",
                       prefix, parts->name, suffix);
        weight->parts[weight->n_parts].n_rows = parts->n_rows;
        weight->parts[weight->n_parts].encoding = ISB_ENCODING_BF16;
        shape->n_rows += parts->n_rows;
    }
    weights->n_parameters += isb_weight_values(weight);
    *(weights->last ? &weights->last->next : &weights->first) = weight;
    weights->last = weight;
    return weight;
}

typedef struct shape_text {
    char text[ISB_MAX_DIMS * 22 + 1];
} shape_text;

static shape_text format_shape(const int64_t *dims, int32_t n_dims)
{
    shape_text out = {""};
    for (int32_t dim = 0; dim < n_dims; dim++) {
        size_t used = strlen(out.text);
        (void)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64, dim ? ", " : "",
                       dims[dim]);
    }
    return out;
}

isb_status isb_weight_check_shape(const isb_weight *weight, int32_t part, const isb_tensor *tensor,
                                  const char *place, isb_status status, isb_error *err)
{
    const isb_matrix_shape *shape = &weight->matrix.shape;
    bool has_columns =
        isb_weight_is_matrix(weight) || weight->kind == ISB_GATE || weight->kind == ISB_BIAS_ROWS;
    int32_t n_dims = has_columns ? 2 : weight->kind == ISB_TAPS ? 3 : 1;
    int64_t dims[] = {weight->parts[part].n_rows, n_dims == 2 ? shape->n_inputs : 1,
                      shape->n_inputs};
    if (weight->cut.n_rows > 0) {
        dims[0] = weight->cut.n_rows;
        dims[1] = weight->cut.n_columns;
    }
    if (tensor->n_dims != n_dims || memcmp(tensor->dims, dims, (size_t)n_dims * sizeof *dims) != 0)
        return isb_fail(err, status, "%s: tensor %s has shape [%s], but the config needs [%s]",
                        place, tensor->name, format_shape(tensor->dims, tensor->n_dims).text,
                        format_shape(dims, n_dims).text);
    return ISB_OK;
}

static isb_status match_part(isb_weight *weight, int32_t part, const isb_checkpoint *checkpoint,
                             isb_error *err)
{
    const char *name = weight->parts[part].name;
    const isb_tensor *tensor = isb_checkpoint_find(checkpoint, name);
    if (!tensor)
        return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is missing", checkpoint->path, name);
    if (tensor->encoding == ISB_NO_ENCODING)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: tensor %s is %s; only BF16, F16 and F32 are supported",
                        tensor->file->path, name, tensor->type_name);

    ISB_TRY(isb_weight_check_shape(weight, part, tensor, tensor->file->path, ISB_DAMAGED, err));
    weight->parts[part].encoding = tensor->encoding;
    weight->parts[part].is_fp8 = isb_tensor_is_fp8(tensor);
    return ISB_OK;
}

/* Whether the matrix's rows are whole blocks of this encoding, in its tensors or once rounded. */
static bool fits_blocks(const isb_weight *weight, isb_encoding encoding)
{
    int32_t n_values = (int32_t)isb_describe_encoding(encoding).block_values;
    bool lies_so = !weight->cut.transposed && weight->cut.first_column % n_values == 0;
    return weight->matrix.shape.n_inputs % n_values == 0 && (lies_so || weight->rounding);
}

/* A quantised matrix keeps each part's encoding if it can. Other mixtures are held in fp32. */
static void choose_encoding(isb_weight *weight)
{
    isb_matrix_shape *shape = &weight->matrix.shape;
    isb_row_run runs[ISB_MAX_PARTS] = {{0, weight->parts[0].encoding}};
    isb_row_run *run = runs;
    isb_encoding quantised = ISB_NO_ENCODING;
    bool fits = isb_weight_is_matrix(weight);
    shape->is_fp8 = fits && fits_blocks(weight, ISB_ENCODING_FP8_128);
    for (int32_t part = 0; part < weight->n_parts; part++) {
        isb_encoding encoding = weight->parts[part].encoding;
        shape->is_fp8 &= weight->parts[part].is_fp8;
        run += encoding != run->encoding;
        *run = (isb_row_run){run->n_rows + weight->parts[part].n_rows, encoding};
        if (isb_is_quantised(encoding))
            quantised = encoding;
        fits &= isb_is_quantised(encoding) ? fits_blocks(weight, encoding) : !shape->gated;
    }
    memset(shape->runs, 0, sizeof shape->runs);
    weight->is_quantised =
        weight->rounding || (quantised != ISB_NO_ENCODING && isb_weight_is_matrix(weight));
    if (quantised == ISB_NO_ENCODING)
        shape->encoding = run == runs ? run->encoding : ISB_ENCODING_F32;
    else
        shape->encoding = fits ? quantised : ISB_ENCODING_F32;
    if (run > runs && isb_is_quantised(shape->encoding))
        memcpy(shape->runs, runs, sizeof runs);
}

static bool are_alike(const isb_matrix_shape *a, const isb_matrix_shape *b)
{
    return a->encoding == b->encoding && a->is_fp8 == b->is_fp8 &&
           memcmp(a->runs, b->runs, sizeof a->runs) == 0;
}

/* A stack of mixed plain encodings is held in fp32. Returns the weight after it. */
static isb_weight *join_stack(isb_weight *first)
{
    isb_weight *end = first->next;
    bool mixed = false;
    bool is_quantised = first->is_quantised;
    for (; end && end->joins_stack; end = end->next) {
        mixed |= end->matrix.shape.encoding != first->matrix.shape.encoding;
        is_quantised |= end->is_quantised;
    }
    isb_matrix *leader = &first->matrix;
    for (isb_weight *weight = first; weight != end; weight = weight->next) {
        weight->matrix.next_unlike = NULL;
        weight->matrix.n_alike = 0;
        if (mixed && !is_quantised) {
            weight->matrix.shape.encoding = ISB_ENCODING_F32;
            weight->matrix.shape.is_fp8 = false;
        }
        if (!are_alike(&weight->matrix.shape, &leader->shape)) {
            leader->next_unlike = &weight->matrix;
            leader = &weight->matrix;
        }
        leader->n_alike++;
    }
    return end;
}

static void choose_encodings(isb_weights *weights)
{
    for (isb_weight *weight = weights->first; weight; weight = weight->next)
        choose_encoding(weight);
    for (isb_weight *weight = weights->first; weight;)
        weight = join_stack(weight);
}

isb_status isb_weights_match(isb_weights *weights, const isb_checkpoint *checkpoint, isb_error *err)
{
    for (isb_weight *weight = weights->first; weight; weight = weight->next)
        for (int32_t part = 0; part < weight->n_parts; part++)
            ISB_TRY(match_part(weight, part, checkpoint, err));
    choose_encodings(weights);
    return ISB_OK;
}

void isb_weights_assume(isb_weights *weights, isb_encoding encoding)
{
    for (isb_weight *weight = weights->first; weight; weight = weight->next)
        if (isb_weight_is_matrix(weight) && fits_blocks(weight, encoding))
            for (int32_t part = 0; part < weight->n_parts; part++) {
                weight->parts[part].is_fp8 = encoding == ISB_ENCODING_FP8_128;
                weight->parts[part].encoding =
                    weight->parts[part].is_fp8 ? ISB_ENCODING_BF16 : encoding;
            }
    choose_encodings(weights);
}

const isb_weight *isb_weights_find_fixed(const isb_weights *weights)
{
    const isb_weight *weight = weights->first;
    while (weight && !isb_weight_is_fixed(weight))
        weight = weight->next;
    return weight;
}

isb_status isb_weights_quantise(isb_weights *weights, const char *scheme,
                                const isb_weight *embeddings, const isb_weight *head,
                                isb_error *err)
{
    isb_rounding rounding = strcmp(scheme, "q8_0") == 0    ? ISB_ROUND_Q8_0
                            : strcmp(scheme, "q4_0") == 0  ? ISB_ROUND_Q4_0
                            : strcmp(scheme, "mxfp4") == 0 ? ISB_ROUND_MXFP4
                            : strcmp(scheme, "fp8") == 0   ? ISB_ROUND_FP8
                                                           : ISB_UNROUNDED;
    if (rounding == ISB_UNROUNDED)
        return isb_fail(err, ISB_INVALID, "quantize \"%s\" is not q8_0, q4_0, mxfp4 or fp8",
                        scheme);
    const isb_weight *fixed = isb_weights_find_fixed(weights);
    if (fixed)
        return isb_fail(err, ISB_INVALID, "quantize is set, but %s is quantised already",
                        fixed->parts[0].name);
    uint32_t block_values = isb_describe_encoding(isb_rounded_encoding(rounding)).block_values;
    for (isb_weight *weight = weights->first; weight; weight = weight->next) {
        if (!isb_weight_is_matrix(weight) || weight->kind == ISB_ROUTER ||
            (uint32_t)weight->matrix.shape.n_inputs % block_values != 0)
            continue;
        bool is_vocabulary = weight == embeddings || weight == head;
        weight->rounding = is_vocabulary && rounding != ISB_ROUND_FP8 ? ISB_ROUND_Q8_0 : rounding;
        for (int32_t part = 0; part < weight->n_parts; part++) {
            weight->parts[part].encoding = isb_rounded_encoding(weight->rounding);
            weight->parts[part].is_fp8 = rounding == ISB_ROUND_FP8;
        }
    }
    choose_encodings(weights);
    if (!isb_weights_are_quantised(weights))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "quantize %s needs matrices with a multiple of %" PRIu32
                        " columns, and the model has none",
                        scheme, block_values);
    return ISB_OK;
}

static bool is_borrowed(const isb_weights *weights, const char *name)
{
    const char *block = strstr(name, "layers.");
    return weights->first_borrower > 0 && block &&
           strtol(block + strlen("layers."), NULL, 10) >= weights->first_borrower &&
           (strstr(name, ".self_attn.k_") || strstr(name, ".self_attn.v_"));
}

/* An unused head is a copy of the embeddings, old files store rotary frequencies and masks, and
 * activations are never quantised. */
bool isb_weights_skip(const isb_weights *weights, const char *name)
{
    static const char *const buffers[] = {".inv_freq", ".attn.bias", ".attention.bias",
                                          ".masked_bias", ".activation_scale"};
    for (size_t i = 0; i < ISB_COUNT(buffers); i++)
        if (strstr(name, buffers[i]))
            return true;
    size_t n_skipped = strlen(weights->skipped);
    return strcmp(name, "lm_head.weight") == 0 || isb_is_beside_text(name) ||
           is_borrowed(weights, name) ||
           (n_skipped > 0 && strncmp(name, weights->skipped, n_skipped) == 0);
}

size_t isb_weights_count_unused(const isb_weights *weights, const isb_checkpoint *checkpoint,
                                const char **first_name)
{
    bool *used = calloc(checkpoint->n_tensors, sizeof *used);
    if (!used)
        return 0;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next)
        for (int32_t part = 0; part < weight->n_parts; part++)
            used[isb_checkpoint_find(checkpoint, weight->parts[part].name) - checkpoint->tensors] =
                true;
    size_t n_unused = 0;
    for (size_t i = 0; i < checkpoint->n_tensors; i++) {
        const char *name = checkpoint->tensors[i].name;
        if (!used[i] && !isb_weights_skip(weights, name) && n_unused++ == 0)
            *first_name = name;
    }
    free(used);
    return n_unused;
}

isb_encoding isb_weights_encoding(const isb_weights *weights)
{
    uint64_t n_values[ISB_N_ENCODINGS] = {0};
    isb_encoding most = ISB_ENCODING_BF16;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next) {
        const isb_matrix_shape *shape = &weight->matrix.shape;
        n_values[shape->encoding] += isb_weight_values(weight);
        if (n_values[shape->encoding] > n_values[most])
            most = shape->encoding;
    }
    return most;
}

bool isb_weights_are_quantised(const isb_weights *weights)
{
    const isb_weight *weight = weights->first;
    while (weight && !weight->is_quantised)
        weight = weight->next;
    return weight != NULL;
}

size_t isb_weight_bytes(const isb_weight *weight, const isb_device *device)
{
    size_t n_bytes = isb_weight_is_matrix(weight)
                         ? device->ops->matrix_bytes(device, &weight->matrix.shape)
                         : isb_weight_values(weight) * sizeof(float);
    return ISB_ROUND_UP(n_bytes, ALIGNMENT_BYTES);
}

uint64_t isb_weights_bytes(const isb_weights *weights, const isb_device *device)
{
    uint64_t n_bytes = 0;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next)
        n_bytes += isb_weight_bytes(weight, device);
    return n_bytes;
}

void isb_weights_release(isb_weights *weights)
{
    if (weights->device)
        weights->device->ops->release(weights->device, weights->memory, weights->n_bytes);
    isb_host_buffer_release(&weights->parked, weights->device);
    while (weights->first) {
        isb_weight *weight = weights->first;
        weights->first = weight->next;
        free(weight);
    }
    *weights = (isb_weights){0};
}
