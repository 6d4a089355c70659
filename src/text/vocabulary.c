#include "text/vocabulary.h"

#include "text/unicode.h"

#include <ctype.h>
#include <stdlib.h>
#include <xxhash.h>

typedef struct isb_vocabulary_slot {
    uint32_t offset, n_bytes; /* a free slot has no bytes */
    int32_t id;
} slot;

size_t isb_table_mask(size_t n_items)
{
    size_t mask = 1;
    while (mask < 2 * n_items)
        mask = 2 * mask + 1;
    return mask;
}

/* GPT-2's alphabet: printable Latin-1 stands for itself, and U+0100 onwards for the other bytes. */
static int byte_of(int32_t character)
{
    if (character < 0x100)
        return character > 0x20 && (character < 0x7F || character > 0xA0) && character != 0xAD
                   ? character
                   : -1;
    int index = character - 0x100;
    return index <= 0x20 ? index : index <= 0x42 ? index - 0x21 + 0x7F : index == 0x43 ? 0xAD : -1;
}

static bool append_token_bytes(isb_buffer *out, const char *spelling, size_t n_bytes)
{
    char *bytes = isb_buffer_extend(out, n_bytes);
    if (!bytes)
        return false;
    isb_span span = {spelling, NULL, n_bytes};
    size_t n_written = 0;
    int byte = 0;
    for (size_t at = 0; at < n_bytes && byte >= 0;) {
        byte = byte_of(isb_char_next(span, &at));
        bytes[n_written++] = (char)byte;
    }
    out->n_bytes -= byte < 0 ? n_bytes : n_bytes - n_written;
    out->bytes[out->n_bytes] = '\0';
    return byte >= 0;
}

bool isb_vocabulary_append_key(const isb_vocabulary *vocabulary, isb_buffer *out,
                               isb_string spelling)
{
    if (!vocabulary->has_pieces)
        return append_token_bytes(out, spelling.text, spelling.n_bytes);
    isb_buffer_append(out, spelling.text, spelling.n_bytes);
    return !out->failed;
}

static void append_decoded_piece(isb_buffer *out, isb_string piece)
{
    const char *text = piece.text;
    if (piece.n_bytes == strlen("<0xNN>") && !memcmp(text, "<0x", 3) &&
        isxdigit((uint8_t)text[3]) && isxdigit((uint8_t)text[4]) && text[5] == '>') {
        isb_buffer_append(out, &(uint8_t){(uint8_t)strtol(text + 3, NULL, 16)}, 1);
        return;
    }
    for (size_t at = 0; at < piece.n_bytes;) {
        bool is_mark = isb_starts_with_space_mark(text + at, piece.n_bytes - at);
        isb_buffer_append(out, is_mark ? " " : text + at, 1);
        at += is_mark ? ISB_SPACE_MARK_BYTES : 1;
    }
}

static slot *find_slot(const isb_vocabulary *vocabulary, const char *bytes, size_t n_bytes)
{
    for (size_t index = XXH3_64bits(bytes, n_bytes);; index++) {
        slot *found = &vocabulary->slots[index & vocabulary->slot_mask];
        if (found->n_bytes == 0 ||
            (found->n_bytes == n_bytes &&
             memcmp(vocabulary->bytes.bytes + found->offset, bytes, n_bytes) == 0))
            return found;
    }
}

int32_t isb_vocabulary_find(const isb_vocabulary *vocabulary, const char *bytes, size_t n_bytes)
{
    const slot *found = find_slot(vocabulary, bytes, n_bytes);
    return found->n_bytes ? found->id : -1;
}

isb_string isb_vocabulary_key(const isb_vocabulary *vocabulary, size_t index, int32_t *id)
{
    slot found = vocabulary->slots[index];
    *id = found.id;
    return (isb_string){found.n_bytes ? vocabulary->bytes.bytes + found.offset : "", found.n_bytes};
}

