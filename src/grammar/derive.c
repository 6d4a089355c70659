/* Derivatives, and the search that shows whether an intersection or a difference matches anything.
 */
#include "grammar/terms.h"

#include <stdlib.h>

enum {
    UNKNOWN,
    LIVE,
    DEAD,
    EDGE_WORK = 4,
};

int isb_lowest_byte(const isb_byte_set *set)
{
    for (int i = 0; i < ISB_SET_WORDS; i++)
        if (set->words[i])
            return 32 * i + __builtin_ctz(set->words[i]);
    return -1;
}

void isb_remove_bytes(isb_byte_set *set, const isb_byte_set *unwanted)
{
    for (int i = 0; i < ISB_SET_WORDS; i++)
        set->words[i] &= ~unwanted->words[i];
}

/* Gives whether `byte` is in the set, and keeps in `same` the bytes of which that is as true. */
static bool split(const uint32_t *restrict set, uint8_t byte, isb_byte_set *restrict same)
{
    bool has = isb_has_bit(set, byte);
    uint32_t flip = has ? 0 : ~0U;
    for (int i = 0; i < ISB_SET_WORDS; i++)
        same->words[i] &= set[i] ^ flip;
    return has;
}

/* Keeps derivatives shallow, however deeply the text has nested. */
static void unfold(isb_terms *terms, isb_term *head, isb_term *tail)
{
    while (terms->status == ISB_OK) {
        isb_term_node node = *isb_node_of(terms, *head);
        if (node.kind == ISB_TERM_CONCAT) {
            *head = node.a;
            *tail = isb_concat(terms, node.b, *tail);
        } else if (node.kind == ISB_TERM_CALL && isb_terms_spend(terms, 1)) {
            *head = isb_body_of(terms, *head);
        } else {
            return;
        }
    }
}

isb_term isb_unfold(isb_terms *terms, isb_term term)
{
    isb_term tail = ISB_EMPTY;
    unfold(terms, &term, &tail);
    return isb_concat(terms, term, tail);
}

static isb_term derive_concat(isb_terms *terms, isb_term head, isb_term tail, uint8_t byte,
                              isb_byte_set *same)
{
    unfold(terms, &head, &tail);
    isb_term inside = isb_concat(terms, isb_derive(terms, head, byte, same), tail);
    if (!isb_is_nullable(terms, head))
        return inside;
    return isb_either(terms, inside, isb_derive(terms, tail, byte, same));
}

static isb_term derive_union(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same)
{
    size_t first = terms->n_stack;
    uint32_t n_parts = isb_node_of(terms, term)->b;
    isb_terms_spend(terms, n_parts / 4);
    for (uint32_t i = 0; i < n_parts; i++)
        isb_push(terms, isb_derive(terms, isb_words_of(terms, term)[i], byte, same));
    return isb_unite(terms, first);
}

static isb_term derive_multiple(isb_terms *terms, isb_term_node node, uint8_t byte,
                                isb_byte_set *same)
{
    static const isb_byte_set digits = {{0, 0x03FF0000}};
    if (split(isb_words_of(terms, isb_byte('.')), byte, same))
        return isb_multiple(terms, node.a, node.b);
    if (!split(digits.words, byte, same))
        return ISB_NOTHING;
    split(isb_words_of(terms, isb_byte(byte)), byte, same);
    return isb_multiple(terms, node.a, (node.b * 10 + byte - '0') % node.a);
}

static isb_term derive_anew(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same)
{
    isb_term_node node = *isb_node_of(terms, term);
    switch (node.kind) {
    case ISB_TERM_UNION:
        return derive_union(terms, term, byte, same);
    case ISB_TERM_CONCAT:
        return derive_concat(terms, node.a, node.b, byte, same);
    case ISB_TERM_CALL:
        return isb_derive(terms, isb_body_of(terms, term), byte, same);
    case ISB_TERM_MULTIPLE:
        return derive_multiple(terms, node, byte, same);
    case ISB_TERM_DISTINCT:
        return isb_derive_distinct(terms, term, byte, same);
    default:
        break;
    }
    isb_term inside = isb_derive(terms, node.a, byte, same);
    if (!inside)
        return ISB_NOTHING;
    if (node.kind != ISB_TERM_REPEAT)
        return isb_unchecked(terms, node.kind, inside, isb_derive(terms, node.b, byte, same));
    return isb_concat(
        terms, inside,
        isb_repeat(terms, node.a, node.b - (node.b > 0), node.c - (node.c != ISB_UNBOUNDED)));
}

