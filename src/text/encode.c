/* Text to ids, and back. */
#include "base/utf8.h"
#include "text/tokenizer.h"

#include <stdlib.h>

enum {
    MAX_TEXT_BYTES = 1 << 29, /* normalizing can triple it, and a word must stay below 2^31 */
    MAX_NFC_SHRINKING = 4,    /* the worst is from 7 bytes to 2 */
};

typedef struct encoder {
    const isb_tokenizer *tokenizer;
    isb_ids ids;
    isb_bpe_scratch scratch;
    isb_normal_text normal;
    size_t n_prefix_ids;
    bool continues;
} encoder;

typedef isb_status (*encode_fn)(encoder *job, isb_span text, isb_error *err);

static isb_status encode_word(void *user, const char *word, size_t n_bytes, isb_error *err)
{
    encoder *job = user;
    return isb_bpe_encode(&job->tokenizer->bpe, &job->scratch, word, n_bytes, &job->ids, err);
}

static bool is_at_start(const encoder *job)
{
    return job->ids.n == job->n_prefix_ids;
}

static isb_pieces pieces_in_force(const encoder *job)
{
    isb_pieces pieces = job->tokenizer->pieces;
    if (job->continues && is_at_start(job)) {
        pieces.normalizer_prepends = false;
        pieces.prepending = ISB_PREPEND_NEVER;
    }
    return pieces;
}

static isb_status encode_words(encoder *job, isb_span text, isb_error *err)
{
    const isb_tokenizer *tokenizer = job->tokenizer;
    if (!tokenizer->splitter) {
        isb_pieces pieces = pieces_in_force(job);
        return isb_pieces_split(&pieces, text, is_at_start(job), encode_word, job, err);
    }
    for (size_t at = 0, end = 0, n_characters = 0; at < text.n_bytes; at = end) {
        end = tokenizer->find_cut ? tokenizer->find_cut(text, at, &n_characters) : text.n_bytes;
        ISB_TRY(isb_splitter_run(tokenizer->splitter, text.bytes + at, end - at, encode_word, job,
                                 err));
    }
    return ISB_OK;
}

static isb_status encode_around(encoder *job, const isb_added_tokens *tokens, isb_span text,
                                encode_fn encode_gap, isb_error *err)
{
    for (isb_added_match match = {0}; match.own_end < text.n_bytes;) {
        size_t at = match.end;
        match = isb_added_tokens_find(tokens, text, match);
        if (match.start > at)
            ISB_TRY(encode_gap(job, isb_span_part(text, at, match.start), err));
        if (match.id >= 0)
            ISB_TRY(isb_ids_append(&job->ids, &match.id, 1, err));
    }
    return ISB_OK;
}

static isb_span span_of(const isb_buffer *bytes, const isb_buffer *typed, isb_span like)
{
    return (isb_span){bytes->bytes, like.typed ? typed->bytes : NULL, bytes->n_bytes};
}

static isb_status normalize(bool nfc, const isb_pieces *pieces, isb_span *text,
                            isb_normal_text *memory, isb_error *err)
{
    if (nfc) {
        memory->composed.n_bytes = memory->composed_typed.n_bytes = 0;
        ISB_TRY(isb_append_nfc(&memory->composed, &memory->composed_typed, *text, err));
        *text = span_of(&memory->composed, &memory->composed_typed, *text);
    }
    if (pieces->normalizer_prepends || pieces->normalizer_replaces) {
        memory->marked.n_bytes = memory->marked_typed.n_bytes = 0;
        ISB_TRY(isb_pieces_normalize(pieces, *text, &memory->marked, &memory->marked_typed, err));
        *text = span_of(&memory->marked, &memory->marked_typed, *text);
    }
    return ISB_OK;
}

isb_status isb_tokenizer_normalize(const isb_tokenizer *tokenizer, isb_span *text,
                                   isb_normal_text *memory, isb_error *err)
{
    return normalize(tokenizer->nfc, &tokenizer->pieces, text, memory, err);
}

void isb_normal_text_release(isb_normal_text *memory)
{
    free(memory->composed.bytes);
    free(memory->composed_typed.bytes);
    free(memory->marked.bytes);
    free(memory->marked_typed.bytes);
}

static isb_status normalize_and_encode(encoder *job, isb_span text, isb_error *err)
{
    isb_pieces pieces = pieces_in_force(job);
    ISB_TRY(normalize(job->tokenizer->nfc, &pieces, &text, &job->normal, err));
    return encode_around(job, &job->tokenizer->normalized_tokens, text, encode_words, err);
}

static isb_status encode_all(encoder *job, isb_span text, bool bare, isb_error *err)
{
    const isb_ids *prefix = &job->tokenizer->prefix;
    const isb_ids *suffix = &job->tokenizer->suffix;
    ISB_TRY(isb_ids_append(&job->ids, prefix->items, bare ? 0 : prefix->n, err));
    job->n_prefix_ids = job->ids.n;
    ISB_TRY(encode_around(job, &job->tokenizer->raw_tokens, text, normalize_and_encode, err));
    return isb_ids_append(&job->ids, suffix->items, bare ? 0 : suffix->n, err);
}

