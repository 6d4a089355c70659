/* A parsed template. */
#ifndef ISB_JINJA_SYNTAX_H
#define ISB_JINJA_SYNTAX_H

#include "text/jinja/value.h"

/* Each comment lists the node's parts. "..." is a chain through `next`, and "?" may be NULL. */
typedef enum isb_node_kind {
    ISB_NODE_LITERAL,    /* `value` */
    ISB_NODE_VARIABLE,   /* `name`; as a parameter: default? */
    ISB_NODE_COLLECTION, /* items..., of the kind of `value` */
    ISB_NODE_ATTRIBUTE,  /* `name`: object */
    ISB_NODE_ITEM,       /* object, key */
    ISB_NODE_SLICE,      /* object, start?, stop?, step? */
    ISB_NODE_CALL,       /* function, arguments... */
    ISB_NODE_FILTER,     /* `name`: subject, arguments... */
    ISB_NODE_TEST,       /* `name`: subject, arguments... */
    ISB_NODE_KEYWORD,    /* `name`: the value of a named argument */
    ISB_NODE_NOT,        /* operand */
    ISB_NODE_AND,        /* left, right */
    ISB_NODE_OR,         /* left, right */
    ISB_NODE_OPERATOR,   /* `symbol`: left, right */
    ISB_NODE_CHOICE,     /* condition, then, else? */
    ISB_NODE_CAPTURE,    /* statements..., whose output is the value */

    ISB_NODE_OUTPUT, /* expression */
    ISB_NODE_IF,     /* condition, statements..., else statements... */
    ISB_NODE_FOR,    /* target, iterable, condition?, statements..., else statements... */
    ISB_NODE_SET,    /* target, expression */
    ISB_NODE_MACRO,  /* `name`: parameters..., statements... */
    ISB_NODE_BREAK,
    ISB_NODE_CONTINUE,
} isb_node_kind;

typedef struct isb_node {
    isb_node_kind kind;
    int line;
    union {
        isb_chars name;
        const char *symbol;
        isb_value value;
    };
    struct isb_node *parts[5];
    struct isb_node *next;
} isb_node;

/* The statements of `source`, which live in `jinja`'s memory. Check its status. */
const isb_node *isb_jinja_parse(isb_jinja *jinja, isb_chars source);

/* Runs statements. `variables` is a dict's keys and values. Check `jinja`'s status. */
isb_chars isb_jinja_render(isb_jinja *jinja, const isb_node *statements, isb_list variables);

#endif
