/* generate, score and tokenize: requests stream in, and answers out in the same order. */
#include "../common/terminal.h"
#include "commands.h"
#include "input.h"
#include "journal.h"
#include "loaded.h"
#include "openai_batch.h"
#include "output.h"
#include "result.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Answers that may wait for an earlier one. This bounds the memory of a job of any length. */
    WINDOW = 8192,
    MAX_REPORTED_FAILURES = 10,
};

/* The place of one sample in the output. */
typedef struct answer {
    json_t *id;
    char place[32];
    size_t n_prompt_tokens;
    size_t n_streamed_bytes;
    journal_entry entry;
    bool finished;
    char *line; /* what is left to write, or NULL for nothing at all */
    size_t line_bytes;
} answer;

typedef struct batch {
    const options *flags;
    loaded_model loaded;
    isb_engine *engine; /* NULL for tokenize */
    input source;
    bool source_ended;
    isb_error source_failure; /* reported once all that was read is answered */
    FILE *output;
    journal log;
    bool writes_text, writes_to_terminal;

    input_request current; /* has an id while some of its samples wait for room in the window */
    parsed_request parsed;
    uint64_t current_hash;
    answer window[WINDOW];
    uint64_t n_opened, n_written, n_failed, n_reported;
    double start_time;
} batch;

static answer *open_answer(batch *job)
{
    answer *slot = &job->window[job->n_opened++ % WINDOW];
    *slot = (answer){.id = json_incref(job->current.id),
                     .n_prompt_tokens = job->parsed.n_prompt_tokens,
                     .entry = {job->current_hash, ANSWERED}};
    memcpy(slot->place, job->current.place, sizeof slot->place);
    return slot;
}

static void release_answer(answer *slot)
{
    json_decref(slot->id);
    free(slot->line);
}

static bool finish_with_json(answer *slot, json_t *object, isb_error *err)
{
    slot->line = json_dumps(object, 0);
    json_decref(object);
    if (!slot->line)
        return fail_memory(err);
    slot->line_bytes = strlen(slot->line);
    slot->finished = true;
    return true;
}

static bool finish_with_error(batch *job, answer *slot, const char *cause, isb_error *err)
{
    isb_error placed;
    set_failure(&placed, "%s: %s", slot->place, cause);
    job->n_failed++;
    if (job->n_reported++ < MAX_REPORTED_FAILURES)
        report("%s", placed.message);
    slot->finished = true;
    return job->writes_text || finish_with_json(slot, error_json(slot->id, placed.message), err);
}

static void drop_current(batch *job)
{
    json_decref(job->current.object);
    json_decref(job->current.id);
    job->current = (input_request){0};
    release_request(&job->parsed);
}

static bool refuse_current(batch *job, const isb_error *cause, isb_error *err)
{
    answer *slot = open_answer(job);
    slot->entry.verdict = REFUSED;
    bool ok = finish_with_error(job, slot, cause->message, err);
    drop_current(job);
    return ok;
}

static bool start_sample(batch *job, isb_error *err)
{
    isb_request *request = &job->parsed.request;
    if (!job->engine) {
        json_t *tokens = tokens_json(job->current.id, job->loaded.tokenizer, request->prompt,
                                     request->n_prompt_tokens);
        bool ok = finish_with_json(open_answer(job), tokens, err);
        drop_current(job);
        return ok;
    }
    isb_error cause;
    request->user = &job->window[job->n_opened % WINDOW];
    if (isb_engine_submit(job->engine, request, NULL, &cause) != ISB_OK)
        return refuse_current(job, &cause, err);
    open_answer(job);
    if (++request->sample_index == job->parsed.n_samples)
        drop_current(job);
    return true;
}

/* Passes over the current request's samples that an earlier run has written. */
static bool skip_kept(batch *job, isb_error *err)
{
    while (job->current.id && job->log.is_replaying) {
        journal_entry kept = {job->current_hash, NOT_WRITTEN};
        isb_request *request = &job->parsed.request;
        bool is_last = request->sample_index + 1 >= job->parsed.n_samples;
        if (!replay_line(&job->log, job->current.place, &kept, is_last ? NULL : &request->seed,
                         err))
            return false;
        if (kept.verdict == NOT_WRITTEN)
            break;
        job->n_written = ++job->n_opened;
        job->n_failed += kept.verdict != ANSWERED;
        request->sample_index++;
        if (is_last || kept.verdict == REFUSED)
            drop_current(job);
        show_progress("resuming: %" PRIu64 " answers checked", job->n_written);
    }
    return true;
}

