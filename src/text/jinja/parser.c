#include "text/jinja/parser.h"

#include <stdio.h>

void isb_parser_advance(isb_parser *parser)
{
    parser->current = parser->following;
    parser->following = isb_lexer_next(&parser->lexer);
    parser->jinja->line = parser->current.line;
}

bool isb_parser_at(const isb_parser *parser, const char *word)
{
    isb_lexeme_kind kind = parser->current.kind;
    return parser->jinja->status == ISB_OK &&
           (kind == ISB_LEXEME_NAME || kind == ISB_LEXEME_SYMBOL) &&
           isb_chars_is(parser->current.text, word);
}

bool isb_parser_accept(isb_parser *parser, const char *word)
{
    if (!isb_parser_at(parser, word))
        return false;
    isb_parser_advance(parser);
    return true;
}

void isb_parser_refuse(isb_parser *parser, const char *wanted)
{
    if (parser->current.kind == ISB_LEXEME_END)
        isb_jinja_fail(parser->jinja, ISB_DAMAGED, "expected %s, but the template ends", wanted);
    else
        isb_jinja_fail(parser->jinja, ISB_DAMAGED, "expected %s, not '%.40s'", wanted,
                       isb_chars_encode(parser->jinja, parser->current.text));
}

void isb_parser_expect(isb_parser *parser, const char *word)
{
    if (isb_parser_accept(parser, word))
        return;
    char quoted[32];
    snprintf(quoted, sizeof quoted, "'%s'", word);
    isb_parser_refuse(parser, quoted);
}

isb_chars isb_parser_expect_name(isb_parser *parser)
{
    isb_chars name = parser->current.text;
    if (parser->current.kind != ISB_LEXEME_NAME)
        isb_parser_refuse(parser, "a name");
    isb_parser_advance(parser);
    return name;
}

bool isb_parser_more(isb_parser *parser, const char *closer, bool is_first)
{
    if (is_first || isb_parser_accept(parser, ","))
        return !isb_parser_accept(parser, closer) && parser->jinja->status == ISB_OK;
    isb_parser_expect(parser, closer);
    return false;
}

isb_node *isb_parser_node(isb_parser *parser, isb_node_kind kind, isb_node *first, isb_node *second)
{
    isb_node *node = isb_jinja_allocate(parser->jinja, sizeof *node);
    if (!node)
        return &parser->spare;
    *node = (isb_node){.kind = kind, .line = parser->current.line, .parts = {first, second}};
    return node;
}
