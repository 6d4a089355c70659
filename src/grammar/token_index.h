/* A vocabulary, arranged so that a mask is quick to make.
 *
 * Most tokens are plain: whole characters that may stand as they are in a string or in free text.
 * Where a rule takes any plain text, a ready-made mask covers those, and only the rest are tried.
 */
#ifndef ISB_GRAMMAR_TOKEN_INDEX_H
#define ISB_GRAMMAR_TOKEN_INDEX_H

#include "grammar/characters.h"

enum {
    ISB_SHORT_CHARACTERS = 16,
};

/* A node's children lie side by side. Tokens with equal bytes are siblings with the same byte. */
typedef struct isb_token_node {
    uint32_t first_child;
    uint32_t token; /* where no token ends, the first bit past the mask */
    uint32_t n_children : 24;
    uint32_t byte : 8;
} isb_token_node;

typedef struct isb_long_token {
    uint32_t token;
    uint32_t n_characters;
} isb_long_token;

typedef struct isb_token_index {
    const isb_tokenizer *tokenizer;
    size_t n_words; /* of a mask */

    /* Tries, each with its root first. */
    isb_token_node *all, *not_plain, *long_plain;
    uint32_t *short_masks;       /* mask i has the plain tokens of up to i + 1 characters */
    uint32_t *plain_mask;        /* has them all */
    isb_long_token *long_tokens; /* the other plain ones, shortest first */
    size_t n_long_tokens;

    struct isb_special_token {
        isb_string text;
        int32_t id;
    } * specials; /* in the order of their bytes */
    size_t n_specials;
} isb_token_index;

/* Keeps `tokenizer`. Ids from `vocab_size` on are left out. */
isb_status isb_token_index_create(const isb_tokenizer *tokenizer, int32_t vocab_size,
                                  isb_token_index **out, isb_error *err);
void isb_token_index_destroy(isb_token_index *index);

/* What a rule sees of a token: its bytes, or for a special one its mark and id, written to `room`.
 * Empty if no rule can allow it. */
isb_string isb_token_spelling(const isb_tokenizer *tokenizer, int32_t id,
                              char room[ISB_SPECIAL_BYTES]);

/* The longest special token that `text` begins with, or NULL. */
const struct isb_special_token *isb_special_at(const isb_token_index *index, isb_string text);

/* Matches one plain character. */
isb_term isb_plain_character(isb_terms *terms);

#endif
