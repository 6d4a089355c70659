/* A first look at a request's line and headers, before libevent parses them and holds the body. */
#ifndef ISB_APP_SERVER_HEAD_H
#define ISB_APP_SERVER_HEAD_H

#include <isobatch/isobatch.h>

enum {
    MAX_HEAD_BYTES = 32 << 10,
    MAX_HEADERS = 256, /* each costs libevent three allocations, however short it is */
};

typedef enum head_state {
    HEAD_UNFINISHED,
    HEAD_WHOLE,
    HEAD_BAD, /* no HTTP, or past a limit */
} head_state;

typedef struct request_head {
    size_t n_bytes;      /* with the empty line at its end */
    uint64_t body_bytes; /* as declared */
    bool is_chunked;
    isb_string authorization; /* points into the text */
} request_head;

/* Of repeated headers the first counts, as for libevent. */
head_state scan_head(isb_string text, request_head *head);

/* Takes the headers that declare a body out of a whole head. The rest moves to the end of `text`,
 * and the result is where it starts. */
size_t strip_body_headers(char *text, size_t n_bytes);

#endif
