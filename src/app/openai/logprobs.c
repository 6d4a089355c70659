#include "app/openai/logprobs.h"

#include "base/utf8.h"
#include "requests/values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* OpenAI's stand-in for what JSON cannot write. */
static const double impossible = -9999;

typedef struct token_bytes {
    char *data; /* NULL without a tokenizer, or memory */
    size_t n;
} token_bytes;

static const isb_tokenizer *tokenizer_of(const update *news)
{
    return news->choice->exchange->model->requests.tokenizer;
}

static token_bytes bytes_of(const update *news, int32_t id, uint32_t flags)
{
    token_bytes token;
    (void)isb_tokenizer_decode(tokenizer_of(news), &id, 1, ISB_DECODE_RAW | flags, &token.data,
                               &token.n, NULL);
    return token;
}

/* With byte fallback, a character such as "a" has two tokens. This is the one that no text gets. */
static bool is_spare_byte(const update *news, int32_t id, token_bytes token)
{
    int32_t *ids = NULL;
    size_t n_ids = 0;
    if (token.n == 1)
        (void)isb_tokenizer_encode(tokenizer_of(news), token.data, 1,
                                   ISB_ENCODE_BARE | ISB_ENCODE_CONTINUATION, &ids, &n_ids, NULL);
    token_bytes usual = n_ids == 1 && ids[0] != id ? bytes_of(news, ids[0], 0) : (token_bytes){0};
    bool is_spare = usual.n == 1 && usual.data[0] == token.data[0];
    isb_free(usual.data);
    isb_free(ids);
    return is_spare;
}

/* No two tokens get one name, since a completion's likeliest tokens are keyed by it. */
static json_t *name_json(const update *news, int32_t id, token_bytes token)
{
    if (token.n == 0)
        return json_sprintf("token_id:%d", id);
    bool is_text = !memchr(token.data, 0, token.n) && !is_spare_byte(news, id, token);
    json_t *name = is_text ? json_stringn(token.data, token.n) : NULL;
    char *spelled = name ? NULL : malloc(4 * token.n + 1);
    if (!spelled)
        return name;
    for (size_t i = 0; i < token.n; i++)
        snprintf(spelled + 4 * i, 5, "\\x%02x", (unsigned char)token.data[i]);
    name = json_sprintf("bytes:%s", spelled);
    free(spelled);
    return name;
}

static json_t *logprob_json(float value)
{
    return json_real(isfinite(value) ? value : impossible);
}

static json_t *chat_entry(const update *news, isb_token_value entry)
{
    token_bytes token = bytes_of(news, entry.token, 0);
    json_t *values = json_array();
    for (size_t i = 0; i < token.n; i++)
        values = push(values, json_integer((unsigned char)token.data[i]));
    bool names_by_id = news->choice->exchange->endpoint == TOKENS_OF_TOKENS;
    json_t *name = name_json(news, entry.token, names_by_id ? (token_bytes){0} : token);
    json_t *object =
        json_pack("{sososo}", "token", name, "logprob", logprob_json(entry.value), "bytes", values);
    isb_free(token.data);
    return object;
}

static int32_t count_top(const update *news, size_t index, int32_t most)
{
    int32_t n = 0;
    while (n < most && news->top[index * (size_t)news->n_top + (size_t)n].token >= 0)
        n++;
    return n;
}

static isb_token_value top_at(const update *news, size_t index, int32_t rank)
{
    return news->top[index * (size_t)news->n_top + (size_t)rank];
}

json_t *chat_logprobs_json(const update *news)
{
    json_t *content = json_array();
    int32_t n_top = news->choice->prompt->n_completion_top;
    for (size_t i = news->n_scored; i < news->n_tokens; i++) {
        json_t *top = json_array();
        for (int32_t rank = 0, n = count_top(news, i, n_top); rank < n; rank++)
            top = push(top, chat_entry(news, top_at(news, i, rank)));
        isb_token_value chosen = {news->token_ids[i], news->logprobs[i]};
        content = push(content, put(chat_entry(news, chosen), "top_logprobs", top));
    }
    return json_pack("{sosn}", "content", content, "refusal");
}

/* A rank of 0 is not known. */
static json_t *put_by_id(const update *news, json_t *top, isb_token_value entry, int32_t rank)
{
    char id[16];
    snprintf(id, sizeof id, "%d", entry.token);
    token_bytes token = bytes_of(news, entry.token, 0);
    top = put(top, id,
              json_pack("{sososo}", "logprob", logprob_json(entry.value), "rank",
                        rank ? json_integer(rank) : json_null(), "decoded_token",
                        name_json(news, entry.token, token)));
    isb_free(token.data);
    return top;
}

json_t *prompt_logprobs_json(const update *news)
{
    json_t *list = push(json_array(), json_null());
    int32_t n_top = news->choice->prompt->n_prompt_top;
    for (size_t i = 0; i < news->n_scored; i++) {
        isb_token_value given = {news->token_ids[i], news->logprobs[i]};
        json_t *top = put_by_id(news, json_object(), given, 0);
        for (int32_t rank = 0, n = count_top(news, i, n_top); rank < n; rank++)
            top = put_by_id(news, top, top_at(news, i, rank), rank + 1);
        list = push(list, top);
    }
    return list;
}

