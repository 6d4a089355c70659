/* The first byte chooses the syntaxes and the size of the pieces. Then come the tools' parameters
 * by name, a NUL, and a model's answer. */
#include "harness.h"

#include "answers/message.h"
#include "base/memory.h"
#include "base/utf8.h"

static isb_answer_parser *parse(const chat_format *format, isb_string text, size_t piece_bytes)
{
    isb_answer_parser *parser = create_answer_parser(format, 0, 0);
    answer_progress told = {0};
    for (size_t at = 0, end = 0; at < text.n_bytes; at = end) {
        end = ISB_MIN(at + piece_bytes, text.n_bytes);
        while (end < text.n_bytes && (text.text[end] & 0xC0) == 0x80)
            end++;
        require(feed_answer(parser, (isb_string){text.text + at, end - at}, end == text.n_bytes));
        json_t *news = message_news(parser, &told, true); /* NULL if it is no UTF-8 */
        require(news);
        json_decref(news);
    }
    return parser;
}

static void check_part(const isb_answer_part *whole, const isb_answer_part *cut)
{
    require(cut && whole->kind == cut->kind && whole->state == cut->state);
    require(whole->state != ISB_PART_OPEN && whole->text.n_bytes > 0);
    require(whole->text.n_bytes == cut->text.n_bytes &&
            memcmp(whole->text.text, cut->text.text, cut->text.n_bytes) == 0);
    if (whole->kind != ISB_PART_CALL)
        return;
    require(strcmp(whole->name, cut->name) == 0 && strcmp(whole->id, cut->id) == 0);
    json_t *arguments = NULL;
    (void)isb_json_load(whole->text, (isb_json_rules){.from_user = true}, &arguments, NULL);
    require(json_is_object(arguments) == (whole->state == ISB_PART_WHOLE));
    json_decref(arguments);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    static const char *const marks[] = {"", "[/THINK]", "<channel|>", HARMONY_CHANNEL};
    if (n_bytes == 0)
        return 0;
    unsigned choice = (unsigned char)data[0];
    chat_format format = {find_thinking_syntax(marks[choice >> 6]), call_syntaxes,
                          .starts_thinking = choice & 32};
    for (unsigned i = choice % 32; i > 0 && format.calls; i--)
        format.calls = format.calls[1].arguments ? format.calls + 1 : NULL;
    if (format.calls && format.thinking->channel_calls)
        format.calls = format.thinking->channel_calls;
    isb_string text = {data + 1, n_bytes - 1};
    (void)isb_json_load(take_field(&text), (isb_json_rules){0}, &format.tools, NULL);
    text.n_bytes = isb_utf8_valid_bytes(text.text, text.n_bytes);

    isb_answer_parser *whole = parse(&format, text, text.n_bytes);
    isb_answer_parser *cut = parse(&format, text, 1 + n_bytes % 5);
    size_t n_parts = 0;
    for (; answer_part(whole, n_parts); n_parts++)
        check_part(answer_part(whole, n_parts), answer_part(cut, n_parts));
    require(!answer_part(cut, n_parts));
    destroy_answer_parser(whole);
    destroy_answer_parser(cut);
    json_decref(format.tools);
    return 0;
}
