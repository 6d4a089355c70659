#include "model/network.h"

#include "base/memory.h"
#include "model/families/families.h"

#include <stdio.h>
#include <stdlib.h>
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

void isb_network_check_family(const isb_config *config)
{
    (void)find_family(config);
}

void isb_network_describe(isb_network *network, const isb_config *config,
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
    family->describe(&(isb_builder){network, config, checkpoint, ""});
}

void isb_network_release(isb_network *network)
{
    isb_weights_release(&network->weights);
    free(network->blocks);
}

int32_t isb_network_count_mixers(const isb_network *network, isb_mixer_kind kind)
{
    int32_t n_layers = 0;
    for (int32_t i = 0; i < network->n_blocks; i++)
        n_layers += network->blocks[i].mixer.kind == kind;
    return n_layers * network->n_passes;
}

uint64_t isb_network_step_bytes(const isb_network *network)
{
    const isb_device *device = network->weights.device;
    uint64_t head_bytes = isb_weight_bytes(network->head, device);
    uint64_t pass_bytes = network->weights.n_bytes - head_bytes;
    if (network->embeddings != network->head)
        pass_bytes -= isb_weight_bytes(network->embeddings, device);
    uint64_t n_idle = (uint64_t)(network->router.n_experts - network->router.n_chosen);
    for (const isb_block *block = network->blocks; block < network->blocks + network->n_blocks;
         block++)
        if (block->feed_forward.kind == ISB_EXPERTS)
            pass_bytes -= n_idle * (isb_weight_bytes(block->feed_forward.in.matrix, device) +
                                    isb_weight_bytes(block->feed_forward.out.matrix, device));
    return pass_bytes * (uint64_t)network->n_passes + head_bytes;
}

isb_status isb_network_check(const isb_network *network, const isb_device *device, isb_error *err)
{
    for (const isb_weight *weight = network->weights.first; weight; weight = weight->next) {
        int32_t n_inputs = weight->matrix.shape.n_inputs;
        if (isb_weight_is_matrix(weight) && n_inputs % device->size_multiple != 0)
            return isb_fail(err, ISB_UNSUPPORTED,
                            "%s has %d columns, and %s needs a multiple of %d",
                            weight->parts[0].name, n_inputs, device->id, device->size_multiple);
    }
    const isb_heads *heads = &network->heads;
    if (heads->latent_width > 0 && device->ops->page_bytes(device, heads) == 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no attention kernel for kv_lora_rank %d with qk_rope_head_dim %d",
                        device->id, heads->latent_width, heads->width - heads->latent_width);
    if (network->latent.value_width % device->size_multiple != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "v_head_dim is %d, and %s needs a multiple of %d",
                        network->latent.value_width, device->id, device->size_multiple);
    if (heads->n_kv > 0 && device->ops->page_bytes(device, heads) == 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no attention kernel for %d heads on %d with head_dim %d",
                        device->id, heads->n_query, heads->n_kv, heads->width);
    size_t slot_bytes = 0;
    if (network->mamba2.n_heads > 0)
        ISB_TRY(isb_mamba2_measure(device, &network->mamba2, &slot_bytes, err));

    uint64_t needed = isb_weights_bytes(&network->weights, device);
    uint64_t available = device->ops->free_bytes(device);
    if (needed > available)
        return isb_fail(err, ISB_NO_MEMORY,
                        "the weights need %.2f GB of memory, and %s has %.2f GB free",
                        (double)needed / 1e9, device->id, (double)available / 1e9);
    return ISB_OK;
}
