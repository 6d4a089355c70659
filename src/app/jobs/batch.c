#include "app/jobs/batch.h"
#include "app/base/terminal.h"
#include "app/jobs/openai_batch.h"
#include "app/jobs/openai_output.h"
#include "app/jobs/replay.h"
#include "app/jobs/result.h"
#include "json/json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Answers that may wait for an earlier one, and their bytes. These bound the memory of a job of
     * any length. */
    WINDOW = 8192,
    WINDOW_BYTES = 128 << 20,
    MAX_REPORTED_FAILURES = 10,
};

/* The place of one line in the output: of a sample, or in OpenAI's format of a whole request. */
typedef struct answer {
    json_t *id, *row; /* until it is finished, as are the next and the format's tools */
    openai_line *openai;
    char place[32];
    char date[sizeof "YYYY-MM-DD"];
    int32_t sample_index, n_completion_top, n_prompt_top;
    chat_format format;
    size_t n_prompt_tokens;
    size_t n_streamed_bytes;
    journal_entry entry;
    earlier_line earlier; /* without its text */
    bool finished;
    char *line; /* what is left to write, or NULL for nothing at all */
    size_t line_bytes;
} answer;

/* The request whose samples are being taken. It has an id until the last one is. */
typedef struct current_request {
    input_request given;
    parsed_request parsed;
    openai_line *openai; /* in its place, for OpenAI's format */
    isb_error refusal;   /* if it could not be parsed */
    request_hashes hashes;
    bool has_no_more_lines; /* in the earlier run's output */
} current_request;

typedef struct batch {
    const job_options *flags;
    loaded_model loaded;
    served_model served; /* for OpenAI's format */
    isb_engine *engine;  /* NULL for tokenize */
    input source;
    bool source_ended;
    isb_error source_failure; /* reported once all that was read is answered */
    table_writer table;
    output out;
    journal log;
    replay past;
    bool writes_text, writes_to_terminal, has_older_origin;

    current_request current;
    answer window[WINDOW];
    size_t n_waiting_bytes;
    uint64_t n_opened, n_finished, n_written, n_failed, n_reported, n_cut;
    double start_time;
} batch;

static answer *open_answer(batch *job, const earlier_line *earlier)
{
    const current_request *current = &job->current;
    answer *slot = &job->window[job->n_opened++ % WINDOW];
    *slot = (answer){.id = json_incref(current->given.id),
                     .row = json_incref(current->given.row),
                     .n_prompt_tokens = current->parsed.n_prompt_tokens,
                     .sample_index = current->parsed.request.sample_index,
                     .format = current->parsed.answers,
                     .n_completion_top = current->parsed.n_completion_top,
                     .n_prompt_top = current->parsed.n_prompt_top,
                     .entry = {.request_hash = current->hashes.as_encoded, .verdict = ANSWERED},
                     .earlier = {.fate = earlier->fate, .entry = earlier->entry}};
    json_incref(slot->format.tools);
    memcpy(slot->place, current->given.place, sizeof slot->place);
    memcpy(slot->date, current->parsed.date, sizeof slot->date);
    return slot;
}

static void release_question(answer *slot)
{
    json_decref(slot->id);
    json_decref(slot->format.tools);
    json_decref(slot->row);
    destroy_openai_line(slot->openai);
    slot->id = slot->row = slot->format.tools = NULL;
    slot->openai = NULL;
}

static void release_answer(batch *job, answer *slot)
{
    job->n_waiting_bytes -= slot->line_bytes;
    release_question(slot);
    free(slot->line);
}

/* Takes over `line`. */
static void finish(batch *job, answer *slot, char *line, size_t n_bytes)
{
    release_question(slot);
    job->n_finished++;
    slot->line = line;
    slot->line_bytes = n_bytes;
    slot->entry.line_hash = hash_line((isb_string){line, n_bytes});
    slot->finished = true;
    job->n_waiting_bytes += n_bytes;
}

static bool finish_with_copy(batch *job, answer *slot, isb_string text, isb_error *err)
{
    char *line = malloc(text.n_bytes + 1);
    if (!line)
        return fail_memory(err);
    finish(job, slot, memcpy(line, text.text, text.n_bytes), text.n_bytes);
    return true;
}

