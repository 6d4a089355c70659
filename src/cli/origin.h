/* What a job's output was made from. Journals store all this, and old ones must stay valid. */
#ifndef ISB_CLI_ORIGIN_H
#define ISB_CLI_ORIGIN_H

#include "loaded.h"

/* The command, the model, the settings and, if it is a file, the input. NULL on failure. */
json_t *describe_origin(const options *flags, const input *source, const loaded_model *loaded,
                        isb_error *err);

/* Says what differs, if anything does. */
bool is_same_origin(json_t *earlier, json_t *now, isb_error *err);

/* Of a request as it was given, which may be NULL, and as it was encoded. False without memory. */
bool hash_request(const json_t *object, const isb_request *request, uint64_t *hash);

#endif
