/* From a request's prompt or messages, and its completion, to token ids. */
#ifndef ISB_REQUESTS_PROMPT_H
#define ISB_REQUESTS_PROMPT_H

#include "requests/request.h"

/* `out` holds the request's checked settings. */
bool read_prompt_tokens(const request_context *context, const json_t *object, parsed_request *out,
                        isb_error *err);

/* Appends the list of ids under `key`, if there is one. */
bool append_listed(int32_t **ids, size_t *n_ids, const json_t *object, const char *key,
                   isb_error *err);

#endif
