/* Inside the compiler of JSON Schema.
 *
 * A value must satisfy a list of schemas at once. References and allOf only lengthen that list.
 * Each choice, such as anyOf, splits it into cases, and `not` is first rewritten as a choice. What
 * is left of a case is keywords that bound one type each. A term may leave out valid values, but
 * never takes an invalid one. */
#ifndef ISB_GRAMMAR_SCHEMA_H
#define ISB_GRAMMAR_SCHEMA_H

#include "grammar/notation.h"

enum {
    ISB_NULL_TYPE = 1,
    ISB_BOOLEAN_TYPE = 2,
    ISB_WHOLE_TYPE = 4,
    ISB_FRACTIONAL_TYPE = 8,
    ISB_NUMBER_TYPES = ISB_WHOLE_TYPE | ISB_FRACTIONAL_TYPE,
    ISB_STRING_TYPE = 16,
    ISB_ARRAY_TYPE = 32,
    ISB_OBJECT_TYPE = 64,
    ISB_ALL_TYPES = 127,
};

/* Keywords of the schemas that we make. They are no UTF-8, so no document has them. */
#define ISB_TYPES "\377types"          /* a mask of the types above */
#define ISB_NONE_OF "\377noneOf"       /* a list of values */
#define ISB_NO_MATCH "\377noMatch"     /* a pattern */
#define ISB_SURELY_NOT "\377surelyNot" /* as `not`, but it may leave out what it cannot express */

typedef struct isb_document {
    isb_compiler *compiler;
    isb_terms *terms;
    int draft; /* 4, 6, 7, or the year */
    bool negates;
    const char *early_keyword; /* one that was used, though the draft does not have it */

    json_t *resources; /* by URI */
    json_t *made;      /* keeps the schemas that we make, since their addresses are keys */
    json_t *notes;     /* see isb_note */
    json_t *values;    /* the terms made so far */
    isb_notation notations[ISB_MAX_NOTATIONS], names[ISB_MAX_NOTATIONS];
} isb_document;

/* Schemas that must all hold. Each is an object with a keyword of its own. */
typedef struct isb_schemas {
    json_t **items;
    size_t n, room;
    bool is_false;
} isb_schemas;

/* ---- The document (schema_document.c) -------------------------------------------------------- */

typedef enum isb_note_kind {
    ISB_NOTE_BASE,
    ISB_NOTE_CHECK,
    ISB_NOTE_TARGET,
    ISB_NOTE_CHOICES,
    ISB_NOTE_NOT,
    ISB_NOTE_SURELY_NOT,
    ISB_NOTE_AS_SCHEMA,
} isb_note_kind;

/* Release it whether or not it opens. */
bool isb_document_open(isb_document *document, isb_compiler *compiler, json_t *root);
void isb_document_release(isb_document *document);

/* What has been worked out about a value, or NULL. The second takes over `note`, and lends it back.
 */
json_t *isb_noted(const isb_document *document, const json_t *about, isb_note_kind kind);
json_t *isb_note(isb_document *document, const json_t *about, isb_note_kind kind, json_t *note);

/* Takes over a value, which is NULL if memory ran out, and lends it until the release. */
json_t *isb_keep(isb_document *document, json_t *value);

/* The schema that its $ref names, or NULL. */
json_t *isb_target_of(isb_document *document, json_t *schema);

/* Before draft 2019-09, all else beside a $ref is ignored. */
static inline bool isb_is_only_reference(const isb_document *document, const json_t *schema)
{
    return document->draft <= 7 && json_object_get(schema, "$ref");
}

/* ---- Keywords (schema_keywords.c) ------------------------------------------------------------ */

