#include "grammar/terms.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_DEPTH = 1000,
    FIRST_TABLE_SIZE = 1024,
    NODE_WORK = 4, /* it costs memory as well as time */
};

bool isb_terms_spend(isb_terms *terms, size_t work)
{
    terms->work_left -= (int64_t)work;
    if (terms->work_left < 0 && terms->status == ISB_OK)
        terms->status = ISB_UNSUPPORTED;
    return terms->status == ISB_OK;
}

bool isb_terms_descend(isb_terms *terms)
{
    if (terms->depth == MAX_DEPTH)
        terms->work_left = 0;
    if (!isb_terms_spend(terms, 1))
        return false;
    terms->depth++;
    return true;
}

static uint32_t mix(uint32_t hash, uint32_t word)
{
    return (uint32_t)(((uint64_t)hash << 32 | word) * 0x9E3779B97F4A7C15U >> 29);
}

/* The slot that holds the node, or the free one where it would go. */
static isb_term *find_slot(const isb_terms *terms, const isb_term_node *node, const uint32_t *words)
{
    for (size_t i = node->hash;; i++) {
        isb_term *slot = &terms->table[i & (terms->table_size - 1)];
        if (!*slot)
            return slot;
        const isb_term_node *held = &terms->nodes[*slot - terms->n_base];
        if (held->hash == node->hash && held->kind == node->kind && held->b == node->b &&
            (words ? memcmp(terms->words + held->a, words, node->b * sizeof *words) == 0
                   : held->a == node->a && held->c == node->c))
            return slot;
    }
}

static bool grow_table(isb_terms *terms)
{
    size_t size = ISB_MAX(4 * terms->table_size, FIRST_TABLE_SIZE);
    isb_term *table = calloc(size, sizeof *table);
    if (!table)
        return false;
    for (size_t i = 0; i < terms->n_nodes; i++) {
        size_t slot = terms->nodes[i].hash;
        while (table[slot & (size - 1)])
            slot++;
        table[slot & (size - 1)] = terms->n_base + (isb_term)i;
    }
    free(terms->table);
    terms->table = table;
    terms->table_size = size;
    return true;
}

static bool make_room(isb_terms *terms, size_t n_words)
{
    size_t n_nodes = terms->n_nodes + 1;
    return (n_nodes <= terms->nodes_room || ISB_GROW(terms->nodes, terms->nodes_room, n_nodes)) &&
           (n_nodes <= terms->notes_room || ISB_GROW(terms->notes, terms->notes_room, n_nodes)) &&
           (n_words == 0 || ISB_GROW(terms->words, terms->words_room, terms->n_words + n_words)) &&
           (2 * n_nodes <= terms->table_size || grow_table(terms));
}

static bool may_be_in_base(const isb_terms *terms, const isb_term_node *node)
{
    return terms->base &&
           (node->kind != ISB_TERM_CONCAT || (node->a < terms->n_base && node->b < terms->n_base));
}

/* With `words`, node.b counts them. */
static isb_term intern(isb_terms *terms, isb_term_node node, const uint32_t *words)
{
    size_t n_words = words ? node.b : 0;
    if (!isb_terms_spend(terms, 1 + n_words / 4))
        return ISB_NOTHING;
    node.hash = mix(mix(node.a * 16 + node.kind, node.b), node.c);
    for (size_t i = 0; i < n_words; i++)
        node.hash = mix(node.hash, words[i]);
    isb_term shared = may_be_in_base(terms, &node) ? *find_slot(terms->base, &node, words) : 0;
    if (shared || !isb_terms_check(terms, make_room(terms, n_words)))
        return shared;
    isb_term *slot = find_slot(terms, &node, words);
    if (*slot)
        return *slot;
    if (words) {
        node.a = (uint32_t)terms->n_words;
        memcpy(terms->words + terms->n_words, words, n_words * sizeof *words);
        terms->n_words += n_words;
    }
    terms->work_left -= NODE_WORK;
    terms->nodes[terms->n_nodes] = node;
    terms->notes[terms->n_nodes] = (isb_term_notes){0};
    return *slot = terms->n_base + (isb_term)terms->n_nodes++;
}

