#include "text/stream.h"

#include "base/utf8.h"
#include "text/tokenizer.h"

#include <stdlib.h>

/* Bytes move from `unfinished` through `held` to `shown`. */
struct isb_text_stream {
    const isb_tokenizer *tokenizer;
    isb_buffer unfinished; /* the start of a character */
    isb_buffer held;       /* the start of a stop string */
    isb_buffer shown;
    bool stopped;
    size_t n_stop;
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
    isb_text_stream *stream = calloc(1, sizeof *stream + n_stop * sizeof *stream->stop);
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

void isb_text_stream_destroy(isb_text_stream *stream)
{
    if (!stream)
        return;
    for (size_t i = 0; i < stream->n_stop; i++)
        free(stream->stop[i].bytes);
    free(stream->unfinished.bytes);
    free(stream->held.bytes);
    free(stream->shown.bytes);
    free(stream);
}

/* Where the first stop string starts in the held text, or with `partial` the first start of one
 * that runs to the text's end. The text's length if there is none. */
static size_t find_stop(const isb_text_stream *stream, bool partial)
{
    const isb_buffer *held = &stream->held;
    for (size_t at = 0; at < held->n_bytes; at++) {
        for (size_t i = 0; i < stream->n_stop; i++) {
            const isb_buffer *stop = &stream->stop[i];
            size_t n_compared = ISB_MIN(stop->n_bytes, held->n_bytes - at);
            if ((partial || n_compared == stop->n_bytes) &&
                memcmp(held->bytes + at, stop->bytes, n_compared) == 0)
                return at;
        }
    }
    return held->n_bytes;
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
    if (stream->held.failed)
        return isb_fail_memory(err);

    size_t n_safe = find_stop(stream, false);
    stream->stopped = n_safe < stream->held.n_bytes;
    if (!stream->stopped && !is_last)
        n_safe = find_stop(stream, true);
    isb_buffer_append(&stream->shown, stream->held.bytes, n_safe);
    isb_buffer_drop_start(&stream->held, n_safe);
    return stream->shown.failed ? isb_fail_memory(err) : ISB_OK;
}

isb_status isb_text_stream_push(isb_text_stream *stream, int32_t token, bool *stopped,
                                isb_error *err)
{
    isb_string bytes = isb_vocabulary_bytes(&stream->tokenizer->bpe.vocabulary, token, true);
    isb_status status = advance(stream, bytes, false, err);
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
