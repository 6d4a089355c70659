/* To add an architecture whose family exists, give it a line in the table at the end. */
#include "formats/gguf/architecture.h"

#define KEYS(...) ((const isb_gguf_key[]){__VA_ARGS__, {NULL, NULL, ISB_KEY_COPIED}})
#define NAMES(...) ((const isb_gguf_name[]){__VA_ARGS__, {NULL, NULL, 0}})
#define KEY(name, ours)            \
    {                              \
        name, ours, ISB_KEY_COPIED \
    }
#define BY_CODE(name)              \
    {                              \
        name, NULL, ISB_KEY_COPIED \
    }
#define OUTSIDE(name, ours) \
    {                       \
        name, ours, 0       \
    }
#define IN_BLOCK(name, ours, changes)                  \
    {                                                  \
        "blk.#." name, "model.layers.#." ours, changes \
    }
#define NORM(name, ours) IN_BLOCK(name ".weight", ours ".weight", ISB_MAY_BE_OFFSET)
#define IN_MAMBA2(name, ours, changes)                    \
    {                                                     \
        "blk.#." name, "backbone.layers.#." ours, changes \
    }

/* ---- What decoders share --------------------------------------------------------------------- */

static const isb_gguf_key decoder_keys[] = {
    {"block_count", "num_hidden_layers", ISB_KEY_REQUIRED},
    {"context_length", "max_position_embeddings", ISB_KEY_REQUIRED},
    {"embedding_length", "hidden_size", ISB_KEY_REQUIRED},
    {"feed_forward_length", "intermediate_size", ISB_KEY_IF_NONZERO},
    {"attention.head_count", "num_attention_heads", ISB_KEY_REQUIRED},
    KEY("attention.head_count_kv", "num_key_value_heads"),
    KEY("attention.key_length", "head_dim"),
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", ISB_KEY_REQUIRED},
    {"attention.sliding_window", "sliding_window", ISB_KEY_IF_NONZERO},
    {"expert_count", "num_experts", ISB_KEY_IF_NONZERO},
    {"expert_used_count", "num_experts_per_tok", ISB_KEY_IF_NONZERO},
    {"expert_feed_forward_length", "moe_intermediate_size", ISB_KEY_IF_NONZERO},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", ISB_KEY_IF_NONZERO},
    {"attention.causal", "true", ISB_KEY_ONLY},
    {"pooling_type", "0", ISB_KEY_ONLY},
    {"expert_gating_func", "1", ISB_KEY_ONLY}, /* softmax */
    {"expert_group_count", "1", ISB_KEY_ONLY},
    {"expert_group_used_count", "1", ISB_KEY_ONLY},
    BY_CODE("nextn_predict_layers"),
    BY_CODE("rope.dimension_count"),
    BY_CODE("rope.freq_base"),
    BY_CODE("rope.scale_linear"),
    BY_CODE("rope.scaling.type"),
    BY_CODE("rope.scaling.factor"),
    BY_CODE("rope.scaling.original_context_length"),
    BY_CODE("rope.scaling.yarn_beta_fast"),
    BY_CODE("rope.scaling.yarn_beta_slow"),
    BY_CODE("rope.scaling.yarn_truncate"),
    /* The tensors' shapes say these two. */
    KEY("vocab_size", NULL),
    KEY("attention.value_length", NULL),
    /* llama.cpp passes over these two, as transformers does over the keys that they came from. */
    KEY("rope.scaling.finetuned", NULL),
    KEY("rope.scaling.yarn_attn_factor", NULL),
    KEY(NULL, NULL),
};

