/* An answer's parts as the members of an OpenAI message. */
#ifndef ISB_ANSWERS_MESSAGE_H
#define ISB_ANSWERS_MESSAGE_H

#include "answers/parser.h"

/* How much of an answer has been told. Starts zeroed. */
typedef struct answer_progress {
    size_t part, n_bytes; /* the first part that may yet change, and how much of it */
    size_t n_calls, n_whole_calls;
} answer_progress;

/* What is new since `progress`: content, reasoning_content and tool_calls, each only if there is
 * some. A stream's calls come in pieces with an `index`; otherwise broken ones are left out. NULL
 * if memory runs out. */
json_t *message_news(const isb_answer_parser *parser, answer_progress *progress, bool is_streamed);

#endif
