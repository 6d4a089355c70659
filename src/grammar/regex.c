/* Regular expressions. A part without anchors or lookahead becomes a term as it is read. The others
 * form a tree, which is turned into a term from the end of the text backwards. */
#include "grammar/regex.h"

#include "base/buffer.h"

#include <stdlib.h>

enum {
    MAX_COUNT = 1000 * 1000 * 1000,
    MAX_UNROLLED = 64,
    QUOTED_BYTES = 200,
};

typedef enum node_kind {
    PLAIN,
    SEQUENCE,
    CHOICE,
    OPTIONAL,
    START,
    END,
    AHEAD,
    NOT_AHEAD,
} node_kind;

/* Also of a place: whether text comes before it. */
typedef enum takes_text {
    NEVER,
    MAYBE,
    ALWAYS,
} takes_text;

typedef struct isb_regex_node {
    node_kind kind;
    takes_text takes;
    isb_term terms[2];      /* of a PLAIN one, in each reading */
    uint32_t first, second; /* the parts of the others, in the parser's list */
} node;

void isb_regex_refuse(isb_regex_parser *parser, const char *what, const char *fault)
{
    isb_refuse(parser->compiler, "pattern \"%.*s\": %s %s",
               (int)ISB_MIN(parser->pattern.n_bytes, QUOTED_BYTES), parser->pattern.text, what,
               fault);
}

bool isb_regex_take(isb_regex_parser *parser, const char *text)
{
    size_t n_bytes = strlen(text);
    bool is_next = n_bytes <= parser->pattern.n_bytes - parser->at &&
                   memcmp(parser->pattern.text + parser->at, text, n_bytes) == 0;
    parser->at += is_next ? n_bytes : 0;
    return is_next;
}

/* -1 at the end, and after a failure. */
static int peek(const isb_regex_parser *parser)
{
    return parser->at < parser->pattern.n_bytes && parser->terms->status == ISB_OK
               ? (uint8_t)parser->pattern.text[parser->at]
               : -1;
}

static uint32_t keep(isb_regex_parser *parser, node part)
{
    if (!isb_terms_spend(parser->terms, 4) ||
        !isb_terms_check(parser->terms,
                         ISB_GROW(parser->nodes, parser->nodes_room, parser->n_nodes + 1)))
        return 0;
    parser->nodes[parser->n_nodes] = part;
    return (uint32_t)parser->n_nodes++;
}

static node plain(const isb_regex_parser *parser, isb_term narrow, isb_term wide)
{
    takes_text takes = isb_is_nullable(parser->terms, wide) ? MAYBE : ALWAYS;
    return (node){PLAIN, wide == ISB_EMPTY ? NEVER : takes, {narrow, wide}, 0, 0};
}

static node join(isb_regex_parser *parser, node_kind kind, node a, node b)
{
    isb_term (*combine)(isb_terms *, isb_term, isb_term) = kind == CHOICE ? isb_either : isb_concat;
    if (a.kind == PLAIN && b.kind == PLAIN)
        return plain(parser, combine(parser->terms, a.terms[0], b.terms[0]),
                     combine(parser->terms, a.terms[1], b.terms[1]));
    takes_text takes = kind == CHOICE && a.takes != b.takes ? MAYBE : ISB_MAX(a.takes, b.takes);
    return (node){kind, takes, .first = keep(parser, a), .second = keep(parser, b)};
}

static node repeat(isb_regex_parser *parser, node part, uint32_t least, uint32_t most)
{
    if (part.kind == PLAIN)
        return plain(parser, isb_repeat(parser->terms, part.terms[0], least, most),
                     isb_repeat(parser->terms, part.terms[1], least, most));
    node rest = plain(parser, ISB_EMPTY, ISB_EMPTY);
    if (most > MAX_UNROLLED) {
        isb_regex_refuse(parser, "an anchor or a lookahead inside a loop", "is not supported");
        return rest;
    }
    for (uint32_t i = most; i-- > 0;) {
        rest = join(parser, SEQUENCE, part, rest);
        if (i >= least)
            rest = (node){OPTIONAL, ISB_MIN(rest.takes, MAYBE), .first = keep(parser, rest)};
    }
    return rest;
}

static bool read_count(isb_regex_parser *parser, uint32_t *count)
{
    size_t start = parser->at;
    uint64_t value = 0;
    for (; peek(parser) >= '0' && peek(parser) <= '9'; parser->at++)
        value = ISB_MIN(10 * value + (uint64_t)peek(parser) - '0', MAX_COUNT);
    if (parser->at > start)
        *count = (uint32_t)value;
    return parser->at > start;
}

