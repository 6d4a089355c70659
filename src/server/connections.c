#include "connections.h"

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
    MAX_HEADER_BYTES = 32 << 10,
    MAX_WRITE_BYTES = 4 << 20,
    /* Past the cap, this many more are accepted for a moment, to be told why. */
    MAX_EXCESS = 64,
    EXCESS_SECONDS = 2,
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
    time_t seconds = !all->listener      ? 0
                     : client->is_excess ? EXCESS_SECONDS
                                         : all->limits.idle_seconds;
    client->is_busy = false;
    evtimer_add(client->deadline, &(struct timeval){.tv_sec = seconds});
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
    client->http = http;
    evhttp_connection_set_closecb(http, on_closed, client);
    bufferevent_set_timeouts(client->stream, NULL,
                             &(struct timeval){.tv_sec = limits->idle_seconds});
    bufferevent_setwatermark(client->stream, EV_READ, 0,
                             (size_t)limits->max_body_bytes + 2 * (size_t)MAX_HEADER_BYTES);
    /* By default a turn writes 16 KiB, and a stream can gain more than that. */
    bufferevent_set_max_single_write(client->stream, MAX_WRITE_BYTES);
    (void)setsockopt(bufferevent_getfd(client->stream), IPPROTO_TCP, TCP_NODELAY, &(int){1},
                     sizeof(int));
    await_request(client);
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
    (void)request;
    await_request(argument);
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
    if (client->is_excess)
        evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");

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
    all->is_local = strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "::1") == 0;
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
    evhttp_set_max_headers_size(all->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(all->http, all->limits.max_body_bytes);
    /* Else a client that is still sending gets a reset, and never its 413. */
    evhttp_set_flags(all->http, EVHTTP_SERVER_LINGERING_CLOSE);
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

size_t count_unread_bytes(const connection *client)
{
    return evbuffer_get_length(bufferevent_get_output(client->stream));
}
