#include "grammar/matcher.h"

#include "grammar/reach.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A token may take this much work, and save what it leaves up to the second limit. */
    TOKEN_WORK = 250 * 1000,
    MAX_WORK = 8 * 1000 * 1000,

    /* Past about this many, all is forgotten but the term that is left. */
    KEPT_STATES = 2048,
    KEPT_EDGES = 1 << 15,

    KEPT_MASKS = 4,
    DEAR_MASK_NODES = 2000, /* a mask that took fewer is made again rather than kept */

    /* Entries of the table. */
    UNKNOWN = 0,
    REFUSED = 1,
    FIRST_STATE = 2,
};

/* A term that the walk over a trie has met, with the state that each byte leads to. */
typedef struct state {
    uint16_t next[256];
} state;

struct isb_matcher {
    const isb_rule *rule;
    isb_terms terms;
    isb_term rest; /* what is left of the rule */
    size_t n_spare_bytes;
    size_t most_edges_made; /* by one mask, which after forgetting may make them all again */

    state *states;
    isb_term *state_terms;
    size_t n_states, states_room, state_terms_room;

    uint32_t *mask; /* and a word for the tries' nodes that are no token; then the kept masks */
    isb_term kept[KEPT_MASKS];
    size_t n_kept, n_visited;
};

isb_status isb_matcher_create(const isb_rule *rule, isb_matcher **out, isb_error *err)
{
    *out = NULL;
    isb_matcher *matcher = calloc(1, sizeof *matcher);
    if (!matcher)
        return isb_fail_memory(err);
    *matcher = (isb_matcher){.rule = rule, .rest = rule->start, .n_states = FIRST_STATE};
    isb_terms_init(&matcher->terms, &rule->terms, MAX_WORK);
    matcher->n_spare_bytes = isb_matcher_is_satisfied(matcher) ? SIZE_MAX : 0;
    matcher->mask = malloc((1 + KEPT_MASKS) * (rule->index->n_words + 1) * sizeof(uint32_t));
    if (!isb_terms_check(&matcher->terms, matcher->mask != NULL)) {
        isb_matcher_destroy(matcher);
        return isb_fail_memory(err);
    }
    *out = matcher;
    return ISB_OK;
}

void isb_matcher_destroy(isb_matcher *matcher)
{
    if (!matcher)
        return;
    isb_terms_release(&matcher->terms);
    free(matcher->states);
    free(matcher->state_terms);
    free(matcher->mask);
    free(matcher);
}

isb_status isb_matcher_status(const isb_matcher *matcher, isb_error *err)
{
    if (matcher->terms.status == ISB_UNSUPPORTED)
        return isb_fail(err, ISB_INVALID,
                        "the structured output's rule has too many ways to go on from here: "
                        "make its patterns or alternatives less ambiguous");
    return matcher->terms.status == ISB_OK ? ISB_OK : isb_fail_memory(err);
}

static uint16_t state_of(isb_matcher *matcher, isb_term term)
{
    isb_terms *terms = &matcher->terms;
    if (!term)
        return REFUSED;
    isb_term_notes *notes = isb_notes_of(terms, term);
    if (notes->state)
        return notes->state;
    size_t n_states = matcher->n_states + 1;
    if (!isb_terms_spend(terms, n_states > UINT16_MAX ? MAX_WORK + 1 : 16) ||
        !isb_terms_check(terms,
                         ISB_GROW(matcher->states, matcher->states_room, n_states) &&
                             ISB_GROW(matcher->state_terms, matcher->state_terms_room, n_states)))
        return REFUSED;
    memset(&matcher->states[matcher->n_states], UNKNOWN, sizeof(state));
    matcher->state_terms[matcher->n_states] = term;
    return notes->state = (uint16_t)matcher->n_states++;
}

/* Fills the entry, and if many will be asked for, all others that lead to the same state. */
static uint16_t learn(isb_matcher *matcher, uint16_t from, uint8_t byte, bool wants_many)
{
    isb_byte_set same = isb_all_bytes();
    uint16_t to =
        state_of(matcher, isb_derive(&matcher->terms, matcher->state_terms[from], byte, &same));
    uint16_t *next = matcher->states[from].next;
    next[byte] = to;
    for (size_t i = 0; wants_many && i < ISB_SET_WORDS; i++, next += 32) {
        for (int bit = 0; same.words[i] == ~0U && bit < 32; bit++)
            next[bit] = to;
        for (uint32_t word = same.words[i] == ~0U ? 0 : same.words[i]; word; word &= word - 1)
            next[__builtin_ctz(word)] = to;
    }
    return to;
}

static void walk(isb_matcher *matcher, const isb_token_node *trie, const isb_token_node *parent,
                 uint16_t from)
{
    const isb_token_node *node = trie + parent->first_child;
    const isb_token_node *end = node + parent->n_children;
    matcher->n_visited += parent->n_children;
    for (; node < end; node++) {
        uint16_t to = matcher->states[from].next[node->byte];
        if (to == UNKNOWN)
            to = learn(matcher, from, (uint8_t)node->byte, end - node > 8);
        if (to == REFUSED)
            continue;
        isb_set_bit(matcher->mask, node->token);
        if (node->n_children > 0)
            walk(matcher, trie, node, to);
    }
}

/* Starts the mask with the plain tokens that are sure to fit. Gives the trie of the other plain
 * tokens that may, if there are any. */
