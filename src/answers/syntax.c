#include "answers/syntax.h"

#include <string.h>

static const argument_syntax json = {JSON_VALUES, "{", "", ": ", "", ", ", "}", NULL, false};
static const argument_syntax gemma = {LOOSE_VALUES, "{", "", ":", "", ",", "}", "<|\"|>", false};
static const argument_syntax python = {LOOSE_VALUES, "(", "", "=", "", ", ", ")", NULL, false};
static const argument_syntax raw_python = {LOOSE_VALUES, "(", "", "=", "", ", ", ")", "'", true};

#define TAGGED(before_key, before_value, after_value, close)                           \
    {                                                                                  \
        BARE_VALUES, "", before_key, before_value, after_value, "", close, NULL, false \
    }
static const argument_syntax qwen_xml =
    TAGGED("\n<parameter=", ">\n", "\n</parameter>", "\n</function>");
static const argument_syntax glm_lines =
    TAGGED("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>");
static const argument_syntax glm =
    TAGGED("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>");

/* Each row: open_all, open, after_name, close, between, close_all. */
const call_syntax call_syntaxes[] = {
    /* Qwen 2.5 and 3, Hermes, Granite 4, SmolLM3 */
    {"", "<tool_call>\n", "", "\n</tool_call>", "\n", "", &json, .arguments_key = "arguments"},
    /* Qwen3-Coder, Qwen 3.5, Nemotron 3 */
    {"", "<tool_call>\n<function=", ">", "\n</tool_call>", "\n", "", .arguments = &qwen_xml},
    /* GLM 4.5, then 4.7 */
    {"", "<tool_call>", "", "", "\n", "", .arguments = &glm_lines},
    {"", "<tool_call>", "", "", "", "", .arguments = &glm},
    /* Gemma 4 */
    {"", "<|tool_call>call:", "", "<tool_call|>", "", "", &gemma, .end_token = "<|tool_response>"},
    /* Mistral: Nemo, Small 3.2, Ministral 3 */
    {"[TOOL_CALLS][", "", "", "", ", ", "]", &json, "arguments", .has_short_ids = true},
    {"", "[TOOL_CALLS]", "[CALL_ID]" ANY_WORD "[ARGS]", "", "", "", &json, .has_short_ids = true},
    {"", "[TOOL_CALLS]", "[ARGS]", "", "", "", &json, .has_short_ids = true},
    /* Nemotron Nano 2 */
    {"<TOOLCALL>[", "", "", "", ", ", "]</TOOLCALL>", &json, .arguments_key = "arguments"},
    /* DeepSeek V3.1, then V3 and R1 */
    {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "",
     "<｜tool▁calls▁end｜>", .arguments = &json},
    {"<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n",
     "\n```<｜tool▁call▁end｜>", "\n", "<｜tool▁calls▁end｜>", .arguments = &json},
    /* Kimi K2 */
    {"<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.",
     ":" ANY_WORD "<|tool_call_argument_begin|>", "<|tool_call_end|>", "",
     "<|tool_calls_section_end|>", .arguments = &json},
    /* LFM2, whose templates differ in whether they escape strings */
    {"<|tool_call_start|>[", "", "", "", ", ", "]<|tool_call_end|>", .arguments = &python},
    {"<|tool_call_start|>[", "", "", "", ", ", "]<|tool_call_end|>", .arguments = &raw_python},
    /* Llama 3 */
    {"", "", "", "", "; ", "", &json, "parameters", .is_single = true},
    {.arguments = NULL},
};

/* gpt-oss names a call's recipient on either side of its channel. */
static const call_syntax harmony_recipient_first = {
    "", " to=functions.",  HARMONY_CHANNEL "commentary json" HARMONY_MESSAGE, "", "",
    "", .arguments = &json};
static const call_syntax harmony_calls = {"",
                                          HARMONY_CHANNEL "commentary to=functions.",
                                          " <|constrain|>json" HARMONY_MESSAGE,
                                          "",
                                          "",
                                          "",
                                          .arguments = &json,
                                          .end_token = "<|call|>",
                                          .other_form = &harmony_recipient_first,
                                          .is_single = true};

static const thinking_syntax thinking_syntaxes[] = {
    {HARMONY_CHANNEL, HARMONY_CHANNEL "analysis" HARMONY_MESSAGE, HARMONY_END HARMONY_TURN,
     &harmony_calls},
    {"<channel|>", "<|channel>thought", "<channel|>", NULL},
    {"[/THINK]", "[THINK]", "[/THINK]", NULL},
    {"", "<think>", "</think>", NULL},
};

const thinking_syntax *find_thinking_syntax(const char *source)
{
    const thinking_syntax *one = thinking_syntaxes;
    while (!strstr(source, one->mark))
        one++;
    return one;
}
