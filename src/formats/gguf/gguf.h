/* A GGUF file, as llama.cpp writes it, stands for a model's whole folder. These give its config and
 * its tensors as transformers would spell them, so families know nothing of GGUF. text/gguf.c reads
 * its tokenizer. */
#ifndef ISB_FORMATS_GGUF_GGUF_H
#define ISB_FORMATS_GGUF_GGUF_H

#include "formats/checkpoint.h"
#include "json/json.h"

#define ISB_GGUF_SUFFIX ".gguf"
#define ISB_GGUF_TOKENIZER "tokenizer.ggml."

/* The values of tokenizer.ggml.token_type. */
typedef enum isb_gguf_token_type {
    ISB_GGUF_NORMAL = 1,
    ISB_GGUF_UNKNOWN,
    ISB_GGUF_CONTROL,
    ISB_GGUF_USER_DEFINED,
    ISB_GGUF_UNUSED,
    ISB_GGUF_BYTE,
} isb_gguf_token_type;

bool isb_has_gguf_suffix(const char *name);

/* Whether `path` is no folder, and is named or begins as a GGUF file. */
bool isb_is_gguf(const char *path);

/* A split model's files are named STEM-00001-of-00003.gguf. A whole one is part 1 of 0. */
typedef struct isb_gguf_part {
    int stem_bytes;
    int number, count;
} isb_gguf_part;
isb_gguf_part isb_gguf_read_name(const char *name);
#define ISB_GGUF_PART_FORMAT "%.*s-%05d-of-%05d" ISB_GGUF_SUFFIX

/* The keys and values of the file, which is whole or a first part, as one flat object. Its strings
 * may be any bytes. The caller releases it with json_decref. */
isb_status isb_gguf_read_metadata(const char *path, json_t **out, isb_error *err);

/* Reads and checks the headers of all parts. The config has the end tokens and sampling defaults
 * too. The caller releases both results. */
isb_status isb_gguf_open(const char *path, json_t **config, isb_checkpoint **checkpoint,
                         isb_error *err);

#endif