/* The derivative of a BOTH or an EXCEPT may match nothing, and yet not be ISB_NOTHING. */
static isb_term follow_edge(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same)
{
    for (uint32_t i = isb_notes_of(terms, term)->first_edge; i; i = terms->edges[i].next) {
        if (isb_has_bit(terms->edges[i].bytes.words, byte) &&
            terms->edges[i].remembers == terms->remembers) {
            split(terms->edges[i].bytes.words, byte, same);
            return terms->edges[i].to;
        }
    }
    if (!isb_terms_descend(terms))
        return ISB_NOTHING;
    isb_edge edge = {.bytes = isb_all_bytes(), .remembers = terms->remembers};
    edge.to = derive_anew(terms, term, byte, &edge.bytes);
    terms->depth--;
    terms->work_left -= EDGE_WORK;
    if (!isb_terms_check(terms, terms->n_edges < terms->edges_room ||
                                    ISB_GROW(terms->edges, terms->edges_room, terms->n_edges + 1)))
        return ISB_NOTHING;
    isb_term_notes *notes = isb_notes_of(terms, term);
    edge.next = notes->first_edge;
    notes->first_edge = (uint32_t)terms->n_edges;
    terms->edges[terms->n_edges++] = edge;
    split(edge.bytes.words, byte, same);
    return edge.to;
}

static int known_liveness(const isb_terms *terms, isb_term term)
{
    if (!term)
        return DEAD;
    const isb_term_node *node = isb_node_of(terms, term);
    if (node->nullable || (node->kind != ISB_TERM_BOTH && node->kind != ISB_TERM_EXCEPT))
        return LIVE;
    return isb_notes_of(terms, term)->liveness;
}

typedef struct search {
    struct visit {
        isb_term term;
        uint32_t from;
    } * visits;
    size_t n_visits, room;
    uint32_t number;
} search;

static void add_visit(isb_terms *terms, search *s, isb_term term, size_t from)
{
    if (!isb_terms_check(terms, ISB_GROW(s->visits, s->room, s->n_visits + 1)))
        return;
    s->visits[s->n_visits++] = (struct visit){term, (uint32_t)from};
    isb_notes_of(terms, term)->search = s->number;
}

/* Gives whether an edge of this visit leads to a term that is known to match something. */
static bool expand(isb_terms *terms, search *s, size_t index)
{
    isb_byte_set left = isb_all_bytes();
    for (int byte; (byte = isb_lowest_byte(&left)) >= 0 && isb_terms_spend(terms, 1);) {
        isb_byte_set same = isb_all_bytes();
        isb_term next = follow_edge(terms, s->visits[index].term, (uint8_t)byte, &same);
        isb_remove_bytes(&left, &same);
        int liveness = known_liveness(terms, next);
        if (liveness == LIVE)
            return true;
        if (liveness == UNKNOWN && isb_notes_of(terms, next)->search != s->number)
            add_visit(terms, s, next, index);
    }
    return false;
}

/* Gives `term` if it matches anything, by a breadth-first search for such a text. */
static isb_term check_live(isb_terms *terms, isb_term term)
{
    int liveness = known_liveness(terms, term);
    if (liveness != UNKNOWN)
        return liveness == LIVE ? term : ISB_NOTHING;
    search s = {.number = ++terms->n_searches};
    add_visit(terms, &s, term, 0);
    size_t index = 0;
    while (index < s.n_visits && !expand(terms, &s, index))
        index++;
    bool is_live = index < s.n_visits;
    for (; is_live && index > 0; index = s.visits[index].from)
        isb_notes_of(terms, s.visits[index].term)->liveness = LIVE;
    for (size_t i = 0; !is_live && i < s.n_visits; i++)
        isb_notes_of(terms, s.visits[i].term)->liveness = DEAD;
    isb_notes_of(terms, term)->liveness = is_live ? LIVE : DEAD;
    free(s.visits);
    return is_live ? term : ISB_NOTHING;
}

isb_term isb_both(isb_terms *terms, isb_term one, isb_term other)
{
    return check_live(terms, isb_unchecked(terms, ISB_TERM_BOTH, one, other));
}

isb_term isb_except(isb_terms *terms, isb_term term, isb_term unwanted)
{
    return check_live(terms, isb_unchecked(terms, ISB_TERM_EXCEPT, term, unwanted));
}

isb_term isb_derive(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same)
{
    if (term <= ISB_EMPTY)
        return ISB_NOTHING;
    const isb_term_node *node = isb_node_of(terms, term);
    if (node->kind == ISB_TERM_BYTES)
        return split(isb_words_of(terms, term), byte, same) ? ISB_EMPTY : ISB_NOTHING;
    if (node->kind == ISB_TERM_CONCAT && isb_node_of(terms, node->a)->kind == ISB_TERM_BYTES)
        return split(isb_words_of(terms, node->a), byte, same) ? node->b : ISB_NOTHING;
    bool may_be_dead = node->kind == ISB_TERM_BOTH || node->kind == ISB_TERM_EXCEPT;
    isb_term next = follow_edge(terms, term, byte, same);
    if (!may_be_dead || !isb_terms_descend(terms))
        return next;
    next = check_live(terms, next);
    terms->depth--;
    return next;
}

isb_term isb_derive_text(isb_terms *terms, isb_term term, isb_string text)
{
    isb_byte_set unused = {{0}};
    isb_terms_spend(terms, text.n_bytes / 4);
    for (size_t i = 0; term && i < text.n_bytes; i++)
        term = isb_derive(terms, term, (uint8_t)text.text[i], &unused);
    return term;
}
