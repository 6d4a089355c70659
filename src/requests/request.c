#include "requests/request.h"

#include "requests/bad_words.h"
#include "requests/prompt.h"
#include "requests/rule.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

static const char *const prompt_keys[] = {"prompt", "prompt_token_ids", "messages"};
static const char *const completion_keys[] = {"completion", "completion_token_ids"};

bool holds_text(const json_t *object)
{
    return isb_json_member(object, "prompt") || isb_json_member(object, "messages") ||
           isb_json_member(object, "completion") ||
           count_strings(isb_json_member(object, "stop")) > 0 ||
           count_strings(isb_json_member(object, "bad_words")) > 0 || asks_for_rule(object);
}

static bool is_among(const char *name, const char *const *names, size_t n_names)
{
    for (size_t i = 0; i < n_names; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

/* The template's variables are merged one by one. Any other setting replaces its default. */
static bool lay_over(json_t *settings, const char *name, json_t *value)
{
    json_t *earlier = json_object_get(settings, name);
    bool merges = earlier && strcmp(name, "chat_template_kwargs") == 0;
    return (merges ? json_object_update(earlier, value) : json_object_set(settings, name, value)) ==
           0;
}

/* Checks every key, and lays the request's settings over `settings`. */
static bool check_keys(const request_context *context, json_t *object, json_t *settings,
                       isb_error *err)
{
    size_t n_prompts = 0;
    size_t n_completions = 0;
    /* A request's own rule replaces the default, whichever key either has. */
    if (isb_json_member(object, "structured_outputs") ||
        isb_json_member(object, "response_format")) {
        json_object_del(settings, "structured_outputs");
        json_object_del(settings, "response_format");
    }
    for (void *item = json_object_iter(object); item; item = json_object_iter_next(object, item)) {
        const char *name = json_object_iter_key(item);
        json_t *value = isb_json_member(object, name);
        const request_key *key = find_key(name);
        if (is_among(name, prompt_keys, COUNT(prompt_keys)))
            n_prompts += value != NULL;
        else if (is_among(name, completion_keys, COUNT(completion_keys)))
            n_completions += value != NULL;
        else if (!key && strcmp(name, "id") != 0)
            return fail(err, "unknown key \"%s\"", name);
        else if (key && value && !check_setting(key, value, err))
            return false;
        else if (key && value && !lay_over(settings, name, value))
            return fail_memory(err);
    }
    if (n_prompts != 1)
        return fail(err, "give exactly one of prompt, prompt_token_ids and messages");
    if (n_completions && !context->takes_completion)
        return fail(err, "completion and completion_token_ids are for the score command");
    return n_completions < 2 || fail(err, "give completion or completion_token_ids, not both");
}

static void read_integer(const json_t *settings, const char *key, int32_t *field)
{
    if (isb_json_member(settings, key))
        *field = (int32_t)whole_value(isb_json_member(settings, key));
}

static void read_float(const json_t *settings, const char *key, float *field)
{
    if (isb_json_member(settings, key))
        *field = (float)json_number_value(isb_json_member(settings, key));
}

static void read_scalars(parsed_request *out)
{
    const json_t *settings = out->settings;
    isb_request *request = &out->request;
    read_integer(settings, "n", &out->n_samples);
    read_integer(settings, "max_tokens", &request->max_tokens);
    read_integer(settings, "top_k", &request->top_k);
    read_integer(settings, "min_tokens", &request->min_tokens);
    read_float(settings, "temperature", &request->temperature);
    read_float(settings, "top_p", &request->top_p);
    read_float(settings, "min_p", &request->min_p);
    read_float(settings, "repetition_penalty", &request->repetition_penalty);
    read_float(settings, "presence_penalty", &request->presence_penalty);
    read_float(settings, "frequency_penalty", &request->frequency_penalty);
    if (request->top_k < 0) /* vLLM's way to turn it off */
        request->top_k = 0;
    request->ignore_eos = json_is_true(isb_json_member(settings, "ignore_eos"));
    request->keep_special_tokens = json_is_false(isb_json_member(settings, "skip_special_tokens"));
    request->include_stop_str_in_output =
        json_is_true(isb_json_member(settings, "include_stop_str_in_output"));
    request->processed_logprobs =
        isb_json_is(isb_json_member(settings, "logprobs_mode"), "processed");
    request->seed =
        isb_json_member(settings, "seed") ? whole_value(isb_json_member(settings, "seed")) : -1;
    const json_t *salt = isb_json_member(settings, "cache_salt");
    request->cache_salt = (isb_string){json_string_value(salt), json_string_length(salt)};
}

static void read_reports(parsed_request *out)
{
    read_integer(out->settings, "top_logprobs", &out->n_completion_top);
    read_integer(out->settings, "prompt_logprobs", &out->n_prompt_top);
    out->request.score_from = out->n_prompt_top >= 0;
    out->request.top_logprobs =
        out->n_prompt_top > out->n_completion_top ? out->n_prompt_top : out->n_completion_top;
}

static bool read_allowed(parsed_request *out, isb_error *err)
{
    bool ok = append_listed(&out->allowed_token_ids, &out->request.n_allowed_token_ids,
                            out->settings, "allowed_token_ids", err);
    out->request.allowed_token_ids = out->allowed_token_ids;
    return ok;
}

static bool read_stops(parsed_request *out, isb_error *err)
{
    isb_request *request = &out->request;
    const json_t *stop = isb_json_member(out->settings, "stop");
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
    json_t *biases = isb_json_member(out->settings, "logit_bias");
    if (!biases)
        return true;
    out->request.logit_bias = out->logit_bias =
        calloc(json_object_size(biases) + 1, sizeof *out->logit_bias);
    out->request.n_logit_bias = 0;
    if (!out->logit_bias)
        return fail_memory(err);
    for (void *item = json_object_iter(biases); item; item = json_object_iter_next(biases, item)) {
        long long token = strtoll(json_object_iter_key(item), NULL, 10);
        double bias = 0;
        (void)isb_json_number(json_object_iter_value(item), &bias);
        out->logit_bias[out->request.n_logit_bias++] =
            (isb_token_value){(int32_t)token, bias < -FLT_MAX ? -INFINITY : (float)bias};
    }
    return true;
}

static bool is_chat(const request_context *context, const json_t *object)
{
    return isb_json_member(object, "messages") ||
           (context->chat && isb_json_member(object, "prompt"));
}

bool read_request(const request_context *context, json_t *object, parsed_request *out,
                  isb_error *err)
{
    *out =
        (parsed_request){.request.size = sizeof out->request, .n_samples = 1, .n_prompt_top = -1};
    if (!json_is_object(object) || isb_json_verbatim_text(object).text)
        return fail(err, "a request must be a JSON object, one on each line");
    if (context->model)
        isb_request_init(&out->request, context->model);
    out->request.digests = context->digests;
    out->settings = context->defaults ? json_deep_copy(context->defaults) : json_object();
    if (!out->settings)
        return fail_memory(err);
    if (!check_keys(context, object, out->settings, err))
        return false;
    if (!context->tokenizer && (holds_text(object) || holds_text(out->settings)))
        return fail(err,
                    "the model has no tokenizer: name one with --tokenizer, or give token ids");
    read_scalars(out);
    read_reports(out);
    return read_stops(out, err) && read_logit_bias(out, err) && read_allowed(out, err) &&
           read_bad_words(context->tokenizer, out, err) &&
           read_prompt_tokens(context, object, out, err) &&
           read_rule(context, is_chat(context, object), out, err);
}

static bool draw_seed(int64_t *seed, isb_error *err)
{
    uint64_t fresh = 0;
    if (getrandom(&fresh, sizeof fresh, 0) != sizeof fresh)
        return fail(err, "the system gives no random numbers: set a seed");
    *seed = (int64_t)(fresh >> 11); /* JSON readers hold 53 bits exactly */
    return true;
}

bool parse_request(const request_context *context, json_t *object, parsed_request *out,
                   isb_error *err)
{
    if (!read_request(context, object, out, err))
        return false;
    if (out->request.seed >= 0)
        return true;
    json_object_del(out->settings, "seed");
    return draw_seed(&out->request.seed, err);
}

bool parse_sibling(const request_context *context, const parsed_request *first, json_t *object,
                   parsed_request *out, isb_error *err)
{
    *out = (parsed_request){
        .request = first->request,
        .n_samples = first->n_samples,
        .n_completion_top = first->n_completion_top,
        .n_prompt_top = first->n_prompt_top,
        .settings = json_incref(first->settings),
    };
    if (!context->tokenizer && holds_text(object))
        return fail(err, "the model has no tokenizer: give token ids");
    return read_prompt_tokens(context, object, out, err) &&
           (isb_json_member(first->settings, "seed") || draw_seed(&out->request.seed, err));
}

void release_request(parsed_request *parsed)
{
    json_decref(parsed->settings);
    json_decref(parsed->answers.tools);
    free(parsed->shown_token_ids);
    free(parsed->token_ids);
    free(parsed->stop_token_ids);
    free(parsed->allowed_token_ids);
    release_bad_words(parsed);
    free(parsed->stop);
    free(parsed->logit_bias);
    isb_rule_destroy(parsed->rule);
    free(parsed->rule_json);
    *parsed = (parsed_request){0};
}
