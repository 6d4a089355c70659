#include "app/server/connections.h"

#include "app/base/terminal.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum {
    MAX_WRITE_BYTES = 4 << 20,
    /* Past the cap, this many more are accepted for a moment, to be seated or told why not. */
    MAX_EXCESS = 64,
    MAX_GUESTS = MAX_EXCESS / 2,
    EXCESS_SECONDS = 2,
    /* A connection that has had this long to send a request may lose its seat to any other. */
    GRACE_SECONDS = 1,
    OTHER_FILES = 256,
};

static void update_listener(connections *all)
{
    if (!all->listener) {
        if (all->n_open == 0)
            event_base_loopexit(all->base, NULL);
        return;
    }
    struct evconnlistener *listener = evhttp_bound_socket_get_listener(all->listener);
    (void)(all->n_excess < MAX_EXCESS ? evconnlistener_enable(listener)
                                      : evconnlistener_disable(listener));
}

static void forget(connection *client)
{
    connections *all = client->all;
    LIST_REMOVE(client, link);
    all->n_open--;
    all->n_excess -= client->is_excess;
    all->n_guests -= client->is_guest;
    hold(&all->memory, &client->body, 0, 0);
    hold(&all->memory, &client->unread, 0, 0);
    release_gate(&client->door);
    if (client->output_watch)
        evbuffer_remove_cb_entry(bufferevent_get_output(client->stream), client->output_watch);
    event_free(client->deadline);
    free(client);
    update_listener(all);
}

static void on_closed(struct evhttp_connection *http, void *argument)
{
    (void)http;
    connection *client = argument;
    if (client->work)
        client->all->on_gone(client->all->user, client);
    /* libevent leaves us the unanswered request of a client that has gone. */
    if (client->request && !evhttp_request_get_connection(client->request))
        evhttp_request_free(client->request);
    forget(client);
}

void drop_connection(connection *client)
{
    evhttp_connection_free(client->http);
}

static void await_request(connection *client)
{
    const connections *all = client->all;
    time_t seconds = !all->listener                           ? 0
                     : client->is_excess && !client->is_guest ? EXCESS_SECONDS
                                                              : all->limits.idle_seconds;
    client->is_busy = false;
    client->idle_since = seconds_now();
    evtimer_add(client->deadline, &(struct timeval){.tv_sec = seconds});
}

static bool is_idle(const connection *client)
{
    return client->http && !client->is_busy && !client->is_guest;
}

/* So that silent connections cannot keep the listener, and with it /health, shut. */
static void drop_oldest_excess(connections *all)
{
    connection *oldest = NULL;
    for (connection *other = LIST_FIRST(&all->open); other; other = LIST_NEXT(other, link))
        if (other->is_excess && is_idle(other))
            oldest = other;
    if (oldest)
        drop_connection(oldest);
}

static bool has_few_connections(const connection *client)
{
    int32_t n_others = 0;
    for (connection *other = LIST_FIRST(&client->all->open); other; other = LIST_NEXT(other, link))
        n_others += !other->is_excess && other->who.tenant != client->who.tenant;
    return 2 * (int64_t)n_others > client->all->limits.max_connections;
}

/* An upload that was taken is not given up for a client that has many connections itself. */
static bool may_oust(const connection *client, bool has_few, const connection *other)
{
    if (other->is_excess || !is_idle(other))
        return false;
    if (has_few && other->who.tenant != client->who.tenant)
        return true;
    return other->body.n_bytes == 0 && other->idle_since < seconds_now() - GRACE_SECONDS;
}

static connection *longest_idle(const connection *client, bool has_few)
{
    connection *found = NULL;
    for (connection *other = LIST_FIRST(&client->all->open); other; other = LIST_NEXT(other, link))
        if (may_oust(client, has_few, other) && (!found || other->idle_since < found->idle_since))
            found = other;
    return found;
}

