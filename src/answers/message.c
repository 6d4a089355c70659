#include "answers/message.h"

#include "base/buffer.h"

#include <stdlib.h>

static bool set_unless_empty(json_t *message, const char *key, const isb_buffer *text)
{
    return !text->failed &&
           (text->n_bytes == 0 ||
            json_object_set_new(message, key, json_stringn(text->bytes, text->n_bytes)) == 0);
}

static bool add_call(json_t *calls, const isb_answer_part *part, isb_string more,
                     answer_progress *progress, bool is_streamed)
{
    bool is_new = progress->n_bytes == 0;
    progress->n_calls += is_new;
    progress->n_whole_calls += part->state == ISB_PART_WHOLE;
    if (more.n_bytes == 0 || (part->state == ISB_PART_BROKEN && !is_streamed))
        return true;
    json_t *call = is_new
                       ? json_pack("{sssss{ssss%}}", "id", part->id, "type", "function", "function",
                                   "name", part->name, "arguments", more.text, more.n_bytes)
                       : json_pack("{s{ss%}}", "function", "arguments", more.text, more.n_bytes);
    json_int_t index = (json_int_t)progress->n_calls - 1;
    return json_array_append_new(calls, call) == 0 &&
           (!is_streamed || json_object_set_new(call, "index", json_integer(index)) == 0);
}

json_t *message_news(const isb_answer_parser *parser, answer_progress *progress, bool is_streamed)
{
    isb_buffer texts[] = {[ISB_PART_REASONING] = {0}, [ISB_PART_CONTENT] = {0}};
    json_t *message = json_object();
    json_t *calls = json_array();
    bool ok = message && calls;
    for (const isb_answer_part *part; ok && (part = answer_part(parser, progress->part));) {
        isb_string more = {part->text.text + progress->n_bytes,
                           part->text.n_bytes - progress->n_bytes};
        if (part->kind == ISB_PART_CALL)
            ok = add_call(calls, part, more, progress, is_streamed);
        else
            isb_buffer_append(&texts[part->kind], more.text, more.n_bytes);
        progress->n_bytes = part->text.n_bytes;
        if (part->state == ISB_PART_OPEN)
            break;
        progress->part++;
        progress->n_bytes = 0;
    }
    ok = ok && set_unless_empty(message, "content", &texts[ISB_PART_CONTENT]) &&
         set_unless_empty(message, "reasoning_content", &texts[ISB_PART_REASONING]) &&
         (json_array_size(calls) == 0 || json_object_set(message, "tool_calls", calls) == 0);
    free(texts[ISB_PART_CONTENT].bytes);
    free(texts[ISB_PART_REASONING].bytes);
    json_decref(calls);
    if (!ok)
        json_decref(message);
    return ok ? message : NULL;
}
