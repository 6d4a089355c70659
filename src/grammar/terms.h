/* Terms: regular expressions over bytes, with intersection, difference and recursion.
 *
 * A rule is a term, and so is what is left of it after some text: its derivative (Brzozowski,
 * 1964). Equal terms share one number, so the derivatives form an automaton that is built only as
 * far as it is visited. Every term but ISB_NOTHING matches some text, so there are no dead ends.
 *
 * The first failure is remembered, and all results are ISB_NOTHING from then on. */
#ifndef ISB_GRAMMAR_TERMS_H
#define ISB_GRAMMAR_TERMS_H

#include "base/memory.h"

typedef uint32_t isb_term;

enum {
    ISB_NOTHING, /* matches no text */
    ISB_EMPTY,   /* matches only the empty text */
    ISB_FIRST_BYTE_TERM,
    ISB_SET_WORDS = 8,
    /* A special token is this byte, which UTF-8 never uses, and then three bytes of its id. */
    ISB_SPECIAL_MARK = 0xFF,
    ISB_SPECIAL_BYTES = 4,
    ISB_DISTINCT_WORDS = 7,
    ISB_DISTINCT_TERMS = 5, /* the first of those */
};

#define ISB_UNBOUNDED UINT32_MAX

typedef struct isb_byte_set {
    uint32_t words[ISB_SET_WORDS];
} isb_byte_set;

static inline bool isb_has_bit(const uint32_t *words, uint32_t index)
{
    return words[index / 32] >> index % 32 & 1;
}

static inline void isb_set_bit(uint32_t *words, uint32_t index)
{
    words[index / 32] |= 1U << index % 32;
}

typedef enum isb_term_kind {
    ISB_TERM_CONSTANT,
    ISB_TERM_BYTES,    /* one byte of the set in the words from `a` */
    ISB_TERM_UNION,    /* any of the `b` terms in the words from `a` */
    ISB_TERM_CONCAT,   /* `a`, then `b` */
    ISB_TERM_REPEAT,   /* `a`, from `b` to `c` times */
    ISB_TERM_BOTH,     /* `a` and `b`, of which neither holds a call */
    ISB_TERM_EXCEPT,   /* `a` and not `b`, likewise */
    ISB_TERM_CALL,     /* bodies[a] */
    ISB_TERM_MULTIPLE, /* digits, and points, that bring the remainder `b` to a multiple of `a` */
    ISB_TERM_DISTINCT, /* items that all differ, as the words from `a` say. It holds no call */
} isb_term_kind;

typedef struct isb_term_node {
    uint8_t kind;
    bool nullable; /* it matches the empty text */
    bool finite;   /* it is known to match only finitely many texts */
    uint32_t a, b, c;
    uint32_t hash;
} isb_term_node;

/* What has been worked out about a term. All start at 0. */
typedef struct isb_term_notes {
    uint32_t first_edge;
    uint32_t search; /* the last search that met it */
    uint16_t state;  /* its row in a matcher's table */
    uint8_t liveness;
    uint8_t reach;
} isb_term_notes;

/* Each of these bytes leads from one term to `to`. */
typedef struct isb_edge {
    isb_byte_set bytes;
    isb_term to;
    uint32_t next : 31;
    uint32_t remembers : 1;
} isb_edge;

/* A store of terms. It may extend a finished one, which any number of threads can share. */
typedef struct isb_terms {
    const struct isb_terms *base;
    const isb_term_node *base_nodes;
    const uint32_t *base_words;
    uint32_t n_base;
    isb_term_notes *base_notes;

    isb_term_node *nodes;
    isb_term_notes *notes;
    uint32_t *words;
    isb_term *bodies, *stack, *table;
    isb_edge *edges;
    size_t n_nodes, n_words, n_bodies, n_stack, n_edges, table_size;
    size_t nodes_room, notes_room, words_room, bodies_room, stack_room, edges_room;

    int64_t work_left; /* counts steps and not time, so that what fails always fails */
    int32_t depth;
    uint32_t n_searches;
    bool has_distinct;
    bool remembers;    /* whether derivatives now keep the text of distinct items */
    isb_status status; /* ISB_UNSUPPORTED past a limit */
} isb_terms;

/* `base` may be NULL. Release it whatever its status. */
void isb_terms_init(isb_terms *terms, const isb_terms *base, int64_t work);
void isb_terms_release(isb_terms *terms);

/* These three give whether all is still well. */
bool isb_terms_spend(isb_terms *terms, size_t work);
bool isb_terms_descend(isb_terms *terms); /* guards the stack: lower `depth` after a success */

static inline bool isb_terms_check(isb_terms *terms, bool was_allocated)
{
    if (!was_allocated && terms->status == ISB_OK)
        terms->status = ISB_NO_MEMORY;
    return was_allocated && terms->status == ISB_OK;
}

