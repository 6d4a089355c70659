#include "app/server/order.h"

#include "json/json.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <string.h>
#include <strings.h>

/* Gives the index of `value` among `words`, which end with NULL. */
static bool choose(const char *name, const char *value, const char *const *words, int *index,
                   refusal *why)
{
    for (*index = 0; words[*index]; ++*index)
        if (strcasecmp(words[*index], value) == 0)
            return true;
    return refuse(why, name, "%s cannot be \"%.100s\"", name, value);
}

static bool read_switch(const char *name, const char *value, bool *out, refusal *why)
{
    int index = 0;
    bool ok = choose(name, value, (const char *[]){"false", "true", "0", "1", NULL}, &index, why);
    *out = index % 2;
    return ok;
}

static bool take_parameter(order *given, const char *name, const char *value, refusal *why)
{
    order_kind kind = given->kind;
    int index = 0;
    bool is_set = false;
    bool ok = true;
    if ((kind == PAUSE || kind == SLEEP) && strcmp(name, "mode") == 0) {
        ok = choose(name, value, (const char *[]){"abort", "wait", "keep", NULL}, &index, why);
        given->mode = ok ? (pause_mode)index : ABORT;
    } else if (kind == PAUSE && strcmp(name, "wait_for_inflight_requests") == 0) {
        ok = read_switch(name, value, &is_set, why);
        given->mode = is_set ? WAIT : given->mode;
    } else if (kind == PAUSE && strcmp(name, "clear_cache") == 0) {
        ok = read_switch(name, value, &given->clears_cache, why);
    } else if (kind == SLEEP && strcmp(name, "level") == 0) {
        ok = choose(name, value, (const char *[]){"1", "2", NULL}, &index, why);
        given->discards_weights = index == 1;
    } else if ((kind == SLEEP || kind == WAKE) && strcmp(name, "tags") == 0) {
        ok = choose(name, value, (const char *[]){"weights", "kv_cache", NULL}, &index, why);
        given->wakes_cache |= index == 1;
    } else if (kind == RESET_CACHE && strcmp(name, "reset_running_requests") == 0) {
        ok = read_switch(name, value, &given->resets_running, why);
    } else if (kind == RESET_CACHE && strcmp(name, "reset_external") == 0) {
        ok = read_switch(name, value, &is_set, why); /* there is no other cache */
    } else {
        ok = refuse(why, "", "the parameter %.100s is not supported", name);
    }
    return ok;
}

static bool read_query(order *given, const char *query, refusal *why)
{
    struct evkeyvalq pairs;
    if (evhttp_parse_query_str(query, &pairs) != 0)
        return refuse(why, "", "the query is not NAME=VALUE&NAME=VALUE");
    given->clears_cache = true;
    given->wakes_cache = !evhttp_find_header(&pairs, "tags");
    bool ok = true;
    for (const struct evkeyval *pair = pairs.tqh_first; ok && pair; pair = pair->next.tqe_next)
        ok = take_parameter(given, pair->key, pair->value, why);
    evhttp_clear_headers(&pairs);
    return ok;
}

/* `known` ends with NULL. */
static bool refuse_others(json_t *object, const char *const *known, refusal *why)
{
    for (void *item = json_object_iter(object); item; item = json_object_iter_next(object, item)) {
        const char *name = json_object_iter_key(item);
        const char *const *match = known;
        while (*match && strcmp(*match, name) != 0)
            match++;
        if (!*match && isb_json_member(object, name))
            return refuse(why, name, "the parameter %s is not supported", name);
    }
    return true;
}

static bool take_folder(order *given, json_t *object, const char *name, refusal *why)
{
    json_t *folder = isb_json_member(object, name);
    if (!json_is_string(folder) || strlen(json_string_value(folder)) != json_string_length(folder))
        return refuse(why, name, "%s must be the path of a folder: weights come in no other way",
                      name);
    given->folder = json_incref(folder);
    if (json_is_true(isb_json_member(object, "is_checkpoint_format")))
        json_object_del(object, "is_checkpoint_format"); /* there is no other */
    return refuse_others(object, (const char *[]){name, NULL}, why);
}

bool read_order(order *given, const char *query, json_t *body, refusal *why)
{
    if (body && !json_is_object(body))
        return refuse(why, "", "the body must be a JSON object");
    if (!read_query(given, query, why))
        return false;
    if (given->kind == UPDATE_WEIGHTS)
        return take_folder(given, body, "weight_dir", why);
    if (given->kind == CALL_METHOD &&
        !isb_json_is(isb_json_member(body, "method"), "reload_weights"))
        return refuse(why, "method", "method is not supported, except as \"reload_weights\"");
    if (given->kind == CALL_METHOD)
        return refuse_others(body, (const char *[]){"method", "kwargs", "timeout", NULL}, why) &&
               take_folder(given, isb_json_member(body, "kwargs"), "weights_path", why);
    const char *resets = given->kind == RESET_CACHE ? "reset_running_requests" : NULL;
    given->resets_running |= resets && json_is_true(isb_json_member(body, resets));
    return refuse_others(body, (const char *[]){resets, NULL}, why);
}