static const isb_gguf_name decoder_names[] = {
    OUTSIDE("token_embd.weight", "model.embed_tokens.weight"),
    OUTSIDE("output.weight", "lm_head.weight"),
    {"output_norm.weight", "model.norm.weight", ISB_MAY_BE_OFFSET},
    OUTSIDE("rope_freqs.weight", NULL),
    NORM("attn_norm", "input_layernorm"),
    IN_BLOCK("attn_q.*", "self_attn.q_proj.*", 0),
    IN_BLOCK("attn_k.*", "self_attn.k_proj.*", 0),
    IN_BLOCK("attn_v.*", "self_attn.v_proj.*", 0),
    IN_BLOCK("attn_output.*", "self_attn.o_proj.*", 0),
    NORM("attn_q_norm", "self_attn.q_norm"),
    NORM("attn_k_norm", "self_attn.k_norm"),
    NORM("post_attention_norm", "post_attention_layernorm"),
    NORM("ffn_norm", "post_attention_layernorm"),
    IN_BLOCK("ffn_gate.*", "mlp.gate_proj.*", 0),
    IN_BLOCK("ffn_up.*", "mlp.up_proj.*", 0),
    IN_BLOCK("ffn_down.*", "mlp.down_proj.*", 0),
    IN_BLOCK("ffn_gate_inp.weight", "mlp.gate.weight", 0),
    IN_BLOCK("ffn_gate_exps.weight", "mlp.experts.gate_proj", 0),
    IN_BLOCK("ffn_up_exps.weight", "mlp.experts.up_proj", 0),
    IN_BLOCK("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj", 0),
    IN_BLOCK("ffn_down_exps.weight", "mlp.experts.down_proj", 0),
    OUTSIDE(NULL, NULL),
};

static void set(isb_gguf_model *model, const char *key, json_t *value)
{
    isb_gguf_set(model, model->config, key, value);
}

static json_t *get(const isb_gguf_model *model, const char *key)
{
    return json_object_get(model->config, key);
}

static void copy(isb_gguf_model *model, json_t *object, const char *key, json_t *value)
{
    if (value)
        isb_gguf_set(model, object, key, json_incref(value));
}

/* ---- Llama, Mistral and Phi ------------------------------------------------------------------ */

static const isb_gguf_name llama_names[] = {
    IN_BLOCK("attn_q.*", "self_attn.q_proj.*", ISB_PAIRS_ARE_NEIGHBOURS),
    IN_BLOCK("attn_k.*", "self_attn.k_proj.*", ISB_PAIRS_ARE_NEIGHBOURS),
    OUTSIDE(NULL, NULL),
};

static void finish_llama(isb_gguf_model *model)
{
    isb_gguf_read_attention(model);
    set(model, "mlp_bias", json_boolean(isb_gguf_find(model, 0, "ffn_down.bias")));
    copy(model, model->config, "num_local_experts", get(model, "num_experts"));
    if (get(model, "num_experts"))
        set(model, "model_type", json_string("mixtral"));
}

static void finish_mistral3(isb_gguf_model *model)
{
    finish_llama(model);
    json_t *rotary = get(model, "rope_parameters");
    json_t *growth = isb_gguf_get(model, "attention.temperature_scale");
    json_t *gain = isb_gguf_get(model, "rope.scaling.yarn_log_multiplier");
    if (json_number_value(growth) != 0) {
        set(model, "model_type", json_string("ministral3"));
        copy(model, rotary, "llama_4_scaling_beta", growth);
    }
    /* The file leaves out mscale, which llama.cpp takes to be 1. */
    if (json_number_value(gain) != 0) {
        copy(model, rotary, "mscale_all_dim", gain);
        isb_gguf_set(model, rotary, "mscale", json_integer(1));
    }
}

static void finish_smollm3(isb_gguf_model *model)
{
    finish_llama(model);
    const json_t *pattern = isb_gguf_get(model, "attention.rope_pattern");
    if (pattern)
        set(model, "no_rope_layers", json_array());
    for (size_t i = 0; i < json_array_size(pattern); i++)
        if (json_array_append_new(get(model, "no_rope_layers"),
                                  json_integer(json_is_true(json_array_get(pattern, i)))) != 0)
            isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
}

static void finish_phi3(isb_gguf_model *model)
{
    isb_gguf_read_attention(model);
    json_t *rotary = get(model, "rope_parameters");
    copy(model, model->config, "original_max_position_embeddings",
         isb_gguf_get(model, "rope.scaling.original_context_length"));
    copy(model, rotary, "attention_factor", isb_gguf_get(model, "rope.scaling.attn_factor"));
}

/* ---- Gemma ----------------------------------------------------------------------------------- */

