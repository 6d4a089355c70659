/* Copying terms. A term's parts have lower numbers than it has, so this needs no recursion. */
#include "grammar/terms.h"

#include <stdlib.h>
#include <string.h>

typedef struct entry {
    bool is_needed, can_end;
    isb_term copy;
} entry;

typedef struct copier {
    isb_terms *to;
    const isb_terms *from;
    entry *entries; /* for each of from's own terms */
    isb_term *pending;
    size_t n_pending;
} copier;

/* `room` holds two. */
static const isb_term *parts_of(const isb_terms *terms, isb_term term, isb_term *room,
                                size_t *n_parts)
{
    const isb_term_node *node = isb_node_of(terms, term);
    room[0] = node->kind == ISB_TERM_CALL ? isb_body_of(terms, term) : node->a;
    room[1] = node->b;
    switch (node->kind) {
    case ISB_TERM_UNION:
        *n_parts = node->b;
        return isb_words_of(terms, term);
    case ISB_TERM_DISTINCT:
        *n_parts = ISB_DISTINCT_TERMS;
        return isb_words_of(terms, term);
    case ISB_TERM_CONCAT:
    case ISB_TERM_BOTH:
    case ISB_TERM_EXCEPT:
        *n_parts = 2;
        return room;
    default:
        *n_parts = node->kind == ISB_TERM_REPEAT || node->kind == ISB_TERM_CALL;
        return room;
    }
}

static void need(copier *c, isb_term term)
{
    if (term < c->from->n_base || c->entries[term - c->from->n_base].is_needed)
        return;
    c->entries[term - c->from->n_base].is_needed = true;
    c->pending[c->n_pending++] = term;
}

static void find_needed(copier *c)
{
    while (c->n_pending > 0) {
        isb_term room[2];
        size_t n_parts = 0;
        const isb_term *parts = parts_of(c->from, c->pending[--c->n_pending], room, &n_parts);
        for (size_t i = 0; i < n_parts; i++)
            need(c, parts[i]);
    }
}

static bool can_end(const copier *c, isb_term term)
{
    isb_term room[2];
    size_t n_parts = 0;
    const isb_term *parts = parts_of(c->from, term, room, &n_parts);
    size_t n_ending = 0;
    for (size_t i = 0; i < n_parts; i++)
        n_ending += c->entries[parts[i]].can_end;
    const isb_term_node *node = isb_node_of(c->from, term);
    return term && (node->nullable || n_ending == n_parts || node->kind == ISB_TERM_DISTINCT ||
                    (node->kind == ISB_TERM_UNION && n_ending > 0));
}

/* Only a store without a base has calls. */
static void find_ending(copier *c)
{
    for (bool changed = !c->from->base; changed && isb_terms_spend(c->to, c->from->n_nodes / 16);) {
        changed = false;
        for (isb_term term = 0; term < c->from->n_nodes; term++) {
            entry *e = &c->entries[term];
            if (e->is_needed && !e->can_end && can_end(c, term))
                changed = e->can_end = true;
        }
    }
}

static isb_term copy_of(const copier *c, isb_term term)
{
    return term < c->from->n_base ? term : c->entries[term - c->from->n_base].copy;
}

static isb_term copy_distinct(copier *c, isb_term term)
{
    uint32_t words[ISB_DISTINCT_WORDS];
    memcpy(words, isb_words_of(c->from, term), sizeof words);
    for (size_t i = 0; i < ISB_DISTINCT_TERMS; i++)
        words[i] = copy_of(c, words[i]);
    return isb_distinct_of(c->to, words, isb_is_nullable(c->from, term));
}

static isb_term copy_term(copier *c, isb_term term)
{
    isb_terms *to = c->to;
    const isb_term_node *node = isb_node_of(c->from, term);
    size_t first = to->n_stack;
    isb_byte_set set;
    switch (node->kind) {
    case ISB_TERM_CONSTANT:
        return term;
    case ISB_TERM_BYTES:
        memcpy(&set, isb_words_of(c->from, term), sizeof set);
        return isb_bytes(to, set);
    case ISB_TERM_UNION:
        for (uint32_t i = 0; i < node->b; i++)
            isb_push(to, copy_of(c, isb_words_of(c->from, term)[i]));
        return isb_unite(to, first);
    case ISB_TERM_CONCAT:
        return isb_concat(to, copy_of(c, node->a), copy_of(c, node->b));
    case ISB_TERM_REPEAT:
        return isb_repeat(to, copy_of(c, node->a), node->b, node->c);
    case ISB_TERM_CALL:
        return c->entries[term].can_end ? isb_call(to, node->nullable) : ISB_NOTHING;
    case ISB_TERM_MULTIPLE:
        return isb_multiple(to, node->a, node->b);
    case ISB_TERM_DISTINCT:
        return copy_distinct(c, term);
    default:
        return isb_unchecked(to, node->kind, copy_of(c, node->a), copy_of(c, node->b));
    }
}

void isb_terms_copy(isb_terms *to, const isb_terms *from, isb_term *roots, size_t n_roots)
{
    copier c = {to, from, calloc(from->n_nodes + 1, sizeof(entry)),
                calloc(from->n_nodes + 1, sizeof(isb_term)), 0};
    if (c.entries && c.pending) {
        for (size_t i = 0; i < n_roots; i++)
            need(&c, roots[i]);
        find_needed(&c);
        find_ending(&c);
        for (isb_term i = 0; i < from->n_nodes; i++)
            if (c.entries[i].is_needed)
                c.entries[i].copy = copy_term(&c, from->n_base + i);
        for (isb_term i = 0; i < from->n_nodes; i++)
            if (c.entries[i].is_needed && from->nodes[i].kind == ISB_TERM_CALL)
                isb_define(to, c.entries[i].copy, copy_of(&c, isb_body_of(from, i)));
        for (size_t i = 0; i < n_roots; i++)
            roots[i] = copy_of(&c, roots[i]);
    }
    isb_terms_check(to, c.entries && c.pending);
    free(c.entries);
    free(c.pending);
}
