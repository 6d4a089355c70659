#include "grammar/numbers.h"
#include "grammar/schema.h"

#include <stdlib.h>

enum {
    MAX_UNIQUE_VALUES = 12, /* each subset of them is a term */
};

static const json_t *prefix_of(const json_t *schema)
{
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

static isb_schemas item_schemas(isb_document *document, const isb_schemas *list, size_t index)
{
    isb_schemas item = {0};
    for (size_t i = 0; i < list->n; i++) {
        const json_t *schema = list->items[i];
        json_t *items = json_object_get(schema, "items");
        json_t *rest = json_is_array(items) ? json_object_get(schema, "additionalItems") : items;
        json_t *own = json_array_get(prefix_of(schema), index);
        isb_add_schema(document, &item,
                       own    ? own
                       : rest ? rest
                              : json_object_get(schema, "unevaluatedItems"));
        if (json_is_array(items) && json_object_get(schema, "prefixItems"))
            isb_refuse(document->compiler, "beside prefixItems, items must be one schema");
    }
    return item;
}

static isb_term item_term(isb_document *document, const isb_schemas *list, size_t index,
                          isb_style style)
{
    isb_schemas item = item_schemas(document, list, index);
    isb_term term = isb_value_term(document, &item, style);
    free((void *)item.items);
    return term;
}

typedef struct shape {
    uint32_t least, most; /* items */
    size_t n_prefix;
    isb_term comma;
    isb_style style;
} shape;

/* One item or more. */
static isb_term any_items(isb_document *document, const isb_schemas *list, shape s)
{
    isb_terms *terms = document->terms;
    size_t n_own = ISB_MIN(ISB_MAX(s.n_prefix, 1), s.most);
    isb_term rest = ISB_EMPTY;
    if (s.most > n_own)
        rest =
            isb_repeat(terms, isb_concat(terms, s.comma, item_term(document, list, n_own, s.style)),
                       s.least > n_own ? s.least - (uint32_t)n_own : 0,
                       s.most == ISB_UNBOUNDED ? s.most : s.most - (uint32_t)n_own);
    for (size_t i = n_own; i-- > 0;) {
        rest = isb_concat(terms, item_term(document, list, i, s.style), rest);
        if (i > 0)
            rest = isb_either(terms, isb_concat(terms, s.comma, rest),
                              i >= s.least ? ISB_EMPTY : ISB_NOTHING);
    }
    return rest;
}

/* Writes a term for each distinct value that `holder` lists. */
static size_t list_values(isb_document *document, isb_schemas *item, const json_t *holder,
                          size_t n_listed, shape s, isb_term values[MAX_UNIQUE_VALUES])
{
    size_t n_values = 0;
    for (size_t i = 0, n_before = item->n; i < n_listed; i++, item->n = n_before) {
        json_t *value = isb_listed_value(holder, i);
        size_t first = 0;
        while (first < i && !isb_equal_values(document, isb_listed_value(holder, first), value))
            first++;
        isb_add_schema(document, item, isb_make_object(document, "const", value, NULL));
        if (first == i)
            values[n_values++] = isb_value_term(document, item, s.style);
    }
    return n_values;
}

static isb_term listed_items(isb_terms *terms, const isb_term *values, size_t n_values, shape s)
{
    isb_term *rests = calloc((size_t)1 << n_values, sizeof *rests); /* by the set of values used */
    isb_terms_check(terms, rests != NULL);
    if (!rests)
        return ISB_NOTHING;
    for (uint32_t used = 1U << n_values; used-- > 0;) {
        uint32_t n_used = (uint32_t)__builtin_popcount(used);
        size_t first = terms->n_stack;
        for (size_t i = 0; n_used < s.most && i < n_values; i++)
            if (!(used >> i & 1))
                isb_push(terms, isb_concat(terms, values[i], rests[used | 1U << i]));
        rests[used] = isb_unite(terms, first);
        if (used)
            rests[used] = isb_either(terms, isb_concat(terms, s.comma, rests[used]),
                                     n_used >= s.least ? ISB_EMPTY : ISB_NOTHING);
    }
    isb_term items = rests[0];
    free(rests);
    return items;
}

/* Strings and integers, each in one spelling, so that values differ if their texts do. */
static isb_term plain_scalars(isb_document *document, const isb_notation *notation)
{
    isb_terms *terms = document->terms;
    const isb_quote *quote = notation->quotes;
    isb_term text = isb_star(terms, isb_any_character(terms, quote->spelling));
    return isb_either(terms, ISB_SEQUENCE(terms, quote->mark, text, quote->mark),
                      isb_any_number(document->compiler, (isb_number_kinds){.whole = true}));
}

static isb_term unique_items(isb_document *document, const isb_schemas *list, shape s)
{
    isb_terms *terms = document->terms;
    isb_schemas item = item_schemas(document, list, 0);
    size_t n_listed = 0;
    const json_t *holder = isb_find_listed(&item, &n_listed);
    bool are_plain = !(isb_possible_types(document, &item) & ~(ISB_STRING_TYPE | ISB_WHOLE_TYPE));
    isb_term items = ISB_NOTHING;
    if (s.n_prefix == 0 && holder && n_listed <= MAX_UNIQUE_VALUES) {
        isb_term values[MAX_UNIQUE_VALUES];
        size_t n_values = list_values(document, &item, holder, n_listed, s, values);
        items = listed_items(terms, values, n_values, s);
    } else if (s.n_prefix == 0 && are_plain) {
        isb_term one = isb_both(terms, isb_value_term(document, &item, s.style),
                                plain_scalars(document, s.style.scalars));
        items = isb_distinct(terms, one, s.comma, s.least, s.most);
    } else {
        isb_refuse(document->compiler,
                   "uniqueItems cannot be enforced, unless items are strings, integers, or an enum "
                   "of up to %d values",
                   MAX_UNIQUE_VALUES);
    }
    free((void *)item.items);
    return items;
}

isb_term isb_array_term(isb_document *document, const isb_schemas *list,
                        const isb_notation *notation)
{
    isb_terms *terms = document->terms;
    shape s = {isb_least_count(list, "minItems"),
               isb_most_count(list, "maxItems"),
               0,
               isb_concat(terms, isb_byte(','), notation->space),
               {notation, notation->nested}};
    bool is_unique = false;
    for (size_t i = 0; i < list->n; i++) {
        s.n_prefix = ISB_MAX(s.n_prefix, json_array_size(prefix_of(list->items[i])));
        is_unique |= s.most > 1 && json_is_true(json_object_get(list->items[i], "uniqueItems"));
    }
    if (s.least > s.most)
        return ISB_NOTHING;
    isb_term items = s.most == 0 ? ISB_NOTHING
                     : is_unique ? unique_items(document, list, s)
                                 : any_items(document, list, s);
    isb_term inside = isb_either(terms, ISB_SEQUENCE(terms, items, notation->space, isb_byte(']')),
                                 s.least == 0 ? isb_byte(']') : ISB_NOTHING);
    return ISB_SEQUENCE(terms, isb_byte('['), notation->space, inside);
}
