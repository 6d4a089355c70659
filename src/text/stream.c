#include "text/stream.h"

#include "base/utf8.h"
#include "text/tokenizer.h"

#include <stdlib.h>

/* A special token that a stop string spells is held as a mark: 0xFF, then its id in digits from
 * 0xF5. UTF-8 has none of these bytes, so a mark matches only itself and is easy to leave out. */
enum {
    FIRST_MARK_BYTE = 0xF5,
    MARK_DIGITS = 8,
    MARK_DIGIT_BITS = 3,
};

/* Bytes move from `unfinished` through `held` to `shown`. */
struct isb_text_stream {
    const isb_tokenizer *tokenizer;
    isb_buffer unfinished; /* the start of a character */
    isb_buffer held;       /* the start of a stop string */
    isb_buffer shown;
    int32_t *shown_ids;
    size_t n_shown_ids;
    bool shows_special, shows_stop, ignores_stops, stopped;
    size_t n_ignored_bytes; /* a stop string that ends within this much of `held` does not count */
    size_t stop_index;
    size_t n_stop;
    /* As given; then each once more, with marks, or empty while it spells no token that came. */
    isb_buffer stop[];
};

static isb_status check_stop(const isb_string *stop, size_t n_stop, isb_error *err)
{
    for (size_t i = 0; i < n_stop; i++) {
        if (!stop || !stop[i].text || stop[i].n_bytes == 0)
            return isb_fail(err, ISB_INVALID, "stop[%zu] is empty", i);
        if (isb_utf8_valid_bytes(stop[i].text, stop[i].n_bytes) < stop[i].n_bytes)
            return isb_fail(err, ISB_INVALID, "stop[%zu] is not valid UTF-8", i);
    }
    return ISB_OK;
}

isb_status isb_text_stream_create(const isb_tokenizer *tokenizer, const isb_string *stop,
                                  size_t n_stop, isb_text_stream **out, isb_error *err)
{
    *out = NULL;
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    ISB_TRY(check_stop(stop, n_stop, err));
    isb_text_stream *stream = calloc(1, sizeof *stream + 2 * n_stop * sizeof *stream->stop);
    if (!stream)
        return isb_fail_memory(err);
    stream->tokenizer = tokenizer;
    stream->n_stop = n_stop;
    for (size_t i = 0; i < n_stop; i++) {
        isb_buffer_append(&stream->stop[i], stop[i].text, stop[i].n_bytes);
        if (stream->stop[i].failed) {
            isb_text_stream_destroy(stream);
            return isb_fail_memory(err);
        }
    }
    *out = stream;
    return ISB_OK;
}

isb_status isb_text_stream_show(isb_text_stream *stream, const isb_request *request, isb_error *err)
{
    size_t n_ids = request->n_shown_token_ids;
    stream->shows_special = request->keep_special_tokens;
    stream->shows_stop = request->include_stop_str_in_output;
    stream->shown_ids = isb_duplicate(request->shown_token_ids, n_ids * sizeof(int32_t));
    stream->n_shown_ids = stream->shown_ids ? n_ids : 0;
    return stream->shown_ids ? ISB_OK : isb_fail_memory(err);
}

void isb_text_stream_allow_stops(isb_text_stream *stream, bool allowed)
{
    stream->ignores_stops = !allowed;
}

size_t isb_text_stream_stop_index(const isb_text_stream *stream)
{
    return stream->stop_index;
}

void isb_text_stream_destroy(isb_text_stream *stream)
{
    if (!stream)
        return;
    for (size_t i = 0; i < 2 * stream->n_stop; i++)
        free(stream->stop[i].bytes);
    free(stream->shown_ids);
    free(stream->unfinished.bytes);
    free(stream->held.bytes);
    free(stream->shown.bytes);
    free(stream);
}

/* Where the first stop string starts in the held text, or with `partial` the first start of one
 * that runs to the text's end. The text's length if there is none. */
static size_t find_stop(const isb_text_stream *stream, bool partial, size_t *which)
{
    const isb_buffer *held = &stream->held;
    for (size_t at = 0; at < held->n_bytes; at++) {
        for (size_t i = 0; i < 2 * stream->n_stop; i++) {
            const isb_buffer *stop = &stream->stop[i];
            size_t n_compared = ISB_MIN(stop->n_bytes, held->n_bytes - at);
            bool counts =
                n_compared < stop->n_bytes ? partial : at + n_compared > stream->n_ignored_bytes;
            if (n_compared > 0 && counts &&
                memcmp(held->bytes + at, stop->bytes, n_compared) == 0) {
                *which = i;
                return at;
            }
        }
    }
    return held->n_bytes;
}

