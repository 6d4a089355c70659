#include "app/cli/options.h"

#include "app/cli/flags.h"
#include "app/cli/spellings.h"
#include "app/jobs/rows.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* One flag of the command line, and the words after it. */
typedef struct cursor {
    char name[64]; /* without "--", and with "-" for "_" */
    const char *attached_value;
    char **rest;
} cursor;

static bool take_value(cursor *at, bool is_switch, const char **value, isb_error *err)
{
    *value = "";
    if (is_switch)
        return !at->attached_value || fail(err, "--%s takes no value", at->name);
    if (!at->attached_value && !*at->rest)
        return fail(err, "--%s needs a value", at->name);
    *value = at->attached_value ? at->attached_value : *at->rest++;
    return true;
}

static bool set_count(const flag *found, void *field, const char *value, isb_error *err)
{
    char *end = NULL;
    errno = 0;
    long long count = strtoll(value, &end, 10);
    if (found->kind == PORT) {
        *(uint16_t *)field = (uint16_t)count;
        return (end != value && !*end && count == (uint16_t)count) ||
               fail(err, "--%s needs a number from 0 to 65535, not \"%s\"", found->name, value);
    }
    /* As in vLLM, k is 1,000 and K is 1,024. */
    if (is_choice(end, "k|K") && count < INT32_MAX && count > 0)
        count *= *end++ == 'k' ? 1000 : 1024;
    if (*end || errno || count < 1 || (found->kind == COUNT_32 && count > INT32_MAX))
        return fail(err, "--%s needs a whole number from 1, not \"%s\"", found->name, value);
    if (found->kind == COUNT_32)
        *(int32_t *)field = (int32_t)count;
    else
        *(int64_t *)field = count;
    return true;
}

static bool set_share(const flag *found, double *field, const char *value, isb_error *err)
{
    char *end = NULL;
    *field = strtod(value, &end);
    return (!*end && *field > 0 && *field <= 1) ||
           fail(err, "--%s needs a number above 0 and at most 1, not \"%s\"", found->name, value);
}

static bool set_flag(options *out, const flag *found, cursor *at, isb_error *err)
{
    const char *value = NULL;
    if (!take_value(at, found->kind == SWITCH, &value, err))
        return false;
    value = own_flag_value(found->name, value);
    void *field = (char *)out + found->offset;
    if (found->kind == CHOICE && !is_choice(value, found->value_name))
        return fail(err, "--%s must be %s, not \"%s\"", found->name, found->value_name, value);
    if (found->kind == SWITCH) {
        *(bool *)field = true;
    } else if (found->kind == WORDS) {
        word_list *list = field;
        list->items[list->n++] = value;
    } else if (found->kind == WORD || found->kind == CHOICE) {
        *(const char **)field = value;
    } else if (found->kind == SHARE) {
        return set_share(found, field, value, err);
    } else {
        return set_count(found, field, value, err);
    }
    return true;
}

/* --no-KEY sets a boolean key to false. */
static const char *negated_name(const request_key *key, const cursor *at)
{
    return key->kind == KEY_BOOLEAN && strncmp(at->name, "no-", 3) == 0 ? at->name + 3 : NULL;
}

static bool set_default(options *out, const request_key *key, cursor *at, isb_error *err)
{
    const char *text = NULL;
    if (!take_value(at, key->kind == KEY_BOOLEAN, &text, err))
        return false;
    json_t *value =
        key->kind == KEY_BOOLEAN ? json_boolean(!negated_name(key, at)) : setting_json(key, text);
    json_t *earlier = json_object_get(out->job.defaults, key->name);
    bool ok =
        value ? check_setting(key, value, err) : fail(err, "--%s cannot be \"%s\"", at->name, text);
    if (ok && (json_is_array(earlier) ? json_array_extend(earlier, value)
                                      : json_object_set(out->job.defaults, key->name, value)) != 0)
        ok = fail_memory(err);
    json_decref(value);
    return ok;
}

static bool pass_over(const idle_flag *idle, cursor *at, isb_error *err)
{
    const char *value = NULL;
    return take_value(at, !idle->takes_value, &value, err) &&
           (!idle->values || is_choice(value, idle->values) ||
            fail(err, "--%s %s is not supported, only %s", idle->name, value, idle->values));
}

static bool fail_unknown_flag(const options *given, const char *dashes, const char *typed,
                              isb_error *err)
{
    guess closest = {.typed = typed};
    for (size_t i = 0; i < n_flags; i++)
        if (all_flags[i].kind != HEADING && all_flags[i].commands & given->job.command)
            consider_name(&closest, all_flags[i].name);
    for (const request_key *key = request_keys; key->name; key++) {
        char name[64];
        spell_as_flag(name, key->name, strlen(key->name));
        consider_name(&closest, name);
    }
    consider_other_engines(&closest);
    return closest.best[0]
               ? fail(err, "unknown flag %s%s: did you mean --%s?", dashes, typed, closest.best)
               : fail(err, "unknown flag %s%s", dashes, typed);
}

