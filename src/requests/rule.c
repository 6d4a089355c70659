#include "requests/rule.h"

#include <stdlib.h>

/* The keys of structured_outputs, of which exactly one is set. */
static const char *const kinds[] = {"json", "json_object", "regex", "choice", "structural_tag"};

/* vLLM's clients send the keys that they do not use as null or false. */
static bool is_set(const json_t *value)
{
    return value && !json_is_null(value) && !json_is_false(value);
}

/* A new reference to `value`, or to what it spells if it is a string. */
static json_t *unquoted(json_t *value, isb_error *err)
{
    if (!json_is_string(value))
        return json_incref(value);
    json_t *read = NULL;
    isb_string text = {json_string_value(value), json_string_length(value)};
    (void)isb_json_load(text, (isb_json_rules){.max_depth = MAX_JSON_DEPTH, .from_user = true},
                        &read, err);
    return read;
}

static bool check_kind(const char *kind, json_t *value, isb_error *err)
{
    if (strcmp(kind, "json_object") == 0)
        return json_is_true(value) || fail(err, "structured_outputs.json_object must be true");
    if (strcmp(kind, "regex") == 0)
        return check_text("structured_outputs.regex", value, err);
    if (strcmp(kind, "choice") == 0) {
        bool ok = json_array_size(value) > 0;
        for (size_t i = 0; i < json_array_size(value); i++)
            ok &= json_is_string(json_array_get(value, i));
        return ok || fail(err, "structured_outputs.choice must be a list of one or more strings");
    }
    json_t *read = unquoted(value, NULL);
    bool ok = json_is_object(read) || json_is_boolean(read);
    json_decref(read);
    return ok ||
           fail(err, "structured_outputs.%s must be a JSON object, or a string that holds one",
                kind);
}

static bool check_structured(json_t *asked, isb_error *err)
{
    size_t n_kinds = 0;
    for (void *item = json_object_iter(asked); item; item = json_object_iter_next(asked, item)) {
        const char *name = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        bool is_kind = false;
        for (size_t i = 0; i < COUNT(kinds); i++)
            is_kind |= strcmp(name, kinds[i]) == 0;
        /* There is no other back end to fall back on. */
        if (!is_set(value) || strcmp(name, "disable_fallback") == 0 ||
            strcmp(name, "disable_any_whitespace") == 0)
            continue;
        if (!is_kind)
            return fail(err, "structured_outputs.%s is not supported", name);
        if (!check_kind(name, value, err))
            return false;
        n_kinds++;
    }
    return n_kinds == 1 || fail(err, "structured_outputs needs exactly one of json, json_object, "
                                     "regex, choice and structural_tag");
}

bool is_rule_key(const char *name)
{
    return strcmp(name, "structured_outputs") == 0 || strcmp(name, "response_format") == 0;
}

bool check_rule_key(const char *name, json_t *value, isb_error *err)
{
    if (strcmp(name, "structured_outputs") == 0)
        return check_structured(value, err);
    const json_t *type = isb_json_member(value, "type");
    const json_t *schema = isb_json_member(isb_json_member(value, "json_schema"), "schema");
    if (isb_json_is(type, "json_schema"))
        return json_is_object(schema) || json_is_boolean(schema) ||
               fail(err, "response_format.json_schema.schema must be a JSON Schema");
    return isb_json_is(type, "text") || isb_json_is(type, "json_object") ||
           isb_json_is(type, "structural_tag") ||
           fail(err,
                "response_format.type must be text, json_object, json_schema or structural_tag");
}

static json_t *asked_response(const json_t *settings)
{
    json_t *response = isb_json_member(settings, "response_format");
    return isb_json_is(isb_json_member(response, "type"), "text") ? NULL : response;
}

bool asks_for_rule(const json_t *settings)
{
    return asked_response(settings) || isb_json_member(settings, "structured_outputs");
}

static json_t *asked_tag(const json_t *settings)
{
    json_t *response = asked_response(settings);
    json_t *tag =
        isb_json_member(isb_json_member(settings, "structured_outputs"), "structural_tag");
    return isb_json_is(isb_json_member(response, "type"), "structural_tag") ? response
           : is_set(tag)                                                    ? tag
                                                                            : NULL;
}