bool find_seat(connection *client)
{
    connections *all = client->all;
    if (!client->is_excess || client->is_guest)
        return true;
    bool has_few = has_few_connections(client);
    connection *ousted = all->n_open - all->n_excess < all->limits.max_connections
                             ? NULL
                             : longest_idle(client, has_few);
    if (ousted)
        drop_connection(ousted);
    if (all->n_open - all->n_excess < all->limits.max_connections) {
        client->is_excess = false;
        all->n_excess--;
        update_listener(all);
    } else if (has_few && all->n_guests < MAX_GUESTS) {
        client->is_guest = true;
        all->n_guests++;
    } else {
        return false;
    }
    if (!client->is_busy)
        await_request(client);
    return true;
}

static bool on_head(void *argument, const request_head *head)
{
    connection *client = argument;
    return client->all->on_head(client->all->user, client, head);
}

static bool make_room(void *argument)
{
    connection *client = argument;
    budget *memory = &client->all->memory;
    size_t n_bytes = BODY_COST * (size_t)client->all->limits.max_body_bytes;
    hold(memory, &client->body, 0, 0); /* or those that wait could keep each other waiting */
    if (!can_hold(memory, client->who.tenant, n_bytes))
        return false;
    hold(memory, &client->body, client->who.tenant, n_bytes);
    return true;
}

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *argument)
{
    (void)change;
    connection *client = argument;
    hold(&client->all->memory, &client->unread, client->who.tenant, evbuffer_get_length(output));
}

/* libevent 2.1 shows a new connection only as the argument of its stream's callbacks. */
static void adopt(connection *client)
{
    void *http = NULL;
    bufferevent_getcb(client->stream, NULL, NULL, NULL, &http);
    bufferevent_decref(client->stream);
    if (!http) {
        forget(client);
        return;
    }
    const connection_limits *limits = &client->all->limits;
    if (client->is_excess && client->all->n_excess >= MAX_EXCESS)
        drop_oldest_excess(client->all);
    client->http = http;
    client->who = identify(&(access_rules){0}, evhttp_connection_get_addr(http), (isb_string){0});
    client->door = (gate){.http = http,
                          .judge = on_head,
                          .make_room = make_room,
                          .user = client,
                          .free_chunked_bytes = SMALL_BYTES,
                          .max_chunked_bytes = (size_t)limits->max_body_bytes};
    client->output_watch =
        evbuffer_add_cb(bufferevent_get_output(client->stream), on_output, client);
    evhttp_connection_set_closecb(http, on_closed, client);
    bufferevent_set_timeouts(client->stream, NULL,
                             &(struct timeval){.tv_sec = limits->idle_seconds});
    /* By default a turn writes 16 KiB, and a stream can gain more than that. */
    bufferevent_set_max_single_write(client->stream, MAX_WRITE_BYTES);
    (void)setsockopt(bufferevent_getfd(client->stream), IPPROTO_TCP, TCP_NODELAY, &(int){1},
                     sizeof(int));
    if (start_gate(&client->door) && client->output_watch)
        await_request(client);
    else
        drop_connection(client);
}

static void on_deadline(evutil_socket_t unused, short events, void *argument)
{
    (void)unused;
    (void)events;
    connection *client = argument;
    if (client->http)
        drop_connection(client);
    else
        adopt(client);
}

static struct bufferevent *on_accepted(struct event_base *base, void *argument)
{
    connections *all = argument;
    connection *client = calloc(1, sizeof *client);
    struct bufferevent *stream = bufferevent_socket_new(base, -1, 0);
    struct event *deadline = client && stream ? evtimer_new(base, on_deadline, client) : NULL;
    if (!deadline) {
        free(client);
        return stream;
    }
    *client = (connection){.all = all,
                           .stream = stream,
                           .deadline = deadline,
                           .is_excess = all->n_open - all->n_excess >= all->limits.max_connections};
    LIST_INSERT_HEAD(&all->open, client, link);
    all->n_open++;
    all->n_excess += client->is_excess;
    update_listener(all);
    bufferevent_incref(stream);
    event_active(deadline, EV_TIMEOUT, 0);
    return stream;
}

static void on_answered(struct evhttp_request *request, void *argument)
{
    connection *client = argument;
    gate_answer(&client->door, request);
    await_request(client);
}

