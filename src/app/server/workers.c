#include "app/server/workers.h"

#include "app/server/control.h"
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

/* Only picks the reader, so a wrong guess does no harm. */
static bool may_have_rule(const call *asked)
{
    static const char *const keys[] = {"schema\"", "\"structur", "\"strict\"", "\"tool_choice\"",
                                       "\"parallel_tool_calls\""};
    for (size_t i = 0; asked->body_bytes > 0 && i < COUNT(keys); i++)
        if (memmem(asked->body, asked->body_bytes, keys[i], strlen(keys[i])))
            return true;
    return false;
}

void post_call(workers *team, call *asked)
{
    post_in_turn(asked->body_bytes > SMALL_BYTES ? &team->large_bodies
                 : may_have_rule(asked)          ? &team->rule_bodies
                                                 : &team->small_bodies,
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
        (void)refuse_memory(&asked->api.refusal);
}

static void *read_calls(workers *team, mailbox *box)
{
    for (call *asked; (asked = (call *)take_letter(box, true));) {
        bool is_wanted = !atomic_load(&asked->abandoned);
        pthread_rwlock_rdlock(&team->model_lock);
        if (is_wanted)
            read_call(asked);
        pthread_rwlock_unlock(&team->model_lock);
        if (asked->reply)
            write_reply(asked);
        memcpy(asked->salt.identity, asked->api.asked.identity_hash, sizeof asked->salt.identity);
        bool is_order = is_wanted && asked->order.kind && !asked->api.refusal.status;
        post(asked->api.n_choices || is_order ? &team->to_stepper : &team->to_network,
             &asked->letter);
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

static void *read_rules(void *team)
{
    return read_calls(team, &((workers *)team)->rule_bodies);
}

static void *copy_to(char **room, const void *from, size_t n_bytes)
{
    char *start = *room;
    *room += n_bytes;
    return n_bytes ? memcpy(start, from, n_bytes) : start;
}

/* NULL if memory runs out. */
static mailed_update *copy_update(update news)
{
    size_t ids_bytes = news.n_tokens * sizeof *news.token_ids;
    size_t logprobs_bytes = news.n_tokens * sizeof *news.logprobs;
    size_t top_bytes = news.n_tokens * (size_t)news.n_top * sizeof *news.top;
    mailed_update *mail =
        malloc(sizeof *mail + ids_bytes + logprobs_bytes + top_bytes + news.text.n_bytes);
    if (!mail)
        return NULL;
    char *room = (char *)(mail + 1);
    news.token_ids = copy_to(&room, news.token_ids, ids_bytes);
    news.logprobs = copy_to(&room, news.logprobs, logprobs_bytes);
    news.top = copy_to(&room, news.top, top_bytes);
    news.text.text = copy_to(&room, news.text.text, news.text.n_bytes);
    *mail = (mailed_update){.letter.is_update = true, .news = news};
    return mail;
}

static bool has_generated(const isb_result *result)
{
    return result->n_tokens > result->n_prompt_tokens;
}

static bool take_result(const workers *team, const isb_result *result, letters *outgoing)
{
    choice *one = result->user;
    call *asked = call_of(one);
    refusal *why = &asked->api.refusal;
    if (result->finish != ISB_UNFINISHED) {
        one->id = 0;
        asked->n_in_engine--;
    }
    if (why->status || !outgoing || (result->finish == ISB_CANCELLED && !has_generated(result)))
        return true;
    if (result->finish == ISB_FAILED)
        return refuse_result(team->calls.engine, result, why);
    if (asked->api.asked.logprobs && !asked->api.asked.stream) {
        asked->n_logprobs += result->n_reported * (size_t)(result->n_top + 1) - one->n_logprobs;
        one->n_logprobs = result->n_reported * (size_t)(result->n_top + 1);
        if (asked->n_logprobs > MAX_LOGPROBS)
            return refuse_as(why, STATUS_TOO_LARGE, "logprobs",
                             "the answer has more than %d logprobs: stream it", MAX_LOGPROBS);
    }
    if (!asked->api.asked.stream && result->finish == ISB_UNFINISHED)
        return true;
    mailed_update *mail = copy_update(next_update(result));
    asked->has_mailed = true;
    if (mail)
        add_letter(outgoing, &mail->letter);
    return mail || refuse_memory(why);
}

void step_engine(workers *team, letters *outgoing)
{
    team->device_failed = isb_engine_step(team->calls.engine, NULL) != ISB_OK;
    for (const isb_result *result; (result = isb_engine_next_result(team->calls.engine));)
        (void)take_result(team, result, outgoing);
}

static void publish_report(workers *team)
{
    engine_report report = {.stats = team->report.stats,
                            .device_failed = team->device_failed,
                            .is_paused = team->is_paused,
                            .is_sleeping = !team->calls.engine};
    if (team->calls.engine)
        report.stats = *isb_engine_describe(team->calls.engine);
    else
        report.stats.n_waiting = report.stats.n_running = report.stats.cache_tokens_held = 0;
    report.stats.n_waiting += count_unsubmitted(&team->calls);
    for (const letter *one = team->held.first; one; one = one->next)
        report.stats.n_waiting += ((const call *)one)->api.n_choices;
    snprintf(report.fingerprint, sizeof report.fingerprint, "%s",
             isb_model_describe(team->source.model)->fingerprint);
    pthread_mutex_lock(&team->report_lock);
    team->report = report;
    pthread_mutex_unlock(&team->report_lock);
}

static void begin_stopping(workers *team)
{
    team->is_stopping = true;
    team->is_paused = false;
}

/* Waits if there is nothing else to do. Gives false if no letter will ever come. */
static bool take_mail(workers *team)
{
    bool waits = !team->orders.first && (!team->calls.first || team->is_paused);
    for (letter *next; (next = take_letter(&team->to_stepper, waits)); waits = false) {
        if (next == &team->last_call)
            begin_stopping(team);
        else
            add_letter(((call *)next)->order.kind ? &team->orders : &team->held, next);
    }
    if (waits)
        begin_stopping(team);
    return !waits;
}

static void *run_stepper(void *argument)
{
    workers *team = argument;
    lanes *calls = &team->calls;
    for (bool is_open = true; is_open || calls->first;) {
        is_open = take_mail(team);
        letters outgoing = {0};
        follow_orders(team, &outgoing);
        admit_held(team, &outgoing);
        if (calls->first && !team->is_paused) {
            feed_engine(calls);
            if (isb_engine_busy(calls->engine))
                step_engine(team, &outgoing);
        }
        sweep_lanes(calls, &outgoing);
        publish_report(team);
        await_room(&team->to_network, MAX_UNWRITTEN_LETTERS);
        post_all(&team->to_network, outgoing);
    }
    return NULL;
}

void announce_stop(workers *team)
{
    post(&team->to_stepper, &team->last_call);
}

bool start_workers(workers *team, engine_source source, uint64_t max_queue, isb_error *err)
{
    *team = (workers){
        .source = source,
        .model_lock = PTHREAD_RWLOCK_INITIALIZER,
        .calls.max_queue = max_queue,
        .small_bodies = NEW_MAILBOX(-1),
        .large_bodies = NEW_MAILBOX(-1),
        .rule_bodies = NEW_MAILBOX(-1),
        .to_stepper = NEW_MAILBOX(-1),
        .to_network = NEW_MAILBOX(-1),
        .report_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (isb_engine_create(source.model, source.limits, &team->calls.engine, err) != ISB_OK)
        return false;
    publish_report(team);
    team->to_network.bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    int error =
        team->to_network.bell < 0 ? errno : pthread_create(&team->stepper, NULL, run_stepper, team);
    team->has_stepper = error == 0;
    void *(*const readers[])(void *) = {read_large, read_rules, read_small};
    while (error == 0 && team->n_readers < N_READERS) {
        error = pthread_create(&team->readers[team->n_readers], NULL,
                               readers[team->n_readers % COUNT(readers)], team);
        team->n_readers += error == 0;
    }
    return error == 0 || fail(err, "cannot start the server's threads: %s", strerror(error));
}

void stop_workers(workers *team)
{
    close_mailbox(&team->to_network);
    close_mailbox(&team->small_bodies);
    close_mailbox(&team->large_bodies);
    close_mailbox(&team->rule_bodies);
    for (size_t i = 0; i < team->n_readers; i++)
        pthread_join(team->readers[i], NULL);
    close_mailbox(&team->to_stepper);
    if (team->has_stepper)
        pthread_join(team->stepper, NULL);
    if (team->to_network.bell >= 0)
        close(team->to_network.bell);
    isb_engine_destroy(team->calls.engine);
}

engine_report read_report(workers *team)
{
    pthread_mutex_lock(&team->report_lock);
    engine_report report = team->report;
    pthread_mutex_unlock(&team->report_lock);
    return report;
}
