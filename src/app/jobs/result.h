/* Results as JSON objects. Each is NULL only if memory runs out, and takes a reference to `id`. */
#ifndef ISB_APP_JOBS_RESULT_H
#define ISB_APP_JOBS_RESULT_H

#include "answers/parser.h"
#include "requests/failure.h"

#include <jansson.h>

/* The two counts are as in isb_parsed_request. */
json_t *generation_json(json_t *id, const isb_result *result, int32_t n_completion_top,
                        int32_t n_prompt_top, const char *fingerprint);

/* Takes over `object`, a generation, and adds a chat's parts unless its text is all content. */
json_t *put_parts(json_t *object, const isb_result *result, const chat_format *format,
                  int32_t sample_index);

/* `n_prompt_tokens` leaves out the completion. */
json_t *score_json(json_t *id, const isb_result *result, size_t n_prompt_tokens,
                   const char *fingerprint);

json_t *tokens_json(json_t *id, const isb_tokenizer *tokenizer, const int32_t *ids, size_t n_ids);

/* Takes over `result`. `date` is empty if no chat template asked for it. */
json_t *put_date(json_t *result, const char *date);

json_t *error_json(json_t *id, const char *message);

#endif
