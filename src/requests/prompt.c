#include "requests/prompt.h"

#include "requests/tools.h"

#include <stdlib.h>

enum {
    /* A shorter text is quick to encode, and its refusal can then give the exact count. */
    LONG_TEXT_BYTES = 64 << 10,
};

/* Adds room for `n_more` ids, and gives where it starts. */
static int32_t *extend_ids(int32_t **ids, size_t *n_ids, size_t n_more)
{
    int32_t *grown = realloc(*ids, (*n_ids + n_more + 1) * sizeof *grown);
    if (!grown)
        return NULL;
    *ids = grown;
    *n_ids += n_more;
    return grown + *n_ids - n_more;
}

bool append_listed(int32_t **ids, size_t *n_ids, const json_t *object, const char *key,
                   isb_error *err)
{
    const json_t *list = isb_json_member(object, key);
    if (!list)
        return true;
    if (!check_ids(key, list, err))
        return false;
    int32_t *room = extend_ids(ids, n_ids, json_array_size(list));
    for (size_t i = 0; room && i < json_array_size(list); i++)
        room[i] = (int32_t)whole_value(json_array_get(list, i));
    return room || fail_memory(err);
}

/* Frees `ids`, which came from the library. */
static bool append_encoded(parsed_request *out, int32_t *ids, size_t n_ids, isb_error *err)
{
    int32_t *room = extend_ids(&out->token_ids, &out->request.n_prompt_tokens, n_ids);
    if (room && n_ids)
        memcpy(room, ids, n_ids * sizeof *ids);
    isb_free(ids);
    return room || fail_memory(err);
}

static bool may_fit(const request_context *context, isb_string text, isb_error *err)
{
    if (!context->model || text.n_bytes < LONG_TEXT_BYTES)
        return true;
    size_t least = isb_tokenizer_least_tokens(context->tokenizer, text.text, text.n_bytes);
    int32_t most = isb_model_describe(context->model)->context_tokens;
    return least <= (size_t)most ||
           fail(err, "the prompt has at least %zu tokens, and the model's context is %d", least,
                most);
}

static bool append_text(const request_context *context, parsed_request *out, const json_t *given,
                        uint32_t flags, isb_error *err)
{
    isb_string text = {json_string_value(given), json_string_length(given)};
    int32_t *ids = NULL;
    size_t n_ids = 0;
    return may_fit(context, text, err) &&
           isb_tokenizer_encode(context->tokenizer, text.text, text.n_bytes, flags, &ids, &n_ids,
                                err) == ISB_OK &&
           append_encoded(out, ids, n_ids, err);
}

/* Most templates know only whether to think, under one of two names. */
static json_t *effort_variables(json_t *effort)
{
    bool thinks = !isb_json_is(effort, "none");
    return effort ? json_pack("{sOsbsb}", "reasoning_effort", effort, "enable_thinking", thinks,
                              "thinking", thinks)
                  : json_object();
}

/* chat_template_kwargs, between the keys that stand for a variable. The caller frees it. */
static char *write_variables(const json_t *settings)
{
    static const char *const keys[] = {"add_generation_prompt", "continue_final_message"};
    json_t *variables = effort_variables(isb_json_member(settings, "reasoning_effort"));
    json_t *given = isb_json_member(settings, "chat_template_kwargs");
    bool ok = !given || json_object_update(variables, given) == 0;
    if (offered_tools(settings))
        variables = put(variables, "tools", json_incref(offered_tools(settings)));
    for (size_t i = 0; i < COUNT(keys); i++)
        if (isb_json_member(settings, keys[i]))
            variables = put(variables, keys[i], json_incref(isb_json_member(settings, keys[i])));
    char *text = ok ? isb_json_write(variables, 0, NULL) : NULL;
    json_decref(variables);
    return text;
}