/* `cause` says why the request has no object, if it has none. */
static bool begin_current(batch *job, isb_error *cause, isb_error *err)
{
    if (!job->current.id)
        return fail_memory(err);
    parsed_request *parsed = &job->parsed;
    bool is_valid = job->current.object &&
                    parse_any_request(&job->loaded.requests, job->current.object, parsed, cause);
    if (!is_valid)
        release_request(parsed);
    if (job->flags->command == SCORE) {
        parsed->request.score_from = 1;
        parsed->request.max_tokens = 0;
        parsed->n_samples = 1;
    }
    if (job->log.file && !hash_request(job->current.object, &parsed->request, &job->current_hash))
        return fail_memory(err);
    return skip_kept(job, err) && (is_valid || !job->current.id || refuse_current(job, cause, err));
}

/* A full batch waits in the engine, so that a step never lacks work. */
static bool has_room(batch *job)
{
    const isb_engine_stats *stats = job->engine ? isb_engine_describe(job->engine) : NULL;
    return job->n_opened - job->n_written < WINDOW &&
           (!stats || stats->n_waiting < (uint64_t)stats->max_batch);
}

static bool take_requests(batch *job, isb_error *err)
{
    bool ok = true;
    while (ok && !job->source_ended && has_room(job) && !interruption()) {
        if (job->current.id) {
            ok = start_sample(job, err);
            continue;
        }
        isb_error cause;
        bool is_idle = job->n_opened == job->n_written;
        input_event event = next_request(&job->source, is_idle, &job->current, &cause);
        if (event == INPUT_BROKEN)
            job->source_failure = cause;
        job->source_ended = event == INPUT_END || event == INPUT_BROKEN;
        if (event != INPUT_REQUEST)
            break;
        ok = begin_current(job, &cause, err);
    }
    return ok;
}

/* The first unwritten answer streams. The others keep their text for later. */
static bool take_text(batch *job, answer *slot, const isb_result *result, isb_error *err)
{
    if (slot == &job->window[job->n_written % WINDOW]) {
        fwrite(result->text + slot->n_streamed_bytes, 1,
               result->text_bytes - slot->n_streamed_bytes, job->output);
        slot->n_streamed_bytes = result->text_bytes;
    }
    if (result->finish == ISB_UNFINISHED)
        return true;
    slot->line_bytes = result->text_bytes - slot->n_streamed_bytes;
    slot->line = malloc(slot->line_bytes + 1);
    if (!slot->line)
        return fail_memory(err);
    memcpy(slot->line, result->text + slot->n_streamed_bytes, slot->line_bytes);
    slot->finished = true;
    return true;
}

static bool take_result(batch *job, const isb_result *result, isb_error *err)
{
    answer *slot = result->user;
    if (result->finish == ISB_FAILED) {
        slot->entry.verdict = FAILED;
        return finish_with_error(job, slot, result->error->message, err);
    }
    if (job->writes_text)
        return take_text(job, slot, result, err);
    if (result->finish == ISB_UNFINISHED)
        return true;
    const char *fingerprint = job->loaded.info->fingerprint;
    json_t *object = job->flags->command == SCORE
                         ? score_json(slot->id, result, slot->n_prompt_tokens, fingerprint)
                         : generation_json(slot->id, result, fingerprint);
    return finish_with_json(slot, object, err);
}

/* The journal goes first, so that it knows every byte of the output, whenever the job dies. */
static bool record_finished(batch *job, isb_error *err)
{
    for (uint64_t index = job->n_written; index < job->n_opened; index++) {
        const answer *slot = &job->window[index % WINDOW];
        if (!slot->finished)
            break;
        record_line(&job->log, slot->entry, (isb_string){slot->line, slot->line_bytes});
    }
    return flush_journal(&job->log, err);
}

