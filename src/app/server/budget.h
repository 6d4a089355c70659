/* One bound on the memory that all requests and answers hold. A tenant may hold no more than it
 * leaves free: half at most, so there is always room for the next. For the network's thread. */
#ifndef ISB_APP_SERVER_BUDGET_H
#define ISB_APP_SERVER_BUDGET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

enum {
    /* A body counts this many times: it is also held as values, and as token ids. */
    BODY_COST = 8,
    /* A body or a backlog of this size is always held. The cap on connections bounds them. */
    SMALL_BYTES = 32 << 10,
};

typedef struct holding {
    LIST_ENTRY(holding) link; /* while it has bytes */
    uint64_t tenant;
    size_t n_bytes;
} holding;

typedef struct budget {
    size_t max_bytes, n_bytes;
    LIST_HEAD(, holding) holdings;
} budget;

bool can_hold(const budget *all, uint64_t tenant, size_t n_more_bytes);

/* Sets a holding's size, whether or not there is room. Set it to 0 before it goes. */
void hold(budget *all, holding *one, uint64_t tenant, size_t n_bytes);

#endif
