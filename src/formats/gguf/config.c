/* From a GGUF file's metadata to the config.json that it came from. */
#include "base/memory.h"
#include "formats/gguf/architecture.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_PAIRS = 512, /* of a head */
    DEFAULT_THETA = 10000,
};

static void set(isb_gguf_model *model, const char *key, json_t *value)
{
    isb_gguf_set(model, model->config, key, value);
}

static void append(isb_gguf_model *model, json_t *list, json_t *value)
{
    if (json_array_append_new(list, value) != 0)
        isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
}

/* ---- The architecture's keys ----------------------------------------------------------------- */

static const isb_gguf_key *find_key(const isb_gguf_architecture *architecture, const char *name)
{
    for (size_t i = 0; i < ISB_COUNT(architecture->keys); i++)
        for (const isb_gguf_key *key = architecture->keys[i]; key && key->name; key++)
            if (strcmp(key->name, name) == 0)
                return key;
    return NULL;
}

/* Any key of the architecture may change the result. */
static void refuse_unknown_keys(isb_gguf_model *model)
{
    const char *prefix = model->architecture->name;
    size_t length = strlen(prefix);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)model->metadata, name, value)
    {
        if (strncmp(name, prefix, length) == 0 && name[length] == '.' &&
            !find_key(model->architecture, name + length + 1))
            isb_gguf_fail(model, ISB_UNSUPPORTED, "the key %s is not supported", name);
    }
}

static bool is_numeric(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_string(json_array_get(value, i)))
            return false;
    return !json_is_string(value);
}

static void require_value(isb_gguf_model *model, const isb_gguf_key *key, const json_t *value)
{
    json_t *only = NULL;
    if (isb_json_load(isb_string_of(key->ours), (isb_json_rules){0}, &only, NULL) != ISB_OK)
        isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
    if (!json_equal(value, only))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "%s.%s is supported only if it is %s",
                      model->architecture->name, key->name, key->ours);
    json_decref(only);
}

static void read_key(isb_gguf_model *model, const isb_gguf_key *key)
{
    const char *prefix = model->architecture->name;
    json_t *value = isb_gguf_get(model, key->name);
    if (!value && key->use == ISB_KEY_REQUIRED)
        isb_gguf_fail(model, ISB_DAMAGED, "%s.%s is missing", prefix, key->name);
    if (!is_numeric(value) && strcmp(key->name, "rope.scaling.type") != 0)
        isb_gguf_fail(model, ISB_DAMAGED, "%s.%s is not a number", prefix, key->name);
    if (!value || !key->ours)
        return;
    if (key->use == ISB_KEY_ONLY)
        require_value(model, key, value);
    else if (key->use != ISB_KEY_IF_NONZERO || !json_is_number(value) ||
             json_number_value(value) != 0)
        set(model, key->ours, json_incref(value));
}

static void read_keys(isb_gguf_model *model)
{
    const isb_gguf_architecture *architecture = model->architecture;
    refuse_unknown_keys(model);
    for (size_t i = 0; i < ISB_COUNT(architecture->keys); i++)
        for (const isb_gguf_key *key = architecture->keys[i]; key && key->name; key++)
            if (find_key(architecture, key->name) == key)
                read_key(model, key);
}

static json_int_t count_run_blocks(isb_gguf_model *model)
{
    /* The last blocks may predict several tokens at once, and are never run. */
    json_int_t n_unused = json_integer_value(isb_gguf_get(model, "nextn_predict_layers"));
    json_int_t n_blocks = isb_gguf_count(model, "block_count");
    if (n_unused >= 0 && n_unused < n_blocks)
        return n_blocks - n_unused;
    isb_gguf_fail(model, ISB_DAMAGED, "nextn_predict_layers leaves no block to run");
    return n_blocks;
}

void isb_gguf_read_layer_types(isb_gguf_model *model, const char *key, const char *if_true)
{
    const json_t *flags = isb_gguf_get(model, key);
    if (!flags)
        return;
    size_t n_blocks = (size_t)count_run_blocks(model);
    if (json_array_size(flags) < n_blocks) {
        isb_gguf_fail(model, ISB_UNSUPPORTED, "%s.%s must list every block",
                      model->architecture->name, key);
        return;
    }
    json_t *types = json_array();
    for (size_t i = 0; i < n_blocks; i++) {
        const json_t *flag = json_array_get(flags, i);
        bool is_set = json_is_true(flag) || json_integer_value(flag) != 0;
        append(model, types, json_string(is_set ? if_true : "full_attention"));
    }
    set(model, "layer_types", types);
}

/* ---- RoPE ------------------------------------------------------------------------------------ */

