/* From a GGUF file's tensors to those that it was made from. */
#include "base/memory.h"
#include "formats/gguf/architecture.h"
#include "formats/spelling.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_BLOCK_DIGITS = 6,
    MAX_FUSED = 3,
};

/* What a name has in the places of a pattern's # and *. */
typedef struct match {
    int block; /* -1 outside the blocks */
    const char *ending;
} match;

static bool fits(const char *pattern, const char *name, match *out)
{
    *out = (match){-1, ""};
    for (; *pattern && *pattern != '*'; pattern++) {
        size_t n_digits = strspn(name, "0123456789");
        if (*pattern == '#' && n_digits >= 1 && n_digits <= MAX_BLOCK_DIGITS) {
            out->block = (int)strtol(name, NULL, 10);
            name += n_digits;
        } else if (*pattern == '#' || *pattern != *name++) {
            return false;
        }
    }
    out->ending = name;
    return *pattern ? strcmp(name, "weight") == 0 || strcmp(name, "bias") == 0 : !*name;
}

/* To free. */
static char *fill_in(isb_gguf_model *model, const char *pattern, match found)
{
    char name[128];
    const char *mark = strchr(pattern, '#');
    if (mark)
        (void)snprintf(name, sizeof name, "%.*s%d%.*s%s", (int)(mark - pattern), pattern,
                       found.block, (int)strcspn(mark + 1, "*"), mark + 1, found.ending);
    char *copy = strdup(mark ? name : pattern);
    if (!copy)
        isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
    return copy;
}

static void sort(isb_gguf_model *model)
{
    if (model->fault.status == ISB_OK)
        (void)isb_checkpoint_sort(model->checkpoint, &model->fault);
}

static void refuse_shape(isb_gguf_model *model, const isb_tensor *tensor)
{
    isb_gguf_fail(model, ISB_DAMAGED, "the shape or type of tensor %s does not fit the model",
                  tensor->name);
}

/* The bytes of one index of the first dimension. It is 0 if those are not whole blocks. */
static uint64_t count_row_bytes(const isb_tensor *tensor)
{
    bool is_whole = tensor->n_dims > 1 || isb_describe_encoding(tensor->encoding).block_values == 1;
    return is_whole ? tensor->n_bytes / (uint64_t)tensor->dims[0] : 0;
}

/* ---- Matrices that conversion has put one under another -------------------------------------- */

typedef struct fusion {
    const char *parts[MAX_FUSED]; /* NULL after the last */
    int64_t n_rows[MAX_FUSED];
    match found;
} fusion;

static int64_t count_inputs(const isb_tensor *matrix)
{
    return matrix ? matrix->dims[matrix->n_dims - 1] : 0;
}

/* It has no parts if the tensor is not fused. */
static fusion find_fusion(const isb_gguf_model *model, const isb_tensor *tensor)
{
    int64_t n_rows = tensor->dims[0];
    match found;
    if (fits("blk.#.attn_qkv.*", tensor->name, &found) && !model->architecture->keeps_qkv_fused) {
        /* Without that matrix, the block is one of linear attention. */
        int64_t n_queries = count_inputs(isb_gguf_find(model, found.block, "attn_output.weight")) *
                            (model->architecture->gates_queries ? 2 : 1);
        if (n_queries > 0)
            return (fusion){{"blk.#.attn_q.*", "blk.#.attn_k.*", "blk.#.attn_v.*"},
                            {n_queries, (n_rows - n_queries) / 2, (n_rows - n_queries) / 2},
                            found};
    }
    if (fits("blk.#.attn_qkv_gate.*", tensor->name, &found)) {
        int64_t n_values = count_inputs(isb_gguf_find(model, found.block, "ssm_out.weight"));
        return (fusion){
            {"blk.#.attn_qkv.*", "blk.#.attn_gate.*"}, {n_rows - n_values, n_values}, found};
    }
    if (fits("blk.#.ssm_beta_alpha.*", tensor->name, &found))
        return (fusion){{"blk.#.ssm_beta.*", "blk.#.ssm_alpha.*"}, {n_rows / 2, n_rows / 2}, found};
    return (fusion){0};
}

static void append(isb_gguf_model *model, isb_checkpoint *list, isb_tensor tensor)
{
    if (tensor.name && ISB_GROW(list->tensors, list->tensor_capacity, list->n_tensors + 1)) {
        list->tensors[list->n_tensors++] = tensor;
        return;
    }
    free(tensor.name);
    isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
}