static json_t *put_by_name(const update *news, json_t *top, isb_token_value entry)
{
    token_bytes token = bytes_of(news, entry.token, 0);
    json_t *name = name_json(news, entry.token, token);
    top = put(top, json_string_value(name), logprob_json(entry.value));
    json_decref(name);
    isb_free(token.data);
    return top;
}

/* The likeliest tokens, and the one that stands there. */
static json_t *completion_top(const update *news, size_t index)
{
    json_t *top = json_object();
    int32_t n_top = news->choice->prompt->n_completion_top;
    for (int32_t rank = 0, n = count_top(news, index, n_top); rank < n; rank++)
        top = put_by_name(news, top, top_at(news, index, rank));
    return put_by_name(news, top, (isb_token_value){news->token_ids[index], news->logprobs[index]});
}

static size_t count_characters(const char *text, size_t n_bytes)
{
    size_t n = 0;
    for (size_t i = 0; i < n_bytes; i++)
        n += ((unsigned char)text[i] & 0xC0) != 0x80;
    return n;
}

/* Adds a byte to the choice's text, and gives the index of the character that it is part of. Bytes
 * that are no UTF-8 count as the U+FFFD that they become. */
static size_t place_byte(choice *one, char byte)
{
    size_t n_taken = 0;
    one->unfinished[one->n_unfinished_bytes++] = byte;
    isb_utf8_kind kind = isb_utf8_next(one->unfinished, one->n_unfinished_bytes, &n_taken);
    if (n_taken < one->n_unfinished_bytes) { /* it does not go on with the character before */
        one->n_unfinished_bytes = 0;
        return place_byte(one, byte);
    }
    one->n_characters += one->n_unfinished_bytes == 1;
    if (kind != ISB_UTF8_UNFINISHED)
        one->n_unfinished_bytes = 0;
    return one->n_characters - 1;
}

typedef struct columns {
    json_t *tokens, *logprobs, *tops, *offsets;
    isb_string unread; /* of the echoed text */
} columns;

static bool comes_next(const columns *table, const char *text, size_t n_bytes)
{
    return n_bytes > 0 && n_bytes <= table->unread.n_bytes &&
           memcmp(text, table->unread.text, n_bytes) == 0;
}

/* A skipped special token has a place in the text only where the echoed prompt spells it out. */
static void add_token(const update *news, columns *table, int32_t id, bool is_generated)
{
    bool keeps_special = is_generated && news->choice->prompt->request.keep_special_tokens;
    token_bytes token = bytes_of(news, id, 0);
    token_bytes shown = bytes_of(news, id, keeps_special ? 0 : ISB_DECODE_SKIP_SPECIAL);
    /* The space that a tokenizer puts before a text is not in the echo. */
    size_t first = !is_generated && token.n > 0 && token.data[0] == ' ' &&
                   table->unread.n_bytes > 0 && table->unread.text[0] != ' ';
    size_t n_bytes = token.n - first;
    bool is_echoed = comes_next(table, token.data + first, n_bytes);
    table->tokens = push(table->tokens, name_json(news, id, token));
    if (is_echoed)
        table->unread = (isb_string){table->unread.text + n_bytes, table->unread.n_bytes - n_bytes};
    size_t offset = news->choice->n_characters;
    for (size_t i = first; (is_echoed || shown.n > 0) && i < token.n; i++) {
        size_t character = place_byte(news->choice, token.data[i]);
        offset = i == first ? character : offset;
    }
    table->offsets = push(table->offsets, json_integer((json_int_t)offset));
    isb_free(token.data);
    isb_free(shown.data);
}

json_t *completion_logprobs_json(const update *news, const json_t *echoed)
{
    isb_string prompt = {json_string_value(echoed), json_string_length(echoed)};
    columns table = {json_array(), json_array(), json_array(), json_array(), prompt};
    if (echoed) {
        add_token(news, &table, news->choice->prompt->request.prompt[0], false);
        table.logprobs = push(table.logprobs, json_null());
        table.tops = push(table.tops, json_null());
    }
    for (size_t i = echoed ? 0 : news->n_scored; i < news->n_tokens; i++) {
        if (echoed && i == news->n_scored) { /* a normalizer may have changed the prompt's length */
            news->choice->n_characters = count_characters(prompt.text, prompt.n_bytes);
            news->choice->n_unfinished_bytes = table.unread.n_bytes = 0;
        }
        add_token(news, &table, news->token_ids[i], i >= news->n_scored);
        table.logprobs = push(table.logprobs, logprob_json(news->logprobs[i]));
        table.tops = push(table.tops, completion_top(news, i));
    }
    return json_pack("{sosososo}", "tokens", table.tokens, "token_logprobs", table.logprobs,
                     "top_logprobs", table.tops, "text_offset", table.offsets);
}
