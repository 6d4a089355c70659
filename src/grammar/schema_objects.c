/* An object has the keys that its schemas list, in their order, and then any others. */
#include "grammar/schema.h"

#include <stdlib.h>

enum {
    /* The choices among optional keys are nested in runs, or they would take n^2 memory. */
    RUN_KEYS = 64,
};

typedef struct listed_key {
    const char *name;
    bool is_required;
} listed_key;

typedef struct key_pattern {
    isb_string text;
    json_t *schema;
    size_t owner; /* among the object's schemas */
    bool may_match, must_match;
} key_pattern;

typedef struct object {
    isb_document *document;
    isb_terms *terms;
    const isb_schemas *list;
    const isb_notation *notation;
    isb_spelling spelling; /* of keys */
    isb_term names;        /* that propertyNames allows */

    listed_key *keys;
    size_t n_keys, keys_room;
    key_pattern *patterns;
    size_t n_patterns, patterns_room;
} object;

static void add_key(object *o, json_t *places, const char *name, bool is_required)
{
    const json_t *place = json_object_get(places, name);
    if (!isb_terms_spend(o->terms, 8 + strlen(name) / 8))
        return;
    size_t index = place ? (size_t)json_integer_value(place) : o->n_keys;
    if (index < o->n_keys)
        o->keys[index].is_required |= is_required;
    else if (isb_terms_check(o->terms,
                             ISB_GROW(o->keys, o->keys_room, o->n_keys + 1) &&
                                 json_object_set_new_nocheck(
                                     places, name, json_integer((json_int_t)o->n_keys)) == 0))
        o->keys[o->n_keys++] = (listed_key){name, is_required};
}

/* As Jinja's dictsort has them. */
static int compare_keys(const void *a, const void *b)
{
    int order = strcasecmp(((const listed_key *)a)->name, ((const listed_key *)b)->name);
    return order ? order : strcmp(((const listed_key *)a)->name, ((const listed_key *)b)->name);
}

static void gather(object *o)
{
    json_t *places = json_object();
    for (size_t i = 0; i < o->list->n; i++) {
        ISB_EACH_MEMBER (item, json_object_get(o->list->items[i], "properties"))
            add_key(o, places, json_object_iter_key(item), false);
        ISB_EACH_MEMBER (item, json_object_get(o->list->items[i], "patternProperties"))
            if (isb_terms_check(o->terms,
                                ISB_GROW(o->patterns, o->patterns_room, o->n_patterns + 1)))
                o->patterns[o->n_patterns++] =
                    (key_pattern){isb_string_of(json_object_iter_key(item)),
                                  json_object_iter_value(item), .owner = i};
    }
    for (size_t i = 0; i < o->list->n; i++) {
        const json_t *required = json_object_get(o->list->items[i], "required");
        for (size_t k = 0; k < json_array_size(required); k++)
            add_key(o, places, json_string_value(json_array_get(required, k)), true);
    }
    json_decref(places);
    if (o->notation->sorted && o->n_keys > 0)
        qsort(o->keys, o->n_keys, sizeof *o->keys, compare_keys);
}

/* Gives whether propertyNames bounds them. */
static bool find_names(object *o)
{
    const isb_notation *notation = &o->document->names[o->notation - o->document->notations];
    isb_schemas names = {0};
    for (size_t i = 0; i < o->list->n; i++)
        isb_add_schema(o->document, &names, json_object_get(o->list->items[i], "propertyNames"));
    o->spelling = notation->quotes[0].spelling;
    o->names = isb_value_term(o->document, &names, (isb_style){notation, notation});
    free((void *)names.items);
    return names.n > 0 || names.is_false;
}

static isb_term pattern_term(const object *o, const key_pattern *pattern, isb_reading reading)
{
    return isb_pattern(o->document->compiler, pattern->text,
                       (isb_pattern_use){o->spelling, true, reading});
}

/* `name` is NULL for keys that are not listed. The patterns say whether they match. */
static isb_term member_term(const object *o, const char *name, isb_term key)
{
    const isb_notation *notation = o->notation;
    isb_schemas value = {0};
    isb_terms_spend(o->terms, o->list->n + o->n_patterns);
    for (size_t i = 0, k = 0; key && i < o->list->n; i++) {
        const json_t *schema = o->list->items[i];
        json_t *listed = name ? json_object_get(json_object_get(schema, "properties"), name) : NULL;
        json_t *rest = json_object_get(schema, "additionalProperties");
        bool is_covered = listed != NULL;
        isb_add_schema(o->document, &value, listed);
        for (; k < o->n_patterns && o->patterns[k].owner == i; k++) {
            isb_add_schema(o->document, &value,
                           o->patterns[k].may_match ? o->patterns[k].schema : NULL);
            is_covered |= o->patterns[k].must_match;
        }
        if (!is_covered)
            isb_add_schema(o->document, &value,
                           rest ? rest : json_object_get(schema, "unevaluatedProperties"));
    }
    isb_term term =
        key ? isb_value_term(o->document, &value, (isb_style){notation, notation->nested})
            : ISB_NOTHING;
    free((void *)value.items);
    return ISB_SEQUENCE(o->terms, notation->before_key, key, notation->after_key, term,
                        notation->after_value);
}

static isb_term quote_key(const object *o, const isb_quote *quote, isb_term text)
{
    if (o->notation->bare_keys)
        return text;
    return ISB_SEQUENCE(o->terms, quote->mark, isb_except(o->terms, text, quote->unwanted),
                        quote->mark);
}

