#include "app/server/mailbox.h"

#include <sys/eventfd.h>

static void join(letters *list, letters more)
{
    *(list->first ? &list->last->next : &list->first) = more.first;
    list->last = more.last;
    list->count += more.count;
}

void add_letter(letters *list, letter *item)
{
    item->next = NULL;
    join(list, (letters){item, item, 1});
}

letter *pop_letter(letters *list)
{
    letter *first = list->first;
    if (first) {
        list->first = first->next;
        list->count--;
    }
    return first;
}

void post_all(mailbox *box, letters list)
{
    if (!list.first)
        return;
    pthread_mutex_lock(&box->lock);
    join(&box->waiting, list);
    pthread_cond_signal(&box->arrival);
    pthread_mutex_unlock(&box->lock);
    if (box->bell >= 0)
        (void)eventfd_write(box->bell, 1);
}

void post(mailbox *box, letter *item)
{
    item->next = NULL;
    post_all(box, (letters){item, item, 1});
}

void post_in_turn(mailbox *box, letter *item)
{
    pthread_mutex_lock(&box->lock);
    item->round = box->round;
    for (const letter *one = box->waiting.first; one; one = one->next)
        if (one->tenant == item->tenant)
            item->round = one->round + 1;
    letter **link = &box->waiting.first;
    while (*link && (*link)->round <= item->round)
        link = &(*link)->next;
    item->next = *link;
    *link = item;
    if (!item->next)
        box->waiting.last = item;
    box->waiting.count++;
    pthread_cond_signal(&box->arrival);
    pthread_mutex_unlock(&box->lock);
}

letter *take_letter(mailbox *box, bool waits)
{
    pthread_mutex_lock(&box->lock);
    while (waits && !box->waiting.first && !box->closed)
        pthread_cond_wait(&box->arrival, &box->lock);
    letter *first = pop_letter(&box->waiting);
    if (first) {
        box->round = first->round + 1;
        pthread_cond_signal(&box->departure);
    }
    pthread_mutex_unlock(&box->lock);
    return first;
}

void await_room(mailbox *box, size_t most)
{
    pthread_mutex_lock(&box->lock);
    while (box->waiting.count >= most && !box->closed)
        pthread_cond_wait(&box->departure, &box->lock);
    pthread_mutex_unlock(&box->lock);
}

void close_mailbox(mailbox *box)
{
    pthread_mutex_lock(&box->lock);
    box->closed = true;
    pthread_cond_broadcast(&box->arrival);
    pthread_cond_broadcast(&box->departure);
    pthread_mutex_unlock(&box->lock);
}
