/* A conversation in the terminal, with libedit's line editing. */
#include "answers/message.h"
#include "app/base/terminal.h"
#include "app/cli/commands.h"
#include "app/jobs/loaded.h"
#include "base/buffer.h"

#include <histedit.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    HISTORY_LINES = 1000,
    MAX_LINE_BYTES = 16 << 20,
};

#define HELP                                                                                    \
    "Ctrl-C stops an answer, and Ctrl-D or /exit ends. /clear starts afresh. A line that ends " \
    "in \\ goes on."

typedef struct conversation {
    const job_options *flags;
    loaded_model loaded;
    isb_engine *engine;
    json_t *messages;
    EditLine *editor; /* in a terminal */
    History *history;
    reader piped; /* elsewhere, since libedit drops bytes that it cannot decode */
    bool is_terminal, is_styled;
    bool is_continued; /* the line before ended in a backslash */
    bool has_failed;
} conversation;

/* ---- Reading --------------------------------------------------------------------------------- */

static char *prompt_of(EditLine *editor)
{
    static char first[] = "> ";
    static char later[] = ". ";
    conversation *talk = NULL;
    el_get(editor, EL_CLIENTDATA, &talk);
    return talk->is_continued ? later : first;
}

static bool start_editor(conversation *talk, isb_error *err)
{
    (void)setlocale(LC_CTYPE, "C.UTF-8");
    talk->editor = el_init("isobatch", stdin, stdout, stderr);
    talk->history = history_init();
    if (!talk->editor || !talk->history)
        return fail_memory(err);
    history(talk->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(talk->editor, EL_CLIENTDATA, talk);
    el_set(talk->editor, EL_PROMPT, prompt_of);
    el_set(talk->editor, EL_EDITOR, "emacs");
    el_set(talk->editor, EL_HIST, history, talk->history);
    el_set(talk->editor, EL_SIGNAL, 1);
    (void)el_source(talk->editor, NULL);
    return true;
}

/* Ctrl-C is the conversation's own, unless a script feeds it. */
static bool take_ctrl_c(const conversation *talk)
{
    bool is_taken = talk->is_terminal && interruption() == SIGINT;
    if (is_taken)
        forget_interruption();
    return is_taken;
}

/* These two give a line, which lasts until the next; or {NULL, 0} at the end. */
static isb_string read_typed(conversation *talk)
{
    int n_bytes = 0;
    const char *line = el_gets(talk->editor, &n_bytes);
    size_t length = line ? strcspn(line, "\r\n") : 0;
    if (length > 0)
        history(talk->history, &(HistEvent){0}, H_ENTER, line);
    return (isb_string){line, length};
}

static isb_string read_piped(conversation *talk)
{
    reader *in = &talk->piped;
    isb_error cause;
    while (!interruption()) {
        size_t n_held = in->end - in->start;
        if (n_held == 0 && in->ended)
            break;
        const char *line = n_held ? in->bytes + in->start : "";
        const char *end = memchr(line, '\n', n_held);
        if (end || in->ended) {
            size_t length = end ? (size_t)(end - line) : n_held;
            in->start += length + (end != NULL);
            length -= length > 0 && line[length - 1] == '\r';
            bool has_mark = length >= 3 && memcmp(line, "\xEF\xBB\xBF", 3) == 0; /* of byte order */
            return has_mark ? (isb_string){line + 3, length - 3} : (isb_string){line, length};
        }
        if (n_held > MAX_LINE_BYTES ? fail(&cause, "a line has over %d bytes", MAX_LINE_BYTES)
                                    : !is_readable(in, true) || read_more(in, &cause))
            continue;
        report("%s", cause.message);
        talk->has_failed = true;
        break;
    }
    return (isb_string){NULL, 0};
}

/* Takes over `text`. */
static json_t *message_of(conversation *talk, isb_buffer text)
{
    json_t *message = text.failed ? NULL : json_stringn(text.bytes ? text.bytes : "", text.n_bytes);
    free(text.bytes);
    if (message)
        return message;
    report(text.failed ? "out of memory" : "a message was passed over: it is not valid UTF-8");
    talk->has_failed = true;
    return json_string("");
}

/* NULL at the end. Ctrl-C drops what was typed. */
static json_t *read_message(conversation *talk)
{
    isb_buffer text = {0};
    talk->is_continued = false;
    do {
        isb_string line = talk->is_terminal ? read_typed(talk) : read_piped(talk);
        if (take_ctrl_c(talk)) {
            putchar('\n');
            text.n_bytes = 0;
            break;
        }
        if (!line.text && talk->is_continued && !talk->is_terminal)
            break;
        if (!line.text || interruption()) {
            free(text.bytes);
            return NULL;
        }
        talk->is_continued = line.n_bytes > 0 && line.text[line.n_bytes - 1] == '\\';
        isb_buffer_append(&text, line.text, line.n_bytes - talk->is_continued);
        isb_buffer_append(&text, "\n", talk->is_continued);
    } while (talk->is_continued);
    return message_of(talk, text);
}

/* ---- Answering ------------------------------------------------------------------------------- */

/* A model's text must not drive the terminal. */
static void show_text(FILE *out, const json_t *text, bool is_styled)
{
    const uint8_t *bytes = (const uint8_t *)json_string_value(text);
    for (size_t at = 0; at < json_string_length(text); at++) {
        bool is_wide_control = bytes[at] == 0xC2 && bytes[at + 1] < 0xA0;
        bool is_control =
            (bytes[at] < ' ' && bytes[at] != '\n' && bytes[at] != '\t') || bytes[at] == 0x7F;
        at += is_styled && is_wide_control;
        if (is_styled && (is_control || is_wide_control))
            fprintf(out, "\\x%02X", bytes[at]);
        else
            fputc(bytes[at], out);
    }
}

typedef struct reply {
    isb_answer_parser *parser;
    answer_progress shown;
    size_t n_read_bytes;
    bool is_thinking;
} reply;

static bool show_news(const conversation *talk, reply *answer, const isb_result *result)
{
    isb_string piece = {result->text + answer->n_read_bytes,
                        result->text_bytes - answer->n_read_bytes};
    answer->n_read_bytes = result->text_bytes;
    if (!feed_answer(answer->parser, piece, result->finish != ISB_UNFINISHED))
        return false;
    json_t *news = message_news(answer->parser, &answer->shown, true);
    const json_t *thinking = json_object_get(news, "reasoning_content");
    const json_t *content = json_object_get(news, "content");
    /* Where it cannot be dimmed, the thinking could not be told from the answer. */
    FILE *aside = talk->is_styled ? stdout : stderr;
    if (thinking) {
        fputs(talk->is_styled ? "\033[2m" : "", aside);
        show_text(aside, thinking, isatty(fileno(aside)));
        fputs(talk->is_styled ? "\033[22m" : "", aside);
    }
    if ((content || result->finish != ISB_UNFINISHED) && (thinking || answer->is_thinking))
        fputs(!talk->is_styled ? "\n" : content ? "\n\n" : "", aside);
    show_text(stdout, content, talk->is_styled);
    answer->is_thinking = !content && (thinking || answer->is_thinking);
    (void)fflush(stdout);
    json_decref(news);
    return news != NULL;
}

static bool stream_reply(conversation *talk, uint64_t id, reply *answer, isb_error *err)
{
    isb_finish finish = ISB_UNFINISHED;
    bool ok = true;
    while (finish == ISB_UNFINISHED) {
        if (!ok || take_ctrl_c(talk) || interruption())
            (void)isb_engine_cancel(talk->engine, id);
        (void)isb_engine_step(talk->engine, NULL);
        for (const isb_result *result; (result = isb_engine_next_result(talk->engine));) {
            finish = result->finish;
            ok = ok && (finish != ISB_FAILED || fail(err, "%s", result->error->message)) &&
                 (show_news(talk, answer, result) || fail_memory(err));
        }
    }
    fputs(talk->is_terminal ? "\n\n" : "\n", stdout);
    (void)fflush(stdout);
    if (finish == ISB_LENGTH)
        report("the answer was cut, at --max-tokens or at the end of the context");
    return ok;
}

/* What was said until Ctrl-C is kept, as the user has seen it. */
static bool remember_reply(conversation *talk, const reply *answer)
{
    json_t *message = message_news(answer->parser, &(answer_progress){0}, false);
    if (!json_object_get(message, "content"))
        message = put(message, "content", json_string(""));
    return json_array_append_new(talk->messages, put(message, "role", json_string("assistant"))) ==
           0;
}

static bool answer_last(conversation *talk, isb_error *err)
{
    json_t *request = json_pack("{sO}", "messages", talk->messages);
    if (!isb_json_member(talk->flags->defaults, "max_tokens"))
        request = put(request, "max_tokens", json_integer(INT32_MAX));
    parsed_request parsed = {0};
    reply answer = {0};
    uint64_t id = 0;
    bool ok = (request || fail_memory(err)) &&
              parse_request(&talk->loaded.requests, request, &parsed, err) &&
              ((answer.parser = create_answer_parser(&parsed.answers, parsed.request.seed, 0)) ||
               fail_memory(err)) &&
              isb_engine_submit(talk->engine, &parsed.request, &id, err) == ISB_OK &&
              stream_reply(talk, id, &answer, err) &&
              (remember_reply(talk, &answer) || fail_memory(err));
    destroy_answer_parser(answer.parser);
    release_request(&parsed);
    json_decref(request);
    return ok;
}

/* A turn that fails is taken back, and the conversation goes on. */
static void take_turn(conversation *talk, json_t *text)
{
    isb_error cause;
    size_t n_before = json_array_size(talk->messages);
    json_t *message = json_pack("{sssO}", "role", "user", "content", text);
    if ((json_array_append_new(talk->messages, message) == 0 || fail_memory(&cause)) &&
        answer_last(talk, &cause))
        return;
    report("%s%s", cause.message, n_before ? ". /clear starts afresh" : "");
    (void)json_array_remove(talk->messages, n_before);
    talk->has_failed = true;
}

static void converse(conversation *talk)
{
    if (talk->is_terminal)
        puts(HELP);
    for (bool goes_on = true; goes_on && !interruption() && !ferror(stdout);) {
        json_t *text = read_message(talk);
        goes_on = text && !isb_json_is(text, "/exit") && !isb_json_is(text, "/quit");
        if (isb_json_is(text, "/clear"))
            (void)json_array_clear(talk->messages);
        else if (isb_json_is(text, "/help"))
            puts(HELP);
        else if (goes_on && json_string_length(text) > 0)
            take_turn(talk, text);
        else if (!text && talk->is_terminal)
            putchar('\n');
        json_decref(text);
    }
}

bool run_chat(const options *flags, isb_error *err)
{
    conversation talk = {.flags = &flags->job,
                         .messages = json_array(),
                         .is_terminal = isatty(STDIN_FILENO),
                         .is_styled = isatty(STDOUT_FILENO)};
    bool ok =
        (talk.messages || fail_memory(err)) && load_model(&talk.loaded, talk.flags, NULL, err) &&
        (isb_tokenizer_chat_template(talk.loaded.requests.tokenizer) ||
         fail(err,
              "the model has no chat template: give one with --chat-template, or use generate")) &&
        isb_engine_create(talk.loaded.model, &talk.loaded.engine, &talk.engine, err) == ISB_OK &&
        (talk.is_terminal ? start_editor(&talk, err) : open_reader(&talk.piped, "-", err));
    if (ok) {
        converse(&talk);
        *err = (isb_error){ISB_OK, ""};
    }
    close_reader(&talk.piped);
    if (talk.editor)
        el_end(talk.editor);
    if (talk.history)
        history_end(talk.history);
    isb_engine_destroy(talk.engine);
    unload_model(&talk.loaded);
    json_decref(talk.messages);
    return ok && (talk.is_terminal || !talk.has_failed);
}
