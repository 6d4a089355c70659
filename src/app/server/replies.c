/* Writes answers to clients, whole or as server-sent events. The log names only routes and counts.
 */
#include "app/base/terminal.h"
#include "app/openai/answer.h"
#include "app/openai/response.h"
#include "app/server/server.h"
#include "requests/values.h"
#include "json/json.h"

#include <stdlib.h>

enum {
    /* A client that falls this far behind its stream is dropped. */
    MAX_UNREAD_BYTES = 64 << 20,
    /* Sockets are read and written only between turns. */
    LETTERS_A_TURN = 16,
    /* About what these cost as JSON values, while an unstreamed answer is gathered. */
    TOKEN_COST = 64,
    LOGPROB_COST = 768,
    /* So that a client at its bound does not lose ordinary answers that are already computed. */
    MAX_FREE_ANSWER_BYTES = 256 << 10,
};

static void add_header(const connection *client, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(client->request), name, value);
}

static void close_if_excess(const connection *client)
{
    if (client->is_excess && !client->door.discards)
        add_header(client, "Connection", "close");
}

/* Gives the request, for the call that ends it: that may free the client. */
static struct evhttp_request *conclude(server *own, connection *client, int status)
{
    const call *asked = client->work;
    double seconds = seconds_now() - client->start_time;
    bool has_generated = asked && asked->api.n_choices > 0 && status == STATUS_OK;
    own->counts.n_answers[status]++;
    if (has_generated)
        count_completion(&own->counts, count_prompt_tokens(&asked->api), seconds);
    if (has_generated && !own->is_quiet)
        report("%s %d in %.3f s: %s, %zu + %zu tokens", client->route, status, seconds,
               asked->api.id, count_prompt_tokens(&asked->api), asked->api.n_completion_tokens);
    else if (status >= STATUS_BAD_REQUEST && !own->is_quiet)
        report("%s %d in %.3f s", client->route, status, seconds);
    struct evhttp_request *request = client->request;
    client->request = NULL;
    client->work = NULL;
    return request;
}

