/* A completion's text, grown token by token. */
#ifndef ISB_TEXT_STREAM_H
#define ISB_TEXT_STREAM_H

#include "base/error.h"

typedef struct isb_text_stream isb_text_stream;

/* Copies `stop`, and refuses one that is empty or no UTF-8. Keeps `tokenizer`. */
isb_status isb_text_stream_create(const isb_tokenizer *tokenizer, const isb_string *stop,
                                  size_t n_stop, isb_text_stream **out, isb_error *err);
void isb_text_stream_destroy(isb_text_stream *stream);

/* Takes from `request` which special tokens count as text, and whether the text keeps its stop
 * string. Call it once at most. */
isb_status isb_text_stream_show(isb_text_stream *stream, const isb_request *request,
                                isb_error *err);

/* Whether a stop string counts if it ends in what is pushed from now on. At first it does. */
void isb_text_stream_allow_stops(isb_text_stream *stream, bool allowed);

/* Appends a token. Unknown ones add nothing; nor do special ones, though a stop string may spell
 * them. `*stopped` says that a stop string has appeared: the text then ends before it, and nothing
 * more may be pushed. */
isb_status isb_text_stream_push(isb_text_stream *stream, int32_t token, bool *stopped,
                                isb_error *err);

/* Which stop string has appeared, once one has. */
size_t isb_text_stream_stop_index(const isb_text_stream *stream);

/* Releases what was held back. An unfinished character becomes U+FFFD. */
isb_status isb_text_stream_finish(isb_text_stream *stream, isb_error *err);

/* The text that is safe to show, followed by a NUL: it only grows, and never ends inside a
 * character or in what may yet become a stop string. Lasts until the next push or finish. */
isb_string isb_text_stream_text(const isb_text_stream *stream);

#endif
