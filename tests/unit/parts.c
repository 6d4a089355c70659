/* The server's splitting of an answer into thinking, content and tool calls. */
#include "app/openai/parts.h"

#undef fail /* cmocka has its own */
#include "support/test.h"

#include <string.h>

typedef struct example {
    const char *prompt_end, *text;
    bool finds_calls;
    const char *thinking, *content, *calls; /* calls as name(arguments), one after another */
} example;

#define OPEN "<tool_call>\n"
#define CLOSE "\n</tool_call>"
#define PLAIN_CALL OPEN "{\"name\": \"f\"}" CLOSE
#define NUMBERS "{\"x\": 0.10, \"n\": 123456789012345678901}"
#define MISNAMED OPEN "{\"name\": \"f\", \"parameters\": {\"x\": 1}}" CLOSE
#define QUOTED_TAG "{\"s\": \"\\\"</tool_call>\\\\\"}"

static const example examples[] = {
    {"", " plain < text\n", false, "", " plain < text\n", ""},
    {"", "\n<think>\n a\n\nb \n</think>\n\n c <think> ", false, "a\n\nb", "c <think> ", ""},
    {"assistant\n<think>\n", "so</think>yes", false, "so", "yes", ""},
    {"<think>\n\n</think>\n\n", "no</think>", false, "", "no</think>", ""},
    {"", "<think>cut off </thi", true, "cut off </thi", "", ""},
    {"", " <thin", true, "", " <thin", ""},
    {"", PLAIN_CALL, false, "", PLAIN_CALL, ""},
    {"", "<think>" PLAIN_CALL "</think>", true, PLAIN_CALL, "", ""},
    {"",
     "Look:\n" OPEN "{\"name\": \"f\", \"arguments\": " NUMBERS "}" CLOSE "\n" OPEN
     "{ \"arguments\" : " QUOTED_TAG " , \"name\" : \"g\" }" CLOSE "\n",
     true, "", "Look:", "f(" NUMBERS ")g(" QUOTED_TAG ")"},
    {"",
     OPEN "{\"name\": \"f\", \"id\": 7}" CLOSE OPEN
          "{\"name\": \"g\", \"arguments\": \"{}\"}" CLOSE,
     true, "", "", "f({})g({})"},
    {"", "a " OPEN "no json" CLOSE " b " PLAIN_CALL, true, "", "a " OPEN "no json" CLOSE " b",
     "f({})"},
    {"", "a " OPEN "{\"name\": 3}" CLOSE " ", true, "", "a " OPEN "{\"name\": 3}" CLOSE " ", ""},
    {"", "a " OPEN "{\"name\": \"f\"}\n", true, "", "a", "f({})"},
    {"", OPEN "{\"name\": \"g\"}\n" OPEN "{\"name\": \"f\"}</tool", true, "", "", "g({})f({})"},
    {"", MISNAMED, true, "", MISNAMED, ""},
    {"", OPEN "oops " PLAIN_CALL, true, "", OPEN "oops", "f({})"},
    {"", "a <tool_call>{\"name\": \"f\\", true, "", "a <tool_call>{\"name\": \"f\\", ""},
};

static void add(char *to, const char *text, size_t n_bytes)
{
    sprintf(to + strlen(to), "%.*s", (int)n_bytes, n_bytes ? text : "");
}

/* The first piece has `n_first` bytes, and the others `n_later`. */
static void check(const example *one, size_t n_first, size_t n_later)
{
    char thinking[512] = "";
    char content[512] = "";
    char calls[512] = "";
    part_splitter splitter =
        start_parts((isb_string){one->prompt_end, strlen(one->prompt_end)}, one->finds_calls);
    size_t n_left = strlen(one->text);
    for (size_t n = n_first;; n_left -= n, n = n_later) {
        bool is_last = n > n_left;
        isb_string piece = {one->text + strlen(one->text) - n_left, is_last ? n_left : n};
        assert_true(split_parts(&splitter, piece, is_last));
        add(thinking, splitter.thinking.data, splitter.thinking.n);
        add(content, splitter.content.data, splitter.content.n);
        for (size_t i = 0; i < json_array_size(splitter.calls); i++) {
            const json_t *call = json_array_get(splitter.calls, i);
            sprintf(calls + strlen(calls), "%s(%s)",
                    json_string_value(json_object_get(call, "name")),
                    json_string_value(json_object_get(call, "arguments")));
        }
        if (is_last)
            break;
    }
    release_parts(&splitter);
    assert_string_equal(thinking, one->thinking);
    assert_string_equal(content, one->content);
    assert_string_equal(calls, one->calls);
}

static void the_parts_are_right_wherever_the_text_is_cut(void **state)
{
    (void)state;
    for (const example *one = examples; one < examples + COUNT(examples); one++) {
        check(one, 1, 1);
        for (size_t cut = 0; cut <= strlen(one->text) + 1; cut++)
            check(one, cut, SIZE_MAX);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_parts_are_right_wherever_the_text_is_cut)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
