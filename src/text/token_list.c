#include "text/token_list.h"

#include <stdlib.h>

typedef struct entry {
    isb_string text; /* inside one of the files' objects */
    isb_added_token token;
    bool normalized;
    bool ever_special; /* a later description cannot make decoding keep it */
    const char *file;
    bool only_named;    /* no list has it */
    bool named_by_text; /* a name has given it as a plain string */
    int64_t stated_id;  /* orders the tokens, but is not their id: the next free one is */
    size_t position;
} entry;

typedef struct entries {
    entry *items;
    size_t n, capacity;
} entries;

typedef struct token_list {
    isb_tokenizer_config *config;
    const json_t *vocab;
    entries added;
    json_t *positions; /* in `added`, by text */
    entries listed;    /* waiting to be added in the order of their stated ids */
    int64_t next_id;
} token_list;

static bool has_flag(const json_t *token, const char *name)
{
    return json_is_true(json_object_get(token, name));
}

static entry describe(const json_t *token, const char *file)
{
    bool special = json_is_string(token) || has_flag(token, "special");
    return (entry){
        .text = isb_token_content(token),
        .token = {.special = special,
                  .single_word = has_flag(token, "single_word"),
                  .lstrip = has_flag(token, "lstrip"),
                  .rstrip = has_flag(token, "rstrip")},
        .normalized =
            isb_json_member(token, "normalized") ? has_flag(token, "normalized") : !special,
        .file = file,
    };
}

static isb_status append(entries *list, entry item, isb_error *err)
{
    if (!ISB_GROW(list->items, list->capacity, list->n + 1))
        return isb_fail_memory(err);
    item.position = list->n;
    list->items[list->n++] = item;
    return ISB_OK;
}

static entry *find_added(const token_list *list, isb_string text)
{
    const json_t *position =
        text.text ? json_object_getn(list->positions, text.text, text.n_bytes) : NULL;
    return position ? &list->added.items[json_integer_value(position)] : NULL;
}

/* A token that is there already keeps its id and takes the new flags. */
static isb_status add(token_list *list, entry item, isb_error *err)
{
    if (!item.text.text)
        return isb_fail(err, ISB_DAMAGED, "%s: an added token has no content", item.file);
    if (item.text.n_bytes == 0)
        return ISB_OK;
    entry *known = find_added(list, item.text);
    item.ever_special = item.token.special || (known && known->ever_special);
    if (known) {
        item.token.id = known->token.id;
        *known = item;
        return ISB_OK;
    }
    const json_t *in_vocab = json_object_getn(list->vocab, item.text.text, item.text.n_bytes);
    item.token.id = (int32_t)(in_vocab ? json_integer_value(in_vocab) : list->next_id);
    list->next_id = ISB_MAX(list->next_id, (int64_t)item.token.id + 1);
    if (json_object_setn_new(list->positions, item.text.text, item.text.n_bytes,
                             json_integer((json_int_t)list->added.n)) != 0)
        return isb_fail_memory(err);
    return append(&list->added, item, err);
}

static bool is_spelled(const json_t *token, isb_string text)
{
    isb_string own = isb_token_content(token);
    return own.text && own.n_bytes == text.n_bytes && !memcmp(own.text, text.text, own.n_bytes);
}

/* transformers reads added_tokens.json `early`, when it knows only some of the names. */
static bool is_named(const isb_tokenizer_config *config, isb_string text, bool early)
{
    const char *name = NULL;
    json_t *token = NULL;
    json_object_foreach(config->named, name, token)
    {
        bool is_known_early = isb_is_standard_token_name(name) && !json_object_get(token, "__type");
        if (is_spelled(token, text) && (!early || is_known_early))
            return true;
    }
    return false;
}

static bool is_extra(const isb_tokenizer_config *config, isb_string text)
{
    for (size_t i = 0; i < config->n_early_extra; i++)
        if (is_spelled(json_array_get(config->extra, i), text))
            return true;
    return false;
}

static isb_status queue(token_list *list, entry item, int64_t id, isb_error *err)
{
    if (id < 0 || id > ISB_MAX_TOKEN_ID)
        return isb_fail(err, ISB_DAMAGED, "%s: a token's id is not an integer from 0 to %d",
                        item.file, ISB_MAX_TOKEN_ID);
    item.stated_id = id;
    return append(&list->listed, item, err);
}

