#include "app/server/lanes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    LANES_OF_A_SIZE = 4,      /* for each user that a tenant names */
    MOST_LANES_OF_A_SIZE = 8, /* for each tenant, however many users it names */
    QUEUE_SHARE = 8, /* a tenant that has less than this part of the queue is not refused */
};

typedef struct lane {
    struct lane *next;
    uint64_t group, tenant;
    bool is_for_small;
    call *calls;        /* oldest first */
    size_t n_in_engine; /* while it is being fed */
} lane;

static bool submit(lanes *all, const lane *own, call *asked, size_t index)
{
    choice *one = &asked->api.choices[index];
    isb_request request = request_of_choice(one);
    request.group = own->group;
    request.cache_salt = (isb_string){(const char *)&asked->salt, sizeof asked->salt};
    if (isb_engine_submit(all->engine, &request, &one->id, &asked->api.refusal.cause) != ISB_OK) {
        asked->n_unsubmitted = 0;
        return refuse_for_cause(&asked->api.refusal, "");
    }
    asked->n_unsubmitted--;
    asked->n_in_engine++;
    return true;
}

static bool has_valid_tokens(const isb_request *request, int32_t vocab_size)
{
    for (size_t i = 0; i < request->n_prompt_tokens; i++)
        if (request->prompt[i] < 0 || request->prompt[i] >= vocab_size)
            return false;
    return request->n_prompt_tokens > 0;
}

/* The prompts share their settings, so if the engine takes this choice it will take them all. It
 * goes first, so that a bad call is refused before any work or output. */
static size_t most_doubtful_choice(const call *asked)
{
    size_t n_samples = asked->api.n_choices / asked->api.n_prompts;
    size_t longest = 0;
    for (size_t i = 0; i < asked->api.n_prompts; i++) {
        const isb_request *request = &asked->api.prompts[i].request;
        if (!has_valid_tokens(request, asked->api.model->vocab_size))
            return i * n_samples;
        if (request->n_prompt_tokens > asked->api.prompts[longest].request.n_prompt_tokens)
            longest = i;
    }
    return longest * n_samples;
}

/* Counts at most `most` sequences of each call. */
static size_t count_sequences(const lane *own, size_t most)
{
    size_t total = 0;
    for (const call *asked = own->calls; asked; asked = asked->next_in_lane) {
        size_t n_sequences = asked->n_in_engine + asked->n_unsubmitted;
        total += n_sequences < most ? n_sequences : most;
    }
    return total;
}

static bool check_queue(const lanes *all, call *asked)
{
    size_t max_batch = (size_t)isb_engine_describe(all->engine)->max_batch;
    uint64_t room = max_batch + all->max_queue;
    if (asked->api.n_choices > room)
        return refuse_as(&asked->api.refusal, STATUS_TOO_LARGE, "n",
                         "prompts times n is %zu, and the server holds %" PRIu64 " sequences",
                         asked->api.n_choices, room);
    size_t total = asked->api.n_choices < max_batch ? asked->api.n_choices : max_batch;
    size_t n_own = 0;
    for (const lane *one = all->first; one; one = one->next) {
        size_t n_sequences = count_sequences(one, max_batch);
        total += n_sequences;
        n_own += one->tenant == asked->letter.tenant ? n_sequences : 0;
    }
    return total <= room || n_own * QUEUE_SHARE < room ||
           refuse_as(&asked->api.refusal, STATUS_TOO_MANY, "",
                     "the queue of %" PRIu64 " sequences is full", all->max_queue);
}

typedef struct candidates {
    int n_lanes;
    lane *shortest;
} candidates;

static void consider(candidates *some, lane *one)
{
    some->n_lanes++;
    if (!some->shortest ||
        count_sequences(one, SIZE_MAX) < count_sequences(some->shortest, SIZE_MAX))
        some->shortest = one;
}

