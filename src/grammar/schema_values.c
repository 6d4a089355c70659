/* The term for a value that satisfies a list of schemas. */
#include "grammar/numbers.h"
#include "grammar/schema.h"

#include "base/buffer.h"

#include <stdlib.h>

enum {
    CASE_WORK = 16,
    UNDER_WAY = -1, /* among the document's values: being made, and not yet called */
};

static void narrow(isb_terms *terms, isb_term *term, bool *is_first, isb_term by)
{
    *term = *is_first ? by : isb_both(terms, *term, by);
    *is_first = false;
}

static isb_term without_listed(isb_terms *terms, isb_term term, const json_t *schema,
                               isb_spelling spelling)
{
    const json_t *values = json_object_get(schema, ISB_NONE_OF);
    size_t first = terms->n_stack;
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_is_string(json_array_get(values, i)))
            isb_push(terms, isb_spelled(terms, isb_text_of(json_array_get(values, i)), spelling));
    return isb_except(terms, term, isb_unite(terms, first));
}

/* What stands between a string's quotes. */
static isb_term text_term(isb_document *document, const isb_schemas *list, isb_spelling spelling,
                          bool needs_one_spelling)
{
    isb_compiler *compiler = document->compiler;
    isb_terms *terms = document->terms;
    isb_term term = ISB_NOTHING;
    bool is_free = true;
    for (size_t i = 0; i < list->n; i++) {
        const json_t *schema = list->items[i];
        const json_t *pattern = json_object_get(schema, "pattern");
        const char *format = isb_text_of(json_object_get(schema, "format")).text;
        if (pattern)
            narrow(terms, &term, &is_free,
                   isb_pattern(compiler, isb_text_of(pattern),
                               (isb_pattern_use){spelling, true, ISB_NARROW}));
        if (isb_format_pattern(format))
            narrow(terms, &term, &is_free,
                   isb_pattern(compiler, isb_string_of(isb_format_pattern(format)),
                               (isb_pattern_use){.spelling = spelling}));
        if (strcmp(format, "regex") == 0)
            isb_refuse(compiler, "format \"regex\" cannot be enforced");
        needs_one_spelling |=
            json_object_get(schema, ISB_NO_MATCH) || json_object_get(schema, ISB_NONE_OF);
    }
    uint32_t least = isb_least_count(list, "minLength");
    uint32_t most = isb_most_count(list, "maxLength");
    if (is_free || least > 0 || most != ISB_UNBOUNDED) {
        isb_term character = is_free && !needs_one_spelling ? isb_any_spelling(terms, spelling)
                                                            : isb_any_character(terms, spelling);
        narrow(terms, &term, &is_free, isb_repeat(terms, character, least, most));
    }
    for (size_t i = 0; i < list->n; i++) {
        const json_t *pattern = json_object_get(list->items[i], ISB_NO_MATCH);
        if (pattern)
            term = isb_except(terms, term,
                              isb_pattern(compiler, isb_text_of(pattern),
                                          (isb_pattern_use){spelling, true, ISB_WIDE}));
        term = without_listed(terms, term, list->items[i], spelling);
    }
    return term;
}

static isb_term quoted(isb_terms *terms, const isb_quote *quote, isb_term text)
{
    return ISB_SEQUENCE(terms, quote->mark, isb_except(terms, text, quote->unwanted), quote->mark);
}