/* Takes over `schema`. */
static json_t *schema_format(json_t *schema)
{
    return json_pack("{ssso}", "type", "json_schema", "json_schema", schema);
}

/* The older form lists `structures`, each with a schema, and their `triggers`. */
static json_t *tag_format(json_t *tag)
{
    const json_t *structures = isb_json_member(tag, "structures");
    if (!structures)
        return json_incref(isb_json_member(tag, "format") ? isb_json_member(tag, "format") : tag);
    json_t *tags = json_array();
    for (size_t i = 0; i < json_array_size(structures); i++) {
        const json_t *one = json_array_get(structures, i);
        json_t *schema = isb_json_member(one, "schema");
        tags = push(tags, json_pack("{sO?sosO?}", "begin", json_object_get(one, "begin"), "content",
                                    schema_format(schema ? json_incref(schema) : json_null()),
                                    "end", json_object_get(one, "end")));
    }
    return json_pack("{sssO?so}", "type", "triggered_tags", "triggers",
                     json_object_get(tag, "triggers"), "tags", tags);
}

json_t *answer_format(const json_t *settings)
{
    const json_t *asked = isb_json_member(settings, "structured_outputs");
    json_t *schema =
        isb_json_member(isb_json_member(asked_response(settings), "json_schema"), "schema");
    schema = is_set(json_object_get(asked, "json")) ? json_object_get(asked, "json") : schema;
    if (!asks_for_rule(settings))
        return NULL;
    if (asked_tag(settings)) {
        json_t *tag = unquoted(asked_tag(settings), NULL);
        json_t *format = tag_format(tag);
        json_decref(tag);
        return format;
    }
    if (is_set(json_object_get(asked, "regex")))
        return json_pack("{sssO}", "type", "regex", "pattern", json_object_get(asked, "regex"));
    if (is_set(json_object_get(asked, "choice")))
        return json_pack("{sssO}", "type", "choice", "choice", json_object_get(asked, "choice"));
    json_t *format =
        schema_format(schema ? unquoted(schema, NULL) : json_pack("{ss}", "type", "object"));
    if (json_is_true(json_object_get(asked, "disable_any_whitespace")))
        format = put(format, "notation",
                     json_pack("{sbssss}", "spaces", false, "comma", ", ", "after_key", ": "));
    return format;
}

bool renew_rule(const request_context *context, parsed_request *parsed, isb_error *err)
{
    if (!parsed->rule_json)
        return true;
    isb_rule_destroy(parsed->rule);
    bool ok = isb_rule_compile(context->model, parsed->rule_json, strlen(parsed->rule_json),
                               &parsed->rule, err) == ISB_OK;
    parsed->request.rule = parsed->rule;
    return ok;
}

bool set_rule(const request_context *context, parsed_request *parsed, const json_t *format,
              isb_error *err)
{
    if (!context->model)
        return true;
    free(parsed->rule_json);
    parsed->rule_json = isb_json_write(format, 0, NULL);
    return parsed->rule_json ? renew_rule(context, parsed, err) : fail_memory(err);
}

bool read_rule(const request_context *context, bool is_chat, parsed_request *parsed, isb_error *err)
{
    const json_t *settings = parsed->settings;
    const char *key = asked_response(settings) ? "response_format" : "structured_outputs";
    if (asked_response(settings) && isb_json_member(settings, "structured_outputs"))
        return fail(err, "give response_format or structured_outputs, not both");
    parsed->answers.is_structured = asks_for_rule(settings) && !asked_tag(settings);
    if (asks_for_tool_rule(parsed))
        return read_tool_rule(context, parsed, err);
    if (!asks_for_rule(settings))
        return true;
    json_t *format = answer_format(settings);
    if (is_chat && !asked_tag(settings))
        format = after_thinking(context, parsed, as_content(parsed, format));
    bool ok = set_rule(context, parsed, format, err);
    json_decref(format);
    if (!ok && err->status != ISB_NO_MEMORY) {
        isb_error cause = *err;
        set_failure(err, "%s: %s", key, cause.message);
    }
    return ok;
}
