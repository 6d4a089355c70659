/* A schema's document: its draft, and what its references name. Nothing is ever fetched. */
#include "grammar/schema.h"

#include "base/buffer.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>

enum {
    JSON_WORK = 40, /* for a value that is kept */
};

typedef struct note_key {
    const json_t *about;
    size_t kind;
} note_key;

json_t *isb_noted(const isb_document *document, const json_t *about, isb_note_kind kind)
{
    return json_object_getn(document->notes, (const char *)&(note_key){about, kind},
                            sizeof(note_key));
}

json_t *isb_note(isb_document *document, const json_t *about, isb_note_kind kind, json_t *note)
{
    bool ok = json_object_setn_new_nocheck(document->notes, (const char *)&(note_key){about, kind},
                                           sizeof(note_key), note) == 0;
    isb_terms_spend(document->terms, JSON_WORK);
    isb_terms_check(document->terms, ok);
    return ok ? note : NULL;
}

json_t *isb_keep(isb_document *document, json_t *value)
{
    bool ok = json_array_append_new(document->made, value) == 0;
    isb_terms_spend(document->terms, JSON_WORK);
    isb_terms_check(document->terms, ok);
    return ok ? value : NULL;
}

json_t *isb_make_object(isb_document *document, ...)
{
    json_t *object = isb_keep(document, json_object());
    va_list pairs;
    va_start(pairs, document);
    for (const char *key; (key = va_arg(pairs, const char *));)
        isb_terms_check(document->terms,
                        json_object_set_nocheck(object, key, va_arg(pairs, json_t *)) == 0);
    va_end(pairs);
    return object;
}

void isb_append(isb_document *document, json_t *list, json_t *item)
{
    isb_terms_check(document->terms, json_array_append(list, item) == 0);
}

json_t *isb_make_list(isb_document *document, ...)
{
    json_t *list = isb_keep(document, json_array());
    va_list items;
    va_start(items, document);
    for (json_t *item; (item = va_arg(items, json_t *));)
        isb_append(document, list, item);
    va_end(items);
    return list;
}

/* `reference` as seen from `base`, which has no fragment. */
static json_t *resolve(isb_document *document, const char *base, const char *reference)
{
    size_t n_kept = strlen(base);
    const char *authority = strstr(base, "//");
    if (reference[strcspn(reference, ":/?#")] == ':')
        n_kept = 0;
    else if (reference[0] == '/')
        n_kept = authority ? (size_t)(authority + 2 - base) + strcspn(authority + 2, "/") : 0;
    else if (reference[0] && reference[0] != '#')
        n_kept = strrchr(base, '/') ? (size_t)(strrchr(base, '/') + 1 - base) : 0;
    reference += strncmp(reference, "./", 2) == 0 ? 2 : 0;
    isb_buffer uri = {0};
    isb_buffer_append(&uri, base, n_kept);
    isb_buffer_append(&uri, reference, strlen(reference));
    isb_terms_spend(document->terms, uri.n_bytes / 8);
    json_t *resolved = isb_keep(document, uri.failed ? NULL : json_string_nocheck(uri.bytes));
    free(uri.bytes);
    return resolved;
}

static void name_resource(isb_document *document, const char *uri, size_t n_bytes, json_t *schema)
{
    if (!json_object_getn(document->resources, uri, n_bytes))
        isb_terms_check(document->terms,
                        json_object_setn_nocheck(document->resources, uri, n_bytes, schema) == 0);
}

/* Gives the base of the references in and under `schema`. */
static json_t *take_names(isb_document *document, json_t *schema, json_t *base)
{
    const char *id =
        json_string_value(json_object_get(schema, document->draft == 4 ? "id" : "$id"));
    if (id && !isb_is_only_reference(document, schema)) {
        isb_string uri = isb_text_of(resolve(document, isb_text_of(base).text, id));
        size_t n_base = strcspn(uri.text, "#");
        name_resource(document, uri.text, uri.n_bytes > n_base + 1 ? uri.n_bytes : n_base, schema);
        base = isb_keep(document, json_stringn_nocheck(uri.text, n_base));
    }
    const char *anchor = json_string_value(json_object_get(schema, "$anchor"));
    if (anchor) {
        json_t *uri = isb_keep(document, json_sprintf("%s#%s", isb_text_of(base).text, anchor));
        name_resource(document, isb_text_of(uri).text, isb_text_of(uri).n_bytes, schema);
    }
    return base;
}