static void on_request(struct evhttp_request *request, void *argument)
{
    connections *all = argument;
    connection *client = LIST_FIRST(&all->open);
    while (client && client->http != evhttp_request_get_connection(request))
        client = LIST_NEXT(client, link);
    if (!client) { /* there was no memory for its record */
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    evtimer_del(client->deadline);
    client->is_busy = true;
    client->request = request;
    evhttp_request_set_on_complete_cb(request, on_answered, client);
    gate_request(&client->door, request);

    /* Read on without parsing, as libevent does once an answer has begun, to see the client leave.
     */
    bufferevent_data_cb on_written = NULL;
    bufferevent_event_cb on_event = NULL;
    bufferevent_getcb(client->stream, NULL, &on_written, &on_event, NULL);
    bufferevent_setcb(client->stream, NULL, on_written, on_event, client->http);
    bufferevent_enable(client->stream, EV_READ);
    all->on_request(all->user, client);
}

static bool allow_files(int32_t max_connections, isb_error *err)
{
    rlim_t needed = (rlim_t)max_connections + MAX_EXCESS + OTHER_FILES;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed)
        return true;
    limit.rlim_cur = needed;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 ||
           fail(err, "--max-connections %d needs %llu open files, and the system allows %llu",
                max_connections, (unsigned long long)needed, (unsigned long long)limit.rlim_max);
}

static void describe_address(connections *all, evutil_socket_t socket)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char host[80] = "?";
    char port[8] = "?";
    if (getsockname(socket, (struct sockaddr *)&address, &length) == 0)
        (void)getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                          NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(all->url, sizeof all->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    all->is_local = strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "::1") == 0 ||
                    strncmp(host, "::ffff:127.", strlen("::ffff:127.")) == 0;
}

static bool bind_listener(connections *all, const char *host, uint16_t port, isb_error *err)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found = NULL;
    int error = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return fail(err, "--host %s: %s", host, gai_strerror(error));
    struct evconnlistener *listener = evconnlistener_new_bind(
        all->base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
        SOMAXCONN, found->ai_addr, (int)found->ai_addrlen);
    error = errno;
    freeaddrinfo(found);
    if (!listener)
        return fail(err, "cannot listen on %s, port %u: %s", host, port, strerror(error));
    describe_address(all, evconnlistener_get_fd(listener));
    all->listener = evhttp_bind_listener(all->http, listener);
    if (!all->listener)
        evconnlistener_free(listener);
    return all->listener || fail_memory(err);
}

bool listen_on(connections *all, const char *host, uint16_t port, isb_error *err)
{
    /* A deadline counts from now, and not from before whatever long answer was last written. */
    struct event_config *config = event_config_new();
    if (!config)
        return fail_memory(err);
    event_config_set_flag(config, EVENT_BASE_FLAG_NO_CACHE_TIME);
    all->base = event_base_new_with_config(config);
    event_config_free(config);
    all->http = all->base ? evhttp_new(all->base) : NULL;
    if (!all->http)
        return fail_memory(err);
    evhttp_set_bevcb(all->http, on_accepted, all);
    evhttp_set_gencb(all->http, on_request, all);
    evhttp_set_allowed_methods(all->http, UINT16_MAX);
    evhttp_set_max_headers_size(all->http, MAX_HEAD_BYTES);
    evhttp_set_max_body_size(all->http, 0); /* until its gate grants more */
    return allow_files(all->limits.max_connections, err) && bind_listener(all, host, port, err);
}

void drain_connections(connections *all)
{
    if (all->listener)
        evhttp_del_accept_socket(all->http, all->listener);
    all->listener = NULL;
    for (connection *client = LIST_FIRST(&all->open); client; client = LIST_NEXT(client, link))
        if (client->http && !client->is_busy)
            await_request(client);
    update_listener(all);
}

void release_connections(connections *all)
{
    all->listener = NULL;
    if (all->http)
        evhttp_free(all->http);
    if (all->base)
        event_base_free(all->base);
}
