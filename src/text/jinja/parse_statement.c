/* Text, {{ output }} and {% tags %}. */
#include "text/jinja/parser.h"

static isb_node *parse_statements(isb_parser *parser);

/* From the "%}" of an opening tag to the name in the next tag that is not the body's own. */
static isb_node *parse_body(isb_parser *parser)
{
    isb_parser_expect(parser, "%}");
    return parse_statements(parser);
}

static isb_node *parse_if(isb_parser *parser)
{
    isb_node *first = NULL;
    isb_node **link = &first;
    do {
        isb_node *branch = isb_parser_node(parser, ISB_NODE_IF, isb_parse_tuple(parser), NULL);
        branch->parts[1] = parse_body(parser);
        *link = branch;
        link = &branch->parts[2];
    } while (isb_parser_accept(parser, "elif"));
    if (isb_parser_accept(parser, "else"))
        *link = parse_body(parser);
    isb_parser_expect(parser, "endif");
    return first;
}

static isb_node *parse_target(isb_parser *parser)
{
    isb_node *last = isb_parse_postfix(parser);
    if (!isb_parser_at(parser, ","))
        return last;
    isb_node *tuple = isb_parser_node(parser, ISB_NODE_COLLECTION, last, NULL);
    for (; isb_parser_accept(parser, ","); last = last->next)
        last->next = isb_parse_postfix(parser);
    return tuple;
}

static isb_node *parse_for(isb_parser *parser)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_FOR, parse_target(parser), NULL);
    isb_parser_expect(parser, "in");
    node->parts[1] = isb_parse_or(parser);
    if (isb_parser_accept(parser, "if"))
        node->parts[2] = isb_parse_expression(parser);
    node->parts[3] = parse_body(parser);
    if (isb_parser_accept(parser, "else"))
        node->parts[4] = parse_body(parser);
    isb_parser_expect(parser, "endfor");
    return node;
}

/* Any filters, then a body up to `end`, whose output goes through them. */
static isb_node *parse_capture(isb_parser *parser, bool starts_with_filter, const char *end)
{
    isb_node *capture = isb_parser_node(parser, ISB_NODE_CAPTURE, NULL, NULL);
    isb_node *node = starts_with_filter ? isb_parse_filter(parser, capture) : capture;
    while (isb_parser_accept(parser, "|"))
        node = isb_parse_filter(parser, node);
    capture->parts[0] = parse_body(parser);
    isb_parser_expect(parser, end);
    return node;
}

static isb_node *parse_set(isb_parser *parser)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_SET, parse_target(parser), NULL);
    node->parts[1] = isb_parser_accept(parser, "=") ? isb_parse_tuple(parser)
                                                    : parse_capture(parser, false, "endset");
    return node;
}

static isb_node *parse_macro(isb_parser *parser)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_MACRO, NULL, NULL);
    node->name = isb_parser_expect_name(parser);
    isb_parser_expect(parser, "(");
    for (isb_node **link = node->parts; isb_parser_more(parser, ")", link == node->parts);) {
        isb_node *parameter = isb_parser_node(parser, ISB_NODE_VARIABLE, NULL, NULL);
        parameter->name = isb_parser_expect_name(parser);
        if (isb_parser_accept(parser, "="))
            parameter->parts[0] = isb_parse_expression(parser);
        *link = parameter;
        link = &parameter->next;
    }
    node->parts[1] = parse_body(parser);
    isb_parser_expect(parser, "endmacro");
    return node;
}

static isb_node *output(isb_parser *parser, isb_node *expression)
{
    return isb_parser_node(parser, ISB_NODE_OUTPUT, expression, NULL);
}

/* After "{%". NULL for a tag that ends or divides the enclosing one. */
static isb_node *parse_tag(isb_parser *parser)
{
    if (isb_parser_accept(parser, "if"))
        return parse_if(parser);
    if (isb_parser_accept(parser, "for"))
        return parse_for(parser);
    if (isb_parser_accept(parser, "set"))
        return parse_set(parser);
    if (isb_parser_accept(parser, "macro"))
        return parse_macro(parser);
    if (isb_parser_accept(parser, "filter"))
        return output(parser, parse_capture(parser, true, "endfilter"));
    if (isb_parser_accept(parser, "generation")) /* transformers marks the assistant's text so */
        return output(parser, parse_capture(parser, false, "endgeneration"));
    if (isb_parser_accept(parser, "break"))
        return isb_parser_node(parser, ISB_NODE_BREAK, NULL, NULL);
    if (isb_parser_accept(parser, "continue"))
        return isb_parser_node(parser, ISB_NODE_CONTINUE, NULL, NULL);
    isb_chars name = parser->current.text;
    if (parser->current.kind != ISB_LEXEME_NAME)
        isb_parser_refuse(parser, "the name of a tag");
    else if (!isb_chars_has_ascii_at(name, 0, "end") && !isb_chars_has_ascii_at(name, 0, "el"))
        isb_jinja_fail(parser->jinja, ISB_UNSUPPORTED, "the tag '%s' is not supported",
                       isb_chars_encode(parser->jinja, name));
    return NULL;
}

static isb_node *parse_statement(isb_parser *parser)
{
    isb_node *node = NULL;
    if (isb_parser_accept(parser, "{{")) {
        node = output(parser, isb_parse_tuple(parser));
        isb_parser_expect(parser, "}}");
    } else if (isb_parser_accept(parser, "{%")) {
        node = parse_tag(parser);
        if (node)
            isb_parser_expect(parser, "%}");
    } else if (parser->current.kind == ISB_LEXEME_TEXT) {
        isb_node *text = isb_parser_node(parser, ISB_NODE_LITERAL, NULL, NULL);
        text->value = isb_text(parser->current.text);
        node = output(parser, text);
        isb_parser_advance(parser);
    }
    return node;
}

static isb_node *parse_statements(isb_parser *parser)
{
    isb_node *first = NULL;
    if (!isb_jinja_enter(parser->jinja))
        return first;
    for (isb_node **link = &first; parser->jinja->status == ISB_OK; link = &(*link)->next) {
        *link = parse_statement(parser);
        if (!*link)
            break;
    }
    isb_jinja_leave(parser->jinja);
    return first;
}

const isb_node *isb_jinja_parse(isb_jinja *jinja, isb_chars source)
{
    isb_parser parser = {.jinja = jinja, .lexer = isb_lexer_start(jinja, source)};
    isb_parser_advance(&parser);
    isb_parser_advance(&parser);
    const isb_node *statements = parse_statements(&parser);
    if (parser.current.kind != ISB_LEXEME_END)
        isb_parser_refuse(&parser, "the end of the template");
    return jinja->status == ISB_OK ? statements : NULL;
}