static isb_status queue_decoder(token_list *list, isb_error *err)
{
    const char *key = NULL;
    json_t *token = NULL;
    json_object_foreach(json_object_get(list->config->settings, "added_tokens_decoder"), key, token)
    {
        char *end = NULL;
        int64_t id = strtoll(key, &end, 10);
        ISB_TRY(
            queue(list, describe(token, "tokenizer_config.json"), *key && !*end ? id : -1, err));
    }
    return ISB_OK;
}

static isb_status queue_old_ids(token_list *list, isb_error *err)
{
    const char *key = NULL;
    json_t *id = NULL;
    json_object_foreach(list->config->old_ids, key, id)
    {
        entry item = {.text = {key, strlen(key)}, .file = "added_tokens.json"};
        item.token.special =
            is_named(list->config, item.text, true) || is_extra(list->config, item.text);
        item.normalized = !item.token.special;
        ISB_TRY(queue(list, item, isb_id_of_json(id), err));
    }
    return ISB_OK;
}

static int compare_stated_ids(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    if (a->stated_id != b->stated_id)
        return a->stated_id < b->stated_id ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

static isb_status add_named(token_list *list, entry item, isb_error *err)
{
    item.token.special |= item.text.text && is_named(list->config, item.text, false);
    return add(list, item, err);
}

/* Of two with one stated id, the later counts. */
static isb_status add_queued(token_list *list, isb_error *err)
{
    entry *items = list->listed.items;
    size_t n = list->listed.n;
    if (n > 0)
        qsort(items, n, sizeof *items, compare_stated_ids);
    for (size_t i = 0; i < n; i++)
        if (i + 1 == n || items[i + 1].stated_id != items[i].stated_id)
            ISB_TRY(add_named(list, items[i], err));
    return ISB_OK;
}

/* A default names a token only if the files hold it: no model was trained on an invented one. */
static isb_status name_by_default(token_list *list, const char *name, const char *text,
                                  isb_error *err)
{
    json_t *named = list->config->named;
    if (!text || json_object_get(named, name))
        return ISB_OK;
    bool is_held = json_object_get(list->vocab, text) || json_object_get(list->positions, text);
    for (size_t i = 0; !is_held && i < list->listed.n; i++)
        is_held = list->listed.items[i].text.text && !strcmp(list->listed.items[i].text.text, text);
    return is_held && json_object_set_new(named, name, json_string(text)) != 0
               ? isb_fail_memory(err)
               : ISB_OK;
}

static isb_status name_defaults(token_list *list, const json_t *file, isb_error *err)
{
    const isb_tokenizer_class *class = list->config->class;
    if (!class) {
        const json_t *padding = json_object_get(json_object_get(file, "padding"), "pad_token");
        return name_by_default(list, "pad_token", json_string_value(padding), err);
    }
    ISB_TRY(name_by_default(list, "bos_token", class->bos_token, err));
    ISB_TRY(name_by_default(list, "eos_token", class->eos_token, err));
    ISB_TRY(name_by_default(list, "unk_token", class->unk_token, err));
    return name_by_default(list, "pad_token", class->pad_token, err);
}

static isb_status add_special(token_list *list, const json_t *token, isb_error *err)
{
    entry item = describe(token, "tokenizer_config.json");
    if (!item.text.text)
        return ISB_OK;
    const isb_tokenizer_class *class = list->config->class;
    if (class && class->resets_named_tokens)
        return add(list, (entry){item.text, {.special = true}, .file = item.file}, err);
    const entry *known = find_added(list, item.text);
    if (known && (!known->only_named || (known->named_by_text && json_is_string(token))))
        return ISB_OK;
    item.only_named = true;
    item.named_by_text = json_is_string(token) || (known && known->named_by_text);
    if (!isb_json_member(token, "normalized") && is_named(list->config, item.text, false))
        item.normalized = false;
    return add_named(list, item, err);
}

static isb_status add_specials(token_list *list, isb_error *err)
{
    const isb_tokenizer_config *config = list->config;
    for (size_t i = 0; i < ISB_N_STANDARD_TOKENS; i++)
        ISB_TRY(
            add_special(list, json_object_get(config->named, isb_standard_token_names[i]), err));
    const char *name = NULL;
    json_t *token = NULL;
    json_object_foreach(config->named, name, token)
    {
        if (!isb_is_standard_token_name(name))
            ISB_TRY(add_special(list, token, err));
    }
    for (size_t i = 0; i < json_array_size(config->extra); i++)
        ISB_TRY(add_special(list, json_array_get(config->extra, i), err));
    return ISB_OK;
}

static isb_status gather(token_list *list, isb_tokenizer *tokenizer, const json_t *file,
                         isb_error *err)
{
    ISB_TRY(queue_decoder(list, err));
    ISB_TRY(queue_old_ids(list, err));
    size_t n_elsewhere = list->listed.n;
    const json_t *own = json_object_get(file, "added_tokens");
    for (size_t i = 0; i < json_array_size(own); i++) {
        const json_t *token = json_array_get(own, i);
        entry item = describe(token, "tokenizer.json");
        int64_t id = isb_id_of_json(json_object_get(token, "id"));
        ISB_TRY(queue(list, item, id, err));
        ISB_TRY(add(list, item, err));
        if (item.text.n_bytes > 0)
            tokenizer->n_own_ids = ISB_MAX(tokenizer->n_own_ids, (int32_t)id + 1);
    }
    /* A class builds its own tokenizer, so what the file marked special does not stay so. */
    for (size_t i = 0; list->config->class && i < list->added.n; i++)
        list->added.items[i].ever_special = false;
    /* tokenizer.json's are described anew only if there is no added_tokens_decoder. */
    if (!list->config->old_ids)
        list->listed.n = n_elsewhere;
    ISB_TRY(name_defaults(list, file, err));
    ISB_TRY(add_queued(list, err));
    return add_specials(list, err);
}

/* `text` is the token as it is matched and decoded. */
static isb_status install_as(isb_tokenizer *tokenizer, const token_list *list, const entry *item,
                             isb_string text, isb_error *err)
{
    isb_vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    isb_added_token token = item->token;
    token.special |= item->ever_special;
    if (json_object_getn(list->vocab, item->text.text, item->text.n_bytes))
        vocabulary->entries[token.id].special = token.special;
    else
        ISB_TRY(isb_vocabulary_define(vocabulary, token.id, text, token.special, err));
    return isb_added_tokens_insert(item->normalized ? &tokenizer->normalized_tokens
                                                    : &tokenizer->raw_tokens,
                                   text.text, text.n_bytes, token, err);
}

static isb_status install(isb_tokenizer *tokenizer, const token_list *list, const entry *item,
                          isb_error *err)
{
    isb_span text = {item->text.text, NULL, item->text.n_bytes};
    isb_normal_text memory = {0};
    isb_status status =
        item->normalized ? isb_tokenizer_normalize(tokenizer, &text, &memory, err) : ISB_OK;
    if (status == ISB_OK)
        status = install_as(tokenizer, list, item, (isb_string){text.bytes, text.n_bytes}, err);
    isb_normal_text_release(&memory);
    return status;
}

static isb_status read_list(token_list *list, isb_tokenizer *tokenizer, const json_t *file,
                            isb_error *err)
{
    ISB_TRY(gather(list, tokenizer, file, err));
    for (size_t i = 0; i < list->added.n; i++) {
        isb_status status = install(tokenizer, list, &list->added.items[i], err);
        if (status != ISB_OK) {
            isb_error_prefix(err, "%s", list->added.items[i].file);
            return status;
        }
    }
    const char *name = NULL;
    json_t *token = NULL;
    json_object_foreach(list->config->named, name, token)
    {
        const entry *item = find_added(list, isb_token_content(token));
        if (item)
            ISB_TRY(isb_tokenizer_name_token(tokenizer, name, item->token.id, err));
    }
    return ISB_OK;
}

isb_status isb_token_list_read(isb_tokenizer *tokenizer, const json_t *file,
                               isb_tokenizer_config *config, isb_error *err)
{
    const json_t *vocab = json_object_get(json_object_get(file, "model"), "vocab");
    token_list list = {config, vocab, .positions = json_object(),
                       .next_id = (int64_t)json_object_size(vocab)};
    isb_status status =
        list.positions ? read_list(&list, tokenizer, file, err) : isb_fail_memory(err);
    free(list.added.items);
    free(list.listed.items);
    json_decref(list.positions);
    return status;
}
