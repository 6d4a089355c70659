#include "app/server/control.h"

#include "requests/values.h"

#include <stdlib.h>
#include <string.h>

static const char *fingerprint_of(const workers *team)
{
    return isb_model_describe(team->source.model)->fingerprint;
}

static void mail_empty_update(choice *one, bool starts_over, letters *outgoing)
{
    mailed_update *mail = malloc(sizeof *mail);
    if (!mail) {
        (void)refuse_memory(&one->exchange->refusal);
        return;
    }
    update news = {one, ISB_CANCELLED, .stop_index = -1, .stop_token = -1, .text = {"", 0}};
    *mail = (mailed_update){.letter.is_update = true, .starts_over = starts_over, .news = news};
    add_letter(outgoing, &mail->letter);
}

/* Takes every call out of the engine and the lanes. With `outgoing` NULL their output is dropped.
 */
static letters empty_lanes(workers *team, letters *outgoing)
{
    letters calls = {0};
    if (!team->calls.first)
        return calls;
    cancel_lanes(&team->calls);
    while (isb_engine_busy(team->calls.engine))
        step_engine(team, outgoing);
    sweep_lanes(&team->calls, &calls);
    return calls;
}

static void abort_calls(workers *team, letters *outgoing)
{
    letters calls = empty_lanes(team, outgoing);
    for (call *asked; (asked = (call *)pop_letter(&calls));) {
        for (size_t i = 0; i < asked->api.n_choices && !asked->api.refusal.status; i++)
            if (!asked->api.choices[i].has_ended)
                mail_empty_update(&asked->api.choices[i], false, outgoing);
        add_letter(outgoing, &asked->letter);
    }
}

static void start_over(call *asked, letters *outgoing)
{
    for (choice *one = asked->api.choices; one < asked->api.choices + asked->api.n_choices; one++) {
        one->n_sent_tokens = one->n_sent_bytes = one->n_logprobs = 0;
        one->has_ended = false;
    }
    asked->n_logprobs = 0;
    asked->has_started_over = true;
    mail_empty_update(asked->api.choices, true, outgoing);
}

/* They go before the calls that came later. */
static void restart_calls(workers *team, const char *cause, letters *outgoing)
{
    letters calls = empty_lanes(team, NULL);
    letters later = team->held;
    team->held = (letters){0};
    for (call *asked; (asked = (call *)pop_letter(&calls));) {
        if (!asked->api.refusal.status && asked->api.asked.stream && asked->has_mailed)
            (void)refuse_as(&asked->api.refusal, STATUS_UNAVAILABLE, "",
                            "%s while this stream was paused: send the request again", cause);
        if (!asked->api.refusal.status)
            start_over(asked, outgoing);
        add_letter(asked->api.refusal.status ? outgoing : &team->held, &asked->letter);
    }
    for (letter *next; (next = pop_letter(&later));)
        add_letter(&team->held, next);
}

static bool reset_cache(const workers *team)
{
    return !team->calls.engine || isb_engine_reset_prefix_cache(team->calls.engine);
}

static isb_status go_to_sleep(workers *team, const order *given, letters *outgoing, isb_error *err)
{
    restart_calls(team, "the server went to sleep", outgoing);
    isb_engine_destroy(team->calls.engine);
    team->calls.engine = NULL;
    /* No update would bring back the draft model's weights. */
    isb_status status =
        team->source.draft_model ? isb_model_sleep(team->source.draft_model, err) : ISB_OK;
    if (status != ISB_OK)
        return status;
    if (!given->discards_weights)
        return isb_model_sleep(team->source.model, err);
    isb_model_discard(team->source.model);
    return ISB_OK;
}

static isb_status wake(workers *team, const order *given, isb_error *err)
{
    const engine_source *source = &team->source;
    isb_status status = isb_model_wake(source->model, err);
    if (status == ISB_OK && source->draft_model)
        status = isb_model_wake(source->draft_model, err);
    if (status != ISB_OK || team->calls.engine || !given->wakes_cache)
        return status;
    /* An update may have widened the weights. */
    isb_engine_options limits = *source->limits;
    int64_t left = source->share_bytes - (int64_t)isb_model_describe(source->model)->weight_bytes;
    if (source->share_bytes > 0)
        limits.max_cache_bytes = left > 0 ? left : 1;
    return isb_engine_create(source->model, &limits, &team->calls.engine, err);
}

