#include "app/server/workers.h"

#include "json/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    /* Steps can be faster than the writing of their results, which would pile up without end. */
    MAX_UNWRITTEN_LETTERS = 256,
};

void post_call(workers *team, call *asked)
{
    post_in_turn(asked->body_bytes > SMALL_BYTES ? &team->large_bodies : &team->small_bodies,
                 &asked->letter);
}

/* Writing out a million tokens would stall the network's thread, and every client with it. */
static void write_reply(call *asked)
{
    size_t n_bytes = 0;
    char *text = isb_json_write(asked->reply, 0, &n_bytes);
    json_decref(asked->reply);
    asked->reply = text ? isb_json_verbatim((isb_string){text, n_bytes}) : NULL;
    free(text);
    if (!asked->reply)
        (void)refuse_memory(&asked->refusal);
}

static void *read_calls(workers *team, mailbox *box)
{
    for (call *asked; (asked = (call *)take_letter(box, true));) {
        if (!atomic_load(&asked->abandoned))
            read_call(asked);
        if (asked->reply)
            write_reply(asked);
        memcpy(asked->salt.identity, asked->asked.identity_hash, sizeof asked->salt.identity);
        post(asked->n_choices ? &team->to_stepper : &team->to_network, &asked->letter);
    }
    return NULL;
}

static void *read_small(void *team)
{
    return read_calls(team, &((workers *)team)->small_bodies);
}

static void *read_large(void *team)
{
    return read_calls(team, &((workers *)team)->large_bodies);
}

static void *copy_to(char **room, const void *from, size_t n_bytes)
{
    char *start = *room;
    *room += n_bytes;
    return n_bytes ? memcpy(start, from, n_bytes) : start;
}

static update *make_update(choice *one, const isb_result *result)
{
    size_t first = one->n_sent_tokens;
    size_t n_tokens = result->n_reported - first;
    size_t n_top = (size_t)result->n_top;
    size_t n_bytes = result->text_bytes - one->n_sent_bytes;
    update *news =
        malloc(sizeof *news + n_bytes +
               n_tokens * (sizeof(int32_t) + sizeof(float) + n_top * sizeof(isb_token_value)));
    if (!news)
        return NULL;
    *news = (update){.letter.is_update = true,
                     .choice = one,
                     .finish = result->finish,
                     .n_cached_tokens = result->n_cached_tokens,
                     .n_tokens = n_tokens,
                     .n_scored = first ? 0 : result->n_prompt_tokens - result->first_reported,
                     .n_top = result->n_top,
                     .stop_index = result->stop_index,
                     .stop_token = result->stop_token};
    char *room = (char *)(news + 1);
    if (n_tokens > 0) {
        news->token_ids = copy_to(&room, result->token_ids + result->first_reported + first,
                                  n_tokens * sizeof(int32_t));
        news->logprobs = copy_to(&room, result->logprobs + first, n_tokens * sizeof(float));
    }
    if (n_tokens * n_top > 0)
        news->top = copy_to(&room, result->top_logprobs + first * n_top,
                            n_tokens * n_top * sizeof *news->top);
    news->text = (isb_string){copy_to(&room, result->text + one->n_sent_bytes, n_bytes), n_bytes};
    one->n_sent_tokens = result->n_reported;
    one->n_sent_bytes = result->text_bytes;
    return news;
}

/* A sequence that has outgrown the cache would do so again, so its client must not retry. */
static int failure_status(const workers *team, const isb_result *result)
{
    int64_t cache_tokens = isb_engine_describe(team->engine)->cache_tokens;
    return (int64_t)result->n_tokens > cache_tokens ? STATUS_BAD_REQUEST : status_of(result->error);
}

