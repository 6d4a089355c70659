/* JSON files as Python writes them. */
#ifndef ISB_FORMATS_JSON_H
#define ISB_FORMATS_JSON_H

#include "base/error.h"
#include "json/json.h"

/* Parses an object or an array, with isb_json_rules.python_numbers; `name` is for messages. The
 * caller releases it with json_decref. */
isb_status isb_json_parse(const char *text, size_t n_bytes, const char *name, json_t **out,
                          isb_error *err);

/* Reads `folder`/`name`, which must hold an object. An absent file is ISB_NOT_FOUND. */
isb_status isb_json_read(const char *folder, const char *name, json_t **out, isb_error *err);

/* The same, but an absent file gives an empty object. */
isb_status isb_json_read_optional(const char *folder, const char *name, json_t **out,
                                  isb_error *err);

#endif
