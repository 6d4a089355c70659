/* Follows tokens through rules, for masks.py and for the tests. Usage: follow-rules FOLDER
 *
 * Each line of input is {"rule": FORMAT, "texts": [[TOKEN, ...], ...], "masks": false}. Each line
 * of output has the rule's `error`, or for each text whether it is `accepted` and how many tokens
 * were `allowed`. Times are of the thread's CPU. With "masks", it gives each text's last mask in
 * hex. */
#include "grammar/matcher.h"
#include "text/tokenizer.h"
#include "json/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static json_int_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static json_t *hex_of(const uint32_t *mask, size_t n_words)
{
    isb_buffer text = {0};
    for (size_t i = n_words; i-- > 0;) {
        char word[9];
        isb_buffer_append(&text, word, (size_t)snprintf(word, sizeof word, "%08x", mask[i]));
    }
    json_t *hex = json_string(text.bytes);
    free(text.bytes);
    return hex;
}

static json_t *follow(const isb_rule *rule, const json_t *tokens, bool shows_mask)
{
    isb_error err;
    isb_matcher *matcher = NULL;
    json_t *times = json_array();
    json_int_t start = now_ns();
    if (isb_matcher_create(rule, &matcher, &err) != ISB_OK)
        exit(1);
    size_t n_allowed = 0;
    for (bool goes_on = true; goes_on && n_allowed < json_array_size(tokens); start = now_ns()) {
        int32_t token = (int32_t)json_integer_value(json_array_get(tokens, n_allowed));
        goes_on = isb_has_bit(isb_matcher_mask(matcher), (uint32_t)token);
        if (goes_on)
            isb_matcher_take(matcher, token);
        n_allowed += goes_on;
        json_array_append_new(times, json_integer(now_ns() - start));
    }
    bool accepted = n_allowed == json_array_size(tokens) && isb_matcher_is_satisfied(matcher);
    json_t *mask = shows_mask ? hex_of(isb_matcher_mask(matcher), rule->index->n_words) : NULL;
    json_t *outcome = json_pack("{sbsIsoso*ss*}", "accepted", accepted, "allowed",
                                (json_int_t)n_allowed, "ns", times, "mask", mask, "error",
                                isb_matcher_status(matcher, &err) ? err.message : NULL);
    isb_matcher_destroy(matcher);
    return outcome;
}

static json_t *answer(const isb_token_index *index, isb_string line)
{
    isb_error err;
    json_t *asked = NULL;
    isb_rule *rule = NULL;
    json_int_t start = now_ns();
    isb_status status = isb_rule_create(index, isb_json_member_text(line, "rule"), &rule, &err);
    json_int_t compile_ns = now_ns() - start;
    if (status == ISB_OK)
        status = isb_json_load(line, (isb_json_rules){.from_user = true}, &asked, &err);
    json_t *outcomes = json_array();
    const json_t *texts = json_object_get(asked, "texts");
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(outcomes, follow(rule, json_array_get(texts, i),
                                               json_is_true(json_object_get(asked, "masks"))));
    json_decref(asked);
    isb_rule_destroy(rule);
    return json_pack("{ss*sIso}", "error", status ? err.message : NULL, "ns", compile_ns, "texts",
                     outcomes);
}

int main(int argc, char **argv)
{
    isb_error err = {ISB_INVALID, "give a tokenizer's folder"};
    isb_tokenizer *tokenizer = NULL;
    isb_token_index *index = NULL;
    bool failed = argc != 2 || isb_tokenizer_open(argv[1], &tokenizer, &err) ||
                  isb_token_index_create(tokenizer, isb_tokenizer_size(tokenizer), &index, &err);
    char *line = NULL;
    size_t room = 0;
    for (ssize_t n_bytes; !failed && (n_bytes = getline(&line, &room, stdin)) > 0;) {
        json_t *reply = answer(index, (isb_string){line, (size_t)n_bytes});
        char *text = isb_json_write(reply, 0, NULL);
        puts(text ? text : "null");
        fflush(stdout);
        free(text);
        json_decref(reply);
    }
    if (failed)
        fprintf(stderr, "%s\n", err.message);
    free(line);
    isb_token_index_destroy(index);
    isb_tokenizer_destroy(tokenizer);
    return failed;
}
