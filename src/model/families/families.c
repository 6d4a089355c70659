#include "model/families/families.h"

#include "base/memory.h"

#include <stdio.h>
#include <strings.h>

static const isb_family *const families[] = {
    &isb_llama,          &isb_qwen2,          &isb_qwen3,       &isb_mamba2_family,
    &isb_nemotron_h,     &isb_qwen3_moe,      &isb_deepseek_v3, &isb_ouro,
    &isb_kimi_k2,        &isb_gemma2,         &isb_gemma3,      &isb_gemma4,
    &isb_gemma4_unified, &isb_mistral,        &isb_ministral3,  &isb_mixtral,
    &isb_olmo2,          &isb_olmo3,          &isb_phi3,        &isb_smollm3,
    &isb_granite,        &isb_granite_hybrid, &isb_gpt_oss,     &isb_glm4_moe,
    &isb_glm4_moe_lite,  &isb_gpt2,           &isb_gpt_neox,    &isb_qwen3_5,
    &isb_qwen3_5_moe,    &isb_qwen3_next,     &isb_lfm2,        &isb_lfm2_moe,
};

static const isb_wrapper wrappers[] = {
    {"gemma3", "Gemma3ForConditionalGeneration", ISB_NAMES("gemma3_text"), true},
    {"gemma4", "Gemma4ForConditionalGeneration", ISB_NAMES("gemma4_text"), true},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", ISB_NAMES("qwen3_5_text"), false},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", ISB_NAMES("qwen3_5_moe_text"), false},
    {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration", ISB_NAMES("gemma4_unified_text"),
     true},
    {"mistral3", "Mistral3ForConditionalGeneration", ISB_NAMES("mistral", "ministral3"), true},
};

/* Trainers put their wrapper's name first, as in FSDPLlamaForCausalLM. */
static void check_architectures(const isb_config *config, const char *ours)
{
    const json_t *names = isb_config_get(config, "architectures");
    size_t n_names = json_is_array(names) ? json_array_size(names) : names != NULL;
    for (size_t i = 0; i < n_names; i++) {
        const char *name =
            json_string_value(json_is_array(names) ? json_array_get(names, i) : names);
        if (!name || strlen(name) < strlen(ours) ||
            strcasecmp(name + strlen(name) - strlen(ours), ours) != 0)
            isb_config_fail(config, ISB_UNSUPPORTED,
                            "architectures \"%s\" is not supported, only \"%s\"", name ? name : "",
                            ours);
    }
}

static const isb_wrapper *find_wrapper(const isb_config *config)
{
    for (size_t i = 0; i < ISB_COUNT(wrappers); i++)
        if (isb_json_is(isb_config_get(config, "model_type"), wrappers[i].model_type))
            return &wrappers[i];
    return NULL;
}

static const char *read_text_type(const isb_config *config, const isb_wrapper *wrapper)
{
    isb_config text = isb_config_section(config, ISB_TEXT_CONFIG);
    const char *type = isb_config_string(&text, "model_type", wrapper->text_types[0]);
    const char *const *known = wrapper->text_types;
    while (*known && strcmp(*known, type) != 0)
        known++;
    if (!text.json)
        isb_config_fail(config, ISB_DAMAGED, ISB_TEXT_CONFIG " is missing");
    if (!*known)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        ISB_TEXT_CONFIG "'s model_type \"%s\" is not supported in %s", type,
                        wrapper->model_type);
    return type;
}

static void list_type(char *known, size_t capacity, const char *type)
{
    size_t used = strlen(known);
    (void)snprintf(known + used, capacity - used, "%s%s", used ? ", " : "", type);
}

static const isb_family *find_family(const isb_config *config)
{
    const isb_wrapper *wrapper = find_wrapper(config);
    /* Mamba's own configs name no type. */
    const char *type = wrapper
                           ? read_text_type(config, wrapper)
                           : isb_config_string(config, "model_type",
                                               isb_config_has(config, "d_model") ? "mamba2" : NULL);
    char known[640] = "";
    for (size_t i = 0; i < ISB_COUNT(families); i++) {
        if (strcmp(type, families[i]->model_type) == 0) {
            check_architectures(config,
                                wrapper ? wrapper->architecture : families[i]->architecture);
            return families[i];
        }
        list_type(known, sizeof known, families[i]->model_type);
    }
    for (size_t i = 0; i < ISB_COUNT(wrappers); i++)
        list_type(known, sizeof known, wrappers[i].model_type);
    isb_config_fail(config, ISB_UNSUPPORTED, "model_type \"%s\" is not supported, only %s", type,
                    known);
    return NULL;
}

isb_tensor_spelling isb_family_check(const isb_config *config)
{
    const isb_family *family = find_family(config);
    return family ? family->spelling : (isb_tensor_spelling){0};
}

/* The keys that the family reads: those of the text part, over its defaults. NULL if memory runs
 * out. */
static json_t *gather_keys(const isb_config *config, const isb_family *family)
{
    bool is_wrapped = find_wrapper(config) != NULL;
    json_t *own = is_wrapped ? isb_config_get(config, ISB_TEXT_CONFIG) : config->json;
    json_t *keys = NULL;
    if (isb_json_load(isb_string_of(isb_name_or(family->defaults, "{}")), (isb_json_rules){0},
                      &keys, NULL) != ISB_OK)
        return NULL;
    if (json_object_get(json_object_get(own, "rope_parameters"), "rope_theta"))
        (void)json_object_del(keys, "rope_theta");
    json_t *usual_rotary = json_incref(json_object_get(keys, "rope_parameters"));
    /* A null rotary is the usual one. The wrapper owns the head. */
    bool has_failed =
        json_object_update(keys, own) != 0 ||
        (usual_rotary && !isb_json_member(keys, "rope_parameters") &&
         json_object_set(keys, "rope_parameters", usual_rotary) != 0) ||
        (is_wrapped &&
         json_object_set_new(keys, "tie_word_embeddings",
                             json_boolean(isb_config_flag(config, "tie_word_embeddings",
                                                          find_wrapper(config)->ties_head))) != 0);
    json_decref(usual_rotary);
    if (has_failed)
        json_decref(keys);
    return has_failed ? NULL : keys;
}

void isb_family_describe(isb_network *network, const isb_config *config,
                         const isb_checkpoint *checkpoint)
{
    const isb_family *family = find_family(config);
    if (!family)
        return;
    isb_config_refuse(config, "quantization");
    isb_config_refuse(config, "configuration_files");
    network->family = family->model_type;
    network->n_passes = 1;
    network->exit_threshold = 1;
    network->default_end_token = -1;
    network->weights.spelling = family->spelling;
    isb_config own = *config;
    own.json = gather_keys(config, family);
    isb_config_only(&own, "is_causal", "true");
    if (own.json)
        family->describe(&(isb_builder){network, &own, checkpoint, .prefix = ""});
    else
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
    json_decref(own.json);
}