static const isb_token_node *start_mask(isb_matcher *matcher)
{
    const isb_token_index *index = matcher->rule->index;
    size_t mask_bytes = index->n_words * sizeof(uint32_t);
    isb_reach reach = isb_reach_of(&matcher->terms, matcher->rest, matcher->rule->plain);
    size_t n_short = ISB_MIN(reach.n_characters, ISB_SHORT_CHARACTERS);
    if (n_short < (reach.is_exact ? 1 : ISB_SHORT_CHARACTERS)) {
        memset(matcher->mask, 0, mask_bytes);
        return index->all;
    }
    size_t n_long = index->n_long_tokens;
    if (reach.n_characters >=
        (n_long ? index->long_tokens[n_long - 1].n_characters : ISB_SHORT_CHARACTERS)) {
        memcpy(matcher->mask, index->plain_mask, mask_bytes);
        return NULL;
    }
    memcpy(matcher->mask, index->short_masks + (n_short - 1) * index->n_words, mask_bytes);
    for (size_t i = 0; i < n_long && index->long_tokens[i].n_characters <= reach.n_characters; i++)
        isb_set_bit(matcher->mask, index->long_tokens[i].token);
    return reach.is_exact ? NULL : index->long_plain;
}

static void make_mask(isb_matcher *matcher)
{
    const isb_token_index *index = matcher->rule->index;
    const isb_token_node *trie = start_mask(matcher);
    uint16_t start = state_of(matcher, matcher->rest);
    matcher->mask[index->n_words] = 0;
    matcher->n_visited = 0;
    if (start != REFUSED && trie)
        walk(matcher, trie, trie, start);
    if (start != REFUSED && trie != index->all)
        walk(matcher, index->not_plain, index->not_plain, start);
}

static void forget(isb_matcher *matcher)
{
    isb_terms fresh;
    isb_terms_init(&fresh, &matcher->rule->terms, matcher->terms.work_left);
    if (fresh.status == ISB_OK)
        isb_terms_copy(&fresh, &matcher->terms, &matcher->rest, 1);
    if (fresh.status != ISB_OK)
        matcher->rest = ISB_NOTHING;
    isb_terms_release(&matcher->terms);
    matcher->terms = fresh;
    matcher->n_states = FIRST_STATE;
    matcher->n_kept = 0;
}

uint32_t *isb_matcher_mask(isb_matcher *matcher)
{
    size_t n_words = matcher->rule->index->n_words + 1;
    if (matcher->terms.status == ISB_OK &&
        (matcher->n_states > KEPT_STATES ||
         matcher->terms.n_edges > KEPT_EDGES + 2 * matcher->most_edges_made))
        forget(matcher);
    if (matcher->terms.status != ISB_OK)
        return memset(matcher->mask, 0, n_words * sizeof(uint32_t));
    for (size_t i = 0; i < ISB_MIN(matcher->n_kept, KEPT_MASKS); i++)
        if (matcher->kept[i] == matcher->rest)
            return memcpy(matcher->mask, matcher->mask + (1 + i) * n_words,
                          n_words * sizeof(uint32_t));
    size_t n_edges = matcher->terms.n_edges;
    make_mask(matcher);
    matcher->most_edges_made = ISB_MAX(matcher->most_edges_made, matcher->terms.n_edges - n_edges);
    if (matcher->n_visited >= DEAR_MASK_NODES) {
        size_t place = matcher->n_kept++ % KEPT_MASKS;
        matcher->kept[place] = matcher->rest;
        memcpy(matcher->mask + (1 + place) * n_words, matcher->mask, n_words * sizeof(uint32_t));
    }
    return matcher->mask;
}

void isb_matcher_take(isb_matcher *matcher, int32_t token)
{
    isb_terms *terms = &matcher->terms;
    char room[ISB_SPECIAL_BYTES];
    isb_string text = isb_token_spelling(matcher->rule->index->tokenizer, token, room);
    terms->work_left = ISB_MIN(terms->work_left + TOKEN_WORK, MAX_WORK);
    bool is_special = text.text == room;
    size_t unit = is_special ? ISB_SPECIAL_BYTES : 1;
    isb_term rest = text.n_bytes > 0 ? matcher->rest : ISB_NOTHING;
    terms->remembers = terms->base->has_distinct;
    for (size_t i = 0; i < text.n_bytes; i += unit) {
        bool starts_character = (text.text[i] & 0xC0) != 0x80;
        if (starts_character && !isb_is_nullable(terms, rest))
            matcher->n_spare_bytes = 0;
        else if (!is_special && matcher->n_spare_bytes != SIZE_MAX &&
                 (starts_character || matcher->n_spare_bytes > 0))
            matcher->n_spare_bytes++;
        rest = isb_derive_text(terms, rest, (isb_string){text.text + i, unit});
    }
    terms->remembers = false;
    matcher->rest = isb_unfold(terms, rest);
}

bool isb_matcher_is_satisfied(const isb_matcher *matcher)
{
    return isb_is_nullable(&matcher->terms, matcher->rest);
}

bool isb_matcher_is_satisfied_after(isb_matcher *matcher, int32_t token)
{
    char room[ISB_SPECIAL_BYTES];
    isb_string text = isb_token_spelling(matcher->rule->index->tokenizer, token, room);
    return text.n_bytes > 0 && isb_matches(&matcher->terms, matcher->rest, text);
}

bool isb_matcher_is_complete(const isb_matcher *matcher)
{
    return matcher->rest == ISB_EMPTY;
}

size_t isb_matcher_spare_bytes(const isb_matcher *matcher)
{
    return isb_matcher_is_satisfied(matcher) ? matcher->n_spare_bytes : 0;
}
