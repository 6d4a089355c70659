/* Which of a repository's files are needed, and when the cache will do. */
#include "formats/hub.h"

#include "base/memory.h"
#include "formats/checkpoint.h"
#include "formats/hub_cache.h"
#include "formats/json.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const tokenizer_files[] = {
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
};

typedef struct locator {
    isb_locate_options options;
    bool only_tokenizer;
    isb_path id;
    const char *revision;
    isb_path home, snapshot;
    isb_hub_cache cache;
    isb_hub_client client;
    char commit[ISB_SHA1_DIGITS + 1];
    json_t *listing; /* of the commit's files; NULL when only the cache is used */
} locator;

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_offline(void)
{
    static const char *const truths[] = {"1", "on", "yes", "true"};
    const char *value = variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < ISB_COUNT(truths); i++)
        if (strcasecmp(value, truths[i]) == 0)
            return true;
    return false;
}

static bool is_id_part(const char *part, size_t length)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    return length > 0 && strspn(part, allowed) == length && part[0] != '.' && part[0] != '-';
}

/* Anything but OWNER/NAME[@REVISION] is taken for a mistyped folder, without asking the hub. */
static isb_status read_name(locator *job, const char *name, isb_error *err)
{
    size_t id_length = strcspn(name, "@");
    size_t owner_length = strcspn(name, "/");
    if (owner_length >= id_length || !is_id_part(name, owner_length) ||
        !is_id_part(name + owner_length + 1, id_length - owner_length - 1))
        return isb_fail(err, ISB_NOT_FOUND, "%s: no such folder, and not a hub id (OWNER/NAME)",
                        name);
    job->revision = name[id_length] ? name + id_length + 1 : "main";
    if (!isb_path_stays_inside(job->revision))
        return isb_fail(err, ISB_INVALID, "%s: \"%s\" is no revision", name, job->revision);
    return isb_path_format(&job->id, err, "%.*s", (int)id_length, name);
}

static isb_status expand_home(isb_path *path, const char *start, const char *rest, isb_error *err)
{
    if (start[0] != '~' || (start[1] && start[1] != '/'))
        return isb_path_format(path, err, "%s%s", start, rest);
    if (!variable("HOME"))
        return isb_fail(err, ISB_INVALID, "there is no folder for downloads: set HF_HOME");
    return isb_path_format(path, err, "%s%s%s", variable("HOME"), start + 1, rest);
}

