/* What the parsers of statements and of expressions share. */
#ifndef ISB_JINJA_PARSER_H
#define ISB_JINJA_PARSER_H

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

typedef struct isb_parser {
    isb_jinja *jinja;
    isb_lexer lexer;
    isb_lexeme current, following;
    isb_node spare; /* stands in for nodes after a failure, so that none is ever NULL */
} isb_parser;

void isb_parser_advance(isb_parser *parser);

/* `word` is a name or a symbol. */
bool isb_parser_at(const isb_parser *parser, const char *word);
bool isb_parser_accept(isb_parser *parser, const char *word);
void isb_parser_expect(isb_parser *parser, const char *word);
isb_chars isb_parser_expect_name(isb_parser *parser);

/* Fails with "expected <wanted>", and what stands there instead. */
void isb_parser_refuse(isb_parser *parser, const char *wanted);

/* In a list that `closer` ends: takes the comma or the closer, and says if an item follows. */
bool isb_parser_more(isb_parser *parser, const char *closer, bool is_first);

isb_node *isb_parser_node(isb_parser *parser, isb_node_kind kind, isb_node *first,
                          isb_node *second);

/* From the loosest binding to the tightest: "a, b", "a if b else c", "a or b" and "a.b". */
isb_node *isb_parse_tuple(isb_parser *parser);
isb_node *isb_parse_expression(isb_parser *parser);
isb_node *isb_parse_or(isb_parser *parser);
isb_node *isb_parse_postfix(isb_parser *parser);

/* A filter's name and arguments. */
isb_node *isb_parse_filter(isb_parser *parser, isb_node *subject);

#endif
