#include "model/rotary.h"

#include "base/elementary.h"
#include "base/memory.h"

#include <math.h>

#define SHARED_KEYS "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"
#define ORIGINAL_CONTEXT "original_max_position_embeddings"

static double clamp_unit(double value)
{
    return value < 0 ? 0 : value > 1 ? 1 : value;
}

/* `slowing` runs from 0, as trained, to 1, slower by the whole factor. */
static void slow_down(float *frequency, double slowing, double factor)
{
    *frequency = (float)(*frequency * (1 - slowing + slowing / factor));
}

static void scale_linear(const isb_config *scheme, isb_frequencies *out)
{
    isb_config_refuse_others(scheme, (const char *const[]){SHARED_KEYS, NULL});
    double factor = isb_config_positive(scheme, "factor", ISB_REQUIRED);
    for (int32_t pair = 0; pair < out->n_pairs; pair++)
        slow_down(&out->values[pair], 1, factor);
}

static void scale_llama3(const isb_config *scheme, double original_context, isb_frequencies *out)
{
    isb_config_refuse_others(scheme,
                             (const char *const[]){SHARED_KEYS, ORIGINAL_CONTEXT, "low_freq_factor",
                                                   "high_freq_factor", NULL});
    double factor = isb_config_positive(scheme, "factor", ISB_REQUIRED);
    double few_turns = isb_config_positive(scheme, "low_freq_factor", ISB_REQUIRED);
    double many_turns = isb_config_positive(scheme, "high_freq_factor", ISB_REQUIRED);
    for (int32_t pair = 0; pair < out->n_pairs; pair++) {
        double turns = original_context * out->values[pair] / (2 * ISB_PI);
        double slowing = turns <= few_turns    ? 1
                         : turns >= many_turns ? 0
                                               : (many_turns - turns) / (many_turns - few_turns);
        slow_down(&out->values[pair], slowing, factor);
    }
}

static double yarn_gain(double factor, double weight)
{
    return factor <= 1 ? 1 : 0.1 * weight * isb_log(factor) + 1;
}

static void scale_yarn(const isb_config *scheme, double theta, double original_context,
                       int32_t *context_tokens, isb_frequencies *out)
{
    /* As in transformers, the last two are passed over. */
    isb_config_refuse_others(
        scheme, (const char *const[]){SHARED_KEYS, ORIGINAL_CONTEXT, "attention_factor",
                                      "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
                                      "truncate", "finetuned", "attn_factor", NULL});
    double factor = isb_config_positive(scheme, "factor", *context_tokens / original_context);
    double mscale = isb_config_number(scheme, "mscale", 0, 0, 1e6);
    double mscale_all = isb_config_number(scheme, "mscale_all_dim", 0, 0, 1e6);
    double gain = mscale > 0 && mscale_all > 0
                      ? yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all)
                      : yarn_gain(factor, 1);
    out->scale = (float)isb_config_positive(scheme, "attention_factor", gain);
    out->latent_gain = (float)(yarn_gain(factor, mscale_all) * yarn_gain(factor, mscale_all));

    /* The pairs that turn beta_fast and beta_slow times over the original context. */
    double pairs_per_log = out->n_pairs / isb_log(theta);
    double turns = original_context / (2 * ISB_PI);
    double first = pairs_per_log * isb_log(turns / isb_config_positive(scheme, "beta_fast", 32));
    double last = pairs_per_log * isb_log(turns / isb_config_positive(scheme, "beta_slow", 1));
    if (isb_config_flag(scheme, "truncate", true)) {
        first = floor(first);
        last = ceil(last);
    }
    first = ISB_MAX(first, 0);
    last = ISB_MIN(last, 2.0 * out->n_pairs - 1);
    double span = last == first ? 0.001 : last - first;
    for (int32_t pair = 0; pair < out->n_pairs; pair++)
        slow_down(&out->values[pair], clamp_unit((pair - first) / span), factor);

    /* Qwen's instructions add YaRN and leave max_position_embeddings as it was. */
    double extended = ISB_MIN(original_context * factor, ISB_MAX_CONTEXT);
    *context_tokens = ISB_MAX(*context_tokens, (int32_t)extended);
}

