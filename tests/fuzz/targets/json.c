/* The input is JSON text. Jansson is the reference for what is valid, and for the bytes written. */
#include "harness.h"

#include "json/json.h"

#include <stdlib.h>

static void compare_with_jansson(isb_string text, const json_t *ours)
{
    json_error_t cause;
    json_t *theirs = json_loadb(text.text, text.n_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &cause);
    /* Jansson takes a zero byte after a number or a word for nothing. */
    bool differs = memchr(text.text, 0, text.n_bytes) ||
                   (!theirs && json_error_code(&cause) == json_error_null_byte_in_key) ||
                   (!theirs && json_error_code(&cause) == json_error_stack_overflow);
    require(differs || !theirs == !ours);
    const size_t flags[][2] = {
        {0, JSON_COMPACT},
        {ISB_JSON_SPACED | ISB_JSON_ASCII | ISB_JSON_SORTED, JSON_ENSURE_ASCII | JSON_SORT_KEYS},
    };
    for (size_t i = 0; theirs && ours && i < 2; i++) {
        char *expected = json_dumps(theirs, flags[i][1] | JSON_ENCODE_ANY);
        char *written = isb_json_write(ours, (unsigned)flags[i][0], NULL);
        require(strcmp(expected, written) == 0);
        free(expected);
        free(written);
    }
    json_decref(theirs);
}

static void read_back(const json_t *value)
{
    json_t *again = NULL;
    char *text = isb_json_write(value, 0, NULL);
    require(!isb_json_load(isb_string_of(text), (isb_json_rules){.from_user = true}, &again, NULL));
    require(json_equal(value, again));
    json_decref(again);
    free(text);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string text = {data, n_bytes};
    isb_error err;
    json_t *value = NULL;
    (void)accepted(isb_json_load(text, (isb_json_rules){0}, &value, &err), &err);
    compare_with_jansson(text, value);
    json_decref(value);

    (void)accepted(isb_json_load(text, (isb_json_rules){.python_numbers = true}, &value, &err),
                   &err);
    json_decref(value);

    isb_json_rules rules = {.unique_keys = true, .from_user = true};
    isb_string id = isb_json_member_text(text, "id");
    if (accepted(isb_json_load(text, rules, &value, &err), &err)) {
        read_back(value);
        json_t *found = NULL;
        (void)isb_json_load(id, rules, &found, NULL);
        require(found ? json_equal(found, json_object_get(value, "id"))
                      : !json_object_get(value, "id"));
        json_decref(found);
    }
    json_decref(value);
    return 0;
}
