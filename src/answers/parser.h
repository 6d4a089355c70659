/* Splits a chat's answer into reasoning, content and tool calls, as isb_answer_parser describes. */
#ifndef ISB_ANSWERS_PARSER_H
#define ISB_ANSWERS_PARSER_H

#include "answers/syntax.h"
#include "json/json.h"

/* What a request expects of its answers. */
typedef struct chat_format {
    const thinking_syntax *thinking; /* NULL unless the request is a chat */
    const call_syntax *calls;        /* NULL unless it offers tools */
    json_t *tools;                   /* each name's parameters */
    bool starts_thinking;            /* the prompt has opened the thinking */
    bool has_thought;                /* or has closed it */
    bool is_structured;              /* the content follows a rule, so no call stands inside it */
    bool has_ruled_calls;            /* so one breaks only if the answer is cut */
    uint64_t prompt_hash;
} chat_format;

/* Whether the parser would read this back as a call's name. */
bool can_name_call(const call_syntax *syntax, isb_string name);

/* Keeps a reference to the format's tools. NULL if memory runs out. */
isb_answer_parser *create_answer_parser(const chat_format *format, int64_t seed,
                                        int32_t sample_index);
void destroy_answer_parser(isb_answer_parser *parser);

/* False if memory runs out. */
bool feed_answer(isb_answer_parser *parser, isb_string piece, bool is_last);

/* NULL past the last. */
const isb_answer_part *answer_part(const isb_answer_parser *parser, size_t index);

#endif
