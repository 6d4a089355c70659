#include "text/added_tokens.h"

#include <stdlib.h>

enum {
    MAX_TOKEN_BYTES = 1024 /* bounds the work at each byte of a text */
};

/* Links are indices into the nodes. Node 0 is unused, so 0 means none. */
typedef struct isb_trie_node {
    uint32_t first_child, next_sibling;
    char byte;
    bool ends_token;
    isb_added_token token;
} trie_node;

static uint32_t find_child(const isb_added_tokens *tokens, uint32_t parent, char byte)
{
    if (parent == 0)
        return tokens->roots[(uint8_t)byte];
    uint32_t child = tokens->nodes[parent].first_child;
    while (child && tokens->nodes[child].byte != byte)
        child = tokens->nodes[child].next_sibling;
    return child;
}

isb_status isb_added_tokens_insert(isb_added_tokens *tokens, const char *text, size_t n_bytes,
                                   isb_added_token token, isb_error *err)
{
    if (n_bytes > MAX_TOKEN_BYTES)
        return isb_fail(err, ISB_UNSUPPORTED, "added token %d is longer than %d bytes", token.id,
                        MAX_TOKEN_BYTES);
    if (!ISB_GROW(tokens->nodes, tokens->capacity, tokens->n_nodes + n_bytes + 1))
        return isb_fail_memory(err);
    uint32_t parent = 0;
    for (size_t at = 0; at < n_bytes; at++) {
        uint32_t child = find_child(tokens, parent, text[at]);
        if (child == 0) {
            uint32_t *link =
                parent ? &tokens->nodes[parent].first_child : &tokens->roots[(uint8_t)text[at]];
            child = (uint32_t)++tokens->n_nodes;
            tokens->nodes[child] = (trie_node){.next_sibling = *link, .byte = text[at]};
            *link = child;
        }
        parent = child;
    }
    tokens->nodes[parent].ends_token = true;
    tokens->nodes[parent].token = token;
    tokens->longest_bytes = ISB_MAX(tokens->longest_bytes, n_bytes);
    tokens->any_strips |= token.lstrip || token.rstrip;
    return ISB_OK;
}

void isb_added_tokens_release(isb_added_tokens *tokens)
{
    free(tokens->nodes);
}

static const isb_added_token *longest_at(const isb_added_tokens *tokens, isb_span text,
                                         size_t start, size_t *end)
{
    const isb_added_token *longest = NULL;
    bool typed = false;
    uint32_t index = 0;
    for (size_t at = start; at < text.n_bytes; at++) {
        index = find_child(tokens, index, text.bytes[at]);
        if (index == 0)
            break;
        const trie_node *node = &tokens->nodes[index];
        typed = typed || (text.typed && text.typed[at]);
        if (node->ends_token && !(typed && node->token.special)) {
            longest = &node->token;
            *end = at + 1;
        }
    }
    return longest;
}

static bool touches_word(isb_span text, size_t start, size_t end)
{
    return (start > 0 && isb_char_is_word(isb_char_previous(text, &start))) ||
           (end < text.n_bytes && isb_char_is_word(isb_char_next(text, &end)));
}

isb_added_match isb_added_tokens_find(const isb_added_tokens *tokens, isb_span text,
                                      isb_added_match last)
{
    for (size_t start = last.own_end, end = 0; start < text.n_bytes; start = end) {
        end = start + 1;
        const isb_added_token *token = longest_at(tokens, text, start, &end);
        if (!token || (token->special && tokens->splits_special) ||
            (token->single_word && touches_word(text, start, end)))
            continue;
        size_t at = start;
        while (token->lstrip && at > last.end && isb_char_is_space(isb_char_previous(text, &at)))
            start = at;
        isb_added_match match = {token->id, start, end, end, last.spaces_end};
        if (token->rstrip) {
            at = match.end = ISB_MAX(end, last.spaces_end);
            while (at < text.n_bytes && isb_char_is_space(isb_char_next(text, &at)))
                match.end = at;
            match.spaces_end = match.end;
        }
        return match;
    }
    return (isb_added_match){-1, text.n_bytes, text.n_bytes, text.n_bytes, text.n_bytes};
}
