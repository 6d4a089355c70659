/* The keys that a request may have besides its prompt, and the values that each may take. */
#ifndef ISB_REQUESTS_SETTINGS_H
#define ISB_REQUESTS_SETTINGS_H

#include "requests/values.h"

enum {
    MAX_TOOLS = 1024,
};

typedef enum key_kind {
    KEY_INTEGER,
    KEY_NUMBER,
    KEY_BOOLEAN,
    KEY_STRINGS,  /* one, or a list */
    KEY_INTEGERS, /* a list, of `least` items or more */
    KEY_MODE,
    KEY_OBJECT,
    KEY_TEXT,
    KEY_TOOLS,
    KEY_TOOL_CHOICE,
    KEY_NEUTRAL, /* of a feature that isobatch lacks: only the value in `help` is taken */
} key_kind;

typedef struct request_key {
    const char *name;
    key_kind kind;
    double least, most;
    const char *help;
} request_key;

/* Those that a flag can give a default. Ends in a NULL name. */
extern const request_key request_keys[];

/* Among all keys. NULL if there is none. */
const request_key *find_key(const char *name);
bool check_setting(const request_key *key, json_t *value, isb_error *err);
bool check_ids(const char *name, const json_t *list, isb_error *err);
bool check_text(const char *name, const json_t *value, isb_error *err);

/* These read checked values. */
int64_t whole_value(const json_t *value);
size_t count_strings(const json_t *strings);
const json_t *string_at(const json_t *strings, size_t index);

#endif