/* Moves what cannot be part of a stop string from `held` to `shown`. */
static isb_status release(isb_text_stream *stream, bool is_last, isb_error *err)
{
    isb_buffer *held = &stream->held;
    if (held->failed)
        return isb_fail_memory(err);
    if (stream->ignores_stops)
        stream->n_ignored_bytes = held->n_bytes;
    size_t which = 0;
    size_t n_safe = find_stop(stream, false, &which);
    stream->stopped = n_safe < held->n_bytes;
    if (stream->stopped) {
        stream->stop_index = which < stream->n_stop ? which : which - stream->n_stop;
        n_safe += stream->shows_stop ? stream->stop[which].n_bytes : 0;
    } else if (!is_last) {
        n_safe = find_stop(stream, true, &which);
    }
    stream->n_ignored_bytes -= ISB_MIN(stream->n_ignored_bytes, n_safe);
    for (size_t i = 0; i < n_safe; i++)
        isb_buffer_append(&stream->shown, held->bytes + i,
                          (uint8_t)held->bytes[i] < FIRST_MARK_BYTE);
    isb_buffer_drop_start(held, n_safe);
    return stream->shown.failed ? isb_fail_memory(err) : ISB_OK;
}

static isb_status advance(isb_text_stream *stream, isb_string more, bool is_last, isb_error *err)
{
    if (stream->stopped)
        return ISB_OK;
    isb_buffer *unfinished = &stream->unfinished;
    isb_buffer_append(unfinished, more.text, more.n_bytes);
    if (unfinished->failed)
        return isb_fail_memory(err);
    isb_buffer_drop_start(unfinished, isb_append_repaired(&stream->held, unfinished->bytes,
                                                          unfinished->n_bytes, !is_last));
    return release(stream, is_last, err);
}

static void append_mark(isb_buffer *out, int32_t token)
{
    uint8_t mark[1 + MARK_DIGITS] = {0xFF};
    for (size_t i = 1; i < sizeof mark; i++, token >>= MARK_DIGIT_BITS)
        mark[i] = FIRST_MARK_BYTE + token % (1 << MARK_DIGIT_BITS);
    isb_buffer_append(out, mark, sizeof mark);
}

/* `stop` with a mark wherever it spells the token. */
static isb_buffer with_marks(isb_buffer stop, int32_t token, isb_string spelling)
{
    isb_buffer marked = {0};
    const char *at = stop.bytes;
    const char *end = at + stop.n_bytes;
    for (const char *found;
         (found = memmem(at, (size_t)(end - at), spelling.text, spelling.n_bytes));
         at = found + spelling.n_bytes) {
        isb_buffer_append(&marked, at, (size_t)(found - at));
        append_mark(&marked, token);
    }
    isb_buffer_append(&marked, at, (size_t)(end - at));
    return marked;
}

static isb_status push_special(isb_text_stream *stream, int32_t token, isb_string spelling,
                               isb_error *err)
{
    bool is_spelled = false;
    for (size_t i = 0; i < stream->n_stop; i++) {
        const isb_buffer *given = &stream->stop[i];
        isb_buffer *marked = &stream->stop[stream->n_stop + i];
        if (!memmem(given->bytes, given->n_bytes, spelling.text, spelling.n_bytes))
            continue;
        is_spelled = true;
        isb_buffer fresh = with_marks(marked->n_bytes ? *marked : *given, token, spelling);
        free(marked->bytes);
        *marked = fresh;
        if (fresh.failed)
            return isb_fail_memory(err);
    }
    if (is_spelled)
        append_mark(&stream->held, token);
    return release(stream, false, err);
}

isb_status isb_text_stream_push(isb_text_stream *stream, int32_t token, bool *stopped,
                                isb_error *err)
{
    const isb_vocabulary *vocabulary = &stream->tokenizer->bpe.vocabulary;
    isb_string bytes = isb_vocabulary_bytes(vocabulary, token, false);
    bool is_hidden = !stream->shows_special &&
                     isb_vocabulary_bytes(vocabulary, token, true).n_bytes < bytes.n_bytes;
    for (size_t i = 0; i < stream->n_shown_ids; i++)
        is_hidden &= stream->shown_ids[i] != token;
    isb_status status = is_hidden && !stream->stopped ? push_special(stream, token, bytes, err)
                                                      : advance(stream, bytes, false, err);
    *stopped = stream->stopped;
    return status;
}

isb_status isb_text_stream_finish(isb_text_stream *stream, isb_error *err)
{
    return advance(stream, (isb_string){"", 0}, true, err);
}

isb_string isb_text_stream_text(const isb_text_stream *stream)
{
    return (isb_string){stream->shown.bytes ? stream->shown.bytes : "", stream->shown.n_bytes};
}
