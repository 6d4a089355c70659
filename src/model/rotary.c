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

void isb_frequencies_read(const isb_config *config, int32_t head_width, int32_t *context_tokens,
                          isb_frequencies *out)
{
    isb_config scheme = isb_config_section(config, "rope_scaling");
    if (json_object_size(scheme.json) == 0)
        scheme = isb_config_section(config, "rope_parameters");
    isb_config_only(config, "rope_interleaved", "false");
    isb_config_only(config, "partial_rotary_factor", "1");
    isb_config_only(&scheme, "partial_rotary_factor", "1");

    const isb_config *theta_holder = isb_config_has(&scheme, "rope_theta") ? &scheme : config;
    double theta = isb_config_number(theta_holder, "rope_theta", 10000, 2, 1e30);
    *out = (isb_frequencies){.n_pairs = head_width / 2, .scale = 1, .latent_gain = 1};
    /* Rounded where transformers rounds, since a position multiplies the difference. */
    for (int32_t pair = 0; pair < out->n_pairs; pair++) {
        float exponent = (float)(2 * pair) / (float)head_width;
        out->values[pair] = 1.0F / (float)isb_exp(exponent * isb_log(theta));
    }

    const isb_config *context_holder = isb_config_has(config, ORIGINAL_CONTEXT) ? config : &scheme;
    double original_context =
        isb_config_count(context_holder, ORIGINAL_CONTEXT, *context_tokens, INT32_MAX);
    const char *type =
        isb_config_string(&scheme, "rope_type", isb_config_string(&scheme, "type", "default"));
    if (strcmp(type, "linear") == 0)
        scale_linear(&scheme, out);
    else if (strcmp(type, "llama3") == 0)
        scale_llama3(&scheme, original_context, out);
    else if (strcmp(type, "yarn") == 0)
        scale_yarn(&scheme, theta, original_context, context_tokens, out);
    else if (strcmp(type, "default") == 0)
        isb_config_refuse_others(&scheme, (const char *const[]){"rope_type", "type", "rope_theta",
                                                                "partial_rotary_factor", NULL});
    else
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "rope_type \"%s\" is not supported, only default, linear, llama3 and yarn",
                        type);

    isb_config replaced = isb_config_section(config, "rope_parameters");
    if (!isb_config_has(theta_holder, "rope_theta") && isb_config_has(&replaced, "rope_theta"))
        isb_config_fail(config, ISB_DAMAGED,
                        "rope_scaling replaces rope_parameters, so it needs the rope_theta too");
}
