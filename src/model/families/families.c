#include "model/families/families.h"

#include "base/memory.h"

#include <stdio.h>
#include <strings.h>

static const isb_family *const families[] = {&isb_llama,         &isb_qwen2,      &isb_qwen3,
                                             &isb_mamba2_family, &isb_nemotron_h, &isb_qwen3_moe,
                                             &isb_deepseek_v3,   &isb_ouro};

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

static const isb_family *find_family(const isb_config *config)
{
    /* Mamba's own configs name no type. */
    const char *type = isb_config_string(config, "model_type",
                                         isb_config_has(config, "d_model") ? "mamba2" : NULL);
    char known[256] = "";
    for (size_t i = 0; i < ISB_COUNT(families); i++) {
        if (strcmp(type, families[i]->model_type) == 0) {
            check_architectures(config, families[i]->architecture);
            return families[i];
        }
        size_t used = strlen(known);
        (void)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                       families[i]->model_type);
    }
    isb_config_fail(config, ISB_UNSUPPORTED, "model_type \"%s\" is not supported, only %s", type,
                    known);
    return NULL;
}

void isb_family_check(const isb_config *config)
{
    (void)find_family(config);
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
    family->describe(&(isb_builder){network, config, checkpoint, .prefix = ""});
}
