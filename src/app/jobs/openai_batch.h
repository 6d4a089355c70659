/* Lines of OpenAI's batch files: {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}.
 */
#ifndef ISB_APP_JOBS_OPENAI_BATCH_H
#define ISB_APP_JOBS_OPENAI_BATCH_H

#include "requests/request.h"

/* parse_request, for such a line or one of our own. */
bool parse_any_request(const request_context *context, json_t *object, parsed_request *out,
                       isb_error *err);

#endif
