/* What the files beside tokenizer.json say, merged in the order in which transformers reads them.
 * A token is a string, or an object with `content` and flags. */
#ifndef ISB_TEXT_TOKENIZER_CONFIG_H
#define ISB_TEXT_TOKENIZER_CONFIG_H

#include "formats/json.h"

/* One of transformers' classes that does more than load tokenizer.json. */
typedef struct isb_tokenizer_class {
    const char *name;
    const char *bos_token, *eos_token, *unk_token, *pad_token; /* its defaults, or NULL */
    bool resets_named_tokens; /* they and the extra ones become special, with no other flag */
    bool has_pieces;
    bool sets_spaces; /* by `legacy` and `add_prefix_space` */
} isb_tokenizer_class;

typedef struct isb_tokenizer_config {
    json_t *settings;     /* tokenizer_config.json */
    json_t *named;        /* tokens by name, such as eos_token; null says that there is none */
    json_t *extra;        /* a list of special tokens without names, or NULL */
    size_t n_early_extra; /* so many of those make a token of added_tokens.json special */
    json_t *old_ids;      /* added_tokens.json, or NULL if added_tokens_decoder replaces it */
    const isb_tokenizer_class *class; /* or NULL */
} isb_tokenizer_config;

/* Fills a zeroed `config`. Release it whether or not this succeeds. */
isb_status isb_tokenizer_config_read(isb_tokenizer_config *config, const char *folder,
                                     isb_error *err);
void isb_tokenizer_config_release(isb_tokenizer_config *config);

/* Its text is NULL if `token` is none. */
isb_string isb_token_content(const json_t *token);

/* The names that every tokenizer has, in the order in which new tokens get their ids. */
#define ISB_N_STANDARD_TOKENS 7
extern const char *const isb_standard_token_names[ISB_N_STANDARD_TOKENS];
bool isb_is_standard_token_name(const char *name);

#endif
