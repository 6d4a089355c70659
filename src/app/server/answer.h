/* Answers as OpenAI's objects. A whole choice is made as a streamed one with a single update, so
 * the two cannot differ. Each is NULL if memory runs out. */
#ifndef ISB_APP_SERVER_ANSWER_H
#define ISB_APP_SERVER_ANSWER_H

#include "app/server/call.h"

/* Counts the update's tokens in its call, and parses a chat's text. False if memory runs out. */
bool take_update(const update *news);

/* Takes the update in too. */
json_t *choice_json(const update *news);

/* Takes over `choices`, a list. */
json_t *answer_json(const call *asked, json_t *choices, bool with_usage);

size_t count_prompt_tokens(const call *asked);

#endif
