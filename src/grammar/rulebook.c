#include "grammar/rulebook.h"

#include "grammar/rule.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEPT_RULES = 16,
};

typedef struct kept_rule {
    char *json;
    size_t json_bytes;
    isb_rule *rule;
} kept_rule;

struct isb_rulebook {
    const isb_tokenizer *tokenizer;
    int32_t vocab_size;
    pthread_mutex_t lock; /* of the rest */
    isb_token_index *index;
    kept_rule kept[KEPT_RULES];
    size_t n_ever_kept;
};

isb_rulebook *isb_rulebook_create(const isb_tokenizer *tokenizer, int32_t vocab_size)
{
    isb_rulebook *book = malloc(sizeof *book);
    if (book)
        *book = (isb_rulebook){tokenizer, vocab_size, .lock = PTHREAD_MUTEX_INITIALIZER};
    return book;
}

static void release(kept_rule kept)
{
    free(kept.json);
    isb_rule_destroy(kept.rule);
}

void isb_rulebook_destroy(isb_rulebook *book)
{
    if (!book)
        return;
    for (size_t i = 0; i < KEPT_RULES; i++)
        release(book->kept[i]);
    isb_token_index_destroy(book->index);
    free(book);
}

static isb_status look_up(isb_rulebook *book, isb_string json, isb_rule **out, isb_error *err)
{
    pthread_mutex_lock(&book->lock);
    isb_status status =
        book->index ? ISB_OK
                    : isb_token_index_create(book->tokenizer, book->vocab_size, &book->index, err);
    for (const kept_rule *kept = book->kept; !*out && kept < book->kept + KEPT_RULES; kept++)
        if (kept->rule && kept->json_bytes == json.n_bytes &&
            memcmp(kept->json, json.text, json.n_bytes) == 0)
            *out = isb_rule_hold(kept->rule);
    pthread_mutex_unlock(&book->lock);
    return status;
}

isb_status isb_rulebook_compile(isb_rulebook *book, isb_string json, isb_rule **out, isb_error *err)
{
    *out = NULL;
    if (!book->tokenizer)
        return isb_fail(err, ISB_INVALID,
                        "structured output needs a tokenizer, and the model has none");
    ISB_TRY(look_up(book, json, out, err));
    if (*out)
        return ISB_OK;
    ISB_TRY(isb_rule_create(book->index, json, out, err));
    char *copy = isb_duplicate(json.text, json.n_bytes);
    if (!copy)
        return ISB_OK;
    pthread_mutex_lock(&book->lock);
    kept_rule *place = &book->kept[book->n_ever_kept++ % KEPT_RULES];
    kept_rule oldest = *place;
    *place = (kept_rule){copy, json.n_bytes, isb_rule_hold(*out)};
    pthread_mutex_unlock(&book->lock);
    release(oldest);
    return ISB_OK;
}

bool isb_rulebook_made(isb_rulebook *book, const isb_rule *rule)
{
    pthread_mutex_lock(&book->lock);
    bool made = rule->index == book->index;
    pthread_mutex_unlock(&book->lock);
    return made;
}
