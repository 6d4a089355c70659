/* What a job's output was made from. Journals store all this, and old ones must stay valid. */
#ifndef ISB_APP_JOBS_ORIGIN_H
#define ISB_APP_JOBS_ORIGIN_H

#include "app/jobs/loaded.h"

/* The command, the model, the settings and, if it is a file, the input. NULL on failure. */
json_t *describe_origin(const job_options *flags, const input *source, const loaded_model *loaded,
                        isb_error *err);

/* Whether a release began it that made other prompts of some requests, or other text of some ids.
 */
bool has_older_reading(const json_t *origin);

/* Says what differs, if anything does. */
bool is_same_origin(json_t *earlier, json_t *now, isb_error *err);

typedef struct request_hashes {
    uint64_t as_given;   /* which is what a request gets that could not be encoded */
    uint64_t as_encoded; /* with its tokens */
} request_hashes;

/* `object` may be NULL. False without memory. */
bool hash_request(const input_request *given, const isb_request *request, request_hashes *out);

#endif
