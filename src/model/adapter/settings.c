#include "model/adapter/settings.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/names.h"
#include "formats/checkpoint.h"
#include "model/config.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum {
    MAX_RANK = 1 << 16,
    MAX_PATTERNS = 1 << 12,
    DEFAULT_RANK = 8,
    DEFAULT_ALPHA = 8,
};

typedef struct pattern {
    pcre2_code *code;
    double value;
} pattern;

/* The value of the first pattern that matches, or else the usual one. */
typedef struct by_module {
    double usual;
    pattern *patterns;
    size_t n_patterns;
} by_module;

struct isb_lora_settings {
    const char *folder;
    json_t *json;
    by_module rank, alpha;
    bool is_rank_stabilized;
};

static bool is_off(const json_t *value)
{
    return json_is_null(value) || json_is_false(value) ||
           ((json_is_object(value) || json_is_array(value)) &&
            json_object_size(value) + json_array_size(value) == 0);
}

/* Each release of PEFT brings more variants, so any key but these must be off. */
static void refuse_variants(const isb_config *config)
{
    static const char *const known[] = {
        "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora",
        "init_lora_weights", "target_parameters", "base_model_name_or_path", "revision",
        /* The adapter's tensors show what came of these. */
        "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
        "modules_to_save", "bias", "ensure_weight_tying",
        /* These change no weight. PEFT turns fan_in_fan_out off for linear layers. */
        "fan_in_fan_out", "task_type", "inference_mode", "lora_dropout", "auto_mapping",
        "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", NULL};
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(config->json, key, value)
    {
        if (!is_off(value) && !isb_is_among(key, known))
            isb_config_refuse(config, key);
    }
}

static void check_kind(const isb_config *config)
{
    /* The others, such as PiSSA, change the base model's weights too. */
    static const char *const starts[] = {"gaussian", "eva", "orthogonal", NULL};
    (void)isb_config_string(config, "peft_type", NULL);
    isb_config_only(config, "peft_type", "\"LORA\"");
    isb_config_only(config, "task_type", "\"CAUSAL_LM\"");
    const char *start = json_string_value(isb_config_get(config, "init_lora_weights"));
    if (start && !isb_is_among(start, starts))
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "init_lora_weights \"%s\" is not supported: have PEFT convert the adapter "
                        "to plain LoRA, or merge it",
                        start);
    refuse_variants(config);
}

static double read_rank(const isb_config *config, const char *key)
{
    return isb_config_count(config, key, DEFAULT_RANK, MAX_RANK);
}

static double read_alpha(const isb_config *config, const char *key)
{
    if (json_is_null(
            json_object_get(config->json, key))) /* nothing else would show a wrong scale */
        isb_config_fail(config, ISB_DAMAGED, "%s is null, but must be a number", key);
    return isb_config_number(config, key, DEFAULT_ALPHA, -FLT_MAX, FLT_MAX);
}

static pcre2_code *compile(const isb_config *config, const char *table, const char *key)
{
    isb_path text;
    if (isb_path_format(&text, NULL, "(.*\\.)?(%s)$", key) != ISB_OK) {
        isb_config_fail(config, ISB_UNSUPPORTED, "%s has a key of more than 4,000 bytes", table);
        return NULL;
    }
    int cause = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)text.text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &cause, &offset, NULL);
    if (!code && cause == PCRE2_ERROR_HEAP_FAILED)
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
    else if (!code)
        isb_config_fail(config, ISB_DAMAGED, "%s: \"%s\" is no regular expression", table, key);
    return code;
}

static void read_by_module(const isb_config *config, const char *usual, const char *table,
                           double (*read)(const isb_config *, const char *), by_module *out)
{
    out->usual = read(config, usual);
    isb_config section = isb_config_section(config, table);
    size_t count = json_object_size(section.json);
    if (count > MAX_PATTERNS)
        isb_config_fail(config, ISB_UNSUPPORTED, "%s has more than %d keys", table, MAX_PATTERNS);
    if (count == 0 || isb_config_failed(config))
        return;
    out->patterns = calloc(count, sizeof *out->patterns);
    if (!out->patterns) {
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
        return;
    }
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(section.json, key, value)
    {
        out->patterns[out->n_patterns++] =
            (pattern){compile(config, table, key), read(&section, key)};
    }
}

isb_status isb_lora_settings_read(const char *folder, isb_lora_settings **out, isb_error *err)
{
    *out = NULL;
    isb_lora_settings *settings = calloc(1, sizeof *settings);
    if (!settings)
        return isb_fail_memory(err);
    isb_error fault = {ISB_OK, ""};
    settings->folder = folder;
    if (isb_json_read(folder, ISB_ADAPTER_FILE, &settings->json, &fault) == ISB_OK) {
        isb_config config = {settings->json, folder, ISB_ADAPTER_FILE, &fault, NULL};
        check_kind(&config);
        read_by_module(&config, "r", "rank_pattern", read_rank, &settings->rank);
        read_by_module(&config, "lora_alpha", "alpha_pattern", read_alpha, &settings->alpha);
        settings->is_rank_stabilized = isb_config_flag(&config, "use_rslora", false);
    }
    if (fault.status != ISB_OK) {
        isb_lora_settings_destroy(settings);
        return isb_fail(err, fault.status, "%s", fault.message);
    }
    *out = settings;
    return ISB_OK;
}

static void release_patterns(by_module *values)
{
    for (size_t i = 0; i < values->n_patterns; i++)
        pcre2_code_free(values->patterns[i].code);
    free(values->patterns);
}

void isb_lora_settings_destroy(isb_lora_settings *settings)
{
    if (!settings)
        return;
    release_patterns(&settings->rank);
    release_patterns(&settings->alpha);
    json_decref(settings->json);
    free(settings);
}

bool isb_lora_targets(const isb_lora_settings *settings, const char *parameter)
{
    const json_t *targets = json_object_get(settings->json, "target_parameters");
    for (const char *end = parameter; end; end = strchr(end, '.')) {
        end += *end == '.';
        for (size_t i = 0; i < json_array_size(targets); i++)
            if (isb_json_is(json_array_get(targets, i), end))
                return true;
    }
    return false;
}

/* Returns PCRE2's error, or 0. */
static int look_up(const by_module *values, const char *key, pcre2_match_data *match, double *out)
{
    *out = values->usual;
    for (size_t i = 0; i < values->n_patterns; i++) {
        int result = pcre2_match(values->patterns[i].code, (PCRE2_SPTR)key, PCRE2_ZERO_TERMINATED,
                                 0, 0, match, NULL);
        if (result != PCRE2_ERROR_NOMATCH) {
            *out = values->patterns[i].value;
            return ISB_MIN(result, 0);
        }
    }
    return 0;
}

isb_status isb_lora_scaling(const isb_lora_settings *settings, const char *key, int64_t *rank,
                            float *scale, isb_error *err)
{
    double r = 0;
    double alpha = 0;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    int cause = match ? look_up(&settings->rank, key, match, &r) : PCRE2_ERROR_NOMEMORY;
    if (cause == 0)
        cause = look_up(&settings->alpha, key, match, &alpha);
    pcre2_match_data_free(match);
    if (cause == PCRE2_ERROR_NOMEMORY)
        return isb_fail_memory(err);
    if (cause != 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s/" ISB_ADAPTER_FILE ": a pattern takes too long to match %s",
                        settings->folder, key);
    *rank = (int64_t)r;
    *scale = (float)(alpha / (settings->is_rank_stabilized ? sqrt(r) : r));
    return ISB_OK;
}
