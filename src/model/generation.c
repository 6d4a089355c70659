#include "model/generation.h"

#include "base/file.h"
#include "base/memory.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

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
            isb_config_fail(config, ISB_DAMAGED,
                            "eos_token_id must be an integer, or a list of up to %d",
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

/* What changes the tokens of transformers' generate, with the number at which it does not. */
static const struct {
    const char *key;
    double neutral;
} unapplied[] = {
    {"bad_words_ids", NAN},
    {"begin_suppress_tokens", NAN},
    {"constraints", NAN},
    {"dola_layers", NAN},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"exponential_decay_length_penalty", NAN},
    {"force_words_ids", NAN},
    {"forced_bos_token_id", NAN},
    {"forced_eos_token_id", NAN},
    {"guidance_scale", 1},
    {"max_time", NAN},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"no_repeat_ngram_size", 0},
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"sequence_bias", NAN},
    {"stop_strings", NAN},
    {"suppress_tokens", NAN},
    {"token_healing", NAN},
    {"top_h", NAN},
    {"typical_p", 1},
    {"watermarking_config", NAN},
};

static bool has_effect(const json_t *value, double neutral)
{
    if (json_is_number(value))
        return json_number_value(value) != neutral;
    return json_is_array(value) ? json_array_size(value) > 0 : value && !json_is_false(value);
}

static void mention_unapplied(const isb_config *config, int32_t context_tokens, isb_notice *notice)
{
    char keys[sizeof notice->text] = "";
    for (size_t i = 0; i < ISB_COUNT(unapplied); i++) {
        size_t used = strlen(keys);
        if (has_effect(isb_config_get(config, unapplied[i].key), unapplied[i].neutral))
            (void)snprintf(keys + used, sizeof keys - used, ", %s", unapplied[i].key);
    }
    const json_t *max_length = isb_config_get(config, "max_length");
    size_t used = strlen(keys);
    if (max_length && json_number_value(max_length) < context_tokens &&
        !isb_config_has(config, "max_new_tokens"))
        (void)snprintf(keys + used, sizeof keys - used, ", max_length");
    if (keys[0])
        isb_notice_add(notice, "these settings of %s are not applied: %s",
                       config->file ? config->file : "the GGUF file", keys + 2);
}

void isb_generation_read(const isb_config *model_config, const isb_network *network,
                         bool takes_defaults, isb_generation *out, isb_notice *notice)
{
    isb_config own = {NULL, model_config->folder, "generation_config.json", model_config->fault,
                      NULL};
    isb_error err;
    if (isb_config_failed(model_config))
        return;
    isb_status status = isb_json_read(own.folder, own.file, &own.json, &err);
    if (status != ISB_OK && (status != ISB_NOT_FOUND || isb_folder_has(own.folder, own.file))) {
        *own.fault = err;
        return;
    }
    const isb_config *config = own.json ? &own : model_config;
    isb_config settings = *config;
    if (!takes_defaults)
        settings.json = settings.unread = NULL;
    out->defaults = read_defaults(&settings);
    out->max_new_tokens =
        isb_config_has(&settings, "max_new_tokens") ? out->defaults.max_tokens : 0;
    isb_config text = *model_config;
    text.json = json_object_get(text.json, ISB_TEXT_CONFIG);
    if (isb_config_has(config, "eos_token_id"))
        read_end_tokens(config, out);
    else if (isb_config_has(model_config, "eos_token_id"))
        read_end_tokens(model_config, out);
    else if (isb_config_has(&text, "eos_token_id"))
        read_end_tokens(&text, out);
    else
        isb_generation_add_end(out, network->default_end_token);
    mention_unapplied(&settings, network->context_tokens, notice);
    json_decref(own.json);
}

void isb_generation_add_end(isb_generation *generation, int32_t token)
{
    if (token >= 0 && generation->n_end_tokens < ISB_COUNT(generation->end_tokens))
        generation->end_tokens[generation->n_end_tokens++] = token;
}