static const isb_gguf_key gemma_keys[] = {
    {"final_logit_softcapping", "final_logit_softcapping", ISB_KEY_IF_NONZERO},
    BY_CODE("attention.sliding_window_pattern"),
    BY_CODE("rope.freq_base_swa"),
    KEY(NULL, NULL),
};

static const isb_gguf_name gemma_names[] = {
    NORM("ffn_norm", "pre_feedforward_layernorm"),
    NORM("post_ffw_norm", "post_feedforward_layernorm"),
    OUTSIDE(NULL, NULL),
};

/* No key holds the scale of attention. As in llama.cpp, the depth tells the 27B model, whose scale
 * is not that of its heads' width. */
static void finish_gemma(isb_gguf_model *model, json_int_t n_blocks_of_27b)
{
    isb_gguf_read_attention(model);
    isb_gguf_read_layer_types(model, "attention.sliding_window_pattern", "sliding_attention");
    json_int_t scale = isb_gguf_count(model, "attention.key_length");
    if (isb_gguf_count(model, "block_count") == n_blocks_of_27b)
        scale = isb_gguf_count(model, "embedding_length") /
                isb_gguf_count(model, "attention.head_count");
    set(model, "query_pre_attn_scalar", json_integer(scale));
}

static void finish_gemma2(isb_gguf_model *model)
{
    finish_gemma(model, 46);
}

static void finish_gemma3(isb_gguf_model *model)
{
    finish_gemma(model, 62);
    isb_gguf_add_window_rotary(model);
}

static const isb_gguf_key gemma4_keys[] = {
    {"attention.key_length", "global_head_dim", ISB_KEY_REQUIRED},
    {"attention.key_length_swa", "head_dim", ISB_KEY_REQUIRED},
    KEY("attention.shared_kv_layers", "num_kv_shared_layers"),
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input", ISB_KEY_REQUIRED},
    {"expert_used_count", "top_k_experts", ISB_KEY_IF_NONZERO},
    KEY("attention.value_length_swa", NULL),
    BY_CODE("rope.dimension_count_swa"),
    KEY(NULL, NULL),
};