/* Calls `convert` for each tensor, and replaces the tensors by those that it has appended. */
static void convert_all(isb_gguf_model *model,
                        void (*convert)(isb_gguf_model *, isb_tensor, isb_checkpoint *list))
{
    isb_checkpoint *checkpoint = model->checkpoint;
    isb_checkpoint list = {0};
    for (size_t i = 0; i < checkpoint->n_tensors && model->fault.status == ISB_OK; i++)
        convert(model, checkpoint->tensors[i], &list);
    for (size_t i = 0; i < checkpoint->n_tensors; i++)
        free(checkpoint->tensors[i].name);
    free(checkpoint->tensors);
    checkpoint->tensors = list.tensors;
    checkpoint->n_tensors = list.n_tensors;
    checkpoint->tensor_capacity = list.tensor_capacity;
    sort(model);
}

static void unfuse(isb_gguf_model *model, isb_tensor tensor, isb_checkpoint *list)
{
    fusion fused = find_fusion(model, &tensor);
    isb_tensor part = tensor;
    if (!fused.parts[0]) {
        part.name = strdup(tensor.name);
        append(model, list, part);
        return;
    }
    uint64_t row_bytes = count_row_bytes(&tensor);
    if (row_bytes == 0 || fused.n_rows[0] <= 0 || fused.n_rows[1] <= 0 ||
        fused.n_rows[0] + fused.n_rows[1] + fused.n_rows[2] != tensor.dims[0]) {
        refuse_shape(model, &tensor);
        return;
    }
    for (size_t i = 0; i < MAX_FUSED && fused.parts[i]; i++, part.offset += part.n_bytes) {
        part.name = fill_in(model, fused.parts[i], fused.found);
        part.dims[0] = fused.n_rows[i];
        part.n_bytes = (uint64_t)part.dims[0] * row_bytes;
        append(model, list, part);
    }
}

void isb_gguf_unfuse_tensors(isb_gguf_model *model)
{
    convert_all(model, unfuse);
}

/* ---- Names, and what was done to each tensor ------------------------------------------------- */

static const isb_gguf_name *find_name(const isb_gguf_architecture *architecture, const char *name,
                                      match *found)
{
    for (size_t i = 0; i < ISB_COUNT(architecture->names); i++)
        for (const isb_gguf_name *one = architecture->names[i]; one && one->name; one++)
            if (fits(one->name, name, found))
                return one;
    return NULL;
}

static uint64_t get_count(const isb_gguf_model *model, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(model->config, key));
}

/* Each of these says whether the tensor has a shape that allows it. */
static bool undo_pairs(const isb_gguf_model *model, isb_tensor *tensor)
{
    uint64_t width = get_count(model, "head_dim");
    tensor->shuffle = (isb_shuffle){count_row_bytes(tensor), .n_outer = 2, .n_inner = width / 2};
    return tensor->shuffle.unit_bytes > 0 && width > 0 && width % 2 == 0 &&
           (uint64_t)tensor->dims[0] % width == 0;
}

static bool undo_tiles(isb_gguf_model *model, isb_tensor *tensor, bool after_keys)
{
    int64_t n_key_heads = isb_gguf_count(model, "ssm.group_count");
    int64_t n_heads = isb_gguf_count(model, "ssm.time_step_rank");
    int64_t first_row = after_keys ? 2 * n_key_heads * isb_gguf_count(model, "ssm.state_size") : 0;
    int64_t n_rows = tensor->dims[0] - first_row;
    uint64_t row_bytes = count_row_bytes(tensor);
    if (row_bytes == 0 || n_rows <= 0 || n_rows % n_heads != 0 || n_heads % n_key_heads != 0)
        return false;
    tensor->shuffle = (isb_shuffle){.unit_bytes = (uint64_t)(n_rows / n_heads) * row_bytes,
                                    .first_byte = (uint64_t)first_row * row_bytes,
                                    .n_outer = (uint64_t)n_key_heads,
                                    .n_inner = (uint64_t)(n_heads / n_key_heads)};
    return true;
}

