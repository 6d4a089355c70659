#include "text/splitter.h"

#include "text/unicode.h"
#include "text/unicode_versions.h"

#include <stdlib.h>
#include <utf8proc.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum {
    MAX_STAGES = 16
};

#define ONLY_BYTES "only byte-level BPE is supported, and BPE with byte_fallback"

static const char gpt2_pattern[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Cuts each piece that the stage before it gave into matches and the gaps between them. */
typedef struct stage {
    pcre2_code *pattern; /* NULL leaves the piece whole */
    bool drops_matches, drops_gaps;
    bool adds_prefix_space;
} stage;

struct isb_splitter {
    stage stages[MAX_STAGES];
    size_t n_stages;
    bool has_byte_level;
};

/* The patterns are written for Oniguruma. Its \s lacks U+180E, unlike PCRE2's, and it has
 * operators on classes that PCRE2 would silently read as plain characters. */
static isb_status translate_pattern(const char *source, isb_buffer *out, isb_error *err)
{
    static const char space[] = "{White_Space}";
    bool in_class = false;
    for (const char *at = source; *at; at++) {
        if (at[0] == '\\' && (at[1] == 's' || at[1] == 'S')) {
            isb_buffer_append(out, *++at == 's' ? "\\p" : "\\P", 2);
            isb_buffer_append(out, space, sizeof space - 1);
        } else if (at[0] == '\\' && at[1]) {
            isb_buffer_append(out, at++, 2);
        } else if (in_class && (at[0] == '[' || (at[0] == '&' && at[1] == '&'))) {
            return isb_fail(err, ISB_UNSUPPORTED,
                            "pre_tokenizer Split: a nested class or && is not supported: %s",
                            source);
        } else {
            in_class = *at == '[' || (in_class && *at != ']');
            isb_buffer_append(out, at, 1);
        }
    }
    isb_buffer_append(out, "", 0);
    return out->failed ? isb_fail_memory(err) : ISB_OK;
}

static isb_status compile(stage *into, const char *pattern, uint32_t options, isb_error *err)
{
    int code = 0;
    PCRE2_SIZE offset = 0;
    into->pattern = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options,
                                  &code, &offset, NULL);
    if (!into->pattern) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(code, cause, sizeof cause);
        return isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer: %s in the pattern %s",
                        (const char *)cause, pattern);
    }
    /* Where there is no JIT, matching is only slower. */
    pcre2_jit_compile(into->pattern, PCRE2_JIT_COMPLETE);
    return ISB_OK;
}

static isb_status compile_regex(stage *into, const char *source, isb_error *err)
{
    isb_buffer pattern = {0};
    isb_status status = translate_pattern(source, &pattern, err);
    if (status == ISB_OK)
        status = compile(into, pattern.bytes, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                         err);
    free(pattern.bytes);
    return status;
}

static isb_status read_split(stage *into, const json_t *config, isb_error *err)
{
    const char *behavior = json_string_value(json_object_get(config, "behavior"));
    if (behavior && strcmp(behavior, "Removed") == 0) {
        into->drops_gaps = json_is_true(json_object_get(config, "invert"));
        into->drops_matches = !into->drops_gaps;
    } else if (!behavior || strcmp(behavior, "Isolated") != 0) {
        return isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer Split: behavior %s is not supported",
                        behavior ? behavior : "(none)");
    }
    const json_t *pattern = json_object_get(config, "pattern");
    const char *regex = json_string_value(json_object_get(pattern, "Regex"));
    const char *literal = json_string_value(json_object_get(pattern, "String"));
    if (!regex && !literal)
        return isb_fail(err, ISB_DAMAGED, "pre_tokenizer Split has no pattern");
    return regex ? compile_regex(into, regex, err) : compile(into, literal, PCRE2_LITERAL, err);
}

static isb_status read_stages(isb_splitter *splitter, const json_t *config, isb_error *err)
{
    const char *type = json_string_value(json_object_get(config, "type"));
    if (!type)
        return isb_fail(err, ISB_UNSUPPORTED, "no pre_tokenizer: " ONLY_BYTES);
    if (strcmp(type, "Sequence") == 0) {
        const json_t *parts = json_object_get(config, "pretokenizers");
        for (size_t i = 0; i < json_array_size(parts); i++)
            ISB_TRY(read_stages(splitter, json_array_get(parts, i), err));
        return ISB_OK;
    }
    if (splitter->has_byte_level)
        return isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer %s after ByteLevel is not supported",
                        type);
    if (splitter->n_stages == MAX_STAGES)
        return isb_fail(err, ISB_UNSUPPORTED, "more than %d pre-tokenizers", MAX_STAGES);

    stage *next = &splitter->stages[splitter->n_stages++];
    if (strcmp(type, "Split") == 0)
        return read_split(next, config, err);
    if (strcmp(type, "Digits") == 0) {
        bool single = json_is_true(json_object_get(config, "individual_digits"));
        return compile_regex(next, single ? "\\p{N}" : "\\p{N}+", err);
    }
    if (strcmp(type, "ByteLevel") != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer %s is not supported", type);
    splitter->has_byte_level = true;
    next->adds_prefix_space = json_is_true(json_object_get(config, "add_prefix_space"));
    if (json_is_false(json_object_get(config, "use_regex")))
        return ISB_OK;
    return compile_regex(next, gpt2_pattern, err);
}