static isb_status update_weights(workers *team, const order *given, letters *outgoing,
                                 isb_error *err)
{
    char before[FINGERPRINT_BYTES];
    snprintf(before, sizeof before, "%s", fingerprint_of(team));
    pthread_rwlock_wrlock(&team->model_lock);
    isb_status status = isb_model_update_from(team->source.model, json_string_value(given->folder),
                                              team->source.loading, err);
    pthread_rwlock_unlock(&team->model_lock);
    /* A device that fails half way leaves other weights too. */
    if (status == ISB_OK || strcmp(before, fingerprint_of(team)) != 0)
        restart_calls(team, "the weights changed", outgoing);
    return status;
}

static void carry_out(workers *team, call *asked, letters *outgoing)
{
    const order *given = &asked->order;
    refusal *why = &asked->api.refusal;
    isb_status status = ISB_OK;
    json_t *reply = json_pack("{ss}", "status",
                              given->kind == PAUSE    ? "paused"
                              : given->kind == RESUME ? "resumed"
                                                      : "ok");
    if ((given->kind == PAUSE || given->kind == SLEEP) && given->mode == ABORT)
        abort_calls(team, outgoing);
    switch (given->kind) {
    case PAUSE:
        team->is_paused = !team->is_stopping;
        if (given->clears_cache && given->mode != KEEP)
            (void)reset_cache(team);
        break;
    case RESUME:
        team->is_paused = false;
        break;
    case SLEEP:
        status = go_to_sleep(team, given, outgoing, &why->cause);
        break;
    case WAKE:
        status = wake(team, given, &why->cause);
        break;
    case RESET_CACHE:
        if (given->resets_running)
            restart_calls(team, "the cache was reset", outgoing);
        reply = put(reply, "success", json_boolean(reset_cache(team)));
        break;
    default:
        status = update_weights(team, given, outgoing, &why->cause);
        reply = put(reply, "system_fingerprint", json_string(fingerprint_of(team)));
        if (given->kind == CALL_METHOD)
            reply = put(reply, "results", json_pack("[n]"));
    }
    asked->reply = reply;
    if (status == ISB_NO_MEMORY || status == ISB_DEVICE || status == ISB_IO)
        set_refusal(why, STATUS_INTERNAL, "");
    else if (status != ISB_OK)
        set_refusal(why, STATUS_BAD_REQUEST, "");
    else if (!reply)
        (void)refuse_memory(why);
}

/* No call starts over twice, or one that outlasts the time between updates would never end. */
static bool waits_for_calls(const workers *team, const order *given)
{
    if (given->kind == PAUSE || given->kind == SLEEP)
        return given->mode == WAIT || (given->mode == KEEP && any_call_started_over(&team->calls));
    return given->kind != RESUME && given->kind != WAKE;
}

void follow_orders(workers *team, letters *outgoing)
{
    for (call *asked; (asked = (call *)team->orders.first);) {
        if (team->calls.first && !team->is_paused && waits_for_calls(team, &asked->order))
            return;
        (void)pop_letter(&team->orders);
        carry_out(team, asked, outgoing);
        add_letter(outgoing, &asked->letter);
    }
}

void admit_held(workers *team, letters *outgoing)
{
    bool may_run = team->calls.engine && !team->is_paused && !team->orders.first;
    letters held = team->held;
    team->held = (letters){0};
    for (call *asked; (asked = (call *)pop_letter(&held));) {
        if (may_run) {
            snprintf(asked->api.fingerprint, sizeof asked->api.fingerprint, "%s",
                     fingerprint_of(team));
            if (enter_lane(&team->calls, asked))
                continue;
        } else if (team->is_stopping && !team->calls.engine) {
            (void)refuse_as(&asked->api.refusal, STATUS_UNAVAILABLE, "",
                            "the server is asleep, and shutting down");
        }
        bool has_ended = asked->api.refusal.status || atomic_load(&asked->abandoned);
        add_letter(has_ended ? outgoing : &team->held, &asked->letter);
    }
}
