#include "requests/bad_words.h"

#include <stdlib.h>

static bool encode(const isb_tokenizer *tokenizer, const char *text, size_t n_bytes,
                   isb_token_list *out, isb_error *err)
{
    int32_t *ids = NULL;
    isb_status status =
        isb_tokenizer_encode(tokenizer, text, n_bytes, ISB_ENCODE_BARE, &ids, &out->n_ids, err);
    out->ids = ids;
    return status == ISB_OK;
}

/* As in vLLM, a word is banned without the space before it; and with one space, if that gives as
 * many tokens and another first one. */
static bool add_word(const isb_tokenizer *tokenizer, isb_string word, parsed_request *out,
                     isb_error *err)
{
    while (word.n_bytes > 0 && is_space(word.text[0]))
        word = (isb_string){word.text + 1, word.n_bytes - 1};
    isb_token_list *bare = &out->bad_words[out->request.n_bad_words++];
    if (!encode(tokenizer, word.text, word.n_bytes, bare, err))
        return false;
    if (bare->n_ids == 0)
        return fail(err, "each of bad_words must hold more than white space");

    char *text = malloc(word.n_bytes + 1);
    if (!text)
        return fail_memory(err);
    text[0] = ' ';
    memcpy(text + 1, word.text, word.n_bytes);
    isb_token_list spaced = {0};
    bool ok = encode(tokenizer, text, word.n_bytes + 1, &spaced, err);
    free(text);
    if (ok && spaced.n_ids == bare->n_ids && spaced.ids[0] != bare->ids[0])
        out->bad_words[out->request.n_bad_words++] = spaced;
    else
        isb_free((void *)spaced.ids);
    return ok;
}

bool read_bad_words(const isb_tokenizer *tokenizer, parsed_request *out, isb_error *err)
{
    const json_t *words = isb_json_member(out->settings, "bad_words");
    size_t n_words = count_strings(words);
    if (n_words == 0)
        return true;
    /* The list ends at the first entry without ids. */
    out->request.bad_words = out->bad_words = calloc(2 * n_words + 1, sizeof *out->bad_words);
    if (!out->bad_words)
        return fail_memory(err);
    for (size_t i = 0; i < n_words; i++) {
        const json_t *word = string_at(words, i);
        if (!add_word(tokenizer, (isb_string){json_string_value(word), json_string_length(word)},
                      out, err))
            return false;
    }
    return true;
}

void release_bad_words(parsed_request *parsed)
{
    for (const isb_token_list *word = parsed->bad_words; word && word->ids; word++)
        isb_free((void *)word->ids);
    free(parsed->bad_words);
}
