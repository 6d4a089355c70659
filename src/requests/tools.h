/* A chat's tools, and what its answers will look like. */
#ifndef ISB_REQUESTS_TOOLS_H
#define ISB_REQUESTS_TOOLS_H

#include "requests/request.h"

/* A tool's name, description and parameters, with or without OpenAI's wrapper. */
static inline json_t *function_of(json_t *tool)
{
    json_t *function = isb_json_member(tool, "function");
    return function ? function : tool;
}

/* NULL unless it has one that is a string. */
const json_t *tool_name(json_t *tool);

/* These read checked settings. The tools are NULL if there are none, or tool_choice is "none". */
json_t *offered_tools(const json_t *settings);
bool must_call(const json_t *settings);
bool may_call(const json_t *settings, const json_t *name);

bool check_tool_choice(const json_t *settings, isb_error *err);

/* Before the prompt is rendered: finds the syntax, and gives the messages to render. They describe
 * the tools if the template does not. */
bool prepare_chat(const isb_tokenizer *tokenizer, json_t *messages, parsed_request *out,
                  json_t **rendered, isb_error *err);

/* After it: sees how the prompt ends, and keeps the syntax's tags in the answer's text. */
bool expect_answers(const isb_tokenizer *tokenizer, parsed_request *out, isb_error *err);

#endif
