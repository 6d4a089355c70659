/* JSON Schema's keywords, and the values that each may have. */
#include "grammar/numbers.h"
#include "grammar/schema.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_TYPE_NAMES = 14, /* each of them twice */
    ALL = ISB_ALL_TYPES,
    NUMBER = ISB_NUMBER_TYPES,
    STRING = ISB_STRING_TYPE,
    ARRAY = ISB_ARRAY_TYPE,
    OBJECT = ISB_OBJECT_TYPE,
};

/* In the order of their bytes. */
static const isb_keyword keywords[] = {
    {"$dynamicRef", ISB_REFUSED, ALL, 4},
    {"$recursiveRef", ISB_REFUSED, ALL, 4},
    {"$ref", ISB_ONE_STRING, 0, 4},
    {"additionalItems", ISB_ONE_SCHEMA, ARRAY, 4},
    {"additionalProperties", ISB_ONE_SCHEMA, OBJECT, 4},
    {"allOf", ISB_SCHEMA_LIST, 0, 4},
    {"anyOf", ISB_SCHEMA_LIST, 0, 4},
    {"const", ISB_ANY_VALUE, ALL, 6},
    {"contains", ISB_REFUSED, ARRAY, 6},
    {"dependencies", ISB_DEPENDENCY_MAP, 0, 4},
    {"dependentRequired", ISB_DEPENDENCY_MAP, 0, 2019},
    {"dependentSchemas", ISB_SCHEMA_MAP, 0, 2019},
    {"else", ISB_ONE_SCHEMA, 0, 7},
    {"enum", ISB_VALUE_LIST, ALL, 4},
    {"exclusiveMaximum", ISB_NUMBER_OR_FLAG, NUMBER, 4},
    {"exclusiveMinimum", ISB_NUMBER_OR_FLAG, NUMBER, 4},
    {"format", ISB_ONE_STRING, STRING, 4},
    {"if", ISB_ONE_SCHEMA, 0, 7},
    {"items", ISB_SCHEMA_OR_LIST, ARRAY, 4},
    {"maxItems", ISB_ONE_COUNT, ARRAY, 4},
    {"maxLength", ISB_ONE_COUNT, STRING, 4},
    {"maxProperties", ISB_ONE_COUNT, OBJECT, 4},
    {"maximum", ISB_ONE_NUMBER, NUMBER, 4},
    {"minItems", ISB_ONE_COUNT, ARRAY, 4},
    {"minLength", ISB_ONE_COUNT, STRING, 4},
    {"minProperties", ISB_ONE_COUNT, OBJECT, 4},
    {"minimum", ISB_ONE_NUMBER, NUMBER, 4},
    {"multipleOf", ISB_ONE_NUMBER, NUMBER, 4},
    {"not", ISB_ONE_SCHEMA, 0, 4},
    {"oneOf", ISB_SCHEMA_LIST, 0, 4},
    {"pattern", ISB_ONE_STRING, STRING, 4},
    {"patternProperties", ISB_SCHEMA_MAP, OBJECT, 4},
    {"prefixItems", ISB_SCHEMA_LIST, ARRAY, 2020},
    {"properties", ISB_SCHEMA_MAP, OBJECT, 4},
    {"propertyNames", ISB_ONE_SCHEMA, OBJECT, 6},
    {"required", ISB_NAME_LIST, OBJECT, 4},
    {"then", ISB_ONE_SCHEMA, 0, 7},
    {"type", ISB_TYPE_NAMES, ALL, 4},
    {"unevaluatedItems", ISB_ONE_SCHEMA, ARRAY, 2019},
    {"unevaluatedProperties", ISB_ONE_SCHEMA, OBJECT, 2019},
    {"uniqueItems", ISB_ONE_FLAG, ARRAY, 4},
    {ISB_NO_MATCH, ISB_ONE_STRING, STRING, 4},
    {ISB_NONE_OF, ISB_VALUE_LIST, ALL, 4},
    {ISB_SURELY_NOT, ISB_ONE_SCHEMA, 0, 4},
    {ISB_TYPES, ISB_ONE_COUNT, ALL, 4},
};

static int compare_names(const void *name, const void *keyword)
{
    return strcmp(name, ((const isb_keyword *)keyword)->name);
}

const isb_keyword *isb_find_keyword(const char *name)
{
    return bsearch(name, keywords, ISB_COUNT(keywords), sizeof *keywords, compare_names);
}