/* transformers switches every position to the long factors once a batch's longest sequence passes
 * the original context. Here the context decides, so that no sequence can change another. */
static void scale_longrope(const isb_config *config, const isb_config *scheme,
                           double original_context, int32_t *context_tokens, isb_frequencies *out)
{
    isb_config_refuse_others(scheme, ISB_NAMES(SHARED_KEYS, ORIGINAL_CONTEXT, "attention_factor",
                                               "short_factor", "long_factor"));
    double factor = isb_config_positive(scheme, "factor", *context_tokens / original_context);
    double gain =
        factor <= 1 ? 1 : sqrt(1 + isb_log(factor) / isb_log(ISB_MAX(original_context, 2)));
    out->scale = (float)isb_config_positive(scheme, "attention_factor", gain);
    *context_tokens = isb_config_count(config, ISB_CONTEXT_KEY, *context_tokens, *context_tokens);

    const char *key = *context_tokens > original_context ? "long_factor" : "short_factor";
    const json_t *factors = isb_config_get(scheme, key);
    for (int32_t pair = 0; pair < out->n_pairs; pair++) {
        double own = json_number_value(json_array_get(factors, (size_t)pair));
        if (json_array_size(factors) == (size_t)out->n_pairs && own >= 1e-3)
            slow_down(&out->values[pair], 1, own);
        else
            isb_config_fail(config, ISB_DAMAGED, "%s must be a list of %d positive numbers", key,
                            out->n_pairs);
    }
}

/* The pairs after the share keep their places, and stand still. */
static void scale_proportional(const isb_config *scheme, double share, isb_frequencies *out)
{
    isb_config_refuse_others(scheme, ISB_NAMES(SHARED_KEYS));
    double factor = isb_config_positive(scheme, "factor", 1);
    for (int32_t pair = 0; pair < out->n_pairs; pair++)
        out->values[pair] =
            pair < (int32_t)(share * out->n_pairs) ? (float)(out->values[pair] / factor) : 0;
}

/* The caller releases its JSON, which is a copy. */
static isb_config gather_scheme(const isb_config *config, const isb_rotary_keys *keys)
{
    isb_config scaling = isb_config_section(config, "rope_scaling");
    isb_config scheme = isb_config_section(config, "rope_parameters");
    if (keys->layer_type) {
        isb_config_refuse_others(&scheme, ISB_NAMES("full_attention", "sliding_attention"));
        scheme = isb_config_section(&scheme, keys->layer_type);
    }
    bool is_scaled = !keys->is_unscaled && json_object_size(scaling.json) > 0;
    json_t *own = json_object();
    bool has_failed = !own;
    if (own && json_is_object(scheme.json) && (keys->layer_type || !is_scaled))
        has_failed |= json_object_update(own, scheme.json) != 0;
    if (own && is_scaled)
        has_failed |= json_object_update(own, scaling.json) != 0;
    if (has_failed)
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
    scheme.json = own;
    if (keys->ignores_mrope) {
        (void)json_object_del(own, "mrope_section");
        (void)json_object_del(own, "mrope_interleaved");
    }
    return scheme;
}

static double read_share(const isb_config *config, const isb_config *scheme, const char *key)
{
    if (key)
        return isb_config_number(scheme, "partial_rotary_factor",
                                 isb_config_number(config, key, 1, 0, 1), 0, 1);
    isb_config_only(config, "partial_rotary_factor", "1");
    isb_config_only(scheme, "partial_rotary_factor", "1");
    return 1;
}

static void fill_frequencies(const isb_config *config, int32_t width, double theta,
                             isb_frequencies *out)
{
    if (width < 2 || width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "partial_rotary_factor leaves %d values, which cannot be rotated in pairs",
                        width);
    *out = (isb_frequencies){.n_pairs = width / 2, .scale = 1, .latent_gain = 1};
    /* Rounded where transformers rounds, since a position multiplies the difference. */
    for (int32_t pair = 0; pair < out->n_pairs; pair++) {
        float exponent = (float)(2 * pair) / (float)width;
        out->values[pair] = 1.0F / (float)isb_exp(exponent * isb_log(theta));
    }
}

