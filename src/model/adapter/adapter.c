#include "model/adapter/adapter.h"

#include "base/memory.h"
#include "base/names.h"
#include "formats/merge.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define HEAD "lm_head.weight"
#define WRAPPED ".base_layer"

/* What an adapter's tensor is, in the order in which they are applied. */
typedef enum tensor_role {
    BASE_LAYER, /* the weight under a LoRA layer, saved with it */
    WHOLE,      /* of modules_to_save, or a bias */
    LINEAR_A,
    EMBEDDING_A,
    FACTOR_B, /* taken with its A */
} tensor_role;

static const char *const a_endings[] = {".lora_A.weight", ".lora_embedding_A"};
static const char *const b_endings[] = {".lora_B.weight", ".lora_embedding_B"};

typedef struct merging {
    const isb_adapter *adapter;
    isb_checkpoint *model;
    const isb_checkpoint *own;
} merging;

/* A longer name is cut short, and so is that of no weight. */
typedef struct name {
    char text[256];
} name;

/* One module's A and B in fp32. Those of stacked experts hold every expert's. */
typedef struct factors {
    const isb_tensor *a, *b;
    float *a_values, *b_values;
    int64_t rank, n_experts;
    float scale;
} factors;

ISB_PRINTF(1) static name spell(const char *format, ...)
{
    name out;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

/* The name in transformers, without what PEFT puts in front and in between. */
static name unwrap(const char *text)
{
    name plain = spell("%s", isb_skip_prefix(text, "base_model.model."));
    for (char *at; (at = strstr(plain.text, WRAPPED));)
        memmove(at, at + strlen(WRAPPED), strlen(at + strlen(WRAPPED)) + 1);
    return plain;
}

static tensor_role role_of(const isb_tensor *tensor)
{
    for (size_t i = 0; i < ISB_COUNT(a_endings); i++) {
        if (isb_ends_with(tensor->name, a_endings[i]))
            return (tensor_role)(LINEAR_A + i);
        if (isb_ends_with(tensor->name, b_endings[i]))
            return FACTOR_B;
    }
    return strstr(tensor->name, WRAPPED) ? BASE_LAYER : WHOLE;
}

/* Files and transformers differ in the name of the stack, and in that of the embeddings. */
static isb_tensor *find_weight(const merging *job, const char *wanted)
{
    isb_tensor_name respelled = isb_respell(job->adapter->spelling, wanted);
    wanted = respelled.text;
    const char *inner = isb_skip_prefix(isb_skip_prefix(wanted, "model."), "backbone.");
    const isb_tensor *found = isb_checkpoint_find(job->model, wanted);
    if (!found && inner != wanted)
        found = isb_checkpoint_find(job->model, spell("backbone.%s", inner).text);
    if (!found && inner != wanted)
        found = isb_checkpoint_find(job->model, spell("model.%s", inner).text);
    if (!found && strcmp(inner, "embeddings.weight") == 0)
        found = isb_checkpoint_find(job->model, "backbone.embedding.weight");
    return (isb_tensor *)found;
}

static isb_status check_encoding(const isb_tensor *tensor, isb_error *err)
{
    if (tensor->encoding != ISB_NO_ENCODING)
        return ISB_OK;
    return isb_fail(err, ISB_UNSUPPORTED,
                    "%s: tensor %s is %s; only BF16, F16 and F32 are supported", tensor->file->path,
                    tensor->name, tensor->type_name);
}

static isb_status find_target(const merging *job, const isb_tensor *own, const char *wanted,
                              isb_tensor **out, isb_error *err)
{
    *out = find_weight(job, wanted);
    if (!*out)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: tensor %s fits no weight of the model",
                        own->file->path, own->name);
    if ((*out)->is_transposed)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: tensor %s is for a transposed matrix, which takes no adapter",
                        own->file->path, own->name);
    return check_encoding(*out, err);
}

static isb_status attach(const merging *job, isb_tensor *target, const isb_tensor *source,
                         int64_t rank, isb_error *err)
{
    ISB_TRY(isb_merge_attach(target, source, (size_t)rank, err));
    if (job->adapter->keeps_fp32) {
        uint64_t n_values = target->n_bytes / isb_encoded_bytes(target->encoding, 1);
        target->encoding = ISB_ENCODING_F32;
        target->n_bytes = isb_encoded_bytes(target->encoding, n_values);
    }
    return ISB_OK;
}

static bool is_tied(const merging *job, const isb_tensor *target)
{
    const char *tied = job->adapter->tied;
    return tied && (strcmp(target->name, tied) == 0 || strcmp(target->name, HEAD) == 0);
}

