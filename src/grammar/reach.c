#include "grammar/reach.h"

#include "grammar/token_index.h"

enum {
    MAX_MET = 96,
    MAX_NESTING = 16,
    /* In a term's notes: 0 is unknown, this is no bound, and the rest are one above the count. */
    NOTED_UNBOUNDED = 255,
    NOTED_ONE_CHARACTER = 254, /* any plain character matches it, and nothing can follow */
};

typedef struct met_terms {
    isb_term terms[MAX_MET];
    size_t n;
} met_terms;

/* Adds what is left of `term` after each text of `character`. False if any of them is refused. */
static bool meet_successors(isb_terms *terms, isb_term term, isb_term character, met_terms *met)
{
    if (!term)
        return false;
    if (character == ISB_EMPTY) {
        for (size_t i = 0; i < met->n; i++)
            if (met->terms[i] == term)
                return true;
        if (met->n == MAX_MET)
            return false;
        met->terms[met->n++] = term;
        return true;
    }
    isb_byte_set left = isb_all_bytes();
    for (int byte; (byte = isb_lowest_byte(&left)) >= 0;) {
        isb_byte_set same = isb_all_bytes();
        isb_term rest = isb_derive(terms, character, (uint8_t)byte, &same);
        if (rest &&
            !meet_successors(terms, isb_derive(terms, term, (uint8_t)byte, &same), rest, met))
            return false;
        isb_remove_bytes(&left, &same);
    }
    return true;
}

/* Tries all plain texts, a character at a time. */
static uint8_t explore(isb_terms *terms, isb_term term, isb_term plain)
{
    met_terms met = {{term}, 1};
    size_t next = 0;
    for (int count = 0; count < ISB_SHORT_CHARACTERS; count++) {
        for (size_t end = met.n; next < end; next++)
            if (!meet_successors(terms, met.terms[next], plain, &met))
                return (uint8_t)(count + 1);
        if (next == met.n)
            return NOTED_UNBOUNDED;
        if (met.n == 2 && count == 0 && met.terms[1] == ISB_EMPTY)
            return NOTED_ONE_CHARACTER;
    }
    return ISB_SHORT_CHARACTERS + 1;
}

static uint8_t explore_once(isb_terms *terms, isb_term term, isb_term plain)
{
    if (!isb_notes_of(terms, term)->reach) {
        uint8_t noted = explore(terms, term, plain);
        isb_notes_of(terms, term)->reach = noted;
    }
    return isb_notes_of(terms, term)->reach;
}

static bool may_start_plain(isb_terms *terms, isb_term term, isb_term plain)
{
    isb_byte_set left = isb_all_bytes();
    for (int byte; (byte = isb_lowest_byte(&left)) >= 0;) {
        isb_byte_set same = isb_all_bytes();
        if (isb_derive(terms, term, (uint8_t)byte, &same) &&
            isb_derive(terms, plain, (uint8_t)byte, &same))
            return true;
        isb_remove_bytes(&left, &same);
    }
    return false;
}

static isb_reach find_reach(isb_terms *terms, isb_term term, isb_term plain, int nesting)
{
    isb_term_node node = *isb_node_of(terms, term);
    isb_reach reach = {0, false};
    if (nesting++ == MAX_NESTING || !isb_terms_spend(terms, 1))
        return reach;
    if (node.kind == ISB_TERM_REPEAT && explore_once(terms, node.a, plain) == NOTED_ONE_CHARACTER)
        return (isb_reach){node.c, node.c != ISB_UNBOUNDED};
    if (node.kind == ISB_TERM_DISTINCT) /* its first word is what is left of the item */
        return (isb_reach){
            find_reach(terms, isb_words_of(terms, term)[0], plain, nesting).n_characters, false};
    if (node.kind == ISB_TERM_CONCAT) {
        reach = find_reach(terms, node.a, plain, nesting);
        if (reach.n_characters == 0 && isb_is_nullable(terms, node.a))
            return (isb_reach){find_reach(terms, node.b, plain, nesting).n_characters, false};
        reach.is_exact = reach.is_exact && !may_start_plain(terms, node.b, plain);
        return reach;
    }
    for (uint32_t i = 0; node.kind == ISB_TERM_UNION && i < ISB_MIN(node.b, MAX_MET); i++) {
        isb_reach part = find_reach(terms, isb_words_of(terms, term)[i], plain, nesting);
        reach.n_characters = ISB_MAX(reach.n_characters, part.n_characters);
    }
    if (node.kind != ISB_TERM_BOTH && node.kind != ISB_TERM_EXCEPT)
        return reach;
    /* Such as any key but the listed ones: no finite set of texts can block a start. */
    if (node.kind == ISB_TERM_EXCEPT && isb_node_of(terms, node.b)->finite &&
        find_reach(terms, node.a, plain, nesting).n_characters == ISB_UNBOUNDED)
        return (isb_reach){ISB_UNBOUNDED, false};
    uint8_t noted = explore_once(terms, term, plain);
    reach.n_characters = noted == NOTED_UNBOUNDED       ? ISB_UNBOUNDED
                         : noted == NOTED_ONE_CHARACTER ? 1
                                                        : noted - 1U;
    return reach;
}

isb_reach isb_reach_of(isb_terms *terms, isb_term term, isb_term plain)
{
    return find_reach(terms, term, plain, 0);
}
