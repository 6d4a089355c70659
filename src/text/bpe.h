/* Byte-pair encoding of one word. */
#ifndef ISB_TEXT_BPE_H
#define ISB_TEXT_BPE_H

#include "text/vocabulary.h"

typedef struct isb_ids {
    int32_t *items;
    size_t n, capacity;
} isb_ids;

isb_status isb_ids_append(isb_ids *ids, const int32_t *items, size_t n, isb_error *err);

typedef struct isb_bpe {
    isb_vocabulary vocabulary;
    int32_t byte_ids[256]; /* -1 for a byte that has no token: it is dropped */
    /* A hash table, by pair of ids. Without one, every byte has a token, and two tokens merge if
     * together they spell a third: the lower its id, the sooner. */
    struct isb_bpe_merge *merges;
    size_t merge_mask;
    bool ignore_merges; /* a word that is a token is taken whole */
} isb_bpe;

/* Reads tokenizer.json's model into a `bpe` that is zeroed but for vocabulary.has_pieces. */
isb_status isb_bpe_read(isb_bpe *bpe, const json_t *model, isb_error *err);
/* Or, once the vocabulary is there: takes a list of merges as tokenizer.json has it. */
isb_status isb_bpe_take_merges(isb_bpe *bpe, const json_t *merges, isb_error *err);
/* Or lets any two pieces merge that spell a third. `ranks` has one for each id: the lower, the
 * sooner, and 0 for never. */
isb_status isb_bpe_derive_merges(isb_bpe *bpe, const uint32_t *ranks, isb_error *err);
void isb_bpe_release(isb_bpe *bpe);

/* Memory that one thread reuses from word to word. Starts zeroed. */
typedef struct isb_bpe_scratch {
    isb_string word;
    struct isb_bpe_symbol *symbols;
    uint64_t *heap;
    size_t symbol_capacity, heap_capacity, n_queued;
} isb_bpe_scratch;

void isb_bpe_scratch_release(isb_bpe_scratch *scratch);

/* Appends the ids of a word of fewer than 2^31 bytes, in O(n log n) time. */
isb_status isb_bpe_encode(const isb_bpe *bpe, isb_bpe_scratch *scratch, const char *word,
                          size_t n_bytes, isb_ids *ids, isb_error *err);

#endif
