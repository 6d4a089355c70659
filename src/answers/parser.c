#include "answers/parser.h"

#include "answers/call.h"

#include <stdlib.h>
#include <xxhash.h>

enum {
    /* A call is shown once it is whole or has this much of sound arguments. What is shown cannot be
     * taken back, and most broken calls break early. */
    SHOWN_FROM_BYTES = 32,
    /* The text of a broken call is read again, so their number bounds the work. */
    MAX_BROKEN_CALLS = 256,
};

typedef enum parser_state {
    BEFORE_THINKING,
    IN_THINKING,
    BEFORE_CONTENT,
    IN_CONTENT,
    IN_CALL,
    BETWEEN_CALLS,
    IN_HEADER, /* of a Harmony message */
} parser_state;

typedef struct owned_part {
    isb_answer_part visible;
    isb_buffer text;
    char id[32];
    char *name;
} owned_part;

struct isb_answer_parser {
    chat_format format;
    uint64_t id_seed;
    parser_state state;
    bool failed;

    isb_buffer held; /* what is unread, after the text of an unfinished call */
    size_t n_read_bytes;
    isb_buffer blanks; /* dropped if a tag follows */
    bool follows_tag;
    int n_line_ends; /* between the thinking and a rule's text */

    call_reader call;
    size_t call_start, mark_bytes; /* in `held`, and the length of what announced the call */
    size_t n_broken_calls;
    bool shows_call, is_in_list;

    owned_part *parts;
    size_t n_parts, parts_capacity;
};

static owned_part *last_part(isb_answer_parser *parser)
{
    return parser->n_parts ? &parser->parts[parser->n_parts - 1] : NULL;
}

static void finish_last_part(isb_answer_parser *parser)
{
    owned_part *last = last_part(parser);
    if (last && last->visible.state == ISB_PART_OPEN)
        last->visible.state = ISB_PART_WHOLE;
}

static owned_part *add_part(isb_answer_parser *parser, isb_part_kind kind)
{
    finish_last_part(parser);
    if (!ISB_GROW(parser->parts, parser->parts_capacity, parser->n_parts + 1)) {
        parser->failed = true;
        return NULL;
    }
    parser->parts[parser->n_parts++] = (owned_part){.visible.kind = kind};
    return last_part(parser);
}

static void add_text(isb_answer_parser *parser, isb_part_kind kind, const char *text,
                     size_t n_bytes)
{
    owned_part *part = last_part(parser);
    if (n_bytes && (!part || part->visible.kind != kind))
        part = add_part(parser, kind);
    if (n_bytes && part) {
        isb_buffer_append(&part->text, text, n_bytes);
        parser->failed |= part->text.failed;
    }
}

static void keep_blanks(isb_answer_parser *parser, isb_part_kind kind)
{
    add_text(parser, kind, parser->blanks.bytes, parser->blanks.n_bytes);
    parser->blanks.n_bytes = 0;
}

static void take_byte(isb_answer_parser *parser, isb_part_kind kind, scanner *text)
{
    const char *byte = text->at++;
    if (is_blank(*byte)) {
        isb_buffer_append(&parser->blanks, byte, !parser->follows_tag);
        return;
    }
    keep_blanks(parser, kind);
    add_text(parser, kind, byte, 1);
    parser->follows_tag = false;
}

/* The functions that read a state are false when they need more text. */
static bool pass_tag(isb_answer_parser *parser, parser_state next)
{
    parser->state = next;
    parser->blanks.n_bytes = 0;
    parser->follows_tag = true;
    return true;
}

/* At the answer's end, what might have become a tag is text. */
static sighting decide(sighting seen, const scanner *text)
{
    return seen == UNDECIDED && text->is_last ? ABSENT : seen;
}

/* Whether anything follows. */
static bool hold_blanks(isb_answer_parser *parser, scanner *text)
{
    while (text->at < text->end && is_blank(*text->at))
        take_byte(parser, ISB_PART_CONTENT, text);
    return text->at < text->end;
}

static bool look_for_thinking(isb_answer_parser *parser, scanner *text)
{
    if (!hold_blanks(parser, text))
        return false;
    sighting seen = decide(match_exactly(text, parser->format.thinking->open), text);
    if (seen == ABSENT)
        parser->state = BEFORE_CONTENT;
    return seen == FOUND ? pass_tag(parser, IN_THINKING) : seen == ABSENT;
}

static bool has_channels(const isb_answer_parser *parser)
{
    return parser->format.thinking->channel_calls != NULL;
}