typedef enum isb_keyword_shape {
    ISB_ONE_SCHEMA,
    ISB_SCHEMA_LIST,
    ISB_SCHEMA_OR_LIST,
    ISB_SCHEMA_MAP,
    ISB_DEPENDENCY_MAP, /* of schemas or lists of names */
    ISB_ANY_VALUE,
    ISB_VALUE_LIST,
    ISB_NAME_LIST,
    ISB_TYPE_NAMES,
    ISB_ONE_STRING,
    ISB_ONE_NUMBER,
    ISB_NUMBER_OR_FLAG,
    ISB_ONE_COUNT,
    ISB_ONE_FLAG,
    ISB_REFUSED,
} isb_keyword_shape;

typedef struct isb_keyword {
    const char *name;
    isb_keyword_shape shape;
    int types; /* the types that it bounds; or 0 if its schemas apply to the value itself */
    int first_draft;
} isb_keyword;

/* NULL for an annotation, or a word that JSON Schema does not have. */
const isb_keyword *isb_find_keyword(const char *name);

/* Checks the keywords of `schema`, and of those that apply to the same value. */
bool isb_check_schema(isb_document *document, json_t *schema);

/* The types that its `type` allows. */
int isb_types_of(const json_t *schema);
int isb_type_of_value(const json_t *value);

/* The tightest of the list's counts, such as maxItems. ISB_UNBOUNDED or 0 if there is none. */
uint32_t isb_least_count(const isb_schemas *list, const char *keyword);
uint32_t isb_most_count(const isb_schemas *list, const char *keyword);

/* Whether any of the list has a keyword that bounds only these types. */
bool isb_bounds_types(const isb_schemas *list, int types);

/* ---- Logic (schema_logic.c, schema_negation.c) ----------------------------------------------- */

/* `schema` may be NULL. Free the list's items afterwards. */
void isb_add_schema(isb_document *document, isb_schemas *list, json_t *schema);

/* The types of value that may satisfy the list, whatever its choices. Never too few. */
int isb_possible_types(isb_document *document, const isb_schemas *list);

/* Whether every type, enum and const of the list allows a value, which `holder` lists if it is not
 * NULL. */
bool isb_lists_allow(isb_document *document, const isb_schemas *list, const json_t *holder,
                     json_t *value);

/* The first schema with a const or an enum, or NULL. It holds `*n` values. */
json_t *isb_find_listed(const isb_schemas *list, size_t *n);
json_t *isb_listed_value(const json_t *holder, size_t index);

bool isb_equal_values(isb_document *document, json_t *a, json_t *b);

/* Calls `visit` with the list as each case of its choices leaves it. */
typedef void isb_case_fn(isb_document *document, isb_schemas *list, const void *user);
void isb_visit_cases(isb_document *document, isb_schemas *list, isb_case_fn *visit,
                     const void *user);

/* Schemas of which one holds wherever `schema` fails, as a list that the document keeps. */
json_t *isb_ways_to_fail(isb_document *document, json_t *schema, bool may_leave_out);

/* {"not": schema}, the same one each time. */
json_t *isb_negation(isb_document *document, json_t *schema, bool may_leave_out);

/* These make values that the document keeps. They take pairs of a key and a value, or just values,
 * up to a NULL. */
json_t *isb_make_object(isb_document *document, ...);
json_t *isb_make_list(isb_document *document, ...);
void isb_append(isb_document *document, json_t *list, json_t *item);
json_t *isb_of_types(isb_document *document, int types);
json_t *isb_having_key(isb_document *document, const char *key, json_t *schema);
json_t *isb_lacking_key(isb_document *document, const char *key);

/* ---- Terms (schema_values.c, schema_arrays.c, schema_objects.c)
 * -------------------------------------------- */

typedef struct isb_style {
    const isb_notation *scalars, *containers;
} isb_style;

isb_term isb_value_term(isb_document *document, isb_schemas *list, isb_style style);

/* For a list without choices. */
isb_term isb_array_term(isb_document *document, const isb_schemas *list,
                        const isb_notation *notation);
isb_term isb_object_term(isb_document *document, const isb_schemas *list,
                         const isb_notation *notation);

#define ISB_EACH_MEMBER(item, object)                   \
    for (void *(item) = json_object_iter(object); item; \
         (item) = json_object_iter_next(object, item))

#endif
