/* Lists of schemas that must all hold, and the cases into which their choices split them. */
#include "grammar/numbers.h"
#include "grammar/schema.h"

#include <stdlib.h>

enum {
    MAX_CASES = 4096, /* of one value */
    LOOK_DEPTH = 3,   /* how far into objects we look for a contradiction */
};

static void add_own(isb_document *document, isb_schemas *list, json_t *schema)
{
    for (size_t i = 0; i < list->n; i++)
        if (list->items[i] == schema)
            return;
    if (isb_terms_spend(document->terms, 1 + list->n / 8) &&
        isb_terms_check(document->terms,
                        isb_grow((void *)&list->items, &list->room, list->n + 1, sizeof(json_t *))))
        list->items[list->n++] = schema;
}

/* The list keeps the order in which properties are written in the document. */
void isb_add_schema(isb_document *document, isb_schemas *list, json_t *schema)
{
    list->is_false |= json_is_false(schema);
    if (!schema || !isb_check_schema(document, schema) || !isb_terms_descend(document->terms))
        return;
    bool has_own = false;
    isb_terms_spend(document->terms, json_object_size(schema));
    ISB_EACH_MEMBER (item, schema) {
        const char *name = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        if (strcmp(name, "$ref") == 0)
            isb_add_schema(document, list, isb_target_of(document, schema));
        else if (isb_is_only_reference(document, schema))
            continue;
        else if (strcmp(name, "allOf") == 0)
            for (size_t i = 0; i < json_array_size(value); i++)
                isb_add_schema(document, list, json_array_get(value, i));
        else if (strcmp(name, "properties") == 0)
            add_own(document, list, schema);
        else
            has_own |= isb_find_keyword(name) != NULL;
    }
    if (has_own)
        add_own(document, list, schema);
    document->terms->depth--;
}

bool isb_equal_values(isb_document *document, json_t *a, json_t *b)
{
    isb_terms_spend(document->terms, 1 + json_string_length(a) / 64);
    if (json_is_number(a) && json_is_number(b))
        return isb_number_value(a) == isb_number_value(b);
    if (!a || !b || json_typeof(a) != json_typeof(b) || json_array_size(a) != json_array_size(b) ||
        json_object_size(a) != json_object_size(b))
        return false;
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!isb_equal_values(document, json_array_get(a, i), json_array_get(b, i)))
            return false;
    ISB_EACH_MEMBER (item, a)
        if (!isb_equal_values(document, json_object_iter_value(item),
                              json_object_get(b, json_object_iter_key(item))))
            return false;
    return !json_is_string(a) || json_equal(a, b);
}

static bool holds(isb_document *document, const json_t *values, json_t *value)
{
    for (size_t i = 0; i < json_array_size(values) && document->terms->status == ISB_OK; i++)
        if (isb_equal_values(document, json_array_get(values, i), value))
            return true;
    return false;
}

json_t *isb_find_listed(const isb_schemas *list, size_t *n)
{
    for (size_t i = 0; i < list->n; i++) {
        const json_t *values = json_object_get(list->items[i], "enum");
        *n = json_object_get(list->items[i], "const") ? 1 : json_array_size(values);
        if (*n || values)
            return list->items[i];
    }
    return NULL;
}

json_t *isb_listed_value(const json_t *holder, size_t index)
{
    json_t *only = json_object_get(holder, "const");
    return only ? only : json_array_get(json_object_get(holder, "enum"), index);
}

bool isb_lists_allow(isb_document *document, const isb_schemas *list, const json_t *holder,
                     json_t *value)
{
    isb_terms_spend(document->terms, 2 * list->n);
    for (size_t i = 0; i < list->n; i++) {
        const json_t *schema = list->items[i];
        json_t *only = json_object_get(schema, "const");
        const json_t *values = schema == holder && !only ? NULL : json_object_get(schema, "enum");
        if (!(isb_types_of(schema) & isb_type_of_value(value)) ||
            (only && !isb_equal_values(document, only, value)) ||
            (values && !holds(document, values, value)) ||
            holds(document, json_object_get(schema, ISB_NONE_OF), value))
            return false;
    }
    return true;
}

static int possible_types(isb_document *document, const isb_schemas *list, int depth);

static bool may_have_key(isb_document *document, const isb_schemas *list, const char *key,
                         int depth)
{
    isb_schemas member = {0};
    isb_terms_spend(document->terms, list->n * (2 + strlen(key) / 32));
    for (size_t i = 0; i < list->n; i++) {
        const json_t *schema = list->items[i];
        json_t *listed = json_object_get(json_object_get(schema, "properties"), key);
        if (listed || !json_object_get(schema, "patternProperties"))
            isb_add_schema(document, &member,
                           listed ? listed : json_object_get(schema, "additionalProperties"));
    }
    bool may = possible_types(document, &member, depth) != 0;
    free((void *)member.items);
    return may;
}

static int possible_types(isb_document *document, const isb_schemas *list, int depth)
{
    int types =
        list->is_false || !isb_terms_spend(document->terms, 1 + list->n) ? 0 : ISB_ALL_TYPES;
    for (size_t i = 0; i < list->n; i++)
        types &= isb_types_of(list->items[i]);
    size_t n_listed = 0;
    const json_t *holder = isb_find_listed(list, &n_listed);
    int listed_types = holder ? 0 : types;
    for (size_t i = 0; holder && i < n_listed && listed_types != types; i++)
        if (isb_lists_allow(document, list, holder, isb_listed_value(holder, i)))
            listed_types |= isb_type_of_value(isb_listed_value(holder, i));
    types &= listed_types;
    for (size_t i = 0; depth < LOOK_DEPTH && i < list->n; i++) {
        const json_t *required = json_object_get(list->items[i], "required");
        for (size_t k = 0; types & ISB_OBJECT_TYPE && k < json_array_size(required); k++)
            if (!may_have_key(document, list, json_string_value(json_array_get(required, k)),
                              depth + 1))
                types &= ~ISB_OBJECT_TYPE;
    }
    return types;
}

