#include "app/jobs/records.h"

#include "requests/values.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum {
    MARK_BYTES = 3,
};

static isb_string untaken(const reader *in)
{
    return (isb_string){in->bytes ? in->bytes + in->start : "", in->end - in->start};
}

static isb_string take_scanned(record_cutter *cutter, reader *in)
{
    isb_string taken = {untaken(in).text, cutter->n_scanned};
    in->start += cutter->n_scanned;
    cutter->n_scanned = 0;
    return taken;
}

/* Joined files have a byte-order mark on any line, and converted ones can have two. */
static size_t skip_marks(isb_string text, size_t at)
{
    while (at + MARK_BYTES <= text.n_bytes &&
           memcmp(text.text + at, "\xEF\xBB\xBF", MARK_BYTES) == 0)
        at += MARK_BYTES;
    return at;
}

static size_t skip_space(isb_string text, size_t at)
{
    while (at < text.n_bytes && is_space(text.text[at]))
        at++;
    return at;
}

/* Only the name makes a file plain text, so that damaged JSON is never taken for prompts. */
static bool is_named_as_text(const reader *in)
{
    const char *extension = strrchr(in->path, '.');
    return extension && strcasecmp(extension, ".txt") == 0;
}

/* By the first two characters that are not space. */
static void choose_layout(record_cutter *cutter, reader *in)
{
    isb_string text = untaken(in);
    bool has_news = skip_space(text, cutter->n_scanned) < text.n_bytes;
    cutter->n_scanned = text.n_bytes;
    if (!in->ended && !has_news)
        return;
    size_t first = skip_space(text, skip_marks(text, skip_space(text, 0)));
    size_t second = skip_space(text, first + 1);
    const char *opening = first < text.n_bytes ? text.text + first : "";
    const char *next = second < text.n_bytes ? text.text + second : "";
    bool may_be_mark = *opening == '\xEF' && first + MARK_BYTES > text.n_bytes;
    if (!in->ended && (second >= text.n_bytes || may_be_mark))
        return;
    cutter->n_scanned = 0;
    if (*opening == '[' && (*next == '{' || (*next == ']' && !is_named_as_text(in)))) {
        cutter->layout = ARRAY_ITEMS;
        for (size_t at = 0; at < first; at++)
            cutter->n_lines += text.text[at] == '\n';
        in->start += first + 1;
    } else {
        bool is_json = (*opening == '{' && *next == '"') || cutter->n_items > 0;
        cutter->layout = is_named_as_text(in) && !is_json ? TEXT_LINES : JSON_LINES;
    }
}

/* A line ends in LF, CRLF or, as old editors write, CR. Gives whether a whole one is there. */
static bool scan_line(record_cutter *cutter, const reader *in)
{
    isb_string text = untaken(in);
    for (; cutter->n_scanned < text.n_bytes; cutter->n_scanned++) {
        const char *at = text.text + cutter->n_scanned;
        bool is_last = cutter->n_scanned + 1 == text.n_bytes;
        if (*at == '\r' && is_last && !in->ended)
            return false;
        if (*at == '\n' || (*at == '\r' && !is_last &&
                            (cutter->layout == TEXT_LINES ? at[1] != '\n' : at[1] == '{'))) {
            cutter->n_scanned++;
            return true;
        }
    }
    return in->ended && text.n_bytes > 0;
}

static input_event cut_line(record_cutter *cutter, reader *in, record *out)
{
    while (scan_line(cutter, in)) {
        isb_string line = take_scanned(cutter, in);
        size_t start = skip_marks(line, 0);
        size_t end = line.n_bytes;
        cutter->n_lines++;
        if (skip_space(line, start) == end && !cutter->outline.why)
            continue;
        while (end > start && (line.text[end - 1] == '\n' || line.text[end - 1] == '\r'))
            end--;
        *out = (record){{line.text + start, end - start}, cutter->layout == TEXT_LINES, "", false};
        snprintf(out->place, sizeof out->place, "line %" PRIu64, cutter->n_lines);
        return INPUT_REQUEST;
    }
    return in->ended ? INPUT_END : INPUT_NOT_YET;
}

