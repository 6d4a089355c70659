#include "answers/types.h"

#include "answers/literal.h"

#include <stdlib.h>

enum {
    MAX_SCHEMA_VISITS = 256, /* for one argument: references may form a cycle */
    MAX_CONSTANT_BYTES = 16, /* a longer value is no null or boolean */
};

static unsigned type_by_first_byte(char first)
{
    return first == '"'                   ? TYPE_STRING
           : first == 'n'                 ? TYPE_NULL
           : first == 't' || first == 'f' ? TYPE_BOOLEAN
           : first == '['                 ? TYPE_ARRAY
           : first == '{'                 ? TYPE_OBJECT
                                          : TYPE_NUMBER;
}

static unsigned type_of_value(const json_t *value)
{
    double unused = 0;
    return json_is_string(value)             ? TYPE_STRING
           : json_is_null(value)             ? TYPE_NULL
           : json_is_boolean(value)          ? TYPE_BOOLEAN
           : json_is_array(value)            ? TYPE_ARRAY
           : isb_json_number(value, &unused) ? TYPE_NUMBER
                                             : TYPE_OBJECT;
}

static unsigned type_by_name(const json_t *name)
{
    static const char *const names[] = {"string", "null", "boolean", "number", "array", "object"};
    for (unsigned i = 0; i < ISB_COUNT(names); i++)
        if (isb_json_is(name, names[i]))
            return 1U << i;
    return isb_json_is(name, "integer") ? TYPE_NUMBER : ANY_TYPE;
}

static unsigned union_of(const json_t *list, unsigned (*type_of)(const json_t *))
{
    unsigned types = json_array_size(list) ? 0 : ANY_TYPE;
    for (size_t i = 0; i < json_array_size(list); i++)
        types |= type_of(json_array_get(list, i));
    return types;
}

/* What a $ref of the form "#/a/b" names in `root`; NULL if `schema` has none such. */
static const json_t *follow_reference(const json_t *schema, const json_t *root)
{
    const char *path = json_string_value(json_object_get(schema, "$ref"));
    if (!path || *path++ != '#')
        return NULL;
    while (*path == '/') {
        size_t n_bytes = strcspn(++path, "/");
        char key[MAX_WORD_BYTES + 1] = "";
        memcpy(key, path, ISB_MIN(n_bytes, MAX_WORD_BYTES));
        root = json_object_get(root, key);
        path += n_bytes;
    }
    return *path ? NULL : root;
}

static unsigned gather_types(const json_t *schema, const json_t *root, int *n_visits)
{
    static const char *const combiners[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || ++*n_visits > MAX_SCHEMA_VISITS)
        return ANY_TYPE;
    const json_t *named = json_object_get(schema, "type");
    const json_t *constant = json_object_get(schema, "const");
    unsigned types = json_is_array(named) ? union_of(named, type_by_name) : type_by_name(named);
    types &= union_of(json_object_get(schema, "enum"), type_of_value);
    types &= constant ? type_of_value(constant) : ANY_TYPE;
    types &= gather_types(follow_reference(schema, root), root, n_visits);
    for (size_t i = 0; i < ISB_COUNT(combiners); i++) {
        const json_t *list = json_object_get(schema, combiners[i]);
        unsigned any = 0;
        for (size_t j = 0; j < json_array_size(list) && any != ANY_TYPE; j++)
            any |= gather_types(json_array_get(list, j), root, n_visits);
        types &= any ? any : ANY_TYPE;
    }
    return json_is_true(json_object_get(schema, "nullable")) ? types | TYPE_NULL : types;
}

unsigned types_of_argument(const json_t *parameters, const char *key)
{
    const json_t *object = follow_reference(parameters, parameters);
    object = object ? object : parameters;
    const json_t *schema = json_object_get(json_object_get(object, "properties"), key);
    schema = schema ? schema : json_object_get(object, "additionalProperties");
    int n_visits = 0;
    unsigned types = gather_types(schema, parameters, &n_visits);
    return types ? types : ANY_TYPE;
}

bool may_retype(const isb_buffer *arguments, argument_value value)
{
    size_t n_bytes = arguments->n_bytes - value.start;
    if (n_bytes == 0)
        return true;
    unsigned written = type_by_first_byte(arguments->bytes[value.start]);
    if (written != TYPE_STRING)
        return (written & (TYPE_NUMBER | TYPE_BOOLEAN)) && !(value.types & written) &&
               (value.types & TYPE_STRING);
    if (!(value.types & TYPE_STRING))
        return true;
    return value.is_bare && value.types != TYPE_STRING &&
           (value.types >= TYPE_NUMBER || n_bytes <= MAX_CONSTANT_BYTES);
}

/* Into `out`, if the string that `json` spells holds just a literal. */
static bool read_quoted_literal(isb_string json, isb_buffer *out)
{
    json_t *string = NULL;
    out->failed = isb_json_load(json, (isb_json_rules){0}, &string, NULL) == ISB_NO_MEMORY;
    if (!string)
        return false;
    const char *start = json_string_value(string);
    scanner text = {start, start + json_string_length(string), true};
    literal_reader reader = {.is_loose = true};
    bool is_literal = read_literal(&reader, &text, out) == FOUND && !skip_blanks(&text);
    json_decref(string);
    return is_literal;
}

void retype(isb_buffer *arguments, argument_value value)
{
    if (arguments->failed || !may_retype(arguments, value))
        return;
    isb_string written = {arguments->bytes + value.start, arguments->n_bytes - value.start};
    isb_buffer other = {0};
    bool replaces = written.text[0] != '"';
    if (replaces) {
        append_literal(&other, "\"");
        isb_buffer_append(&other, written.text, written.n_bytes);
        append_literal(&other, "\"");
    } else if (read_quoted_literal(written, &other) && !other.failed) {
        unsigned type = type_by_first_byte(other.bytes[0]);
        bool is_no_string = value.is_bare && !(value.types & TYPE_STRING);
        replaces = type != TYPE_STRING && ((value.types & type) || is_no_string);
    }
    arguments->failed = other.failed;
    if (replaces) {
        arguments->n_bytes = value.start;
        isb_buffer_append(arguments, other.bytes, other.n_bytes);
    }
    free(other.bytes);
}
