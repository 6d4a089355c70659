/* What each request gets. */
#include "../common/terminal.h"
#include "../common/values.h"
#include "server.h"

#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char one_model_path[] = "/v1/models/";

static void send_health(server *own, connection *client)
{
    refusal why;
    if (read_report(&own->team).device_failed) {
        (void)refuse_as(&why, STATUS_UNAVAILABLE, "", "the device failed in the last step");
        send_refusal(own, client, &why);
    } else {
        send_json(own, client, STATUS_OK, json_pack("{ss}", "status", "ok"));
    }
}

static void send_metrics(server *own, connection *client)
{
    engine_report engine = read_report(&own->team);
    write_metrics(evhttp_request_get_output_buffer(client->request), &own->counts, &engine.stats,
                  own->clients.n_open);
    send_body(own, client, STATUS_OK, "text/plain; version=0.0.4");
}

static json_t *model_json(const server *own)
{
    return json_pack("{sosssIsssiss}", "id", message_json(own->model.name), "object", "model",
                     "created", (json_int_t)own->start_time, "owned_by", "isobatch",
                     "max_model_len", own->model.info->context_tokens, "system_fingerprint",
                     own->model.info->fingerprint);
}

static void send_models(server *own, connection *client)
{
    send_json(own, client, STATUS_OK,
              json_pack("{sss[o]}", "object", "list", "data", model_json(own)));
}

static const char *path_of(const connection *client)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(client->request));
    return path ? path : "";
}

static void send_model(server *own, connection *client)
{
    refusal why;
    char *name = evhttp_uridecode(path_of(client) + strlen(one_model_path), false, NULL);
    if (name && strcmp(name, own->model.name) == 0) {
        send_json(own, client, STATUS_OK, model_json(own));
    } else {
        (void)refuse_as(&why, STATUS_NOT_FOUND, "model", "only \"%s\" is served here",
                        own->model.name);
        send_refusal(own, client, &why);
    }
    free(name);
}

typedef struct route {
    const char *path;
    void (*get)(server *own, connection *client);
    endpoint post;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .post = CHAT}, {"/v1/completions", .post = COMPLETIONS},
    {"/tokenize", .post = TOKENS_OF_TEXT},  {"/detokenize", .post = TEXT_OF_TOKENS},
    {"/v1/models", .get = send_models},     {one_model_path, .get = send_model},
    {"/health", .get = send_health},        {"/metrics", .get = send_metrics},
};

static const route *find_route(const char *path)
{
    for (const route *one = routes; one < routes + COUNT(routes); one++)
        if (strncmp(path, one->path, strlen(one->path) + (one->path != one_model_path)) == 0)
            return one;
    return NULL;
}

/* Hashes are compared, so that the time does not even tell the key's length. */
static bool has_key(const server *own, const connection *client)
{
    static const char scheme[] = "Bearer ";
    const char *given =
        evhttp_find_header(evhttp_request_get_input_headers(client->request), "Authorization");
    if (!given || evutil_ascii_strncasecmp(given, scheme, strlen(scheme)) != 0)
        return false;
    given += strlen(scheme);
    unsigned char hash[SHA256_DIGEST_LENGTH];
    return SHA256((const unsigned char *)given, strlen(given), hash) &&
           CRYPTO_memcmp(hash, own->key_hash, sizeof hash) == 0;
}

static bool admit(const server *own, const connection *client, const route *found, refusal *why)
{
    if (client->is_excess)
        return refuse_as(why, STATUS_TOO_MANY, "", "all %d connections are in use",
                         own->clients.limits.max_connections);
    if (own->has_key && !(found && found->get == send_health) && !has_key(own, client))
        return refuse_as(why, STATUS_UNAUTHORIZED, "", "the API key is missing or wrong");
    if (!own->clients.listener)
        return refuse_as(why, STATUS_UNAVAILABLE, "", "the server is shutting down");
    if (!found)
        return refuse_as(why, STATUS_NOT_FOUND, "", "no such path: %s", path_of(client));
    enum evhttp_cmd_type method = evhttp_request_get_command(client->request);
    if (found->get ? method == EVHTTP_REQ_GET || method == EVHTTP_REQ_HEAD
                   : method == EVHTTP_REQ_POST)
        return true;
    const char *allowed = found->get ? "GET" : "POST";
    evhttp_add_header(evhttp_request_get_output_headers(client->request), "Allow", allowed);
    return refuse_as(why, STATUS_WRONG_METHOD, "", "%s takes only %s", found->path, allowed);
}

static bool start_call(server *own, connection *client, endpoint to, refusal *why)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(client->request);
    call *asked = calloc(1, sizeof *asked);
    char *copy = asked ? malloc(evbuffer_get_length(body) + 1) : NULL;
    if (!copy) {
        free(asked);
        return refuse_memory(why);
    }
    asked->model = &own->model;
    asked->endpoint = to;
    asked->body = copy;
    asked->body_bytes = evbuffer_get_length(body);
    evbuffer_remove(body, copy, asked->body_bytes);
    asked->connection = client;
    asked->created = time(NULL);
    snprintf(asked->id, sizeof asked->id, "%s-%016" PRIx64, to == CHAT ? "chatcmpl" : "cmpl",
             own->first_id + own->n_calls++);
    client->work = asked;
    post(&own->team.to_readers, &asked->letter);
    return true;
}

void route_request(void *user, connection *client)
{
    server *own = user;
    const route *found = find_route(path_of(client));
    client->route = found ? found->path : "(unknown path)";
    client->start_time = seconds_now();
    refusal why;
    if (!admit(own, client, found, &why) ||
        (!found->get && !start_call(own, client, found->post, &why)))
        send_refusal(own, client, &why);
    else if (found->get)
        found->get(own, client);
}

void abandon_call(void *user, connection *client)
{
    server *own = user;
    call *asked = client->work;
    asked->connection = NULL;
    atomic_store(&asked->abandoned, true);
    own->counts.n_abandoned++;
    if (!own->is_quiet)
        report("%s abandoned after %.3f s", client->route, seconds_now() - client->start_time);
}
