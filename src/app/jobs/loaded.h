/* The model that the flags name. */
#ifndef ISB_APP_JOBS_LOADED_H
#define ISB_APP_JOBS_LOADED_H

#include "app/jobs/input.h"

typedef struct loaded_model {
    char *folder;
    char *base_folder;        /* NULL unless `folder` holds only an adapter */
    char *adapter_folder;     /* of --adapter */
    char *tokenizer_folder;   /* NULL unless it is another */
    isb_model *model;         /* NULL for tokenize */
    isb_model *draft_model;   /* or NULL */
    isb_tokenizer *tokenizer; /* only for tokenize */
    const isb_model_info *info;
    isb_engine_options engine; /* the flags', with the bounds that depend on the model */
    int64_t share_bytes;       /* 0, or what the GPU's share leaves for `model` and its cache */
    double load_seconds;       /* without any download */
    char date[32];
    request_context requests;
} loaded_model;

/* Fills a zeroed `loaded`; unload it either way. `source`, which may be NULL, tells whether a
 * borrowed tokenizer is worth a download. */
bool load_model(loaded_model *loaded, const job_options *flags, input *source, isb_error *err);

/* Loads the model anew, for an instruction set. */
bool reload_model(loaded_model *loaded, const job_options *flags, const char *isa, isb_error *err);
void unload_model(loaded_model *loaded);

/* Where the model's config and generation settings are. */
const char *config_folder(const loaded_model *loaded);

/* One line that says what runs where. */
void print_model(const loaded_model *loaded, const job_options *flags);

/* Token ids that look random, and are the same for the same `key`. */
void make_up_prompt(const loaded_model *loaded, uint64_t key, int32_t *ids, size_t n_ids);

#endif