/* Gives whether the outermost bracket has closed. */
static bool follow(nesting *at, char byte)
{
    if (at->in_string) {
        at->in_string = byte != '"' || at->follows_backslash;
        at->follows_backslash = byte == '\\' && !at->follows_backslash;
        return false;
    }
    at->in_string = byte == '"';
    at->depth += byte == '{' || byte == '[';
    return (byte == '}' || byte == ']') && at->depth > 0 && --at->depth == 0;
}

static input_event cut_item(record_cutter *cutter, reader *in, record *out, isb_error *err)
{
    bool is_whole = false;
    while (!is_whole && in->start + cutter->n_scanned < in->end) {
        char byte = in->bytes[in->start + cutter->n_scanned];
        bool separates = !cutter->nesting.in_string && cutter->nesting.depth == 0 &&
                         (byte == ',' || byte == ']');
        if (byte == '\n' && cutter->nesting.in_string) {
            set_failure(err, "%s: line %" PRIu64 ": not valid JSON: a string is not closed",
                        in->path, cutter->n_lines + 1);
            return INPUT_BROKEN;
        }
        cutter->n_lines += byte == '\n';
        if (cutter->n_scanned > 0 && separates) {
            is_whole = true;
        } else if (cutter->n_scanned > 0 || !(separates || is_space(byte))) {
            cutter->n_scanned++;
            is_whole = follow(&cutter->nesting, byte);
        } else if (in->bytes[in->start++] == ']') {
            cutter->layout = UNKNOWN_LAYOUT; /* another file may have been joined on */
            return INPUT_NOT_YET;
        }
    }
    if (is_whole) {
        *out = (record){take_scanned(cutter, in), false, "", false};
        snprintf(out->place, sizeof out->place, "item %" PRIu64, ++cutter->n_items);
        return INPUT_REQUEST;
    }
    if (!in->ended)
        return INPUT_NOT_YET;
    set_failure(err, "%s: the JSON array is not closed after item %" PRIu64, in->path,
                cutter->n_items);
    return INPUT_BROKEN;
}

/* No parser judges plain text, and UTF-16 that was not recognised is often valid UTF-8. */
static bool has_no_zeros(const reader *in, isb_string text, isb_error *err)
{
    return !memchr(text.text, 0, text.n_bytes) ||
           fail(err,
                "%s has zero bytes, as UTF-16 without a byte-order mark does: save it as UTF-8",
                in->path);
}

static input_event cut_record(record_cutter *cutter, reader *in, record *out, isb_error *err)
{
    for (;;) {
        if (cutter->layout == UNKNOWN_LAYOUT)
            choose_layout(cutter, in);
        if (cutter->layout == UNKNOWN_LAYOUT)
            return INPUT_NOT_YET;
        isb_string unscanned = {untaken(in).text + cutter->n_scanned,
                                untaken(in).n_bytes - cutter->n_scanned};
        if (cutter->layout == TEXT_LINES && !has_no_zeros(in, unscanned, err))
            return INPUT_BROKEN;
        if (cutter->layout != ARRAY_ITEMS)
            return cut_line(cutter, in, out);
        input_event event = cut_item(cutter, in, out, err);
        if (cutter->layout == ARRAY_ITEMS)
            return event;
    }
}

static bool is_id(isb_string member)
{
    size_t start = skip_space(member, 0);
    const char *keys[] = {"\"id\"", "\"custom_id\""};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (member.n_bytes - start >= strlen(keys[i]) &&
            memcmp(member.text + start, keys[i], strlen(keys[i])) == 0)
            return true;
    return false;
}

static void extend_outline(outline *brief, isb_string more)
{
    if (brief->n_kept == 0) {
        brief->text[0] = '{';
        brief->n_kept = brief->n_bytes = 1;
    }
    for (size_t i = 0; i < more.n_bytes; i++) {
        char byte = more.text[i];
        bool is_inside = brief->nesting.depth > 0;
        bool ends_member = follow(&brief->nesting, byte) ||
                           (byte == ',' && !brief->nesting.in_string && brief->nesting.depth == 1);
        bool has_room = brief->n_bytes < sizeof brief->text;
        if (is_inside && has_room)
            brief->text[brief->n_bytes++] = byte;
        if (!ends_member)
            continue;
        if (has_room &&
            is_id((isb_string){brief->text + brief->n_kept, brief->n_bytes - brief->n_kept}))
            brief->n_kept = brief->n_bytes;
        brief->n_bytes = brief->n_kept;
    }
}

