#include "app/jobs/input.h"

#include "app/base/terminal.h"
#include "app/jobs/rows.h"
#include "requests/values.h"
#include "json/json.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

enum {
    LOOK_AHEAD_BYTES = 16 << 20,
};

bool open_input(input *source, const job_options *flags, isb_error *err)
{
    *source = (input){.flags = flags};
    return !flags->input || open_reader(&source->file, flags->input, err);
}

void close_input(input *source)
{
    close_reader(&source->file);
    release_table_reader(&source->table);
}

void release_input_request(input_request *request)
{
    json_decref(request->object);
    json_decref(request->id);
    json_decref(request->row);
}

static json_t *prompt_json(isb_string prompt, isb_error *err)
{
    errno = 0;
    json_t *object = json_pack("{ss%}", "prompt", prompt.text, prompt.n_bytes);
    if (!object && errno == ENOMEM)
        (void)fail_memory(err);
    else if (!object)
        set_failure(err, "not valid UTF-8");
    return object;
}

static bool starts_with(isb_string text, const char *start)
{
    return text.n_bytes >= strlen(start) && memcmp(text.text, start, strlen(start)) == 0;
}

/* For a line that is no JSON. */
static const char *advise(input *source, isb_string line)
{
    while (line.n_bytes > 0 && is_space(*line.text))
        line = (isb_string){line.text + 1, line.n_bytes - 1};
    bool is_fence = starts_with(line, "```") || starts_with(line, "~~~");
    bool is_comment = starts_with(line, "#") || starts_with(line, "//") || starts_with(line, "/*");
    bool is_array = (line.n_bytes == 1 && *line.text == '[') || starts_with(line, "[{");
    source->has_shown_json |= is_fence || is_array || memchr(line.text, '{', line.n_bytes);
    if (is_fence)
        return "remove the Markdown fence";
    if (is_comment)
        return "JSON has no comments";
    if (is_array)
        return ADVICE_ON_ARRAYS;
    return source->has_shown_json ? "each line must be one whole object, in UTF-8"
                                  : "a file of plain prompts must be named *.txt";
}

static json_t *parse_json(input *source, isb_string text, isb_error *err)
{
    json_t *object = NULL;
    isb_json_rules rules = {.unique_keys = true, .from_user = true};
    isb_status status = isb_json_load(text, rules, &object, err);
    if (status == ISB_DAMAGED && starts_with(isb_string_of(err->message), "not valid JSON"))
        set_failure(err, "%s (%s)", err->message, advise(source, text));
    source->has_shown_json |= json_is_object(object) || json_is_array(object);
    return object;
}

/* From the record's own text, so that it keeps its digits, and is found if the rest is refused. */
static json_t *find_id(const input *source, const json_t *object, isb_string text)
{
    const char *keys[] = {"custom_id", "id"};
    for (size_t i = 0; i < COUNT(keys); i++) {
        json_t *parsed = json_object_get(object, keys[i]);
        if (object && !parsed)
            continue;
        isb_string given = isb_json_member_text(text, keys[i]);
        if (given.text && !json_is_string(parsed))
            return isb_json_verbatim(given);
        if (parsed)
            return json_incref(parsed);
    }
    return json_integer((json_int_t)source->n_requests);
}

static input_event read_record(input *source, bool waits, input_request *out, isb_error *err)
{
    record next;
    input_event event = next_record(&source->cutter, &source->file, waits, &next, err);
    if (event != INPUT_REQUEST)
        return event;
    if (!next.is_outline)
        out->object =
            next.is_text ? prompt_json(next.bytes, err) : parse_json(source, next.bytes, err);
    out->id = find_id(source, out->object, next.is_text ? isb_string_of("") : next.bytes);
    memcpy(out->place, next.place, sizeof out->place);
    if (!source->flags->prompt_key || next.is_text || !json_is_object(out->object))
        return event;
    json_t *given = out->object;
    out->row = isb_json_verbatim(next.bytes);
    out->object = out->row ? request_of_member(given, source->flags->prompt_key, err) : NULL;
    if (!out->row)
        (void)fail_memory(err);
    json_decref(given);
    return event;
}

/* Gives INPUT_REQUEST once the first request may be read. */
static input_event begin_file(input *source, bool waits, isb_error *err)
{
    if (is_table(source->flags->input_format) && !source->has_looked) {
        bool is_json = false;
        input_event event = look_for_json(&source->file, waits, &is_json, err);
        if (event != INPUT_REQUEST)
            return event;
        source->has_looked = true;
        source->is_table = !is_json;
    }
    if (!source->is_table)
        return INPUT_REQUEST;
    return read_header(&source->table, &source->file, source->flags->prompt_key, waits, err);
}

