#include "app/openai/response.h"

#include "app/openai/answer.h"

#include <stdio.h>
#include <stdlib.h>

/* By isb_part_kind. */
static const struct {
    const char *id_prefix, *text_type, *event;
} kinds[] = {
    [ISB_PART_REASONING] = {"rs", "reasoning_text", "reasoning_text"},
    [ISB_PART_CONTENT] = {"msg", "output_text", "output_text"},
    [ISB_PART_CALL] = {"fc", NULL, "function_call_arguments"},
};

/* One part, with its text or as it is before it has any. */
typedef struct item {
    const exchange *asked;
    size_t index;
    const isb_answer_part *part;
    bool is_done;
} item;

static json_t *item_id(item one)
{
    return json_sprintf("%s_%s_%zu", kinds[one.part->kind].id_prefix,
                        strchr(one.asked->id, '_') + 1, one.index);
}

static json_t *item_text(item one)
{
    return json_stringn(one.part->text.text, one.is_done ? one.part->text.n_bytes : 0);
}

static json_t *text_part_json(item one)
{
    json_t *made =
        json_pack("{ssso}", "type", kinds[one.part->kind].text_type, "text", item_text(one));
    return one.part->kind == ISB_PART_CONTENT
               ? put(put(made, "annotations", json_array()), "logprobs", json_array())
               : made;
}

static bool was_cut(const exchange *asked)
{
    return asked->choices->finish == ISB_LENGTH || asked->choices->finish == ISB_CANCELLED;
}

static json_t *item_json(item one)
{
    const isb_answer_part *part = one.part;
    const char *status = !one.is_done                     ? "in_progress"
                         : part->state == ISB_PART_BROKEN ? "incomplete"
                                                          : "completed";
    json_t *made = json_pack("{soss}", "id", item_id(one), "status", status);
    if (part->kind == ISB_PART_CALL) {
        made =
            put(put(made, "type", json_string("function_call")), "name", json_string(part->name));
        return put(put(made, "call_id", json_string(part->id)), "arguments", item_text(one));
    }
    made =
        put(made, "content", one.is_done ? push(json_array(), text_part_json(one)) : json_array());
    if (part->kind == ISB_PART_REASONING)
        return put(put(made, "type", json_string("reasoning")), "summary", json_array());
    return put(put(made, "type", json_string("message")), "role", json_string("assistant"));
}

/* A stream has shown a broken call, and must still list it. */
static json_t *output_json(const exchange *asked)
{
    json_t *output = json_array();
    for (item one = {asked, 0, NULL, true};
         (one.part = answer_part(asked->choices->parser, one.index)); one.index++)
        if (one.part->state != ISB_PART_BROKEN || asked->asked.stream)
            output = push(output, item_json(one));
    return output;
}

/* The answer's text does not say where its tokens end, so the reasoning is encoded again. */
static size_t count_reasoning_tokens(const exchange *asked)
{
    size_t n_tokens = 0;
    const isb_answer_part *part = NULL;
    for (size_t i = 0; (part = answer_part(asked->choices->parser, i)); i++) {
        int32_t *ids = NULL;
        size_t n_ids = 0;
        if (part->kind == ISB_PART_REASONING)
            (void)isb_tokenizer_encode(asked->model->requests.tokenizer, part->text.text,
                                       part->text.n_bytes, ISB_ENCODE_BARE, &ids, &n_ids, NULL);
        isb_free(ids);
        n_tokens += n_ids;
    }
    return n_tokens < asked->n_completion_tokens ? n_tokens : asked->n_completion_tokens;
}

static json_t *usage_json(const exchange *asked)
{
    json_int_t n_input = (json_int_t)count_prompt_tokens(asked);
    json_int_t n_output = (json_int_t)asked->n_completion_tokens;
    return json_pack("{sIs{sIsi}sIs{sI}sI}", "input_tokens", n_input, "input_tokens_details",
                     "cached_tokens", (json_int_t)asked->n_cached_tokens, "cache_write_tokens", 0,
                     "output_tokens", n_output, "output_tokens_details", "reasoning_tokens",
                     (json_int_t)count_reasoning_tokens(asked), "total_tokens", n_input + n_output);
}

/* With no more digits than the float holds. */
static json_t *setting_json(float value)
{
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", value);
    return isb_json_verbatim(isb_string_of(digits));
}

