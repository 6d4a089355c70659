/* The input is read as a file of requests. Each of those is also taken for the body of a call to
 * each endpoint of the server. */
#include "harness.h"

#include "app/jobs/input.h"
#include "app/jobs/openai_batch.h"
#include "app/openai/openai.h"
#include "requests/values.h"

#include <stdlib.h>

/* Only a context with a model calls these, and linking the real ones would bring the kernels. */
void isb_request_init(isb_request *request, const isb_model *model)
{
    (void)request;
    require(!model);
}

const isb_model_info *isb_model_describe(const isb_model *model)
{
    require(!model);
    return NULL;
}

isb_status isb_rule_compile(const isb_model *model, const char *json, size_t json_bytes,
                            isb_rule **out, isb_error *err)
{
    (void)json;
    (void)json_bytes;
    (void)err;
    *out = NULL;
    require(!model);
    return ISB_INVALID;
}

static void parse(const request_context *context, json_t *object)
{
    isb_error err = {ISB_OK, ""};
    parsed_request parsed;
    if (parse_any_request(context, object, &parsed, &err))
        require(parsed.n_samples > 0 && parsed.request.seed >= 0);
    else
        require(err.message[0]);
    release_request(&parsed);
}

static void translate(const request_context *context, endpoint to, const json_t *object)
{
    json_t *body = json_deep_copy(object);
    openai_request asked;
    refusal why = {0};
    if (translate_openai(to, body, &asked, &why)) {
        require(json_array_size(asked.requests) > 0);
        for (size_t i = 0; i < json_array_size(asked.requests); i++)
            parse(context, json_array_get(asked.requests, i));
    } else {
        json_t *reply = refusal_json(&why);
        require(reply && why.status >= STATUS_BAD_REQUEST && why.status < STATUS_INTERNAL);
        json_decref(reply);
    }
    release_openai(&asked);
    json_decref(body);
}

static void take(const request_context *context, json_t *object)
{
    static const endpoint endpoints[] = {CHAT,           COMPLETIONS,      TOKENS_OF_TEXT,
                                         TEXT_OF_TOKENS, TOKENS_OF_TOKENS, RESPONSES};
    json_t *body = isb_json_member(object, "body");
    parse(context, object);
    for (size_t i = 0; i < COUNT(endpoints); i++)
        translate(context, endpoints[i], body ? body : object);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    static request_context context = {.date = "2031-02-03", .takes_completion = true};
    if (!context.tokenizer) {
        context.tokenizer = open_with_template(isb_string_of("{{ messages | tojson }}{{ tools }}"));
        context.defaults = json_object();
    }
    context.chat = n_bytes % 2;
    const char *name = n_bytes % 8 ? "requests.jsonl" : "prompts.txt";
    job_options flags = {.input = write_file(name, (isb_string){data, n_bytes})};
    /* JSON stays JSON under a table's name. */
    flags.input_format = n_bytes % 8 > 2 ? CSV_FILE : JSON_FILE;
    flags.prompt_key = n_bytes % 5 ? NULL : "prompt";
    input source;
    isb_error err;
    require(open_input(&source, &flags, &err));
    (void)foresee_text(&source);
    for (input_request next; next_request(&source, true, &next, &err) == INPUT_REQUEST;) {
        require(next.id);
        if (next.object)
            take(&context, next.object);
        release_input_request(&next);
    }
    close_input(&source);
    return 0;
}