/* A GGUF file holds Llama 3's scaling, and Gemma 4's pairs that stand still, as these. */
static void take_divisors(const isb_config *scheme, isb_frequencies *out)
{
    const json_t *divisors = isb_config_get(scheme, "divisors");
    for (int32_t pair = 0; divisors && pair < out->n_pairs; pair++) {
        double own = json_number_value(json_array_get(divisors, (size_t)pair));
        if (json_array_size(divisors) == (size_t)out->n_pairs && own >= 1e-3)
            out->values[pair] = own > 1e29 ? 0 : (float)(out->values[pair] / own);
        else
            isb_config_fail(scheme, ISB_DAMAGED, "rope_freqs must hold %d positive divisors",
                            out->n_pairs);
    }
    (void)json_object_del(scheme->json, "divisors");
}

static void take_query_growth(const isb_config *scheme, const isb_config *context_holder,
                              isb_frequencies *out)
{
    out->query_growth =
        (float)isb_config_number(scheme, "llama_4_scaling_beta", ISB_REQUIRED, 0, 1e6);
    out->growth_tokens =
        isb_config_count(context_holder, ORIGINAL_CONTEXT, ISB_REQUIRED, INT32_MAX);
    (void)json_object_del(scheme->json, "llama_4_scaling_beta");
    (void)json_object_del(scheme->json, "max_position_embeddings");
}

void isb_frequencies_read(const isb_config *config, const isb_rotary_keys *keys, int32_t head_width,
                          int32_t *context_tokens, isb_frequencies *out)
{
    isb_config scheme = gather_scheme(config, keys);
    isb_config_only(config, "rope_interleaved", "false");
    double share = read_share(config, &scheme, keys->share);
    const char *theta_key = keys->theta ? keys->theta : "rope_theta";
    bool has_own_theta = isb_config_has(&scheme, "rope_theta");
    double theta = has_own_theta ? isb_config_number(&scheme, "rope_theta", 0, 2, 1e30)
                                 : isb_config_number(config, theta_key, 10000, 2, 1e30);
    const char *type =
        isb_config_string(&scheme, "rope_type", isb_config_string(&scheme, "type", "default"));
    bool is_proportional = strcmp(type, "proportional") == 0;
    fill_frequencies(config, is_proportional ? head_width : (int32_t)(head_width * share), theta,
                     out);
    take_divisors(&scheme, out);

    /* As in transformers, the outer key wins, unless each type of layer has its own rotary. */
    const isb_config *context_holder =
        !keys->layer_type && isb_config_has(config, ORIGINAL_CONTEXT) ? config : &scheme;
    if (keys->grows_queries)
        take_query_growth(&scheme, context_holder, out);
    double original_context =
        isb_config_count(context_holder, ORIGINAL_CONTEXT, *context_tokens, INT32_MAX);
    if (strcmp(type, "linear") == 0)
        scale_linear(&scheme, out);
    else if (strcmp(type, "llama3") == 0)
        scale_llama3(&scheme, original_context, out);
    else if (strcmp(type, "yarn") == 0)
        scale_yarn(&scheme, theta, original_context, context_tokens, out);
    else if (strcmp(type, "longrope") == 0 || strcmp(type, "su") == 0)
        scale_longrope(config, &scheme, original_context, context_tokens, out);
    else if (is_proportional)
        scale_proportional(&scheme, share, out);
    else if (strcmp(type, "default") == 0)
        isb_config_refuse_others(
            &scheme, ISB_NAMES("rope_type", "type", "rope_theta", "partial_rotary_factor"));
    else
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "rope_type \"%s\" is not supported, only default, linear, llama3, yarn, "
                        "longrope and proportional",
                        type);

    isb_config replaced = isb_config_section(config, "rope_parameters");
    if (!has_own_theta && isb_config_has(&replaced, "rope_theta") &&
        !isb_config_has(config, theta_key))
        isb_config_fail(config, ISB_DAMAGED,
                        "rope_scaling replaces rope_parameters, so it needs the rope_theta too");
    json_decref(scheme.json);
}
