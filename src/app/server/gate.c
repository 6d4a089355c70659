#include "app/server/gate.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <sys/socket.h>

enum {
    MAX_AHEAD_BYTES = 2 * MAX_HEAD_BYTES, /* read from the socket beyond a granted body */
    MAX_TRAILER_BYTES = 1024,
    ROOM_RETRY_MICROSECONDS = 50000,
};

static void hold_back(gate *door)
{
    bufferevent_setwatermark(door->stream, EV_READ, SIZE_MAX, MAX_AHEAD_BYTES);
}

static void let_through(gate *door, size_t body_bytes)
{
    bufferevent_setwatermark(door->stream, EV_READ, 0, body_bytes + MAX_AHEAD_BYTES);
}

static void close_gate(gate *door)
{
    door->awaits_head = true;
    door->awaits_chunks = false;
    hold_back(door);
}

static void open_gate(gate *door, size_t head_bytes, size_t body_bytes)
{
    evhttp_connection_set_max_headers_size(door->http, (ev_ssize_t)head_bytes);
    evhttp_connection_set_max_body_size(door->http, (ev_ssize_t)body_bytes);
    let_through(door, body_bytes);
}

static void seek_room(gate *door)
{
    if (door->make_room(door->user)) {
        let_through(door, door->max_chunked_bytes);
    } else {
        hold_back(door);
        evtimer_add(door->resumption, &(struct timeval){.tv_usec = ROOM_RETRY_MICROSECONDS});
    }
}

static void count_chunks(gate *door, size_t n_added)
{
    bool was_free = door->n_chunk_bytes <= door->free_chunked_bytes;
    door->n_chunk_bytes += n_added;
    if (was_free && door->n_chunk_bytes > door->free_chunked_bytes)
        seek_room(door);
    /* libevent would look for the end of a chunk's first line in a full stream again and again. */
    if (evbuffer_get_length(bufferevent_get_input(door->stream)) >=
        door->max_chunked_bytes + MAX_AHEAD_BYTES)
        bufferevent_trigger_event(door->stream, BEV_EVENT_READING | BEV_EVENT_ERROR,
                                  BEV_TRIG_DEFER_CALLBACKS);
}

static void inspect(gate *door)
{
    struct evbuffer *input = bufferevent_get_input(door->stream);
    size_t n_bytes = evbuffer_get_length(input);
    if (door->discards)
        evbuffer_drain(input, n_bytes);
    if (door->discards || !door->awaits_head || n_bytes == 0 || evbuffer_get_length(door->early))
        return;
    char *text = (char *)evbuffer_pullup(input, -1);
    request_head head;
    head_state state = text ? scan_head((isb_string){text, n_bytes}, &head) : HEAD_BAD;
    if (state == HEAD_UNFINISHED)
        return;
    door->awaits_head = false;
    if (state == HEAD_BAD) {
        open_gate(door, 0, 0); /* libevent answers 400, and closes */
    } else if (door->judge(door->user, &head)) {
        open_gate(door, head.n_bytes + MAX_TRAILER_BYTES,
                  head.is_chunked ? door->max_chunked_bytes : head.body_bytes);
        door->awaits_chunks = head.is_chunked;
        door->n_chunk_bytes = 0;
        if (head.is_chunked)
            count_chunks(door, n_bytes - head.n_bytes);
    } else {
        door->refused_body = true;
        evbuffer_drain(input, strip_body_headers(text, head.n_bytes));
        open_gate(door, head.n_bytes, 0);
    }
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    (void)input;
    gate *door = argument;
    if (change->n_added > 0 && door->awaits_chunks)
        count_chunks(door, change->n_added);
    else if (change->n_added > 0)
        inspect(door);
}

static void on_resumed(evutil_socket_t unused, short events, void *argument)
{
    (void)unused;
    (void)events;
    gate *door = argument;
    struct bufferevent *stream = door->stream;
    if (door->awaits_chunks)
        seek_room(door);
    else
        (void)evbuffer_prepend_buffer(bufferevent_get_input(stream), door->early);
    bufferevent_trigger(stream, EV_READ, 0);
}

bool start_gate(gate *door)
{
    door->stream = evhttp_connection_get_bufferevent(door->http);
    door->early = evbuffer_new();
    door->resumption = evtimer_new(bufferevent_get_base(door->stream), on_resumed, door);
    door->watch = evbuffer_add_cb(bufferevent_get_input(door->stream), on_input, door);
    close_gate(door);
    return door->early && door->resumption && door->watch;
}

void release_gate(gate *door)
{
    if (door->watch)
        evbuffer_remove_cb_entry(bufferevent_get_input(door->stream), door->watch);
    if (door->early)
        evbuffer_free(door->early);
    if (door->resumption)
        event_free(door->resumption);
}

void gate_request(gate *door, struct evhttp_request *request)
{
    close_gate(door);
    door->awaits_head = false;
    door->discards = door->refused_body;
    if (door->discards)
        evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");
    inspect(door);
}

/* Closing on a client that is still sending would reset the connection, and lose the answer. So
 * libevent is told to keep it, and the client closes first. */
static void linger(gate *door, struct evhttp_request *request)
{
    struct evkeyvalq *asked = evhttp_request_get_input_headers(request);
    evhttp_clear_headers(evhttp_request_get_output_headers(request));
    evhttp_clear_headers(asked);
    evhttp_add_header(asked, "Connection", "keep-alive");
    (void)shutdown(bufferevent_getfd(door->stream), SHUT_WR);
}

void gate_answer(gate *door, struct evhttp_request *request)
{
    if (door->discards)
        linger(door, request);
    door->awaits_head = true;
    /* libevent is about to parse whatever is in the stream, and would not heed the watermark. */
    (void)evbuffer_add_buffer(door->early, bufferevent_get_input(door->stream));
    if (evbuffer_get_length(door->early) > 0)
        event_active(door->resumption, EV_TIMEOUT, 0);
}