static bool take_result(const workers *team, const isb_result *result, letters *outgoing)
{
    choice *one = result->user;
    call *asked = one->call;
    refusal *why = &asked->refusal;
    if (result->finish != ISB_UNFINISHED) {
        one->id = 0;
        asked->n_in_engine--;
    }
    if (why->status || result->finish == ISB_CANCELLED)
        return true;
    if (result->finish == ISB_FAILED)
        return refuse_as(why, failure_status(team, result), "", "%s", result->error->message);
    if (asked->asked.logprobs && !asked->asked.stream) {
        asked->n_logprobs += result->n_reported * (size_t)(result->n_top + 1) - one->n_logprobs;
        one->n_logprobs = result->n_reported * (size_t)(result->n_top + 1);
        if (asked->n_logprobs > MAX_LOGPROBS)
            return refuse_as(why, STATUS_TOO_LARGE, "logprobs",
                             "the answer has more than %d logprobs: stream it", MAX_LOGPROBS);
    }
    if (!asked->asked.stream && result->finish == ISB_UNFINISHED)
        return true;
    update *news = make_update(one, result);
    if (news)
        add_letter(outgoing, &news->letter);
    return news || refuse_memory(why);
}

static void publish_report(workers *team, bool device_failed)
{
    engine_report report = {*isb_engine_describe(team->engine), device_failed};
    report.stats.n_waiting += count_unsubmitted(&team->calls);
    pthread_mutex_lock(&team->report_lock);
    team->report = report;
    pthread_mutex_unlock(&team->report_lock);
}

static void *run_stepper(void *argument)
{
    workers *team = argument;
    lanes *calls = &team->calls;
    bool device_failed = false;
    for (;;) {
        for (call *asked; (asked = (call *)take_letter(&team->to_stepper, !calls->first));)
            if (!enter_lane(calls, asked))
                post(&team->to_network, &asked->letter);
        if (!calls->first)
            return NULL;
        letters outgoing = {0};
        feed_engine(calls);
        if (isb_engine_busy(team->engine)) {
            device_failed = isb_engine_step(team->engine, NULL) != ISB_OK;
            for (const isb_result *result; (result = isb_engine_next_result(team->engine));)
                (void)take_result(team, result, &outgoing);
        }
        sweep_lanes(calls, &outgoing);
        publish_report(team, device_failed);
        await_room(&team->to_network, MAX_UNWRITTEN_LETTERS);
        post_all(&team->to_network, outgoing);
    }
}

bool start_workers(workers *team, isb_engine *engine, uint64_t max_queue, isb_error *err)
{
    *team = (workers){
        .engine = engine,
        .calls = {.engine = engine, .max_queue = max_queue},
        .small_bodies = NEW_MAILBOX(-1),
        .large_bodies = NEW_MAILBOX(-1),
        .to_stepper = NEW_MAILBOX(-1),
        .to_network = NEW_MAILBOX(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
        .report_lock = PTHREAD_MUTEX_INITIALIZER,
        .report.stats = *isb_engine_describe(engine),
    };
    int error =
        team->to_network.bell < 0 ? errno : pthread_create(&team->stepper, NULL, run_stepper, team);
    team->has_stepper = error == 0;
    while (error == 0 && team->n_readers < N_READERS) {
        error = pthread_create(&team->readers[team->n_readers], NULL,
                               team->n_readers % 2 ? read_small : read_large, team);
        team->n_readers += error == 0;
    }
    return error == 0 || fail(err, "cannot start the server's threads: %s", strerror(error));
}

void stop_workers(workers *team)
{
    close_mailbox(&team->to_network);
    close_mailbox(&team->small_bodies);
    close_mailbox(&team->large_bodies);
    for (size_t i = 0; i < team->n_readers; i++)
        pthread_join(team->readers[i], NULL);
    close_mailbox(&team->to_stepper);
    if (team->has_stepper)
        pthread_join(team->stepper, NULL);
    if (team->to_network.bell >= 0)
        close(team->to_network.bell);
}

engine_report read_report(workers *team)
{
    pthread_mutex_lock(&team->report_lock);
    engine_report report = team->report;
    pthread_mutex_unlock(&team->report_lock);
    return report;
}