/* A brace that begins no count is an ordinary character. */
static bool read_quantifier(isb_regex_parser *parser, uint32_t *least, uint32_t *most)
{
    size_t start = parser->at;
    *least = peek(parser) == '+';
    *most = peek(parser) == '?' ? 1 : ISB_UNBOUNDED;
    if (isb_regex_take(parser, "*") || isb_regex_take(parser, "+") || isb_regex_take(parser, "?"))
        return true;
    if (!isb_regex_take(parser, "{"))
        return false;
    bool has_least = read_count(parser, least);
    bool has_comma = isb_regex_take(parser, ",");
    if (has_comma)
        read_count(parser, most);
    else
        *most = *least;
    if (!(has_least || has_comma) || !isb_regex_take(parser, "}")) {
        parser->at = start;
        return false;
    }
    if (!has_least || *least > *most)
        isb_regex_refuse(parser, "a count", "must be {n}, {n,} or {n,m} with n up to m");
    return true;
}

static node read_choice(isb_regex_parser *parser);

static node read_group(isb_regex_parser *parser)
{
    node_kind kind = isb_regex_take(parser, "?=")   ? AHEAD
                     : isb_regex_take(parser, "?!") ? NOT_AHEAD
                                                    : PLAIN;
    if (kind == PLAIN && !isb_regex_take(parser, "?:")) {
        if (isb_regex_take(parser, "?<=") || isb_regex_take(parser, "?<!"))
            isb_regex_refuse(parser, "lookbehind", "is not supported");
        else if (isb_regex_take(parser, "?<") || isb_regex_take(parser, "?P<"))
            while (peek(parser) >= 0 && !isb_regex_take(parser, ">"))
                parser->at++;
        else if (peek(parser) == '?')
            isb_regex_refuse(parser, "a flag or an extension after (?", "is not supported");
    }
    node inside = read_choice(parser);
    if (!isb_regex_take(parser, ")"))
        isb_regex_refuse(parser, "a group", "is not closed");
    return kind == PLAIN ? inside : (node){kind, NEVER, .first = keep(parser, inside)};
}

static node read_atom(isb_regex_parser *parser)
{
    uint32_t unused = 0;
    if (read_quantifier(parser, &unused, &(uint32_t){0}))
        isb_regex_refuse(parser, "a quantifier", "has nothing to repeat");
    if (isb_regex_take(parser, "^") || isb_regex_take(parser, "\\A")) {
        parser->has_start = true;
        return (node){START, .takes = NEVER};
    }
    if (isb_regex_take(parser, "$") || isb_regex_take(parser, "\\Z") ||
        isb_regex_take(parser, "\\z"))
        return (node){END, .takes = NEVER};
    if (isb_regex_take(parser, "("))
        return read_group(parser);
    isb_term terms[2];
    isb_regex_characters(parser, terms);
    return plain(parser, terms[0], terms[1]);
}

static node read_sequence(isb_regex_parser *parser)
{
    node *parts = NULL;
    size_t n_parts = 0;
    size_t room = 0;
    while (peek(parser) >= 0 && peek(parser) != '|' && peek(parser) != ')') {
        node part = read_atom(parser);
        uint32_t least = 0;
        uint32_t most = 0;
        if (read_quantifier(parser, &least, &most)) {
            part = repeat(parser, part, least, most);
            isb_regex_take(parser, "?"); /* laziness changes no match */
        }
        if (isb_terms_check(parser->terms, ISB_GROW(parts, room, n_parts + 1)))
            parts[n_parts++] = part;
    }
    node whole = plain(parser, ISB_EMPTY, ISB_EMPTY);
    while (n_parts > 0) {
        node run = parts[--n_parts];
        while (n_parts > 0 && run.kind == PLAIN && parts[n_parts - 1].kind == PLAIN)
            run = join(parser, SEQUENCE, parts[--n_parts], run);
        whole = join(parser, SEQUENCE, run, whole);
    }
    free(parts);
    return whole;
}

/* Joins the alternatives in pairs, so that a long list costs n log n. */
static node read_alternatives(isb_regex_parser *parser, int n_doublings)
{
    node choice = read_sequence(parser);
    for (int i = 0;
         i < n_doublings && parser->terms->status == ISB_OK && isb_regex_take(parser, "|"); i++)
        choice = join(parser, CHOICE, choice, read_alternatives(parser, i));
    return choice;
}