static isb_status find_cache(locator *job, isb_error *err)
{
    const char *home = variable("HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    const char *hub = variable("HF_HUB_CACHE");
    isb_status status =
        home ? expand_home(&job->home, home, "", err)
             : expand_home(&job->home, caches ? caches : "~/.cache", "/huggingface", err);
    if (!hub)
        ISB_TRY(status);
    isb_path root;
    ISB_TRY(expand_home(&root, hub ? hub : job->home.text, hub ? "" : "/hub", err));
    const char *id = job->id.text;
    int owner_length = (int)strcspn(id, "/");
    ISB_TRY(isb_path_format(&job->cache.folder, err, "%s/models--%.*s--%s", root.text, owner_length,
                            id, id + owner_length + 1));
    return isb_path_format(&job->cache.locks, err, "%s/.locks%s", root.text,
                           job->cache.folder.text + strlen(root.text));
}

static isb_status connect_to_hub(locator *job, isb_error *err)
{
    char *stored = NULL;
    const char *token = variable("HF_TOKEN");
    const char *token_file = variable("HF_TOKEN_PATH");
    isb_path path;
    size_t n_bytes = 0;
    if (!token && (token_file || job->home.text[0]) &&
        !expand_home(&path, token_file ? token_file : job->home.text, token_file ? "" : "/token",
                     NULL) &&
        !isb_file_read_text(path.text, sizeof path.text, &stored, &n_bytes, NULL))
        token = stored;

    isb_path trimmed;
    token = token ? token + strspn(token, " \t\r\n") : "";
    isb_status status =
        isb_path_format(&trimmed, NULL, "%.*s", (int)strcspn(token, " \t\r\n"), token);
    free(stored);
    if (status != ISB_OK)
        return isb_fail(err, ISB_INVALID, "HF_TOKEN is too long");
    const char *endpoint = variable("HF_ENDPOINT");
    job->client.progress = job->options.progress;
    job->client.progress_user = job->options.progress_user;
    return isb_hub_connect(&job->client, endpoint ? endpoint : "https://huggingface.co",
                           trimmed.text[0] ? trimmed.text : NULL, err);
}

static isb_status list_files(locator *job, isb_error *err)
{
    const char *endpoint = job->client.endpoint.text;
    isb_path revision;
    isb_path url;
    json_t *info = NULL;
    ISB_TRY(isb_hub_escape(&revision, job->revision, false, err));
    ISB_TRY(isb_path_format(&url, err, "%s/api/models/%s/revision/%s", endpoint, job->id.text,
                            revision.text));
    ISB_TRY(isb_hub_get_json(&job->client, url.text, &info, err));
    const char *commit = json_string_value(json_object_get(info, "sha"));
    if (isb_is_hash(commit, ISB_SHA1_DIGITS))
        memcpy(job->commit, commit, sizeof job->commit);
    json_decref(info);
    if (!job->commit[0])
        return isb_fail(err, ISB_DAMAGED, "%s: the reply names no commit", url.text);
    ISB_TRY(isb_path_format(&url, err, "%s/api/models/%s/tree/%s?recursive=true", endpoint,
                            job->id.text, job->commit));
    return isb_hub_get_json(&job->client, url.text, &job->listing, err);
}

static const json_t *find_listed(const locator *job, const char *name)
{
    for (size_t i = 0; i < json_array_size(job->listing); i++)
        if (isb_json_is(json_object_get(json_array_get(job->listing, i), "path"), name))
            return json_array_get(job->listing, i);
    return NULL;
}

static bool is_available(const locator *job, const char *name)
{
    if (job->listing)
        return find_listed(job, name) != NULL;
    isb_path path;
    return isb_path_format(&path, NULL, "%s/%s", job->snapshot.text, name) == ISB_OK &&
           access(path.text, F_OK) == 0;
}

static isb_status fetch(locator *job, const char *name, isb_error *err)
{
    if (!is_available(job, name))
        return isb_fail(err, ISB_NOT_FOUND, "it has no %s", name);
    if (!job->listing)
        return ISB_OK;
    const json_t *entry = find_listed(job, name);
    const json_t *large = isb_json_member(entry, "lfs");
    const json_t *size = json_object_get(entry, "size");
    isb_hub_file file = {name, json_string_value(json_object_get(large ? large : entry, "oid")),
                         (uint64_t)json_integer_value(size)};
    if (!isb_is_hash(file.hash, large ? ISB_SHA256_DIGITS : ISB_SHA1_DIGITS) ||
        !json_is_integer(size) || json_integer_value(size) < 0)
        return isb_fail(err, ISB_DAMAGED, "the hub gives no valid hash and size for %s", name);
    isb_path escaped;
    isb_path url;
    ISB_TRY(isb_hub_escape(&escaped, name, true, err));
    ISB_TRY(isb_path_format(&url, err, "%s/%s/resolve/%s/%s", job->client.endpoint.text,
                            job->id.text, job->commit, escaped.text));
    return isb_hub_cache_fetch(&job->cache, &job->client, job->snapshot.text, &file, url.text, err);
}

static isb_status fetch_shards(locator *job, const char *weights_index, json_t *map, isb_error *err)
{
    if (json_object_size(map) == 0)
        return isb_fail(err, ISB_DAMAGED, "%s has no weight_map", weights_index);
    const char *previous = "";
    for (void *item = json_object_iter(map); item; item = json_object_iter_next(map, item)) {
        const char *shard = json_string_value(json_object_iter_value(item));
        if (!shard || !isb_path_stays_inside(shard))
            return isb_fail(err, ISB_DAMAGED, "%s puts %s outside the model's folder",
                            weights_index, json_object_iter_key(item));
        if (strcmp(shard, previous) != 0)
            ISB_TRY(fetch(job, shard, err));
        previous = shard;
    }
    return ISB_OK;
}

static isb_status fetch_weights(locator *job, isb_error *err)
{
    const isb_checkpoint_layout *layout = isb_checkpoint_layouts;
    while (layout->name && !is_available(job, layout->name))
        layout++;
    if (!layout->name)
        return isb_fail(err, ISB_NOT_FOUND, "it has no model.safetensors or pytorch_model.bin");
    ISB_TRY(fetch(job, layout->name, err));
    if (!layout->is_index)
        return ISB_OK;

    json_t *index = NULL;
    ISB_TRY(isb_json_read(job->snapshot.text, layout->name, &index, err));
    isb_status status = fetch_shards(job, layout->name, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return status;
}

static isb_status fetch_if_available(locator *job, const char *name, isb_error *err)
{
    return is_available(job, name) ? fetch(job, name, err) : ISB_OK;
}

/* Without a listing, this only checks that the snapshot is whole. */
static isb_status fill_snapshot(locator *job, isb_error *err)
{
    ISB_TRY(isb_path_format(&job->snapshot, err, "%s/snapshots/%s", job->cache.folder.text,
                            job->commit));
    bool by_rank = !is_available(job, "tokenizer.json") && is_available(job, "tiktoken.model");
    const char *vocabulary = by_rank ? "tiktoken.model" : "tokenizer.json";
    ISB_TRY(fetch(job, job->only_tokenizer ? vocabulary : "config.json", err));
    ISB_TRY(fetch_if_available(job, vocabulary, err));
    for (size_t i = 0; i < ISB_COUNT(tokenizer_files); i++)
        ISB_TRY(fetch_if_available(job, tokenizer_files[i], err));
    if (job->only_tokenizer)
        return ISB_OK;
    ISB_TRY(fetch_if_available(job, "generation_config.json", err));
    return job->options.skip_weights ? ISB_OK : fetch_weights(job, err);
}

static isb_status use_cache(locator *job, isb_error *err)
{
    if (!isb_hub_cache_read_ref(&job->cache, job->revision, job->commit))
        return isb_fail(err, ISB_NOT_FOUND, "it was never downloaded");
    return fill_snapshot(job, err);
}

static isb_status locate(locator *job, const char *name, isb_error *err)
{
    ISB_TRY(read_name(job, name, err));
    ISB_TRY(find_cache(job, err));
    if (job->options.offline || is_offline()) {
        isb_status status = use_cache(job, err);
        if (status != ISB_OK)
            isb_error_prefix(err, "%s: no such folder, and %s allows only the cache", name,
                             job->options.offline ? "the offline option" : "HF_HUB_OFFLINE");
        return status;
    }
    ISB_TRY(connect_to_hub(job, err));
    isb_status status = list_files(job, err);
    if (status == ISB_IO || status == ISB_NOT_FOUND) {
        isb_error_prefix(err, "%s: no such folder, and the hub does not give it", name);
        return use_cache(job, NULL) == ISB_OK ? ISB_OK : status;
    }
    if (status == ISB_OK)
        status = fill_snapshot(job, err);
    /* Last, and never over a snapshot that may have weights with one that has none, so that the
     * revision stays at the last whole download. */
    char known[sizeof job->commit];
    bool keeps_ref = (job->options.skip_weights || job->only_tokenizer) &&
                     isb_hub_cache_read_ref(&job->cache, job->revision, known);
    if (status == ISB_OK && !keeps_ref)
        status = isb_hub_cache_write_ref(&job->cache, job->revision, job->commit, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", name);
    return status;
}

static isb_status hand_over(const char *path, char **folder, isb_error *err)
{
    *folder = isb_duplicate(path, strlen(path));
    return *folder ? ISB_OK : isb_fail_memory(err);
}

static isb_status find_folder(const char *name, bool only_tokenizer,
                              const isb_locate_options *options, char **folder, isb_error *err)
{
    *folder = NULL;
    isb_locate_options ours = {0};
    ISB_TRY(isb_read_sized(&ours, sizeof ours, options, "isb_locate_options", err));
    if (!name || !*name)
        return isb_fail(err, ISB_INVALID, "no %s was named",
                        only_tokenizer ? "tokenizer" : "model");
    struct stat found;
    if (stat(name, &found) == 0)
        return S_ISDIR(found.st_mode)
                   ? hand_over(name, folder, err)
                   : isb_fail(err, ISB_INVALID, "%s: a file: give the folder with %s", name,
                              only_tokenizer ? "tokenizer.json" : "config.json");

    locator *job = calloc(1, sizeof *job);
    if (!job)
        return isb_fail_memory(err);
    job->options = ours;
    job->only_tokenizer = only_tokenizer;
    isb_status status = locate(job, name, err);
    if (status == ISB_OK)
        status = hand_over(job->snapshot.text, folder, err);
    isb_hub_disconnect(&job->client);
    json_decref(job->listing);
    free(job);
    return status;
}

isb_status isb_model_locate(const char *name, const isb_locate_options *options, char **folder,
                            isb_error *err)
{
    return find_folder(name, false, options, folder, err);
}

isb_status isb_hub_locate_tokenizer(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err)
{
    return find_folder(name, true, options, folder, err);
}
