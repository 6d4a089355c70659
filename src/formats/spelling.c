#include "formats/spelling.h"

#include "base/memory.h"
#include "base/names.h"
#include "formats/mxfp4.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_STACKED = 1024,
    MAX_PIECES = 1 << 20,
};

/* Wrappers nest these two in any order. */
static const char *skip_wrappers(const char *name)
{
    for (const char *rest;
         (rest = isb_skip_prefix(isb_skip_prefix(name, "model."), "language_model.")) != name;)
        name = rest;
    return name;
}

bool isb_is_beside_text(const char *name)
{
    static const char *const parts[] = {
        "visual.",      "vision_tower.", "vision_embedder.",       "embed_vision.",
        "audio_tower.", "embed_audio.",  "multi_modal_projector.", "mtp.",
    };
    name = skip_wrappers(name);
    for (size_t i = 0; i < ISB_COUNT(parts); i++)
        if (isb_skip_prefix(name, parts[i]) != name)
            return true;
    return false;
}

isb_tensor_name isb_respell(const isb_tensor_spelling *spelling, const char *name)
{
    isb_tensor_name out;
    const char *wrapper = strstr(name, "language_model.");
    const char *inner = skip_wrappers(name);
    bool is_wrapped = wrapper && wrapper < inner;
    (void)snprintf(out.text, sizeof out.text, "%s%s",
                   is_wrapped && isb_skip_prefix(inner, "lm_head.") == inner ? "model." : "",
                   is_wrapped ? inner : name);
    for (const char *const *pair = spelling->renames; pair && *pair; pair += 2) {
        isb_tensor_name old = out;
        const char *part = isb_skip_prefix(pair[0], "^");
        const char *at = strstr(old.text, part);
        if (at && (part == pair[0] || at == old.text))
            (void)snprintf(out.text, sizeof out.text, "%.*s%s%s", (int)(at - old.text), old.text,
                           pair[1], at + strlen(part));
    }
    return out;
}

static bool is_stack(const isb_tensor *tensor, const char *name)
{
    return tensor->n_dims == 3 && tensor->encoding != ISB_NO_ENCODING && tensor->dims[0] > 0 &&
           tensor->dims[0] <= MAX_STACKED &&
           (isb_ends_with(name, ".experts.gate_up_proj") ||
            isb_ends_with(name, ".experts.gate_proj") || isb_ends_with(name, ".experts.up_proj") ||
            isb_ends_with(name, ".experts.down_proj"));
}

static size_t count_halves(const isb_tensor_spelling *spelling, const isb_tensor *stack,
                           const char *name)
{
    bool has_two = isb_ends_with(name, ".gate_up_proj") && !spelling->interleaves_gates;
    return has_two && stack->dims[1] % 2 == 0 ? 2 : 1;
}

size_t isb_count_pieces(const isb_tensor_spelling *spelling, const isb_tensor *whole)
{
    isb_tensor_name name = isb_respell(spelling, whole->name);
    return is_stack(whole, name.text)
               ? (size_t)whole->dims[0] * count_halves(spelling, whole, name.text)
               : 1;
}

static bool is_transposed(const isb_tensor_spelling *spelling, const char *name)
{
    for (const char *const *ending = spelling->transposed; ending && *ending; ending++)
        if (isb_ends_with(name, *ending))
            return true;
    return false;
}

isb_tensor isb_take_piece(const isb_tensor_spelling *spelling, const isb_tensor *whole,
                          size_t index, isb_tensor_name *name)
{
    isb_tensor piece = *whole;
    const isb_tensor_name own = *name = isb_respell(spelling, whole->name);
    if (is_stack(whole, own.text)) {
        size_t n_halves = count_halves(spelling, whole, own.text);
        const char *matrix = strrchr(own.text, '.');
        (void)snprintf(name->text, sizeof name->text, "%.*s.%zu%s.weight", (int)(matrix - own.text),
                       own.text, index / n_halves,
                       n_halves == 1 ? matrix
                       : index % 2   ? ".up_proj"
                                     : ".gate_proj");
        piece.n_dims = 2;
        piece.dims[0] = whole->dims[1] / (int64_t)n_halves;
        piece.dims[1] = whole->dims[2];
        piece.n_bytes = whole->n_bytes / (uint64_t)whole->dims[0] / n_halves;
        piece.skipped_bytes = index * piece.n_bytes;
    }
    /* Blocks and groups run along the inputs, so those matrices are never transposed. */
    if (piece.n_dims == 2 && !piece.exponents_file && !piece.packing &&
        is_transposed(spelling, own.text)) {
        int64_t n_inputs = piece.dims[0];
        piece.dims[0] = piece.dims[1];
        piece.dims[1] = n_inputs;
        piece.is_transposed = true;
    }
    return piece;
}

/* The first piece takes the tensor's place, and the others go to the end. */
static isb_status replace_by_pieces(isb_checkpoint *checkpoint, const isb_tensor_spelling *spelling,
                                    size_t at, isb_error *err)
{
    const isb_tensor whole = checkpoint->tensors[at];
    size_t n_pieces = isb_count_pieces(spelling, &whole);
    if (n_pieces > 1 && checkpoint->n_tensors + n_pieces > MAX_PIECES)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: its experts make more than %d matrices",
                        checkpoint->path, MAX_PIECES);
    if (!ISB_GROW(checkpoint->tensors, checkpoint->tensor_capacity,
                  checkpoint->n_tensors + n_pieces))
        return isb_fail_memory(err);
    for (size_t index = n_pieces; index-- > 0;) {
        isb_tensor_name name;
        isb_tensor piece = isb_take_piece(spelling, &whole, index, &name);
        piece.name = strdup(name.text);
        if (!piece.name)
            return isb_fail_memory(err);
        checkpoint->tensors[index ? checkpoint->n_tensors++ : at] = piece;
    }
    free(whole.name);
    return ISB_OK;
}

isb_status isb_checkpoint_respell(isb_checkpoint *checkpoint, const isb_tensor_spelling *spelling,
                                  isb_error *err)
{
    ISB_TRY(isb_checkpoint_join_mxfp4(checkpoint, err));
    for (size_t at = 0, n_whole = checkpoint->n_tensors; at < n_whole; at++)
        if (strlen(checkpoint->tensors[at].name) < sizeof(isb_tensor_name) / 2)
            ISB_TRY(replace_by_pieces(checkpoint, spelling, at, err));
    return isb_checkpoint_sort(checkpoint, err);
}
