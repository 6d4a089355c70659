/* Running a parsed template. */
#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

/* The template, each turn of a loop, each macro call and each captured block has its own. */
typedef struct isb_scope {
    isb_list variables;
    struct isb_scope *parent;
} isb_scope;

typedef enum flow {
    FLOW_ON,
    FLOW_CONTINUE,
    FLOW_BREAK, /* also after a failure */
} flow;

static isb_value evaluate(isb_jinja *jinja, isb_scope *scope, const isb_node *node);
static flow execute(isb_jinja *jinja, isb_scope *scope, const isb_node *statements,
                    isb_chars_builder *out);

/* Not on the stack, as a macro can outlive the scope that defined it. Once something has failed
 * nothing more runs, so the parent will do. */
static isb_scope *open_scope(isb_jinja *jinja, isb_scope *parent)
{
    isb_scope *scope = isb_jinja_allocate(jinja, sizeof *scope);
    if (!scope)
        return parent;
    scope->parent = parent;
    return scope;
}

static isb_value look_up(isb_jinja *jinja, const isb_scope *scope, isb_chars name)
{
    for (; scope; scope = scope->parent) {
        const isb_value *found = isb_dict_find(jinja, &scope->variables, isb_text(name));
        if (found)
            return *found;
    }
    isb_builtin_fn *function = isb_builtin_find(isb_global_functions, name);
    if (function)
        return (isb_value){.kind = ISB_FUNCTION, .function = {function, NULL}};
    return (isb_value){.kind = ISB_UNDEFINED, .text = name};
}

static isb_arguments evaluate_all(isb_jinja *jinja, isb_scope *scope, const isb_node *node)
{
    isb_arguments all = {0};
    for (; node; node = node->next) {
        if (node->kind == ISB_NODE_KEYWORD)
            isb_dict_set(jinja, &all.named, isb_text(node->name),
                         evaluate(jinja, scope, node->parts[0]));
        else
            isb_list_push(jinja, &all.positional, evaluate(jinja, scope, node));
    }
    return all;
}

static isb_value evaluate_collection(isb_jinja *jinja, isb_scope *scope, const isb_node *node)
{
    isb_list items = evaluate_all(jinja, scope, node->parts[0]).positional;
    if (node->value.kind != ISB_DICT)
        return isb_collection(jinja, node->value.kind, items);
    isb_list pairs = {0};
    for (size_t i = 0; i + 1 < items.n; i += 2)
        isb_dict_set(jinja, &pairs, items.items[i], items.items[i + 1]);
    return isb_collection(jinja, ISB_DICT, pairs);
}

static isb_value capture(isb_jinja *jinja, isb_scope *scope, const isb_node *statements)
{
    isb_chars_builder out = {0};
    execute(jinja, scope, statements, &out);
    return isb_text(isb_chars_built(&out));
}

static isb_value call_macro(isb_jinja *jinja, isb_value macro, const isb_arguments *arguments)
{
    const isb_node *definition = macro.macro.node;
    isb_scope *scope = open_scope(jinja, macro.macro.scope);
    size_t position = 0;
    size_t n_used = 0;
    for (const isb_node *parameter = definition->parts[0]; parameter; parameter = parameter->next) {
        isb_value name = isb_text(parameter->name);
        const isb_value *given = position < arguments->positional.n
                                     ? &arguments->positional.items[position++]
                                     : isb_dict_find(jinja, &arguments->named, name);
        n_used += given != NULL;
        isb_dict_set(jinja, &scope->variables, name,
                     given ? *given : evaluate(jinja, scope, parameter->parts[0]));
    }
    if (n_used < arguments->positional.n + arguments->named.n / 2)
        isb_jinja_fail(jinja, ISB_INVALID, "the macro '%s' does not take these arguments",
                       isb_chars_encode(jinja, definition->name));
    return capture(jinja, scope, definition->parts[1]);
}

