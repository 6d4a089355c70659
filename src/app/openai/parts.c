#include "app/openai/parts.h"

#include "requests/values.h"

#include <stdlib.h>
#include <string.h>

static const char think_start[] = "<think>";
static const char think_end[] = "</think>";
static const char call_start[] = "<tool_call>";
static const char call_end[] = "</tool_call>";

const char *const part_tags[N_PART_TAGS] = {think_start, think_end, call_start, call_end};

/* One call of split_parts. The held bytes before `at` are dealt with. */
typedef struct pass {
    part_splitter *splitter;
    const char *at, *end;
    bool is_last, failed;
} pass;

static bool append(bytes *to, const char *data, size_t n)
{
    if (to->n + n >= to->capacity) {
        size_t capacity = 2 * (to->n + n + 1);
        char *grown = realloc(to->data, capacity);
        if (!grown)
            return false;
        *to = (bytes){grown, to->n, capacity};
    }
    memcpy(to->data + to->n, data, n);
    to->n += n;
    return true;
}

static void emit(pass *run, bytes *to, const char *until)
{
    run->failed |= !append(to, run->at, (size_t)(until - run->at));
    run->at = until;
}

static const char *skip_space(const char *at, const char *end)
{
    while (at < end && is_space(*at))
        at++;
    return at;
}

static const char *before_space(const char *start, const char *end)
{
    while (end > start && is_space(end[-1]))
        end--;
    return end;
}

/* Whether `tag` stands at `at`, or may when more text has come. */
static bool may_begin(const char *at, const char *end, const char *tag)
{
    size_t n_left = (size_t)(end - at);
    return memcmp(at, tag, n_left < strlen(tag) ? n_left : strlen(tag)) == 0;
}

static bool begins(const char *at, const char *end, const char *tag)
{
    return (size_t)(end - at) >= strlen(tag) && may_begin(at, end, tag);
}

static bool enter(pass *run, part_state state, const char *after_tag)
{
    run->splitter->state = state;
    run->splitter->follows_tag = true;
    run->at = after_tag;
    return true;
}

/* Emits what comes before `tag` and the space in front of it. Gives the tag, or NULL. */
static const char *emit_until(pass *run, bytes *to, const char *tag)
{
    const char *found = run->at;
    while (found < run->end && !(*found == '<' && may_begin(found, run->end, tag)))
        found++;
    bool is_whole = begins(found, run->end, tag);
    emit(run, to, run->is_last && !is_whole ? run->end : before_space(run->at, found));
    return is_whole ? found : NULL;
}

static bool take_call(pass *run, const char *start, const char *end)
{
    isb_string text = {start, (size_t)(end - start)};
    isb_json_rules rules = {.max_depth = MAX_JSON_DEPTH, .unique_keys = true, .from_user = true};
    json_t *call = NULL;
    run->failed |= isb_json_load(text, rules, &call, NULL) == ISB_NO_MEMORY;
    json_t *given = json_object_get(call, "arguments");
    bool is_object = json_is_object(given) && !isb_json_verbatim_text(given).text;
    /* Any other key may hold the arguments, which a call with none would lose. */
    bool has_none = json_object_size(call) ==
                    (size_t)1 + !!json_object_get(call, "id") + !!json_object_get(call, "type");
    bool is_call = json_is_string(isb_json_member(call, "name")) &&
                   (has_none || is_object || json_is_string(given));
    if (is_call) {
        /* As the model wrote them: parsing would respell numbers. */
        isb_string written = given ? isb_json_member_text(text, "arguments") : isb_string_of("{}");
        json_t *arguments = json_is_string(given) ? json_incref(given)
                                                  : json_stringn(written.text, written.n_bytes);
        run->splitter->calls =
            push(run->splitter->calls, json_pack("{sOso}", "name", isb_json_member(call, "name"),
                                                 "arguments", arguments));
        run->failed |= !run->splitter->calls;
    }
    json_decref(call);
    return is_call;
}

/* Each of the next four is false when it needs more text. */