void isb_terms_init(isb_terms *terms, const isb_terms *base, int64_t work)
{
    *terms = (isb_terms){.base = base, .work_left = work, .n_edges = 1};
    if (base) {
        terms->base_nodes = base->nodes;
        terms->base_words = base->words;
        terms->n_base = (uint32_t)base->n_nodes;
        terms->base_notes = calloc(base->n_nodes, sizeof *terms->base_notes);
        isb_terms_check(terms, terms->base_notes != NULL);
        return;
    }
    intern(terms, (isb_term_node){.finite = true}, NULL);
    intern(terms, (isb_term_node){.nullable = true, .finite = true, .a = 1}, NULL);
    for (int byte = 0; byte < 256; byte++)
        isb_byte_range(terms, byte, byte);
}

void isb_terms_release(isb_terms *terms)
{
    void *owned[] = {terms->base_notes, terms->nodes, terms->notes, terms->words,
                     terms->bodies,     terms->stack, terms->table, terms->edges};
    for (size_t i = 0; i < ISB_COUNT(owned); i++)
        free(owned[i]);
    *terms = (isb_terms){0};
}

isb_term isb_bytes(isb_terms *terms, isb_byte_set set)
{
    if (isb_lowest_byte(&set) < 0)
        return ISB_NOTHING;
    return intern(terms, (isb_term_node){ISB_TERM_BYTES, .finite = true, .b = ISB_SET_WORDS},
                  set.words);
}

isb_term isb_byte_range(isb_terms *terms, int first, int last)
{
    isb_byte_set set = {{0}};
    for (int byte = first; byte <= last; byte++)
        isb_set_bit(set.words, (uint32_t)byte);
    return isb_bytes(terms, set);
}

isb_term isb_literal(isb_terms *terms, isb_string text)
{
    isb_term term = ISB_EMPTY;
    for (size_t i = text.n_bytes; term && i-- > 0;)
        term = isb_concat(terms, isb_byte(text.text[i]), term);
    return term;
}

isb_term isb_concat(isb_terms *terms, isb_term first, isb_term second)
{
    if (!first || !second)
        return ISB_NOTHING;
    if (first == ISB_EMPTY || second == ISB_EMPTY)
        return first == ISB_EMPTY ? second : first;
    const isb_term_node *a = isb_node_of(terms, first);
    const isb_term_node *b = isb_node_of(terms, second);
    return intern(terms,
                  (isb_term_node){ISB_TERM_CONCAT, a->nullable && b->nullable,
                                  a->finite && b->finite, .a = first, .b = second},
                  NULL);
}

isb_term isb_sequence_of(isb_terms *terms, const isb_term *parts, size_t n_parts)
{
    isb_term term = ISB_EMPTY;
    for (size_t i = n_parts; i-- > 0;)
        term = isb_concat(terms, parts[i], term);
    return term;
}

void isb_push(isb_terms *terms, isb_term term)
{
    if (!term)
        return;
    const isb_term_node *node = isb_node_of(terms, term);
    bool is_union = node->kind == ISB_TERM_UNION;
    size_t n = is_union ? node->b : 1;
    if (!isb_terms_spend(terms, 1 + n / 4) ||
        !isb_terms_check(terms, ISB_GROW(terms->stack, terms->stack_room, terms->n_stack + n)))
        return;
    memcpy(terms->stack + terms->n_stack, is_union ? isb_words_of(terms, term) : &term,
           n * sizeof term);
    terms->n_stack += n;
}

static int compare_terms(const void *a, const void *b)
{
    return (*(const isb_term *)a > *(const isb_term *)b) -
           (*(const isb_term *)a < *(const isb_term *)b);
}

