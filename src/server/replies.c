/* Writes answers to clients, whole or as server-sent events. The log names only routes and counts.
 */
#include "../common/terminal.h"
#include "../common/values.h"
#include "answer.h"
#include "server.h"

#include <stdlib.h>

enum {
    /* A client that falls this far behind its stream is dropped. */
    MAX_UNREAD_BYTES = 64 << 20,
    /* Sockets are read and written only between turns. */
    LETTERS_A_TURN = 16,
};

static void add_header(const connection *client, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(client->request), name, value);
}

/* Gives the request, for the call that ends it: that may free the client. */
static struct evhttp_request *conclude(server *own, connection *client, int status)
{
    const call *asked = client->work;
    double seconds = seconds_now() - client->start_time;
    bool has_generated = asked && asked->n_choices > 0 && status == STATUS_OK;
    own->counts.n_answers[status]++;
    if (has_generated)
        count_completion(&own->counts, count_prompt_tokens(asked), seconds);
    if (has_generated && !own->is_quiet)
        report("%s %d in %.3f s: %s, %zu + %zu tokens", client->route, status, seconds, asked->id,
               count_prompt_tokens(asked), asked->n_completion_tokens);
    else if (status != STATUS_OK && !own->is_quiet)
        report("%s %d in %.3f s", client->route, status, seconds);
    struct evhttp_request *request = client->request;
    client->request = NULL;
    client->work = NULL;
    return request;
}

void send_body(server *own, connection *client, int status, const char *type)
{
    add_header(client, "Content-Type", type);
    if (status == STATUS_TOO_MANY)
        add_header(client, "Retry-After", "1");
    if (status == STATUS_UNAUTHORIZED)
        add_header(client, "WWW-Authenticate", "Bearer");
    if (evhttp_request_get_command(client->request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(evhttp_request_get_output_buffer(client->request), SIZE_MAX);
    evhttp_send_reply(conclude(own, client, status), status,
                      status == STATUS_TOO_MANY ? "Too Many Requests" : NULL, NULL);
}

static int add_to_buffer(const char *data, size_t n_bytes, void *buffer)
{
    return evbuffer_add(buffer, data, n_bytes);
}

/* Takes over `value`. Some clients end an event's line at U+2028, so those are written in ASCII. */
static bool write_json(struct evbuffer *out, json_t *value, size_t flags)
{
    bool ok = value && json_dump_callback(value, add_to_buffer, out, JSON_COMPACT | flags) == 0;
    json_decref(value);
    return ok;
}

void send_json(server *own, connection *client, int status, json_t *body)
{
    struct evbuffer *out = evhttp_request_get_output_buffer(client->request);
    if (!write_json(out, body, 0)) {
        status = STATUS_INTERNAL;
        evbuffer_drain(out, SIZE_MAX);
        evbuffer_add_printf(out,
                            "{\"error\":{\"message\":\"out of "
                            "memory\",\"type\":\"server_error\",\"param\":null,\"code\":null}}");
    }
    send_body(own, client, status, "application/json");
}

void send_refusal(server *own, connection *client, const refusal *why)
{
    send_json(own, client, why->status, refusal_json(why));
}

/* HTTP/1.0 has no chunks, so only closing ends a stream: kept alive, libevent would call it empty.
 * Later versions stay open without the header. */
static void end_keep_alive_of_old_http(const connection *client)
{
    static const char keep[] = "keep-alive";
    struct evkeyvalq *headers = evhttp_request_get_input_headers(client->request);
    const char *wish = evhttp_find_header(headers, "Connection");
    if (wish && evutil_ascii_strncasecmp(wish, keep, sizeof keep - 1) == 0)
        evhttp_remove_header(headers, "Connection");
}

/* Takes over `value`. */
static bool send_event(call *asked, json_t *value)
{
    connection *client = asked->connection;
    if (!asked->is_streaming) {
        end_keep_alive_of_old_http(client);
        add_header(client, "Content-Type", "text/event-stream");
        add_header(client, "Cache-Control", "no-cache");
        evhttp_send_reply_start(client->request, STATUS_OK, NULL);
        asked->is_streaming = true;
    }
    struct evbuffer *out = evhttp_request_get_output_buffer(client->request);
    bool ok = evbuffer_add_printf(out, "data: ") > 0;
    ok = write_json(out, value, JSON_ENSURE_ASCII) && ok && evbuffer_add_printf(out, "\n\n") > 0;
    if (ok)
        evhttp_send_reply_chunk(client->request, out);
    return ok;
}

static bool keep_choice(call *asked, const update *news)
{
    if (!asked->finished_choices) {
        asked->finished_choices = json_array();
        for (size_t i = 0; i < asked->n_choices; i++)
            asked->finished_choices = push(asked->finished_choices, json_null());
    }
    return json_array_set_new(asked->finished_choices, (size_t)(news->choice - asked->choices),
                              choice_json(news)) == 0;
}

static void deliver_update(const update *news)
{
    call *asked = news->choice->call;
    if (!asked->connection)
        return;
    bool ok = !asked->asked.stream
                  ? keep_choice(asked, news)
                  : count_unread_bytes(asked->connection) < MAX_UNREAD_BYTES &&
                        send_event(asked, answer_json(asked, push(json_array(), choice_json(news)),
                                                      false));
    if (!ok)
        drop_connection(asked->connection);
}

static void end_stream(server *own, call *asked)
{
    connection *client = asked->connection;
    struct evbuffer *out = evhttp_request_get_output_buffer(client->request);
    int status = asked->refusal.status ? asked->refusal.status : STATUS_OK;
    bool ok = status != STATUS_OK ? send_event(asked, refusal_json(&asked->refusal))
                                  : !asked->asked.include_usage ||
                                        send_event(asked, answer_json(asked, json_array(), true));
    if (!ok || evbuffer_add_printf(out, "data: [DONE]\n\n") < 0) {
        drop_connection(client);
        return;
    }
    evhttp_send_reply_chunk(client->request, out);
    evhttp_send_reply_end(conclude(own, client, status));
}

static void finish_call(server *own, call *asked)
{
    connection *client = asked->connection;
    if (client && asked->is_streaming)
        end_stream(own, asked);
    else if (client && asked->refusal.status)
        send_refusal(own, client, &asked->refusal);
    else if (client)
        send_json(own, client, STATUS_OK,
                  asked->reply ? json_incref(asked->reply)
                               : answer_json(asked, json_incref(asked->finished_choices), true));
    destroy_call(asked);
}

bool deliver_mail(server *own)
{
    for (int i = 0; i < LETTERS_A_TURN; i++) {
        letter *next = take_letter(&own->team.to_network, false);
        if (!next)
            return false;
        if (next->is_update) {
            deliver_update((update *)next);
            free(next);
        } else {
            finish_call(own, (call *)next);
        }
    }
    return true;
}
