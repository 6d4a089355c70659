#include "grammar/token_index.h"

#include "base/utf8.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum {
    MAX_TOKEN_BYTES =
        1024, /* bounds the recursion over a trie. Shorter tokens spell the same text */
};

/* Not double quotes, backslashes or line ends, nor the `<` that begins most tags. */
static const isb_range plain_ranges[] = {
    {' ', '!'}, {'#', ';'}, {'=', '['}, {']', 0x2027}, {0x202A, ISB_LAST_CHARACTER},
};

isb_term isb_plain_character(isb_terms *terms)
{
    return isb_one_of(terms, plain_ranges, ISB_COUNT(plain_ranges), (isb_spelling){0});
}

/* 0 unless all of it is plain. */
static uint32_t count_plain(isb_string text)
{
    if (isb_utf8_valid_bytes(text.text, text.n_bytes) < text.n_bytes)
        return 0;
    uint32_t count = 0;
    for (size_t at = 0; at < text.n_bytes; count++)
        if (!isb_ranges_hold(plain_ranges, ISB_COUNT(plain_ranges), isb_next_character(text, &at)))
            return 0;
    return count;
}

isb_string isb_token_spelling(const isb_tokenizer *tokenizer, int32_t id,
                              char room[ISB_SPECIAL_BYTES])
{
    const isb_vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    isb_string bytes = isb_vocabulary_bytes(vocabulary, id, false);
    if (isb_vocabulary_bytes(vocabulary, id, true).n_bytes < bytes.n_bytes) {
        room[0] = (char)ISB_SPECIAL_MARK;
        for (int i = 1; i < ISB_SPECIAL_BYTES; i++)
            room[i] = (char)(id >> 8 * (ISB_SPECIAL_BYTES - 1 - i));
        return (isb_string){room, ISB_SPECIAL_BYTES};
    }
    if (bytes.n_bytes > MAX_TOKEN_BYTES || memchr(bytes.text, ISB_SPECIAL_MARK, bytes.n_bytes))
        bytes.n_bytes = 0;
    return bytes;
}

typedef struct spelled_token {
    isb_string text; /* first, for compare_texts */
    uint32_t id;
    uint32_t n_plain;
} spelled_token;

static int compare_texts(const void *left, const void *right)
{
    const isb_string *a = left;
    const isb_string *b = right;
    int order = memcmp(a->text, b->text, ISB_MIN(a->n_bytes, b->n_bytes));
    return order ? order : (a->n_bytes > b->n_bytes) - (a->n_bytes < b->n_bytes);
}

typedef struct trie_builder {
    isb_token_node *nodes;
    uint32_t n_nodes, no_token;
} trie_builder;

/* The end of the tokens that go under one child. Of equal tokens, all but the last stand alone. */
static size_t end_of_child(const spelled_token *tokens, size_t n, size_t first, size_t depth)
{
    size_t end = first + 1;
    if (end < n && tokens[first].text.n_bytes == depth + 1 &&
        compare_texts(&tokens[first], &tokens[end]) == 0)
        return end;
    while (end < n && tokens[end].text.text[depth] == tokens[first].text.text[depth])
        end++;
    return end;
}

/* The tokens are sorted, share `depth` bytes, and are all longer than that. */
static void add_children(trie_builder *trie, isb_token_node *parent, const spelled_token *tokens,
                         size_t n, size_t depth)
{
    parent->first_child = trie->n_nodes;
    for (size_t i = 0; i < n; i = end_of_child(tokens, n, i, depth))
        parent->n_children++;
    isb_token_node *child = trie->nodes + trie->n_nodes;
    trie->n_nodes += parent->n_children;
    for (size_t i = 0, end = 0; i < n; i = end, child++) {
        end = end_of_child(tokens, n, i, depth);
        bool ends_here = tokens[i].text.n_bytes == depth + 1;
        child->byte = (uint8_t)tokens[i].text.text[depth];
        child->token = ends_here ? tokens[i].id : trie->no_token;
        add_children(trie, child, tokens + i + ends_here, end - i - ends_here, depth + 1);
    }
}

/* A trie of those of the sorted tokens that have from `least` to `most` plain characters. */
static isb_token_node *build_trie(const isb_token_index *index, const spelled_token *tokens,
                                  size_t n_tokens, uint32_t least, uint32_t most)
{
    spelled_token *picked = calloc(n_tokens + 1, sizeof *picked);
    if (!picked)
        return NULL;
    size_t n_picked = 0;
    size_t n_bytes = 0;
    for (size_t i = 0; i < n_tokens; i++) {
        if (tokens[i].n_plain >= least && tokens[i].n_plain <= most) {
            picked[n_picked++] = tokens[i];
            n_bytes += tokens[i].text.n_bytes;
        }
    }
    trie_builder trie = {calloc(n_bytes + 1, sizeof *trie.nodes), 1, 32 * (uint32_t)index->n_words};
    if (trie.nodes)
        add_children(&trie, trie.nodes, picked, n_picked, 0);
    free(picked);
    return trie.nodes;
}

