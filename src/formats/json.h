/* JSON files as Python writes them. */
#ifndef ISB_FORMATS_JSON_H
#define ISB_FORMATS_JSON_H

#include "base/error.h"

#include <jansson.h>

/* Parses an object or an array; `name` is for messages. The caller releases it with json_decref.
 *
 * Python writes two things that Jansson refuses. Infinity, -Infinity and NaN become
 * {"__float__": "Infinity"} and so on, which is transformers' own spelling. An integer beyond 64
 * bits, such as a tokenizer's model_max_length, becomes a real. */
isb_status isb_json_parse(const char *text, size_t n_bytes, const char *name, json_t **out,
                          isb_error *err);

/* Reads `folder`/`name`, which must hold an object. An absent file is ISB_NOT_FOUND. */
isb_status isb_json_read(const char *folder, const char *name, json_t **out, isb_error *err);

/* The same, but an absent file gives an empty object. */
isb_status isb_json_read_optional(const char *folder, const char *name, json_t **out,
                                  isb_error *err);

/* A member of `object`, or NULL if it is absent or null. */
json_t *isb_json_member(const json_t *object, const char *key);

/* Whether `value` is exactly this string. */
bool isb_json_is(const json_t *value, const char *text);

#endif