static bool finish_with_json(batch *job, answer *slot, json_t *object, isb_error *err)
{
    size_t n_bytes = 0;
    if (slot->row)
        object = put(object, "input", json_incref(slot->row));
    char *line = job->out.table ? write_row(job->out.table, object, &n_bytes)
                                : isb_json_write(object, ISB_JSON_SPACED, &n_bytes);
    json_decref(object);
    if (!line)
        return fail_memory(err);
    finish(job, slot, line, n_bytes);
    return true;
}

static bool finish_with_error(batch *job, answer *slot, verdict given, const char *cause,
                              isb_error *err)
{
    isb_error placed;
    set_failure(&placed, "%s: %s", slot->place, cause);
    slot->entry.verdict = given;
    job->n_failed++;
    if (job->n_reported++ < MAX_REPORTED_FAILURES)
        report("%s", placed.message);
    if (slot->openai)
        return finish_with_json(job, slot, openai_line_json(slot->openai, slot->id, placed.message),
                                err);
    if (!job->writes_text)
        return finish_with_json(job, slot, error_json(slot->id, placed.message), err);
    finish(job, slot, NULL, 0);
    return true;
}

static bool finish_with_result(batch *job, answer *slot, json_t *result, isb_error *err)
{
    isb_error cause;
    return finish_with_json(job, slot, put_date(result, slot->date), &cause) ||
           finish_with_error(job, slot, FAILED_FOR_MEMORY, cause.message, err);
}

static void drop_current(batch *job)
{
    release_input_request(&job->current.given);
    release_request(&job->current.parsed);
    destroy_openai_line(job->current.openai);
    job->current = (current_request){0};
}

static void end_sample(batch *job, bool ends_request)
{
    parsed_request *parsed = &job->current.parsed;
    if (ends_request || ++parsed->request.sample_index >= parsed->n_samples)
        drop_current(job);
}

/* A larger cache would take a prompt that fits the model's context. */
static bool lacks_memory(batch *job, const isb_request *request, const isb_error *cause)
{
    int64_t n_tokens = request ? (int64_t)request->n_prompt_tokens : 0;
    return cause->status == ISB_NO_MEMORY ||
           (job->engine && n_tokens > (int64_t)isb_engine_describe(job->engine)->cache_tokens &&
            n_tokens <= job->loaded.info->context_tokens);
}

static bool start_sample(batch *job, const earlier_line *earlier, isb_error *err)
{
    isb_request *request = &job->current.parsed.request;
    isb_error *cause = &job->current.refusal;
    answer *slot = open_answer(job, earlier);
    request->user = slot;
    bool is_refused = cause->status != ISB_OK ||
                      (job->engine && isb_engine_submit(job->engine, request, NULL, cause));
    bool ok = true;
    if (is_refused)
        ok = finish_with_error(job, slot,
                               lacks_memory(job, request, cause) ? REFUSED_FOR_MEMORY : REFUSED,
                               cause->message, err);
    else if (!job->engine)
        ok = finish_with_result(
            job, slot,
            tokens_json(slot->id, job->loaded.tokenizer, request->prompt, request->n_prompt_tokens),
            err);
    end_sample(job, is_refused || !job->engine);
    return ok;
}

static bool finish_openai(batch *job, answer *slot, isb_error *err)
{
    openai_line *line = slot->openai;
    refusal *why = &line->api.refusal;
    if (!why->status &&
        finish_with_json(job, slot, openai_line_json(line, slot->id, NULL), &why->cause))
        return true;
    if (!why->status)
        (void)refuse_memory(why);
    bool was_prepared = line->first_failed != SIZE_MAX;
    const isb_request *failed =
        was_prepared ? &line->api.choices[line->first_failed].prompt->request : NULL;
    verdict given = lacks_memory(job, failed, &why->cause) ? FAILED_FOR_MEMORY
                    : was_prepared                         ? FAILED
                                                           : REFUSED;
    return finish_with_error(job, slot, given, why->cause.message, err);
}

static bool start_openai(batch *job, const earlier_line *earlier, isb_error *err)
{
    openai_line *line = job->current.openai;
    answer *slot = line->user = open_answer(job, earlier);
    slot->openai = line;
    job->current.openai = NULL;
    if (earlier->fate == COMPARE)
        take_earlier_seeds(line, earlier->text);
    start_openai_line(line, job->engine, job->n_opened, job->current.hashes.as_given);
    drop_current(job);
    return line->n_running > 0 || finish_openai(job, slot, err);
}

