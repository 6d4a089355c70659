#include "requests/settings.h"

#include "requests/rule.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

const request_key request_keys[] = {
    {"max_tokens", KEY_INTEGER, 1, INT32_MAX, "the most tokens to generate"},
    {"min_tokens", KEY_INTEGER, 0, INT32_MAX, "generate this many before any stop counts"},
    {"temperature", KEY_NUMBER, 0, FLT_MAX, "0 is greedy"},
    {"top_p", KEY_NUMBER, 0, 1, "keep the likeliest tokens that add up to this"},
    {"top_k", KEY_INTEGER, -1, INT32_MAX, "keep this many tokens; 0 keeps all"},
    {"min_p", KEY_NUMBER, 0, 1, "keep tokens this likely, relative to the best"},
    {"repetition_penalty", KEY_NUMBER, FLT_MIN, FLT_MAX,
     "on tokens of prompt and completion; 1 is off"},
    {"presence_penalty", KEY_NUMBER, -FLT_MAX, FLT_MAX, "once for each token already generated"},
    {"frequency_penalty", KEY_NUMBER, -FLT_MAX, FLT_MAX, "for each time a token was generated"},
    {"seed", KEY_INTEGER, -1, 0x1p63, "default, or -1: a fresh one, which the result reports"},
    {"n", KEY_INTEGER, 1, INT32_MAX, "distinct samples of each prompt"},
    {"stop", KEY_STRINGS, 0, 0, "end before this text; may be repeated"},
    {"stop_token_ids", KEY_INTEGERS, 0, 0, "end at these tokens"},
    {"ignore_eos", KEY_BOOLEAN, 0, 0, "go on past the model's end tokens"},
    {"logit_bias", KEY_OBJECT, 0, 0, "such as {\"42\": -5}"},
    {"allowed_token_ids", KEY_INTEGERS, 1, 0, "choose only among these tokens"},
    {"bad_words", KEY_STRINGS, 0, 0, "never generate this word; may be repeated"},
    {"structured_outputs", KEY_OBJECT, 0, 0,
     "such as {\"choice\": [\"yes\", \"no\"]}; or json, json_object, regex"},
    {"response_format", KEY_OBJECT, 0, 0,
     "as in OpenAI's API, such as {\"type\": \"json_object\"}"},
    {"skip_special_tokens", KEY_BOOLEAN, 0, 0, "the default; --no-skip-special-tokens shows them"},
    {"include_stop_str_in_output", KEY_BOOLEAN, 0, 0, "keep the stop string or token in the text"},
    {"top_logprobs", KEY_INTEGER, 0, ISB_MAX_TOP_LOGPROBS, "report this many likeliest tokens"},
    {"prompt_logprobs", KEY_INTEGER, 0, ISB_MAX_TOP_LOGPROBS,
     "score the prompt too, with this many likeliest tokens"},
    {"logprobs_mode", KEY_MODE, 0, 0, "raw (the model's) or processed (the sampler's)"},
    {"chat_template_kwargs", KEY_OBJECT, 0, 0, "variables for the chat template"},
    {"reasoning_effort", KEY_TEXT, 0, 0, "for the chat template: none, low, medium or high"},
    {"parse_special", KEY_BOOLEAN, 0, 0, "turn special-token text in messages into tokens"},
    {"continue_final_message", KEY_BOOLEAN, 0, 0, "go on inside a chat's last message"},
    {"cache_salt", KEY_TEXT, 0, 0, "share cached prefixes only under an equal salt"},
    {NULL, KEY_INTEGER, 0, 0, NULL},
};

static const request_key keys_without_flags[] = {
    {"tools", KEY_TOOLS, 0, 0, NULL},
    {"tool_choice", KEY_TOOL_CHOICE, 0, 0, NULL},
    {"parallel_tool_calls", KEY_BOOLEAN, 0, 0, NULL},
    {"add_generation_prompt", KEY_BOOLEAN, 0, 0, NULL},
    {"add_special_tokens", KEY_BOOLEAN, 0, 0, NULL},
    {"date", KEY_TEXT, 0, 0, NULL},
    {"best_of", KEY_NEUTRAL, 0, 0, "1"},
    {"use_beam_search", KEY_NEUTRAL, 0, 0, "false"},
    {"length_penalty", KEY_NEUTRAL, 0, 0, "1"},
    {"priority", KEY_NEUTRAL, 0, 0, "0"},
    {"spaces_between_special_tokens", KEY_BOOLEAN, 0, 0, NULL}, /* none are ever added */
    {NULL, KEY_INTEGER, 0, 0, NULL},
};

/* Data frames write 3 as 3.0. From 2^53 on, a real may have been rounded. */
static bool is_whole(const json_t *value)
{
    double real = json_real_value(value);
    return json_is_integer(value) ||
           (json_is_real(value) && fabs(real) < 0x1p53 && real == (double)(int64_t)real);
}

int64_t whole_value(const json_t *value)
{
    return json_is_integer(value) ? json_integer_value(value) : (int64_t)json_real_value(value);
}