/* A call, a filter or a test. */
static isb_value apply(isb_jinja *jinja, isb_scope *scope, const isb_node *node, isb_value subject)
{
    isb_arguments arguments = evaluate_all(jinja, scope, node->parts[1]);
    if (jinja->status != ISB_OK)
        return isb_undefined();
    if (node->kind == ISB_NODE_FILTER)
        return isb_apply_filter(jinja, node->name, subject, &arguments);
    if (node->kind == ISB_NODE_TEST)
        return isb_boolean(isb_apply_test(jinja, node->name, subject, &arguments));
    if (subject.kind == ISB_MACRO)
        return call_macro(jinja, subject, &arguments);
    if (subject.kind != ISB_FUNCTION)
        return isb_value_refuse(jinja, "call", subject);
    const isb_value *self = subject.function.self;
    return subject.function.call(jinja, self ? *self : isb_undefined(), &arguments);
}

/* A node that starts from the value of its first part. */
static isb_value evaluate_from(isb_jinja *jinja, isb_scope *scope, const isb_node *node,
                               isb_value first)
{
    isb_node *const *parts = node->parts;
    switch (node->kind) {
    case ISB_NODE_ATTRIBUTE:
        return isb_get_attribute(jinja, first, node->name);
    case ISB_NODE_ITEM:
        return isb_get_item(jinja, first, evaluate(jinja, scope, parts[1]));
    case ISB_NODE_SLICE: {
        isb_value bounds[3];
        for (size_t i = 0; i < 3; i++)
            bounds[i] = evaluate(jinja, scope, parts[i + 1]);
        return isb_get_slice(jinja, first, bounds);
    }
    case ISB_NODE_NOT:
        return isb_boolean(!isb_value_truth(first));
    case ISB_NODE_AND:
        return isb_value_truth(first) ? evaluate(jinja, scope, parts[1]) : first;
    case ISB_NODE_OR:
        return isb_value_truth(first) ? first : evaluate(jinja, scope, parts[1]);
    case ISB_NODE_OPERATOR:
        return isb_apply_operator(jinja, node->symbol, first, evaluate(jinja, scope, parts[1]));
    case ISB_NODE_CHOICE:
        return evaluate(jinja, scope, parts[isb_value_truth(first) ? 1 : 2]);
    default:
        return apply(jinja, scope, node, first);
    }
}

/* A part that was left out is undefined. */
static isb_value evaluate(isb_jinja *jinja, isb_scope *scope, const isb_node *node)
{
    if (!node || !isb_jinja_enter(jinja))
        return isb_undefined();
    jinja->line = node->line;
    isb_value value;
    if (node->kind == ISB_NODE_LITERAL)
        value = node->value;
    else if (node->kind == ISB_NODE_VARIABLE)
        value = look_up(jinja, scope, node->name);
    else if (node->kind == ISB_NODE_COLLECTION)
        value = evaluate_collection(jinja, scope, node);
    else if (node->kind == ISB_NODE_CAPTURE)
        value = capture(jinja, open_scope(jinja, scope), node->parts[0]);
    else
        value = evaluate_from(jinja, scope, node, evaluate(jinja, scope, node->parts[0]));
    isb_jinja_leave(jinja);
    return value;
}

static void assign(isb_jinja *jinja, isb_scope *scope, const isb_node *target, isb_value value)
{
    if (target->kind == ISB_NODE_VARIABLE) {
        isb_dict_set(jinja, &scope->variables, isb_text(target->name), value);
    } else if (target->kind == ISB_NODE_ATTRIBUTE) {
        isb_value object = evaluate(jinja, scope, target->parts[0]);
        if (object.kind == ISB_NAMESPACE)
            isb_dict_set(jinja, object.list, isb_text(target->name), value);
        else
            isb_value_refuse(jinja, "set an attribute of", object);
    } else if (target->kind == ISB_NODE_COLLECTION) {
        isb_list items = isb_value_iterate(jinja, value);
        const isb_node *part = target->parts[0];
        size_t at = 0;
        for (; part && at < items.n; part = part->next)
            assign(jinja, scope, part, items.items[at++]);
        if (part || at < items.n)
            isb_jinja_fail(jinja, ISB_INVALID, "cannot unpack %zu values here", items.n);
    } else {
        isb_jinja_fail(jinja, ISB_DAMAGED, "cannot assign to an expression");
    }
}