static bool keep_sample(batch *job, const earlier_line *earlier, isb_error *err)
{
    if (wants_lines_back(&job->past)) {
        answer *slot = open_answer(job, earlier);
        slot->entry = earlier->entry;
        if (!finish_with_copy(job, slot, earlier->text, err))
            return false;
    } else {
        job->n_written = job->n_finished = ++job->n_opened;
        show_progress("resuming: %" PRIu64 " answers checked", job->n_written);
    }
    job->n_failed += earlier->entry.verdict != ANSWERED;
    end_sample(job, earlier->entry.verdict == REFUSED);
    return true;
}

/* A request with no seed of its own goes on with the one that the earlier run drew for it. */
static void take_seed(const replay *past, parsed_request *parsed, const earlier_line *earlier)
{
    const json_t *own = isb_json_member(parsed->settings, "seed");
    bool is_needed =
        earlier->fate == COMPARE || parsed->request.sample_index + 1 < parsed->n_samples;
    int64_t seed = is_needed && (!own || json_number_value(own) < 0) ? seed_of(past, earlier) : -1;
    if (seed >= 0)
        parsed->request.seed = seed;
}

static bool take_sample(batch *job, isb_error *err)
{
    current_request *current = &job->current;
    earlier_line earlier = {.fate = NO_LINE};
    if (job->past.is_active && !current->has_no_more_lines) {
        if (!recall_line(&job->past, current->given.place, current->hashes, &earlier, err))
            return false;
        if (earlier.fate == NO_LINE) /* it waits until the files are ready for new lines */
            return true;
        current->has_no_more_lines = earlier.entry.verdict == REFUSED_FOR_MEMORY;
        if (!current->openai)
            take_seed(&job->past, &current->parsed, &earlier);
    }
    return earlier.fate == KEEP ? keep_sample(job, &earlier, err)
           : current->openai    ? start_openai(job, &earlier, err)
                                : start_sample(job, &earlier, err);
}

/* Of a request that is refused now, and that an earlier release may have answered. */
static int32_t count_samples(const batch *job, const json_t *object)
{
    const json_t *body = isb_json_member(object, "body");
    const json_t *given = isb_json_member(body ? body : object, "n");
    double n_samples =
        json_number_value(given ? given : isb_json_member(job->flags->defaults, "n"));
    return n_samples >= 1 && n_samples <= INT32_MAX ? (int32_t)n_samples : 1;
}

static bool parse_current(batch *job, isb_error *cause)
{
    parsed_request *parsed = &job->current.parsed;
    if (parse_any_request(&job->loaded.requests, job->current.given.object, parsed, cause))
        return !job->out.table || (parsed->request.top_logprobs == 0 && parsed->n_prompt_top < 0) ||
               fail(cause,
                    "a table has no room for top_logprobs or prompt_logprobs: write JSON Lines");
    /* An earlier release's line must come out as it did. */
    if (strncmp(cause->message, "unknown key", strlen("unknown key")) == 0 &&
        !job->has_older_origin)
        set_failure(cause, "%s (to carry other keys along, name the prompt's with --prompt-key)",
                    cause->message);
    return false;
}

static bool begin_openai(batch *job, json_t *object, const isb_error *cause)
{
    current_request *current = &job->current;
    current->openai = read_openai_line(&job->served, object, cause);
    const parsed_request *first = current->openai && current->openai->api.n_choices > 0
                                      ? current->openai->api.prompts
                                      : &current->parsed;
    return current->openai && hash_request(&current->given, &first->request, &current->hashes);
}

/* `cause` says why the request has no object, if it has none. */
static bool begin_current(batch *job, isb_error *cause, isb_error *err)
{
    current_request *current = &job->current;
    json_t *object = current->given.object;
    parsed_request *parsed = &current->parsed;
    if (!current->given.id)
        return fail_memory(err);
    if (json_is_array(object))
        set_failure(cause, "a request must be a JSON object (" ADVICE_ON_ARRAYS ")");
    if (job->flags->output_format == OPENAI_FILE)
        return begin_openai(job, json_is_array(object) ? NULL : object, cause) || fail_memory(err);
    if (!object || json_is_array(object) || !parse_current(job, cause)) {
        release_request(parsed);
        current->refusal = *cause;
        parsed->n_samples = count_samples(job, object);
    }
    if (job->flags->command == SCORE) {
        parsed->request.score_from = 1;
        parsed->request.max_tokens = 0;
        parsed->n_samples = 1;
    }
    return !job->log.file || hash_request(&current->given, &parsed->request, &current->hashes) ||
           fail_memory(err);
}

