/* The tokenizer and the chat template that a GGUF file holds. */
#ifndef ISB_TEXT_GGUF_H
#define ISB_TEXT_GGUF_H

#include "text/tokenizer.h"

/* Fills a zeroed tokenizer. A file that has none is ISB_NOT_FOUND. */
isb_status isb_gguf_read_tokenizer(isb_tokenizer *tokenizer, const char *path, isb_error *err);

/* A file holds no pattern, but only a name for one of these. */
typedef struct isb_named_splitter {
    const char *name;
    const char *pattern; /* NULL for GPT-2's */
    bool isolates_digits;
    bool nfc, ignore_merges;
    bool adds_bos; /* unless the file says */
} isb_named_splitter;

/* `name` is the value of tokenizer.ggml.pre, or NULL. */
isb_status isb_find_named_splitter(const json_t *name, const isb_named_splitter **out,
                                   isb_error *err);
isb_status isb_make_named_splitter(const isb_named_splitter *named, isb_splitter **out,
                                   isb_error *err);

#endif
