/* Lists whose items all differ.
 *
 * Such a term remembers each item's text. To do so for every token of a mask would make a state of
 * each, so it remembers only while the matcher takes a token. In a mask, a token that ends an item
 * may therefore go no further than the next one's opening quote. */
#include "grammar/terms.h"

#include <string.h>

/* The words of the term. */
typedef struct distinct {
    isb_term rest;  /* of the item under way */
    isb_term typed; /* its text so far, or ISB_NOTHING if that was not remembered */
    isb_term item, comma;
    isb_term earlier;     /* the items before it */
    uint32_t least, most; /* items, from this one on */
} distinct;

_Static_assert(sizeof(distinct) == ISB_DISTINCT_WORDS * sizeof(uint32_t), "it has no padding");

enum {
    MAX_COUNTED_BYTES = 128,
};

static isb_term term_of(isb_terms *terms, distinct list)
{
    uint32_t words[ISB_DISTINCT_WORDS];
    memcpy(words, &list, sizeof list);
    return list.rest
               ? isb_distinct_of(terms, words, list.least <= 1 && isb_is_nullable(terms, list.rest))
               : ISB_NOTHING;
}

static size_t count_bytes(const isb_byte_set *set)
{
    size_t count = 0;
    for (int i = 0; i < ISB_SET_WORDS; i++)
        count += (size_t)__builtin_popcount(set->words[i]);
    return count;
}

/* Of those no longer than `n_bytes`. It stops once it has found `enough`. */
static size_t count_texts(isb_terms *terms, isb_term term, int n_bytes, size_t enough)
{
    size_t count = isb_is_nullable(terms, term);
    isb_byte_set left = isb_all_bytes();
    for (int byte; term && n_bytes > 0 && count < enough && (byte = isb_lowest_byte(&left)) >= 0 &&
                   isb_terms_spend(terms, 1);) {
        isb_byte_set same = left;
        isb_term next = isb_derive(terms, term, (uint8_t)byte, &same);
        count += count_bytes(&same) * count_texts(terms, next, n_bytes - 1, enough - count);
        isb_remove_bytes(&left, &same);
    }
    return ISB_MIN(count, enough);
}

/* Follows its one way on, until there are two. */
static bool matches_several(isb_terms *terms, isb_term term)
{
    while (term && isb_terms_spend(terms, 1)) {
        size_t n_ways = isb_is_nullable(terms, term);
        isb_term only = ISB_NOTHING;
        isb_byte_set left = isb_all_bytes();
        for (int byte; n_ways < 2 && (byte = isb_lowest_byte(&left)) >= 0;) {
            isb_byte_set same = left;
            isb_term next = isb_derive(terms, term, (uint8_t)byte, &same);
            n_ways += next ? count_bytes(&same) : 0;
            only = next ? next : only;
            isb_remove_bytes(&left, &same);
        }
        if (n_ways > 1)
            return true;
        term = only;
    }
    return false;
}

isb_term isb_distinct(isb_terms *terms, isb_term item, isb_term comma, uint32_t least,
                      uint32_t most)
{
    if (least > 1 && count_texts(terms, item, MAX_COUNTED_BYTES, least) < least)
        return ISB_NOTHING;
    return term_of(terms, (distinct){item, ISB_EMPTY, item, comma, ISB_NOTHING, least, most});
}

/* What may follow the comma, when the item under way has ended. */
static isb_term next_items(isb_terms *terms, distinct list)
{
    if (list.typed) {
        list.earlier = isb_either(terms, list.earlier, list.typed);
        list.rest = isb_except(terms, list.item, list.earlier);
        list.typed = ISB_EMPTY;
        list.least -= list.least > 0;
        list.most -= list.most != ISB_UNBOUNDED;
        return term_of(terms, list);
    }
    /* Where several texts are unused, one is left whichever this item was. */
    isb_term unused = isb_except(terms, list.item, list.earlier);
    isb_term token_end = isb_byte(ISB_SPECIAL_MARK); /* no token has it after its start */
    if (matches_several(terms, isb_derive_text(terms, unused, (isb_string){"\"", 1})))
        return isb_concat(terms, isb_byte('"'), token_end);
    return matches_several(terms, unused) ? token_end : ISB_NOTHING;
}

isb_term isb_derive_distinct(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same)
{
    distinct list;
    memcpy(&list, isb_words_of(terms, term), sizeof list);
    isb_term after = ISB_NOTHING;
    if (list.most > 1 && isb_is_nullable(terms, list.rest))
        after = isb_derive(terms, list.comma, byte, same);
    if (after)
        after = isb_concat(terms, after, next_items(terms, list));
    list.rest = isb_derive(terms, list.rest, byte, same);
    if (terms->remembers)
        (void)isb_derive(terms, isb_byte(byte), byte, same);
    list.typed = terms->remembers ? isb_concat(terms, list.typed, isb_byte(byte)) : ISB_NOTHING;
    return isb_either(terms, term_of(terms, list), after);
}
