/* JSON text to and from Jansson's values.
 *
 * Jansson's own parser and writer are not used. Version 2.14 drops bytes and overruns the heap when
 * memory runs out, cannot bound what a text costs, and refuses some valid JSON. */
#ifndef ISB_JSON_JSON_H
#define ISB_JSON_JSON_H

#include <isobatch/isobatch.h>
#include <jansson.h>
#include <string.h>

enum {
    ISB_JSON_MAX_DEPTH = 2048,
};

typedef struct isb_json_rules {
    int max_depth;    /* of lists and objects; 0 is ISB_JSON_MAX_DEPTH */
    bool unique_keys; /* refuse a repeated key; otherwise its last value counts */
    /* For what users send. Values that Jansson cannot hold become verbatim ones, and all the values
     * together may take 16 MiB, plus 16 bytes for each byte of the text. */
    bool from_user;
    /* For files that Python wrote. Infinity, -Infinity and NaN become {"__float__": "Infinity"} and
     * so on, which is transformers' own spelling. Integers of over 18 digits become reals. */
    bool python_numbers;
} isb_json_rules;

/* Reads one value of any type, which the caller releases with json_decref. Fails with ISB_DAMAGED
 * if `text` is no JSON, ISB_UNSUPPORTED past a limit, or ISB_NO_MEMORY. */
isb_status isb_json_load(isb_string text, isb_json_rules rules, json_t **out, isb_error *err);

/* The text of the first member named `key` in the object that `text` begins with, if that member is
 * valid JSON; otherwise {NULL, 0}. The rest of `text` may be damaged. */
isb_string isb_json_member_text(isb_string text, const char *key);

/* A value that is written as `text`, which is valid JSON, with line ends turned into spaces. To
 * Jansson it looks like an object. NULL if memory runs out. */
json_t *isb_json_verbatim(isb_string text);

/* {NULL, 0} unless `value` is verbatim. The reader makes such values of integers beyond 64 bits,
 * reals beyond a double's range, and strings that hold half of a surrogate pair. */
isb_string isb_json_verbatim_text(const json_t *value);

/* Whether `value` is a number, verbatim or not. `*out` is then the nearest double. */
bool isb_json_number(const json_t *value, double *out);

/* Jansson's keys end at a zero byte, so the reader puts these two bytes for one. */
#define ISB_JSON_NUL_IN_KEY "\xC0\x80"

enum {
    ISB_JSON_SPACED = 1, /* a space after each comma and colon */
    ISB_JSON_ASCII = 2,  /* escape all other characters */
    ISB_JSON_SORTED = 4, /* keys in the order of their bytes */
};

/* One line of text, which the caller frees. Reals get 17 digits, and the bytes are those that
 * Jansson would write: fingerprints and journals hold hashes of them. NULL if `value` is NULL or
 * memory runs out. `n_bytes` may be NULL. */
char *isb_json_write(const json_t *value, unsigned flags, size_t *n_bytes);

static inline isb_string isb_string_of(const char *text)
{
    return (isb_string){text, strlen(text)};
}

/* A member of `object`, or NULL if it is absent or null. */
static inline json_t *isb_json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* Whether `value` is exactly this string. */
static inline bool isb_json_is(const json_t *value, const char *text)
{
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

#endif
