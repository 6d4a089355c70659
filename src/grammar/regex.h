/* Inside the parser of regular expressions. */
#ifndef ISB_GRAMMAR_REGEX_H
#define ISB_GRAMMAR_REGEX_H

#include "grammar/compiler.h"

typedef struct isb_regex_parser {
    isb_compiler *compiler;
    isb_terms *terms;
    isb_string pattern;
    size_t at;
    isb_spelling spelling;
    bool has_start; /* a ^ */

    struct isb_regex_node *nodes;
    size_t n_nodes, nodes_room;
} isb_regex_parser;

/* Refuses the pattern, as "`what` `fault`". */
void isb_regex_refuse(isb_regex_parser *parser, const char *what, const char *fault);

/* Moves past `text` if that comes next. */
bool isb_regex_take(isb_regex_parser *parser, const char *text);

/* Reads a character, a dot, an escape or a class, and gives its term in each isb_reading. */
void isb_regex_characters(isb_regex_parser *parser, isb_term out[2]);

#endif
