#include "text/pieces.h"

#include "text/vocabulary.h"

#include <stdlib.h>

static bool has(const json_t *object, const char *key, const char *value)
{
    return isb_json_is(json_object_get(object, key), value);
}

static const char *type_of(const json_t *config)
{
    const char *type = json_string_value(json_object_get(config, "type"));
    return type ? type : "(none)";
}

static bool has_byte_level(const json_t *pre_tokenizer)
{
    const json_t *parts = json_object_get(pre_tokenizer, "pretokenizers");
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (has_byte_level(json_array_get(parts, i)))
            return true;
    return has(pre_tokenizer, "type", "ByteLevel");
}

bool isb_file_has_pieces(const json_t *file)
{
    return json_is_true(json_object_get(json_object_get(file, "model"), "byte_fallback")) &&
           !has_byte_level(json_object_get(file, "pre_tokenizer"));
}

static bool replaces(const json_t *config, const char *from, const char *to)
{
    return has(config, "type", "Replace") &&
           has(json_object_get(config, "pattern"), "String", from) && has(config, "content", to);
}

bool isb_pieces_read_normalizer(isb_pieces *pieces, const json_t *config)
{
    if (replaces(config, " ", ISB_SPACE_MARK))
        return pieces->normalizer_replaces = true;
    if (has(config, "type", "Prepend") && has(config, "prepend", ISB_SPACE_MARK) &&
        !pieces->normalizer_prepends)
        return pieces->normalizer_prepends = true;
    return false;
}

static isb_status read_metaspace(isb_pieces *pieces, const json_t *config, isb_error *err)
{
    static const char *const schemes[] = {"never", "first", "always"};
    if (!has(config, "replacement", ISB_SPACE_MARK))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "pre_tokenizer Metaspace: replacement must be U+2581");
    pieces->has_metaspace = true;
    pieces->splits = !json_is_false(json_object_get(config, "split"));
    pieces->prepending = ISB_PREPEND_ALWAYS;
    if (json_is_false(json_object_get(config, "add_prefix_space")))
        pieces->prepending = ISB_PREPEND_NEVER;
    if (!isb_json_member(config, "prepend_scheme"))
        return ISB_OK;
    for (pieces->prepending = 0; pieces->prepending < ISB_COUNT(schemes); pieces->prepending++)
        if (has(config, "prepend_scheme", schemes[pieces->prepending]))
            return ISB_OK;
    return isb_fail(err, ISB_DAMAGED, "pre_tokenizer Metaspace: prepend_scheme is unknown");
}

static isb_status read_pre_tokenizer(isb_pieces *pieces, const json_t *config, isb_error *err)
{
    if (has(config, "type", "Sequence")) {
        const json_t *parts = json_object_get(config, "pretokenizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            ISB_TRY(read_pre_tokenizer(pieces, json_array_get(parts, i), err));
        return ISB_OK;
    }
    if (has(config, "type", "Metaspace") && !pieces->has_metaspace)
        return read_metaspace(pieces, config, err);
    /* Gemma splits at spaces when none is left. */
    if (has(config, "type", "Split") && has(json_object_get(config, "pattern"), "String", " ") &&
        pieces->normalizer_replaces && !json_is_true(json_object_get(config, "invert")))
        return ISB_OK;
    return isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer %s is not supported with byte_fallback",
                    type_of(config));
}

static bool strips_one_space(const json_t *config)
{
    return has(config, "type", "Strip") && has(config, "content", " ") &&
           json_integer_value(json_object_get(config, "start")) == 1 &&
           json_integer_value(json_object_get(config, "stop")) == 0;
}

isb_status isb_pieces_read(isb_pieces *pieces, const json_t *pre_tokenizer, const json_t *decoder,
                           isb_error *err)
{
    if (pre_tokenizer)
        ISB_TRY(read_pre_tokenizer(pieces, pre_tokenizer, err));
    const json_t *parts = json_object_get(decoder, "decoders");
    pieces->decoder_strips = strips_one_space(json_array_get(parts, 3));
    if (json_array_size(parts) != 3U + pieces->decoder_strips ||
        !replaces(json_array_get(parts, 0), ISB_SPACE_MARK, " ") ||
        !has(json_array_get(parts, 1), "type", "ByteFallback") ||
        !has(json_array_get(parts, 2), "type", "Fuse"))
        return isb_fail(
            err, ISB_UNSUPPORTED,
            "decoder %s is not supported with byte_fallback: only Replace, ByteFallback "
            "and Fuse in a Sequence, and then perhaps Strip",
            type_of(decoder));
    return ISB_OK;
}

static void append_marked(isb_buffer *out, isb_buffer *out_typed, isb_span text, bool prepends,
                          bool replaces_spaces)
{
    if (prepends) {
        isb_buffer_append(out, ISB_SPACE_MARK, ISB_SPACE_MARK_BYTES);
        if (text.typed)
            isb_buffer_append(out_typed, (char[ISB_SPACE_MARK_BYTES]){0}, ISB_SPACE_MARK_BYTES);
    }
    for (size_t at = 0; at < text.n_bytes; at++) {
        bool is_replaced = replaces_spaces && text.bytes[at] == ' ';
        size_t n_bytes = is_replaced ? ISB_SPACE_MARK_BYTES : 1;
        isb_buffer_append(out, is_replaced ? ISB_SPACE_MARK : text.bytes + at, n_bytes);
        for (size_t i = 0; text.typed && i < n_bytes; i++)
            isb_buffer_append(out_typed, text.typed + at, 1);
    }
}

isb_status isb_pieces_normalize(const isb_pieces *pieces, isb_span text, isb_buffer *out,
                                isb_buffer *out_typed, isb_error *err)
{
    append_marked(out, out_typed, text, pieces->normalizer_prepends, pieces->normalizer_replaces);
    return out->failed || (text.typed && out_typed->failed) ? isb_fail_memory(err) : ISB_OK;
}

static isb_status split_at_marks(const isb_pieces *pieces, isb_buffer text, isb_word_fn on_word,
                                 void *user, isb_error *err)
{
    const char *end = text.bytes + text.n_bytes;
    for (const char *word = text.bytes, *next = NULL; word < end; word = next) {
        next = pieces->splits ? memmem(word + 1, (size_t)(end - word - 1), ISB_SPACE_MARK,
                                       ISB_SPACE_MARK_BYTES)
                              : NULL;
        next = next ? next : end;
        ISB_TRY(on_word(user, word, (size_t)(next - word), err));
    }
    return ISB_OK;
}

isb_status isb_pieces_split(const isb_pieces *pieces, isb_span text, bool is_first,
                            isb_word_fn on_word, void *user, isb_error *err)
{
    if (!pieces->has_metaspace)
        return on_word(user, text.bytes, text.n_bytes, err);
    bool has_space = text.bytes[0] == ' ' || isb_starts_with_space_mark(text.bytes, text.n_bytes);
    bool prepends = pieces->prepending == ISB_PREPEND_ALWAYS ||
                    (pieces->prepending == ISB_PREPEND_FIRST && is_first);
    isb_buffer marked = {0};
    text.typed = NULL;
    append_marked(&marked, NULL, text, prepends && !has_space, true);
    isb_status status =
        marked.failed ? isb_fail_memory(err) : split_at_marks(pieces, marked, on_word, user, err);
    free(marked.bytes);
    return status;
}
