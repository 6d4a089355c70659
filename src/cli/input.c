#include "input.h"

#include "terminal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    READ_BYTES = 64 << 10,
    MAX_LINE_BYTES = 256 << 20,
    LOOK_AHEAD_BYTES = 16 << 20,
    WAIT_MILLISECONDS = 100, /* short, so that Ctrl-C is noticed */
};

bool open_input(input *source, const options *flags, isb_error *err)
{
    *source = (input){.flags = flags, .descriptor = -1};
    if (!flags->input)
        return true;
    source->descriptor = strcmp(flags->input, "-") == 0 ? dup(STDIN_FILENO)
                                                        : open(flags->input, O_RDONLY | O_CLOEXEC);
    return source->descriptor >= 0 || fail(err, "%s: %s", flags->input, strerror(errno));
}

void close_input(input *source)
{
    if (source->descriptor >= 0)
        close(source->descriptor);
    free(source->bytes);
}

static bool read_more(input *source, isb_error *err)
{
    if (source->start && !source->looks_ahead) {
        memmove(source->bytes, source->bytes + source->start, source->end - source->start);
        source->end -= source->start;
        source->scanned -= source->start;
        source->start = 0;
    }
    if (source->end > MAX_LINE_BYTES)
        return fail(err, "%s: line %" PRIu64 " is longer than %d MiB", source->flags->input,
                    source->n_lines + 1, MAX_LINE_BYTES >> 20);
    if (source->capacity - source->end < READ_BYTES) {
        size_t capacity = 2 * source->capacity + READ_BYTES;
        char *grown = realloc(source->bytes, capacity);
        if (!grown)
            return fail_memory(err);
        source->bytes = grown;
        source->capacity = capacity;
    }
    ssize_t n_read = read(source->descriptor, source->bytes + source->end, READ_BYTES);
    if (n_read < 0)
        return errno == EINTR || errno == EAGAIN ||
               fail(err, "%s: %s", source->flags->input, strerror(errno));
    source->end += (size_t)n_read;
    source->ended = n_read == 0;
    return true;
}

/* A line ends in LF, CRLF or, as old editors write, CR. Gives whether a whole one is there. */
static bool scan_line(input *source)
{
    for (; source->scanned < source->end; source->scanned++) {
        const char *at = source->bytes + source->scanned;
        if (*at == '\r' && source->scanned + 1 == source->end && !source->ended)
            return false;
        if (*at == '\n' || (*at == '\r' && source->scanned + 1 < source->end && at[1] == '{')) {
            source->scanned++;
            return true;
        }
    }
    return source->ended && source->start < source->end;
}

static input_event next_line(input *source, bool waits, isb_string *line, isb_error *err)
{
    while (!scan_line(source)) {
        if (source->ended)
            return INPUT_END;
        struct pollfd watched = {.fd = source->descriptor, .events = POLLIN};
        if (poll(&watched, 1, waits ? WAIT_MILLISECONDS : 0) <= 0)
            return INPUT_NOT_YET;
        if (!read_more(source, err))
            return INPUT_BROKEN;
    }
    *line = (isb_string){source->bytes + source->start, source->scanned - source->start};
    source->start = source->scanned;
    source->n_lines++;
    return INPUT_REQUEST;
}

static bool is_utf16(isb_string line)
{
    return line.n_bytes >= 2 &&
           (memcmp(line.text, "\xFF\xFE", 2) == 0 || memcmp(line.text, "\xFE\xFF", 2) == 0 ||
            !line.text[0] != !line.text[1]);
}

/* Skips white space and a byte-order mark, which joined files have on any line. */
static isb_string skip_margin(isb_string line)
{
    size_t at = line.n_bytes >= 3 && memcmp(line.text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    while (at < line.n_bytes && line.text[at] && strchr(" \t\r\n", line.text[at]))
        at++;
    return (isb_string){line.text + at, line.n_bytes - at};
}

static input_event read_line(input *source, bool waits, input_request *out, isb_error *err)
{
    isb_string line = {0};
    while (line.n_bytes == 0) {
        input_event event = next_line(source, waits, &line, err);
        if (event != INPUT_REQUEST)
            return event;
        if (source->n_lines == 1 && is_utf16(line)) {
            set_failure(err, "%s: looks like UTF-16: save it as UTF-8", source->flags->input);
            return INPUT_BROKEN;
        }
        line = skip_margin(line);
    }
    if (source->n_requests == 0 && line.text[0] == '[' &&
        skip_margin((isb_string){line.text + 1, line.n_bytes - 1}).n_bytes == 0) {
        set_failure(err, "%s: a JSON array: put one request on each line, as jq -c '.[]' does",
                    source->flags->input);
        return INPUT_BROKEN;
    }
    json_error_t cause;
    out->object = json_loadb(line.text, line.n_bytes,
                             JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &cause);
    if (!out->object)
        set_failure(err, "not valid JSON: %s (each line must be one whole object, in UTF-8)",
                    cause.text);
    snprintf(out->place, sizeof out->place, "line %" PRIu64, source->n_lines);
    return INPUT_REQUEST;
}

static input_event read_prompt(const input *source, input_request *out, isb_error *err)
{
    if (source->n_requests == source->flags->prompts.n)
        return INPUT_END;
    out->object = json_pack("{ss}", "prompt", source->flags->prompts.items[source->n_requests]);
    if (!out->object)
        set_failure(err, "not valid UTF-8");
    snprintf(out->place, sizeof out->place, "prompt %" PRIu64, source->n_requests + 1);
    return INPUT_REQUEST;
}

input_event next_request(input *source, bool waits, input_request *out, isb_error *err)
{
    *out = (input_request){0};
    input_event event =
        source->descriptor < 0 ? read_prompt(source, out, err) : read_line(source, waits, out, err);
    if (event != INPUT_REQUEST)
        return event;
    json_t *id = json_object_get(out->object, "id");
    out->id = id ? json_incref(id) : json_integer((json_int_t)source->n_requests);
    source->n_requests++;
    return event;
}

bool foresee_text(input *source)
{
    bool found = holds_text(source->flags->defaults);
    source->looks_ahead = true;
    for (bool goes_on = true; goes_on && !found && !interruption();) {
        input_request line;
        isb_error reported_when_taken;
        bool is_first = source->n_requests == 0;
        input_event event = next_request(source, is_first, &line, &reported_when_taken);
        found = holds_text(line.object);
        json_decref(line.object);
        json_decref(line.id);
        goes_on = event == INPUT_REQUEST ? source->start < LOOK_AHEAD_BYTES
                                         : event == INPUT_NOT_YET && is_first;
    }
    source->looks_ahead = false;
    source->start = source->scanned = 0;
    source->n_lines = source->n_requests = 0;
    return found;
}