static void copy_key(isb_gguf_model *model, json_t *scheme, const char *ours, const char *name)
{
    json_t *value = isb_gguf_get(model, name);
    if (value)
        isb_gguf_set(model, scheme, ours, json_incref(value));
}

/* Returns whether the file has this tensor, which holds a number for each frequency. */
static bool copy_tensor(isb_gguf_model *model, json_t *scheme, const char *ours, const char *name)
{
    const isb_tensor *tensor = isb_checkpoint_find(model->checkpoint, name);
    float values[MAX_PAIRS];
    if (!tensor || model->fault.status != ISB_OK)
        return false;
    if (tensor->encoding != ISB_ENCODING_F32 || tensor->n_bytes > sizeof values) {
        isb_gguf_fail(model, ISB_DAMAGED, "tensor %s must be up to %d values in F32", name,
                      MAX_PAIRS);
        return false;
    }
    if (isb_tensor_read(tensor, 0, values, tensor->n_bytes, &model->fault) != ISB_OK)
        return false;
    json_t *list = json_array();
    for (size_t i = 0; i < tensor->n_bytes / sizeof *values; i++) {
        if (!isfinite(values[i]) || values[i] <= 0)
            isb_gguf_fail(model, ISB_DAMAGED, "tensor %s holds the factor %g", name, values[i]);
        append(model, list, json_real(values[i]));
    }
    isb_gguf_set(model, scheme, ours, list);
    return true;
}

static const char *read_scaling(isb_gguf_model *model, json_t *scheme)
{
    if (copy_tensor(model, scheme, "long_factor", "rope_factors_long.weight")) {
        copy_tensor(model, scheme, "short_factor", "rope_factors_short.weight");
        return "longrope";
    }
    const json_t *type = isb_gguf_get(model, "rope.scaling.type");
    const char *key =
        isb_gguf_get(model, "rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
    bool is_linear = !type || isb_json_is(type, "linear");
    if (isb_json_is(type, "none") ||
        (is_linear && json_number_value(isb_gguf_get(model, key)) == 0))
        return "default";
    copy_key(model, scheme, "factor", key);
    if (is_linear)
        return "linear";
    if (!isb_json_is(type, "yarn"))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "%s.rope.scaling.type \"%.64s\" is not supported",
                      model->architecture->name,
                      json_is_string(type) ? json_string_value(type) : "");
    copy_key(model, scheme, "original_max_position_embeddings",
             "rope.scaling.original_context_length");
    copy_key(model, scheme, "beta_fast", "rope.scaling.yarn_beta_fast");
    copy_key(model, scheme, "beta_slow", "rope.scaling.yarn_beta_slow");
    copy_key(model, scheme, "truncate", "rope.scaling.yarn_truncate");
    return "yarn";
}

static json_t *make_rotary(isb_gguf_model *model, const char *theta_key)
{
    json_t *scheme = json_object();
    isb_gguf_set(model, scheme, "rope_theta", json_integer(DEFAULT_THETA));
    copy_key(model, scheme, "rope_theta", theta_key);
    return scheme;
}

/* The share of a head that turns, such that the share times the width is not just too few. */
static double find_share(isb_gguf_model *model, json_int_t head_width)
{
    if (!isb_gguf_get(model, "rope.dimension_count"))
        return 1;
    double n_turned = (double)isb_gguf_count(model, "rope.dimension_count");
    double share = n_turned / (double)head_width;
    return share * (double)head_width < n_turned ? nextafter(share, INFINITY) : share;
}

static bool has_output_bias(const isb_gguf_model *model)
{
    for (size_t i = 0; i < model->checkpoint->n_tensors; i++)
        if (strstr(model->checkpoint->tensors[i].name, ".attn_output.bias"))
            return true;
    return false;
}

void isb_gguf_read_attention(isb_gguf_model *model)
{
    json_int_t n_heads = isb_gguf_count(model, "attention.head_count");
    json_int_t width = isb_gguf_get(model, "attention.key_length")
                           ? isb_gguf_count(model, "attention.key_length")
                           : ISB_MAX(isb_gguf_count(model, "embedding_length") / n_heads, 1);
    if (!json_object_get(model->config, "head_dim"))
        set(model, "head_dim", json_integer(width));
    if (!json_object_get(model->config, "num_key_value_heads"))
        set(model, "num_key_value_heads", json_integer(n_heads));
    set(model, "attention_bias", json_boolean(has_output_bias(model)));
    set(model, "partial_rotary_factor", json_real(find_share(model, width)));

    json_t *scheme = make_rotary(model, "rope.freq_base");
    isb_gguf_set(model, scheme, "rope_type", json_string(read_scaling(model, scheme)));
    copy_tensor(model, scheme, "divisors", "rope_freqs.weight");
    set(model, "rope_parameters", scheme);
}

