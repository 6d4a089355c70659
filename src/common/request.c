#include "request.h"

#include "values.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

const request_key request_keys[] = {
    {"max_tokens", KEY_INTEGER, 1, INT32_MAX, "the most tokens to generate"},
    {"temperature", KEY_NUMBER, 0, FLT_MAX, "0 is greedy"},
    {"top_p", KEY_NUMBER, 0, 1, "keep the likeliest tokens that add up to this"},
    {"top_k", KEY_INTEGER, -1, INT32_MAX, "keep this many tokens; 0 keeps all"},
    {"min_p", KEY_NUMBER, 0, 1, "keep tokens this likely, relative to the best"},
    {"repetition_penalty", KEY_NUMBER, FLT_MIN, FLT_MAX,
     "on tokens of prompt and completion; 1 is off"},
    {"presence_penalty", KEY_NUMBER, -FLT_MAX, FLT_MAX, "once for each token already generated"},
    {"frequency_penalty", KEY_NUMBER, -FLT_MAX, FLT_MAX, "for each time a token was generated"},
    {"seed", KEY_INTEGER, 0, 0x1p63, "default: a fresh one, which the result reports"},
    {"n", KEY_INTEGER, 1, INT32_MAX, "distinct samples of each prompt"},
    {"stop", KEY_STRINGS, 0, 0, "end before this text; may be repeated"},
    {"stop_token_ids", KEY_INTEGERS, 0, 0, "end at these tokens"},
    {"ignore_eos", KEY_BOOLEAN, 0, 0, "go on past the model's end tokens"},
    {"logit_bias", KEY_OBJECT, 0, 0, "such as {\"42\": -5}"},
    {"top_logprobs", KEY_INTEGER, 0, ISB_MAX_TOP_LOGPROBS, "report this many likeliest tokens"},
    {"logprobs_mode", KEY_MODE, 0, 0, "raw (the model's) or processed (the sampler's)"},
    {"chat_template_kwargs", KEY_OBJECT, 0, 0, "variables for the chat template"},
    {"parse_special", KEY_BOOLEAN, 0, 0, "turn special-token text in messages into tokens"},
    {NULL, KEY_INTEGER, 0, 0, NULL},
};

static const char *const prompt_keys[] = {"prompt", "prompt_token_ids", "messages"};
static const char *const completion_keys[] = {"completion", "completion_token_ids"};

/* Data frames write 3 as 3.0. */
static bool is_whole(const json_t *value)
{
    double real = json_real_value(value);
    return json_is_integer(value) ||
           (json_is_real(value) && fabs(real) <= 0x1p53 && real == (double)(int64_t)real);
}

static int64_t whole_value(const json_t *value)
{
    return json_is_integer(value) ? json_integer_value(value) : (int64_t)json_real_value(value);
}

bool holds_text(const json_t *object)
{
    const json_t *stop = member(object, "stop");
    return member(object, "prompt") || member(object, "messages") || member(object, "completion") ||
           json_is_string(stop) || json_array_size(stop) > 0;
}

static bool check_ids(const char *name, const json_t *list, isb_error *err)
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

static bool check_number(const request_key *key, const json_t *value, isb_error *err)
{
    if (key->kind == KEY_INTEGER ? !is_whole(value) : !json_is_number(value))
        return fail(err, "%s must be %s", key->name,
                    key->kind == KEY_INTEGER ? "an integer" : "a number");
    double number = json_number_value(value);
    if (number < key->least || number > key->most)
        return fail(err, "%s is %.10g, but must be at %s %.10g", key->name, number,
                    number < key->least ? "least" : "most",
                    number < key->least ? key->least : key->most);
    return true;
}

static size_t count_strings(const json_t *strings)
{
    return json_is_array(strings) ? json_array_size(strings) : strings != NULL;
}

static const json_t *string_at(const json_t *strings, size_t index)
{
    return json_is_array(strings) ? json_array_get(strings, index) : strings;
}

static bool check_biases(json_t *biases, isb_error *err)
{
    for (void *item = json_object_iter(biases); item; item = json_object_iter_next(biases, item)) {
        const char *key = json_object_iter_key(item);
        const json_t *value = json_object_iter_value(item);
        char *end = NULL;
        long long token = strtoll(key, &end, 10);
        if (end == key || *end || token < 0 || token > INT32_MAX)
            return fail(err, "logit_bias: \"%s\" is no token id", key);
        if (!json_is_number(value) || json_number_value(value) > FLT_MAX)
            return fail(err, "logit_bias[\"%s\"] must be a number below %g", key, (double)FLT_MAX);
    }
    return true;
}

const request_key *find_key(const char *name)
{
    for (const request_key *key = request_keys; key->name; key++)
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
        if (!json_is_object(value))
            return fail(err, "%s must be a JSON object", key->name);
        return strcmp(key->name, "logit_bias") != 0 || check_biases(value, err);
    case KEY_INTEGERS:
        return check_ids(key->name, value, err);
    case KEY_MODE:
        return is_text(value, "raw") || is_text(value, "processed") ||
               fail(err, "%s must be \"raw\" or \"processed\"", key->name);
    case KEY_STRINGS:
        for (size_t i = 0; i < count_strings(value); i++)
            if (json_string_length(string_at(value, i)) == 0)
                return fail(err, "%s must be a string or a list of strings, none empty", key->name);
        return true;
    default:
        return check_number(key, value, err);
    }
}