static bool read_thinking(isb_answer_parser *parser, scanner *text)
{
    const char *close = has_channels(parser) ? HARMONY_END : parser->format.thinking->close;
    sighting seen = UNDECIDED;
    while (text->at < text->end && (seen = decide(match_exactly(text, close), text)) == ABSENT)
        take_byte(parser, ISB_PART_REASONING, text);
    return seen == FOUND && pass_tag(parser, has_channels(parser) ? IN_HEADER : BEFORE_CONTENT);
}

/* `start` is where the mark began that `text` has just passed. */
static bool enter_call(isb_answer_parser *parser, const char *start, const scanner *text,
                       bool is_unmarked)
{
    start_call(&parser->call, parser->format.calls, parser->format.tools, is_unmarked);
    parser->call_start = (size_t)(start - parser->held.bytes);
    parser->mark_bytes = (size_t)(text->at - start);
    parser->shows_call = false;
    parser->state = IN_CALL;
    return true;
}

static sighting look_for_call(isb_answer_parser *parser, scanner *text)
{
    const call_syntax *syntax = parser->format.calls;
    const char *start = text->at;
    if (!syntax || is_blank(*start) || parser->n_broken_calls >= MAX_BROKEN_CALLS)
        return ABSENT;
    sighting seen = ABSENT;
    if (opening_of(syntax)[0])
        seen = match_all(text, (const char *[]){syntax->open_all, syntax->open, NULL});
    /* In a list, the calls after a broken one still count. */
    bool resumes = decide(seen, text) == ABSENT && parser->is_in_list;
    if (resumes)
        seen = match(text, syntax->open[0] ? syntax->open : syntax->between);
    if (seen == FOUND)
        enter_call(parser, start, text, resumes && !syntax->open[0]);
    return decide(seen, text);
}

/* A rule's text is content to the byte. Only the line ends that may follow thinking are not. */
static bool pass_line_ends(isb_answer_parser *parser, scanner *text)
{
    for (; text->at < text->end && *text->at == '\n' && parser->n_line_ends < 2; text->at++)
        parser->n_line_ends++;
    parser->follows_tag = text->at == text->end;
    return !parser->follows_tag;
}

static bool look_for_first_call(isb_answer_parser *parser, scanner *text)
{
    const call_syntax *syntax = parser->format.calls;
    if (parser->format.is_structured && parser->follows_tag && !pass_line_ends(parser, text))
        return false;
    if (!hold_blanks(parser, text))
        return false;
    if (syntax && !opening_of(syntax)[0] && *text->at == '{')
        return enter_call(parser, text->at, text, true);
    sighting seen = look_for_call(parser, text);
    if (seen == ABSENT)
        parser->state = IN_CONTENT;
    return seen != UNDECIDED;
}

static bool read_content(isb_answer_parser *parser, scanner *text)
{
    bool finds_calls = parser->format.calls && !parser->format.is_structured;
    for (; text->at < text->end; take_byte(parser, ISB_PART_CONTENT, text)) {
        sighting seen = has_channels(parser) ? decide(match_exactly(text, HARMONY_END), text)
                        : finds_calls        ? look_for_call(parser, text)
                                             : ABSENT;
        if (seen != ABSENT)
            return seen == FOUND && (!has_channels(parser) || pass_tag(parser, IN_HEADER));
    }
    if (!finds_calls && !has_channels(parser))
        keep_blanks(parser, ISB_PART_CONTENT);
    return false;
}

/* The same request and seed give the same ids. */
static void write_id(const isb_answer_parser *parser, char *id)
{
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    bool is_short = parser->format.calls->has_short_ids;
    id = stpcpy(id, is_short ? "" : "call_");
    for (uint64_t i = 0; i < (is_short ? 9 : 24); i++) {
        uint64_t place[] = {parser->n_parts, i};
        id[i] = digits[XXH3_64bits_withSeed(place, sizeof place, parser->id_seed) % strlen(digits)];
    }
}

static void show_call(isb_answer_parser *parser, bool is_whole)
{
    const call_reader *call = &parser->call;
    size_t n_settled = count_settled_bytes(&call->arguments);
    if (!parser->shows_call && (is_whole || n_settled >= SHOWN_FROM_BYTES)) {
        owned_part *part = add_part(parser, ISB_PART_CALL);
        if (!part)
            return;
        write_id(parser, part->id);
        part->name = strdup(call->name);
        parser->failed |= !part->name;
        parser->shows_call = true;
    }
    if (!parser->shows_call)
        return;
    size_t n_shown = last_part(parser)->text.n_bytes;
    add_text(parser, ISB_PART_CALL, call->arguments.json.bytes + n_shown, n_settled - n_shown);
    add_text(parser, ISB_PART_CALL, "}", is_whole);
}

