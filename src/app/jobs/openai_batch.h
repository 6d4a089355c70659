/* Lines of OpenAI's batch files: {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}.
 */
#ifndef ISB_APP_JOBS_OPENAI_BATCH_H
#define ISB_APP_JOBS_OPENAI_BATCH_H

#include "app/openai/openai.h"

/* Sets `*to` from the line's url, and translates its body. Release `out` either way. */
bool translate_batch_line(json_t *line, endpoint *to, openai_request *out, refusal *why);

/* parse_request, for such a line or one of our own. */
bool parse_any_request(const request_context *context, json_t *object, parsed_request *out,
                       isb_error *err);

#endif