static int types_named(const json_t *name)
{
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"};
    for (size_t i = 0; i < ISB_COUNT(names); i++)
        if (isb_json_is(name, names[i]))
            return 1 << i == ISB_FRACTIONAL_TYPE ? NUMBER : 1 << i;
    return 0;
}

int isb_types_of(const json_t *schema)
{
    const json_t *type = json_object_get(schema, "type");
    const json_t *mask = json_object_get(schema, ISB_TYPES);
    int types = type ? types_named(type) : mask ? (int)json_integer_value(mask) : ALL;
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= types_named(json_array_get(type, i));
    return types;
}

int isb_type_of_value(const json_t *value)
{
    double number = 0;
    if (isb_json_number(value, &number))
        return number == floor(number) ? ISB_WHOLE_TYPE : ISB_FRACTIONAL_TYPE;
    if (json_is_null(value) || json_is_boolean(value))
        return json_is_null(value) ? ISB_NULL_TYPE : ISB_BOOLEAN_TYPE;
    return json_is_string(value) ? STRING : json_is_array(value) ? ARRAY : OBJECT;
}

static uint32_t count_of(const json_t *count)
{
    return (uint32_t)fminl(isb_number_value(count), ISB_UNBOUNDED - 1);
}

uint32_t isb_least_count(const isb_schemas *list, const char *keyword)
{
    uint32_t least = 0;
    for (size_t i = 0; i < list->n; i++)
        if (json_object_get(list->items[i], keyword))
            least = ISB_MAX(least, count_of(json_object_get(list->items[i], keyword)));
    return least;
}

uint32_t isb_most_count(const isb_schemas *list, const char *keyword)
{
    uint32_t most = ISB_UNBOUNDED;
    for (size_t i = 0; i < list->n; i++)
        if (json_object_get(list->items[i], keyword))
            most = ISB_MIN(most, count_of(json_object_get(list->items[i], keyword)));
    return most;
}

bool isb_bounds_types(const isb_schemas *list, int types)
{
    for (size_t i = 0; i < list->n; i++) {
        for (size_t k = 0; k < ISB_COUNT(keywords); k++)
            if (keywords[k].types == types && json_object_get(list->items[i], keywords[k].name))
                return true;
    }
    return false;
}

static bool is_schema(const json_t *value)
{
    return json_is_boolean(value) || (json_is_object(value) && !isb_json_verbatim_text(value).text);
}

static bool is_name(const json_t *value)
{
    return json_is_string(value) && strlen(json_string_value(value)) == json_string_length(value);
}

static bool is_type_name(const json_t *value)
{
    return types_named(value) != 0;
}

/* Whether we can write it: no huge number, half of a surrogate pair, or NUL in a key. */
static bool is_writable(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_writable(json_array_get(value, i)))
            return false;
    ISB_EACH_MEMBER (item, (json_t *)value)
        if (strstr(json_object_iter_key(item), ISB_JSON_NUL_IN_KEY) ||
            !is_writable(json_object_iter_value(item)))
            return false;
    return !isb_json_verbatim_text(value).text;
}

static bool is_list_of(const json_t *list, bool (*is_item)(const json_t *))
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!is_item(json_array_get(list, i)))
            return false;
    return json_is_array(list);
}

static bool is_map(json_t *map, bool may_have_names)
{
    ISB_EACH_MEMBER (item, map) {
        const json_t *value = json_object_iter_value(item);
        if (strstr(json_object_iter_key(item), ISB_JSON_NUL_IN_KEY) ||
            !(is_schema(value) || (may_have_names && is_list_of(value, is_name))))
            return false;
    }
    return json_is_object(map) && is_schema(map);
}

