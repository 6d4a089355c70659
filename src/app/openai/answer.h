/* Answers as OpenAI's objects. A whole choice is made as a streamed one with a single update, so
 * the two cannot differ. Each is NULL if memory runs out. */
#ifndef ISB_APP_OPENAI_ANSWER_H
#define ISB_APP_OPENAI_ANSWER_H

#include "app/openai/exchange.h"

/* Counts the update's tokens in its exchange, and parses a chat's text. False if memory runs out.
 */
bool take_update(const update *news);

/* Takes the update in too. */
json_t *choice_json(const update *news);

/* Takes over `choices`, a list. */
json_t *answer_json(const exchange *asked, json_t *choices, bool with_usage);

/* For an answer that is not streamed: each choice's one update, and then the whole. */
bool keep_choice(const update *news);
json_t *whole_answer_json(const exchange *asked);

size_t count_prompt_tokens(const exchange *asked);

#endif
