/* Expressions, by recursive descent in Jinja's order of precedence. */
#include "text/jinja/parser.h"

static isb_node *literal(isb_parser *parser, isb_value value)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_LITERAL, NULL, NULL);
    node->value = value;
    return node;
}

static isb_node *operation(isb_parser *parser, const char *symbol, isb_node *left, isb_node *right)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_OPERATOR, left, right);
    node->symbol = symbol;
    return node;
}

static isb_node *named(isb_parser *parser, isb_node_kind kind, isb_node *subject)
{
    isb_node *node = isb_parser_node(parser, kind, subject, NULL);
    node->name = isb_parser_expect_name(parser);
    return node;
}

static bool is_followed_by(const isb_parser *parser, const char *word)
{
    return parser->following.kind != ISB_LEXEME_LITERAL &&
           isb_chars_is(parser->following.text, word);
}

static isb_node *parse_collection(isb_parser *parser, isb_kind kind, const char *closer)
{
    isb_node *node = isb_parser_node(parser, ISB_NODE_COLLECTION, NULL, NULL);
    node->value.kind = kind;
    for (isb_node **link = node->parts; isb_parser_more(parser, closer, link == node->parts);) {
        *link = isb_parse_expression(parser);
        link = &(*link)->next;
        if (kind == ISB_DICT) {
            isb_parser_expect(parser, ":");
            *link = isb_parse_expression(parser);
            link = &(*link)->next;
        }
    }
    return node;
}

/* Strings that stand side by side are one. */
static isb_node *parse_literal(isb_parser *parser)
{
    isb_value value = parser->current.value;
    isb_parser_advance(parser);
    while (value.kind == ISB_STRING && parser->current.kind == ISB_LEXEME_LITERAL &&
           parser->current.value.kind == ISB_STRING) {
        value.text = isb_chars_concat(parser->jinja, value.text, parser->current.value.text);
        isb_parser_advance(parser);
    }
    if (value.kind == ISB_STRING)
        value.text.home = NULL; /* threads share the template, so it must never grow in place */
    return literal(parser, value);
}

static isb_node *parse_primary(isb_parser *parser)
{
    if (isb_parser_accept(parser, "true") || isb_parser_accept(parser, "True"))
        return literal(parser, isb_boolean(true));
    if (isb_parser_accept(parser, "false") || isb_parser_accept(parser, "False"))
        return literal(parser, isb_boolean(false));
    if (isb_parser_accept(parser, "none") || isb_parser_accept(parser, "None"))
        return literal(parser, (isb_value){.kind = ISB_NONE});
    if (parser->current.kind == ISB_LEXEME_NAME)
        return named(parser, ISB_NODE_VARIABLE, NULL);
    if (parser->current.kind == ISB_LEXEME_LITERAL)
        return parse_literal(parser);
    if (isb_parser_accept(parser, "["))
        return parse_collection(parser, ISB_LIST, "]");
    if (isb_parser_accept(parser, "{"))
        return parse_collection(parser, ISB_DICT, "}");
    if (!isb_parser_accept(parser, "(")) {
        isb_parser_refuse(parser, "an expression");
        return &parser->spare;
    }
    if (isb_parser_at(parser, ")"))
        return parse_collection(parser, ISB_TUPLE, ")");
    isb_node *inner = isb_parse_tuple(parser);
    isb_parser_expect(parser, ")");
    return inner;
}

/* After "(". */
static isb_node *parse_arguments(isb_parser *parser)
{
    isb_node *first = NULL;
    for (isb_node **link = &first; isb_parser_more(parser, ")", link == &first);
         link = &(*link)->next) {
        if (!is_followed_by(parser, "=")) {
            *link = isb_parse_expression(parser);
            continue;
        }
        *link = named(parser, ISB_NODE_KEYWORD, NULL);
        isb_parser_expect(parser, "=");
        (*link)->parts[0] = isb_parse_expression(parser);
    }
    return first;
}

/* After "[". */
static isb_node *parse_subscript(isb_parser *parser, isb_node *object)
{
    isb_node *key = isb_parser_at(parser, ":") ? NULL : isb_parse_expression(parser);
    isb_node *node = isb_parser_node(parser, ISB_NODE_ITEM, object, key);
    for (size_t part = 2; part < 4 && isb_parser_accept(parser, ":"); part++) {
        node->kind = ISB_NODE_SLICE;
        if (!isb_parser_at(parser, ":") && !isb_parser_at(parser, "]"))
            node->parts[part] = isb_parse_expression(parser);
    }
    isb_parser_expect(parser, "]");
    return node;
}

