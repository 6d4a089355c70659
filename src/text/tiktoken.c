#include "text/tiktoken.h"

#include "base/file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_FILE_BYTES = 1 << 28,
    MAX_TOKEN_BYTES = 4096,
    MAX_ID_DIGITS = 9,
    /* Ids after the ranks. The published code has two more, beyond the model's embeddings. */
    N_RESERVED = 256,
    MAX_SPECIAL = N_RESERVED + 2,
    MAX_PART_CHARACTERS = 400000,
    MAX_RUN_CHARACTERS = 25000,
};

/* No data file holds the pattern. The published one takes Han out of the letters and marks with &&,
 * which PCRE2 lacks, so these classes list what they leave out. PCRE2's plain \p{Han} would also
 * take the punctuation that is used with Han. */
#define NO_LETTER "\\p{sc=Han}\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"
#define UPPER "[^\\p{Ll}" NO_LETTER "]"
#define LOWER "[^\\p{Lu}\\p{Lt}" NO_LETTER "]"
#define WORD(letters) "[^\\r\\n\\p{L}\\p{N}]?" letters "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
#define WORDS WORD(UPPER "*" LOWER "+") "|" WORD(UPPER "+" LOWER "*")
static const char pattern[] = "\\p{sc=Han}+|" WORDS "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*"
                              "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static const char blanks[] = " \t";
static const char white_space[] = " \t\r\n";
static const char digits[] = "0123456789";
static const char base64[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/* Moves `*at` past a token. Returns its size, or 0 if there is none in padded base64. */
static size_t decode_token(const char **at, char bytes[MAX_TOKEN_BYTES])
{
    size_t n_digits = strspn(*at, base64);
    size_t n_padding = strspn(*at + n_digits, "=");
    size_t n_bytes = n_digits * 6 / 8;
    if (n_padding > 2 || (n_digits + n_padding) % 4 != 0 || n_bytes > MAX_TOKEN_BYTES)
        return 0;
    for (size_t i = 0; i < n_bytes; i++) {
        const char *pair = *at + i * 8 / 6;
        ptrdiff_t bits =
            (strchr(base64, pair[0]) - base64) << 6 | (strchr(base64, pair[1]) - base64);
        bytes[i] = (char)(bits >> (4 - i * 8 % 6));
    }
    *at += n_digits + n_padding;
    return n_bytes;
}

/* Moves `*at` past a number. -1 if there is none. */
static int64_t read_id(const char **at)
{
    size_t n_digits = strspn(*at, digits);
    int64_t id = n_digits > 0 && n_digits <= MAX_ID_DIGITS ? strtol(*at, NULL, 10) : -1;
    *at += n_digits;
    return id;
}

/* `line` begins with no white space. */
static isb_status read_line(isb_vocabulary *vocabulary, const char *line, size_t n_tokens,
                            isb_error *err)
{
    char bytes[MAX_TOKEN_BYTES];
    isb_string token = {bytes, decode_token(&line, bytes)};
    size_t n_blanks = strspn(line, blanks);
    line += n_blanks;
    int64_t rank = read_id(&line);
    line += strspn(line, blanks);
    if (token.n_bytes == 0 || n_blanks == 0 || rank < 0 || strcspn(line, "\r\n") > 0)
        return isb_fail(err, ISB_DAMAGED, "not a token in base64, a space and a rank");
    if ((size_t)rank >= n_tokens)
        return isb_fail(err, ISB_DAMAGED, "rank %" PRId64 ", but the file has only %zu tokens",
                        rank, n_tokens);
    if (isb_vocabulary_bytes(vocabulary, (int32_t)rank, false).n_bytes > 0)
        return isb_fail(err, ISB_DAMAGED, "rank %" PRId64 " comes a second time", rank);
    int32_t earlier = isb_vocabulary_find(vocabulary, token.text, token.n_bytes);
    if (earlier >= 0)
        return isb_fail(err, ISB_DAMAGED, "the token of rank %d comes a second time", earlier);
    return isb_vocabulary_add(vocabulary, rank, token, err);
}

static const char *next_line(const char *line)
{
    line += strcspn(line, "\r\n");
    return line + strspn(line, white_space);
}

static size_t number_line(const char *text, const char *line)
{
    size_t number = 1;
    for (; text < line; text++)
        number += *text == '\n' || (*text == '\r' && text[1] != '\n');
    return number;
}

static isb_status read_ranks(isb_bpe *bpe, const char *text, size_t n_bytes, isb_error *err)
{
    if (strlen(text) < n_bytes)
        return isb_fail(err, ISB_DAMAGED, "not ASCII text: it holds a NUL byte");
    const char *first = text + strspn(text, white_space);
    size_t n_tokens = 0;
    for (const char *line = first; *line; line = next_line(line))
        n_tokens++;
    ISB_TRY(isb_vocabulary_reserve(&bpe->vocabulary, n_tokens, err));
    for (const char *line = first; *line; line = next_line(line)) {
        isb_status status = read_line(&bpe->vocabulary, line, n_tokens, err);
        if (status != ISB_OK) {
            isb_error_prefix(err, "line %zu", number_line(text, line));
            return status;
        }
    }
    for (int byte = 0; byte < 256; byte++) {
        bpe->byte_ids[byte] = isb_vocabulary_find(&bpe->vocabulary, &(char){(char)byte}, 1);
        if (bpe->byte_ids[byte] < 0)
            return isb_fail(err, ISB_DAMAGED, "none of its %zu tokens is the byte %d", n_tokens,
                            byte);
    }
    bpe->ignore_merges = true;
    return ISB_OK;
}

static isb_status read_model(isb_bpe *bpe, const char *folder, isb_error *err)
{
    isb_path path;
    char *text = NULL;
    size_t n_bytes = 0;
    ISB_TRY(isb_path_format(&path, err, "%s/tiktoken.model", folder));
    ISB_TRY(isb_file_read_text(path.text, MAX_FILE_BYTES, &text, &n_bytes, err));
    isb_status status = read_ranks(bpe, text, n_bytes, err);
    free(text);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", path.text);
    return status;
}

static isb_status add_special(isb_tokenizer *tokenizer, int64_t id, isb_string text, bool special,
                              isb_error *err)
{
    isb_added_token token = {.id = (int32_t)id, .special = special};
    ISB_TRY(isb_vocabulary_define(&tokenizer->bpe.vocabulary, id, text, special, err));
    return isb_added_tokens_insert(&tokenizer->raw_tokens, text.text, text.n_bytes, token, err);
}

static isb_status read_special_tokens(isb_tokenizer *tokenizer, json_t *named, isb_error *err)
{
    int32_t first = isb_tokenizer_size(tokenizer);
    if (json_object_size(named) == 0)
        return isb_fail(err, ISB_DAMAGED, "added_tokens_decoder is missing or empty");
    for (void *item = json_object_iter(named); item; item = json_object_iter_next(named, item)) {
        const char *key = json_object_iter_key(item);
        const char *rest = key;
        int64_t id = read_id(&rest);
        const json_t *token = json_object_iter_value(item);
        const json_t *content = json_object_get(token, "content");
        isb_string text = {json_string_value(content), json_string_length(content)};
        if (*rest || id < first || id >= first + MAX_SPECIAL)
            return isb_fail(
                err, ISB_DAMAGED,
                "added token %s is not among the %d ids after tiktoken.model's %d tokens", key,
                MAX_SPECIAL, first);
        if (text.n_bytes == 0)
            return isb_fail(err, ISB_DAMAGED, "added token %s has no content", key);
        ISB_TRY(
            add_special(tokenizer, id, text, json_is_true(json_object_get(token, "special")), err));
    }
    for (int32_t id = first; id < first + N_RESERVED; id++) {
        char name[48];
        isb_string text = {name, (size_t)snprintf(name, sizeof name, "<|reserved_token_%d|>", id)};
        if (isb_vocabulary_bytes(&tokenizer->bpe.vocabulary, id, false).n_bytes == 0)
            ISB_TRY(add_special(tokenizer, id, text, true, err));
    }
    return ISB_OK;
}

static isb_status name_tokens(isb_tokenizer *tokenizer, json_t *named, isb_error *err)
{
    const char *name = NULL;
    json_t *token = NULL;
    json_object_foreach(named, name, token)
    {
        isb_string text = isb_token_content(token);
        isb_added_match match =
            isb_added_tokens_find(&tokenizer->raw_tokens, (isb_span){text.text, NULL, text.n_bytes},
                                  (isb_added_match){0});
        if (match.id >= 0 && match.start == 0 && match.end == text.n_bytes)
            ISB_TRY(isb_tokenizer_name_token(tokenizer, name, match.id, err));
    }
    return ISB_OK;
}

static isb_status read_config(isb_tokenizer *tokenizer, const isb_tokenizer_config *config,
                              isb_error *err)
{
    if (!isb_json_is(json_object_get(config->settings, "tokenizer_class"), "TikTokenTokenizer"))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "tiktoken.model holds no split pattern, and only that of the "
                        "tokenizer_class TikTokenTokenizer is known");
    ISB_TRY(read_special_tokens(tokenizer,
                                json_object_get(config->settings, "added_tokens_decoder"), err));
    tokenizer->n_own_ids = isb_tokenizer_size(tokenizer);
    return name_tokens(tokenizer, config->named, err);
}

