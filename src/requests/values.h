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

/* Both take over `item`, and give the container, or NULL once anything has failed. */
json_t *push(json_t *list, json_t *item);
json_t *put(json_t *object, const char *key, json_t *item);

json_t *ids_json(const int32_t *ids, size_t n_ids);

/* Also if it quotes bytes that are no UTF-8, or was cut inside a character. */
json_t *message_json(const char *message);

#endif
