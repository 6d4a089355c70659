#include "text/unicode.h"

#include "base/utf8.h"
#include "text/unicode_versions.h"

#include <stdlib.h>
#include <utf8proc.h>

enum {
    LONGEST_DECOMPOSITION = 4,
    /* It composes with nothing, but utf8proc lets a Hangul syllable swallow it. */
    HANGUL_TRAILING_BASE = 0x11A7,
};

static bool has_typed(isb_span span)
{
    for (size_t at = 0; span.typed && at < span.n_bytes; at++)
        if (span.typed[at])
            return true;
    return false;
}

int32_t isb_char_next(isb_span span, size_t *at)
{
    int32_t character = 0;
    *at += (size_t)utf8proc_iterate((const uint8_t *)span.bytes + *at,
                                    (utf8proc_ssize_t)(span.n_bytes - *at), &character);
    return character;
}

int32_t isb_char_previous(isb_span span, size_t *at)
{
    do
        --*at;
    while (((uint8_t)span.bytes[*at] & 0xC0U) == 0x80);
    size_t start = *at;
    return isb_char_next(span, &start);
}

void isb_char_append(isb_buffer *out, int32_t character)
{
    uint8_t bytes[4];
    isb_buffer_append(out, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

bool isb_char_is_space(int32_t character)
{
    if (character <= 0x85)
        return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
    utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool isb_char_is_word(int32_t character)
{
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || character == 0x200C || character == 0x200D;
}

size_t isb_append_repaired(isb_buffer *out, const char *raw, size_t n_bytes, bool more_may_follow)
{
    for (size_t at = 0, n_taken = 0;; at += n_taken) {
        size_t n_valid = isb_utf8_valid_bytes(raw + at, n_bytes - at);
        isb_buffer_append(out, raw + at, n_valid);
        at += n_valid;
        if (at == n_bytes ||
            (isb_utf8_next(raw + at, n_bytes - at, &n_taken) == ISB_UTF8_UNFINISHED &&
             more_may_follow))
            return at;
        isb_char_append(out, 0xFFFD);
    }
}

typedef struct normalizer {
    int32_t *characters;
    uint64_t *sort_keys;
    size_t n_characters, capacity, key_capacity;
} normalizer;

static uint64_t combining_class(int32_t character)
{
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* utf8proc's own ordering takes quadratic time on a long run of marks. */
static bool order_marks(normalizer *work)
{
    for (size_t start = 0, end = 0; start < work->n_characters; start = ++end) {
        while (end < work->n_characters && combining_class(work->characters[end]))
            end++;
        size_t n_marks = end - start;
        if (n_marks < 2)
            continue;
        if (!ISB_GROW(work->sort_keys, work->key_capacity, n_marks))
            return false;
        int32_t *marks = work->characters + start;
        for (size_t i = 0; i < n_marks; i++)
            work->sort_keys[i] = combining_class(marks[i]) << 56 | i << 21 | (uint64_t)marks[i];
        qsort(work->sort_keys, n_marks, sizeof *work->sort_keys, compare_keys);
        for (size_t i = 0; i < n_marks; i++)
            marks[i] = (int32_t)(work->sort_keys[i] & 0x1FFFFFU);
    }
    return true;
}

/* Normalizes from `*at` to the next character that nothing before it can combine with. */
static bool append_cluster(normalizer *work, isb_buffer *out, isb_span text, size_t *at)
{
    work->n_characters = 0;
    do {
        size_t next = *at;
        int32_t character = isb_char_next(text, &next);
        bool is_inert = character == HANGUL_TRAILING_BASE || isb_char_escapes_nfc(character);
        if (work->n_characters && (character < 0x80 || is_inert))
            break;
        if (is_inert) {
            isb_char_append(out, character);
            *at = next;
            return !out->failed;
        }
        if (!ISB_GROW(work->characters, work->capacity, work->n_characters + LONGEST_DECOMPOSITION))
            return false;
        work->n_characters +=
            (size_t)utf8proc_decompose_char(character, work->characters + work->n_characters,
                                            LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
        *at = next;
    } while (*at < text.n_bytes);
    if (!order_marks(work))
        return false;
    utf8proc_ssize_t n_composed = utf8proc_normalize_utf32(
        work->characters, (utf8proc_ssize_t)work->n_characters, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < n_composed; i++)
        isb_char_append(out, work->characters[i]);
    return !out->failed;
}

/* Bytes keep their marks up to the first change. The rest is typed if any of its source was. */
static void carry_marks(isb_buffer *out_typed, isb_span source, const char *result, size_t n_bytes)
{
    size_t n_same = 0;
    while (n_same < ISB_MIN(source.n_bytes, n_bytes) && source.bytes[n_same] == result[n_same])
        n_same++;
    isb_buffer_append(out_typed, source.typed, n_same);
    char *rest = isb_buffer_extend(out_typed, n_bytes - n_same);
    if (rest)
        memset(rest, has_typed(isb_span_part(source, n_same, source.n_bytes)), n_bytes - n_same);
}

isb_status isb_append_nfc(isb_buffer *out, isb_buffer *out_typed, isb_span text, isb_error *err)
{
    normalizer work = {0};
    bool ok = true;
    for (size_t at = 0; ok && at < text.n_bytes;) {
        size_t start = at;
        size_t out_start = out->n_bytes;
        /* ASCII is left alone, but for the last letter before anything else. */
        while (at + 1 < text.n_bytes && (uint8_t)(text.bytes[at] | text.bytes[at + 1]) < 0x80)
            at++;
        isb_buffer_append(out, text.bytes + start, at - start);
        ok = append_cluster(&work, out, text, &at);
        if (ok && text.typed)
            carry_marks(out_typed, isb_span_part(text, start, at), out->bytes + out_start,
                        out->n_bytes - out_start);
    }
    free(work.characters);
    free(work.sort_keys);
    return ok && !(text.typed && out_typed->failed) ? ISB_OK : isb_fail_memory(err);
}