static int compare_lengths(const void *a, const void *b)
{
    return (int)((const isb_long_token *)a)->n_characters -
           (int)((const isb_long_token *)b)->n_characters;
}

static void fill_masks(isb_token_index *index, const spelled_token *tokens, size_t n_tokens)
{
    for (const spelled_token *token = tokens; token < tokens + n_tokens; token++) {
        if (token->n_plain == 0)
            continue;
        isb_set_bit(index->plain_mask, token->id);
        if (token->n_plain > ISB_SHORT_CHARACTERS)
            index->long_tokens[index->n_long_tokens++] =
                (isb_long_token){token->id, token->n_plain};
        else
            isb_set_bit(index->short_masks + (token->n_plain - 1) * index->n_words, token->id);
    }
    for (size_t i = index->n_words; i < ISB_SHORT_CHARACTERS * index->n_words; i++)
        index->short_masks[i] |= index->short_masks[i - index->n_words];
    qsort(index->long_tokens, index->n_long_tokens, sizeof *index->long_tokens, compare_lengths);
}

/* `tokens` and `marks` have room for every id. */
static bool fill_index(isb_token_index *index, int32_t vocab_size, spelled_token *tokens,
                       char *marks)
{
    size_t n_tokens = 0;
    for (int32_t id = 0; id < vocab_size; id++) {
        char *room = marks + (size_t)id * ISB_SPECIAL_BYTES;
        isb_string text = isb_token_spelling(index->tokenizer, id, room);
        if (text.n_bytes > 0)
            tokens[n_tokens++] = (spelled_token){text, (uint32_t)id, count_plain(text)};
        if (text.text == room)
            index->specials[index->n_specials++] = (struct isb_special_token){
                isb_vocabulary_bytes(&index->tokenizer->bpe.vocabulary, id, false), id};
    }
    qsort(tokens, n_tokens, sizeof *tokens, compare_texts);
    qsort(index->specials, index->n_specials, sizeof *index->specials, compare_texts);
    fill_masks(index, tokens, n_tokens);
    index->all = build_trie(index, tokens, n_tokens, 0, UINT32_MAX);
    index->not_plain = build_trie(index, tokens, n_tokens, 0, 0);
    index->long_plain = build_trie(index, tokens, n_tokens, ISB_SHORT_CHARACTERS + 1, UINT32_MAX);
    return index->all && index->not_plain && index->long_plain;
}

isb_status isb_token_index_create(const isb_tokenizer *tokenizer, int32_t vocab_size,
                                  isb_token_index **out, isb_error *err)
{
    *out = NULL;
    isb_token_index *index = calloc(1, sizeof *index);
    if (!index)
        return isb_fail_memory(err);
    size_t n_ids = (size_t)vocab_size;
    index->tokenizer = tokenizer;
    index->n_words = ISB_CEIL_DIV(n_ids, 32);
    index->short_masks = calloc(ISB_SHORT_CHARACTERS * index->n_words, sizeof(uint32_t));
    index->plain_mask = calloc(index->n_words, sizeof(uint32_t));
    index->long_tokens = calloc(n_ids, sizeof *index->long_tokens);
    index->specials = calloc(n_ids, sizeof *index->specials);
    spelled_token *tokens = calloc(n_ids, sizeof *tokens);
    char *marks = calloc(n_ids, ISB_SPECIAL_BYTES);
    bool ok = index->short_masks && index->plain_mask && index->long_tokens && index->specials &&
              tokens && marks && fill_index(index, vocab_size, tokens, marks);
    free(tokens);
    free(marks);
    if (!ok) {
        isb_token_index_destroy(index);
        return isb_fail_memory(err);
    }
    *out = index;
    return ISB_OK;
}

void isb_token_index_destroy(isb_token_index *index)
{
    if (!index)
        return;
    void *owned[] = {index->all,        index->not_plain,   index->long_plain, index->short_masks,
                     index->plain_mask, index->long_tokens, index->specials,   index};
    for (size_t i = 0; i < ISB_COUNT(owned); i++)
        free(owned[i]);
}

/* Among specials that share `depth` bytes, the first whose next byte is `byte` or above. */
static size_t find_byte(const isb_token_index *index, size_t low, size_t high, size_t depth,
                        int byte)
{
    while (low < high) {
        size_t middle = (low + high) / 2;
        isb_string text = index->specials[middle].text;
        if (text.n_bytes <= depth || (uint8_t)text.text[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct isb_special_token *isb_special_at(const isb_token_index *index, isb_string text)
{
    const struct isb_special_token *longest = NULL;
    size_t low = 0;
    size_t high = index->n_specials;
    for (size_t depth = 0; depth < text.n_bytes && low < high; depth++) {
        low = find_byte(index, low, high, depth, (uint8_t)text.text[depth]);
        high = find_byte(index, low, high, depth, (uint8_t)text.text[depth] + 1);
        if (low < high && index->specials[low].text.n_bytes == depth + 1)
            longest = &index->specials[low];
    }
    return longest;
}
