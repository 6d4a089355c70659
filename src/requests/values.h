/* Reading and building JSON. */
#ifndef ISB_REQUESTS_VALUES_H
#define ISB_REQUESTS_VALUES_H

#include "requests/failure.h"
#include "json/json.h"

enum {
    MAX_JSON_DEPTH = 64,
};

/* JSON's white space. */
static inline bool is_space(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

/* Whether JSON text, valid or not, opens more than MAX_JSON_DEPTH lists and objects at once. */
bool nests_too_deep(const char *text, size_t n_bytes);

/* A key that is null counts as absent. */
json_t *member(const json_t *object, const char *key);
bool is_text(const json_t *value, const char *text);

/* Both take over `item`, and give the container, or NULL once anything has failed. */
json_t *push(json_t *list, json_t *item);
json_t *put(json_t *object, const char *key, json_t *item);

json_t *ids_json(const int32_t *ids, size_t n_ids);

/* Also if it quotes bytes that are no UTF-8, or was cut inside a character. */
json_t *message_json(const char *message);

#endif
