#include "model/generation.h"

#include <float.h>

enum {
    DEFAULT_MAX_TOKENS = 256
};

static void read_end_tokens(const isb_config *config, isb_generation *out)
{
    const json_t *value = isb_config_get(config, "eos_token_id");
    size_t n_tokens = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < n_tokens; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        json_int_t token = json_integer_value(item);
        if (!json_is_integer(item) || token != (int32_t)token || i == ISB_MAX_END_TOKENS) {
            isb_config_fail(config, ISB_DAMAGED, "eos_token_id must be at most %d token ids",
                            ISB_MAX_END_TOKENS);
            return;
        }
        out->end_tokens[out->n_end_tokens++] = (int32_t)token;
    }
}

static isb_request read_defaults(const isb_config *config)
{
    isb_request request = {.size = sizeof request, .seed = -1};
    request.max_tokens = isb_config_count(config, "max_new_tokens", DEFAULT_MAX_TOKENS, INT32_MAX);
    request.repetition_penalty = (float)isb_config_positive(config, "repetition_penalty", 1);
    request.temperature = (float)isb_config_number(config, "temperature", 1, 0, FLT_MAX);
    if (!isb_config_flag(config, "do_sample", true))
        request.temperature = 0;
    /* Some files write -1 for "off". */
    int32_t top_k = (int32_t)isb_config_number(config, "top_k", 0, -1, INT32_MAX);
    request.top_k = top_k < 0 ? 0 : top_k;
    request.top_p = (float)isb_config_number(config, "top_p", 1, 0, 1);
    request.min_p = (float)isb_config_number(config, "min_p", 0, 0, 1);
    return request;
}

void isb_generation_read(const isb_config *model_config, int32_t default_end_token,
                         isb_generation *out)
{
    isb_config config = *model_config;
    config.unread = NULL;
    config.file = "generation_config.json";
    isb_error err;
    if (isb_config_failed(&config))
        return;
    if (isb_json_read_optional(config.folder, config.file, &config.json, &err) != ISB_OK) {
        *config.fault = err;
        return;
    }
    out->defaults = read_defaults(&config);
    out->max_new_tokens = isb_config_has(&config, "max_new_tokens") ? out->defaults.max_tokens : 0;
    if (isb_config_has(&config, "eos_token_id"))
        read_end_tokens(&config, out);
    else if (isb_config_has(model_config, "eos_token_id"))
        read_end_tokens(model_config, out);
    else if (default_end_token >= 0)
        out->end_tokens[out->n_end_tokens++] = default_end_token;
    json_decref(config.json);
}