static const isb_gguf_name gemma4_names[] = {
    OUTSIDE("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"),
    OUTSIDE("per_layer_model_proj.weight", "model.per_layer_model_projection.weight"),
    OUTSIDE("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"),
    IN_BLOCK("inp_gate.weight", "per_layer_input_gate.weight", 0),
    IN_BLOCK("proj.weight", "per_layer_projection.weight", 0),
    NORM("post_norm", "post_per_layer_input_norm"),
    NORM("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    NORM("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    NORM("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    IN_BLOCK("layer_output_scale.weight", "layer_scalar", 0),
    IN_BLOCK("ffn_gate_inp.weight", "router.proj.weight", 0),
    IN_BLOCK("ffn_gate_inp.scale", "router.scale", 0),
    IN_BLOCK("ffn_down_exps.scale", "router.per_expert_scale", 0),
    IN_BLOCK("ffn_gate_exps.weight", "experts.gate_proj", 0),
    IN_BLOCK("ffn_up_exps.weight", "experts.up_proj", 0),
    IN_BLOCK("ffn_gate_up_exps.weight", "experts.gate_up_proj", 0),
    IN_BLOCK("ffn_down_exps.weight", "experts.down_proj", 0),
    OUTSIDE(NULL, NULL),
};

/* Of a value that may be a list with one for each block. */
static json_t *of_block(json_t *value, size_t block)
{
    return json_is_array(value) ? json_array_get(value, block) : value;
}

/* The first block of a kind stands for all. If others differ, their tensors' shapes are refused. */
static size_t find_block(const isb_gguf_model *model, bool slides)
{
    const json_t *pattern = isb_gguf_get(model, "attention.sliding_window_pattern");
    for (size_t block = 0; block < json_array_size(pattern); block++)
        if (json_is_true(json_array_get(pattern, block)) == slides)
            return block;
    return 0;
}

static void finish_gemma4(isb_gguf_model *model)
{
    json_t *config = model->config;
    isb_gguf_read_attention(model);
    isb_gguf_read_layer_types(model, "attention.sliding_window_pattern", "sliding_attention");
    isb_gguf_add_window_rotary(model);
    const json_t *turned = isb_gguf_get(model, "rope.dimension_count_swa");
    if (turned && !json_equal(turned, get(model, "head_dim")))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "rope.dimension_count_swa must be a whole head");

    size_t full = find_block(model, false);
    json_t *n_heads = isb_gguf_get(model, "attention.head_count_kv");
    copy(model, config, "num_key_value_heads", of_block(n_heads, find_block(model, true)));
    copy(model, config, "num_global_key_value_heads", of_block(n_heads, full));
    set(model, "attention_k_eq_v",
        json_boolean(!isb_gguf_find(model, (json_int_t)full, "attn_v.weight")));

    json_t *widths = isb_gguf_get(model, "feed_forward_length");
    size_t last = (size_t)isb_gguf_count(model, "block_count") - 1;
    copy(model, config, "intermediate_size", of_block(widths, 0));
    set(model, "use_double_wide_mlp",
        json_boolean(!json_equal(of_block(widths, 0), of_block(widths, last))));
    set(model, "enable_moe_block", json_boolean(get(model, "num_experts")));
    const isb_tensor *table = isb_checkpoint_find(model->checkpoint, "per_layer_token_embd.weight");
    if (table)
        set(model, "vocab_size_per_layer_input", json_integer(table->dims[0]));
}

/* ---- gpt-oss --------------------------------------------------------------------------------- */

static const isb_gguf_name gpt_oss_names[] = {
    IN_BLOCK("attn_sinks.weight", "self_attn.sinks", 0),
    IN_BLOCK("ffn_gate_inp.*", "mlp.router.*", 0),
    IN_BLOCK("ffn_gate_exps.weight", "mlp.experts.gate_up_proj", ISB_EVEN_HALF),
    IN_BLOCK("ffn_up_exps.weight", "mlp.experts.gate_up_proj", ISB_ODD_HALF),
    IN_BLOCK("ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias", ISB_EVEN_HALF),
    IN_BLOCK("ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias", ISB_ODD_HALF),
    IN_BLOCK("ffn_down_exps.bias", "mlp.experts.down_proj_bias", 0),
    /* Its halves would be one after the other. */
    {"blk.#.ffn_gate_up_exps.weight", "", 0},
    OUTSIDE(NULL, NULL),
};

static void finish_gpt_oss(isb_gguf_model *model)
{
    isb_gguf_read_attention(model);
    isb_gguf_read_layer_types(model, "attention.sliding_window_pattern", "sliding_attention");
    /* Files from before this key are of the published models, which do not truncate. */
    json_t *rotary = get(model, "rope_parameters");
    if (isb_json_is(json_object_get(rotary, "rope_type"), "yarn") &&
        !json_object_get(rotary, "truncate"))
        isb_gguf_set(model, rotary, "truncate", json_false());
}

/* ---- Qwen3.5 and Mamba2 ---------------------------------------------------------------------- */

static const isb_gguf_key qwen35_keys[] = {
    {"ssm.conv_kernel", "linear_conv_kernel_dim", ISB_KEY_REQUIRED},
    {"ssm.state_size", "linear_key_head_dim", ISB_KEY_REQUIRED},
    {"ssm.group_count", "linear_num_key_heads", ISB_KEY_REQUIRED},
    {"ssm.time_step_rank", "linear_num_value_heads", ISB_KEY_REQUIRED},
    KEY("full_attention_interval", "full_attention_interval"),
    BY_CODE("ssm.inner_size"),
    BY_CODE("attention.recurrent_layers"),
    KEY("rope.dimension_sections", NULL), /* for text they are all alike */
    KEY(NULL, NULL),
};

static const isb_gguf_name qwen35_names[] = {
    IN_BLOCK("attn_qkv.weight", "linear_attn.in_proj_qkv.weight",
             ISB_HEADS_ARE_TILED | ISB_AFTER_KEYS),
    IN_BLOCK("attn_gate.weight", "linear_attn.in_proj_z.weight", ISB_HEADS_ARE_TILED),
    IN_BLOCK("ssm_beta.weight", "linear_attn.in_proj_b.weight", ISB_HEADS_ARE_TILED),
    IN_BLOCK("ssm_alpha.weight", "linear_attn.in_proj_a.weight", ISB_HEADS_ARE_TILED),
    IN_BLOCK("ssm_conv1d.weight", "linear_attn.conv1d.weight",
             ISB_WAS_TAPS | ISB_HEADS_ARE_TILED | ISB_AFTER_KEYS),
    IN_BLOCK("ssm_a", "linear_attn.A_log", ISB_HEADS_ARE_TILED | ISB_BECAME_DECAYS),
    IN_BLOCK("ssm_dt.bias", "linear_attn.dt_bias", ISB_HEADS_ARE_TILED),
    IN_BLOCK("ssm_norm.weight", "linear_attn.norm.weight", 0),
    /* Its columns are tiled too, but a block of them may hold two heads: the layer tiles its input.
     */
    IN_BLOCK("ssm_out.weight", "linear_attn.tiled_out_proj.weight", 0),
    IN_BLOCK("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", ISB_WAS_ONE_ROW),
    IN_BLOCK("ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight", 0),
    IN_BLOCK("ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight", 0),
    IN_BLOCK("ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight", 0),
    OUTSIDE(NULL, NULL),
};

static json_t *divide(isb_gguf_model *model, const char *whole_key, const char *count_key)
{
    return json_integer(isb_gguf_count(model, whole_key) / isb_gguf_count(model, count_key));
}

static void finish_qwen35(isb_gguf_model *model)
{
    isb_gguf_read_attention(model);
    isb_gguf_read_layer_types(model, "attention.recurrent_layers", "linear_attention");
    set(model, "linear_value_head_dim", divide(model, "ssm.inner_size", "ssm.time_step_rank"));
}

static const isb_gguf_key mamba2_keys[] = {
    {"block_count", "num_hidden_layers", ISB_KEY_REQUIRED},
    {"embedding_length", "hidden_size", ISB_KEY_REQUIRED},
    {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon", ISB_KEY_REQUIRED},
    {"ssm.conv_kernel", "conv_kernel", ISB_KEY_REQUIRED},
    {"ssm.state_size", "state_size", ISB_KEY_REQUIRED},
    {"ssm.group_count", "n_groups", ISB_KEY_REQUIRED},
    {"ssm.time_step_rank", "num_heads", ISB_KEY_REQUIRED},
    KEY("context_length", "max_position_embeddings"),
    {"feed_forward_length", "0", ISB_KEY_ONLY},
    {"attention.head_count", "0", ISB_KEY_ONLY},
    BY_CODE("ssm.inner_size"),
    KEY("vocab_size", NULL),
    KEY(NULL, NULL),
};

static const isb_gguf_name mamba2_names[] = {
    OUTSIDE("token_embd.weight", "backbone.embeddings.weight"),
    OUTSIDE("output.weight", "lm_head.weight"),
    OUTSIDE("output_norm.weight", "backbone.norm_f.weight"),
    IN_MAMBA2("attn_norm.weight", "norm.weight", 0),
    IN_MAMBA2("ssm_in.*", "mixer.in_proj.*", 0),
    IN_MAMBA2("ssm_conv1d.weight", "mixer.conv1d.weight", ISB_WAS_TAPS),
    IN_MAMBA2("ssm_conv1d.bias", "mixer.conv1d.bias", 0),
    IN_MAMBA2("ssm_dt.bias", "mixer.dt_bias", 0),
    IN_MAMBA2("ssm_a", "mixer.A_log", ISB_WAS_FLAT | ISB_BECAME_DECAYS),
    IN_MAMBA2("ssm_d", "mixer.D", ISB_WAS_FLAT),
    IN_MAMBA2("ssm_norm.weight", "mixer.norm.weight", ISB_WAS_FLAT),
    IN_MAMBA2("ssm_out.*", "mixer.out_proj.*", 0),
    OUTSIDE(NULL, NULL),
};

static void finish_mamba2(isb_gguf_model *model)
{
    set(model, "head_dim", divide(model, "ssm.inner_size", "ssm.time_step_rank"));
    set(model, "expand", divide(model, "ssm.inner_size", "embedding_length"));
    set(model, "use_bias", json_boolean(isb_gguf_find(model, 0, "ssm_in.bias")));
    set(model, "use_conv_bias", json_boolean(isb_gguf_find(model, 0, "ssm_conv1d.bias")));
}

/* ---- The table ------------------------------------------------------------------------------- */

#define TYPE(model_type, more) "{\"model_type\": \"" model_type "\"" more "}"
#define NO_WINDOW ", \"sliding_window\": null"
#define TILED ", \"linear_tiled_output\": true"

const isb_gguf_architecture isb_gguf_architectures[] = {
    {"llama",
     TYPE("llama", ""),
     {decoder_keys},
     {llama_names, decoder_names},
     .finish = finish_llama},
    {"mistral3",
     TYPE("llama", ""),
     {KEYS(BY_CODE("attention.temperature_scale"), BY_CODE("rope.scaling.yarn_log_multiplier")),
      decoder_keys},
     {llama_names, decoder_names},
     .finish = finish_mistral3},
    {"smollm3",
     TYPE("smollm3", ""),
     {KEYS(BY_CODE("attention.rope_pattern")), decoder_keys},
     {llama_names, decoder_names},
     .finish = finish_smollm3},
    {"phi3",
     TYPE("phi3", ""),
     {KEYS(BY_CODE("rope.scaling.attn_factor")), decoder_keys},
     {NAMES(IN_BLOCK("attn_qkv.weight", "self_attn.qkv_proj.weight", 0),
            IN_BLOCK("ffn_up.weight", "mlp.gate_up_proj.weight", 0),
            OUTSIDE("rope_factors_long.weight", NULL), OUTSIDE("rope_factors_short.weight", NULL)),
      decoder_names},
     .finish = finish_phi3,
     .keeps_qkv_fused = true},
    {"qwen2",
     TYPE("qwen2", ""),
     {decoder_keys},
     {decoder_names},
     .finish = isb_gguf_read_attention},
    {"qwen3",
     TYPE("qwen3", ""),
     {decoder_keys},
     {decoder_names},
     .finish = isb_gguf_read_attention},
    {"qwen3moe",
     TYPE("qwen3_moe", ", \"norm_topk_prob\": true"),
     {decoder_keys},
     {decoder_names},
     .finish = isb_gguf_read_attention},
    {"qwen35",
     TYPE("qwen3_5_text", TILED),
     {qwen35_keys, decoder_keys},
     {qwen35_names, decoder_names},
     finish_qwen35,
     .offsets_norms = true,
     .gates_queries = true},
    {"qwen35moe",
     TYPE("qwen3_5_moe_text", TILED),
     {qwen35_keys, decoder_keys},
     {qwen35_names, decoder_names},
     finish_qwen35,
     .offsets_norms = true,
     .gates_queries = true},
    {"gemma2",
     TYPE("gemma2", ""),
     {KEYS(KEY("attn_logit_softcapping", "attn_logit_softcapping"),
           {"final_logit_softcapping", "final_logit_softcapping", ISB_KEY_COPIED}),
      decoder_keys},
     {gemma_names, decoder_names},
     finish_gemma2,
     .offsets_norms = true},
    {"gemma3",
     TYPE("gemma3_text", NO_WINDOW),
     {gemma_keys, decoder_keys},
     {gemma_names, decoder_names},
     finish_gemma3,
     .offsets_norms = true},
    {"gemma4",
     TYPE("gemma4_text", ""),
     {gemma4_keys, gemma_keys, decoder_keys},
     {gemma4_names, gemma_names, decoder_names},
     .finish = finish_gemma4},
    {"gpt-oss",
     TYPE("gpt_oss", ""),
     {KEYS({"expert_count", "num_local_experts", ISB_KEY_REQUIRED},
           BY_CODE("attention.sliding_window_pattern")),
      decoder_keys},
     {gpt_oss_names, decoder_names},
     .finish = finish_gpt_oss,
     .interleaves_gates = true},
    {"mamba2", TYPE("mamba2", ""), {mamba2_keys}, {mamba2_names}, .finish = finish_mamba2},
    {.name = NULL},
};
