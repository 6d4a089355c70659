#include "answers/arguments.h"

static sighting go_on(argument_reader *reader, sighting seen, argument_step next)
{
    if (seen == FOUND)
        reader->step = next;
    return seen;
}

static void start_literal(argument_reader *reader)
{
    const argument_syntax *form = reader->syntax->arguments;
    reader->literal = (literal_reader){
        .is_loose = form->values == LOOSE_VALUES,
        .raw_quote = form->only_arguments_are_raw ? NULL : form->raw_quote,
    };
}

static sighting read_opening(argument_reader *reader, scanner *text)
{
    sighting seen = match(text, reader->syntax->arguments->open);
    if (seen == FOUND)
        append_literal(&reader->json, "{");
    return go_on(reader, seen, BEFORE_ARGUMENT);
}

static sighting read_separator(argument_reader *reader, scanner *text)
{
    const argument_syntax *form = reader->syntax->arguments;
    const char *comma = reader->n_arguments ? form->comma : "";
    sighting seen = match(text, form->close);
    if (seen == ABSENT && form->values == LOOSE_VALUES)
        seen = match_all(text, (const char *[]){comma, form->close, NULL});
    if (seen != ABSENT)
        return go_on(reader, seen, AFTER_ARGUMENTS);
    seen = match_all(text, (const char *[]){comma, form->before_key, NULL});
    if (seen == FOUND) {
        append_literal(&reader->json, reader->n_arguments++ ? ", " : "");
        reader->key_start = reader->json.n_bytes;
        start_literal(reader);
    }
    return go_on(reader, seen, IN_KEY);
}

static sighting read_key(argument_reader *reader, scanner *text)
{
    const argument_syntax *form = reader->syntax->arguments;
    if (reader->json.n_bytes == reader->key_start) {
        if (!skip_blanks(text))
            return UNDECIDED;
        const char *raw = reader->literal.raw_quote;
        bool is_quoted = *text->at == '"' || (raw && *text->at == raw[0]);
        if (form->values == BARE_VALUES || (form->values == LOOSE_VALUES && !is_quoted)) {
            isb_string key;
            char end = form->before_value[0];
            sighting seen = take_until(text, (char[]){end, form->open[0], '\0'}, &key);
            if (seen == FOUND) {
                append_literal(&reader->json, "\"");
                append_escaped(&reader->json, key.text, key.n_bytes);
                append_literal(&reader->json, "\"");
            }
            return go_on(reader, seen, AFTER_KEY);
        }
        if (!is_quoted)
            return ABSENT;
    }
    return go_on(reader, read_literal(&reader->literal, text, &reader->json), AFTER_KEY);
}

static unsigned types_of_last_key(argument_reader *reader)
{
    isb_buffer *json = &reader->json;
    isb_string written = {json->bytes + reader->key_start, json->n_bytes - reader->key_start};
    json_t *key = NULL;
    json->failed |= isb_json_load(written, (isb_json_rules){0}, &key, NULL) == ISB_NO_MEMORY;
    unsigned types = json_is_string(key)
                         ? types_of_argument(reader->parameters, json_string_value(key))
                         : ANY_TYPE;
    json_decref(key);
    return types;
}

static sighting read_after_key(argument_reader *reader, scanner *text)
{
    const argument_syntax *form = reader->syntax->arguments;
    sighting seen = match(text, form->before_value);
    if (seen == FOUND) {
        unsigned types = types_of_last_key(reader);
        append_literal(&reader->json, ": ");
        reader->value = (argument_value){reader->json.n_bytes, types, form->values == BARE_VALUES};
        start_literal(reader);
    }
    return go_on(reader, seen, AT_VALUE);
}

static sighting start_value(argument_reader *reader, scanner *text)
{
    const argument_syntax *form = reader->syntax->arguments;
    bool is_raw = form->values == BARE_VALUES;
    if (is_raw ? text->at == text->end : !skip_blanks(text))
        return UNDECIDED;
    if (is_raw) /* one line break belongs to the tag, and any other to the value */
        text->at += *text->at == '\n' && form->before_value[strlen(form->before_value) - 1] == '\n';
    else if (form->only_arguments_are_raw)
        is_raw = match_exactly(text, form->raw_quote) == FOUND;
    append_literal(&reader->json, is_raw ? "\"" : "");
    return go_on(reader, FOUND, is_raw ? IN_RAW_VALUE : IN_LITERAL);
}

static sighting end_value(argument_reader *reader, sighting seen)
{
    if (seen == FOUND)
        retype(&reader->json, reader->value);
    return go_on(reader, seen, BEFORE_ARGUMENT);
}

static sighting read_literal_value(argument_reader *reader, scanner *text)
{
    return end_value(reader, read_literal(&reader->literal, text, &reader->json));
}

/* Nothing in a raw value is escaped, so its closing mark counts only before what may follow one. */
static sighting match_end_of_raw(const call_syntax *syntax, scanner *text)
{
    const argument_syntax *form = syntax->arguments;
    bool is_bare = form->values == BARE_VALUES;
    const char *mark = is_bare ? form->after_value : form->raw_quote;
    scanner after = *text;
    sighting seen = match_exactly(&after, mark);
    if (seen == ABSENT && mark[0] == '\n')
        seen = match_exactly(&after, mark + 1);
    if (seen != FOUND)
        return seen;
    const char *const sequels[][5] = {
        {form->comma, is_bare ? form->before_key : ANY_WORD, is_bare ? NULL : form->before_value},
        {form->close, is_bare ? NULL : syntax->close_all},
        {form->close, syntax->between, ANY_WORD, form->open},
    };
    seen = ABSENT;
    for (size_t i = 0; seen == ABSENT && i < ISB_COUNT(sequels); i++)
        seen = match_all((scanner[]){after}, sequels[i]);
    if (seen == FOUND)
        *text = after;
    return seen;
}

static sighting read_raw_value(argument_reader *reader, scanner *text)
{
    const call_syntax *syntax = reader->syntax;
    /* A value that was never closed must not swallow the next call. */
    const char *const next_call[] = {syntax->arguments->close, syntax->close, syntax->open, NULL};
    for (;; append_escaped(&reader->json, text->at++, 1)) {
        sighting seen = match_end_of_raw(syntax, text);
        if (seen == FOUND)
            append_literal(&reader->json, "\"");
        if (seen != ABSENT)
            return end_value(reader, seen);
        seen = *text->at == '<' ? match_all((scanner[]){*text}, next_call) : ABSENT;
        if (seen != ABSENT)
            return seen == FOUND ? ABSENT : UNDECIDED;
    }
}

sighting read_arguments(argument_reader *reader, scanner *text)
{
    static sighting (*const readers[])(argument_reader *,
                                       scanner *) = {[BEFORE_ARGUMENTS] = read_opening,
                                                     [BEFORE_ARGUMENT] = read_separator,
                                                     [IN_KEY] = read_key,
                                                     [AFTER_KEY] = read_after_key,
                                                     [AT_VALUE] = start_value,
                                                     [IN_LITERAL] = read_literal_value,
                                                     [IN_RAW_VALUE] = read_raw_value};
    sighting seen = FOUND;
    while (seen == FOUND && reader->step != AFTER_ARGUMENTS)
        seen = reader->json.failed ? ABSENT : readers[reader->step](reader, text);
    return seen;
}

size_t count_settled_bytes(const argument_reader *reader)
{
    bool is_in_value = reader->step == IN_LITERAL || reader->step == IN_RAW_VALUE;
    return is_in_value && may_retype(&reader->json, reader->value) ? reader->value.start
                                                                   : reader->json.n_bytes;
}
