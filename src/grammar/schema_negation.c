/* `not`, as a choice among the ways in which a value can fail a schema. */
#include "grammar/numbers.h"
#include "grammar/schema.h"

typedef struct negator {
    isb_document *document;
    json_t *schema;
    json_t *ways;
    bool may_leave_out;
} negator;

static json_t *number(isb_document *document, json_int_t value)
{
    return isb_keep(document, json_integer(value));
}

json_t *isb_of_types(isb_document *document, int types)
{
    return isb_make_object(document, ISB_TYPES, number(document, types), NULL);
}

json_t *isb_having_key(isb_document *document, const char *key, json_t *schema)
{
    json_t *names = isb_make_list(document, isb_keep(document, json_string_nocheck(key)), NULL);
    return isb_make_object(document, ISB_TYPES, number(document, ISB_OBJECT_TYPE), "required",
                           names, "properties", isb_make_object(document, key, schema, NULL), NULL);
}

json_t *isb_lacking_key(isb_document *document, const char *key)
{
    return isb_make_object(document, "properties",
                           isb_make_object(document, key, json_false(), NULL), NULL);
}

json_t *isb_negation(isb_document *document, json_t *schema, bool may_leave_out)
{
    if (json_is_boolean(schema))
        return json_boolean(json_is_false(schema));
    isb_note_kind kind = may_leave_out ? ISB_NOTE_SURELY_NOT : ISB_NOTE_NOT;
    json_t *noted = isb_noted(document, schema, kind);
    if (noted)
        return noted;
    json_t *made = isb_make_object(document, may_leave_out ? ISB_SURELY_NOT : "not", schema, NULL);
    return isb_note(document, schema, kind, json_incref(made));
}

static json_t *negation(const negator *n, json_t *schema)
{
    return isb_negation(n->document, schema, n->may_leave_out);
}

static void add_way(const negator *n, json_t *way)
{
    isb_append(n->document, n->ways, way);
}

static void add_bound(const negator *n, int types, const char *keyword, json_t *value)
{
    add_way(n, isb_make_object(n->document, ISB_TYPES, number(n->document, types), keyword, value,
                               NULL));
}

static void add_both(const negator *n, json_t *one, json_t *other)
{
    add_way(n, isb_make_object(n->document, "allOf", isb_make_list(n->document, one, other, NULL),
                               NULL));
}

static bool negate_bound(const negator *n, const isb_keyword *keyword, json_t *value)
{
    static const char *const opposites[][2] = {
        {"minimum", "exclusiveMaximum"},    {"maximum", "exclusiveMinimum"},
        {"minLength", "maxLength"},         {"minItems", "maxItems"},
        {"minProperties", "maxProperties"}, {"pattern", ISB_NO_MATCH},
    };
    for (size_t i = 0; i < 2 * ISB_COUNT(opposites); i++) {
        if (strcmp(keyword->name, opposites[i / 2][i % 2]) != 0)
            continue;
        const char *opposite = opposites[i / 2][1 - i % 2];
        if (keyword->shape == ISB_ONE_COUNT) {
            long double count = isb_number_value(value) + (i % 2 ? 1 : -1);
            if (count >= 0 && count < INT32_MAX)
                add_bound(n, keyword->types, opposite, number(n->document, (json_int_t)count));
        } else if (!json_is_boolean(value)) {
            add_bound(n, keyword->types, opposite, value);
        } else if (json_is_true(value)) { /* draft 4 */
            json_t *bound = json_object_get(n->schema, i / 2 ? "minimum" : "maximum");
            if (bound)
                add_bound(n, keyword->types, opposite, bound);
        }
        return true;
    }
    return false;
}

static bool negate_logic(const negator *n, const char *name, json_t *value)
{
    isb_document *document = n->document;
    if (strcmp(name, "$ref") == 0) {
        add_way(n, negation(n, isb_target_of(document, n->schema)));
    } else if (strcmp(name, "not") == 0) {
        add_way(n, value);
    } else if (strcmp(name, "allOf") == 0) {
        for (size_t i = 0; i < json_array_size(value); i++)
            add_way(n, negation(n, json_array_get(value, i)));
    } else if (strcmp(name, "anyOf") == 0 || strcmp(name, "oneOf") == 0) {
        json_t *all = isb_make_list(document, NULL);
        for (size_t i = 0; i < json_array_size(value); i++)
            isb_append(document, all, negation(n, json_array_get(value, i)));
        add_way(n, isb_make_object(document, "allOf", all, NULL));
        return name[0] == 'a'; /* oneOf also fails where several hold */
    } else if (strcmp(name, "then") == 0 || strcmp(name, "else") == 0) {
        json_t *condition = json_object_get(n->schema, "if");
        if (condition)
            add_both(n, name[0] == 't' ? condition : negation(n, condition), negation(n, value));
    } else {
        return strcmp(name, "if") == 0;
    }
    return true;
}

static bool negate_members(const negator *n, const char *name, json_t *value)
{
    isb_document *document = n->document;
    if (strcmp(name, "required") == 0) {
        for (size_t i = 0; i < json_array_size(value); i++)
            add_both(n, isb_of_types(document, ISB_OBJECT_TYPE),
                     isb_lacking_key(document, json_string_value(json_array_get(value, i))));
        return true;
    }
    if (strcmp(name, "properties") == 0) {
        ISB_EACH_MEMBER (item, value)
            add_way(n, isb_having_key(document, json_object_iter_key(item),
                                      negation(n, json_object_iter_value(item))));
        return true;
    }
    if (strcmp(name, "items") == 0 && json_is_object(value) &&
        !json_object_get(n->schema, "prefixItems")) { /* a later item could fail too */
        json_t *first = isb_make_list(document, negation(n, value), NULL);
        add_way(n, isb_make_object(document, ISB_TYPES, number(document, ISB_ARRAY_TYPE),
                                   "minItems", number(document, 1), "items", first, NULL));
    }
    return false;
}

/* Gives whether the ways that it added are all that there are. */
static bool negate_keyword(const negator *n, const isb_keyword *keyword, json_t *value)
{
    isb_document *document = n->document;
    const char *name = keyword->name;
    if (keyword->types == 0)
        return negate_logic(n, name, value);
    if (keyword->types != ISB_ALL_TYPES)
        return (keyword->shape == ISB_ONE_SCHEMA && json_is_true(value)) ||
               negate_bound(n, keyword, value) || negate_members(n, name, value);
    if (strcmp(name, "type") == 0)
        add_way(n, isb_of_types(document, ISB_ALL_TYPES & ~isb_types_of(n->schema)));
    else
        add_way(n, isb_make_object(document, ISB_NONE_OF,
                                   name[0] == 'c' ? isb_make_list(document, value, NULL) : value,
                                   NULL));
    return true;
}

json_t *isb_ways_to_fail(isb_document *document, json_t *schema, bool may_leave_out)
{
    negator n = {document, schema, isb_make_list(document, NULL), may_leave_out};
    if (json_is_false(schema))
        add_way(&n, json_true());
    ISB_EACH_MEMBER (item, schema) {
        const isb_keyword *keyword = isb_find_keyword(json_object_iter_key(item));
        if (!keyword ||
            (isb_is_only_reference(document, schema) && strcmp(keyword->name, "$ref") != 0))
            continue;
        if (!negate_keyword(&n, keyword, json_object_iter_value(item)) && !may_leave_out)
            isb_refuse(document->compiler, "%s cannot be enforced under not or if", keyword->name);
    }
    return n.ways;
}
