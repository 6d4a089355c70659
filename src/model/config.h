/* Typed reading of a config file. The first fault is kept and later reads return harmless values,
 * so that a family can be written as a form and checked once at its end. A key whose value is null
 * counts as absent. */
#ifndef ISB_MODEL_CONFIG_H
#define ISB_MODEL_CONFIG_H

#include "formats/json.h"

/* As a fallback: the key must be there. */
#define ISB_REQUIRED (-1)
/* The largest width, head count or vocabulary. */
#define ISB_MAX_SIZE (1 << 22)

/* Under this key a multimodal model keeps the config of its text part. */
#define ISB_TEXT_CONFIG "text_config"

typedef struct isb_config {
    json_t *json;
    const char *folder;
    const char *file; /* NULL if `folder` is a GGUF file */
    isb_error *fault; /* its status is ISB_OK until something is wrong */
    json_t *unread;   /* NULL, or overridden keys, each removed when it is first read */
} isb_config;

/* Applies "KEY=VALUE", in the text part's config too. */
isb_status isb_config_override(const isb_config *config, const char *assignment, isb_error *err);

ISB_PRINTF(3)
void isb_config_fail(const isb_config *config, isb_status status, const char *format, ...);
bool isb_config_failed(const isb_config *config);

/* NULL if it is absent. */
json_t *isb_config_get(const isb_config *config, const char *key);
bool isb_config_has(const isb_config *config, const char *key);
/* Which of a key's two names to read. As in transformers, the alias wins. */
const char *isb_config_either(const isb_config *config, const char *key, const char *alias);
bool isb_config_flag(const isb_config *config, const char *key, bool fallback);
/* transformers reads a null as false, and not as the default. */
bool isb_config_is_on_by_default(const isb_config *config, const char *key);
const char *isb_config_string(const isb_config *config, const char *key, const char *fallback);
/* An integer from 1 to `max`. */
int32_t isb_config_count(const isb_config *config, const char *key, int32_t fallback, int32_t max);
/* An integer from 0 to `max`. */
int32_t isb_config_index(const isb_config *config, const char *key, int32_t fallback, int32_t max);
/* A number from `min` to `max`. */
double isb_config_number(const isb_config *config, const char *key, double fallback, double min,
                         double max);
/* A number above 0. */
double isb_config_positive(const isb_config *config, const char *key, double fallback);
/* Which of `choices` is at `index` in the list under `key`; -1 if there is no such key. They end
 * with NULL, and are spelled in JSON. */
int32_t isb_config_choice(const isb_config *config, const char *key, int32_t index,
                          const char *const *choices);
#define ISB_NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})
/* Whether the list of layer numbers under `key`, which may be absent, holds this one. */
bool isb_config_lists(const isb_config *config, const char *key, int32_t layer);
/* The object under `key`, which reads as empty if it is absent. */
isb_config isb_config_section(const isb_config *config, const char *key);

/* Refuses `key` unless it is absent or has the value that `only` spells in JSON. A list passes if
 * all its items do. */
void isb_config_only(const isb_config *config, const char *key, const char *only);
/* Refuses `key` whatever its value. */
void isb_config_refuse(const isb_config *config, const char *key);
/* Refuses every key that is not in `known`, which ends with NULL. */
void isb_config_refuse_others(const isb_config *config, const char *const *known);

#endif