static isb_term listed_member(object *o, const char *name, bool has_name_rule)
{
    isb_terms *terms = o->terms;
    isb_term text = isb_spelled(terms, isb_string_of(name), o->spelling);
    if (has_name_rule && !isb_both(terms, text, o->names))
        return ISB_NOTHING;
    for (size_t i = 0; i < o->n_patterns; i++) {
        key_pattern *pattern = &o->patterns[i];
        pattern->may_match = isb_both(terms, text, pattern_term(o, pattern, ISB_WIDE));
        pattern->must_match = isb_both(terms, text, pattern_term(o, pattern, ISB_NARROW));
    }
    size_t first = terms->n_stack;
    for (size_t i = 0; i < (o->notation->bare_keys ? 1 : o->notation->n_quotes); i++) {
        const isb_quote *quote = &o->notation->quotes[i];
        isb_push(terms,
                 quote_key(o, quote,
                           i ? isb_spelled(terms, isb_string_of(name), quote->spelling) : text));
    }
    return member_term(o, name, isb_unite(terms, first));
}

/* Splits the names by whether they match each pattern from `index` on. */
static isb_term other_members(object *o, isb_term names, size_t index)
{
    isb_terms *terms = o->terms;
    if (!names || index == o->n_patterns)
        return member_term(o, NULL, quote_key(o, o->notation->quotes, names));
    if (!isb_terms_descend(terms))
        return ISB_NOTHING;
    key_pattern *pattern = &o->patterns[index];
    pattern->may_match = pattern->must_match = true;
    isb_term matching =
        other_members(o, isb_both(terms, names, pattern_term(o, pattern, ISB_NARROW)), index + 1);
    pattern->may_match = pattern->must_match = false;
    isb_term others =
        other_members(o, isb_except(terms, names, pattern_term(o, pattern, ISB_WIDE)), index + 1);
    terms->depth--;
    return isb_either(terms, matching, others);
}

static isb_term other_member(object *o, bool has_name_rule)
{
    isb_terms *terms = o->terms;
    isb_term names = o->names;
    if (o->notation->bare_keys)
        names = isb_both(terms, names,
                         isb_pattern(o->document->compiler, isb_string_of("[A-Za-z0-9_.-]+"),
                                     (isb_pattern_use){0}));
    else if (!has_name_rule && o->n_keys == 0 && o->n_patterns == 0)
        names = isb_star(terms, isb_any_spelling(terms, o->spelling));
    size_t first = terms->n_stack;
    for (size_t i = 0; i < o->n_keys; i++)
        isb_push(terms, isb_spelled(terms, isb_string_of(o->keys[i].name), o->spelling));
    return other_members(o, isb_except(terms, names, isb_unite(terms, first)), 0);
}

static isb_term wrap(isb_terms *terms, isb_term term)
{
    isb_term call = term ? isb_call(terms, isb_is_nullable(terms, term)) : ISB_NOTHING;
    isb_define(terms, call, term);
    return call;
}

/* One member or more. Sets whether none would do as well. */
static isb_term some_members(object *o, bool *may_be_empty)
{
    isb_terms *terms = o->terms;
    isb_term comma = isb_concat(terms, o->notation->comma, o->notation->space);
    uint32_t least = isb_least_count(o->list, "minProperties");
    uint32_t most = isb_most_count(o->list, "maxProperties");
    bool has_name_rule = find_names(o);
    isb_term other = other_member(o, has_name_rule);
    if (other && least > o->n_keys + 1)
        return isb_refuse(
            o->document->compiler,
            "minProperties %u cannot be enforced: keys that are not listed could repeat", least);

    /* next[c]: what follows a comma after c members. Higher counts are all alike. */
    uint32_t top = (uint32_t)ISB_MIN(most == ISB_UNBOUNDED ? least : most, o->n_keys);
    isb_term *next = least <= most ? calloc((size_t)top + 1, sizeof *next) : NULL;
    isb_terms_check(terms, next || least > most);
    if (!next)
        return ISB_NOTHING;
    for (uint32_t c = least ? least - 1 : 0; c <= top && c < most; c++)
        next[c] = isb_concat(terms, other,
                             isb_repeat(terms, isb_concat(terms, comma, other), 0,
                                        most == ISB_UNBOUNDED ? most : most - c - 1));
    bool may_end = true;
    for (size_t i = o->n_keys; i-- > 0 && isb_terms_spend(terms, top);) {
        isb_term member = listed_member(o, o->keys[i].name, has_name_rule);
        for (uint32_t c = 0; c <= top; c++) {
            isb_term after = isb_either(terms, isb_concat(terms, comma, next[ISB_MIN(c + 1, top)]),
                                        may_end && c + 1 >= least ? ISB_EMPTY : ISB_NOTHING);
            next[c] = isb_either(terms, c < most ? isb_concat(terms, member, after) : ISB_NOTHING,
                                 o->keys[i].is_required ? ISB_NOTHING : next[c]);
            next[c] = i % RUN_KEYS == RUN_KEYS - 1 ? wrap(terms, next[c]) : next[c];
        }
        may_end &= !o->keys[i].is_required;
    }
    *may_be_empty = may_end && least == 0;
    isb_term members = next[0];
    free(next);
    return members;
}

isb_term isb_object_term(isb_document *document, const isb_schemas *list,
                         const isb_notation *notation)
{
    isb_terms *terms = document->terms;
    object o = {document, terms, list, .notation = notation};
    bool may_be_empty = false;
    gather(&o);
    isb_term members = some_members(&o, &may_be_empty);
    free(o.keys);
    free(o.patterns);
    isb_term inside =
        isb_either(terms, ISB_SEQUENCE(terms, members, notation->space, notation->close),
                   may_be_empty ? notation->close : ISB_NOTHING);
    return ISB_SEQUENCE(terms, notation->open, notation->space, inside);
}