static isb_value items_to_loop_over(isb_jinja *jinja, isb_scope *scope, const isb_node *node,
                                    isb_value source)
{
    isb_list items = isb_value_iterate(jinja, source);
    if (!node->parts[2])
        return isb_collection(jinja, ISB_LIST, items);
    isb_scope *inner = open_scope(jinja, scope);
    isb_list kept = {0};
    for (size_t i = 0; i < items.n && jinja->status == ISB_OK; i++) {
        assign(jinja, inner, node->parts[0], items.items[i]);
        if (isb_value_truth(evaluate(jinja, inner, node->parts[2])))
            isb_list_push(jinja, &kept, items.items[i]);
    }
    return isb_collection(jinja, ISB_LIST, kept);
}

static flow execute_for(isb_jinja *jinja, isb_scope *scope, const isb_node *node,
                        isb_chars_builder *out)
{
    static const uint32_t loop_cells[] = {'l', 'o', 'o', 'p'};
    isb_value loop_name = isb_text((isb_chars){loop_cells, ISB_COUNT(loop_cells), NULL});
    isb_value source = evaluate(jinja, scope, node->parts[1]);
    isb_value items = items_to_loop_over(jinja, scope, node, source);
    isb_scope *inner = open_scope(jinja, scope);
    if (items.kind != ISB_LIST || jinja->status != ISB_OK)
        return FLOW_BREAK;
    if (items.list->n == 0)
        return execute(jinja, inner, node->parts[4], out);
    isb_value_abandon(source);
    for (size_t i = 0; i < items.list->n; i++) {
        inner->variables.n = 0;
        isb_dict_set(jinja, &inner->variables, loop_name,
                     (isb_value){.kind = ISB_LOOP, .loop = {items.list, i}});
        assign(jinja, inner, node->parts[0], items.list->items[i]);
        if (execute(jinja, inner, node->parts[3], out) == FLOW_BREAK)
            return FLOW_ON;
    }
    if (source.subtype == ISB_GENERATOR)
        *source.list = (isb_list){0};
    return FLOW_ON;
}

static flow execute_one(isb_jinja *jinja, isb_scope *scope, const isb_node *node,
                        isb_chars_builder *out)
{
    isb_node *const *parts = node->parts;
    switch (node->kind) {
    case ISB_NODE_IF:
        return execute(jinja, scope,
                       parts[isb_value_truth(evaluate(jinja, scope, parts[0])) ? 1 : 2], out);
    case ISB_NODE_FOR:
        return execute_for(jinja, scope, node, out);
    case ISB_NODE_BREAK:
        return FLOW_BREAK;
    case ISB_NODE_CONTINUE:
        return FLOW_CONTINUE;
    case ISB_NODE_SET:
        assign(jinja, scope, parts[0], evaluate(jinja, scope, parts[1]));
        return FLOW_ON;
    case ISB_NODE_MACRO:
        isb_dict_set(jinja, &scope->variables, isb_text(node->name),
                     (isb_value){.kind = ISB_MACRO, .macro = {node, scope}});
        return FLOW_ON;
    default:
        isb_chars_append(jinja, out, isb_value_print(jinja, evaluate(jinja, scope, parts[0])));
        return FLOW_ON;
    }
}

static flow execute(isb_jinja *jinja, isb_scope *scope, const isb_node *statements,
                    isb_chars_builder *out)
{
    if (!isb_jinja_enter(jinja))
        return FLOW_BREAK;
    flow next = FLOW_ON;
    for (const isb_node *node = statements; node && next == FLOW_ON; node = node->next)
        next = isb_jinja_spend(jinja, 1) ? execute_one(jinja, scope, node, out) : FLOW_BREAK;
    isb_jinja_leave(jinja);
    return next;
}

isb_chars isb_jinja_render(isb_jinja *jinja, const isb_node *statements, isb_list variables)
{
    isb_scope top = {variables, NULL};
    return capture(jinja, &top, statements).text;
}
