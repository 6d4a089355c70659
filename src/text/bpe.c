#include "text/bpe.h"

#include "base/random.h"
#include "text/unicode.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct isb_bpe_merge {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; 0 is a free slot */
} merge;

/* A token of the word, in a linked list. */
typedef struct isb_bpe_symbol {
    int32_t id, previous, next;
    int32_t merged; /* with the next symbol, if `rank` is not 0 */
    uint32_t rank;
} symbol;

isb_status isb_ids_append(isb_ids *ids, const int32_t *items, size_t n, isb_error *err)
{
    if (!ISB_GROW(ids->items, ids->capacity, ids->n + n + 1))
        return isb_fail_memory(err);
    for (size_t i = 0; i < n; i++)
        ids->items[ids->n++] = items[i];
    return ISB_OK;
}

static merge *find_merge(const isb_bpe *bpe, int32_t left, int32_t right)
{
    for (size_t index = isb_mix((uint64_t)left << 32 | (uint32_t)right);; index++) {
        merge *found = &bpe->merges[index & bpe->merge_mask];
        if (found->rank == 0 || (found->left == left && found->right == right))
            return found;
    }
}

/* A merge is "a b" or ["a", "b"]. */
static bool split_merge(const json_t *item, isb_string halves[2])
{
    if (json_is_string(item)) {
        const char *text = json_string_value(item);
        const char *space = strchr(text, ' ');
        if (!space)
            return false;
        halves[0] = (isb_string){text, (size_t)(space - text)};
        halves[1] = (isb_string){space + 1, json_string_length(item) - halves[0].n_bytes - 1};
        return true;
    }
    for (size_t i = 0; i < 2; i++) {
        const json_t *half = json_array_get(item, i);
        halves[i] = (isb_string){json_string_value(half), json_string_length(half)};
    }
    return json_array_size(item) == 2 && halves[0].text && halves[1].text;
}

static isb_status read_merge(isb_bpe *bpe, const json_t *item, size_t index, isb_buffer *joined,
                             isb_error *err)
{
    isb_string halves[2];
    if (!split_merge(item, halves))
        return isb_fail(err, ISB_DAMAGED, "model.merges[%zu] is not a pair of tokens", index);
    const isb_vocabulary *vocabulary = &bpe->vocabulary;
    joined->n_bytes = 0;
    bool reachable = isb_vocabulary_append_key(vocabulary, joined, halves[0]);
    size_t cut = joined->n_bytes;
    reachable = reachable && isb_vocabulary_append_key(vocabulary, joined, halves[1]);
    if (!reachable)
        return joined->failed ? isb_fail_memory(err) : ISB_OK;

    merge found = {
        .left = isb_vocabulary_find(vocabulary, joined->bytes, cut),
        .right = isb_vocabulary_find(vocabulary, joined->bytes + cut, joined->n_bytes - cut),
        .merged = isb_vocabulary_find(vocabulary, joined->bytes, joined->n_bytes),
        .rank = (uint32_t)index + 1,
    };
    if (found.left < 0 || found.right < 0 || found.merged < 0)
        return isb_fail(err, ISB_DAMAGED, "model.merges[%zu] needs a token that model.vocab lacks",
                        index);
    *find_merge(bpe, found.left, found.right) = found;
    return ISB_OK;
}

static isb_status read_merges(isb_bpe *bpe, const json_t *merges, isb_error *err)
{
    if (!json_is_array(merges))
        return isb_fail(err, ISB_DAMAGED, "model.merges is not a list");
    bpe->merge_mask = isb_table_mask(json_array_size(merges));
    bpe->merges = calloc(bpe->merge_mask + 1, sizeof(merge));
    if (!bpe->merges)
        return isb_fail_memory(err);
    isb_buffer joined = {0};
    isb_status status = ISB_OK;
    for (size_t i = 0; status == ISB_OK && i < json_array_size(merges); i++)
        status = read_merge(bpe, json_array_get(merges, i), i, &joined, err);
    free(joined.bytes);
    return status;
}

static isb_status refuse_if_set(const json_t *model, const char *key, isb_error *err)
{
    const json_t *value = isb_json_member(model, key);
    if (!value || json_is_false(value) || isb_json_is(value, "") ||
        (json_is_number(value) && json_number_value(value) == 0))
        return ISB_OK;
    return isb_fail(err, ISB_UNSUPPORTED, "model.%s is not supported", key);
}