static void survey(isb_document *document, json_t *schema, json_t *base)
{
    for (size_t i = 0; i < json_array_size(schema); i++)
        survey(document, json_array_get(schema, i), base);
    if (!json_is_object(schema) || isb_noted(document, schema, ISB_NOTE_BASE) ||
        !isb_terms_spend(document->terms, 1))
        return;
    base = take_names(document, schema, base);
    isb_note(document, schema, ISB_NOTE_BASE, json_incref(base));
    ISB_EACH_MEMBER (item, schema) {
        const char *name = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        const isb_keyword *keyword = isb_find_keyword(name);
        if (keyword && keyword->shape < ISB_SCHEMA_MAP)
            survey(document, value, base);
        else if (keyword ? keyword->shape <= ISB_DEPENDENCY_MAP
                         : strcmp(name, "$defs") == 0 || strcmp(name, "definitions") == 0)
            ISB_EACH_MEMBER (member, value)
                survey(document, json_object_iter_value(member), base);
    }
}

/* Decodes in place. Gives the end of the step. */
static char *decode_step(char *step)
{
    char *to = step;
    for (; *step && *step != '/'; step++) {
        bool is_escape = step[0] == '~' && (step[1] == '0' || step[1] == '1');
        *to++ = (char)(!is_escape ? *step : *++step == '0' ? '~' : '/');
    }
    char *next = *step ? step + 1 : NULL;
    *to = '\0';
    return next;
}

static void decode_percents(char *text)
{
    char *to = text;
    for (; *text; text++) {
        bool is_escape = text[0] == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2]);
        *to++ = (char)(is_escape ? strtol((char[]){text[1], text[2], 0}, NULL, 16) : *text);
        text += is_escape ? 2 : 0;
    }
    *to = '\0';
}

static json_t *follow_pointer(isb_document *document, json_t *value, const char *pointer)
{
    char *copy = strdup(pointer);
    if (!isb_terms_check(document->terms, copy != NULL))
        value = NULL;
    else
        decode_percents(copy);
    json_t *base = NULL;
    for (char *step = copy, *next = NULL; value && step; step = next) {
        json_t *own_base = isb_noted(document, value, ISB_NOTE_BASE);
        base = own_base ? own_base : base;
        next = decode_step(step);
        char *end = NULL;
        size_t index = strtoul(step, &end, 10);
        value = json_is_array(value) && *step && !*end ? json_array_get(value, index)
                                                       : json_object_get(value, step);
    }
    free(copy);
    survey(document, value, base); /* it may lie under a word that is no keyword */
    return value;
}

json_t *isb_target_of(isb_document *document, json_t *schema)
{
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    json_t *noted = reference ? isb_noted(document, schema, ISB_NOTE_TARGET) : NULL;
    if (!reference || noted)
        return noted;
    json_t *base = isb_noted(document, schema, ISB_NOTE_BASE);
    const char *uri = isb_text_of(resolve(document, isb_text_of(base).text, reference)).text;
    const char *fragment = uri + strcspn(uri, "#");
    bool is_anchor = fragment[0] && fragment[1] && fragment[1] != '/';
    json_t *target = json_object_getn(document->resources, uri,
                                      is_anchor ? strlen(uri) : (size_t)(fragment - uri));
    if (fragment[0] && fragment[1] == '/')
        target = follow_pointer(document, target, fragment + 2);
    if (target)
        return isb_note(document, schema, ISB_NOTE_TARGET, json_incref(target));
    isb_refuse(document->compiler, "$ref \"%.200s\" names nothing in this schema", reference);
    return NULL;
}

static int read_draft(const json_t *root)
{
    const char *uri = isb_text_of(json_object_get(root, "$schema")).text;
    const char *old = strstr(uri, "/draft-0");
    return old ? old[strlen("/draft-0")] - '0' : strstr(uri, "/2019-09/") ? 2019 : 2020;
}

bool isb_document_open(isb_document *document, isb_compiler *compiler, json_t *root)
{
    *document = (isb_document){compiler,
                               compiler->terms,
                               read_draft(root),
                               .resources = json_object(),
                               .made = json_array(),
                               .notes = json_object(),
                               .values = json_object()};
    if (!isb_terms_check(compiler->terms, document->resources && document->made &&
                                              document->notes && document->values))
        return false;
    if (document->draft < 4)
        isb_refuse(compiler, "$schema: drafts before 4 are not supported");
    name_resource(document, "", 0, root);
    survey(document, root, isb_keep(document, json_string("")));
    /* Its id may have a fragment, and still name the whole. */
    isb_string base = isb_text_of(isb_noted(document, root, ISB_NOTE_BASE));
    name_resource(document, base.text, base.n_bytes, root);
    return compiler->terms->status == ISB_OK;
}

void isb_document_release(isb_document *document)
{
    json_decref(document->resources);
    json_decref(document->notes);
    json_decref(document->made);
    json_decref(document->values);
}
