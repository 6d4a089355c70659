/* Answers to /v1/responses. Each part of the answer is an output item. These give NULL if memory
 * runs out. */
#ifndef ISB_APP_OPENAI_RESPONSE_H
#define ISB_APP_OPENAI_RESPONSE_H

#include "app/openai/exchange.h"

/* Takes a stream's update in, and gives a list of the events that it makes. */
json_t *response_events(const update *news);

/* Once the last update is in. */
json_t *response_json(const exchange *asked);

/* Says that the response is complete, was cut short, or has failed. */
json_t *last_response_event(exchange *asked);

#endif
