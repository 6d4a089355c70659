/* Splitting an answer into reasoning, content and tool calls, where models stray from the rules. */
#include "answers/message.h"

#include "base/memory.h"
#include "support/test.h"

typedef struct example {
    const char *opening;  /* of the calls' syntax; NULL if no tools are offered */
    const char *thinking; /* the mark of its syntax, or "open" if the prompt opened <think> */
    const char *text;
    const char *parts; /* as R:reasoning|C:content|name(arguments)|, with ! after a broken call */
} example;

static const char tools[] =
    "{\"g\": {}, \"f\": {\"$defs\": {\"N\": {\"type\": \"integer\"}}, \"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"$ref\": \"#/$defs/N\"}, \"e\": {\"enum\": [\"1\"]}, "
    "\"o\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]}}}}";

#define QWEN "<tool_call>\n"
#define XML "<tool_call>\n<function="
#define LLAMA ""
#define LFM "<|tool_call_start|>["
#define CLOSE "\n</tool_call>"
#define PLAIN_CALL QWEN "{\"name\": \"f\"}" CLOSE
#define NUMBERS "{\"x\": 0.10, \"n\": 123456789012345678901}"
#define MISNAMED QWEN "{\"name\": \"f\", \"parameters\": {\"x\": 1}}" CLOSE
#define QUOTED_TAG "{\"s\": \"\\\"</tool_call>\\\\\"}"
#define LONG_START "{\"s\": \"more than is held back, by far"
#define LONG_CALL QWEN "{\"name\": \"f\", \"arguments\": " LONG_START
#define ARGUMENT(key, value) "\n<parameter=" key ">\n" value "\n</parameter>"
#define XML_CLOSE "\n</function>" CLOSE
#define DEEPSEEK "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALL(arguments) \
    "<｜tool▁call▁begin｜>f<｜tool▁sep｜>" arguments "<｜tool▁call▁end｜>"
#define HARMONY "<|channel|>"
#define ANALYSIS "<|channel|>analysis<|message|>hm <|end|><|start|>assistant"

static const example examples[] = {
    {NULL, "", " plain < text\n", "C: plain < text\n|"},
    {NULL, "", "\n<think>\n a\n\nb \n</think>\n\n c <think> ", "R:a\n\nb|C:c <think> |"},
    {NULL, "open", "so</think>yes", "R:so|C:yes|"},
    {NULL, "", "no</think>", "C:no</think>|"},
    {NULL, "", PLAIN_CALL, "C:" PLAIN_CALL "|"},
    {NULL, "[/THINK]", "[THINK]a[/THINK]b", "R:a|C:b|"},
    {QWEN, "", "<think>cut off </thi", "R:cut off </thi|"},
    {QWEN, "", " <thin", "C: <thin|"},
    {QWEN, "", "<think>" PLAIN_CALL "</think>", "R:" PLAIN_CALL "|"},
    {QWEN, "",
     "Look:\n" QWEN "{\"name\": \"f\", \"arguments\": " NUMBERS "}" CLOSE "\n" QWEN
     "{ \"arguments\" : " QUOTED_TAG " , \"name\" : \"g\" }" CLOSE "\n",
     "C:Look:|f(" NUMBERS ")|g(" QUOTED_TAG ")|"},
    {QWEN, "",
     QWEN "{\"name\": \"f\", \"id\": 7}" CLOSE QWEN
          "{\"name\": \"g\", \"arguments\": \"{\\\"a\\\":1}\"}" CLOSE,
     "f({})|g({\"a\": 1})|"},
    {QWEN, "", "a " QWEN "no json" CLOSE " b " PLAIN_CALL, "C:a " QWEN "no json" CLOSE " b|f({})|"},
    {QWEN, "", "a " QWEN "{\"name\": 3}" CLOSE " ", "C:a " QWEN "{\"name\": 3}" CLOSE " |"},
    {QWEN, "", "a " QWEN "{\"name\": \"f\"}\n", "C:a|f({})|"},
    {QWEN, "", QWEN "{\"name\": \"g\"}\n" QWEN "{\"name\": \"f\"}</tool", "g({})|f({})|"},
    {QWEN, "", MISNAMED, "C:" MISNAMED "|"},
    {QWEN, "", "A <tool_call> \"tag: " PLAIN_CALL, "C:A <tool_call> \"tag:|f({})|"},
    {QWEN, "", "a <tool_call>{\"name\": \"f\\", "C:a <tool_call>{\"name\": \"f\\|"},
    {QWEN, "", LONG_CALL, "f(" LONG_START "\"])!|C:" LONG_CALL "|"},
    {QWEN, "", LONG_CALL "[\\\"\", \"x\": [[1], [2, 3 4",
     "f(" LONG_START "[\\\"\", \"x\": [[1], [2, 3]]])!|C:" LONG_CALL
     "[\\\"\", \"x\": [[1], [2, 3 4|"},
    {QWEN, "", LONG_CALL CLOSE PLAIN_CALL, "f(" LONG_START "\"])!|C:" LONG_CALL CLOSE "|f({})|"},
    {QWEN, "", QWEN "{\"name\":\"f\",\"arguments\":{\"n\":\"12\",\"s\":1.50,\"o\":\"null\"}}",
     "f({\"n\": 12, \"s\": \"1.50\", \"o\": \"null\"})|"},
    {XML, "",
     XML "f>" ARGUMENT("s", "1") ARGUMENT("n", " 2 ") ARGUMENT("e", "1") ARGUMENT("o", "None")
         ARGUMENT("x", "('\\x41', 2,)") XML_CLOSE,
     "f({\"s\": \"1\", \"n\": 2, \"e\": \"1\", \"o\": null, \"x\": [\"\\u0041\", 2]})|"},
    {XML, "", "<tool_call><function=f><parameter=n>many</parameter></function>",
     "f({\"n\": \"many\"})|"},
    {XML, "", XML "f>" ARGUMENT("n", "2"), "C:" XML "f>" ARGUMENT("n", "2") "|"},
    {XML, "", XML "f><parameter=n>2" XML_CLOSE XML "f>" ARGUMENT("n", "3") XML_CLOSE,
     "C:" XML "f><parameter=n>2" XML_CLOSE "|f({\"n\": 3})|"},
    {LLAMA, "", "{\"name\": \"f\", \"parameters\": {}}; {\"name\": \"g\", \"parameters\": {}}",
     "f({})|g({})|"},
    {LLAMA, "", "{\"name\": \"Ann\", \"age\": 3}", "C:{\"name\": \"Ann\", \"age\": 3}|"},
    {LLAMA, "", "As {\"name\": \"f\", \"parameters\": {}}",
     "C:As {\"name\": \"f\", \"parameters\": {}}|"},
    {LFM, "", LFM "f(n=), g(a=\"\\n\", b=[None])]<|tool_call_end|> Done",
     "C:" LFM "f(n=)|g({\"a\": \"\\n\", \"b\": [null]})|C:Done|"},
    {DEEPSEEK, "", DEEPSEEK DEEPSEEK_CALL("{,}") DEEPSEEK_CALL("{}") "<｜tool▁calls▁end｜>",
     "C:" DEEPSEEK DEEPSEEK_CALL("{,}") "|f({})|"},
    {NULL, HARMONY, ANALYSIS "<|channel|>final<|message|>Yes. <|end|>", "R:hm|C:Yes.|"},
    {NULL, HARMONY, ANALYSIS "<|channel|>fin", "R:hm|"},
    {NULL, HARMONY, " to go on", "C: to go on|"},
    {"", HARMONY,
     ANALYSIS "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
              "to=functions.f <|constrain|>json<|message|>{\"n\":1}",
     "R:hm|C:Wait.|f({\"n\": 1})|"},
};

