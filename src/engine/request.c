#include "engine/request.h"

#include "base/memory.h"
#include "model/model.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static isb_status check_token(int32_t token, const char *field, size_t index, int32_t vocab_size,
                              isb_error *err)
{
    if (token >= 0 && token < vocab_size)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID,
                    "token id %d at index %zu of %s is out of range: the model has ids 0 to %d",
                    token, index, field, vocab_size - 1);
}

static isb_status check_length(const isb_request *request, int32_t context_tokens,
                               int64_t cache_tokens, isb_error *err)
{
    size_t n_tokens = request->n_prompt_tokens;
    if (n_tokens == 0 || !request->prompt)
        return isb_fail(err, ISB_INVALID, "the prompt is empty");
    /* The last token of a text that is only scored is never run. */
    bool skips_last = request->max_tokens == 0 && !request->prompt_logits;
    if (n_tokens - (skips_last && request->scores_past_context) > (size_t)context_tokens)
        return isb_fail(err, ISB_INVALID,
                        "the prompt has %zu tokens, and the model's context is %d", n_tokens,
                        context_tokens);
    if (n_tokens == (size_t)context_tokens && request->max_tokens > 0)
        return isb_fail(err, ISB_INVALID,
                        "the prompt fills the model's context of %d tokens: none can follow",
                        context_tokens);
    if ((int64_t)n_tokens - skips_last > cache_tokens)
        return isb_fail(err, ISB_INVALID,
                        "the prompt has %zu tokens, and the cache holds %" PRId64
                        ": raise cache_tokens",
                        n_tokens, cache_tokens);
    return ISB_OK;
}

static isb_status check_lists(const isb_request *request, int32_t vocab_size, isb_error *err)
{
    if ((request->n_logit_bias && !request->logit_bias) || (request->n_stop && !request->stop) ||
        (request->n_stop_token_ids && !request->stop_token_ids) ||
        (request->n_shown_token_ids && !request->shown_token_ids) ||
        (request->drafts.n_ids && !request->drafts.ids) ||
        (request->cache_salt.n_bytes && !request->cache_salt.text))
        return isb_fail(err, ISB_INVALID, "a list or cache_salt is NULL but counted");
    for (size_t i = 0; i < request->drafts.n_ids; i++)
        ISB_TRY(check_token(request->drafts.ids[i], "drafts", i, vocab_size, err));
    for (size_t i = 0; i < request->n_prompt_tokens; i++)
        ISB_TRY(check_token(request->prompt[i], "the prompt", i, vocab_size, err));
    for (size_t i = 0; i < request->n_stop_token_ids; i++)
        ISB_TRY(check_token(request->stop_token_ids[i], "stop_token_ids", i, vocab_size, err));
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        isb_token_value bias = request->logit_bias[i];
        ISB_TRY(check_token(bias.token, "logit_bias", i, vocab_size, err));
        if (isnan(bias.value) || bias.value == INFINITY)
            return isb_fail(err, ISB_INVALID, "logit_bias of token %d is %g", bias.token,
                            (double)bias.value);
    }
    return ISB_OK;
}

static isb_status check_bans(const isb_request *request, int32_t vocab_size, isb_error *err)
{
    if ((request->n_allowed_token_ids && !request->allowed_token_ids) ||
        (request->n_bad_words && !request->bad_words))
        return isb_fail(err, ISB_INVALID, "allowed_token_ids or bad_words is NULL but counted");
    for (size_t i = 0; i < request->n_allowed_token_ids; i++)
        ISB_TRY(
            check_token(request->allowed_token_ids[i], "allowed_token_ids", i, vocab_size, err));
    for (size_t i = 0; i < request->n_bad_words; i++) {
        isb_token_list word = request->bad_words[i];
        if (word.n_ids == 0 || !word.ids)
            return isb_fail(err, ISB_INVALID, "bad_words[%zu] is empty", i);
        for (size_t j = 0; j < word.n_ids; j++)
            ISB_TRY(check_token(word.ids[j], "bad_words", i, vocab_size, err));
    }
    return ISB_OK;
}

static isb_status check_settings(const isb_request *request, isb_error *err)
{
    const struct {
        const char *name;
        double value, min, max;
        const char *range;
    } settings[] = {
        {"max_tokens", request->max_tokens, 0, INT32_MAX, "0 or more"},
        {"min_tokens", request->min_tokens, 0,
         request->max_tokens ? request->max_tokens : INT32_MAX, "from 0 to max_tokens"},
        {"score_from", (double)request->score_from, 0, (double)request->n_prompt_tokens,
         "at most the prompt's length"},
        {"completion_from", (double)request->completion_from, 0, (double)request->n_prompt_tokens,
         "at most the prompt's length"},
        {"repetition_penalty", request->repetition_penalty, FLT_MIN, FLT_MAX, "above 0"},
        {"presence_penalty", request->presence_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"frequency_penalty", request->frequency_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"temperature", request->temperature, 0, FLT_MAX, "0 or more"},
        {"top_k", request->top_k, 0, INT32_MAX, "0 or more"},
        {"top_p", request->top_p, 0, 1, "from 0 to 1"},
        {"min_p", request->min_p, 0, 1, "from 0 to 1"},
        {"sample_index", request->sample_index, 0, INT32_MAX, "0 or more"},
        {"top_logprobs", request->top_logprobs, 0, ISB_MAX_TOP_LOGPROBS, "from 0 to 128"},
    };
    for (size_t i = 0; i < ISB_COUNT(settings); i++)
        if (!(settings[i].value >= settings[i].min && settings[i].value <= settings[i].max))
            return isb_fail(err, ISB_INVALID, "%s is %g, but must be %s", settings[i].name,
                            settings[i].value, settings[i].range);
    return ISB_OK;
}

isb_status isb_request_check(const isb_request *request, const isb_model *model,
                             int64_t cache_tokens, isb_error *err)
{
    const isb_model_info *info = isb_model_describe(model);
    ISB_TRY(check_length(request, info->context_tokens, cache_tokens, err));
    ISB_TRY(check_lists(request, info->vocab_size, err));
    ISB_TRY(check_bans(request, info->vocab_size, err));
    ISB_TRY(check_settings(request, err));
    if (request->prompt_logits && (request->max_tokens || request->score_from))
        return isb_fail(err, ISB_INVALID,
                        "with prompt_logits, max_tokens and score_from must be 0");
    if (request->records && (request->max_tokens || request->score_from != 1))
        return isb_fail(err, ISB_INVALID, "with records, max_tokens must be 0 and score_from 1");
    if (request->rule && !isb_rulebook_made(model->rulebook, request->rule))
        return isb_fail(err, ISB_INVALID, "the rule was compiled for another model");
    if (request->n_stop > 0 && !isb_model_tokenizer(model))
        return isb_fail(err, ISB_INVALID, "stop strings need a tokenizer, and the model has none");
    return ISB_OK;
}