static isb_status replace(const merging *job, const isb_tensor *own, isb_error *err)
{
    isb_tensor *target = NULL;
    ISB_TRY(check_encoding(own, err));
    ISB_TRY(find_target(job, own, unwrap(own->name).text, &target, err));
    /* A LoRA layer wraps the tied weight itself, whereas modules_to_save makes a copy. */
    if (role_of(own) == BASE_LAYER && is_tied(job, target)) {
        ISB_TRY(attach(job, find_weight(job, HEAD), own, 0, err));
        target = find_weight(job, job->adapter->tied);
    }
    return attach(job, target, own, 0, err);
}

static isb_status read_floats(const isb_tensor *tensor, float **out, isb_error *err)
{
    ISB_TRY(check_encoding(tensor, err));
    if (tensor->n_dims != 2 || tensor->n_bytes == 0)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: tensor %s is not a matrix", tensor->file->path,
                        tensor->name);
    size_t n_values = (size_t)tensor->dims[0] * (size_t)tensor->dims[1];
    float *values = *out = calloc(n_values, sizeof *values);
    if (!values)
        return isb_fail_memory(err);
    ISB_TRY(isb_tensor_read(tensor, 0, values, tensor->n_bytes, err));
    /* From the end, so that no write overtakes the reads. */
    for (size_t i = n_values; i-- > 0;)
        values[i] = isb_decode_value(tensor->encoding, values, i);
    return ISB_OK;
}

/* The product B A must have `n_outputs` and `n_inputs`. */
static isb_status check_shapes(const factors *pair, const isb_tensor *target, int64_t n_outputs,
                               int64_t n_inputs, isb_error *err)
{
    const int64_t *a = pair->a->dims;
    const int64_t *b = pair->b->dims;
    int64_t n_shared = pair->rank * pair->n_experts;
    if (target->n_dims == 2 && a[0] == n_shared && a[1] == n_inputs && b[0] == n_outputs &&
        b[1] == n_shared)
        return ISB_OK;
    return isb_fail(err, ISB_DAMAGED,
                    "%s: tensor %s and its B have shapes [%" PRId64 ", %" PRId64 "] and [%" PRId64
                    ", %" PRId64 "], but at rank %" PRId64 " the model needs [%" PRId64 ", %" PRId64
                    "] and [%" PRId64 ", %" PRId64 "]",
                    pair->a->file->path, pair->a->name, a[0], a[1], b[0], b[1], pair->rank,
                    n_shared, n_inputs, n_outputs, n_shared);
}

static isb_status attach_factors(const merging *job, const factors *pair, isb_tensor *target,
                                 isb_error *err)
{
    if (target->merge && target->merge->rank > 0)
        return isb_fail(err, ISB_DAMAGED, "%s: %s is adapted twice", pair->a->file->path,
                        target->name);
    isb_tensor before = *target;
    ISB_TRY(attach(job, target, &before, pair->rank, err));
    target->merge->scale = pair->scale;
    return ISB_OK;
}

/* The weight is slice `slice` of the `n_slices` into which an expert's outputs divide. A's rows are
 * [expert][rank], and B's columns [rank][expert]. */
static isb_status add_linear(const merging *job, const factors *pair, const char *weight,
                             int64_t expert, int64_t slice, int64_t n_slices, isb_error *err)
{
    isb_tensor *target = NULL;
    ISB_TRY(find_target(job, pair->a, weight, &target, err));
    int64_t n_rows = target->dims[0];
    ISB_TRY(check_shapes(pair, target, n_rows * n_slices, target->dims[1], err));
    ISB_TRY(attach_factors(job, pair, target, err));
    int64_t n_right = pair->rank * target->dims[1];
    memcpy(target->merge->right, pair->a_values + expert * n_right,
           (size_t)n_right * sizeof(float));
    for (int64_t i = 0; i < n_rows * pair->rank; i++)
        target->merge->left[i] =
            pair->b_values[(slice * n_rows * pair->rank + i) * pair->n_experts + expert];
    return ISB_OK;
}

/* A table's rows are the layer's inputs, so it gets the transpose of B A. */
static isb_status add_embedding(const merging *job, const factors *pair, const char *weight,
                                isb_error *err)
{
    isb_tensor *target = NULL;
    ISB_TRY(find_target(job, pair->a, weight, &target, err));
    int64_t n_rows = target->dims[0];
    int64_t n_columns = target->dims[1];
    ISB_TRY(check_shapes(pair, target, n_columns, n_rows, err));
    ISB_TRY(attach_factors(job, pair, target, err));
    for (int64_t j = 0; j < pair->rank; j++) {
        for (int64_t row = 0; row < n_rows; row++)
            target->merge->left[row * pair->rank + j] = pair->a_values[j * n_rows + row];
        for (int64_t column = 0; column < n_columns; column++)
            target->merge->right[j * n_columns + column] = pair->b_values[column * pair->rank + j];
    }
    return ISB_OK;
}

static name expert_weight(const char *module, int64_t expert, const char *matrix)
{
    return spell("%s.%" PRId64 ".%s.weight", module, expert, matrix);
}

/* transformers holds a layer's experts in two parameters. If both are targeted, the layer for
 * down_proj wraps that for gate_up_proj. */