/* A lane is the user's whose call is its oldest. NULL if memory runs out. */
static lane *choose_lane(lanes *all, const call *asked)
{
    size_t step_tokens = (size_t)isb_engine_describe(all->engine)->max_step_tokens;
    bool is_small =
        asked->api.n_choices == 1 && asked->api.prompts[0].request.n_prompt_tokens <= step_tokens;
    candidates of_tenant = {0};
    candidates of_user = {0};
    lane **end = &all->first;
    for (; *end; end = &(*end)->next) {
        if ((*end)->tenant != asked->letter.tenant || (*end)->is_for_small != is_small)
            continue;
        consider(&of_tenant, *end);
        if (memcmp(&(*end)->calls->salt, &asked->salt, sizeof asked->salt) == 0)
            consider(&of_user, *end);
    }
    if (of_user.n_lanes >= LANES_OF_A_SIZE || of_tenant.n_lanes == MOST_LANES_OF_A_SIZE)
        return of_user.shortest ? of_user.shortest : of_tenant.shortest;
    *end = malloc(sizeof **end);
    if (*end)
        **end = (lane){NULL, ++all->last_group, asked->letter.tenant, is_small, NULL, 0};
    return *end;
}

bool enter_lane(lanes *all, call *asked)
{
    if (!check_queue(all, asked))
        return false;
    lane *own = choose_lane(all, asked);
    if (!own)
        return refuse_memory(&asked->api.refusal);
    call **end = &own->calls;
    while (*end)
        end = &(*end)->next_in_lane;
    *end = asked;
    asked->next_in_lane = NULL;
    asked->n_unsubmitted = asked->api.n_choices;
    asked->first_choice = most_doubtful_choice(asked);
    (void)submit(all, own, asked, asked->first_choice);
    return true;
}

/* Says whether the lane had a choice left. */
static bool submit_next(lanes *all, lane *own)
{
    call *asked = own->calls;
    while (asked && asked->n_unsubmitted == 0)
        asked = asked->next_in_lane;
    if (!asked)
        return false;
    size_t index = asked->api.n_choices - 1 - asked->n_unsubmitted;
    own->n_in_engine += submit(all, own, asked, index + (index >= asked->first_choice));
    return true;
}

/* Each lane gets its share of the batch, and those that can use more get what the others leave. */
void feed_engine(lanes *all)
{
    size_t max_batch = (size_t)isb_engine_describe(all->engine)->max_batch;
    size_t n_lanes = 0;
    size_t total = 0;
    for (lane *one = all->first; one; one = one->next, n_lanes++) {
        one->n_in_engine = 0;
        for (const call *asked = one->calls; asked; asked = asked->next_in_lane)
            one->n_in_engine += asked->n_in_engine;
        total += one->n_in_engine;
    }
    for (size_t before = SIZE_MAX; total != before;) {
        before = total;
        for (lane *one = all->first; one; one = one->next)
            if (total < max_batch || one->n_in_engine * n_lanes < max_batch)
                total += submit_next(all, one);
    }
}

static void cancel_call(lanes *all, call *asked)
{
    asked->n_unsubmitted = 0;
    for (size_t i = 0; i < asked->api.n_choices; i++)
        if (asked->api.choices[i].id)
            isb_engine_cancel(all->engine, asked->api.choices[i].id);
}

void cancel_lanes(lanes *all)
{
    for (const lane *one = all->first; one; one = one->next)
        for (call *asked = one->calls; asked; asked = asked->next_in_lane)
            cancel_call(all, asked);
}

bool any_call_started_over(const lanes *all)
{
    for (const lane *one = all->first; one; one = one->next)
        for (const call *asked = one->calls; asked; asked = asked->next_in_lane)
            if (asked->has_started_over)
                return true;
    return false;
}

static void sweep_lane(lanes *all, lane *own, letters *done)
{
    for (call **link = &own->calls; *link;) {
        call *asked = *link;
        if (asked->api.refusal.status || atomic_load(&asked->abandoned))
            cancel_call(all, asked);
        if (asked->n_in_engine + asked->n_unsubmitted > 0) {
            link = &asked->next_in_lane;
        } else {
            *link = asked->next_in_lane;
            add_letter(done, &asked->letter);
        }
    }
}

void sweep_lanes(lanes *all, letters *done)
{
    for (lane **link = &all->first; *link;) {
        lane *own = *link;
        sweep_lane(all, own, done);
        if (own->calls) {
            link = &own->next;
        } else {
            *link = own->next;
            free(own);
        }
    }
}

size_t count_unsubmitted(const lanes *all)
{
    size_t total = 0;
    for (const lane *one = all->first; one; one = one->next)
        for (const call *asked = one->calls; asked; asked = asked->next_in_lane)
            total += asked->n_unsubmitted;
    return total;
}