static isb_status find_bytes(isb_bpe *bpe, const json_t *model, isb_error *err)
{
    for (int byte = 0; byte < 256; byte++) {
        bpe->byte_ids[byte] = isb_vocabulary_find(&bpe->vocabulary, &(char){(char)byte}, 1);
        if (bpe->byte_ids[byte] < 0) {
            ISB_TRY(refuse_if_set(model, "byte_fallback", err));
            ISB_TRY(refuse_if_set(model, "unk_token", err));
        }
    }
    return ISB_OK;
}

/* With a token for every byte, the unknown token is never needed. */
static isb_status find_fallbacks(isb_bpe *bpe, isb_error *err)
{
    for (int byte = 0; byte < 256; byte++) {
        char spelling[sizeof "<0xNN>"];
        (void)snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        int32_t id = isb_vocabulary_find(&bpe->vocabulary, spelling, strlen(spelling));
        /* Gemma has a token for the tab, and so no fallback. */
        bpe->byte_ids[byte] =
            id >= 0 ? id : isb_vocabulary_find(&bpe->vocabulary, &(char){(char)byte}, 1);
        if (bpe->byte_ids[byte] < 0)
            return isb_fail(err, ISB_UNSUPPORTED, "model.byte_fallback needs the token %s",
                            spelling);
    }
    return ISB_OK;
}

isb_status isb_bpe_read(isb_bpe *bpe, const json_t *model, isb_error *err)
{
    const json_t *type = isb_json_member(model, "type");
    if (json_is_string(type) && !isb_json_is(type, "BPE"))
        return isb_fail(err, ISB_UNSUPPORTED, "model %s is not supported: only BPE is",
                        json_string_value(type));
    ISB_TRY(refuse_if_set(model, "dropout", err));
    ISB_TRY(refuse_if_set(model, "continuing_subword_prefix", err));
    ISB_TRY(refuse_if_set(model, "end_of_word_suffix", err));
    bpe->ignore_merges = json_is_true(json_object_get(model, "ignore_merges"));
    ISB_TRY(isb_vocabulary_read(&bpe->vocabulary, json_object_get(model, "vocab"), err));

    ISB_TRY(bpe->vocabulary.has_pieces ? find_fallbacks(bpe, err) : find_bytes(bpe, model, err));
    return read_merges(bpe, json_object_get(model, "merges"), err);
}

isb_status isb_bpe_take_merges(isb_bpe *bpe, const json_t *merges, isb_error *err)
{
    ISB_TRY(bpe->vocabulary.has_pieces ? find_fallbacks(bpe, err) : find_bytes(bpe, NULL, err));
    return read_merges(bpe, merges, err);
}

/* Counts the merges that make each piece, and enters them if there is a table. */
static size_t cut_pieces(isb_bpe *bpe, const uint32_t *ranks)
{
    const isb_vocabulary *vocabulary = &bpe->vocabulary;
    size_t n_merges = 0;
    for (size_t slot = 0; slot <= vocabulary->slot_mask; slot++) {
        merge found = {0};
        isb_string key = isb_vocabulary_key(vocabulary, slot, &found.merged);
        for (size_t cut = 1; cut < key.n_bytes && ranks[found.merged] > 0; cut++) {
            found.rank = ranks[found.merged];
            found.left = isb_vocabulary_find(vocabulary, key.text, cut);
            found.right = found.left < 0
                              ? -1
                              : isb_vocabulary_find(vocabulary, key.text + cut, key.n_bytes - cut);
            n_merges += found.right >= 0;
            if (found.right >= 0 && bpe->merges)
                *find_merge(bpe, found.left, found.right) = found;
        }
    }
    return n_merges;
}

isb_status isb_bpe_derive_merges(isb_bpe *bpe, const uint32_t *ranks, isb_error *err)
{
    ISB_TRY(find_fallbacks(bpe, err));
    bpe->merge_mask = isb_table_mask(cut_pieces(bpe, ranks));
    bpe->merges = calloc(bpe->merge_mask + 1, sizeof(merge));
    if (!bpe->merges)
        return isb_fail_memory(err);
    cut_pieces(bpe, ranks);
    return ISB_OK;
}

void isb_bpe_release(isb_bpe *bpe)
{
    isb_vocabulary_release(&bpe->vocabulary);
    free(bpe->merges);
}

void isb_bpe_scratch_release(isb_bpe_scratch *scratch)
{
    free(scratch->symbols);
    free(scratch->heap);
}

/* With no byte dropped, a symbol's position is its offset in the word. */
static merge merge_by_spelling(const isb_bpe *bpe, const isb_bpe_scratch *scratch, int32_t position)
{
    int32_t after = scratch->symbols[scratch->symbols[position].next].next;
    size_t end = after < 0 ? scratch->word.n_bytes : (size_t)after;
    int32_t id = isb_vocabulary_find(&bpe->vocabulary, scratch->word.text + position,
                                     end - (size_t)position);
    return (merge){.merged = id, .rank = (uint32_t)(id + 1)};
}

