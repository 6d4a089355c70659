#include "app/jobs/origin.h"

#include "requests/rule.h"
#include "requests/values.h"
#include "json/json.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum {
    /* Raise this when a release turns the same requests and files into other prompts, so that the
     * jobs of earlier releases can go on. The first release wrote none. */
    READING = 2,
};

/* JSON's null unless it is a regular file. */
static json_t *hash_file(int descriptor, const char *path, isb_error *err)
{
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        return json_null();
    XXH3_state_t *state = XXH3_createState();
    if (XXH3_64bits_reset(state) != XXH_OK)
        return NULL;
    char block[64 << 10];
    ssize_t n_read = 0;
    for (off_t at = 0; (n_read = pread(descriptor, block, sizeof block, at)) > 0; at += n_read)
        XXH3_64bits_update(state, block, (size_t)n_read);
    if (n_read < 0)
        set_failure(err, "%s: %s", path, strerror(errno));
    uint64_t hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return n_read < 0 ? NULL : json_sprintf("%016" PRIx64, hash);
}

/* It holds defaults and end tokens, which the fingerprint leaves out. */
static json_t *hash_generation_config(const char *folder, isb_error *err)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/generation_config.json", folder);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    json_t *hash = hash_file(descriptor, path, err);
    if (descriptor >= 0)
        close(descriptor);
    return hash;
}

static json_t *hash_template(const loaded_model *loaded)
{
    const char *source = isb_tokenizer_chat_template(loaded->requests.tokenizer);
    return json_sprintf("%016" PRIx64, XXH3_64bits(source, strlen(source)));
}

/* Of what the ids decode to, or JSON's null. The requests' hashes cover only encoding, and so not
 * the text that answers token ids. */
static json_t *hash_vocabulary(const loaded_model *loaded)
{
    const isb_tokenizer *tokenizer = loaded->requests.tokenizer;
    if (!tokenizer)
        return json_null();
    uint64_t hash = 0;
    for (int32_t id = 0; id < loaded->info->vocab_size; id++) {
        char *bytes = NULL;
        size_t n_bytes = 0;
        if (isb_tokenizer_decode(tokenizer, &id, 1, ISB_DECODE_RAW | ISB_DECODE_SKIP_SPECIAL,
                                 &bytes, &n_bytes, NULL) != ISB_OK)
            return NULL;
        hash = XXH3_64bits_withSeed(bytes, n_bytes, hash);
        isb_free(bytes);
    }
    return json_sprintf("%016" PRIx64, hash);
}

/* A rule is kept as text, since the order of a schema's properties is that of the output. */
static json_t *put_defaults(json_t *origin, json_t *defaults)
{
    for (void *item = json_object_iter(defaults); item;
         item = json_object_iter_next(defaults, item)) {
        const char *key = json_object_iter_key(item);
        json_t *value = json_object_iter_value(item);
        bool is_rule = is_rule_key(key);
        char *text = is_rule ? isb_json_write(value, 0, NULL) : NULL;
        origin = put(origin, key, is_rule ? json_string(text) : json_incref(value));
        free(text);
    }
    return origin;
}

json_t *describe_origin(const job_options *flags, const input *source, const loaded_model *loaded,
                        isb_error *err)
{
    (void)fail_memory(err);
    json_t *origin =
        json_pack("{sssssssbsb}", "command", flags->command == SCORE ? "score" : "generate",
                  "fingerprint", loaded->info->fingerprint, "date", loaded->requests.date, "chat",
                  flags->chat, "digest", flags->digest);
    origin = put(origin, "reading", json_integer(READING));
    origin = put(origin, "generation_config", hash_generation_config(config_folder(loaded), err));
    if (flags->loading.no_sampling_defaults)
        origin = put(origin, "--generation-config", json_string("none"));
    if (flags->loading.max_context)
        origin = put(origin, "--max-model-len", json_integer(flags->loading.max_context));
    if (flags->loading.system)
        origin = put(origin, "--system", json_string(flags->loading.system));
    if (flags->loading.chat_template)
        origin = put(origin, "--chat-template", hash_template(loaded));
    if (flags->prompt_key)
        origin = put(origin, "--prompt-key", message_json(flags->prompt_key));
    if (flags->output_format != JSON_FILE)
        origin = put(origin, "--output-format", json_string(format_names[flags->output_format]));
    if (flags->output_format == OPENAI_FILE)
        origin = put(origin, "--served-model-name", message_json(flags->served_name));
    if (flags->command == GENERATE)
        origin = put(origin, "vocabulary", hash_vocabulary(loaded));
    origin = put(origin, "input",
                 hash_file(flags->input ? source->file.descriptor : -1, flags->input, err));
    return put_defaults(origin, flags->defaults);
}

bool has_older_reading(const json_t *origin)
{
    return json_integer_value(isb_json_member(origin, "reading")) < READING;
}

typedef struct shown_setting {
    char text[300];
} shown_setting;

static shown_setting show_setting(const json_t *value)
{
    shown_setting shown = {"not set"};
    char *text = isb_json_write(value, ISB_JSON_SPACED, NULL);
    if (json_is_real(value))
        snprintf(shown.text, sizeof shown.text, "%.9g", json_real_value(value));
    else if (text)
        snprintf(shown.text, sizeof shown.text, "%s", text);
    free(text);
    return shown;
}

static bool is_same_at(const char *key, json_t *earlier, json_t *now, isb_error *err)
{
    const json_t *values[] = {isb_json_member(earlier, key), isb_json_member(now, key)};
    if (values[0] == values[1] || json_equal(values[0], values[1]))
        return true;
    if (strcmp(key, "reading") == 0)
        return has_older_reading(earlier) || fail(err, "was begun by a newer isobatch");
    if (strcmp(key, "input") == 0) /* a pipe can be checked only request by request */
        return !values[0] || !values[1] || fail(err, "was made from other input");
    /* Not every journal has it, and a borrowed tokenizer may have been downloaded since. */
    if (strcmp(key, "vocabulary") == 0)
        return !values[0] || (values[1] && has_older_reading(earlier)) ||
               fail(err, "was made with %s",
                    values[1] ? "another tokenizer" : "a tokenizer, which is now missing");
    return fail(err, "was made with other settings: %s was %s, and is now %s", key,
                show_setting(values[0]).text, show_setting(values[1]).text);
}

bool is_same_origin(json_t *earlier, json_t *now, isb_error *err)
{
    json_t *sides[] = {earlier, now};
    for (size_t i = 0; i < COUNT(sides); i++)
        for (void *item = json_object_iter(sides[i]); item;
             item = json_object_iter_next(sides[i], item))
            if (!is_same_at(json_object_iter_key(item), earlier, now, err))
                return false;
    return true;
}

bool hash_request(const input_request *given, const isb_request *request, request_hashes *out)
{
    const json_t *object = given->row ? given->row : given->object;
    char *text = object ? isb_json_write(object, 0, NULL) : strdup("");
    if (!text)
        return false;
    uint64_t of_text = XXH3_64bits(text, strlen(text));
    free(text);
    out->as_given = XXH3_64bits_withSeed(NULL, 0, of_text);
    out->as_encoded =
        XXH3_64bits_withSeed(request->prompt, request->n_prompt_tokens * sizeof(int32_t), of_text);
    return true;
}
