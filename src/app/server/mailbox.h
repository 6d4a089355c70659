/* Queues between threads. Whoever has taken a letter owns it. */
#ifndef ISB_APP_SERVER_MAILBOX_H
#define ISB_APP_SERVER_MAILBOX_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct letter {
    struct letter *next;
    bool is_update;         /* else it is a call */
    uint64_t tenant, round; /* for post_in_turn */
} letter;

typedef struct letters {
    letter *first, *last;
    size_t count;
} letters;

void add_letter(letters *list, letter *item);
/* The first, or NULL. */
letter *pop_letter(letters *list);

typedef struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t arrival, departure;
    letters waiting;
    uint64_t round; /* the one after that of the last letter taken */
    bool closed;
    int bell; /* an eventfd that is written to when letters come, or -1 */
} mailbox;

#define NEW_MAILBOX(its_bell)                         \
    ((mailbox){.lock = PTHREAD_MUTEX_INITIALIZER,     \
               .arrival = PTHREAD_COND_INITIALIZER,   \
               .departure = PTHREAD_COND_INITIALIZER, \
               .bell = (its_bell)})

void post_all(mailbox *box, letters list);
void post(mailbox *box, letter *item);
/* Each round of letters has one of each tenant, so many from one do not hold up another's. */
void post_in_turn(mailbox *box, letter *item);

/* NULL if there is none; or with `waits`, if there is none and the box is closed. */
letter *take_letter(mailbox *box, bool waits);
/* Returns once fewer than `most` letters wait, or the box is closed. */
void await_room(mailbox *box, size_t most);
void close_mailbox(mailbox *box);

#endif
