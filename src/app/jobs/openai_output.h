/* Answers to the lines of an OpenAI batch in OpenAI's own format, whose bodies are the server's.
 *
 * A line that is computed again must have the same bytes. So its ids are hashes, and `created` and
 * `cached_tokens` are 0. */
#ifndef ISB_APP_JOBS_OPENAI_OUTPUT_H
#define ISB_APP_JOBS_OPENAI_OUTPUT_H

#include "app/openai/exchange.h"

typedef struct openai_line {
    exchange api; /* first, so that a choice leads here */
    void *user;
    uint32_t unique[3];
    size_t n_running;
    size_t first_failed; /* of its choices, whose failure is then the line's */
} openai_line;

/* `object` is NULL if it could not be read, for `cause`. A line that is refused has its refusal,
 * and this is NULL only if memory runs out. */
openai_line *read_openai_line(const served_model *model, json_t *object, const isb_error *cause);
void destroy_openai_line(openai_line *line);

/* Its prompts with no seed of their own take those that `earlier`, its earlier answer, reports. */
void take_earlier_seeds(openai_line *line, isb_string earlier);

/* Submits its choices, unless it is refused. Its ids come from the two numbers. */
void start_openai_line(openai_line *line, isb_engine *engine, uint64_t index, uint64_t hash);

/* Gives the result's line, if this was the last that it waited for. */
openai_line *take_openai_result(isb_engine *engine, const isb_result *result);

/* Once none of its choices is running. `message` is for a refusal. NULL if memory runs out. */
json_t *openai_line_json(const openai_line *line, json_t *custom_id, const char *message);

/* The body in the text of such a line, or {NULL, 0}. */
isb_string find_openai_body(isb_string text);

#endif