void isb_gguf_add_window_rotary(isb_gguf_model *model)
{
    json_t *both = json_object();
    isb_gguf_set(model, both, "full_attention",
                 json_incref(json_object_get(model->config, "rope_parameters")));
    isb_gguf_set(model, both, "sliding_attention", make_rotary(model, "rope.freq_base_swa"));
    set(model, "rope_parameters", both);
}

/* ---- What generation_config.json would say --------------------------------------------------- */

static json_int_t find_marker(const isb_gguf_model *model, const char *text)
{
    const json_t *tokens = json_object_get(model->metadata, ISB_GGUF_TOKENIZER "tokens");
    const json_t *types = json_object_get(model->metadata, ISB_GGUF_TOKENIZER "token_type");
    for (size_t id = 0; id < json_array_size(types); id++) {
        json_int_t type = json_integer_value(json_array_get(types, id));
        if ((type == ISB_GGUF_CONTROL || type == ISB_GGUF_USER_DEFINED) &&
            isb_json_is(json_array_get(tokens, id), text))
            return (json_int_t)id;
    }
    return -1;
}

static void add_end_token(isb_gguf_model *model, json_t *list, json_int_t id)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_integer_value(json_array_get(list, i)) == id)
            return;
    if (id >= 0)
        append(model, list, json_integer(id));
}

/* Conversion keeps only one of a model's end tokens, so the others are known by their spelling. */
static void read_end_tokens(isb_gguf_model *model)
{
    static const char *const keys[] = {ISB_GGUF_TOKENIZER "eos_token_id",
                                       ISB_GGUF_TOKENIZER "eot_token_id",
                                       ISB_GGUF_TOKENIZER "eom_token_id"};
    static const char *const markers[] = {
        "<|end_of_text|>", "<|eot_id|>",    "<|eom_id|>",                     /* Llama 3 */
        "<|endoftext|>",   "<|im_end|>",                                      /* Qwen */
        "<eos>",           "<end_of_turn>", "<turn|>",    "<|tool_response>", /* Gemma */
        "<|return|>",      "<|call|>",                                        /* gpt-oss */
    };
    json_t *list = json_array();
    for (size_t i = 0; i < ISB_COUNT(keys); i++)
        if (json_is_integer(json_object_get(model->metadata, keys[i])))
            add_end_token(model, list,
                          json_integer_value(json_object_get(model->metadata, keys[i])));
    for (size_t i = 0; i < ISB_COUNT(markers); i++)
        add_end_token(model, list, find_marker(model, markers[i]));
    /* It ends Phi's turn, but only one of the messages in gpt-oss's. */
    if (find_marker(model, "<|return|>") < 0)
        add_end_token(model, list, find_marker(model, "<|end|>"));
    set(model, "eos_token_id", list);
}

static void read_settings(isb_gguf_model *model)
{
    static const char *const pairs[][2] = {
        {"general.sampling.temp", "temperature"},
        {"general.sampling.top_k", "top_k"},
        {"general.sampling.top_p", "top_p"},
        {"general.sampling.min_p", "min_p"},
        {"general.sampling.penalty_repeat", "repetition_penalty"},
        {ISB_GGUF_TOKENIZER "bos_token_id", "bos_token_id"},
        {ISB_GGUF_TOKENIZER "padding_token_id", "pad_token_id"},
        {ISB_GGUF_TOKENIZER "suppress_tokens", "suppress_tokens"},
    };
    for (size_t i = 0; i < ISB_COUNT(pairs); i++) {
        json_t *value = json_object_get(model->metadata, pairs[i][0]);
        if (!is_numeric(value))
            isb_gguf_fail(model, ISB_DAMAGED, "%s is not a number", pairs[i][0]);
        if (value)
            set(model, pairs[i][1], json_incref(value));
    }
}

void isb_gguf_make_config(isb_gguf_model *model)
{
    const isb_tensor *embeddings = isb_checkpoint_find(model->checkpoint, "token_embd.weight");
    if (!embeddings) {
        isb_gguf_fail(model, ISB_DAMAGED, "tensor token_embd.weight is missing");
        return;
    }
    if (isb_json_load(isb_string_of(model->architecture->config), (isb_json_rules){0},
                      &model->config, &model->fault) != ISB_OK)
        return;
    read_keys(model);
    set(model, "num_hidden_layers", json_integer(count_run_blocks(model)));
    set(model, "vocab_size", json_integer(embeddings->dims[0]));
    set(model, "tie_word_embeddings",
        json_boolean(!isb_checkpoint_find(model->checkpoint, "output.weight")));
    model->architecture->finish(model);
    read_end_tokens(model);
    read_settings(model);
}
