/* From structured_outputs or response_format to a rule. A format is as in docs/structured.md. */
#ifndef ISB_REQUESTS_RULE_H
#define ISB_REQUESTS_RULE_H

#include "requests/request.h"

bool is_rule_key(const char *name);

/* For a value of either key. Its schema or pattern is checked only when it is compiled. */
bool check_rule_key(const char *name, json_t *value, isb_error *err);

/* Whether checked settings ask for structured output. */
bool asks_for_rule(const json_t *settings);

/* The format that they ask for, to release. NULL if there is none, or if memory runs out. */
json_t *answer_format(const json_t *settings);

/* Parts of a format. Each takes over those that it is given, and is NULL if memory runs out. */
json_t *text_format(const char *text);
json_t *regex_format(const char *pattern);
json_t *optional_format(json_t *format);
json_t *both_formats(json_t *first, json_t *second);

/* Takes over `format`, and puts before it any header that a chat's content needs. */
json_t *as_content(const parsed_request *parsed, json_t *format);

/* Takes over `format`, and puts before it the thinking that a chat's prompt allows or has begun. */
json_t *after_thinking(const request_context *context, const parsed_request *parsed,
                       json_t *format);

/* Compiles `format`, in place of any earlier rule. NULL is taken to mean that memory ran out. */
bool set_rule(const request_context *context, parsed_request *parsed, const json_t *format,
              isb_error *err);

/* Compiles its rule again, if it has one, for a model that was opened anew. */
bool renew_rule(const request_context *context, parsed_request *parsed, isb_error *err);

/* Whether a chat's tool calls need a rule, which then covers the rest of the answer too. */
bool asks_for_tool_rule(const parsed_request *parsed);
bool read_tool_rule(const request_context *context, parsed_request *parsed, isb_error *err);

/* Sets the rule that the settings ask for, once the prompt has been read. */
bool read_rule(const request_context *context, bool is_chat, parsed_request *parsed,
               isb_error *err);

#endif
