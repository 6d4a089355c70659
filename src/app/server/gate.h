/* Decides on a request's body before it is held, for which libevent 2.1 has no callback.
 *
 * libevent reads a stream only once it has its low watermark of bytes. The gate keeps that out of
 * reach until the whole head has come and been judged, and then tells libevent how much it may
 * take. So a head that the two read differently still cannot cost more than was granted. */
#ifndef ISB_APP_SERVER_GATE_H
#define ISB_APP_SERVER_GATE_H

#include "app/server/head.h"

#include <event2/buffer.h>
#include <event2/http.h>

typedef struct gate {
    /* Set by the user. `judge` says whether the body is to be held. If not, the request arrives
     * at once without it, and is the connection's last. */
    struct evhttp_connection *http;
    bool (*judge)(void *user, const request_head *head);
    /* A chunked body that outgrows `free_chunked_bytes` waits until this says that it has room. */
    bool (*make_room)(void *user);
    void *user;
    size_t free_chunked_bytes, max_chunked_bytes;

    struct bufferevent *stream;
    struct evbuffer_cb_entry *watch;
    struct evbuffer *early; /* what was sent before the last answer had ended */
    struct event *resumption;
    bool awaits_head, refused_body, discards;
    bool awaits_chunks;
    size_t n_chunk_bytes; /* that have come so far */
} gate;

/* Release it whether or not this succeeds. */
bool start_gate(gate *door);
void release_gate(gate *door);

/* Call these when a request has arrived, and when its answer has been written. */
void gate_request(gate *door, struct evhttp_request *request);
void gate_answer(gate *door, struct evhttp_request *request);

#endif