bool check_ids(const char *name, const json_t *list, isb_error *err)
{
    if (!json_is_array(list))
        return fail(err, "%s must be a list of token ids", name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!is_whole(id))
            return fail(err, "%s[%zu] must be an integer", name, i);
        if (whole_value(id) < 0 || whole_value(id) > INT32_MAX)
            return fail(err, "%s[%zu]: token id %lld is out of range", name, i,
                        (long long)whole_value(id));
    }
    return true;
}

bool check_text(const char *name, const json_t *value, isb_error *err)
{
    const char *verbatim = isb_json_verbatim_text(value).text;
    if (verbatim && verbatim[0] == '"')
        return fail(err, "%s holds half of a surrogate pair", name);
    return json_is_string(value) || fail(err, "%s must be a string", name);
}

static bool check_number(const request_key *key, const json_t *value, isb_error *err)
{
    double number = 0;
    bool is_number = isb_json_number(value, &number);
    if (is_number && (number < key->least || number > key->most))
        return fail(err, "%s is %.10g, but must be at %s %.10g", key->name, number,
                    number < key->least ? "least" : "most",
                    number < key->least ? key->least : key->most);
    if (key->kind == KEY_INTEGER)
        return is_whole(value) || fail(err, "%s must be an integer of 64 bits", key->name);
    return is_number || fail(err, "%s must be a number", key->name);
}

size_t count_strings(const json_t *strings)
{
    return json_is_array(strings) ? json_array_size(strings) : strings != NULL;
}

const json_t *string_at(const json_t *strings, size_t index)
{
    return json_is_array(strings) ? json_array_get(strings, index) : strings;
}

static bool check_biases(json_t *biases, isb_error *err)
{
    for (void *item = json_object_iter(biases); item; item = json_object_iter_next(biases, item)) {
        const char *key = json_object_iter_key(item);
        double bias = 0;
        char *end = NULL;
        long long token = strtoll(key, &end, 10);
        if (end == key || *end || token < 0 || token > INT32_MAX)
            return fail(err, "logit_bias: \"%s\" is no token id", key);
        if (!isb_json_number(json_object_iter_value(item), &bias) || bias > FLT_MAX)
            return fail(err, "logit_bias[\"%s\"] must be a number below %g", key, (double)FLT_MAX);
    }
    return true;
}

static bool check_tools(const json_t *tools, isb_error *err)
{
    if (!json_is_array(tools))
        return fail(err, "tools must be a list");
    if (json_array_size(tools) > MAX_TOOLS)
        return fail(err, "tools has %zu items, and the limit is %d", json_array_size(tools),
                    MAX_TOOLS);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (!json_is_object(tool))
            return fail(err, "tools[%zu] must be an object", i);
    }
    return true;
}

static bool check_neutral(const request_key *key, const json_t *value, isb_error *err)
{
    json_t *wanted = NULL;
    if (isb_json_load(isb_string_of(key->help), (isb_json_rules){0}, &wanted, err) != ISB_OK)
        return false;
    bool ok = json_is_number(wanted) && json_is_number(value)
                  ? json_number_value(wanted) == json_number_value(value)
                  : json_equal(value, wanted);
    json_decref(wanted);
    return ok || fail(err, "%s is not supported, except as %s", key->name, key->help);
}

const request_key *find_key(const char *name)
{
    const request_key *tables[] = {request_keys, keys_without_flags};
    for (size_t i = 0; i < COUNT(tables); i++)
        for (const request_key *key = tables[i]; key->name; key++)
            if (strcmp(key->name, name) == 0)
                return key;
    return NULL;
}

bool check_setting(const request_key *key, json_t *value, isb_error *err)
{
    switch (key->kind) {
    case KEY_BOOLEAN:
        return json_is_boolean(value) || fail(err, "%s must be true or false", key->name);
    case KEY_OBJECT:
        if (!json_is_object(value) || isb_json_verbatim_text(value).text)
            return fail(err, "%s must be a JSON object", key->name);
        if (is_rule_key(key->name))
            return check_rule_key(key->name, value, err);
        return strcmp(key->name, "logit_bias") != 0 || check_biases(value, err);
    case KEY_INTEGERS:
        return check_ids(key->name, value, err) && ((double)json_array_size(value) >= key->least ||
                                                    fail(err, "%s is empty", key->name));
    case KEY_MODE:
        return isb_json_is(value, "raw") || isb_json_is(value, "processed") ||
               fail(err, "%s must be \"raw\" or \"processed\"", key->name);
    case KEY_STRINGS:
        for (size_t i = 0; i < count_strings(value); i++)
            if (json_string_length(string_at(value, i)) == 0)
                return fail(err, "%s must be a string or a list of strings, none empty", key->name);
        return true;
    case KEY_TEXT:
        return check_text(key->name, value, err);
    case KEY_TOOLS:
        return check_tools(value, err);
    case KEY_TOOL_CHOICE: /* the rest is checked beside the tools */
        return json_is_string(value) || json_is_object(value) ||
               fail(err, "%s must be a string or an object", key->name);
    case KEY_NEUTRAL:
        return check_neutral(key, value, err);
    default:
        return check_number(key, value, err);
    }
}