static const isb_tensor *find_other_half(isb_gguf_model *model, const isb_gguf_name *half,
                                         match found)
{
    char *name = fill_in(model, half[half->changes & ISB_EVEN_HALF ? 1 : -1].name, found);
    const isb_tensor *other = name ? isb_checkpoint_find(model->checkpoint, name) : NULL;
    if (name && !other)
        isb_gguf_fail(model, ISB_DAMAGED, "tensor %s is missing", name);
    free(name);
    return other;
}

/* The halves are [experts][rows][inputs], or for biases [experts][rows]. */
static bool join_halves(isb_gguf_model *model, isb_tensor *even, const isb_tensor *odd)
{
    if (even->encoding != odd->encoding)
        isb_gguf_fail(model, ISB_UNSUPPORTED, "tensors %s and %s must have one type, not %s and %s",
                      even->name, odd->name, even->type_name, odd->type_name);
    if (even->n_dims < 2 || memcmp(even->dims, odd->dims, sizeof even->dims) != 0 ||
        (even->n_dims == 2 && isb_describe_encoding(even->encoding).block_values > 1))
        return false;
    even->shuffle = (isb_shuffle){count_row_bytes(even) / (uint64_t)even->dims[1],
                                  .odd_file = odd->file, .odd_offset = odd->offset};
    even->dims[1] *= 2;
    even->n_bytes *= 2;
    return true;
}

static void restore_shape(isb_tensor *tensor, unsigned changes)
{
    int64_t *dims = tensor->dims;
    if (changes & (ISB_WAS_FLAT | ISB_WAS_ONE_ROW)) {
        int64_t n_values = 1;
        for (int32_t dim = 0; dim < tensor->n_dims; dim++)
            n_values *= dims[dim];
        tensor->n_dims = changes & ISB_WAS_FLAT ? 1 : 2;
        dims[0] = 1;
        dims[tensor->n_dims - 1] = n_values;
    }
    if (changes & ISB_WAS_TAPS && tensor->n_dims == 2) {
        dims[tensor->n_dims++] = dims[1];
        dims[1] = 1;
    }
}

static bool undo_changes(isb_gguf_model *model, isb_tensor *tensor, unsigned changes)
{
    restore_shape(tensor, changes);
    if ((changes & ISB_PAIRS_ARE_NEIGHBOURS && !undo_pairs(model, tensor)) ||
        (changes & ISB_HEADS_ARE_TILED && !undo_tiles(model, tensor, changes & ISB_AFTER_KEYS)))
        return false;
    if (changes & ISB_BECAME_DECAYS)
        tensor->shuffle.values = ISB_STORED_AS_DECAYS;
    if (changes & ISB_MAY_BE_OFFSET && model->architecture->offsets_norms)
        tensor->shuffle.values = ISB_STORED_PLUS_ONE;
    return tensor->shuffle.values == ISB_SAME_VALUES || tensor->encoding == ISB_ENCODING_F32;
}

static bool is_never_run(isb_gguf_model *model, const char *name)
{
    json_int_t block = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : -1;
    return block >= (json_int_t)get_count(model, "num_hidden_layers") &&
           block < isb_gguf_count(model, "block_count");
}

static void rename_tensor(isb_gguf_model *model, isb_tensor tensor, isb_checkpoint *list)
{
    match found;
    const isb_gguf_name *entry = find_name(model->architecture, tensor.name, &found);
    if (is_never_run(model, tensor.name) || (entry && !entry->ours))
        return;
    if (!entry || !*entry->ours) {
        isb_gguf_fail(model, ISB_UNSUPPORTED, "tensor %s is not supported in a %s model",
                      tensor.name, model->architecture->name);
        return;
    }
    if (entry->changes & (ISB_EVEN_HALF | ISB_ODD_HALF)) {
        const isb_tensor *other = find_other_half(model, entry, found);
        if (!other || entry->changes & ISB_ODD_HALF)
            return;
        if (!join_halves(model, &tensor, other))
            refuse_shape(model, &tensor);
    }
    if (!undo_changes(model, &tensor, entry->changes))
        refuse_shape(model, &tensor);
    tensor.name = fill_in(model, entry->ours, found);
    append(model, list, tensor);
}

void isb_gguf_rename_tensors(isb_gguf_model *model)
{
    convert_all(model, rename_tensor);
    /* This cuts the stacks of experts apart. */
    isb_tensor_spelling spelling = {.interleaves_gates = model->architecture->interleaves_gates};
    if (model->fault.status == ISB_OK)
        (void)isb_checkpoint_respell(model->checkpoint, &spelling, &model->fault);
}
