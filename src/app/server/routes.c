/* What each request gets. */
#include "app/base/terminal.h"
#include "app/server/server.h"
#include "requests/values.h"

#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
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

static json_t *model_json(server *own)
{
    engine_report engine = read_report(&own->team);
    return json_pack("{sosssIsssiss}", "id", message_json(own->model.name), "object", "model",
                     "created", (json_int_t)own->start_time, "owned_by", "isobatch",
                     "max_model_len", own->model.context_tokens, "system_fingerprint",
                     engine.fingerprint);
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

static void send_is_paused(server *own, connection *client)
{
    send_json(own, client, STATUS_OK,
              json_pack("{sb}", "is_paused", read_report(&own->team).is_paused));
}

static void send_is_sleeping(server *own, connection *client)
{
    send_json(own, client, STATUS_OK,
              json_pack("{sb}", "is_sleeping", read_report(&own->team).is_sleeping));
}

static void send_world_size(server *own, connection *client)
{
    send_json(own, client, STATUS_OK, json_pack("{si}", "world_size", 1));
}

typedef struct route {
    const char *path;
    void (*get)(server *own, connection *client);
    endpoint post;
    order_kind order;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .post = CHAT}, {"/v1/completions", .post = COMPLETIONS},
    {"/tokenize", .post = TOKENS_OF_TEXT},  {"/detokenize", .post = TEXT_OF_TOKENS},
    {"/v1/models", .get = send_models},     {one_model_path, .get = send_model},
    {"/health", .get = send_health},        {"/metrics", .get = send_metrics},
    {"/v1/responses", .post = RESPONSES},
};

static const route trainer_routes[] = {
    {"/inference/v1/generate", .post = TOKENS_OF_TOKENS},
    {"/pause", .order = PAUSE},
    {"/resume", .order = RESUME},
    {"/sleep", .order = SLEEP},
    {"/wake_up", .order = WAKE},
    {"/reset_prefix_cache", .order = RESET_CACHE},
    {"/update_weights", .order = UPDATE_WEIGHTS},
    {"/collective_rpc", .order = CALL_METHOD},
    {"/is_paused", .get = send_is_paused},
    {"/is_sleeping", .get = send_is_sleeping},
    {"/get_world_size", .get = send_world_size},
};

static const route *find_route(const server *own, const char *path)
{
    for (size_t i = 0; own->serves_trainer && i < COUNT(trainer_routes); i++)
        if (strcmp(path, trainer_routes[i].path) == 0)
            return &trainer_routes[i];
    for (const route *one = routes; one < routes + COUNT(routes); one++)
        if (strncmp(path, one->path, strlen(one->path) + (one->path != one_model_path)) == 0)
            return one;
    return NULL;
}

static bool check_key(const connection *client, refusal *why)
{
    return client->who.key >= 0 ||
           refuse_as(why, STATUS_UNAUTHORIZED, "", "the API key is missing or wrong");
}

static bool check_seat(connection *client, refusal *why)
{
    return find_seat(client) || refuse_as(why, STATUS_TOO_MANY, "", "all %d connections are in use",
                                          client->all->limits.max_connections);
}

bool judge_head(void *user, connection *client, const request_head *head)
{
    server *own = user;
    budget *memory = &own->clients.memory;
    refusal *why = &client->refusal;
    uint64_t most = (uint64_t)own->clients.limits.max_body_bytes;
    uint64_t first_chunks = most < SMALL_BYTES ? most : SMALL_BYTES; /* see gate */
    uint64_t n_bytes = head->is_chunked ? first_chunks : head->body_bytes;
    client->who =
        identify(&own->access, evhttp_connection_get_addr(client->http), head->authorization);
    why->status = 0;
    if (n_bytes == 0)
        return true;
    if (!check_key(client, why))
        return false;
    if (n_bytes > most)
        return refuse_as(why, STATUS_TOO_LARGE, "",
                         "the body has %" PRIu64 " bytes, and the limit is %" PRIu64, n_bytes,
                         most);
    bool may_be_order =
        own->serves_trainer && client->who.key == 0 && !head->is_chunked && n_bytes <= SMALL_BYTES;
    if (!may_be_order && !check_seat(client, why))
        return false;
    if (n_bytes > SMALL_BYTES && !can_hold(memory, client->who.tenant, BODY_COST * n_bytes))
        return refuse_for_room(why);
    hold(memory, &client->body, client->who.tenant, BODY_COST * n_bytes);
    return true;
}

static bool admit(const server *own, connection *client, const route *found, refusal *why)
{
    if (client->refusal.status) {
        *why = client->refusal;
        return false;
    }
    /* An order needs no seat: the requests that a pause holds may have taken them all. */
    bool is_order = found && found->order;
    if (!(found && found->get == send_health) &&
        !(check_key(client, why) && (is_order || check_seat(client, why))))
        return false;
    /* Counts of tokens, read often, give away the lengths of others' prompts and answers. */
    if (found && (is_order || found->get == send_metrics) && client->who.key > 0)
        return refuse_as(why, STATUS_FORBIDDEN, "", "only the first API key opens %s", found->path);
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

static bool start_call(server *own, connection *client, const route *found, refusal *why)
{
    endpoint to = found->post;
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(client->request));
    struct evbuffer *body = evhttp_request_get_input_buffer(client->request);
    uint32_t id[3];
    if (getrandom(id, sizeof id, 0) != sizeof id)
        return refuse_as(why, STATUS_INTERNAL, "", "the system gives no random numbers");
    call *asked = calloc(1, sizeof *asked);
    char *copy = asked ? malloc(evbuffer_get_length(body) + 1) : NULL;
    if (copy && found->order)
        asked->query = strdup(query ? query : "");
    if (!copy || (found->order && !asked->query)) {
        free(copy);
        free(asked);
        return refuse_memory(why);
    }
    asked->api.model = &own->model;
    asked->api.endpoint = to;
    asked->order.kind = found->order;
    asked->body = copy;
    asked->body_bytes = evbuffer_get_length(body);
    evbuffer_remove(body, copy, asked->body_bytes);
    asked->connection = client;
    asked->api.created = time(NULL);
    name_exchange(&asked->api, id);
    asked->letter.tenant = client->who.tenant;
    memcpy(asked->salt.owner, client->who.cache_owner, sizeof asked->salt.owner);
    hold(&own->clients.memory, &asked->held, client->who.tenant, BODY_COST * asked->body_bytes);
    client->work = asked;
    post_call(&own->team, asked);
    return true;
}

void route_request(void *user, connection *client)
{
    server *own = user;
    const route *found = find_route(own, path_of(client));
    client->route = found ? found->path : "(unknown path)";
    client->start_time = seconds_now();
    refusal why;
    bool is_preflight = greet_origin(&own->access, client->request);
    bool is_welcome = check_site(&own->access, client->request, &why);
    hold(&own->clients.memory, &client->body, 0, 0);
    if (is_welcome && is_preflight)
        send_body(own, client, STATUS_NO_CONTENT, NULL);
    else if (!is_welcome || !admit(own, client, found, &why) ||
             (!found->get && !start_call(own, client, found, &why)))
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