static isb_status add_experts(const merging *job, factors *pair, const char *module, isb_error *err)
{
    const isb_lora_settings *settings = job->adapter->settings;
    bool is_down = !strstr(pair->a->name, WRAPPED) &&
                   isb_lora_targets(settings, spell("%s.down_proj", module).text);
    name key = spell("%s.%s", module, is_down ? "down_proj" : "gate_up_proj");
    if (!isb_lora_targets(settings, key.text))
        return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is for none of the target_parameters",
                        pair->a->file->path, pair->a->name);
    ISB_TRY(isb_lora_scaling(settings, key.text, &pair->rank, &pair->scale, err));
    while (find_weight(job, expert_weight(module, pair->n_experts, "down_proj").text))
        pair->n_experts++;

    static const char *const matrices[] = {"gate_proj", "up_proj", "down_proj"};
    int64_t n_slices = is_down ? 1 : 2;
    for (int64_t expert = 0; expert < pair->n_experts; expert++) {
        for (int64_t slice = 0; slice < n_slices; slice++) {
            name weight = expert_weight(module, expert, matrices[is_down ? 2 : slice]);
            ISB_TRY(add_linear(job, pair, weight.text, expert, slice, n_slices, err));
        }
    }
    return ISB_OK;
}

static isb_status add_factors(const merging *job, factors *pair, const char *module, isb_error *err)
{
    const isb_lora_settings *settings = job->adapter->settings;
    ISB_TRY(read_floats(pair->a, &pair->a_values, err));
    ISB_TRY(read_floats(pair->b, &pair->b_values, err));
    if (isb_ends_with(module, ".experts"))
        return add_experts(job, pair, module, err);
    name weight = spell("%s.weight", module);
    const char *key = isb_lora_targets(settings, weight.text) ? weight.text : module;
    ISB_TRY(isb_lora_scaling(settings, key, &pair->rank, &pair->scale, err));
    return role_of(pair->a) == EMBEDDING_A ? add_embedding(job, pair, weight.text, err)
                                           : add_linear(job, pair, weight.text, 0, 0, 1, err);
}

/* `own` is an A or a B. */
static isb_status take_factor(const merging *job, const isb_tensor *own, isb_error *err)
{
    bool is_b = role_of(own) == FACTOR_B;
    size_t kind = isb_ends_with(own->name, (is_b ? b_endings : a_endings)[0]) ? 0 : 1;
    name stem = spell("%.*s", (int)(strlen(own->name) - strlen(a_endings[kind])), own->name);
    name other = spell("%s%s", stem.text, (is_b ? a_endings : b_endings)[kind]);
    factors pair = {.a = own, .b = isb_checkpoint_find(job->own, other.text), .n_experts = 1};
    if (!pair.b)
        return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is missing", own->file->path, other.text);
    if (is_b)
        return ISB_OK;
    isb_status status = add_factors(job, &pair, unwrap(stem.text).text, err);
    free(pair.a_values);
    free(pair.b_values);
    return status;
}

static bool touches_vocabulary(const isb_checkpoint *own)
{
    for (size_t i = 0; i < own->n_tensors; i++)
        if (strstr(own->tensors[i].name, "lm_head") || strstr(own->tensors[i].name, "embed"))
            return true;
    return false;
}

/* Gives the head a tensor of its own. The model ties the two again if they end up equal. */
static isb_status untie(const merging *job, isb_error *err)
{
    const char *tied = job->adapter->tied;
    if (strcmp(tied, HEAD) == 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: it changes tied embeddings, which %s holds only as " HEAD,
                        job->own->path, job->model->path);
    const isb_tensor *table = isb_checkpoint_find(job->model, tied);
    if (!table)
        return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is missing", job->model->path, tied);
    ISB_TRY(check_encoding(table, err));
    const isb_tensor *head = isb_checkpoint_find(job->model, HEAD);
    return head ? check_encoding(head, err) : isb_checkpoint_alias(job->model, table, HEAD, err);
}

isb_status isb_adapter_apply(const isb_adapter *adapter, isb_checkpoint *checkpoint, isb_error *err)
{
    ISB_TRY(isb_checkpoint_open_adapter(adapter->folder, &checkpoint->adapter, err));
    merging job = {adapter, checkpoint, checkpoint->adapter};
    if (adapter->tied && touches_vocabulary(job.own))
        ISB_TRY(untie(&job, err));
    for (tensor_role role = BASE_LAYER; role <= FACTOR_B; role++) {
        for (size_t i = 0; i < job.own->n_tensors; i++) {
            const isb_tensor *own = &job.own->tensors[i];
            if (role_of(own) == role && !isb_is_beside_text(unwrap(own->name).text))
                ISB_TRY(role <= WHOLE ? replace(&job, own, err) : take_factor(&job, own, err));
        }
    }
    return ISB_OK;
}