/* Lets go of a record that cannot be held, but for its last byte, by which it is still open. */
static bool let_go(record_cutter *cutter, reader *in, isb_status why)
{
    if (in->keeps_taken || cutter->layout == UNKNOWN_LAYOUT || cutter->n_scanned < 2)
        return false;
    cutter->outline.why = why;
    cutter->n_scanned--;
    extend_outline(&cutter->outline, take_scanned(cutter, in));
    cutter->n_scanned = 1;
    return true;
}

static bool make_way_and_read(record_cutter *cutter, reader *in, isb_error *err)
{
    if (cutter->outline.why)
        (void)let_go(cutter, in, cutter->outline.why);
    else if (in->end - in->start > MAX_RECORD_BYTES && !let_go(cutter, in, ISB_UNSUPPORTED))
        return fail(err, "%s: the request at line %" PRIu64 " is longer than %d MiB", in->path,
                    cutter->n_lines + 1, MAX_RECORD_BYTES >> 20);
    return read_more(in, err) ||
           (err->status == ISB_NO_MEMORY && let_go(cutter, in, ISB_NO_MEMORY));
}

static void give_outline(outline *brief, record *out, isb_error *err)
{
    if (brief->why == ISB_NO_MEMORY)
        (void)fail_memory(err);
    else
        set_failure(err, "the request is longer than %d MiB", MAX_RECORD_BYTES >> 20);
    extend_outline(brief, out->bytes);
    out->bytes = (isb_string){brief->text, brief->n_kept};
    out->is_outline = true;
    brief->why = ISB_OK;
    brief->nesting = (nesting){0};
    brief->n_kept = brief->n_bytes = 0;
}

input_event next_record(record_cutter *cutter, reader *in, bool waits, record *out, isb_error *err)
{
    input_event event = INPUT_NOT_YET;
    while ((event = cut_record(cutter, in, out, err)) == INPUT_NOT_YET && is_readable(in, waits))
        if (!make_way_and_read(cutter, in, err))
            return INPUT_BROKEN;
    if (event == INPUT_REQUEST && (cutter->outline.why || out->bytes.n_bytes > MAX_RECORD_BYTES))
        give_outline(&cutter->outline, out, err);
    return event;
}

input_event scan_text_line(record_cutter *cutter, reader *in, bool waits, isb_string *out,
                           isb_error *err)
{
    cutter->layout = TEXT_LINES;
    while (!scan_line(cutter, in)) {
        if (in->ended || !is_readable(in, waits))
            return in->ended ? INPUT_END : INPUT_NOT_YET;
        if (cutter->n_scanned > MAX_RECORD_BYTES) {
            set_failure(err, "%s: line %" PRIu64 " is longer than %d MiB", in->path,
                        cutter->n_lines + 1, MAX_RECORD_BYTES >> 20);
            return INPUT_BROKEN;
        }
        if (!read_more(in, err))
            return INPUT_BROKEN;
    }
    isb_string lines = {untaken(in).text, cutter->n_scanned};
    if (!has_no_zeros(in, lines, err))
        return INPUT_BROKEN;
    size_t start = cutter->n_lines == 0 ? skip_marks(lines, 0) : 0;
    cutter->n_lines++;
    *out = start < lines.n_bytes ? (isb_string){lines.text + start, lines.n_bytes - start}
                                 : isb_string_of("\n");
    return INPUT_REQUEST;
}

void take_text_lines(record_cutter *cutter, reader *in)
{
    (void)take_scanned(cutter, in);
}

input_event look_for_json(reader *in, bool waits, bool *is_json, isb_error *err)
{
    for (;;) {
        isb_string text = untaken(in);
        size_t first = skip_space(text, skip_marks(text, 0));
        size_t second = skip_space(text, first + 1);
        *is_json =
            second < text.n_bytes && ((text.text[first] == '{' && text.text[second] == '"') ||
                                      (text.text[first] == '[' && text.text[second] == '{'));
        if (in->ended || (second < text.n_bytes && text.n_bytes > MARK_BYTES) ||
            text.n_bytes > MAX_RECORD_BYTES)
            return INPUT_REQUEST;
        if (!is_readable(in, waits))
            return INPUT_NOT_YET;
        if (!read_more(in, err))
            return INPUT_BROKEN;
    }
}