/* Some clients complete unfinished JSON, and would run the call with a part of its arguments. A
 * bracket that closes nothing makes them see that it is broken. */
static void spoil_arguments(isb_answer_parser *parser)
{
    const isb_buffer *shown = &last_part(parser)->text;
    bool is_in_string = false;
    bool is_escaped = false;
    size_t n_lists = 0;
    for (size_t i = 0; i < shown->n_bytes; i++) {
        char byte = shown->bytes[i];
        is_in_string ^= byte == '"' && !is_escaped;
        is_escaped = is_in_string && byte == '\\' && !is_escaped;
        n_lists += !is_in_string && byte == '[';
        n_lists -= !is_in_string && byte == ']';
    }
    add_text(parser, ISB_PART_CALL, "\"\"", (size_t)is_escaped + is_in_string);
    for (size_t i = 0; i <= n_lists; i++)
        add_text(parser, ISB_PART_CALL, "]", 1);
}

/* Its mark becomes content, and the rest is read again: it may have swallowed a sound call. */
static bool give_up_call(isb_answer_parser *parser, scanner *text)
{
    if (parser->shows_call && !parser->format.has_ruled_calls)
        spoil_arguments(parser);
    if (parser->shows_call)
        last_part(parser)->visible.state = ISB_PART_BROKEN;
    parser->n_broken_calls++;
    text->at = parser->held.bytes + parser->call_start;
    for (size_t i = 0; i < parser->mark_bytes; i++)
        take_byte(parser, ISB_PART_CONTENT, text);
    parser->state = IN_CONTENT;
    return true;
}

static bool read_in_call(isb_answer_parser *parser, scanner *text)
{
    sighting seen = decide(read_tool_call(&parser->call, text), text);
    parser->failed |= call_lacks_memory(&parser->call);
    if (parser->failed)
        return false;
    show_call(parser, seen == FOUND);
    parser->is_in_list |= parser->format.calls->open_all[0] && parser->call.name[0];
    if (seen != FOUND)
        return seen == ABSENT && give_up_call(parser, text);
    finish_last_part(parser);
    return pass_tag(parser, has_channels(parser) ? IN_HEADER : BETWEEN_CALLS);
}

static bool read_between_calls(isb_answer_parser *parser, scanner *text)
{
    const call_syntax *syntax = parser->format.calls;
    if (!hold_blanks(parser, text))
        return false;
    const char *start = text->at;
    sighting seen = syntax->close_all[0] ? match(text, syntax->close_all) : ABSENT;
    if (seen == UNDECIDED && text->is_last)
        text->at = text->end;
    if (seen != ABSENT) {
        parser->is_in_list &= seen != FOUND;
        return seen == FOUND && pass_tag(parser, IN_CONTENT);
    }
    if (!opening_of(syntax)[0] && *text->at == '{')
        return enter_call(parser, start, text, true);
    seen = decide(match_all(text, (const char *[]){syntax->between, syntax->open, NULL}), text);
    if (seen == FOUND)
        return enter_call(parser, start, text, !opening_of(syntax)[0]);
    return seen == ABSENT && pass_tag(parser, IN_CONTENT);
}

/* The word after `mark` in a header; empty if there is none. */
static isb_string header_field(isb_string header, const char *mark)
{
    const char *found = memmem(header.text, header.n_bytes, mark, strlen(mark));
    isb_string word = {"", 0};
    if (found)
        (void)take_until(&(scanner){found + strlen(mark), header.text + header.n_bytes, true}, " <",
                         &word);
    return word;
}

static bool enter_message(isb_answer_parser *parser, isb_string header, scanner *text)
{
    isb_string name = header_field(header, "to=functions.");
    isb_string channel = header_field(header, HARMONY_CHANNEL);
    text->at = header.text + header.n_bytes + strlen(HARMONY_MESSAGE);
    pass_tag(parser, IN_CONTENT);
    if (name.n_bytes && parser->format.calls && parser->n_broken_calls < MAX_BROKEN_CALLS) {
        enter_call(parser, text->at, text, false);
        return name_call(&parser->call, name) || give_up_call(parser, text);
    }
    if (channel.n_bytes == strlen("analysis") && !memcmp(channel.text, "analysis", channel.n_bytes))
        parser->state = IN_THINKING;
    else if (parser->format.is_structured)
        parser->follows_tag = false;
    return true;
}