/* NULL, or what the value must be. */
static const char *check_shape(isb_keyword_shape shape, json_t *value)
{
    double number = 0;
    switch (shape) {
    case ISB_ONE_SCHEMA:
        return is_schema(value) ? NULL : "a schema";
    case ISB_SCHEMA_LIST:
        return is_list_of(value, is_schema) ? NULL : "a list of schemas";
    case ISB_SCHEMA_OR_LIST:
        return is_schema(value) || is_list_of(value, is_schema) ? NULL : "a schema";
    case ISB_SCHEMA_MAP:
    case ISB_DEPENDENCY_MAP:
        return is_map(value, shape == ISB_DEPENDENCY_MAP)
                   ? NULL
                   : "an object of schemas, with no NUL in a name";
    case ISB_ANY_VALUE:
        return is_writable(value) ? NULL : "a value of 64-bit numbers and whole characters";
    case ISB_VALUE_LIST:
        return is_list_of(value, is_writable) ? NULL
                                              : "a list, of 64-bit numbers and whole characters";
    case ISB_NAME_LIST:
        return is_list_of(value, is_name) ? NULL : "a list of names";
    case ISB_TYPE_NAMES:
        return is_type_name(value) ||
                       (json_array_size(value) <= MAX_TYPE_NAMES && is_list_of(value, is_type_name))
                   ? NULL
                   : "null, boolean, integer, number, string, array or object, or a list of those";
    case ISB_ONE_STRING:
        return json_is_string(value) ? NULL : "a string";
    case ISB_ONE_COUNT:
        return isb_json_number(value, &number) && number >= 0 && number == floor(number)
                   ? NULL
                   : "a whole number, 0 or more";
    case ISB_ONE_FLAG:
        return json_is_boolean(value) ? NULL : "true or false";
    default:
        return isb_json_number(value, &number) ||
                       (shape == ISB_NUMBER_OR_FLAG && json_is_boolean(value))
                   ? NULL
                   : "a number";
    }
}

/* A validator that follows the draft ignores a later keyword. To enforce it only narrows the
 * values, unless something is negated, or it takes the first items away from `items`. */
static void check_draft(isb_document *document, const isb_keyword *keyword)
{
    if (keyword->first_draft > document->draft)
        document->early_keyword = keyword->name;
    document->negates |= strcmp(keyword->name, "not") == 0 || strcmp(keyword->name, "oneOf") == 0 ||
                         strcmp(keyword->name, "if") == 0;
    if (document->early_keyword &&
        (document->negates || strcmp(document->early_keyword, "prefixItems") == 0))
        isb_refuse(document->compiler, "%s is no keyword of the draft that $schema names",
                   document->early_keyword);
}

static void check_applied(isb_document *document, const isb_keyword *keyword, json_t *value)
{
    if (keyword->shape == ISB_ONE_SCHEMA)
        isb_check_schema(document, value);
    for (size_t i = 0; i < json_array_size(value); i++)
        isb_check_schema(document, json_array_get(value, i));
    ISB_EACH_MEMBER (item, keyword->shape == ISB_ONE_SCHEMA ? NULL : value)
        if (!json_is_array(json_object_iter_value(item)))
            isb_check_schema(document, json_object_iter_value(item));
}

static void check_keywords(isb_document *document, json_t *schema)
{
    bool applies_others = false;
    ISB_EACH_MEMBER (item, schema) {
        const isb_keyword *keyword = isb_find_keyword(json_object_iter_key(item));
        json_t *value = json_object_iter_value(item);
        if (!keyword ||
            (isb_is_only_reference(document, schema) && strcmp(keyword->name, "$ref") != 0))
            continue;
        const char *wanted = check_shape(keyword->shape, value);
        if (keyword->shape == ISB_REFUSED)
            isb_refuse(document->compiler, "%s cannot be enforced", keyword->name);
        else if (wanted)
            isb_refuse(document->compiler, "%s must be %s", keyword->name, wanted);
        check_draft(document, keyword);
        if (keyword->types == 0)
            check_applied(document, keyword, value);
        applies_others |= keyword->types == 0;
    }
    static const char *const unevaluated[] = {"unevaluatedItems", "unevaluatedProperties"};
    for (size_t i = 0; applies_others && i < ISB_COUNT(unevaluated); i++) {
        const json_t *rest = json_object_get(schema, unevaluated[i]);
        if (rest && !json_is_true(rest))
            isb_refuse(document->compiler, "%s cannot be enforced beside $ref, allOf and the like",
                       unevaluated[i]);
    }
    json_t *target = isb_target_of(document, schema);
    if (target)
        isb_check_schema(document, target);
}

bool isb_check_schema(isb_document *document, json_t *schema)
{
    const json_t *is_done = isb_noted(document, schema, ISB_NOTE_CHECK);
    if (!is_schema(schema))
        isb_refuse(document->compiler, "a schema must be an object, true or false");
    else if (json_is_false(is_done))
        isb_refuse(document->compiler, "$ref leads back to itself without entering the value");
    if (!is_done && json_is_object(schema) && isb_terms_descend(document->terms)) {
        isb_note(document, schema, ISB_NOTE_CHECK, json_false());
        check_keywords(document, schema);
        isb_note(document, schema, ISB_NOTE_CHECK, json_true());
        document->terms->depth--;
    }
    return document->terms->status == ISB_OK;
}