static bool write_finished(batch *job, isb_error *err)
{
    if (job->log.file && !record_finished(job, err))
        return false;
    /* Nothing may follow a write that failed: the file would have a gap. */
    for (; job->n_written < job->n_opened && !ferror(job->output); job->n_written++) {
        answer *slot = &job->window[job->n_written % WINDOW];
        if (!slot->finished)
            break;
        if (job->writes_to_terminal)
            clear_progress();
        if (slot->line)
            fwrite(slot->line, 1, slot->line_bytes, job->output);
        if ((slot->line || slot->n_streamed_bytes) && !ferror(job->output))
            fputc('\n', job->output);
        release_answer(slot);
    }
    return flush_output(job->output, job->flags, err);
}

static bool step(batch *job, isb_error *err)
{
    if (!job->engine || !isb_engine_busy(job->engine))
        return true;
    /* When the device fails, so does every request, and each says why in its place. But a job that
     * can be resumed stops, since it would keep those lines as answers. */
    isb_error cause;
    if (isb_engine_step(job->engine, &cause) != ISB_OK && job->log.file)
        return fail(err, "%s. Stopped after %" PRIu64 " answers: carry on with --resume",
                    cause.message, job->n_written);
    for (const isb_result *result; (result = isb_engine_next_result(job->engine));)
        if (!take_result(job, result, err))
            return false;
    const isb_engine_stats *stats = isb_engine_describe(job->engine);
    show_progress("%" PRIu64 " of %" PRIu64 "%s answered, %" PRIu64 " running, %.0f tokens/s",
                  job->n_opened - stats->n_running - stats->n_waiting, job->n_opened,
                  job->source_ended ? "" : "+", stats->n_running,
                  (double)stats->n_computed_tokens / (seconds_now() - job->start_time));
    return true;
}

static bool set_up(batch *job, isb_error *err)
{
    const options *flags = job->flags;
    if (!open_input(&job->source, flags, err) || !check_output(flags, err) ||
        !check_journal(flags, err) || !load_model(&job->loaded, flags, &job->source, err))
        return false;
    if (job->loaded.model &&
        isb_engine_create(job->loaded.model, &flags->engine, &job->engine, err))
        return false;
    job->output = open_output(flags, err);
    if (!job->output ||
        !open_journal(&job->log, flags, job->output, &job->source, &job->loaded, err))
        return false;
    job->writes_text = writes_text(flags);
    job->writes_to_terminal = isatty(fileno(job->output));
    if (job->writes_text && job->writes_to_terminal)
        silence_progress();
    job->start_time = seconds_now();
    return true;
}

static bool answer_all(batch *job, isb_error *err)
{
    while (!job->source_ended || job->n_written < job->n_opened) {
        if (interruption())
            return fail(err, "interrupted after %" PRIu64 " answers", job->n_written);
        if (!take_requests(job, err) || !step(job, err) || !write_finished(job, err))
            return false;
    }
    if (job->source_failure.status != ISB_OK)
        return fail(err, "%s", job->source_failure.message);
    if (!finish_replay(&job->log, err))
        return false;
    if (job->n_failed && (job->n_opened > 1 || !job->n_reported))
        return fail(err, "%" PRIu64 " of %" PRIu64 " requests failed", job->n_failed,
                    job->n_opened);
    /* A lone request's failure has been reported already. */
    *err = (isb_error){ISB_OK, ""};
    return job->n_failed == 0;
}

bool run_requests(const options *flags, isb_error *err)
{
    batch *job = calloc(1, sizeof *job);
    if (!job)
        return fail_memory(err);
    job->flags = flags;
    bool ok = set_up(job, err) && answer_all(job, err);
    isb_error later;
    close_journal(&job->log);
    if (job->output)
        ok = close_output(job->output, flags, ok ? err : &later) && ok;

    isb_engine_destroy(job->engine);
    for (uint64_t index = job->n_written; index < job->n_opened; index++)
        release_answer(&job->window[index % WINDOW]);
    drop_current(job);
    close_input(&job->source);
    unload_model(&job->loaded);
    free(job);
    return ok;
}
