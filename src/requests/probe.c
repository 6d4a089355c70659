#include "requests/probe.h"

#define NAME "probed_tool"
#define KEY "probed_key"
/* The backslash shows whether the template escapes strings. */
#define ARGUMENTS "{\"" KEY "\": \"a\\\\nb\"}"
#define QUESTION_TEXT "probed question"
#define QUESTION "{\"role\": \"user\", \"content\": \"" QUESTION_TEXT "\"}"

typedef struct probe {
    const isb_tokenizer *tokenizer;
    bool lacks_memory;
} probe;

/* `*text` is NULL if the template refuses. */
static void render(probe *trial, const char *messages_json, bool with_tool, char **text)
{
    static const char tool[] =
        "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"" NAME "\", "
        "\"description\": \"f\", \"parameters\": {\"type\": \"object\", \"properties\": {}}}}]}";
    isb_chat chat = {sizeof chat, messages_json, with_tool ? tool : NULL, .date = "2000-01-01"};
    size_t n_bytes = 0;
    trial->lacks_memory |=
        isb_tokenizer_render_chat(trial->tokenizer, &chat, text, &n_bytes, NULL) == ISB_NO_MEMORY;
}

static bool parses_back(probe *trial, const call_syntax *syntax, const char *text)
{
    if (!opening_of(syntax)[0]) { /* bare JSON, and not JSON inside tags that we do not know */
        text = strstr(text, "\n{\"name\": \"" NAME "\", \"parameters\"");
        if (!text)
            return false;
    }
    chat_format format = {find_thinking_syntax(""), syntax, .tools = json_pack("{s{}}", NAME)};
    isb_answer_parser *parser = format.tools ? create_answer_parser(&format, 0, 0) : NULL;
    bool is_fed = parser && feed_answer(parser, isb_string_of(text), true);
    bool found = false;
    const isb_answer_part *part = NULL;
    for (size_t i = 0; is_fed && !found && (part = answer_part(parser, i)); i++)
        found =
            part->name && strcmp(part->name, NAME) == 0 && strcmp(part->text.text, ARGUMENTS) == 0;
    trial->lacks_memory |= !is_fed;
    destroy_answer_parser(parser);
    json_decref(format.tools);
    return found;
}

/* A model writes calls as its template writes earlier ones. */
static const call_syntax *find_syntax(probe *trial, const char *text)
{
    const char *question = strstr(text, QUESTION_TEXT);
    const call_syntax *found = NULL;
    for (const call_syntax *one = call_syntaxes; one->arguments; one++) {
        if (!parses_back(trial, one, question ? question : text))
            continue;
        if (strstr(question ? question : text, one->arguments->close))
            return one; /* even its white space is right */
        found = found ? found : one;
    }
    /* Plain name(arguments) teaches no syntax of its own. */
    return !found && strstr(text, NAME "(" ARGUMENTS ")") ? call_syntaxes : found;
}

bool probe_template(const isb_tokenizer *tokenizer, template_habits *out, isb_error *err)
{
    probe trial = {tokenizer, false};
    char *without = NULL;
    char *with = NULL;
    char *called = NULL;
    render(&trial, "[" QUESTION "]", false, &without);
    render(&trial, "[" QUESTION "]", true, &with);
    render(&trial,
           "[" QUESTION ", {\"role\": \"assistant\", \"tool_calls\": [{\"id\": \"123456789\", "
           "\"type\": \"function\", \"function\": {\"name\": \"" NAME
           "\", \"arguments\": " ARGUMENTS
           "}}]}, {\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"content\": \"1\"}]",
           true, &called);
    const char *source = isb_tokenizer_chat_template(tokenizer);
    *out = (template_habits){
        .calls = find_thinking_syntax(source)->channel_calls,
        .lists_tools = !with || !without || strcmp(with, without) != 0,
        .writes_calls = called && strstr(called, KEY),
    };
    if (!out->calls && called && out->writes_calls)
        out->calls = find_syntax(&trial, called);
    else if (!out->calls && !strstr(source, "tool_calls") && !strstr(source, "tool_call|"))
        out->calls = call_syntaxes;
    isb_free(without);
    isb_free(with);
    isb_free(called);
    return !trial.lacks_memory || fail_memory(err);
}