isb_status isb_splitter_read(const json_t *pre_tokenizer, isb_splitter **out, isb_error *err)
{
    *out = NULL;
    isb_splitter *splitter = calloc(1, sizeof *splitter);
    if (!splitter)
        return isb_fail_memory(err);
    isb_status status = read_stages(splitter, pre_tokenizer, err);
    if (status == ISB_OK && !splitter->has_byte_level)
        status = isb_fail(err, ISB_UNSUPPORTED, "pre_tokenizer lacks ByteLevel: " ONLY_BYTES);
    if (status == ISB_OK)
        *out = splitter;
    else
        isb_splitter_destroy(splitter);
    return status;
}

isb_status isb_splitter_compile(const char *pattern, isb_splitter **out, isb_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return isb_fail_memory(err);
    (*out)->n_stages = 1;
    isb_status status = compile_regex((*out)->stages, pattern, err);
    if (status != ISB_OK) {
        isb_splitter_destroy(*out);
        *out = NULL;
    }
    return status;
}

void isb_splitter_destroy(isb_splitter *splitter)
{
    for (size_t i = 0; splitter && i < splitter->n_stages; i++)
        pcre2_code_free(splitter->stages[i].pattern);
    free(splitter);
}

void isb_splitter_set_prefix_space(isb_splitter *splitter, bool adds)
{
    splitter->stages[splitter->n_stages - 1].adds_prefix_space = adds;
}

bool isb_splitter_drops_text(const isb_splitter *splitter)
{
    for (size_t i = 0; i < splitter->n_stages; i++)
        if (splitter->stages[i].drops_matches || splitter->stages[i].drops_gaps)
            return true;
    return false;
}

typedef struct split_job {
    const isb_splitter *splitter;
    pcre2_match_data *match;
    isb_buffer spaced, spaced_subject;
    isb_word_fn on_word;
    void *user;
    isb_error *err;
} split_job;

/* Sets `bounds` to the next match that is not empty, or else to the end of the text. */
static isb_status find_match(split_job *job, const pcre2_code *pattern, const char *text,
                             size_t n_bytes, size_t from, size_t bounds[2])
{
    bounds[0] = bounds[1] = n_bytes;
    if (!pattern)
        return ISB_OK;
    uint32_t options = PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY;
    int code = pcre2_match(pattern, (PCRE2_SPTR)text, n_bytes, from, options, job->match, NULL);
    if (code == PCRE2_ERROR_JIT_STACKLIMIT)
        code = pcre2_match(pattern, (PCRE2_SPTR)text, n_bytes, from, options | PCRE2_NO_JIT,
                           job->match, NULL);
    if (code >= 0) {
        memcpy(bounds, pcre2_get_ovector_pointer(job->match), 2 * sizeof *bounds);
    } else if (code != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(code, cause, sizeof cause);
        return isb_fail(job->err, ISB_UNSUPPORTED, "the tokenizer's pattern fails on this text: %s",
                        (const char *)cause);
    }
    return ISB_OK;
}

static const char *with_space(isb_buffer *copy, const char *text, size_t n_bytes)
{
    copy->n_bytes = 0;
    isb_buffer_append(copy, " ", 1);
    isb_buffer_append(copy, text, n_bytes);
    return copy->failed ? NULL : copy->bytes;
}

/* The patterns run on `subject`, and the words are cut from `text`, which is as long. */
static isb_status split(split_job *job, size_t index, const char *text, const char *subject,
                        size_t n_bytes)
{
    if (n_bytes == 0)
        return ISB_OK;
    if (index == job->splitter->n_stages)
        return job->on_word(job->user, text, n_bytes, job->err);

    const stage *current = &job->splitter->stages[index];
    if (current->adds_prefix_space && text[0] != ' ') {
        text = with_space(&job->spaced, text, n_bytes);
        subject = with_space(&job->spaced_subject, subject, n_bytes++);
        if (!text || !subject)
            return isb_fail_memory(job->err);
    }
    for (size_t at = 0, match[2]; at < n_bytes; at = match[1]) {
        ISB_TRY(find_match(job, current->pattern, subject, n_bytes, at, match));
        if (!current->drops_gaps)
            ISB_TRY(split(job, index + 1, text + at, subject + at, match[0] - at));
        if (!current->drops_matches)
            ISB_TRY(
                split(job, index + 1, text + match[0], subject + match[0], match[1] - match[0]));
    }
    return ISB_OK;
}

/* A copy to free, in which PCRE2 knows every character's category. NULL if memory runs out. */
static char *make_subject(const char *text, size_t n_bytes)
{
    char *subject = isb_duplicate(text, n_bytes);
    for (size_t at = 0; subject && at < n_bytes;) {
        uint8_t *bytes = (uint8_t *)subject + at;
        if (*bytes < 0x80)
            at++;
        else
            utf8proc_encode_char(
                isb_char_stand_in(isb_char_next((isb_span){text, NULL, n_bytes}, &at)), bytes);
    }
    return subject;
}

isb_status isb_splitter_run(const isb_splitter *splitter, const char *text, size_t n_bytes,
                            isb_word_fn on_word, void *user, isb_error *err)
{
    split_job job = {.splitter = splitter, .on_word = on_word, .user = user, .err = err};
    job.match = pcre2_match_data_create(1, NULL);
    char *subject = make_subject(text, n_bytes);
    isb_status status =
        job.match && subject ? split(&job, 0, text, subject, n_bytes) : isb_fail_memory(err);
    pcre2_match_data_free(job.match);
    free(subject);
    free(job.spaced.bytes);
    free(job.spaced_subject.bytes);
    return status;
}