isb_node *isb_parse_postfix(isb_parser *parser)
{
    for (isb_node *node = parse_primary(parser);;) {
        if (isb_parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (isb_parser_accept(parser, "("))
            node = isb_parser_node(parser, ISB_NODE_CALL, node, parse_arguments(parser));
        else if (!isb_parser_accept(parser, "."))
            return node;
        else if (parser->current.kind == ISB_LEXEME_LITERAL)
            node = isb_parser_node(parser, ISB_NODE_ITEM, node, parse_literal(parser));
        else
            node = named(parser, ISB_NODE_ATTRIBUTE, node);
    }
}

isb_node *isb_parse_filter(isb_parser *parser, isb_node *subject)
{
    isb_node *node = named(parser, ISB_NODE_FILTER, subject);
    if (isb_parser_accept(parser, "("))
        node->parts[1] = parse_arguments(parser);
    return node;
}

/* After "is". One argument needs no parentheses. */
static isb_node *parse_test(isb_parser *parser, isb_node *subject)
{
    bool negated = isb_parser_accept(parser, "not");
    isb_node *node = named(parser, ISB_NODE_TEST, subject);
    bool at_operand = parser->current.kind == ISB_LEXEME_NAME ||
                      parser->current.kind == ISB_LEXEME_LITERAL || isb_parser_at(parser, "[") ||
                      isb_parser_at(parser, "{");
    if (isb_parser_accept(parser, "("))
        node->parts[1] = parse_arguments(parser);
    else if (at_operand && !isb_parser_at(parser, "else") && !isb_parser_at(parser, "or") &&
             !isb_parser_at(parser, "and"))
        node->parts[1] = isb_parse_postfix(parser);
    return negated ? isb_parser_node(parser, ISB_NODE_NOT, node, NULL) : node;
}

static isb_node *parse_unary(isb_parser *parser)
{
    int64_t sign = 0;
    for (; isb_parser_at(parser, "-") || isb_parser_at(parser, "+"); isb_parser_advance(parser))
        sign = (sign ? sign : 1) * (isb_parser_at(parser, "-") ? -1 : 1);
    isb_node *node = isb_parse_postfix(parser);
    if (sign)
        node = operation(parser, "*", literal(parser, isb_integer(sign)), node);
    for (;;) {
        if (isb_parser_accept(parser, "|"))
            node = isb_parse_filter(parser, node);
        else if (isb_parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

/* `symbols` ends in NULL, which is also the answer if none is next. */
static const char *accept_any(isb_parser *parser, const char *const *symbols)
{
    while (*symbols && !isb_parser_accept(parser, *symbols))
        symbols++;
    return *symbols;
}

static isb_node *parse_arithmetic(isb_parser *parser, size_t level)
{
    static const char *const levels[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}};
    if (level == ISB_COUNT(levels))
        return parse_unary(parser);
    isb_node *node = parse_arithmetic(parser, level + 1);
    for (const char *symbol; (symbol = accept_any(parser, levels[level]));)
        node = operation(parser, symbol, node, parse_arithmetic(parser, level + 1));
    return node;
}

static const char *accept_comparison(isb_parser *parser)
{
    static const char *const symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in", NULL};
    if (!is_followed_by(parser, "in") || !isb_parser_accept(parser, "not"))
        return accept_any(parser, symbols);
    isb_parser_advance(parser);
    return "not in";
}

/* a < b < c means a < b and b < c. */
static isb_node *parse_comparison(isb_parser *parser)
{
    isb_node *left = parse_arithmetic(parser, 0);
    isb_node *all = NULL;
    for (const char *symbol; (symbol = accept_comparison(parser));) {
        isb_node *right = parse_arithmetic(parser, 0);
        isb_node *one = operation(parser, symbol, left, right);
        all = all ? isb_parser_node(parser, ISB_NODE_AND, all, one) : one;
        left = right;
    }
    return all ? all : left;
}

static isb_node *parse_not(isb_parser *parser)
{
    size_t n_negations = 0;
    while (isb_parser_accept(parser, "not"))
        n_negations++;
    isb_node *node = parse_comparison(parser);
    while (n_negations--)
        node = isb_parser_node(parser, ISB_NODE_NOT, node, NULL);
    return node;
}

static isb_node *parse_and(isb_parser *parser)
{
    isb_node *node = parse_not(parser);
    while (isb_parser_accept(parser, "and"))
        node = isb_parser_node(parser, ISB_NODE_AND, node, parse_not(parser));
    return node;
}

isb_node *isb_parse_or(isb_parser *parser)
{
    isb_node *node = parse_and(parser);
    while (isb_parser_accept(parser, "or"))
        node = isb_parser_node(parser, ISB_NODE_OR, node, parse_and(parser));
    return node;
}

/* Every recursion passes through here, so this is where depth is counted. */
isb_node *isb_parse_expression(isb_parser *parser)
{
    if (!isb_jinja_enter(parser->jinja))
        return &parser->spare;
    isb_node *node = isb_parse_or(parser);
    while (isb_parser_accept(parser, "if")) {
        node = isb_parser_node(parser, ISB_NODE_CHOICE, isb_parse_or(parser), node);
        if (isb_parser_accept(parser, "else"))
            node->parts[2] = isb_parse_expression(parser);
    }
    isb_jinja_leave(parser->jinja);
    return node;
}

isb_node *isb_parse_tuple(isb_parser *parser)
{
    isb_node *last = isb_parse_expression(parser);
    if (!isb_parser_at(parser, ","))
        return last;
    isb_node *tuple = isb_parser_node(parser, ISB_NODE_COLLECTION, last, NULL);
    tuple->value.kind = ISB_TUPLE;
    while (isb_parser_accept(parser, ",") && !isb_parser_at(parser, ")")) {
        last->next = isb_parse_expression(parser);
        last = last->next;
    }
    return tuple;
}