static isb_term apply_bounds(isb_document *document, isb_term numbers, const json_t *schema)
{
    isb_terms *terms = document->terms;
    for (int is_upper = 0; is_upper < 2; is_upper++) {
        isb_term (*keep)(isb_terms *, isb_term, const json_t *, bool) =
            is_upper ? isb_numbers_up_to : isb_numbers_from;
        const json_t *bound = json_object_get(schema, is_upper ? "maximum" : "minimum");
        const json_t *open =
            json_object_get(schema, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
        if (bound)
            numbers = keep(terms, numbers, bound, json_is_true(open));
        if (open && !json_is_boolean(open))
            numbers = keep(terms, numbers, open, true);
    }
    const json_t *unwanted = json_object_get(schema, ISB_NONE_OF);
    for (size_t i = 0; i < json_array_size(unwanted); i++) {
        const json_t *value = json_array_get(unwanted, i);
        if (json_is_number(value))
            numbers = isb_either(terms, isb_numbers_from(terms, numbers, value, true),
                                 isb_numbers_up_to(terms, numbers, value, true));
    }
    const json_t *divisor = json_object_get(schema, "multipleOf");
    return divisor ? isb_multiples(document->compiler, numbers, divisor) : numbers;
}

static isb_term number_term(isb_document *document, const isb_schemas *list, int types)
{
    isb_number_kinds kinds = {types & ISB_WHOLE_TYPE, types & ISB_FRACTIONAL_TYPE,
                              !isb_bounds_types(list, ISB_NUMBER_TYPES)};
    for (size_t i = 0; i < list->n; i++)
        kinds.is_free &= !json_object_get(list->items[i], ISB_NONE_OF);
    isb_term numbers = isb_any_number(document->compiler, kinds);
    for (size_t i = 0; numbers && i < list->n; i++)
        numbers = apply_bounds(document, numbers, list->items[i]);
    return numbers;
}

static json_t *only(isb_document *document, json_t *value)
{
    return isb_make_object(document, "const", value, NULL);
}

/* The schema that only this list or object satisfies, by way of its members. */
static json_t *as_schema(isb_document *document, json_t *value)
{
    json_t *noted = isb_noted(document, value, ISB_NOTE_AS_SCHEMA);
    if (noted)
        return noted;
    json_t *items = isb_make_list(document, NULL);
    json_t *names = isb_make_list(document, NULL);
    json_t *members = isb_make_object(document, NULL);
    for (size_t i = 0; i < json_array_size(value); i++)
        isb_append(document, items, only(document, json_array_get(value, i)));
    ISB_EACH_MEMBER (item, value) {
        const char *name = json_object_iter_key(item);
        isb_append(document, names, isb_keep(document, json_string_nocheck(name)));
        isb_terms_check(document->terms,
                        json_object_set_nocheck(members, name,
                                                only(document, json_object_iter_value(item))) == 0);
    }
    json_t *count = isb_keep(document, json_integer((json_int_t)json_array_size(value)));
    json_t *schema = isb_make_object(document, "items", items, "minItems", count, "maxItems", count,
                                     "properties", members, "required", names,
                                     "additionalProperties", json_false(), NULL);
    return isb_note(document, value, ISB_NOTE_AS_SCHEMA, json_incref(schema));
}

static isb_term listed_container(isb_document *document, isb_schemas *list, json_t *value,
                                 const isb_notation *notation)
{
    size_t n_before = list->n;
    isb_add_schema(document, list, as_schema(document, value));
    isb_term term = json_is_array(value) ? isb_array_term(document, list, notation)
                                         : isb_object_term(document, list, notation);
    list->n = n_before;
    return term;
}

static isb_term word_term(const isb_notation *notation, const json_t *value)
{
    return json_is_null(value)   ? notation->null
           : json_is_true(value) ? notation->yes
                                 : notation->no;
}

static void push_listed(isb_document *document, isb_schemas *list, int types, isb_style style)
{
    isb_terms *terms = document->terms;
    bool bounds_text = types & ISB_STRING_TYPE && isb_bounds_types(list, ISB_STRING_TYPE);
    bool bounds_numbers = isb_bounds_types(list, ISB_NUMBER_TYPES);
    isb_term texts = bounds_text ? text_term(document, list, (isb_spelling){0}, true) : ISB_NOTHING;
    isb_term numbers = bounds_numbers ? number_term(document, list, types) : ISB_NOTHING;
    size_t n_values = 0;
    const json_t *holder = isb_find_listed(list, &n_values);
    for (size_t i = 0; i < n_values && terms->status == ISB_OK; i++) {
        json_t *value = isb_listed_value(holder, i);
        char room[ISB_DECIMAL_BYTES];
        if (!(isb_type_of_value(value) & types) || !isb_lists_allow(document, list, holder, value))
            continue;
        if (json_is_string(value)) {
            const isb_quote *quote = style.scalars->quotes;
            bool fits = !bounds_text || isb_matches(terms, texts, isb_text_of(value));
            for (; fits && quote < style.scalars->quotes + style.scalars->n_quotes; quote++)
                isb_push(terms, quoted(terms, quote,
                                       isb_spelled(terms, isb_text_of(value), quote->spelling)));
        } else if (json_is_number(value)) {
            isb_string text = isb_decimal(isb_number_value(value), room);
            bool may_end_in_zero =
                json_is_real(value) && !strchr(room, '.') && types & ISB_FRACTIONAL_TYPE;
            isb_term zero = isb_literal(terms, isb_string_of(may_end_in_zero ? ".0" : ""));
            isb_terms_spend(terms, CASE_WORK * text.n_bytes);
            if (!bounds_numbers || isb_matches(terms, numbers, text))
                isb_push(terms,
                         isb_concat(terms, isb_literal(terms, text), isb_optional(terms, zero)));
        } else if (json_is_array(value) || json_is_object(value)) {
            isb_push(terms, listed_container(document, list, value, style.containers));
        } else {
            isb_push(terms, word_term(style.scalars, value));
        }
    }
}

/* We cannot write "any list but this one". */
static int types_with_exceptions(isb_terms *terms, const isb_schemas *list)
{
    int types = 0;
    for (size_t i = 0; i < list->n; i++) {
        const json_t *values = json_object_get(list->items[i], ISB_NONE_OF);
        isb_terms_spend(terms, json_array_size(values));
        for (size_t k = 0; k < json_array_size(values); k++)
            types |= isb_type_of_value(json_array_get(values, k));
    }
    return types & (ISB_ARRAY_TYPE | ISB_OBJECT_TYPE);
}

static void push_case(isb_document *document, isb_schemas *list, const void *user)
{
    isb_terms *terms = document->terms;
    isb_style style = *(const isb_style *)user;
    const isb_notation *notation = style.scalars;
    int types = notation->is_for_names ? ISB_STRING_TYPE : ISB_ALL_TYPES;
    for (size_t i = 0; i < list->n; i++)
        types &= isb_types_of(list->items[i]);
    if (!isb_terms_spend(terms, CASE_WORK * (1 + list->n)))
        return;
    if (isb_find_listed(list, &(size_t){0})) {
        push_listed(document, list, types, style);
        return;
    }
    json_t *words[] = {json_null(), json_true(), json_false()};
    for (size_t i = 0; i < ISB_COUNT(words); i++)
        if (types & isb_type_of_value(words[i]) && isb_lists_allow(document, list, NULL, words[i]))
            isb_push(terms, word_term(notation, words[i]));
    if (types & ISB_NUMBER_TYPES)
        isb_push(terms, number_term(document, list, types));
    for (size_t i = 0; types & ISB_STRING_TYPE && i < notation->n_quotes; i++) {
        const isb_quote *quote = &notation->quotes[i];
        isb_push(terms, quoted(terms, quote,
                               text_term(document, list, quote->spelling, notation->is_for_names)));
    }
    if (types & types_with_exceptions(terms, list))
        isb_refuse(
            document->compiler,
            "a const or an enum of lists or objects cannot be enforced under not, if or oneOf");
    if (types & ISB_ARRAY_TYPE)
        isb_push(terms, isb_array_term(document, list, style.containers));
    if (types & ISB_OBJECT_TYPE)
        isb_push(terms, isb_object_term(document, list, style.containers));
}

static isb_term make_value(isb_document *document, isb_schemas *list, isb_style style,
                           json_t *entry)
{
    isb_terms *terms = document->terms;
    size_t first = terms->n_stack;
    isb_visit_cases(document, list, push_case, &style);
    isb_term term = isb_unite(terms, first);
    if (json_integer_value(entry) != UNDER_WAY)
        isb_define(terms, (isb_term)json_integer_value(entry), term);
    json_integer_set(entry, term);
    return term;
}

isb_term isb_value_term(isb_document *document, isb_schemas *list, isb_style style)
{
    isb_terms *terms = document->terms;
    if (list->is_false || !isb_terms_spend(terms, 4 + list->n))
        return ISB_NOTHING;
    isb_buffer key = {0};
    isb_buffer_append(&key, &style, sizeof style);
    isb_buffer_append(&key, (const void *)list->items, list->n * sizeof(json_t *));
    json_t *entry = key.failed ? NULL : json_object_getn(document->values, key.bytes, key.n_bytes);
    bool is_new = !entry;
    if (is_new && !key.failed) {
        entry = json_integer(UNDER_WAY);
        key.failed =
            json_object_setn_new_nocheck(document->values, key.bytes, key.n_bytes, entry) != 0;
    }
    free(key.bytes);
    if (!isb_terms_check(terms, !key.failed))
        return ISB_NOTHING;
    if (is_new)
        return make_value(document, list, style, entry);
    if (json_integer_value(entry) == UNDER_WAY)
        json_integer_set(entry, isb_call(terms, false));
    return (isb_term)json_integer_value(entry);
}

isb_term isb_schema(isb_compiler *compiler, json_t *schema, json_t *notation)
{
    isb_document document;
    isb_schemas list = {0};
    isb_term term = ISB_NOTHING;
    if (isb_document_open(&document, compiler, schema)) {
        isb_notation_read(compiler, notation, document.notations);
        for (size_t i = 0; i < ISB_MAX_NOTATIONS; i++) {
            const isb_notation *of = &document.notations[i];
            isb_spelling spelling = of->bare_keys ? (isb_spelling){0} : of->quotes[0].spelling;
            document.names[i] = (isb_notation){.quotes = {{ISB_EMPTY, spelling, ISB_NOTHING}},
                                               .n_quotes = 1,
                                               .is_for_names = true};
        }
        isb_add_schema(&document, &list, schema);
        term =
            isb_value_term(&document, &list, (isb_style){document.notations, document.notations});
    }
    free((void *)list.items);
    isb_document_release(&document);
    return term;
}