int isb_possible_types(isb_document *document, const isb_schemas *list)
{
    return possible_types(document, list, 0);
}

static json_t *all_of(isb_document *document, json_t *one, json_t *other)
{
    return isb_make_object(document, "allOf", isb_make_list(document, one, other, NULL), NULL);
}

static void add_dependencies(isb_document *document, json_t *choices, json_t *dependencies)
{
    ISB_EACH_MEMBER (item, dependencies) {
        const char *key = json_object_iter_key(item);
        json_t *then = json_object_iter_value(item);
        if (json_is_array(then))
            then = isb_make_object(document, "required", then, NULL);
        json_t *having = all_of(document, isb_having_key(document, key, json_true()), then);
        isb_append(document, choices,
                   isb_make_list(document, isb_lacking_key(document, key), having, NULL));
    }
}

/* Lists of schemas. Of each list, one must hold. */
static json_t *choices_of(isb_document *document, json_t *schema)
{
    json_t *choices = isb_noted(document, schema, ISB_NOTE_CHOICES);
    if (choices)
        return choices;
    choices = isb_note(document, schema, ISB_NOTE_CHOICES, json_array());
    ISB_EACH_MEMBER (item, schema) {
        const char *name = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        if (strcmp(name, "anyOf") == 0 || strcmp(name, "oneOf") == 0)
            isb_append(document, choices, value);
        else if (strcmp(name, "not") == 0 || strcmp(name, ISB_SURELY_NOT) == 0)
            isb_append(document, choices, isb_ways_to_fail(document, value, name[0] != 'n'));
        else if (strncmp(name, "dependen", strlen("dependen")) == 0 && isb_find_keyword(name))
            add_dependencies(document, choices, value);
    }
    json_t *condition = json_object_get(schema, "if");
    json_t *then = json_object_get(schema, "then");
    json_t *otherwise = json_object_get(schema, "else");
    if (condition && (then || otherwise))
        isb_append(
            document, choices,
            isb_make_list(document, all_of(document, condition, then),
                          all_of(document, isb_negation(document, condition, false), otherwise),
                          NULL));
    return choices;
}

/* Where `closed` allows no other keys, any other key that the list names is a way to fail it. */
static void add_foreign_keys(isb_document *document, const isb_schemas *list, size_t n_own,
                             const json_t *closed, json_t *ways)
{
    if (!json_is_false(json_object_get(closed, "additionalProperties")) ||
        json_object_get(closed, "patternProperties"))
        return;
    for (size_t i = 0; i < n_own; i++)
        ISB_EACH_MEMBER (item, json_object_get(list->items[i], "properties"))
            if (isb_terms_spend(document->terms, 1 + json_object_iter_key_len(item) / 32) &&
                !json_object_get(json_object_get(closed, "properties"), json_object_iter_key(item)))
                isb_append(document, ways,
                           isb_having_key(document, json_object_iter_key(item), json_true()));
}

/* Most alternatives of a oneOf exclude each other anyway, by their types or by a tag. */
static void rule_out(isb_document *document, isb_schemas *list, json_t *rival)
{
    size_t n_own = list->n;
    isb_add_schema(document, list, rival);
    int shared = isb_possible_types(document, list);
    json_t *ways = NULL;
    if (shared) {
        json_t *failing =
            all_of(document, isb_of_types(document, shared), isb_negation(document, rival, true));
        ways =
            isb_make_list(document, isb_of_types(document, ISB_ALL_TYPES & ~shared), failing, NULL);
        for (size_t i = n_own; shared & ISB_OBJECT_TYPE && i < list->n; i++)
            add_foreign_keys(document, list, n_own, list->items[i], ways);
    }
    list->n = n_own;
    list->is_false = false;
    if (shared)
        isb_add_schema(document, list, isb_make_object(document, "anyOf", ways, NULL));
}

typedef struct splitter {
    isb_document *document;
    isb_schemas *list;
    isb_case_fn *visit;
    const void *user;
    size_t n_cases;
} splitter;

/* The choices before this one of this schema have been made. */
static void split(splitter *s, size_t schema, size_t choice)
{
    isb_document *document = s->document;
    isb_schemas *list = s->list;
    json_t *options = NULL;
    for (; schema < list->n; schema++, choice = 0)
        if ((options = json_array_get(choices_of(document, list->items[schema]), choice)))
            break;
    if (!options && ++s->n_cases > MAX_CASES)
        isb_refuse(document->compiler,
                   "anyOf, oneOf, not, if and dependencies split one value into over %d cases",
                   MAX_CASES);
    if (!isb_terms_descend(document->terms))
        return;
    if (!options)
        s->visit(document, list, s->user);
    size_t n_before = list->n;
    size_t n_options = json_array_size(options);
    bool is_exclusive = options && options == json_object_get(list->items[schema], "oneOf");
    for (size_t i = 0; i < n_options && document->terms->status == ISB_OK; i++) {
        isb_add_schema(document, list, json_array_get(options, i));
        if (isb_possible_types(document, list)) {
            for (size_t k = 0; is_exclusive && k < n_options; k++)
                if (k != i)
                    rule_out(document, list, json_array_get(options, k));
            split(s, schema, choice + 1);
        }
        list->n = n_before;
        list->is_false = false;
    }
    document->terms->depth--;
}

void isb_visit_cases(isb_document *document, isb_schemas *list, isb_case_fn *visit,
                     const void *user)
{
    if (!list->is_false)
        split(&(splitter){document, list, visit, user, 0}, 0, 0);
}