/* Looks up the pair that starts at `position`. The heap gives the lowest rank, leftmost first. */
static void queue_pair(const isb_bpe *bpe, isb_bpe_scratch *scratch, int32_t position)
{
    symbol *left = &scratch->symbols[position];
    left->rank = 0;
    if (left->next < 0)
        return;
    merge found = bpe->merges ? *find_merge(bpe, left->id, scratch->symbols[left->next].id)
                              : merge_by_spelling(bpe, scratch, position);
    if (found.rank == 0)
        return;
    left->rank = found.rank;
    left->merged = found.merged;

    uint64_t key = (uint64_t)found.rank << 32 | (uint32_t)position;
    size_t at = scratch->n_queued++;
    for (; at > 0 && scratch->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        scratch->heap[at] = scratch->heap[(at - 1) / 2];
    scratch->heap[at] = key;
}

static uint64_t take_best_pair(isb_bpe_scratch *scratch)
{
    uint64_t *heap = scratch->heap;
    uint64_t best = heap[0];
    uint64_t last = heap[--scratch->n_queued];
    size_t at = 0;
    for (size_t child = 1; child < scratch->n_queued; at = child, child = 2 * child + 1) {
        child += child + 1 < scratch->n_queued && heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

static void merge_symbols(const isb_bpe *bpe, isb_bpe_scratch *scratch, int32_t n_symbols)
{
    symbol *symbols = scratch->symbols;
    for (int32_t position = 0; position < n_symbols; position++)
        queue_pair(bpe, scratch, position);
    while (scratch->n_queued) {
        uint64_t key = take_best_pair(scratch);
        int32_t position = (int32_t)(key & UINT32_MAX);
        symbol *left = &symbols[position];
        if (left->rank != key >> 32)
            continue; /* one of the two has merged since */
        symbol *right = &symbols[left->next];
        right->rank = 0;
        left->id = left->merged;
        left->next = right->next;
        if (left->next >= 0)
            symbols[left->next].previous = position;
        queue_pair(bpe, scratch, position);
        if (left->previous >= 0)
            queue_pair(bpe, scratch, left->previous);
    }
}

/* A symbol for each byte, or among pieces for each character that has a token. Returns how many. */
static int32_t spell_out(const isb_bpe *bpe, isb_span word, symbol *symbols)
{
    int32_t n_symbols = 0;
    for (size_t at = 0, end = 0; at < word.n_bytes;) {
        int32_t id = -1;
        if (bpe->vocabulary.has_pieces && at == end) {
            isb_char_next(word, &end);
            id = isb_vocabulary_find(&bpe->vocabulary, word.bytes + at, end - at);
        }
        if (id >= 0)
            at = end;
        else
            id = bpe->byte_ids[(uint8_t)word.bytes[at++]];
        symbols[n_symbols] = (symbol){.id = id, .previous = n_symbols - 1, .next = n_symbols + 1};
        n_symbols += id >= 0;
    }
    return n_symbols;
}

isb_status isb_bpe_encode(const isb_bpe *bpe, isb_bpe_scratch *scratch, const char *word,
                          size_t n_bytes, isb_ids *ids, isb_error *err)
{
    int32_t whole = bpe->ignore_merges ? isb_vocabulary_find(&bpe->vocabulary, word, n_bytes) : -1;
    if (whole >= 0)
        return isb_ids_append(ids, &whole, 1, err);

    /* Each merge takes one pair from the heap and adds at most two. */
    if (!ISB_GROW(scratch->symbols, scratch->symbol_capacity, n_bytes) ||
        !ISB_GROW(scratch->heap, scratch->heap_capacity, 2 * n_bytes) ||
        !ISB_GROW(ids->items, ids->capacity, ids->n + n_bytes))
        return isb_fail_memory(err);
    int32_t n_symbols = spell_out(bpe, (isb_span){word, NULL, n_bytes}, scratch->symbols);
    if (n_symbols == 0)
        return ISB_OK;
    scratch->symbols[n_symbols - 1].next = -1;
    scratch->word = (isb_string){word, n_bytes};
    merge_symbols(bpe, scratch, n_symbols);
    for (int32_t position = 0; position >= 0; position = scratch->symbols[position].next)
        ids->items[ids->n++] = scratch->symbols[position].id;
    return ISB_OK;
}
