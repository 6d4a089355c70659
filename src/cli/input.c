#include "input.h"

#include "../common/terminal.h"
#include "../common/values.h"

#include <inttypes.h>
#include <string.h>

enum {
    LOOK_AHEAD_BYTES = 16 << 20,
};

bool open_input(input *source, const options *flags, isb_error *err)
{
    *source = (input){.flags = flags};
    return !flags->input || open_reader(&source->file, flags->input, err);
}

void close_input(input *source)
{
    close_reader(&source->file);
}

static json_t *prompt_json(isb_string prompt, isb_error *err)
{
    json_t *object = json_pack("{ss%}", "prompt", prompt.text, prompt.n_bytes);
    if (!object)
        set_failure(err, "not valid UTF-8");
    return object;
}

static json_t *parse_json(isb_string text, isb_error *err)
{
    json_error_t cause;
    json_t *object = json_loadb(text.text, text.n_bytes,
                                JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &cause);
    if (!object)
        set_failure(err, "not valid JSON: %s (%s)", cause.text,
                    memchr(text.text, '{', text.n_bytes)
                        ? "each line must be one whole object, in UTF-8"
                        : "a file of plain prompts must be named *.txt");
    return object;
}

static input_event read_record(input *source, bool waits, input_request *out, isb_error *err)
{
    record next;
    input_event event = next_record(&source->cutter, &source->file, waits, &next, err);
    if (event == INPUT_REQUEST) {
        out->object = next.is_text ? prompt_json(next.bytes, err) : parse_json(next.bytes, err);
        memcpy(out->place, next.place, sizeof out->place);
    }
    return event;
}

static input_event read_prompt(const input *source, input_request *out, isb_error *err)
{
    if (source->n_requests == source->flags->prompts.n)
        return INPUT_END;
    const char *prompt = source->flags->prompts.items[source->n_requests];
    out->object = prompt_json((isb_string){prompt, strlen(prompt)}, err);
    snprintf(out->place, sizeof out->place, "prompt %" PRIu64, source->n_requests + 1);
    return INPUT_REQUEST;
}

input_event next_request(input *source, bool waits, input_request *out, isb_error *err)
{
    *out = (input_request){0};
    input_event event =
        source->flags->input ? read_record(source, waits, out, err) : read_prompt(source, out, err);
    if (event != INPUT_REQUEST)
        return event;
    json_t *id = json_object_get(out->object, "custom_id");
    if (!id)
        id = json_object_get(out->object, "id");
    out->id = id ? json_incref(id) : json_integer((json_int_t)source->n_requests);
    source->n_requests++;
    return event;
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
        found = holds_text(line.object) || holds_text(member(line.object, "body"));
        json_decref(line.object);
        json_decref(line.id);
        goes_on = event == INPUT_REQUEST ? source->file.start < LOOK_AHEAD_BYTES
                                         : event == INPUT_NOT_YET && is_first;
    }
    source->file.keeps_taken = false;
    source->file.start = 0;
    source->cutter = (record_cutter){0};
    source->n_requests = 0;
    return found;
}