/* The published code cuts a long text, and a long run of spaces or of other characters. */
static size_t find_cut(isb_span text, size_t from, size_t *n_characters)
{
    bool in_spaces = false;
    for (size_t at = from, run = 0; at < text.n_bytes;) {
        size_t start = at;
        int32_t character = isb_char_next(text, &at);
        /* Python counts four separators as spaces that Unicode does not. */
        bool is_space = isb_char_is_space(character) || (character >= 0x1C && character <= 0x1F);
        run = is_space == in_spaces ? run + 1 : 1;
        in_spaces = is_space;
        if (run > MAX_RUN_CHARACTERS)
            return start;
        if (++*n_characters % MAX_PART_CHARACTERS == 0)
            return at;
    }
    return text.n_bytes;
}

isb_status isb_tiktoken_read(isb_tokenizer *tokenizer, const char *folder,
                             isb_tokenizer_config *config, isb_error *err)
{
    ISB_TRY(read_model(&tokenizer->bpe, folder, err));
    ISB_TRY(isb_splitter_compile(pattern, &tokenizer->splitter, err));
    tokenizer->find_cut = find_cut;
    if (!isb_folder_has(folder, "tokenizer_config.json"))
        return isb_fail(err, ISB_DAMAGED, "%s: tiktoken.model needs a tokenizer_config.json",
                        folder);
    ISB_TRY(isb_tokenizer_config_read(config, folder, err));
    isb_status status = read_config(tokenizer, config, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s/tokenizer_config.json", folder);
    return status;
}
