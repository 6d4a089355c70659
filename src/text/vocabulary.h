/* Token ids and the bytes that they stand for. */
#ifndef ISB_TEXT_VOCABULARY_H
#define ISB_TEXT_VOCABULARY_H

#include "base/buffer.h"
#include "formats/json.h"

#define ISB_MAX_TOKEN_ID ((1 << 24) - 1)

/* U+2581, which stands for a space in SentencePiece's tokens. */
#define ISB_SPACE_MARK "\xE2\x96\x81"
#define ISB_SPACE_MARK_BYTES 3

static inline bool isb_starts_with_space_mark(const char *text, size_t n_bytes)
{
    return n_bytes >= ISB_SPACE_MARK_BYTES && !memcmp(text, ISB_SPACE_MARK, ISB_SPACE_MARK_BYTES);
}

typedef struct isb_vocabulary_entry {
    uint32_t offset, n_bytes;
    bool special;
} isb_vocabulary_entry;

typedef struct isb_vocabulary {
    /* SentencePiece's style: a token is found by its spelling, in which the mark decodes to a space
     * and <0xNN> to that byte. Otherwise it is found by its bytes. */
    bool has_pieces;
    isb_buffer bytes;
    isb_vocabulary_entry *entries; /* by id; an unused id has no bytes */
    size_t n_entries, capacity;
    size_t longest_bytes;
    struct isb_vocabulary_slot *slots; /* a hash table of the tokens that merges can reach */
    size_t slot_mask;
} isb_vocabulary;

/* Reads tokenizer.json's model.vocab into a vocabulary that is zeroed but for has_pieces. */
isb_status isb_vocabulary_read(isb_vocabulary *vocabulary, json_t *vocab, isb_error *err);
void isb_vocabulary_release(isb_vocabulary *vocabulary);

/* Or: makes room in a zeroed vocabulary, and then adds up to so many tokens, none of them empty. */
isb_status isb_vocabulary_reserve(isb_vocabulary *vocabulary, size_t n_tokens, isb_error *err);
isb_status isb_vocabulary_add(isb_vocabulary *vocabulary, int64_t id, isb_string bytes,
                              isb_error *err);

/* What is no integer gives an id that is refused. */
static inline int64_t isb_id_of_json(const json_t *id)
{
    return json_is_integer(id) ? json_integer_value(id) : -1;
}

/* Says what an added token decodes to. isb_vocabulary_find does not change. */
isb_status isb_vocabulary_define(isb_vocabulary *vocabulary, int64_t id, isb_string text,
                                 bool special, isb_error *err);

/* The id of these bytes, or -1. */
int32_t isb_vocabulary_find(const isb_vocabulary *vocabulary, const char *bytes, size_t n_bytes);

/* What the token in a slot, up to slot_mask, is found by. A free slot has no bytes. */
isb_string isb_vocabulary_key(const isb_vocabulary *vocabulary, size_t index, int32_t *id);

/* Empty for an unknown id. */
isb_string isb_vocabulary_bytes(const isb_vocabulary *vocabulary, int32_t id, bool skip_special);

/* Appends what a token is found by, given its spelling in tokenizer.json. Byte-level spellings have
 * one printable character a byte: for any other this appends nothing, and returns false. */
bool isb_vocabulary_append_key(const isb_vocabulary *vocabulary, isb_buffer *out,
                               isb_string spelling);

/* The smallest power of two, less one, that leaves a table of `n_items` at most half full. */
size_t isb_table_mask(size_t n_items);

#endif
