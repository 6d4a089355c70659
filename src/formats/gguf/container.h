/* GGUF's layout: a header with metadata and a list of tensors, and then their data. */
#ifndef ISB_FORMATS_GGUF_CONTAINER_H
#define ISB_FORMATS_GGUF_CONTAINER_H

#include "formats/gguf/gguf.h"

/* Fills a zeroed checkpoint with the tensors of all parts, under their own names, and with their
 * dimensions outermost first. The metadata lacks the tokenizer's merges and scores. The caller
 * releases both, even after a failure. */
isb_status isb_gguf_list(const char *path, json_t **metadata, isb_checkpoint *checkpoint,
                         isb_error *err);

#endif
