/* What libevent's HTTP server lacks: a cap on connections, a deadline for each request to arrive,
 * and word of a client that leaves before its answer has begun. */
#ifndef ISB_APP_SERVER_CONNECTIONS_H
#define ISB_APP_SERVER_CONNECTIONS_H

#include "app/server/access.h"
#include "app/server/budget.h"
#include "app/server/gate.h"

#include <event2/event.h>
#include <event2/http.h>
#include <sys/queue.h>

typedef struct connection {
    LIST_ENTRY(connection) link;
    struct connections *all;
    struct bufferevent *stream;
    struct evhttp_connection *http; /* NULL for a moment after it is accepted */
    struct event *deadline;
    gate door;
    struct evbuffer_cb_entry *output_watch;
    caller who;      /* of its latest request */
    refusal refusal; /* for the request that is arriving, from its head */
    holding body, unread;
    double idle_since;
    bool is_excess;                 /* it came past the cap */
    bool is_guest;                  /* and is served all the same, once */
    bool is_busy;                   /* from a request's arrival until its answer is written */
    struct evhttp_request *request; /* until its answer is ended */
    void *work;                     /* the user's, for on_gone */
    const char *route;
    double start_time;
} connection;

typedef struct connection_limits {
    int32_t max_connections;
    int32_t max_body_bytes;
    int32_t idle_seconds;
} connection_limits;

typedef struct connections {
    /* Set by the user. */
    connection_limits limits;
    bool (*on_head)(void *user, connection *client, const request_head *head); /* see gate */
    void (*on_request)(void *user, connection *client);
    void (*on_gone)(void *user, connection *client); /* if it has `work` */
    void *user;

    struct event_base *base;
    struct evhttp *http;
    struct evhttp_bound_socket *listener; /* NULL when draining */
    LIST_HEAD(, connection) open;
    int32_t n_open, n_excess, n_guests;
    budget memory; /* the user sets max_bytes */
    char url[128];
    bool is_local;
} connections;

/* Release `all` whether or not this succeeds. */
bool listen_on(connections *all, const char *host, uint16_t port, isb_error *err);
void release_connections(connections *all);

/* Accepts no more, and ends the event loop when every request has its answer. */
void drain_connections(connections *all);

/* Whether a request may be served. For one past the cap, this may close an idle connection. */
bool find_seat(connection *client);

/* Not from its own callbacks. */
void drop_connection(connection *client);

#endif
