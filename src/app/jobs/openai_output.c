#include "app/jobs/openai_output.h"

#include "app/jobs/openai_batch.h"
#include "app/openai/answer.h"

#include <stdlib.h>
#include <xxhash.h>

openai_line *read_openai_line(const served_model *model, json_t *object, const isb_error *cause)
{
    openai_line *line = malloc(sizeof *line);
    if (!line)
        return NULL;
    *line = (openai_line){.api.model = model, .first_failed = SIZE_MAX};
    exchange *api = &line->api;
    if (!object) {
        api->refusal.cause = *cause;
        set_refusal(&api->refusal, status_of(cause), "");
    } else if (translate_batch_line(object, &api->endpoint, &api->asked, &api->refusal)) {
        (void)prepare_exchange(api);
    }
    snprintf(api->fingerprint, sizeof api->fingerprint, "%s",
             isb_model_describe(model->requests.model)->fingerprint);
    return line;
}

void destroy_openai_line(openai_line *line)
{
    if (line)
        release_exchange(&line->api);
    free(line);
}

isb_string find_openai_body(isb_string text)
{
    isb_string response = isb_json_member_text(text, "response");
    return response.text ? isb_json_member_text(response, "body") : response;
}

void take_earlier_seeds(openai_line *line, isb_string earlier)
{
    exchange *api = &line->api;
    isb_string text = find_openai_body(earlier);
    json_t *body = NULL;
    if (!text.text || api->refusal.status || isb_json_member(api->prompts->settings, "seed"))
        return;
    (void)isb_json_load(text, (isb_json_rules){.from_user = true}, &body, NULL);
    for (size_t i = 0; i < api->n_choices; i++) {
        json_t *own = json_object_get(json_array_get(json_object_get(body, "choices"), i), "seed");
        json_t *seed = own ? own : json_object_get(body, "seed");
        if (json_is_integer(seed))
            api->prompts[api->choices[i].prompt - api->prompts].request.seed =
                json_integer_value(seed);
    }
    json_decref(body);
}

/* Whichever choice fails first in time, the line reports the one that comes first in order. */
static void note_failure(openai_line *line, const choice *one, const refusal *why)
{
    size_t index = (size_t)(one - line->api.choices);
    if (index < line->first_failed) {
        line->first_failed = index;
        line->api.refusal = *why;
    }
}

void start_openai_line(openai_line *line, isb_engine *engine, uint64_t index, uint64_t hash)
{
    exchange *api = &line->api;
    XXH128_hash_t mixed = XXH3_128bits_withSeed(&index, sizeof index, hash);
    memcpy(line->unique, &mixed, sizeof line->unique);
    name_exchange(api, line->unique);
    for (choice *one = api->choices; !api->refusal.status && line->n_running < api->n_choices;
         one++) {
        isb_request request = request_of_choice(one);
        refusal why;
        request.final_only = true;
        if (isb_engine_submit(engine, &request, NULL, &why.cause) == ISB_OK) {
            line->n_running++;
        } else {
            set_refusal(&why, status_of(&why.cause), "");
            note_failure(line, one, &why);
        }
    }
}

static bool keep_result(isb_engine *engine, const isb_result *result, refusal *why)
{
    if (result->finish == ISB_FAILED)
        return refuse_result(engine, result, why);
    update news = next_update(result);
    news.n_cached_tokens = 0;
    return keep_choice(&news) || refuse_memory(why);
}

openai_line *take_openai_result(isb_engine *engine, const isb_result *result)
{
    const choice *one = result->user;
    openai_line *line = (openai_line *)one->exchange;
    refusal why;
    if (result->finish == ISB_UNFINISHED)
        return NULL;
    if (!keep_result(engine, result, &why))
        note_failure(line, one, &why);
    return --line->n_running == 0 ? line : NULL;
}

static json_t *id_json(const openai_line *line, const char *prefix)
{
    return json_sprintf("%s%08x%08x%08x", prefix, line->unique[0], line->unique[1],
                        line->unique[2]);
}

/* Readers look for a failure in status_code or in `error`, so both tell of it. */
json_t *openai_line_json(const openai_line *line, json_t *custom_id, const char *message)
{
    const refusal *why = &line->api.refusal;
    json_t *body = why->status ? refusal_json(why) : whole_answer_json(&line->api);
    json_t *error = why->status ? json_pack("{sOso}", "code",
                                            json_object_get(json_object_get(body, "error"), "type"),
                                            "message", message_json(message))
                                : json_null();
    return json_pack("{sosOs{sisoso}so}", "id", id_json(line, "batch_req_"), "custom_id", custom_id,
                     "response", "status_code", why->status ? why->status : STATUS_OK, "request_id",
                     id_json(line, "req_"), "body", body, "error", error);
}
