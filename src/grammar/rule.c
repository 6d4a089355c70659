/* A rule's JSON, which docs/structured.md describes, to its term. */
#include "grammar/rule.h"

#include "grammar/compiler.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_RULE_BYTES = 4 << 20,
    MAX_RULE_DEPTH = 128,
    COMPILE_WORK = 12 * 1000 * 1000,
};

isb_term isb_refuse(isb_compiler *compiler, const char *format, ...)
{
    if (compiler->terms->status != ISB_OK)
        return ISB_NOTHING;
    char message[sizeof compiler->err->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    compiler->terms->status = isb_fail(compiler->err, ISB_INVALID, "%s", message);
    return ISB_NOTHING;
}

static isb_string read_text(isb_compiler *compiler, const json_t *format, const char *key)
{
    if (!json_is_string(json_object_get(format, key)))
        isb_refuse(compiler, "a rule's %s must be a string", key);
    return isb_text_of(json_object_get(format, key));
}

static const json_t *read_list(isb_compiler *compiler, const json_t *format, const char *key)
{
    if (json_array_size(json_object_get(format, key)) == 0)
        isb_refuse(compiler, "a rule's %s must be a list that is not empty", key);
    return json_object_get(format, key);
}

typedef isb_term text_fn(isb_compiler *compiler, isb_string text);

/* Any of a string or a list of them, which may be absent. */
static isb_term any_of_texts(isb_compiler *compiler, const json_t *format, const char *key,
                             text_fn *make)
{
    const json_t *texts = isb_json_member(format, key);
    size_t n_texts = json_is_array(texts) ? json_array_size(texts) : texts != NULL;
    size_t first = compiler->terms->n_stack;
    for (size_t i = 0; i < n_texts; i++) {
        const json_t *text = json_is_array(texts) ? json_array_get(texts, i) : texts;
        if (!json_is_string(text))
            isb_refuse(compiler, "a rule's %s must be a string or a list of strings", key);
        isb_push(compiler->terms, make(compiler, isb_text_of(text)));
    }
    return isb_unite(compiler->terms, first);
}

static isb_term compile(isb_compiler *compiler, const json_t *format);

static isb_term any_of_formats(isb_compiler *compiler, const json_t *formats)
{
    size_t first = compiler->terms->n_stack;
    for (size_t i = 0; i < json_array_size(formats); i++)
        isb_push(compiler->terms, compile(compiler, json_array_get(formats, i)));
    return isb_unite(compiler->terms, first);
}

static isb_term compile_string(isb_compiler *compiler, const json_t *format)
{
    return isb_markup(compiler, read_text(compiler, format, "value"));
}

static isb_term literal(isb_compiler *compiler, isb_string text)
{
    return isb_literal(compiler->terms, text);
}

static isb_term compile_choice(isb_compiler *compiler, const json_t *format)
{
    read_list(compiler, format, "choice");
    return any_of_texts(compiler, format, "choice", literal);
}

static isb_term compile_regex(isb_compiler *compiler, const json_t *format)
{
    return isb_pattern(compiler, read_text(compiler, format, "pattern"), (isb_pattern_use){0});
}

static isb_term compile_schema(isb_compiler *compiler, const json_t *format)
{
    const json_t *style = isb_json_member(format, "style");
    if (style && !isb_json_is(style, "json"))
        return isb_refuse(compiler, "a rule's style is not supported: give a notation");
    json_t *schema = json_object_get(format, "json_schema");
    if (!schema)
        return isb_refuse(compiler, "a rule of type json_schema needs a json_schema");
    return isb_schema(compiler, schema, isb_json_member(format, "notation"));
}

static isb_term text_without(isb_compiler *compiler, const json_t *format, isb_term also)
{
    return isb_free_text(
        compiler,
        isb_either(compiler->terms, also, any_of_texts(compiler, format, "excludes", isb_mention)));
}

static isb_term compile_text(isb_compiler *compiler, const json_t *format)
{
    return text_without(compiler, format, ISB_NOTHING);
}

static isb_term compile_sequence(isb_compiler *compiler, const json_t *format)
{
    const json_t *elements = read_list(compiler, format, "elements");
    isb_term term = ISB_EMPTY;
    for (size_t i = json_array_size(elements); i-- > 0;)
        term = isb_concat(compiler->terms, compile(compiler, json_array_get(elements, i)), term);
    return term;
}

static isb_term compile_or(isb_compiler *compiler, const json_t *format)
{
    return any_of_formats(compiler, read_list(compiler, format, "elements"));
}

static isb_term compile_repeat(isb_compiler *compiler, const json_t *format)
{
    const json_t *type = json_object_get(format, "type");
    json_int_t least = isb_json_is(type, "plus");
    json_int_t most = isb_json_is(type, "optional") ? 1 : -1;
    if (isb_json_is(type, "repeat")) {
        least = json_integer_value(json_object_get(format, "min"));
        most = json_integer_value(json_object_get(format, "max"));
        if (!json_is_integer(json_object_get(format, "max")) || least < 0 || least > INT32_MAX ||
            (most != -1 && (most < least || most > INT32_MAX)))
            return isb_refuse(compiler, "a rule's min must be from 0 to its max, or its max -1");
    }
    return isb_repeat(compiler->terms, compile(compiler, json_object_get(format, "content")),
                      (uint32_t)least, (uint32_t)most);
}

static isb_term compile_tag(isb_compiler *compiler, const json_t *format)
{
    const json_t *content = json_object_get(format, "content");
    isb_term begin = isb_markup(compiler, read_text(compiler, format, "begin"));
    isb_term end = any_of_texts(compiler, format, "end", isb_markup);
    if (!end)
        return isb_refuse(compiler, "a tag needs an end");
    isb_term inside =
        isb_json_is(json_object_get(content, "type"), "any_text")
            ? text_without(compiler, content, any_of_texts(compiler, format, "end", isb_mention))
            : compile(compiler, content);
    return ISB_SEQUENCE(compiler->terms, begin, inside, end);
}

static isb_term compile_separated(isb_compiler *compiler, const json_t *format)
{
    isb_terms *terms = compiler->terms;
    isb_term tags = any_of_formats(compiler, read_list(compiler, format, "tags"));
    isb_term separator = isb_markup(compiler, read_text(compiler, format, "separator"));
    if (!json_is_true(json_object_get(format, "stop_after_first")))
        tags = isb_concat(terms, tags, isb_star(terms, isb_concat(terms, separator, tags)));
    return json_is_true(json_object_get(format, "at_least_one")) ? tags : isb_optional(terms, tags);
}

static isb_term compile_triggered(isb_compiler *compiler, const json_t *format)
{
    isb_terms *terms = compiler->terms;
    read_list(compiler, format, "triggers");
    isb_term text =
        text_without(compiler, format, any_of_texts(compiler, format, "triggers", isb_mention));
    isb_term tags = any_of_formats(compiler, read_list(compiler, format, "tags"));
    if (!json_is_true(json_object_get(format, "stop_after_first")))
        tags = isb_repeat(terms, isb_concat(terms, tags, text), 1, ISB_UNBOUNDED);
    if (json_is_true(json_object_get(format, "at_least_one")))
        return tags;
    return isb_concat(terms, text, isb_optional(terms, tags));
}

static isb_term compile(isb_compiler *compiler, const json_t *format)
{
    static const struct {
        const char *type;
        isb_term (*compile)(isb_compiler *compiler, const json_t *format);
    } kinds[] = {
        {"const_string", compile_string},
        {"choice", compile_choice},
        {"regex", compile_regex},
        {"json_schema", compile_schema},
        {"any_text", compile_text},
        {"sequence", compile_sequence},
        {"or", compile_or},
        {"optional", compile_repeat},
        {"star", compile_repeat},
        {"plus", compile_repeat},
        {"repeat", compile_repeat},
        {"tag", compile_tag},
        {"tags_with_separator", compile_separated},
        {"triggered_tags", compile_triggered},
    };
    const json_t *type = json_object_get(format, "type");
    if (!isb_terms_spend(compiler->terms, 1))
        return ISB_NOTHING;
    if (!type && json_object_get(format, "begin"))
        return compile_tag(compiler, format);
    for (size_t i = 0; i < ISB_COUNT(kinds); i++)
        if (isb_json_is(type, kinds[i].type))
            return kinds[i].compile(compiler, format);
    return type ? isb_refuse(compiler, "a rule of type \"%.100s\" is not supported",
                             isb_text_of(type).text)
                : isb_refuse(compiler, "each part of a rule must be an object with a type");
}

static isb_status explain(const isb_terms *terms, isb_error *err)
{
    if (terms->status == ISB_UNSUPPORTED)
        return isb_fail(err, ISB_INVALID,
                        "the schema or pattern is too large or too deep: compiling it passed the "
                        "limit of %d steps or 1000 levels",
                        COMPILE_WORK);
    return terms->status == ISB_NO_MEMORY ? isb_fail_memory(err) : terms->status;
}

static isb_status fill_rule(isb_rule *rule, const json_t *format, isb_error *err)
{
    isb_terms draft;
    isb_terms_init(&draft, NULL, COMPILE_WORK);
    isb_compiler compiler = {&draft, rule->index, err, json_object()};
    isb_term roots[2] = {ISB_NOTHING, ISB_NOTHING};
    if (isb_terms_check(&draft, compiler.patterns != NULL)) {
        roots[0] = compile(&compiler, format);
        roots[1] = isb_plain_character(&draft);
    }
    isb_status status = explain(&draft, err);
    isb_terms_init(&rule->terms, NULL, COMPILE_WORK);
    if (status == ISB_OK && rule->terms.status == ISB_OK)
        isb_terms_copy(&rule->terms, &draft, roots, ISB_COUNT(roots));
    json_decref(compiler.patterns);
    isb_terms_release(&draft);
    ISB_TRY(status);
    ISB_TRY(explain(&rule->terms, err));
    rule->start = roots[0];
    rule->plain = roots[1];
    return rule->start ? ISB_OK
                       : isb_fail(err, ISB_INVALID, "no output can satisfy this schema or pattern");
}

isb_status isb_rule_create(const isb_token_index *index, isb_string json, isb_rule **out,
                           isb_error *err)
{
    *out = NULL;
    if (json.n_bytes > MAX_RULE_BYTES)
        return isb_fail(err, ISB_INVALID, "the schema or pattern has over %d bytes",
                        MAX_RULE_BYTES);
    json_t *format = NULL;
    isb_json_rules rules = {.max_depth = MAX_RULE_DEPTH, .from_user = true};
    ISB_TRY(isb_json_load(json, rules, &format, err));
    isb_rule *rule = calloc(1, sizeof *rule);
    if (rule) {
        atomic_init(&rule->n_holders, 1);
        rule->index = index;
    }
    isb_status status = rule ? fill_rule(rule, format, err) : isb_fail_memory(err);
    json_decref(format);
    if (status == ISB_OK)
        *out = rule;
    else
        isb_rule_destroy(rule);
    return status;
}

isb_rule *isb_rule_hold(const isb_rule *rule)
{
    isb_rule *held = (isb_rule *)rule;
    atomic_fetch_add(&held->n_holders, 1);
    return held;
}

void isb_rule_destroy(isb_rule *rule)
{
    if (!rule || atomic_fetch_sub(&rule->n_holders, 1) > 1)
        return;
    isb_terms_release(&rule->terms);
    free(rule);
}