static bool chat_may_fit(const request_context *context, const isb_chat *chat, isb_error *err)
{
    if (!context->model ||
        strlen(chat->messages_json) + strlen(chat->variables_json) < LONG_TEXT_BYTES)
        return true;
    char *text = NULL;
    size_t n_bytes = 0;
    bool ok = isb_tokenizer_render_chat(context->tokenizer, chat, &text, &n_bytes, err) == ISB_OK &&
              may_fit(context, (isb_string){text, n_bytes}, err);
    isb_free(text);
    return ok;
}

static bool append_chat(const request_context *context, parsed_request *out, json_t *messages,
                        isb_error *err)
{
    const json_t *settings = out->settings;
    if (json_is_true(isb_json_member(settings, "add_special_tokens")))
        return fail(err, "add_special_tokens must be false in a chat: its template writes them");
    json_t *rendered = NULL;
    bool ok = (messages || fail_memory(err)) &&
              prepare_chat(context->tokenizer, messages, out, &rendered, err);
    const char *date = json_string_value(isb_json_member(settings, "date"));
    char *messages_json = isb_json_write(rendered, 0, NULL);
    json_decref(rendered);
    char *variables_json = write_variables(settings);
    isb_chat chat = {
        .size = sizeof chat,
        .messages_json = messages_json,
        .variables_json = variables_json,
        .date = date ? date : context->date,
        .parse_special = json_is_true(isb_json_member(settings, "parse_special")),
        .date_used = out->date,
    };
    int32_t *ids = NULL;
    size_t n_ids = 0;
    ok = ok && ((messages_json && variables_json) || fail_memory(err)) &&
         chat_may_fit(context, &chat, err) &&
         isb_tokenizer_encode_chat(context->tokenizer, &chat, &ids, &n_ids, err) == ISB_OK &&
         append_encoded(out, ids, n_ids, err) && expect_answers(context->tokenizer, out, err);
    free(messages_json);
    free(variables_json);
    return ok;
}

static bool append_prompt(const request_context *context, const json_t *object, parsed_request *out,
                          isb_error *err)
{
    json_t *prompt = isb_json_member(object, "prompt");
    if (!check_tool_choice(out->settings, err))
        return false;
    if (isb_json_member(object, "messages"))
        return append_chat(context, out, isb_json_member(object, "messages"), err);
    if (prompt && !check_text("prompt", prompt, err))
        return false;
    if (prompt && context->chat) {
        json_t *messages = json_pack("[{sssO}]", "role", "user", "content", prompt);
        bool ok = append_chat(context, out, messages, err);
        json_decref(messages);
        return ok;
    }
    if (json_array_size(isb_json_member(out->settings, "tools")))
        return fail(err, "tools need messages");
    bool is_bare = json_is_false(isb_json_member(out->settings, "add_special_tokens"));
    return prompt ? append_text(context, out, prompt, is_bare ? ISB_ENCODE_BARE : 0, err)
                  : append_listed(&out->token_ids, &out->request.n_prompt_tokens, object,
                                  "prompt_token_ids", err);
}

static bool append_completion(const request_context *context, const json_t *object,
                              parsed_request *out, isb_error *err)
{
    const json_t *completion = isb_json_member(object, "completion");
    if (!completion)
        return append_listed(&out->token_ids, &out->request.n_prompt_tokens, object,
                             "completion_token_ids", err);
    return check_text("completion", completion, err) &&
           append_text(context, out, completion, ISB_ENCODE_BARE | ISB_ENCODE_CONTINUATION, err);
}

bool read_prompt_tokens(const request_context *context, const json_t *object, parsed_request *out,
                        isb_error *err)
{
    isb_request *request = &out->request;
    request->n_prompt_tokens = 0;
    if (!append_prompt(context, object, out, err))
        return false;
    out->n_prompt_tokens = request->n_prompt_tokens;
    bool ok = append_completion(context, object, out, err);
    request->prompt = out->token_ids;
    /* A text that is scored with no completion is all completion. */
    bool has_completion =
        isb_json_member(object, "completion") || isb_json_member(object, "completion_token_ids");
    if (context->takes_completion)
        request->completion_from = has_completion ? out->n_prompt_tokens : 1;
    return ok;
}
