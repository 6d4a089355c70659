/* One model's tensors are spelled in several ways: as published, as transformers holds them, and as
 * it saves them. These bring all to the one spelling that a family declares. */
#ifndef ISB_FORMATS_SPELLING_H
#define ISB_FORMATS_SPELLING_H

#include "formats/checkpoint.h"

/* What is particular to a family. Each list ends with NULL, or is NULL. */
typedef struct isb_tensor_spelling {
    /* Pairs of a part of a name and what replaces it. A leading ^ means the name's start. */
    const char *const *renames;
    const char *const *transposed; /* endings of the matrices that are stored [inputs][outputs] */
    bool interleaves_gates;        /* so an expert's gate_up_proj stays one matrix */
} isb_tensor_spelling;

/* A longer name is cut short, and so is that of no weight. */
typedef struct isb_tensor_name {
    char text[256];
} isb_tensor_name;

/* Whether a tensor belongs to a part that is never run: vision, audio or a multi-token head. */
bool isb_is_beside_text(const char *name);

/* Without a multimodal wrapper's prefix, and with the family's renames. */
isb_tensor_name isb_respell(const isb_tensor_spelling *spelling, const char *name);

/* A tensor of stacked experts counts as each expert's matrices. Any other is one piece. */
size_t isb_count_pieces(const isb_tensor_spelling *spelling, const isb_tensor *whole);
/* The piece keeps the name of the whole, and `name` gets its own. */
isb_tensor isb_take_piece(const isb_tensor_spelling *spelling, const isb_tensor *whole,
                          size_t index, isb_tensor_name *name);

/* Replaces every tensor by its pieces, and joins MXFP4's two tensors. All tensors move. After a
 * failure the checkpoint may only be destroyed. */
isb_status isb_checkpoint_respell(isb_checkpoint *checkpoint, const isb_tensor_spelling *spelling,
                                  isb_error *err);

#endif
