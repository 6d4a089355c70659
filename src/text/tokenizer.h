/* What an isb_tokenizer holds. */
#ifndef ISB_TEXT_TOKENIZER_H
#define ISB_TEXT_TOKENIZER_H

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/chat_template.h"
#include "text/pieces.h"

/* The fields stand in the order in which text passes them. */
struct isb_tokenizer {
    isb_chat_template chat;
    isb_added_tokens raw_tokens;
    bool nfc;
    isb_pieces pieces;
    isb_added_tokens normalized_tokens;
    isb_splitter *splitter; /* NULL where the vocabulary has pieces */
    isb_bpe bpe;
    isb_ids prefix, suffix;

    json_t *named_ids; /* by name, such as eos_token; or NULL */
    int32_t
        n_own_ids; /* one more than the largest id in tokenizer.json or tiktoken.model's range */
    /* If not NULL, gives the end of the part of a text that is split apart from the rest. */
    size_t (*find_cut)(isb_span text, size_t from, size_t *n_characters);
};

isb_status isb_tokenizer_name_token(isb_tokenizer *tokenizer, const char *name, int32_t id,
                                    isb_error *err);

/* Where a text is normalized. Starts zeroed, and may be used again. */
typedef struct isb_normal_text {
    isb_buffer composed, composed_typed, marked, marked_typed;
} isb_normal_text;

/* Replaces `*text` by its normalized form, which may lie in `memory`. */
isb_status isb_tokenizer_normalize(const isb_tokenizer *tokenizer, isb_span *text,
                                   isb_normal_text *memory, isb_error *err);
void isb_normal_text_release(isb_normal_text *memory);

/* isb_tokenizer_encode, for text that is known to be UTF-8 and may have marks. */
isb_status isb_tokenizer_encode_span(const isb_tokenizer *tokenizer, isb_span text, uint32_t flags,
                                     int32_t **ids, size_t *n_ids, isb_error *err);

/* One more than its largest id. */
static inline int32_t isb_tokenizer_size(const isb_tokenizer *tokenizer)
{
    return (int32_t)tokenizer->bpe.vocabulary.n_entries;
}

/* Fails if `tokenizer` is NULL, as isb_model_tokenizer's is for a folder without one. */
isb_status isb_tokenizer_require(const isb_tokenizer *tokenizer, isb_error *err);

#endif