/* Gives `id` the bytes from `offset` to the end of the store. */
static isb_status set_entry(isb_vocabulary *vocabulary, int64_t index, size_t offset, bool special,
                            isb_error *err)
{
    if (index < 0 || index > ISB_MAX_TOKEN_ID)
        return isb_fail(err, ISB_DAMAGED, "a token's id is not an integer from 0 to %d",
                        ISB_MAX_TOKEN_ID);
    if (vocabulary->bytes.failed ||
        !ISB_GROW(vocabulary->entries, vocabulary->capacity, (size_t)index + 1))
        return isb_fail_memory(err);
    while (vocabulary->n_entries <= (size_t)index)
        vocabulary->entries[vocabulary->n_entries++] = (isb_vocabulary_entry){0};
    vocabulary->entries[index] = (isb_vocabulary_entry){
        (uint32_t)offset, (uint32_t)(vocabulary->bytes.n_bytes - offset), special};
    vocabulary->longest_bytes =
        ISB_MAX(vocabulary->longest_bytes, vocabulary->bytes.n_bytes - offset);
    return ISB_OK;
}

isb_status isb_vocabulary_define(isb_vocabulary *vocabulary, int64_t id, isb_string text,
                                 bool special, isb_error *err)
{
    size_t offset = vocabulary->bytes.n_bytes;
    if (vocabulary->has_pieces)
        append_decoded_piece(&vocabulary->bytes, text);
    else
        isb_buffer_append(&vocabulary->bytes, text.text, text.n_bytes);
    return set_entry(vocabulary, id, offset, special, err);
}

/* set_entry, for a token that isb_vocabulary_find knows. */
static isb_status set_reachable(isb_vocabulary *vocabulary, int64_t id, size_t offset,
                                isb_error *err)
{
    ISB_TRY(set_entry(vocabulary, id, offset, false, err));
    size_t n_bytes = vocabulary->bytes.n_bytes - offset;
    *find_slot(vocabulary, vocabulary->bytes.bytes + offset, n_bytes) =
        (slot){(uint32_t)offset, (uint32_t)n_bytes, (int32_t)id};
    return ISB_OK;
}

isb_status isb_vocabulary_reserve(isb_vocabulary *vocabulary, size_t n_tokens, isb_error *err)
{
    vocabulary->slot_mask = isb_table_mask(n_tokens);
    vocabulary->slots = calloc(vocabulary->slot_mask + 1, sizeof(slot));
    return vocabulary->slots ? ISB_OK : isb_fail_memory(err);
}

isb_status isb_vocabulary_add(isb_vocabulary *vocabulary, int64_t id, isb_string bytes,
                              isb_error *err)
{
    size_t offset = vocabulary->bytes.n_bytes;
    isb_buffer_append(&vocabulary->bytes, bytes.text, bytes.n_bytes);
    return set_reachable(vocabulary, id, offset, err);
}

isb_status isb_vocabulary_read(isb_vocabulary *vocabulary, json_t *vocab, isb_error *err)
{
    if (json_object_size(vocab) == 0)
        return isb_fail(err, ISB_DAMAGED, "model.vocab is missing or empty");
    ISB_TRY(isb_vocabulary_reserve(vocabulary, json_object_size(vocab), err));

    for (void *item = json_object_iter(vocab); item; item = json_object_iter_next(vocab, item)) {
        isb_string spelling = {json_object_iter_key(item), json_object_iter_key_len(item)};
        int64_t id = isb_id_of_json(json_object_iter_value(item));
        size_t offset = vocabulary->bytes.n_bytes;
        bool is_reachable = isb_vocabulary_append_key(vocabulary, &vocabulary->bytes, spelling);
        if (is_reachable)
            ISB_TRY(set_reachable(vocabulary, id, offset, err));
        if (!is_reachable || vocabulary->has_pieces)
            ISB_TRY(isb_vocabulary_define(vocabulary, id, spelling, false, err));
    }
    return ISB_OK;
}

void isb_vocabulary_release(isb_vocabulary *vocabulary)
{
    free(vocabulary->bytes.bytes);
    free(vocabulary->entries);
    free(vocabulary->slots);
}

isb_string isb_vocabulary_bytes(const isb_vocabulary *vocabulary, int32_t id, bool skip_special)
{
    if (id < 0 || (size_t)id >= vocabulary->n_entries ||
        (skip_special && vocabulary->entries[id].special))
        return (isb_string){"", 0};
    isb_vocabulary_entry entry = vocabulary->entries[id];
    return (isb_string){vocabulary->bytes.bytes + entry.offset, entry.n_bytes};
}