static bool read_flag(options *out, cursor *at, isb_error *err)
{
    const char *own_name = own_flag_name(at->name);
    for (size_t i = 0; i < n_flags; i++) {
        if (all_flags[i].kind == HEADING || strcmp(all_flags[i].name, own_name) != 0)
            continue;
        /* tokenize lets the engine's flags pass, so that it can stand in for generate. */
        if (!(all_flags[i].commands & (out->job.command == TOKENIZE ? GENERATE : out->job.command)))
            return fail(err, "--%s does not apply to this command", at->name);
        return set_flag(out, &all_flags[i], at, err);
    }
    for (const request_key *key = request_keys; key->name; key++) {
        char name[64];
        spell_as_flag(name, key->name, strlen(key->name));
        const char *negated = negated_name(key, at);
        if (strcmp(name, negated ? negated : own_name) == 0)
            return out->job.command == BENCH
                       ? fail(err, "--%s does not apply to this command", at->name)
                       : set_default(out, key, at, err);
    }
    const idle_flag *idle = find_idle_flag(at->name);
    return idle ? pass_over(idle, at, err) : fail_unknown_flag(out, "--", at->name, err);
}

static bool read_command(options *out, const char *word, isb_error *err)
{
    guess closest = {.typed = word};
    for (size_t i = 0; i < n_commands; i++) {
        if (strcmp(word, all_commands[i].name) == 0)
            out->job.command = all_commands[i].command;
        consider_name(&closest, all_commands[i].name);
    }
    if (out->job.command)
        return true;
    return closest.best[0]
               ? fail(err, "unknown command \"%s\": did you mean %s?", word, closest.best)
               : fail(err, "unknown command \"%s\"", word);
}

static bool read_word(options *out, cursor *at, isb_error *err)
{
    const char *word = *at->rest++;
    out->help = is_choice(word, "--help|-h|help");
    out->version = strcmp(word, "--version") == 0;
    if (out->help || out->version)
        return true;
    if (!out->job.command)
        return read_command(out, word, err);
    if (word[0] != '-') {
        if (out->job.model)
            return fail(err, "unexpected argument \"%s\"", word);
        out->job.model = word;
        return true;
    }
    size_t length = strcspn(word, "=");
    size_t n_dashes = word[1] == '-' ? 2 : 1;
    spell_as_flag(at->name, word + n_dashes, length - n_dashes);
    at->attached_value = word[length] ? word + length + 1 : NULL;
    if (n_dashes == 1) {
        const char *name = long_flag_name(at->name);
        if (!name)
            return fail_unknown_flag(out, "-", at->name, err);
        spell_as_flag(at->name, name, strlen(name));
    }
    return read_flag(out, at, err);
}

bool parse_options(int n_words, char **words, options *out, isb_error *err)
{
    *out = (options){
        .job.prompts.items = calloc((size_t)n_words + 1, sizeof(char *)),
        .config.items = calloc((size_t)n_words + 1, sizeof(char *)),
        .job.loading.size = sizeof out->job.loading,
        .job.engine.size = sizeof out->job.engine,
        .job.defaults = json_object(),
        .texts = json_array(),
        .serving = {.host = "127.0.0.1",
                    .port = 8000,
                    .api_keys.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .origins.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .hosts.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .max_connections = 512,
                    .max_queue = 1024,
                    .max_body_bytes = 4 << 20,
                    .idle_seconds = 60},
    };
    if (!out->job.prompts.items || !out->config.items || !out->job.defaults || !out->texts ||
        !out->serving.api_keys.items || !out->serving.origins.items || !out->serving.hosts.items)
        return fail_memory(err);
    if (n_words < 2)
        return fail(err, "name a command: generate, chat, score, tokenize, verify, bench or serve");
    for (cursor at = {.rest = words + 1}; *at.rest;) {
        if (!read_word(out, &at, err))
            return false;
        if (out->help || out->version)
            return true;
    }
    return settle_options(out, err);
}

void release_options(options *parsed)
{
    free((void *)parsed->job.prompts.items);
    free((void *)parsed->config.items);
    free((void *)parsed->serving.api_keys.items);
    free((void *)parsed->serving.origins.items);
    free((void *)parsed->serving.hosts.items);
    json_decref(parsed->job.defaults);
    json_decref(parsed->texts);
}