static bool look_for_thinking(pass *run)
{
    const char *first = skip_space(run->at, run->end);
    if (begins(first, run->end, think_start))
        return enter(run, THINKING, first + strlen(think_start));
    if (may_begin(first, run->end, think_start) && !run->is_last)
        return false;
    run->splitter->state = CONTENT;
    return true;
}

static bool read_thinking(pass *run)
{
    const char *tag = emit_until(run, &run->splitter->thinking, think_end);
    return tag && enter(run, CONTENT, tag + strlen(think_end));
}

static bool read_content(pass *run)
{
    part_splitter *splitter = run->splitter;
    if (!splitter->finds_calls) {
        emit(run, &splitter->content, run->end);
        return false;
    }
    const char *tag = emit_until(run, &splitter->content, call_start);
    if (!tag)
        return false;
    splitter->state = TOOL_CALL;
    splitter->call_start = splitter->n_scanned = (size_t)(tag - run->at) + strlen(call_start);
    splitter->in_string = false;
    return true;
}

/* The call's JSON ends at `end`, and what belongs to the call at `next`. */
static bool end_call(pass *run, const char *end, const char *next)
{
    part_splitter *splitter = run->splitter;
    if (take_call(run, run->at + splitter->call_start, end))
        return enter(run, CONTENT, next);
    emit(run, &splitter->content, next);
    splitter->state = CONTENT;
    return true;
}

/* Tags do not count inside a JSON string. Models often leave out the closing one, so the next call
 * or the answer's end will do. */
static bool read_call(pass *run)
{
    part_splitter *splitter = run->splitter;
    for (; splitter->n_scanned < (size_t)(run->end - run->at); splitter->n_scanned++) {
        const char *at = run->at + splitter->n_scanned;
        if (splitter->in_string) {
            splitter->in_string = *at != '"';
            splitter->n_scanned += *at == '\\';
        } else if (begins(at, run->end, call_end)) {
            return end_call(run, at, at + strlen(call_end));
        } else if (begins(at, run->end, call_start)) {
            return end_call(run, at, before_space(run->at, at));
        } else if (may_begin(at, run->end, call_end) || may_begin(at, run->end, call_start)) {
            return run->is_last && end_call(run, at, run->end);
        } else {
            splitter->in_string = *at == '"';
        }
    }
    return run->is_last && end_call(run, run->end, run->end);
}

part_splitter start_parts(isb_string prompt_end, bool finds_calls)
{
    const char *end = before_space(prompt_end.text, prompt_end.text + prompt_end.n_bytes);
    bool thinks = (size_t)(end - prompt_end.text) >= strlen(think_start) &&
                  begins(end - strlen(think_start), end, think_start);
    return (part_splitter){.state = thinks ? THINKING : BEFORE_THINKING,
                           .finds_calls = finds_calls,
                           .follows_tag = thinks};
}

bool split_parts(part_splitter *splitter, isb_string text, bool is_last)
{
    static bool (*const readers[])(pass *) = {[BEFORE_THINKING] = look_for_thinking,
                                              [THINKING] = read_thinking,
                                              [CONTENT] = read_content,
                                              [TOOL_CALL] = read_call};
    splitter->thinking.n = splitter->content.n = 0;
    json_decref(splitter->calls);
    splitter->calls = json_array();
    if (!splitter->calls || !append(&splitter->held, text.text, text.n_bytes))
        return false;

    pass run = {splitter, splitter->held.data, splitter->held.data + splitter->held.n, is_last,
                false};
    do {
        if (splitter->follows_tag) {
            run.at = skip_space(run.at, run.end);
            splitter->follows_tag = run.at == run.end;
        }
    } while (readers[splitter->state](&run));
    splitter->held.n = (size_t)(run.end - run.at);
    if (run.at != splitter->held.data)
        memmove(splitter->held.data, run.at, splitter->held.n);
    return !run.failed;
}

void release_parts(part_splitter *splitter)
{
    free(splitter->held.data);
    free(splitter->thinking.data);
    free(splitter->content.data);
    json_decref(splitter->calls);
}
