/* The config keys that families with experts have in common. */
#include "model/layers/layers.h"

isb_router isb_read_softmax_router(const isb_config *config, const char *count_key, bool normalizes)
{
    return (isb_router){
        .n_experts = isb_config_count(config, count_key, ISB_REQUIRED, ISB_MAX_EXPERTS),
        .n_groups = 1,
        .n_open_groups = 1,
        .normalizes = normalizes,
        .scale = 1,
    };
}

isb_router isb_read_sigmoid_router(const isb_config *config)
{
    isb_config_only(config, "scoring_func", "\"sigmoid\"");
    isb_config_only(config, "topk_method", "\"noaux_tc\"");
    isb_router router = {.sigmoid = true};
    router.n_experts = isb_config_count(config, "n_routed_experts", ISB_REQUIRED, ISB_MAX_EXPERTS);
    router.n_groups = isb_config_count(config, "n_group", 8, ISB_MAX_EXPERT_GROUPS);
    router.n_open_groups = isb_config_count(config, "topk_group", 4, router.n_groups);
    router.normalizes = isb_config_is_on_by_default(config, "norm_topk_prob");
    router.scale = (float)isb_config_positive(config, "routed_scaling_factor", 2.5);
    return router;
}

void isb_finish_experts_spec(isb_experts_spec *spec, const isb_config *config)
{
    isb_router *router = &spec->router;
    if (spec->width == 0)
        spec->width = isb_config_count(config, "moe_intermediate_size", ISB_REQUIRED,
                                       ISB_MAX_SIZE / (router->n_shared + 1));
    int32_t group_size = router->n_experts / router->n_groups;
    if (router->n_experts % router->n_groups != 0 || (router->n_groups > 1 && group_size < 2))
        isb_config_fail(config, ISB_DAMAGED,
                        "%d experts do not make %d equal groups of two or more", router->n_experts,
                        router->n_groups);
    const char *key = spec->norms_router ? "top_k_experts" : "num_experts_per_tok";
    router->n_chosen =
        isb_config_count(config, key, ISB_REQUIRED, group_size * router->n_open_groups);
}

void isb_read_shared_expert(isb_experts_spec *spec, const isb_config *config, const char *key)
{
    int32_t width = isb_config_count(config, key, ISB_REQUIRED, ISB_MAX_SIZE);
    if (width % spec->width == 0 && width / spec->width <= ISB_MAX_SHARED_EXPERTS)
        spec->router.n_shared = width / spec->width;
    else
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "%s %d is not supported, only 1 to %d times the other experts' %d", key,
                        width, ISB_MAX_SHARED_EXPERTS, spec->width);
}