isb_status isb_tokenizer_encode_span(const isb_tokenizer *tokenizer, isb_span text, uint32_t flags,
                                     int32_t **ids, size_t *n_ids, isb_error *err)
{
    encoder job = {.tokenizer = tokenizer, .continues = flags & ISB_ENCODE_CONTINUATION};
    isb_status status = encode_all(&job, text, flags & ISB_ENCODE_BARE, err);
    isb_bpe_scratch_release(&job.scratch);
    isb_normal_text_release(&job.normal);
    if (status != ISB_OK) {
        free(job.ids.items);
        return status;
    }
    *ids = job.ids.items;
    *n_ids = job.ids.n;
    return ISB_OK;
}

isb_status isb_tokenizer_encode(const isb_tokenizer *tokenizer, const char *text, size_t text_bytes,
                                uint32_t flags, int32_t **ids, size_t *n_ids, isb_error *err)
{
    *ids = NULL;
    *n_ids = 0;
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    if (flags & ~(uint32_t)(ISB_ENCODE_BARE | ISB_ENCODE_CONTINUATION))
        return isb_fail(err, ISB_INVALID, "unknown encoding flags %#x", flags);
    if (text_bytes > MAX_TEXT_BYTES)
        return isb_fail(err, ISB_INVALID, "a text of %zu bytes is over the limit of %d", text_bytes,
                        MAX_TEXT_BYTES);
    size_t n_valid = isb_utf8_valid_bytes(text, text_bytes);
    if (n_valid < text_bytes)
        return isb_fail(err, ISB_INVALID, "the text is not valid UTF-8 at byte %zu", n_valid);
    return isb_tokenizer_encode_span(tokenizer, (isb_span){text, NULL, text_bytes}, flags, ids,
                                     n_ids, err);
}

/* Whether UTF-8 has a white space character with this byte in it. Continuation bytes all pass. */
static bool may_be_space(int byte)
{
    return byte < 0x80 ? isb_char_is_space(byte) : byte <= 0xC2 || (byte >= 0xE1 && byte <= 0xE3);
}

/* Counts the bytes that must end up inside a token. */
static size_t count_kept_bytes(const isb_tokenizer *tokenizer, const char *text, size_t n_bytes)
{
    bool strips = tokenizer->raw_tokens.any_strips || tokenizer->normalized_tokens.any_strips;
    bool drops = false;
    bool is_kept[256];
    for (int byte = 0; byte < 256; byte++) {
        bool is_in_utf8 = byte != 0xC0 && byte != 0xC1 && byte <= 0xF4;
        bool is_dropped = is_in_utf8 && tokenizer->bpe.byte_ids[byte] < 0;
        drops |= is_dropped;
        is_kept[byte] = !is_dropped && !(strips && may_be_space(byte));
    }
    /* NFC may turn bytes that are kept into bytes that are dropped. */
    if ((tokenizer->splitter && isb_splitter_drops_text(tokenizer->splitter)) ||
        (drops && tokenizer->nfc))
        return 0;
    if (!drops && !strips)
        return n_bytes;
    size_t n_kept = 0;
    for (size_t at = 0; at < n_bytes; at++)
        n_kept += is_kept[(uint8_t)text[at]];
    return n_kept;
}

size_t isb_tokenizer_least_tokens(const isb_tokenizer *tokenizer, const char *text,
                                  size_t text_bytes)
{
    if (!tokenizer)
        return 0;
    size_t longest =
        ISB_MAX(tokenizer->raw_tokens.longest_bytes, tokenizer->normalized_tokens.longest_bytes);
    longest = ISB_MAX(longest, tokenizer->bpe.vocabulary.longest_bytes);
    if (tokenizer->nfc)
        longest *= MAX_NFC_SHRINKING;
    return longest ? count_kept_bytes(tokenizer, text, text_bytes) / longest : 0;
}

isb_status isb_tokenizer_decode(const isb_tokenizer *tokenizer, const int32_t *ids, size_t n_ids,
                                uint32_t flags, char **text, size_t *text_bytes, isb_error *err)
{
    *text = NULL;
    *text_bytes = 0;
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    if (flags & ~(uint32_t)(ISB_DECODE_SKIP_SPECIAL | ISB_DECODE_RAW))
        return isb_fail(err, ISB_INVALID, "unknown decoding flags %#x", flags);

    isb_buffer raw = {0};
    isb_buffer repaired = {0};
    isb_buffer_append(&raw, "", 0);
    for (size_t i = 0; i < n_ids; i++) {
        isb_string token = isb_vocabulary_bytes(&tokenizer->bpe.vocabulary, ids[i],
                                                flags & ISB_DECODE_SKIP_SPECIAL);
        isb_buffer_append(&raw, token.text, token.n_bytes);
    }
    if (!raw.failed && !(flags & ISB_DECODE_RAW) && tokenizer->pieces.decoder_strips)
        isb_buffer_drop_start(&raw, raw.bytes[0] == ' ');
    if (!raw.failed && (flags & ISB_DECODE_RAW))
        isb_buffer_append(&repaired, raw.bytes, raw.n_bytes);
    else if (!raw.failed)
        isb_append_repaired(&repaired, raw.bytes, raw.n_bytes, false);
    free(raw.bytes);
    if (raw.failed || repaired.failed) {
        free(repaired.bytes);
        return isb_fail_memory(err);
    }
    *text = repaired.bytes;
    *text_bytes = repaired.n_bytes;
    return ISB_OK;
}
