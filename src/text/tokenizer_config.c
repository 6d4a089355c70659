#include "text/tokenizer_config.h"

#include "base/memory.h"
#include "base/names.h"

#include <string.h>

#define END_OF_TEXT "<|endoftext|>"

const char *const isb_standard_token_names[ISB_N_STANDARD_TOKENS] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

static const isb_tokenizer_class qwen2 = {
    "Qwen2Tokenizer", NULL, END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, .resets_named_tokens = true};
static const isb_tokenizer_class qwen3_5 = {"Qwen3_5Tokenizer", NULL, END_OF_TEXT, END_OF_TEXT,
                                            .pad_token = END_OF_TEXT};
static const isb_tokenizer_class gpt2 = {"GPT2Tokenizer", END_OF_TEXT, END_OF_TEXT,
                                         .unk_token = END_OF_TEXT};
static const isb_tokenizer_class neox = {"GPTNeoXTokenizer", END_OF_TEXT, END_OF_TEXT, END_OF_TEXT,
                                         .pad_token = "<|padding|>"};
static const isb_tokenizer_class llama = {
    "LlamaTokenizer", "<s>", "</s>", "<unk>", .has_pieces = true, .sets_spaces = true};
static const isb_tokenizer_class gemma = {"GemmaTokenizer", "<bos>", "<eos>",
                                          "<unk>",          "<pad>", .has_pieces = true};

/* The class of a model whose files name none. */
static const struct {
    const char *model_type;
    const isb_tokenizer_class *class;
    bool overrules_files;
} usual_classes[] = {
    {"qwen2", &qwen2, true},
    {"qwen3", &qwen2, false},
    {"qwen3_moe", &qwen2, false},
    {"mamba2", &neox, false},
    {"gpt_neox", &neox, false},
    {"gpt2", &gpt2, false},
    {"qwen3_next", &qwen2, false},
    {"qwen3_5", &qwen3_5, false},
    {"qwen3_5_text", &qwen3_5, false},
    {"qwen3_5_moe", &qwen3_5, false},
    {"gemma2", &gemma, false},
    {"gemma3", &gemma, false},
    {"gemma3_text", &gemma, false},
    {"deepseek_v3", NULL, true},
    {"mistral", NULL, true},
    {"mixtral", NULL, true},
    {"mistral3", NULL, true},
    {"ministral3", NULL, true},
    {"phi3", NULL, true},
    {"olmo2", NULL, true},
    {"olmo3", NULL, true},
    {"granite", NULL, true},
    {"granitemoehybrid", NULL, true},
    {"glm4_moe", NULL, true},
    {"glm4_moe_lite", NULL, true},
};

isb_string isb_token_content(const json_t *token)
{
    const json_t *content = json_is_object(token) ? json_object_get(token, "content") : token;
    return (isb_string){json_string_value(content), json_string_length(content)};
}

bool isb_is_standard_token_name(const char *name)
{
    for (size_t i = 0; i < ISB_N_STANDARD_TOKENS; i++)
        if (strcmp(name, isb_standard_token_names[i]) == 0)
            return true;
    return false;
}

static const isb_tokenizer_class *choose_class(const json_t *settings, const json_t *model)
{
    const char *name = json_string_value(json_object_get(settings, "tokenizer_class"));
    if (!name)
        name = json_string_value(json_object_get(model, "tokenizer_class"));
    for (size_t i = 0; i < ISB_COUNT(usual_classes); i++)
        if (isb_json_is(json_object_get(model, "model_type"), usual_classes[i].model_type) &&
            (!name || usual_classes[i].overrules_files))
            return usual_classes[i].class;
    const isb_tokenizer_class *const classes[] = {&qwen2, &qwen3_5, &gpt2, &neox, &llama, &gemma};
    for (size_t i = 0; name && i < ISB_COUNT(classes); i++) {
        size_t length = strlen(classes[i]->name);
        if (strncmp(name, classes[i]->name, length) == 0 &&
            (!name[length] || strcmp(name + length, "Fast") == 0))
            return classes[i];
    }
    return NULL;
}

/* A config.json that cannot be read is reported when the model is opened. */
static isb_status read_class(isb_tokenizer_config *config, const char *folder, isb_error *err)
{
    json_t *model = NULL;
    if (isb_json_read(folder, "config.json", &model, NULL) == ISB_NO_MEMORY)
        return isb_fail_memory(err);
    config->class = choose_class(config->settings, model);
    json_decref(model);
    return ISB_OK;
}

static bool name_standard_tokens(json_t *named, const json_t *from)
{
    for (size_t i = 0; i < ISB_N_STANDARD_TOKENS; i++) {
        json_t *token = json_object_get(from, isb_standard_token_names[i]);
        if (token && json_object_set(named, isb_standard_token_names[i], token) != 0)
            return false;
    }
    return true;
}