/* A full batch waits in the engine, so that a step never lacks work. */
static bool has_room(batch *job)
{
    const isb_engine_stats *stats = job->engine ? isb_engine_describe(job->engine) : NULL;
    return job->n_opened - job->n_written < WINDOW && job->n_waiting_bytes < WINDOW_BYTES &&
           !job->past.is_spent && (!stats || stats->n_waiting < (uint64_t)stats->max_batch);
}

static bool take_requests(batch *job, isb_error *err)
{
    bool ok = true;
    while (ok && !job->source_ended && has_room(job) && !interruption()) {
        if (job->current.given.id) {
            ok = take_sample(job, err);
            continue;
        }
        isb_error cause;
        bool is_idle = job->n_opened == job->n_written;
        input_event event = next_request(&job->source, is_idle, &job->current.given, &cause);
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
    isb_string rest = {result->text + slot->n_streamed_bytes,
                       result->text_bytes - slot->n_streamed_bytes};
    if (result->finish != ISB_UNFINISHED)
        return finish_with_copy(job, slot, rest, err);
    if (slot == &job->window[job->n_written % WINDOW]) {
        write_output(&job->out, rest.text, rest.n_bytes);
        slot->n_streamed_bytes = result->text_bytes;
    }
    return true;
}

static bool take_result(batch *job, const isb_result *result, isb_error *err)
{
    if (job->flags->output_format == OPENAI_FILE) {
        const openai_line *line = take_openai_result(job->engine, result);
        return !line || finish_openai(job, line->user, err);
    }
    answer *slot = result->user;
    if (result->finish == ISB_FAILED)
        return finish_with_error(
            job, slot, result->error->status == ISB_NO_MEMORY ? FAILED_FOR_MEMORY : FAILED,
            result->error->message, err);
    job->n_cut += result->finish == ISB_LENGTH && job->flags->command == GENERATE;
    if (job->writes_text)
        return take_text(job, slot, result, err);
    if (result->finish == ISB_UNFINISHED)
        return true;
    const char *fingerprint = job->loaded.info->fingerprint;
    json_t *object = job->flags->command == SCORE
                         ? score_json(slot->id, result, slot->n_prompt_tokens, fingerprint)
                         : generation_json(slot->id, result, slot->n_completion_top,
                                           slot->n_prompt_top, fingerprint);
    object = put_parts(object, result, &slot->format, slot->sample_index);
    return finish_with_result(job, slot, object, err);
}

/* NULL unless it is finished. */
static answer *finished_answer(batch *job, uint64_t index)
{
    answer *slot = &job->window[index % WINDOW];
    return index < job->n_opened && slot->finished ? slot : NULL;
}

static bool pass_finished(batch *job, isb_error *err)
{
    for (answer *slot; (slot = finished_answer(job, job->n_written)); job->n_written++) {
        if (!pass_line(&job->past, &slot->earlier, slot->entry,
                       (isb_string){slot->line, slot->line_bytes}, err))
            return false;
        release_answer(job, slot);
    }
    return !job->past.is_spent || job->n_written < job->n_opened || finish_replay(&job->past, err);
}

/* The journal goes first, so that it knows every byte of the output if the process is killed. */
static bool record_finished(batch *job, isb_error *err)
{
    const answer *slot = NULL;
    for (uint64_t index = job->n_written; (slot = finished_answer(job, index)); index++)
        write_entry(job->log.file, slot->entry);
    return (fflush(job->log.file) == 0 && !ferror(job->log.file)) ||
           fail_on_file(job->log.path, err);
}

static bool write_finished(batch *job, isb_error *err)
{
    if (job->past.is_active)
        return pass_finished(job, err);
    if (!watch_output(&job->out, err) || (job->log.file && !record_finished(job, err)))
        return false;
    for (answer *slot; !ferror(job->out.file) && (slot = finished_answer(job, job->n_written));
         job->n_written++) {
        if (job->writes_to_terminal)
            clear_progress();
        write_output(&job->out, slot->line, slot->line_bytes);
        if (slot->line || slot->n_streamed_bytes)
            write_output(&job->out, "\n", 1);
        release_answer(job, slot);
    }
    return flush_output(job->out.file, job->flags, err) &&
           sync_output_if_due(&job->out, job->log.file, err);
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
                  job->n_finished, job->n_opened, job->source_ended ? "" : "+", stats->n_running,
                  (double)stats->n_computed_tokens / (seconds_now() - job->start_time));
    return true;
}

