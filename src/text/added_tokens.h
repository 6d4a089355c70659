/* Finding added tokens in text, before it is cut into words. */
#ifndef ISB_TEXT_ADDED_TOKENS_H
#define ISB_TEXT_ADDED_TOKENS_H

#include "text/unicode.h"

typedef struct isb_added_token {
    int32_t id;
    bool special;        /* never found where a chat's user typed any of it */
    bool single_word;    /* never found inside a word */
    bool lstrip, rstrip; /* takes the white space on that side with it */
} isb_added_token;

/* A trie. Starts zeroed. */
typedef struct isb_added_tokens {
    struct isb_trie_node *nodes;
    size_t n_nodes, capacity;
    uint32_t roots[256];
    size_t longest_bytes;
    bool any_strips;
    bool splits_special; /* special tokens are left in the text */
} isb_added_tokens;

isb_status isb_added_tokens_insert(isb_added_tokens *tokens, const char *text, size_t n_bytes,
                                   isb_added_token token, isb_error *err);
void isb_added_tokens_release(isb_added_tokens *tokens);

typedef struct isb_added_match {
    int32_t id; /* -1 if there is none: start and end are then the end of the text */
    size_t start, end;
    /* As in tokenizers, the search goes on from the token's own end, so the white space that it
     * takes may hold another token. */
    size_t own_end;
    size_t spaces_end; /* of the last run that was taken */
} isb_added_match;

/* The leftmost token after `last`, which starts zeroed, and of those the longest. */
isb_added_match isb_added_tokens_find(const isb_added_tokens *tokens, isb_span text,
                                      isb_added_match last);

#endif