static bool read_header(isb_answer_parser *parser, scanner *text)
{
    static const char *const starts[] = {"<|", "to="};
    if (!hold_blanks(parser, text))
        return false;
    sighting seen = ABSENT;
    for (size_t i = 0; seen == ABSENT && i < ISB_COUNT(starts); i++)
        seen = decide(match_exactly((scanner[]){*text}, starts[i]), text);
    size_t n_bytes = ISB_MIN((size_t)(text->end - text->at), MAX_WORD_BYTES);
    const char *end = memmem(text->at, n_bytes, HARMONY_MESSAGE, strlen(HARMONY_MESSAGE));
    if (seen == FOUND && end)
        return enter_message(parser, (isb_string){text->at, (size_t)(end - text->at)}, text);
    if (seen != ABSENT && n_bytes < MAX_WORD_BYTES) {
        /* A header that the answer's end cut off says nothing. */
        if (!text->is_last || *text->at == '<')
            return false;
    }
    parser->state = IN_CONTENT;
    return true;
}

bool can_name_call(const call_syntax *syntax, isb_string name)
{
    bool can = name.n_bytes > 0 && name.n_bytes <= MAX_WORD_BYTES / 2;
    for (size_t i = 0; i < name.n_bytes; i++)
        can &= syntax->arguments_key ? name.text[i] != '\0' : is_word_byte(name.text[i]);
    return can;
}

isb_answer_parser *create_answer_parser(const chat_format *format, int64_t seed,
                                        int32_t sample_index)
{
    isb_answer_parser *parser = calloc(1, sizeof *parser);
    if (!parser)
        return NULL;
    int64_t sample[] = {seed, sample_index};
    parser->format = *format;
    json_incref(format->tools);
    parser->id_seed = XXH3_64bits_withSeed(sample, sizeof sample, format->prompt_hash);
    parser->follows_tag = format->starts_thinking;
    parser->state = format->starts_thinking ? IN_THINKING
                    : has_channels(parser)  ? IN_HEADER
                                            : BEFORE_THINKING;
    return parser;
}

static void publish_parts(isb_answer_parser *parser, size_t first)
{
    for (size_t i = first; i < parser->n_parts; i++) {
        owned_part *part = &parser->parts[i];
        part->visible.text = (isb_string){part->text.bytes, part->text.n_bytes};
        part->visible.name = part->name;
        part->visible.id = part->name ? part->id : NULL;
    }
}

bool feed_answer(isb_answer_parser *parser, isb_string piece, bool is_last)
{
    static bool (*const readers[])(isb_answer_parser *,
                                   scanner *) = {[BEFORE_THINKING] = look_for_thinking,
                                                 [IN_THINKING] = read_thinking,
                                                 [BEFORE_CONTENT] = look_for_first_call,
                                                 [IN_CONTENT] = read_content,
                                                 [IN_CALL] = read_in_call,
                                                 [BETWEEN_CALLS] = read_between_calls,
                                                 [IN_HEADER] = read_header};
    isb_buffer *held = &parser->held;
    isb_buffer_append(held, piece.text, piece.n_bytes);
    if (held->failed || parser->failed)
        return false;
    size_t first_changed = parser->n_parts - (parser->n_parts > 0);
    size_t capacity = parser->parts_capacity;
    scanner text = {held->bytes + parser->n_read_bytes, held->bytes + held->n_bytes, is_last};
    while (!parser->failed && readers[parser->state](parser, &text))
        continue;
    if (is_last) {
        keep_blanks(parser, parser->state == IN_THINKING ? ISB_PART_REASONING : ISB_PART_CONTENT);
        finish_last_part(parser);
    }
    publish_parts(parser, capacity == parser->parts_capacity ? first_changed : 0);

    size_t n_read = (size_t)(text.at - held->bytes);
    size_t n_done = parser->state == IN_CALL ? parser->call_start : n_read;
    isb_buffer_drop_start(held, n_done);
    parser->n_read_bytes = n_read - n_done;
    parser->call_start = 0;
    parser->failed |= parser->blanks.failed;
    return !parser->failed;
}

const isb_answer_part *answer_part(const isb_answer_parser *parser, size_t index)
{
    return parser && !parser->failed && index < parser->n_parts ? &parser->parts[index].visible
                                                                : NULL;
}

void destroy_answer_parser(isb_answer_parser *parser)
{
    if (!parser)
        return;
    for (size_t i = 0; i < parser->n_parts; i++) {
        free(parser->parts[i].text.bytes);
        free(parser->parts[i].name);
    }
    release_call(&parser->call);
    json_decref(parser->format.tools);
    free(parser->parts);
    free(parser->held.bytes);
    free(parser->blanks.bytes);
    free(parser);
}