static node read_choice(isb_regex_parser *parser)
{
    if (!isb_terms_descend(parser->terms))
        return plain(parser, ISB_NOTHING, ISB_NOTHING);
    node choice = read_alternatives(parser, 64);
    parser->terms->depth--;
    return choice;
}

typedef struct place {
    takes_text before;
    isb_reading reading;
    isb_term any_text;
} place;

static isb_term lower(isb_regex_parser *parser, node part, isb_term rest, place at);

static isb_term lower_part(isb_regex_parser *parser, uint32_t index, isb_term rest, place at)
{
    if (!isb_terms_descend(parser->terms))
        return ISB_NOTHING;
    isb_term term = lower(parser, parser->nodes[index], rest, at);
    parser->terms->depth--;
    return term;
}

/* The term for `part` and then `rest`, which runs to the end of the text. */
static isb_term lower(isb_regex_parser *parser, node part, isb_term rest, place at)
{
    isb_terms *terms = parser->terms;
    place next = at;
    if (terms->status != ISB_OK)
        return ISB_NOTHING;
    switch (part.kind) {
    case PLAIN:
        return isb_concat(terms, part.terms[at.reading], rest);
    case SEQUENCE:
        next.before = ISB_MAX(at.before, parser->nodes[part.first].takes);
        return lower_part(parser, part.first, lower_part(parser, part.second, rest, next), at);
    case CHOICE:
        return isb_either(terms, lower_part(parser, part.first, rest, at),
                          lower_part(parser, part.second, rest, at));
    case OPTIONAL:
        return isb_either(terms, lower_part(parser, part.first, rest, at), rest);
    case START:
        if (at.before == MAYBE)
            isb_regex_refuse(parser, "^ after what may be empty", "is not supported");
        return at.before == NEVER ? rest : ISB_NOTHING;
    case END: /* Python's also matches before a last line end */
        return isb_both(
            terms, rest,
            isb_optional(terms, at.reading == ISB_WIDE
                                    ? isb_spelled(terms, isb_string_of("\n"), parser->spelling)
                                    : ISB_NOTHING));
    case AHEAD:
        return isb_both(terms, rest, lower_part(parser, part.first, at.any_text, at));
    default:
        next.reading = !at.reading;
        return isb_except(terms, rest, lower_part(parser, part.first, at.any_text, next));
    }
}

static isb_term compile(isb_regex_parser *parser, isb_pattern_use use)
{
    isb_terms *terms = parser->terms;
    parser->nodes = calloc(parser->nodes_room = 1, sizeof *parser->nodes);
    if (!isb_terms_check(terms, parser->nodes != NULL))
        return ISB_NOTHING;
    node whole = read_choice(parser);
    if (peek(parser) >= 0)
        isb_regex_refuse(parser, "a )", "closes no group");
    isb_term character = isb_any_character(terms, use.spelling);
    isb_term any_text = isb_star(terms, character);
    isb_term from_start = lower(parser, whole, use.searches ? any_text : ISB_EMPTY,
                                (place){NEVER, use.reading, any_text});
    if (!use.searches)
        return from_start;
    if (!parser->has_start)
        return isb_concat(terms, any_text, from_start);
    isb_term later = lower(parser, whole, any_text, (place){ALWAYS, use.reading, any_text});
    return isb_either(terms, from_start, ISB_SEQUENCE(terms, character, any_text, later));
}

isb_term isb_pattern(isb_compiler *compiler, isb_string pattern, isb_pattern_use use)
{
    isb_buffer key = {0};
    isb_buffer_append(&key, &use, sizeof use);
    isb_buffer_append(&key, pattern.text, pattern.n_bytes);
    isb_term term = ISB_NOTHING;
    if (isb_terms_check(compiler->terms, !key.failed) &&
        isb_terms_spend(compiler->terms, 1 + pattern.n_bytes / 16)) {
        json_t *known = json_object_getn(compiler->patterns, key.bytes, key.n_bytes);
        isb_regex_parser parser = {compiler, compiler->terms, pattern, .spelling = use.spelling};
        term = known ? (isb_term)json_integer_value(known) : compile(&parser, use);
        free(parser.nodes);
        isb_terms_check(compiler->terms, known || json_object_setn_new_nocheck(
                                                      compiler->patterns, key.bytes, key.n_bytes,
                                                      json_integer(term)) == 0);
    }
    free(key.bytes);
    return term;
}