static isb_answer_parser *parser_for(const example *one)
{
    chat_format format = {find_thinking_syntax(one->thinking),
                          .starts_thinking = strcmp(one->thinking, "open") == 0};
    if (one->opening) {
        format.calls = call_syntaxes;
        while (strcmp(opening_of(format.calls), one->opening) != 0)
            format.calls++;
        if (format.thinking->channel_calls)
            format.calls = format.thinking->channel_calls;
        assert_int_equal(
            isb_json_load(isb_string_of(tools), (isb_json_rules){0}, &format.tools, NULL), ISB_OK);
    }
    isb_answer_parser *parser = create_answer_parser(&format, 0, 0);
    json_decref(format.tools);
    return parser;
}

/* The first piece has `n_first` bytes, and the others `n_later`. */
static void check(const example *one, size_t n_first, size_t n_later)
{
    isb_answer_parser *parser = parser_for(one);
    size_t n_left = strlen(one->text);
    for (size_t n = n_first;; n_left -= n, n = n_later) {
        bool is_last = n > n_left;
        isb_string piece = {one->text + strlen(one->text) - n_left, is_last ? n_left : n};
        assert_true(feed_answer(parser, piece, is_last));
        if (is_last)
            break;
    }
    char parts[512] = "";
    const isb_answer_part *part = NULL;
    for (size_t i = 0; (part = answer_part(parser, i)); i++) {
        char *end = parts + strlen(parts);
        if (part->name)
            sprintf(end, "%s(%s)%s|", part->name, part->text.text,
                    part->state == ISB_PART_WHOLE ? "" : "!");
        else
            sprintf(end, "%c:%s|", part->kind == ISB_PART_CONTENT ? 'C' : 'R', part->text.text);
    }
    destroy_answer_parser(parser);
    assert_string_equal(parts, one->parts);
}

static void the_parts_are_right_wherever_the_text_is_cut(void **state)
{
    (void)state;
    for (const example *one = examples; one < examples + ISB_COUNT(examples); one++) {
        check(one, 1, 1);
        for (size_t cut = 0; cut <= strlen(one->text) + 1; cut++)
            check(one, cut, SIZE_MAX);
    }
}

static void an_unstreamed_message_has_no_broken_call(void **state)
{
    (void)state;
    isb_answer_parser *parser = parser_for(&(example){QWEN, .thinking = ""});
    assert_true(feed_answer(parser, isb_string_of(LONG_CALL CLOSE PLAIN_CALL), true));
    for (int is_streamed = 0; is_streamed < 2; is_streamed++) {
        answer_progress told = {0};
        json_t *message = message_news(parser, &told, is_streamed);
        assert_int_equal(json_array_size(json_object_get(message, "tool_calls")), 1 + is_streamed);
        assert_int_equal(told.n_whole_calls, 1);
        json_decref(message);
    }
    destroy_answer_parser(parser);
}

static void calls_are_not_looked_for_after_256_broken_ones(void **state)
{
    (void)state;
    for (int n_broken = 255; n_broken <= 256; n_broken++) {
        isb_answer_parser *parser = parser_for(&(example){QWEN, .thinking = ""});
        for (int i = 0; i < n_broken; i++)
            assert_true(feed_answer(parser, isb_string_of(QWEN "?"), false));
        assert_true(feed_answer(parser, isb_string_of(PLAIN_CALL), true));
        assert_int_equal(answer_part(parser, 1) != NULL, n_broken == 255);
        destroy_answer_parser(parser);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_parts_are_right_wherever_the_text_is_cut),
        cmocka_unit_test(an_unstreamed_message_has_no_broken_call),
        cmocka_unit_test(calls_are_not_looked_for_after_256_broken_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