void send_body(server *own, connection *client, int status, const char *type)
{
    if (type)
        add_header(client, "Content-Type", type);
    close_if_excess(client);
    if (status == STATUS_TOO_MANY)
        add_header(client, "Retry-After", "1");
    if (status == STATUS_UNAUTHORIZED)
        add_header(client, "WWW-Authenticate", "Bearer");
    if (evhttp_request_get_command(client->request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(evhttp_request_get_output_buffer(client->request), SIZE_MAX);
    evhttp_send_reply(conclude(own, client, status), status,
                      status == STATUS_TOO_MANY ? "Too Many Requests" : NULL, NULL);
}

/* Takes over `value`. Some clients end an event's line at U+2028, so those are written in ASCII. */
static bool write_json(struct evbuffer *out, json_t *value, unsigned flags)
{
    size_t n_bytes = 0;
    char *text = isb_json_write(value, flags, &n_bytes);
    bool ok = text && evbuffer_add(out, text, n_bytes) == 0;
    free(text);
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
        close_if_excess(client);
        add_header(client, "Content-Type", "text/event-stream");
        add_header(client, "Cache-Control", "no-cache");
        evhttp_send_reply_start(client->request, STATUS_OK, NULL);
        asked->is_streaming = true;
    }
    struct evbuffer *out = evhttp_request_get_output_buffer(client->request);
    const char *name = json_string_value(json_object_get(value, "type"));
    bool ok = (!name || evbuffer_add_printf(out, "event: %s\n", name) > 0) &&
              evbuffer_add_printf(out, "data: ") > 0;
    ok = write_json(out, value, ISB_JSON_ASCII) && ok && evbuffer_add_printf(out, "\n\n") > 0;
    if (ok)
        evhttp_send_reply_chunk(client->request, out);
    return ok;
}

static bool send_update(call *asked, const update *news)
{
    if (asked->api.endpoint != RESPONSES)
        return send_event(asked,
                          answer_json(&asked->api, push(json_array(), choice_json(news)), false));
    json_t *events = response_events(news);
    bool ok = events != NULL;
    for (size_t i = 0; ok && i < json_array_size(events); i++)
        ok = send_event(asked, json_incref(json_array_get(events, i)));
    json_decref(events);
    return ok;
}

static size_t cost_of(const update *news)
{
    const openai_request *asked = &news->choice->exchange->asked;
    size_t n_tokens = news->n_tokens;
    if (asked->echo || asked->return_token_ids)
        n_tokens += news->choice->prompt->request.n_prompt_tokens;
    size_t n_logprobs =
        (asked->logprobs ? news->n_tokens : news->n_scored) * (size_t)(news->n_top + 1);
    return news->text.n_bytes + n_tokens * TOKEN_COST + n_logprobs * LOGPROB_COST;
}

static void gather(server *own, call *asked, const update *news)
{
    budget *memory = &own->clients.memory;
    connection *client = asked->connection;
    size_t n_more = cost_of(news);
    size_t n_bytes = asked->held.n_bytes + n_more;
    asked->answer_bytes += n_more;
    refusal why;
    if (asked->answer_bytes <= MAX_FREE_ANSWER_BYTES ||
        can_hold(memory, client->who.tenant, n_more)) {
        hold(memory, &asked->held, client->who.tenant, n_bytes);
        if (keep_choice(news))
            return;
        (void)refuse_memory(&why);
    } else if (n_bytes > memory->max_bytes / 2) {
        (void)refuse_as(&why, STATUS_TOO_LARGE, "stream",
                        "the answer needs more than half of --max-held-bytes: stream it");
    } else {
        (void)refuse_for_room(&why);
    }
    asked->connection = NULL;
    atomic_store(&asked->abandoned, true);
    send_refusal(own, client, &why);
}

static bool keeps_up(const connection *client)
{
    size_t n_bytes = client->unread.n_bytes;
    return n_bytes <= SMALL_BYTES ||
           (n_bytes < MAX_UNREAD_BYTES && can_hold(&client->all->memory, client->who.tenant, 0));
}

static void forget_answer(server *own, call *asked)
{
    hold(&own->clients.memory, &asked->held, asked->connection->who.tenant,
         asked->held.n_bytes - asked->answer_bytes);
    json_decref(asked->api.finished_choices);
    asked->api.finished_choices = NULL;
    asked->answer_bytes = asked->api.n_completion_tokens = asked->api.n_cached_tokens = 0;
    for (choice *one = asked->api.choices; one < asked->api.choices + asked->api.n_choices; one++) {
        destroy_answer_parser(one->parser);
        one->parser = NULL;
        one->told = (answer_progress){0};
        one->has_begun = false;
        one->n_characters = one->n_unfinished_bytes = 0;
    }
}

static void deliver_update(server *own, const mailed_update *mail)
{
    const update *news = &mail->news;
    call *asked = call_of(news->choice);
    if (!asked->connection)
        return;
    if (mail->starts_over)
        forget_answer(own, asked);
    else if (!asked->api.asked.stream)
        gather(own, asked, news);
    else if (!keeps_up(asked->connection) || !send_update(asked, news))
        drop_connection(asked->connection);
}

static bool send_last_events(call *asked)
{
    if (asked->api.endpoint == RESPONSES)
        return send_event(asked, last_response_event(&asked->api));
    struct evhttp_request *request = asked->connection->request;
    struct evbuffer *out = evhttp_request_get_output_buffer(request);
    bool ok = asked->api.refusal.status
                  ? send_event(asked, refusal_json(&asked->api.refusal))
                  : !asked->api.asked.include_usage ||
                        send_event(asked, answer_json(&asked->api, json_array(), true));
    if (!ok || evbuffer_add_printf(out, "data: [DONE]\n\n") < 0)
        return false;
    evhttp_send_reply_chunk(request, out);
    return true;
}

static void end_stream(server *own, call *asked)
{
    connection *client = asked->connection;
    int status = asked->api.refusal.status ? asked->api.refusal.status : STATUS_OK;
    if (!send_last_events(asked)) {
        drop_connection(client);
        return;
    }
    evhttp_send_reply_end(conclude(own, client, status));
}

static void finish_call(server *own, call *asked)
{
    connection *client = asked->connection;
    if (client && asked->is_streaming)
        end_stream(own, asked);
    else if (client && asked->api.refusal.status)
        send_refusal(own, client, &asked->api.refusal);
    else if (client)
        send_json(own, client, STATUS_OK,
                  asked->reply ? json_incref(asked->reply) : whole_answer_json(&asked->api));
    hold(&own->clients.memory, &asked->held, 0, 0);
    destroy_call(asked);
}

bool deliver_mail(server *own)
{
    for (int i = 0; i < LETTERS_A_TURN; i++) {
        letter *next = take_letter(&own->team.to_network, false);
        if (!next)
            return false;
        if (next->is_update) {
            deliver_update(own, (mailed_update *)next);
            free(next);
        } else {
            finish_call(own, (call *)next);
        }
    }
    return true;
}