static bool is_string(const json_t *value)
{
    return json_is_string(value);
}

static bool is_marked_token(const json_t *value)
{
    return isb_json_is(json_object_get(value, "__type"), "AddedToken");
}

static bool is_token(const json_t *value)
{
    return isb_token_content(value).text != NULL;
}

static bool name_other_tokens(json_t *named, json_t *from, bool (*counts)(const json_t *value))
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(from, key, value)
    {
        if (isb_ends_with(key, "_token") && !isb_is_standard_token_name(key) && counts(value) &&
            json_object_set(named, key, value) != 0)
            return false;
    }
    return true;
}

static bool extend(json_t **list, json_t *more)
{
    if (!json_is_array(more))
        return true;
    if (!*list)
        *list = json_array();
    return *list && json_array_extend(*list, more) == 0;
}

/* A token that special_tokens_map.json describes is special whatever it says. */
static bool mark_special(json_t *old_names)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(old_names, key, value)
    {
        if (json_object_get(value, "content") && json_object_set(value, "special", json_true()))
            return false;
    }
    return true;
}

/* transformers drops this key where the config names such tokens in another way. */
static bool name_model_specific_tokens(json_t *named, json_t *settings, const json_t *extra)
{
    const char *key = NULL;
    json_t *value = NULL;
    bool is_dropped = json_object_size(extra) > 0;
    json_object_foreach(settings, key, value)
    {
        is_dropped |=
            isb_ends_with(key, "_token") && !isb_is_standard_token_name(key) && is_string(value);
    }
    json_t *tokens = json_object_get(settings, "model_specific_special_tokens");
    return is_dropped || !json_is_object(tokens) || json_object_update(named, tokens) == 0;
}

/* The order decides which ids new tokens get. `old_names` may be NULL. */
static bool gather_tokens(isb_tokenizer_config *config, json_t *old_names)
{
    json_t *settings = config->settings;
    json_t *named = config->named = json_object();
    json_t *extra = json_object_get(settings, "extra_special_tokens");
    if (!extra)
        extra = json_object_get(settings, "additional_special_tokens");
    json_t *old_extra = json_object_get(old_names, "extra_special_tokens");
    config->n_early_extra = json_array_size(extra) + json_array_size(old_extra);
    if (!old_extra && (!extra || json_is_object(extra)))
        old_extra = json_object_get(old_names, "additional_special_tokens");
    return named && mark_special(old_names) && name_standard_tokens(named, settings) &&
           name_standard_tokens(named, old_names) &&
           name_other_tokens(named, settings, is_marked_token) &&
           name_other_tokens(named, old_names, is_token) &&
           name_other_tokens(named, settings, is_string) &&
           name_model_specific_tokens(named, settings, extra) &&
           (!json_is_object(extra) || json_object_update(named, extra) == 0) &&
           (!json_is_object(old_extra) || json_object_update(named, old_extra) == 0) &&
           extend(&config->extra, extra) && extend(&config->extra, old_extra);
}

static isb_status refuse_unsupported(const json_t *settings, const char *folder, isb_error *err)
{
    static const char forced_cleanup[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    const char *key = NULL;
    if (json_array_size(json_object_get(settings, "fast_tokenizer_files")) > 0)
        key = "fast_tokenizer_files";
    if (json_is_true(json_object_get(settings, "clean_up_tokenization_spaces")) &&
        json_is_true(json_object_get(settings, forced_cleanup)))
        key = forced_cleanup;
    return key ? isb_fail(err, ISB_UNSUPPORTED, "%s/tokenizer_config.json: %s is not supported",
                          folder, key)
               : ISB_OK;
}

isb_status isb_tokenizer_config_read(isb_tokenizer_config *config, const char *folder,
                                     isb_error *err)
{
    ISB_TRY(isb_json_read_optional(folder, "tokenizer_config.json", &config->settings, err));
    ISB_TRY(refuse_unsupported(config->settings, folder, err));
    ISB_TRY(read_class(config, folder, err));
    /* The two older files count only beside a config that lists no added tokens. */
    json_t *old_names = NULL;
    if (!json_object_get(config->settings, "added_tokens_decoder")) {
        ISB_TRY(isb_json_read_optional(folder, "added_tokens.json", &config->old_ids, err));
        ISB_TRY(isb_json_read_optional(folder, "special_tokens_map.json", &old_names, err));
    }
    bool ok = gather_tokens(config, old_names);
    json_decref(old_names);
    return ok ? ISB_OK : isb_fail_memory(err);
}

void isb_tokenizer_config_release(isb_tokenizer_config *config)
{
    json_decref(config->settings);
    json_decref(config->named);
    json_decref(config->extra);
    json_decref(config->old_ids);
}