static input_event read_table_row(input *source, bool waits, input_request *out, isb_error *err)
{
    table_row row;
    input_event event = read_row(&source->table, &source->file, waits, &row, err);
    if (event != INPUT_REQUEST)
        return event;
    const char *prompt_key = source->flags->prompt_key;
    if (row.fault)
        set_failure(err, "%s", row.fault);
    else
        out->object = prompt_key ? request_of_member(row.cells, prompt_key, err)
                                 : request_of_cells(row.cells, err);
    json_t *id = find_member(row.cells, "id");
    out->id =
        json_string_length(id) ? json_incref(id) : json_integer((json_int_t)source->n_requests);
    out->row = prompt_key ? json_incref(row.cells) : NULL;
    json_decref(row.cells);
    snprintf(out->place, sizeof out->place, "line %" PRIu64, row.line);
    return event;
}

static input_event refuse_empty(const input *source, input_event event, isb_error *err)
{
    if (event != INPUT_END || source->n_requests > 0)
        return event;
    bool is_piped = strcmp(source->file.path, "-") == 0;
    set_failure(err, "%s holds no requests", is_piped ? "standard input" : source->file.path);
    return INPUT_BROKEN;
}

static input_event read_file(input *source, bool waits, input_request *out, isb_error *err)
{
    input_event event = begin_file(source, waits, err);
    if (event == INPUT_REQUEST)
        event = source->is_table ? read_table_row(source, waits, out, err)
                                 : read_record(source, waits, out, err);
    return refuse_empty(source, event, err);
}

static input_event read_prompt(const input *source, input_request *out, isb_error *err)
{
    if (source->n_requests == source->flags->prompts.n)
        return INPUT_END;
    const char *prompt = source->flags->prompts.items[source->n_requests];
    out->object = prompt_json((isb_string){prompt, strlen(prompt)}, err);
    out->id = json_integer((json_int_t)source->n_requests);
    snprintf(out->place, sizeof out->place, "prompt %" PRIu64, source->n_requests + 1);
    return INPUT_REQUEST;
}

input_event next_request(input *source, bool waits, input_request *out, isb_error *err)
{
    *out = (input_request){0};
    input_event event =
        source->flags->input ? read_file(source, waits, out, err) : read_prompt(source, out, err);
    source->n_requests += event == INPUT_REQUEST;
    return event;
}

static void rewind_input(input *source)
{
    source->file.keeps_taken = false;
    source->file.start = 0;
    source->cutter = (record_cutter){0};
    release_table_reader(&source->table);
    source->n_requests = 0;
    source->has_shown_json = false;
}

bool find_columns(input *source, isb_error *err)
{
    input_event event = INPUT_NOT_YET;
    set_failure(err, "interrupted");
    while (source->flags->input && event == INPUT_NOT_YET && !interruption())
        event = refuse_empty(source, begin_file(source, true, err), err);
    return !source->flags->input || event == INPUT_REQUEST;
}

bool foresee_columns(input *source, isb_error *err)
{
    source->file.keeps_taken = true;
    bool found = find_columns(source, err);
    rewind_input(source);
    return found;
}

bool foresee_text(input *source)
{
    bool found = holds_text(source->flags->defaults);
    source->file.keeps_taken = true;
    for (bool goes_on = true; goes_on && !found && !interruption();) {
        input_request line;
        isb_error reported_when_taken;
        bool is_first = source->n_requests == 0;
        input_event event = next_request(source, is_first, &line, &reported_when_taken);
        found = holds_text(line.object) || holds_text(isb_json_member(line.object, "body"));
        release_input_request(&line);
        goes_on = event == INPUT_REQUEST ? source->file.start < LOOK_AHEAD_BYTES
                                         : event == INPUT_NOT_YET && is_first;
    }
    rewind_input(source);
    return found;
}

bool foresee_request(input *source, isb_error *err)
{
    bool found = false;
    set_failure(err, "interrupted");
    source->file.keeps_taken = true;
    while (!found && source->file.start < LOOK_AHEAD_BYTES && !interruption()) {
        input_request line;
        isb_error cause = {ISB_INVALID, "a request must be a JSON object"};
        bool is_first = source->n_requests == 0;
        input_event event = next_request(source, true, &line, &cause);
        found = json_is_object(line.object);
        release_input_request(&line);
        if (is_first && event != INPUT_NOT_YET)
            set_failure(err, "%s%s%s", line.place, *line.place ? ": " : "", cause.message);
        if (event == INPUT_END || event == INPUT_BROKEN)
            break;
    }
    rewind_input(source);
    return found;
}
