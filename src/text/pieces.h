/* What SentencePiece-style BPE does with spaces: it writes them as U+2581, and may put one before
 * the text. tokenizer.json says so in its normalizer or in a Metaspace pre-tokenizer. */
#ifndef ISB_TEXT_PIECES_H
#define ISB_TEXT_PIECES_H

#include "text/splitter.h"
#include "text/unicode.h"

typedef enum isb_prepending {
    ISB_PREPEND_NEVER,
    ISB_PREPEND_FIRST, /* only where the text begins, and not after an added token */
    ISB_PREPEND_ALWAYS,
} isb_prepending;

/* All false for byte-level BPE. */
typedef struct isb_pieces {
    bool normalizer_prepends, normalizer_replaces;
    bool has_metaspace;
    isb_prepending prepending; /* unless the text begins with a space */
    bool splits;               /* before each space */
    bool decoder_strips;       /* one space from the start */
} isb_pieces;

/* Whether this tokenizer.json is of that style. */
bool isb_file_has_pieces(const json_t *file);

/* Takes one normalizer, if it is a Prepend or a Replace of that style. */
bool isb_pieces_read_normalizer(isb_pieces *pieces, const json_t *config);
/* After the normalizer. */
isb_status isb_pieces_read(isb_pieces *pieces, const json_t *pre_tokenizer, const json_t *decoder,
                           isb_error *err);

/* Appends the normalized text to `out` and, if it has any, its marks to `out_typed`. */
isb_status isb_pieces_normalize(const isb_pieces *pieces, isb_span text, isb_buffer *out,
                                isb_buffer *out_typed, isb_error *err);

/* Calls `on_word` for each word of a normalized text that is not empty. */
isb_status isb_pieces_split(const isb_pieces *pieces, isb_span text, bool is_first,
                            isb_word_fn on_word, void *user, isb_error *err);

#endif
