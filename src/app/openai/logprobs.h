/* An update's log-probabilities in OpenAI's two forms and vLLM's. Each is NULL if memory runs out.
 */
#ifndef ISB_APP_OPENAI_LOGPROBS_H
#define ISB_APP_OPENAI_LOGPROBS_H

#include "app/openai/exchange.h"

json_t *chat_logprobs_json(const update *news);

/* `echoed` is NULL, or the prompt's text, whose tokens then come first. */
json_t *completion_logprobs_json(const update *news, const json_t *echoed);

/* vLLM's prompt_logprobs. */
json_t *prompt_logprobs_json(const update *news);

#endif