/* Results are not given up for an input that has no request to answer. */
static bool may_overwrite(batch *job, isb_error *err)
{
    const job_options *flags = job->flags;
    return !flags->overwrite || !is_named(flags->output) || !holds_bytes(flags->output) ||
           foresee_request(&job->source, err) ||
           fail(err, "%s. No request could be read, so %s was kept", err->message, flags->output);
}

/* A table goes on with its input's delimiter, which is that of its user's spreadsheet. */
static bool set_up_table(batch *job, isb_error *err)
{
    const job_options *flags = job->flags;
    const table_reader *given = &job->source.table;
    if (!find_columns(&job->source, err))
        return false;
    if (given->n_title_lines > 0)
        report("%s: rows passed over above the header: %" PRIu64, flags->input,
               given->n_title_lines);
    if (!is_table(flags->output_format))
        return true;
    char delimiter = (char)(flags->output_format == TSV_FILE ? '\t'
                            : given->delimiter == ';'        ? ';'
                                                             : ',');
    job->out.table = &job->table;
    return start_table(&job->table, flags, delimiter, flags->prompt_key ? given->names : NULL, err);
}

static bool set_up(batch *job, isb_error *err)
{
    const job_options *flags = job->flags;
    if (!open_input(&job->source, flags, err) || !check_output(flags, err) ||
        !check_journal(flags, err) || !foresee_columns(&job->source, err) ||
        !may_overwrite(job, err) || !load_model(&job->loaded, flags, &job->source, err))
        return false;
    if (job->loaded.model &&
        isb_engine_create(job->loaded.model, &job->loaded.engine, &job->engine, err))
        return false;
    if (!open_output(&job->out, flags, err) || !set_up_table(job, err) ||
        !open_job_files(&job->past, &job->log, &job->out, &job->source, &job->loaded, err))
        return false;
    if (job->out.table && !job->past.is_active)
        write_output(&job->out, job->table.header, strlen(job->table.header));
    if (flags->output_format == OPENAI_FILE) {
        job->served = describe_served(flags->served_name, job->loaded.requests);
        job->served.requests.chat = false; /* the url says whether a line is a chat */
    }
    job->has_older_origin = job->past.has_older_reading;
    job->writes_text = writes_text(flags);
    job->writes_to_terminal = isatty(fileno(job->out.file));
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
    return finish_replay(&job->past, err);
}

static bool sum_up(const batch *job, isb_error *err)
{
    /* Other outputs say so in finish_reason. */
    if (job->writes_text && job->n_cut > 0)
        report("%" PRIu64 " of %" PRIu64 " answers reached max_tokens or the end of the context, "
               "and %s cut: --max-tokens allows more",
               job->n_cut, job->n_opened, job->n_cut == 1 ? "was" : "were");
    if (job->n_failed && (job->n_opened > 1 || !job->n_reported))
        return fail(err, "%" PRIu64 " of %" PRIu64 " requests failed", job->n_failed,
                    job->n_opened);
    /* A lone request's failure has been reported already. */
    *err = (isb_error){ISB_OK, ""};
    return job->n_failed == 0;
}

bool run_requests(const job_options *flags, isb_error *err)
{
    batch *job = calloc(1, sizeof *job);
    if (!job)
        return fail_memory(err);
    job->flags = flags;
    bool ok = set_up(job, err) && answer_all(job, err);
    isb_error later;
    close_replay(&job->past);
    ok = close_output(&job->out, job->log.file, ok ? err : &later) && ok;
    close_journal(&job->log);
    ok = ok && sum_up(job, err);

    isb_engine_destroy(job->engine);
    for (uint64_t index = job->n_written; index < job->n_opened; index++)
        release_answer(job, &job->window[index % WINDOW]);
    drop_current(job);
    release_table_writer(&job->table);
    close_input(&job->source);
    unload_model(&job->loaded);
    free(job);
    return ok;
}