static json_t *empty_response(const exchange *asked, const char *status)
{
    const parsed_request *prompt = asked->prompts;
    json_t *made = json_pack("{sssssIsssosssIsososbs[]snsnsn}", "id", asked->id, "object",
                             "response", "created_at", (json_int_t)asked->created, "status", status,
                             "model", message_json(asked->model->name), "system_fingerprint",
                             asked->fingerprint, "seed", (json_int_t)prompt->request.seed,
                             "temperature", setting_json(prompt->request.temperature), "top_p",
                             setting_json(prompt->request.top_p), "store", false, "output", "error",
                             "incomplete_details", "usage");
    if (json_object_update(made, asked->asked.echoed) != 0) {
        json_decref(made);
        return NULL;
    }
    return prompt->date[0] ? put(made, "date", json_string(prompt->date)) : made;
}

json_t *response_json(const exchange *asked)
{
    json_t *made = empty_response(asked, was_cut(asked) ? "incomplete" : "completed");
    if (asked->choices->finish == ISB_LENGTH)
        made = put(made, "incomplete_details", json_pack("{ss}", "reason", "max_output_tokens"));
    return put(put(made, "output", output_json(asked)), "usage", usage_json(asked));
}

static json_t *event_json(exchange *asked, const char *subject, const char *verb)
{
    return json_pack("{sosI}", "type", json_sprintf("response.%s%s", subject, verb),
                     "sequence_number", (json_int_t)asked->n_events++);
}

static json_t *item_event(exchange *asked, item one, const char *verb)
{
    json_t *made = event_json(asked, "output_item", verb);
    made = put(made, "output_index", json_integer((json_int_t)one.index));
    return put(made, "item", item_json(one));
}

static json_t *inner_event(exchange *asked, item one, const char *subject, const char *verb)
{
    json_t *made = put(event_json(asked, subject, verb), "item_id", item_id(one));
    made = put(made, "output_index", json_integer((json_int_t)one.index));
    return one.part->kind == ISB_PART_CALL ? made : put(made, "content_index", json_integer(0));
}

static json_t *text_event(exchange *asked, item one, const char *verb, const char *key,
                          json_t *text)
{
    json_t *made = put(inner_event(asked, one, kinds[one.part->kind].event, verb), key, text);
    return one.part->kind == ISB_PART_CONTENT ? put(made, "logprobs", json_array()) : made;
}

static json_t *push_part_event(json_t *events, exchange *asked, item one, const char *verb)
{
    if (one.part->kind == ISB_PART_CALL)
        return events;
    return push(events,
                put(inner_event(asked, one, "content_part", verb), "part", text_part_json(one)));
}

static json_t *push_item_events(json_t *events, exchange *asked, item one, size_t n_told_bytes)
{
    isb_string text = one.part->text;
    if (n_told_bytes == 0) {
        events = push(events, item_event(asked, one, ".added"));
        events = push_part_event(events, asked, one, ".added");
    }
    if (text.n_bytes > n_told_bytes) {
        json_t *more = json_stringn(text.text + n_told_bytes, text.n_bytes - n_told_bytes);
        events = push(events, text_event(asked, one, ".delta", "delta", more));
    }
    if (one.part->state == ISB_PART_OPEN)
        return events;
    one.is_done = true;
    bool is_call = one.part->kind == ISB_PART_CALL;
    json_t *done = text_event(asked, one, ".done", is_call ? "arguments" : "text", item_text(one));
    events = push(events, is_call ? put(done, "name", json_string(one.part->name)) : done);
    events = push_part_event(events, asked, one, ".done");
    return push(events, item_event(asked, one, ".done"));
}

json_t *response_events(const update *news)
{
    choice *only = news->choice;
    exchange *asked = only->exchange;
    answer_progress *told = &only->told;
    if (!take_update(news))
        return NULL;
    json_t *events = json_array();
    for (size_t i = 0; !only->has_begun && i < 2; i++)
        events = push(events, put(event_json(asked, i ? "in_progress" : "created", ""), "response",
                                  empty_response(asked, "in_progress")));
    only->has_begun = true;
    for (const isb_answer_part *part; (part = answer_part(only->parser, told->part));) {
        events =
            push_item_events(events, asked, (item){asked, told->part, part, false}, told->n_bytes);
        told->n_bytes = part->text.n_bytes;
        if (part->state == ISB_PART_OPEN)
            break;
        *told = (answer_progress){.part = told->part + 1};
    }
    return events;
}

json_t *last_response_event(exchange *asked)
{
    if (!asked->refusal.status)
        return put(event_json(asked, was_cut(asked) ? "incomplete" : "completed", ""), "response",
                   response_json(asked));
    json_t *error = json_pack("{ssso}", "code", "server_error", "message",
                              message_json(asked->refusal.cause.message));
    return put(event_json(asked, "failed", ""), "response",
               put(empty_response(asked, "failed"), "error", error));
}