isb_term isb_unite(isb_terms *terms, size_t first)
{
    size_t n_pushed = terms->n_stack - first;
    terms->n_stack = first;
    if (n_pushed < 2)
        return n_pushed ? terms->stack[first] : ISB_NOTHING;
    isb_term *parts = terms->stack + first;
    qsort(parts, n_pushed, sizeof *parts, compare_terms);
    isb_term_node node = {ISB_TERM_UNION, .finite = true};
    for (size_t i = 0; i < n_pushed; i++) {
        if (node.b > 0 && parts[i] == parts[node.b - 1])
            continue;
        node.nullable |= isb_is_nullable(terms, parts[i]);
        node.finite &= isb_node_of(terms, parts[i])->finite;
        parts[node.b++] = parts[i];
    }
    return node.b == 1 ? parts[0] : intern(terms, node, parts);
}

isb_term isb_either(isb_terms *terms, isb_term one, isb_term other)
{
    if (!one || !other)
        return one ? one : other;
    size_t first = terms->n_stack;
    isb_push(terms, one);
    isb_push(terms, other);
    return isb_unite(terms, first);
}

isb_term isb_repeat(isb_terms *terms, isb_term term, uint32_t least, uint32_t most)
{
    if (least > most || (!term && least > 0))
        return ISB_NOTHING;
    if (most == 0 || term <= ISB_EMPTY)
        return ISB_EMPTY;
    const isb_term_node *node = isb_node_of(terms, term);
    if (most == 1 && (least == 1 || node->nullable))
        return term;
    least = node->nullable ? 0 : least;
    return intern(terms,
                  (isb_term_node){ISB_TERM_REPEAT, least == 0,
                                  node->finite && most != ISB_UNBOUNDED, term, least, .c = most},
                  NULL);
}

isb_term isb_multiple(isb_terms *terms, uint32_t divisor, uint32_t remainder)
{
    return intern(terms,
                  (isb_term_node){ISB_TERM_MULTIPLE, remainder == 0, .a = divisor, .b = remainder},
                  NULL);
}

isb_term isb_distinct_of(isb_terms *terms, const uint32_t words[ISB_DISTINCT_WORDS], bool nullable)
{
    terms->has_distinct = true;
    return intern(terms, (isb_term_node){ISB_TERM_DISTINCT, nullable, .b = ISB_DISTINCT_WORDS},
                  words);
}

isb_term isb_call(isb_terms *terms, bool nullable)
{
    if (!isb_terms_check(terms, ISB_GROW(terms->bodies, terms->bodies_room, terms->n_bodies + 1)))
        return ISB_NOTHING;
    terms->bodies[terms->n_bodies] = ISB_NOTHING;
    return intern(terms, (isb_term_node){ISB_TERM_CALL, nullable, .a = (uint32_t)terms->n_bodies++},
                  NULL);
}

void isb_define(isb_terms *terms, isb_term call, isb_term body)
{
    if (call)
        terms->bodies[isb_node_of(terms, call)->a] = body;
}

isb_term isb_unchecked(isb_terms *terms, isb_term_kind kind, isb_term one, isb_term other)
{
    bool is_both = kind == ISB_TERM_BOTH;
    if (!one)
        return ISB_NOTHING;
    if (!other || one == other)
        return is_both == (one == other) ? one : ISB_NOTHING;
    const isb_term_node *a = isb_node_of(terms, one);
    const isb_term_node *b = isb_node_of(terms, other);
    bool nullable = a->nullable && b->nullable == is_both;
    if (one == ISB_EMPTY || (is_both && other == ISB_EMPTY))
        return nullable ? ISB_EMPTY : ISB_NOTHING;
    return intern(terms,
                  (isb_term_node){(uint8_t)kind, nullable, a->finite || (is_both && b->finite),
                                  .a = one, .b = other},
                  NULL);
}