static bool is_among(const char *name, const char *const *names, size_t n_names)
{
    for (size_t i = 0; i < n_names; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

/* Checks every key, and lays the request's settings over `settings`. */
static bool check_keys(const request_context *context, json_t *object, json_t *settings,
                       isb_error *err)
{
    size_t n_prompts = 0;
    size_t n_completions = 0;
    for (void *item = json_object_iter(object); item; item = json_object_iter_next(object, item)) {
        const char *name = json_object_iter_key(item);
        json_t *value = member(object, name);
        const request_key *key = find_key(name);
        if (is_among(name, prompt_keys, COUNT(prompt_keys)))
            n_prompts += value != NULL;
        else if (is_among(name, completion_keys, COUNT(completion_keys)))
            n_completions += value != NULL;
        else if (!key && strcmp(name, "id") != 0)
            return fail(err, "unknown key \"%s\"", name);
        else if (key && value && !check_setting(key, value, err))
            return false;
        else if (key && value && json_object_set(settings, name, value) != 0)
            return fail_memory(err);
    }
    if (n_prompts != 1)
        return fail(err, "give exactly one of prompt, prompt_token_ids and messages");
    if (n_completions && !context->takes_completion)
        return fail(err, "completion and completion_token_ids are for the score command");
    return n_completions < 2 || fail(err, "give completion or completion_token_ids, not both");
}

/* Adds room for `n_more` ids, and gives where it starts. */
static int32_t *extend_ids(int32_t **ids, size_t *n_ids, size_t n_more)
{
    int32_t *grown = realloc(*ids, (*n_ids + n_more + 1) * sizeof *grown);
    if (!grown)
        return NULL;
    *ids = grown;
    *n_ids += n_more;
    return grown + *n_ids - n_more;
}

static bool append_listed(int32_t **ids, size_t *n_ids, const json_t *object, const char *key,
                          isb_error *err)
{
    const json_t *list = member(object, key);
    if (!list)
        return true;
    if (!check_ids(key, list, err))
        return false;
    int32_t *room = extend_ids(ids, n_ids, json_array_size(list));
    for (size_t i = 0; room && i < json_array_size(list); i++)
        room[i] = (int32_t)whole_value(json_array_get(list, i));
    return room || fail_memory(err);
}

/* Frees `ids`, which came from the library. */
static bool append_encoded(parsed_request *out, int32_t *ids, size_t n_ids, isb_error *err)
{
    int32_t *room = extend_ids(&out->token_ids, &out->request.n_prompt_tokens, n_ids);
    if (room && n_ids)
        memcpy(room, ids, n_ids * sizeof *ids);
    isb_free(ids);
    return room || fail_memory(err);
}

static bool append_text(const request_context *context, parsed_request *out, const json_t *text,
                        uint32_t flags, isb_error *err)
{
    int32_t *ids = NULL;
    size_t n_ids = 0;
    return isb_tokenizer_encode(context->tokenizer, json_string_value(text),
                                json_string_length(text), flags, &ids, &n_ids, err) == ISB_OK &&
           append_encoded(out, ids, n_ids, err);
}

static bool append_chat(const request_context *context, parsed_request *out, const json_t *messages,
                        isb_error *err)
{
    const json_t *variables = member(out->settings, "chat_template_kwargs");
    char *messages_json = json_dumps(messages, JSON_COMPACT | JSON_ENCODE_ANY);
    char *variables_json = variables ? json_dumps(variables, JSON_COMPACT) : NULL;
    isb_chat chat = {sizeof chat, messages_json, variables_json, context->date,
                     json_is_true(member(out->settings, "parse_special"))};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    bool ok = (messages_json && (variables_json || !variables)) || fail_memory(err);
    ok = ok && isb_tokenizer_encode_chat(context->tokenizer, &chat, &ids, &n_ids, err) == ISB_OK &&
         append_encoded(out, ids, n_ids, err);
    free(messages_json);
    free(variables_json);
    return ok;
}

static bool append_prompt(const request_context *context, const json_t *object, parsed_request *out,
                          isb_error *err)
{
    json_t *prompt = member(object, "prompt");
    if (member(object, "messages"))
        return append_chat(context, out, member(object, "messages"), err);
    if (!prompt)
        return append_listed(&out->token_ids, &out->request.n_prompt_tokens, object,
                             "prompt_token_ids", err);
    if (!json_is_string(prompt))
        return fail(err, "prompt must be a string");
    if (!context->chat)
        return append_text(context, out, prompt, 0, err);
    json_t *messages = json_pack("[{sssO}]", "role", "user", "content", prompt);
    bool ok = append_chat(context, out, messages, err);
    json_decref(messages);
    return ok;
}

static bool append_completion(const request_context *context, const json_t *object,
                              parsed_request *out, isb_error *err)
{
    const json_t *completion = member(object, "completion");
    if (!completion)
        return append_listed(&out->token_ids, &out->request.n_prompt_tokens, object,
                             "completion_token_ids", err);
    if (!json_is_string(completion))
        return fail(err, "completion must be a string");
    return append_text(context, out, completion, ISB_ENCODE_BARE, err);
}

static void read_integer(const json_t *settings, const char *key, int32_t *field)
{
    if (member(settings, key))
        *field = (int32_t)whole_value(member(settings, key));
}

static void read_float(const json_t *settings, const char *key, float *field)
{
    if (member(settings, key))
        *field = (float)json_number_value(member(settings, key));
}

static bool read_scalars(parsed_request *out, isb_error *err)
{
    const json_t *settings = out->settings;
    isb_request *request = &out->request;
    read_integer(settings, "n", &out->n_samples);
    read_integer(settings, "max_tokens", &request->max_tokens);
    read_integer(settings, "top_k", &request->top_k);
    read_integer(settings, "top_logprobs", &request->top_logprobs);
    read_float(settings, "temperature", &request->temperature);
    read_float(settings, "top_p", &request->top_p);
    read_float(settings, "min_p", &request->min_p);
    read_float(settings, "repetition_penalty", &request->repetition_penalty);
    read_float(settings, "presence_penalty", &request->presence_penalty);
    read_float(settings, "frequency_penalty", &request->frequency_penalty);
    if (request->top_k < 0) /* vLLM's way to turn it off */
        request->top_k = 0;
    request->ignore_eos = json_is_true(member(settings, "ignore_eos"));
    request->processed_logprobs = is_text(member(settings, "logprobs_mode"), "processed");

    /* Drawn here and not by the engine, because all n samples share it. */
    uint64_t fresh = 0;
    const json_t *seed = member(settings, "seed");
    if (!seed && getrandom(&fresh, sizeof fresh, 0) != sizeof fresh)
        return fail(err, "the system gives no random numbers: set a seed");
    request->seed = seed ? whole_value(seed) : (int64_t)(fresh >> 11);
    return true;
}

static bool read_stops(parsed_request *out, isb_error *err)
{
    isb_request *request = &out->request;
    const json_t *stop = member(out->settings, "stop");
    request->n_stop = count_strings(stop);
    request->stop = out->stop = calloc(request->n_stop + 1, sizeof *out->stop);
    if (!out->stop)
        return fail_memory(err);
    for (size_t i = 0; i < request->n_stop; i++)
        out->stop[i] = (isb_string){json_string_value(string_at(stop, i)),
                                    json_string_length(string_at(stop, i))};
    request->n_stop_token_ids = 0;
    bool ok = append_listed(&out->stop_token_ids, &request->n_stop_token_ids, out->settings,
                            "stop_token_ids", err);
    request->stop_token_ids = out->stop_token_ids;
    return ok;
}

static bool read_logit_bias(parsed_request *out, isb_error *err)
{
    json_t *biases = member(out->settings, "logit_bias");
    if (!biases)
        return true;
    out->request.logit_bias = out->logit_bias =
        calloc(json_object_size(biases) + 1, sizeof *out->logit_bias);
    out->request.n_logit_bias = 0;
    if (!out->logit_bias)
        return fail_memory(err);
    for (void *item = json_object_iter(biases); item; item = json_object_iter_next(biases, item)) {
        long long token = strtoll(json_object_iter_key(item), NULL, 10);
        double bias = json_number_value(json_object_iter_value(item));
        out->logit_bias[out->request.n_logit_bias++] =
            (isb_token_value){(int32_t)token, bias < -FLT_MAX ? -INFINITY : (float)bias};
    }
    return true;
}

bool parse_request(const request_context *context, json_t *object, parsed_request *out,
                   isb_error *err)
{
    *out = (parsed_request){.request.size = sizeof out->request, .n_samples = 1};
    if (!json_is_object(object))
        return fail(err, "a request must be a JSON object, one on each line");
    if (context->model)
        isb_request_init(&out->request, context->model);
    out->request.digests = context->digests;
    out->settings = json_deep_copy(context->defaults);
    if (!out->settings)
        return fail_memory(err);
    if (!check_keys(context, object, out->settings, err))
        return false;
    if (!context->tokenizer && (holds_text(object) || holds_text(out->settings)))
        return fail(err,
                    "the model has no tokenizer: name one with --tokenizer, or give token ids");
    if (!read_scalars(out, err) || !read_stops(out, err) || !read_logit_bias(out, err) ||
        !append_prompt(context, object, out, err))
        return false;
    out->n_prompt_tokens = out->request.n_prompt_tokens;
    bool ok = append_completion(context, object, out, err);
    out->request.prompt = out->token_ids;
    return ok;
}

void release_request(parsed_request *parsed)
{
    json_decref(parsed->settings);
    free(parsed->token_ids);
    free(parsed->stop_token_ids);
    free(parsed->stop);
    free(parsed->logit_bias);
    *parsed = (parsed_request){0};
}
