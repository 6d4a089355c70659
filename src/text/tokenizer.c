/* Opening a tokenizer: everything in tokenizer.json is implemented or refused by name. */
#include "text/tokenizer.h"

#include "base/file.h"
#include "formats/gguf/gguf.h"
#include "text/gguf.h"
#include "text/tiktoken.h"
#include "text/token_list.h"

#include <stdlib.h>

static const char *type_of(const json_t *config)
{
    const char *type = json_string_value(json_object_get(config, "type"));
    return type ? type : "(none)";
}

static isb_status read_normalizer(isb_tokenizer *tokenizer, const json_t *config, isb_error *err)
{
    if (!config)
        return ISB_OK;
    if (strcmp(type_of(config), "NFC") == 0) {
        tokenizer->nfc = true;
        return ISB_OK;
    }
    if (tokenizer->bpe.vocabulary.has_pieces &&
        isb_pieces_read_normalizer(&tokenizer->pieces, config))
        return ISB_OK;
    if (strcmp(type_of(config), "Sequence") != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "normalizer %s is not supported", type_of(config));
    const json_t *parts = json_object_get(config, "normalizers");
    for (size_t i = 0; i < json_array_size(parts); i++)
        ISB_TRY(read_normalizer(tokenizer, json_array_get(parts, i), err));
    return ISB_OK;
}

static isb_status append_special_ids(isb_ids *side, const json_t *processor, const json_t *piece,
                                     isb_error *err)
{
    const char *name = json_string_value(json_object_get(piece, "id"));
    const json_t *token = json_object_get(json_object_get(processor, "special_tokens"), name);
    const json_t *ids = json_object_get(token, "ids");
    if (!json_is_array(ids))
        return isb_fail(err, ISB_DAMAGED, "post_processor uses a token that it gives no ids");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!json_is_integer(id) || (uint64_t)json_integer_value(id) > INT32_MAX)
            return isb_fail(err, ISB_DAMAGED, "post_processor: %s has a wrong id", name);
        ISB_TRY(isb_ids_append(side, &(int32_t){(int32_t)json_integer_value(id)}, 1, err));
    }
    return ISB_OK;
}

static isb_status read_post_processor(isb_tokenizer *tokenizer, const json_t *config,
                                      isb_error *err)
{
    const char *type = type_of(config);
    if (!config || strcmp(type, "ByteLevel") == 0)
        return ISB_OK;
    if (strcmp(type, "Sequence") == 0) {
        const json_t *parts = json_object_get(config, "processors");
        for (size_t i = 0; i < json_array_size(parts); i++)
            ISB_TRY(read_post_processor(tokenizer, json_array_get(parts, i), err));
        return ISB_OK;
    }
    if (strcmp(type, "TemplateProcessing") != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "post_processor %s is not supported", type);
    if (tokenizer->prefix.n || tokenizer->suffix.n)
        return isb_fail(err, ISB_UNSUPPORTED, "a second TemplateProcessing is not supported");

    const json_t *pieces = json_object_get(config, "single");
    size_t n_sequences = 0;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *special = json_object_get(json_array_get(pieces, i), "SpecialToken");
        isb_ids *side = n_sequences ? &tokenizer->suffix : &tokenizer->prefix;
        if (special)
            ISB_TRY(append_special_ids(side, config, special, err));
        else
            n_sequences++;
    }
    if (n_sequences != 1)
        return isb_fail(err, ISB_UNSUPPORTED, "post_processor must hold the text exactly once");
    return ISB_OK;
}

/* "truncation" and "padding" are not read: transformers turns both off, too. */
static isb_status read_parts(isb_tokenizer *tokenizer, const json_t *file, isb_error *err)
{
    bool has_pieces = tokenizer->bpe.vocabulary.has_pieces = isb_file_has_pieces(file);
    ISB_TRY(isb_bpe_read(&tokenizer->bpe, json_object_get(file, "model"), err));
    tokenizer->n_own_ids = isb_tokenizer_size(tokenizer);
    ISB_TRY(read_normalizer(tokenizer, isb_json_member(file, "normalizer"), err));
    ISB_TRY(read_post_processor(tokenizer, isb_json_member(file, "post_processor"), err));
    const json_t *pre_tokenizer = isb_json_member(file, "pre_tokenizer");
    const json_t *decoder = isb_json_member(file, "decoder");
    if (has_pieces)
        return isb_pieces_read(&tokenizer->pieces, pre_tokenizer, decoder, err);
    ISB_TRY(isb_splitter_read(pre_tokenizer, &tokenizer->splitter, err));
    if (decoder && strcmp(type_of(decoder), "ByteLevel") != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "decoder %s is not supported", type_of(decoder));
    return ISB_OK;
}

/* Llama's class takes this from its settings, whatever the file says. */
static isb_pieces pieces_of_settings(const json_t *settings)
{
    bool adds_space = !json_is_false(json_object_get(settings, "add_prefix_space"));
    bool is_legacy = json_is_true(json_object_get(settings, "legacy"));
    return (isb_pieces){
        .has_metaspace = true,
        .prepending = !adds_space ? ISB_PREPEND_NEVER
                      : is_legacy ? ISB_PREPEND_ALWAYS
                                  : ISB_PREPEND_FIRST,
        .decoder_strips = adds_space,
    };
}

