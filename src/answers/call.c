#include "answers/call.h"

#include <stdlib.h>

void start_call(call_reader *reader, const call_syntax *syntax, const json_t *tools,
                bool is_unmarked)
{
    release_call(reader);
    *reader = (call_reader){syntax, tools, is_unmarked, .arguments.syntax = syntax,
                            .step = syntax->arguments_key ? BEFORE_OBJECT : AT_NAME};
}

static sighting go_on(call_reader *reader, sighting seen, call_step next)
{
    if (seen == FOUND)
        reader->step = next;
    return seen;
}

static bool set_name(call_reader *reader, isb_string name)
{
    if (reader->name[0] || name.n_bytes == 0 || name.n_bytes > MAX_WORD_BYTES ||
        memchr(name.text, '\0', name.n_bytes))
        return false;
    memcpy(reader->name, name.text, name.n_bytes);
    reader->arguments.parameters = json_object_get(reader->tools, reader->name);
    return reader->arguments.parameters || !reader->is_unmarked;
}

bool name_call(call_reader *reader, isb_string name)
{
    reader->step = IN_ARGUMENTS;
    return set_name(reader, name);
}

static sighting read_name(call_reader *reader, scanner *text)
{
    const call_syntax *syntax = reader->syntax;
    char ends[] = " <>[](){}\"'`,=?";
    ends[sizeof ends - 2] = syntax->after_name[0];
    isb_string name;
    sighting seen = take_until(text, ends, &name);
    return go_on(reader, seen == FOUND && !set_name(reader, name) ? ABSENT : seen, AFTER_NAME);
}

static sighting read_after_name(call_reader *reader, scanner *text)
{
    return go_on(reader, match(text, reader->syntax->after_name), IN_ARGUMENTS);
}

static sighting read_own_arguments(call_reader *reader, scanner *text)
{
    return go_on(reader, read_arguments(&reader->arguments, text),
                 reader->syntax->arguments_key ? BEFORE_FIELD : AT_CLOSE);
}

static sighting read_brace(call_reader *reader, scanner *text)
{
    return go_on(reader, match(text, "{"), BEFORE_FIELD);
}

/* NULL unless `json` spells a string. */
static json_t *load_string(isb_buffer *json)
{
    json_t *string = NULL;
    if (!json->failed && json->bytes[0] == '"')
        json->failed = isb_json_load((isb_string){json->bytes, json->n_bytes}, (isb_json_rules){0},
                                     &string, NULL) == ISB_NO_MEMORY;
    return string;
}

static bool read_postponed(call_reader *reader)
{
    isb_buffer *given = &reader->postponed;
    json_t *string = given->n_bytes ? load_string(given) : NULL;
    isb_string json = string ? (isb_string){json_string_value(string), json_string_length(string)}
                             : (isb_string){given->bytes, given->n_bytes};
    if (json.n_bytes == 0)
        json = isb_string_of("{}");
    scanner text = {json.text, json.text + json.n_bytes, true};
    bool ok = read_arguments(&reader->arguments, &text) == FOUND && !skip_blanks(&text);
    json_decref(string);
    return ok;
}

static bool has_arguments(const call_reader *reader)
{
    return reader->arguments.step == AFTER_ARGUMENTS || reader->postponed.n_bytes > 0;
}

static bool end_object(call_reader *reader)
{
    /* Any other field may hold the arguments, which a call with none would lose. */
    bool lacks_arguments =
        !has_arguments(reader) && (reader->has_other_fields || reader->is_unmarked);
    return reader->name[0] && !lacks_arguments &&
           (reader->arguments.step == AFTER_ARGUMENTS || read_postponed(reader));
}

static sighting read_before_field(call_reader *reader, scanner *text)
{
    sighting seen = match(text, "}");
    if (seen != ABSENT)
        return go_on(reader, seen == FOUND && !end_object(reader) ? ABSENT : seen, AT_CLOSE);
    reader->key.n_bytes = reader->value.n_bytes = 0;
    seen = match(text, reader->n_fields ? ", \"" : "\"");
    if (seen == FOUND) {
        text->at--;
        reader->n_fields++;
        reader->literal = (literal_reader){0};
    }
    return go_on(reader, seen, IN_FIELD_KEY);
}

static bool has_key(const call_reader *reader, const char *name)
{
    const isb_buffer *key = &reader->key;
    return key->n_bytes == strlen(name) + 2 && memcmp(key->bytes + 1, name, strlen(name)) == 0;
}

static bool is_at_arguments(const call_reader *reader)
{
    return has_key(reader, reader->syntax->arguments_key) || has_key(reader, "arguments");
}

static sighting read_field_key(call_reader *reader, scanner *text)
{
    sighting seen = read_literal(&reader->literal, text, &reader->key);
    if (seen != FOUND)
        return seen;
    bool is_arguments = is_at_arguments(reader);
    bool is_known =
        is_arguments || has_key(reader, "name") || has_key(reader, "id") || has_key(reader, "type");
    reader->has_other_fields |= !is_known;
    if (is_arguments ? has_arguments(reader) : !is_known && reader->is_unmarked)
        return ABSENT;
    seen = is_arguments && reader->name[0] ? match((scanner[]){*text}, ": {") : ABSENT;
    call_step next = seen == FOUND ? IN_ARGUMENTS : IN_FIELD_VALUE;
    if (seen != UNDECIDED && (seen = match(text, ":")) == FOUND)
        reader->literal = (literal_reader){0};
    return go_on(reader, seen, next);
}

static sighting read_field_value(call_reader *reader, scanner *text)
{
    isb_buffer *out = is_at_arguments(reader) ? &reader->postponed : &reader->value;
    sighting seen = read_literal(&reader->literal, text, out);
    if (seen == FOUND && has_key(reader, "name")) {
        json_t *name = load_string(out);
        if (!set_name(reader, (isb_string){json_string_value(name), json_string_length(name)}))
            seen = ABSENT;
        json_decref(name);
    }
    return go_on(reader, seen, BEFORE_FIELD);
}

/* Models often leave out the closing tag, so the next call or the answer's end will do. */
static sighting read_close(call_reader *reader, scanner *text)
{
    const call_syntax *syntax = reader->syntax;
    sighting seen = match(text, syntax->close);
    if (seen == ABSENT)
        seen = match((scanner[]){*text}, syntax->open);
    if (seen == UNDECIDED && text->is_last) {
        text->at = text->end;
        seen = FOUND;
    }
    return go_on(reader, seen, AFTER_CALL);
}

sighting read_tool_call(call_reader *reader, scanner *text)
{
    static sighting (*const readers[])(call_reader *,
                                       scanner *) = {[AT_NAME] = read_name,
                                                     [AFTER_NAME] = read_after_name,
                                                     [BEFORE_OBJECT] = read_brace,
                                                     [BEFORE_FIELD] = read_before_field,
                                                     [IN_FIELD_KEY] = read_field_key,
                                                     [IN_FIELD_VALUE] = read_field_value,
                                                     [IN_ARGUMENTS] = read_own_arguments,
                                                     [AT_CLOSE] = read_close};
    sighting seen = FOUND;
    while (seen == FOUND && reader->step != AFTER_CALL)
        seen = call_lacks_memory(reader) ? ABSENT : readers[reader->step](reader, text);
    return seen;
}

bool call_lacks_memory(const call_reader *reader)
{
    return reader->key.failed || reader->value.failed || reader->postponed.failed ||
           reader->arguments.json.failed;
}

void release_call(call_reader *reader)
{
    free(reader->key.bytes);
    free(reader->value.bytes);
    free(reader->postponed.bytes);
    free(reader->arguments.json.bytes);
}