/* These three pointers last until a term is made. */
static inline const isb_term_node *isb_node_of(const isb_terms *terms, isb_term term)
{
    return term < terms->n_base ? &terms->base_nodes[term] : &terms->nodes[term - terms->n_base];
}

static inline isb_term_notes *isb_notes_of(const isb_terms *terms, isb_term term)
{
    return term < terms->n_base ? &terms->base_notes[term] : &terms->notes[term - terms->n_base];
}

static inline const uint32_t *isb_words_of(const isb_terms *terms, isb_term term)
{
    return (term < terms->n_base ? terms->base_words : terms->words) + isb_node_of(terms, term)->a;
}

static inline bool isb_is_nullable(const isb_terms *terms, isb_term term)
{
    return isb_node_of(terms, term)->nullable;
}

static inline isb_term isb_body_of(const isb_terms *terms, isb_term call)
{
    return (terms->base ? terms->base : terms)->bodies[isb_node_of(terms, call)->a];
}

/* ---- Making terms (terms.c) ------------------------------------------------------------------ */

static inline isb_term isb_byte(int byte)
{
    return ISB_FIRST_BYTE_TERM + (uint8_t)byte;
}

isb_term isb_bytes(isb_terms *terms, isb_byte_set set);
isb_term isb_byte_range(isb_terms *terms, int first, int last);
isb_term isb_literal(isb_terms *terms, isb_string text);
isb_term isb_concat(isb_terms *terms, isb_term first, isb_term second);
isb_term isb_either(isb_terms *terms, isb_term one, isb_term other);
isb_term isb_repeat(isb_terms *terms, isb_term term, uint32_t least, uint32_t most);
isb_term isb_multiple(isb_terms *terms, uint32_t divisor, uint32_t remainder);

static inline isb_term isb_optional(isb_terms *terms, isb_term term)
{
    return isb_either(terms, ISB_EMPTY, term);
}

static inline isb_term isb_star(isb_terms *terms, isb_term term)
{
    return isb_repeat(terms, term, 0, ISB_UNBOUNDED);
}

isb_term isb_sequence_of(isb_terms *terms, const isb_term *parts, size_t n_parts);
#define ISB_SEQUENCE(terms, ...)                        \
    isb_sequence_of((terms), (isb_term[]){__VA_ARGS__}, \
                    sizeof((isb_term[]){__VA_ARGS__}) / sizeof(isb_term))

/* For a union of many: note n_stack, push each, and then unite those from there on. */
void isb_push(isb_terms *terms, isb_term term);
isb_term isb_unite(isb_terms *terms, size_t first);

/* A term that stands for one that is yet to be made, which may hold it. */
isb_term isb_call(isb_terms *terms, bool nullable);
void isb_define(isb_terms *terms, isb_term call, isb_term body);

/* A BOTH or an EXCEPT, which may match nothing. For derive.c and copy.c. */
isb_term isb_unchecked(isb_terms *terms, isb_term_kind kind, isb_term one, isb_term other);

/* For distinct.c and copy.c. */
isb_term isb_distinct_of(isb_terms *terms, const uint32_t words[ISB_DISTINCT_WORDS], bool nullable);

/* ---- Derivatives (derive.c) ------------------------------------------------------------------ */

isb_term isb_both(isb_terms *terms, isb_term one, isb_term other);
isb_term isb_except(isb_terms *terms, isb_term term, isb_term unwanted);

/* What is left of `term` after `byte`. It keeps in `same` only bytes that leave just that. */
isb_term isb_derive(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same);
isb_term isb_derive_text(isb_terms *terms, isb_term term, isb_string text);

static inline bool isb_matches(isb_terms *terms, isb_term term, isb_string text)
{
    return isb_is_nullable(terms, isb_derive_text(terms, term, text));
}

static inline isb_byte_set isb_all_bytes(void)
{
    return (isb_byte_set){{~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U}};
}

/* To visit each edge of a term once. Gives the lowest byte of the set, or -1. */
int isb_lowest_byte(const isb_byte_set *set);
void isb_remove_bytes(isb_byte_set *set, const isb_byte_set *unwanted);

/* The same language, with the part that is matched first as the first part of a concatenation. */
isb_term isb_unfold(isb_terms *terms, isb_term term);

/* ---- Lists without repeats (distinct.c) ------------------------------------------------------ */

/* One text of `item` or more, no two the same, with `comma` between them. */
isb_term isb_distinct(isb_terms *terms, isb_term item, isb_term comma, uint32_t least,
                      uint32_t most);
isb_term isb_derive_distinct(isb_terms *terms, isb_term term, uint8_t byte, isb_byte_set *same);

/* ---- Copying (copy.c) ------------------------------------------------------------------------ */

/* Copies into a new store, with the same base, only what the roots need, and renumbers them.
 * Recursion that can never end becomes ISB_NOTHING. */
void isb_terms_copy(isb_terms *to, const isb_terms *from, isb_term *roots, size_t n_roots);

#endif