static void apply_settings(isb_tokenizer *tokenizer, const isb_tokenizer_config *config)
{
    const json_t *prefix_space = json_object_get(config->settings, "add_prefix_space");
    if (config->class && config->class->sets_spaces)
        tokenizer->pieces = pieces_of_settings(config->settings);
    else if (config->class && tokenizer->splitter && json_is_boolean(prefix_space))
        isb_splitter_set_prefix_space(tokenizer->splitter, json_is_true(prefix_space));
    tokenizer->raw_tokens.splits_special = tokenizer->normalized_tokens.splits_special =
        json_is_true(json_object_get(config->settings, "split_special_tokens"));
}

static isb_status read_json(isb_tokenizer *tokenizer, const char *folder, const json_t *file,
                            isb_tokenizer_config *config, isb_error *err)
{
    isb_status status = read_parts(tokenizer, file, err);
    if (status != ISB_OK) {
        isb_error_prefix(err, "%s/tokenizer.json", folder);
        return status;
    }
    ISB_TRY(isb_tokenizer_config_read(config, folder, err));
    /* Byte-level files often name Llama's class, which cannot read them. */
    if (config->class && config->class->has_pieces != tokenizer->bpe.vocabulary.has_pieces)
        config->class = NULL;
    apply_settings(tokenizer, config);
    status = isb_token_list_read(tokenizer, file, config, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", folder);
    return status;
}

static isb_status read_folder(isb_tokenizer *tokenizer, const char *folder, isb_error *err)
{
    bool by_rank =
        !isb_folder_has(folder, "tokenizer.json") && isb_folder_has(folder, "tiktoken.model");
    json_t *file = NULL;
    if (!by_rank)
        ISB_TRY(isb_json_read(folder, "tokenizer.json", &file, err));
    isb_tokenizer_config config = {0};
    isb_status status = by_rank ? isb_tiktoken_read(tokenizer, folder, &config, err)
                                : read_json(tokenizer, folder, file, &config, err);
    json_decref(file);
    if (status == ISB_OK)
        status = isb_chat_template_read(&tokenizer->chat, folder, &config, err);
    isb_tokenizer_config_release(&config);
    return status;
}

isb_status isb_tokenizer_open(const char *folder, isb_tokenizer **out, isb_error *err)
{
    *out = NULL;
    if (!folder)
        return isb_fail(err, ISB_INVALID, "no folder was given");
    isb_tokenizer *tokenizer = calloc(1, sizeof *tokenizer);
    if (!tokenizer)
        return isb_fail_memory(err);
    isb_status status = isb_is_gguf(folder) ? isb_gguf_read_tokenizer(tokenizer, folder, err)
                                            : read_folder(tokenizer, folder, err);
    if (status == ISB_OK)
        *out = tokenizer;
    else
        isb_tokenizer_destroy(tokenizer);
    return status;
}

void isb_tokenizer_destroy(isb_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    isb_chat_template_release(&tokenizer->chat);
    isb_added_tokens_release(&tokenizer->raw_tokens);
    isb_added_tokens_release(&tokenizer->normalized_tokens);
    isb_splitter_destroy(tokenizer->splitter);
    isb_bpe_release(&tokenizer->bpe);
    free(tokenizer->prefix.items);
    free(tokenizer->suffix.items);
    json_decref(tokenizer->named_ids);
    free(tokenizer);
}

isb_status isb_tokenizer_name_token(isb_tokenizer *tokenizer, const char *name, int32_t id,
                                    isb_error *err)
{
    if (!tokenizer->named_ids)
        tokenizer->named_ids = json_object();
    if (json_object_set_new(tokenizer->named_ids, name, json_integer(id)) != 0)
        return isb_fail_memory(err);
    return ISB_OK;
}

int32_t isb_tokenizer_named_token(const isb_tokenizer *tokenizer, const char *name)
{
    return tokenizer ? (int32_t)isb_id_of_json(json_object_get(tokenizer->named_ids, name)) : -1;
}

isb_status isb_tokenizer_set_chat(isb_tokenizer *tokenizer, const char *template_path,
                                  const char *system, isb_error *err)
{
    if (!template_path && !system)
        return ISB_OK;
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    json_decref(tokenizer->chat.system);
    tokenizer->chat.system = system ? json_string(system) : NULL;
    if (system && !tokenizer->chat.system)
        return isb_fail(err, ISB_INVALID, "the system message is not valid UTF-8");
    return template_path ? isb_chat_template_replace(&tokenizer->chat, template_path, err) : ISB_OK;
}

const char *isb_tokenizer_chat_template(const isb_tokenizer *tokenizer)
{
    return tokenizer ? tokenizer->chat.source : NULL;
}

isb_status isb_tokenizer_require(const isb_tokenizer *tokenizer, isb_error *err)
{
    if (!tokenizer)
        return isb_fail(err, ISB_INVALID, "the model has no tokenizer.json: give token ids");
    return ISB_OK;
}
