#include "text/gguf.h"

#include "base/utf8.h"
#include "formats/gguf/gguf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define KEY(name) ISB_GGUF_TOKENIZER name

enum {
    MAX_PIECE_BYTES = 256 /* every cut of a piece is tried as a merge */
};

typedef struct source {
    json_t *metadata;
    const json_t *tokens, *types;
    bool is_gemma4;
    bool strips_after_markers;
    bool adds_bos; /* unless the file says */
    isb_buffer key;
} source;

static bool read_flag(const source *from, const char *key, bool fallback)
{
    const json_t *value = json_object_get(from->metadata, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static isb_string spell(const source *from, size_t id)
{
    return isb_token_content(json_array_get(from->tokens, id));
}

static bool is_spelled(const source *from, size_t id, const char *text)
{
    return isb_json_is(json_array_get(from->tokens, id), text);
}

/* Conversion fills the ids that have no token, and has given those several types over time. */
static bool is_filler(const source *from, size_t id)
{
    char filler[32];
    if (spell(from, id).n_bytes == 0)
        return true;
    if (spell(from, id).text[0] != '[')
        return false;
    (void)snprintf(filler, sizeof filler, "[PAD%zu]", id);
    return is_spelled(from, id, filler);
}

static json_int_t type_of(const source *from, size_t id)
{
    return from->types ? json_integer_value(json_array_get(from->types, id)) : ISB_GGUF_NORMAL;
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static isb_status add_marker(isb_tokenizer *tokenizer, const source *from, size_t id,
                             isb_error *err)
{
    /* Gemma 4's markers of thinking and tools are special, and conversion hides that. */
    isb_added_token token = {(int32_t)id, .special = type_of(from, id) != ISB_GGUF_USER_DEFINED ||
                                                     from->is_gemma4};
    token.rstrip = from->strips_after_markers && !is_spelled(from, id, "<unk>") &&
                   !is_spelled(from, id, "<s>") && !is_spelled(from, id, "<|endoftext|>") &&
                   !is_spelled(from, id, "<|endofprompt|>");
    isb_string text = spell(from, id);
    ISB_TRY(isb_vocabulary_define(&tokenizer->bpe.vocabulary, token.id, text, token.special, err));
    return isb_added_tokens_insert(&tokenizer->raw_tokens, text.text, text.n_bytes, token, err);
}

/* Lets merges reach the token. */
static isb_status add_reachable(isb_vocabulary *vocabulary, source *from, size_t id, isb_error *err)
{
    isb_string text = spell(from, id);
    from->key.n_bytes = 0;
    bool is_reachable = true;
    if (!vocabulary->has_pieces)
        is_reachable = isb_vocabulary_append_key(vocabulary, &from->key, text);
    /* Conversion has turned the marks of user-defined pieces into spaces. */
    for (size_t at = 0; vocabulary->has_pieces && at < text.n_bytes; at++)
        isb_buffer_append(&from->key, text.text[at] == ' ' ? ISB_SPACE_MARK : text.text + at,
                          text.text[at] == ' ' ? ISB_SPACE_MARK_BYTES : 1);
    if (from->key.failed)
        return isb_fail_memory(err);
    if (is_reachable)
        ISB_TRY(isb_vocabulary_add(vocabulary, (int64_t)id,
                                   (isb_string){from->key.bytes, from->key.n_bytes}, err));
    if (is_reachable && !vocabulary->has_pieces)
        return ISB_OK;
    return isb_vocabulary_define(vocabulary, (int64_t)id, text, false, err);
}

static isb_status add_token(isb_tokenizer *tokenizer, source *from, size_t id, isb_error *err)
{
    isb_vocabulary *vocabulary = &tokenizer->bpe.vocabulary;
    isb_string text = spell(from, id);
    json_int_t type = type_of(from, id);
    if (!text.text || isb_utf8_valid_bytes(text.text, text.n_bytes) < text.n_bytes)
        return isb_fail(err, ISB_DAMAGED, "token %zu is not UTF-8 text", id);
    if (type < ISB_GGUF_NORMAL || type > ISB_GGUF_BYTE)
        return isb_fail(err, ISB_DAMAGED, "token %zu has no known type", id);
    if (is_filler(from, id))
        return ISB_OK;
    if (type == ISB_GGUF_UNUSED)
        return isb_vocabulary_define(vocabulary, (int64_t)id, text, false, err);
    if (type == ISB_GGUF_NORMAL || type == ISB_GGUF_BYTE)
        return add_reachable(vocabulary, from, id, err);
    /* A list of merges may name any token. But no word may become a special one by its spelling. */
    bool goes_by_spelling =
        tokenizer->bpe.ignore_merges || (vocabulary->has_pieces && !from->is_gemma4);
    if ((type == ISB_GGUF_USER_DEFINED || !goes_by_spelling) &&
        isb_vocabulary_find(vocabulary, text.text, text.n_bytes) < 0)
        ISB_TRY(add_reachable(vocabulary, from, id, err));
    return add_marker(tokenizer, from, id, err);
}

static isb_status read_tokens(isb_tokenizer *tokenizer, source *from, isb_error *err)
{
    size_t n_tokens = json_array_size(from->tokens);
    if (n_tokens == 0)
        return isb_fail(err, ISB_DAMAGED, KEY("tokens") " is missing or empty");
    if (from->types && json_array_size(from->types) != n_tokens)
        return isb_fail(err, ISB_DAMAGED, KEY("token_type") " is not as long as the tokens");
    ISB_TRY(isb_vocabulary_reserve(&tokenizer->bpe.vocabulary, n_tokens, err));
    for (size_t id = 0; id < n_tokens; id++)
        ISB_TRY(add_token(tokenizer, from, id, err));
    tokenizer->n_own_ids = isb_tokenizer_size(tokenizer);
    return ISB_OK;
}

/* ---- Merges ---------------------------------------------------------------------------------- */

static isb_status read_merges(isb_bpe *bpe, const source *from, isb_error *err)
{
    const json_t *merges = json_object_get(from->metadata, KEY("merges"));
    if (!json_is_array(merges))
        return isb_fail(err, ISB_DAMAGED, KEY("merges") " is missing");
    for (size_t i = 0; i < json_array_size(merges); i++) {
        isb_string text = isb_token_content(json_array_get(merges, i));
        if (!text.text || isb_utf8_valid_bytes(text.text, text.n_bytes) < text.n_bytes)
            return isb_fail(err, ISB_DAMAGED, "merge %zu is not UTF-8 text", i);
    }
    return isb_bpe_take_merges(bpe, merges, err);
}

typedef struct scored {
    double score;
    int32_t id;
} scored;

static int compare_scores(const void *left, const void *right)
{
    const scored *a = left;
    const scored *b = right;
    return a->score != b->score ? (a->score > b->score ? -1 : 1) : a->id - b->id;
}

static bool is_only_spaces(isb_string text)
{
    size_t at = 0;
    while (isb_starts_with_space_mark(text.text + at, text.n_bytes - at))
        at += ISB_SPACE_MARK_BYTES;
    return at == text.n_bytes;
}

/* A conversion from tokenizer.json gives all pieces one score. SentencePiece numbers its pieces in
 * the order of their scores, but for runs of spaces, which merge last. */
static void restore_scores(const source *from, scored *pieces, size_t n_pieces)
{
    const scored *first = NULL;
    for (const scored *piece = pieces; piece < pieces + n_pieces; piece++) {
        if (type_of(from, (size_t)piece->id) != ISB_GGUF_NORMAL)
            continue;
        if (first && first->score != piece->score)
            return;
        first = piece;
    }
    for (scored *piece = pieces; piece < pieces + n_pieces; piece++)
        piece->score = is_only_spaces(spell(from, (size_t)piece->id)) ? -INFINITY : -piece->id;
}

/* SentencePiece merges the two neighbours that spell the piece with the best score. */
static isb_status derive_merges(isb_bpe *bpe, const source *from, isb_error *err)
{
    const json_t *scores = json_object_get(from->metadata, KEY("scores"));
    size_t n_tokens = json_array_size(from->tokens);
    if (json_array_size(scores) != n_tokens)
        return isb_fail(err, ISB_DAMAGED, KEY("scores") " is not as long as the tokens");
    if (bpe->vocabulary.longest_bytes > MAX_PIECE_BYTES)
        return isb_fail(err, ISB_UNSUPPORTED, "a token is longer than %d bytes", MAX_PIECE_BYTES);
    scored *pieces = calloc(n_tokens, sizeof *pieces);
    uint32_t *ranks = calloc(n_tokens, sizeof *ranks);
    isb_status status = pieces && ranks ? ISB_OK : isb_fail_memory(err);
    if (status == ISB_OK) {
        for (size_t id = 0; id < n_tokens; id++)
            pieces[id] = (scored){json_number_value(json_array_get(scores, id)), (int32_t)id};
        restore_scores(from, pieces, n_tokens);
        qsort(pieces, n_tokens, sizeof *pieces, compare_scores);
        for (size_t i = 0, rank = 0; i < n_tokens; i++) {
            rank += i == 0 || pieces[i].score != pieces[i - 1].score;
            bool is_byte = type_of(from, (size_t)pieces[i].id) == ISB_GGUF_BYTE;
            ranks[pieces[i].id] = is_byte ? 0 : (uint32_t)rank;
        }
        status = isb_bpe_derive_merges(bpe, ranks, err);
    }
    free(pieces);
    free(ranks);
    return status;
}

/* ---- The kinds of tokenizer ------------------------------------------------------------------ */

static isb_status read_byte_level(isb_tokenizer *tokenizer, source *from, isb_error *err)
{
    const isb_named_splitter *named = NULL;
    ISB_TRY(isb_find_named_splitter(json_object_get(from->metadata, KEY("pre")), &named, err));
    ISB_TRY(isb_make_named_splitter(named, &tokenizer->splitter, err));
    tokenizer->nfc = named->nfc;
    tokenizer->bpe.ignore_merges = named->ignore_merges;
    from->adds_bos = named->adds_bos;
    from->strips_after_markers &= strcmp(named->name, "gpt-4o") == 0;
    ISB_TRY(read_tokens(tokenizer, from, err));
    return read_merges(&tokenizer->bpe, from, err);
}

static isb_status read_spaces(isb_pieces *pieces, const source *from, isb_error *err)
{
    const json_t *scheme = json_object_get(from->metadata, KEY("metaspace.prepend_scheme"));
    bool adds_space =
        read_flag(from, KEY("add_space_prefix"), !from->is_gemma4) && !isb_json_is(scheme, "never");
    *pieces = (isb_pieces){.normalizer_prepends = adds_space && !scheme,
                           .normalizer_replaces = true,
                           .has_metaspace = adds_space && scheme,
                           .prepending = isb_json_is(scheme, "first") ? ISB_PREPEND_FIRST
                                                                      : ISB_PREPEND_ALWAYS,
                           .decoder_strips = adds_space};
    if (pieces->has_metaspace && !isb_json_is(scheme, "first") && !isb_json_is(scheme, "always"))
        return isb_fail(err, ISB_UNSUPPORTED, KEY("metaspace.prepend_scheme") " is unknown");
    return ISB_OK;
}

static isb_status read_pieces(isb_tokenizer *tokenizer, source *from, isb_error *err)
{
    tokenizer->bpe.vocabulary.has_pieces = true;
    from->adds_bos = true;
    ISB_TRY(read_spaces(&tokenizer->pieces, from, err));
    ISB_TRY(read_tokens(tokenizer, from, err));
    return from->is_gemma4 ? read_merges(&tokenizer->bpe, from, err)
                           : derive_merges(&tokenizer->bpe, from, err);
}

static isb_status read_vocabulary(isb_tokenizer *tokenizer, source *from, isb_error *err)
{
    static const char *const refused[] = {KEY("normalizer.lowercase"),
                                          KEY("normalizer.strip_accents"),
                                          KEY("remove_extra_whitespaces")};
    const json_t *model = json_object_get(from->metadata, KEY("model"));
    if (!json_is_string(model) || isb_json_is(model, "none") || isb_json_is(model, "no_vocab"))
        return isb_fail(err, ISB_NOT_FOUND, "it holds no tokenizer");
    for (size_t i = 0; i < ISB_COUNT(refused); i++)
        if (read_flag(from, refused[i], false))
            return isb_fail(err, ISB_UNSUPPORTED, "%s is not supported", refused[i]);
    from->tokens = json_object_get(from->metadata, KEY("tokens"));
    from->types = json_object_get(from->metadata, KEY("token_type"));
    from->is_gemma4 = isb_json_is(model, "gemma4");
    /* The markers of Phi-3 and Phi-4-mini take the white space after them, and no key says so. */
    from->strips_after_markers =
        isb_json_is(json_object_get(from->metadata, "general.architecture"), "phi3");
    if (isb_json_is(model, "gpt2"))
        return read_byte_level(tokenizer, from, err);
    if (isb_json_is(model, "llama") || from->is_gemma4)
        return read_pieces(tokenizer, from, err);
    return isb_fail(err, ISB_UNSUPPORTED,
                    "tokenizer \"%.64s\" is not supported, only gpt2, llama and gemma4",
                    json_string_value(model));
}

/* ---- Named tokens, and chat ------------------------------------------------------------------ */

static isb_status name_tokens(isb_tokenizer *tokenizer, const source *from, json_t *named,
                              isb_error *err)
{
    static const char *const keys[ISB_N_STANDARD_TOKENS] = {
        KEY("bos_token_id"),       KEY("eos_token_id"),     KEY("unknown_token_id"),
        KEY("seperator_token_id"), KEY("padding_token_id"), KEY("cls_token_id"),
        KEY("mask_token_id")};
    for (size_t i = 0; i < ISB_N_STANDARD_TOKENS; i++) {
        /* Old files write -1 for none. */
        size_t id = (size_t)isb_id_of_json(json_object_get(from->metadata, keys[i]));
        json_t *token = json_array_get(from->tokens, id);
        if (!token)
            continue;
        ISB_TRY(isb_tokenizer_name_token(tokenizer, isb_standard_token_names[i], (int32_t)id, err));
        if (json_object_set(named, isb_standard_token_names[i], token) != 0)
            return isb_fail_memory(err);
    }
    return ISB_OK;
}

static isb_status add_side(isb_tokenizer *tokenizer, isb_ids *side, const char *name,
                           isb_error *err)
{
    int32_t id = isb_tokenizer_named_token(tokenizer, name);
    if (id < 0)
        return isb_fail(err, ISB_DAMAGED, "it adds its %s to each text, but names none", name);
    return isb_ids_append(side, &id, 1, err);
}

static isb_status read_all(isb_tokenizer *tokenizer, source *from, json_t *named, isb_error *err)
{
    ISB_TRY(read_vocabulary(tokenizer, from, err));
    tokenizer->nfc = read_flag(from, KEY("normalizer.nfc"), tokenizer->nfc);
    ISB_TRY(name_tokens(tokenizer, from, named, err));
    if (read_flag(from, KEY("add_bos_token"), from->adds_bos))
        ISB_TRY(add_side(tokenizer, &tokenizer->prefix, "bos_token", err));
    if (read_flag(from, KEY("add_eos_token"), false))
        ISB_TRY(add_side(tokenizer, &tokenizer->suffix, "eos_token", err));
    return isb_chat_template_take(
        &tokenizer->chat, json_object_get(from->metadata, "tokenizer.chat_template"),
        json_object_get(from->metadata, "tokenizer.chat_template.tool_use"), named, err);
}

isb_status isb_gguf_read_tokenizer(isb_tokenizer *tokenizer, const char *path, isb_error *err)
{
    source from = {0};
    ISB_TRY(isb_gguf_read_metadata(path, &from.metadata, err));
    json_t *named = json_object();
    isb_status status = named ? read_all(tokenizer, &from, named, err) : isb_fail_memory(err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", path);
    json_decref(named);
    json_decref(from.metadata);
    free(from.key.bytes);
    return status;
}
