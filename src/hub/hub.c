/* Which of a repository's files are needed, and when the cache will do. */
#include "hub/hub.h"

#include "base/memory.h"
#include "formats/checkpoint.h"
#include "formats/gguf/gguf.h"
#include "formats/json.h"
#include "formats/spelling.h"
#include "hub/cache.h"
#include "hub/environment.h"
#include "hub/gguf_files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_RETRIES = 5,
    MAX_RETRIES_WITH_A_CACHE = 2,
};

/* What to do when a file is not in the cache, and nothing there says whether the hub has it. */
typedef enum doubt {
    REFUSE,  /* most repositories have it, and results would change without it */
    MENTION, /* few have it */
    IGNORE,  /* it would not be read */
} doubt;

typedef enum wish {
    MODEL,
    TOKENIZER,
    ADAPTER,
} wish;

typedef struct locator {
    isb_locate_options options;
    wish wanted;
    isb_hub_check_fn *check; /* NULL once it has passed */
    isb_path id;
    const char *revision;
    isb_path gguf_wanted; /* what follows the colon; empty for a folder */
    isb_path gguf_chosen;
    isb_path snapshot;
    isb_hub_cache cache;
    isb_hub_client client;
    char commit[ISB_SHA1_DIGITS + 1];
    json_t *listing;     /* of the commit's files; NULL when only the cache is used */
    json_t *cached_tree; /* without that, huggingface_hub's listing if it left one */
    isb_path doubted;    /* the names to mention */
} locator;

static bool is_id_part(const char *part, size_t length)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    return length > 0 && strspn(part, allowed) == length && part[0] != '.' && part[0] != '-';
}

/* Anything but [OWNER/]NAME[:TYPE][@REVISION] is taken for a mistyped folder, without asking the
 * hub. The cache writes the slash as two hyphens, so no id has those. */
static isb_status read_name(locator *job, const char *name, isb_error *err)
{
    size_t id_length = strcspn(name, ":@");
    size_t first_length = strcspn(name, "/:@");
    size_t type_length = name[id_length] == ':' ? strcspn(name + id_length + 1, "@") : 0;
    if (!name[id_length] && isb_has_gguf_suffix(name))
        return isb_fail(err, ISB_NOT_FOUND, "%s: no such file%s", name,
                        name[0] != '/' && strchr(name, '/') != strrchr(name, '/')
                            ? ". One on the hub is named OWNER/NAME:FILE.gguf"
                            : "");
    if (!is_id_part(name, first_length) || memmem(name, id_length, "--", 2) ||
        (first_length < id_length &&
         !is_id_part(name + first_length + 1, id_length - first_length - 1)) ||
        (name[id_length] == ':' && (type_length == 0 || job->wanted == ADAPTER)))
        return isb_fail(err, ISB_NOT_FOUND, "%s: no such folder, and not a hub id (OWNER/NAME)",
                        name);
    if (type_length > 0)
        ISB_TRY(isb_path_format(&job->gguf_wanted, err, "%.*s", (int)type_length,
                                name + id_length + 1));
    const char *pin = strchr(name, '@');
    job->revision = pin ? pin + 1 : "main";
    if (!isb_path_stays_inside(job->revision))
        return isb_fail(err, ISB_INVALID, "%s: \"%s\" is no revision", name, job->revision);
    return isb_path_format(&job->id, err, "%.*s", (int)id_length, name);
}

static isb_status find_cache(locator *job, isb_error *err)
{
    isb_path root;
    ISB_TRY(isb_hub_find_cache(&root, err));
    const char *id = job->id.text;
    const char *slash = strchr(id, '/');
    ISB_TRY(isb_path_format(&job->cache.folder, err, "%s/models--%.*s%s%s", root.text,
                            (int)strcspn(id, "/"), id, slash ? "--" : "", slash ? slash + 1 : ""));
    return isb_path_format(&job->cache.locks, err, "%s/.locks%s", root.text,
                           job->cache.folder.text + strlen(root.text));
}

static isb_status connect_to_hub(locator *job, isb_error *err)
{
    isb_path token;
    ISB_TRY(isb_hub_find_token(&token, err));
    return isb_hub_connect(&job->client, isb_hub_endpoint(), token.text[0] ? token.text : NULL,
                           err);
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
    job->commit[0] = '\0';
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

static bool is_cached(const locator *job, const char *name)
{
    isb_path path;
    return isb_path_format(&path, NULL, "%s/%s", job->snapshot.text, name) == ISB_OK &&
           access(path.text, F_OK) == 0;
}

static bool is_available(const locator *job, const char *name)
{
    return job->listing ? find_listed(job, name) != NULL : is_cached(job, name);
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

static isb_status check_once(locator *job, isb_error *err)
{
    isb_hub_check_fn *check = job->listing ? job->check : NULL;
    if (!check)
        return ISB_OK;
    job->check = NULL;
    return check(job->snapshot.text, job->options.opening, err);
}

static isb_status fetch_weight_file(locator *job, const char *name, isb_error *err)
{
    if (!is_cached(job, name))
        ISB_TRY(check_once(job, err));
    return fetch(job, name, err);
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
        if (isb_is_beside_text(json_object_iter_key(item)))
            continue;
        if (strcmp(shard, previous) != 0)
            ISB_TRY(fetch_weight_file(job, shard, err));
        previous = shard;
    }
    return ISB_OK;
}

static isb_status fetch_weights(locator *job, const json_t *config, isb_error *err)
{
    const char *named = json_string_value(json_object_get(config, ISB_WEIGHTS_KEY));
    isb_checkpoint_layout chosen;
    const isb_checkpoint_layout *layout = isb_checkpoint_layouts;
    if (named) {
        ISB_TRY(isb_checkpoint_name_layout(named, &chosen, err));
        layout = &chosen;
    }
    while (!named && layout->name && !is_available(job, layout->name))
        layout++;
    if (!layout->name) {
        ISB_TRY(check_once(job, err));
        return isb_fail(err, ISB_NOT_FOUND, "it has no model.safetensors or pytorch_model.bin");
    }
    ISB_TRY(fetch_weight_file(job, layout->name, err));
    if (!layout->is_index)
        return ISB_OK;

    json_t *index = NULL;
    ISB_TRY(isb_json_read(job->snapshot.text, layout->name, &index, err));
    isb_status status = fetch_shards(job, layout->name, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return status;
}

static isb_status fetch_optional(locator *job, const char *name, doubt if_unknown, isb_error *err)
{
    if (is_available(job, name))
        return fetch(job, name, err);
    if (job->listing)
        isb_hub_cache_mark_absent(&job->cache, job->commit, name);
    if (job->listing || if_unknown == IGNORE)
        return ISB_OK;
    /* A link whose blob is gone shows, too, that the repository has the file. */
    if (json_object_get(job->cached_tree, name) || isb_folder_has(job->snapshot.text, name))
        return isb_fail(err, ISB_NOT_FOUND, "its %s was not downloaded", name);
    if (job->cached_tree || isb_hub_cache_is_absent(&job->cache, job->commit, name))
        return ISB_OK;
    if (if_unknown == REFUSE)
        return isb_fail(err, ISB_NOT_FOUND,
                        "its %s was not downloaded, and the hub may have one. Run once with the "
                        "hub, or name the folder %s",
                        name, job->snapshot.text);
    isb_path earlier = job->doubted;
    return isb_path_format(&job->doubted, err, "%s%s%s", earlier.text, earlier.text[0] ? ", " : "",
                           name);
}

/* A file that cannot be read is reported when the model is opened. */
static isb_status peek(const locator *job, const char *name, json_t **out, isb_error *err)
{
    return isb_json_read(job->snapshot.text, name, out, NULL) == ISB_NO_MEMORY
               ? isb_fail_memory(err)
               : ISB_OK;
}

static isb_status fetch_tokenizer(locator *job, doubt usual, isb_error *err)
{
    bool by_rank = !is_available(job, "tokenizer.json") && is_available(job, "tiktoken.model");
    const char *vocabulary = by_rank ? "tiktoken.model" : "tokenizer.json";
    if (job->wanted == TOKENIZER)
        ISB_TRY(fetch(job, vocabulary, err));
    ISB_TRY(fetch_optional(job, "tokenizer.json", by_rank ? MENTION : usual, err));
    if (!is_available(job, "tokenizer.json"))
        ISB_TRY(fetch_optional(job, "tiktoken.model", usual == IGNORE ? IGNORE : MENTION, err));

    bool has_vocabulary = is_available(job, vocabulary);
    ISB_TRY(fetch_optional(job, "tokenizer_config.json", has_vocabulary ? REFUSE : IGNORE, err));
    json_t *config = NULL;
    ISB_TRY(peek(job, "tokenizer_config.json", &config, err));
    doubt rare = has_vocabulary ? MENTION : IGNORE;
    doubt old = json_object_get(config, "added_tokens_decoder") ? IGNORE : rare;
    json_decref(config);
    ISB_TRY(fetch_optional(job, "special_tokens_map.json", old, err));
    ISB_TRY(fetch_optional(job, "added_tokens.json", old, err));
    ISB_TRY(fetch_optional(job, "chat_template.jinja", rare, err));
    return fetch_optional(job, "additional_chat_templates/tool_use.jinja", rare, err);
}

static isb_status fetch_adapter(locator *job, isb_error *err)
{
    ISB_TRY(fetch(job, ISB_ADAPTER_FILE, err));
    /* Beside a config.json, only its weights show that the folder is an adapter's. */
    if (job->options.skip_weights && !is_available(job, "config.json"))
        return ISB_OK;
    const isb_checkpoint_layout *layout = isb_adapter_layouts;
    while (layout->name && !is_available(job, layout->name))
        layout++;
    return fetch(job, layout->name ? layout->name : isb_adapter_layouts->name, err);
}

static bool has_file(const void *job, const char *name)
{
    return is_available(job, name);
}

/* A cache may hold only the adapter of a repository that has a model too. */
static isb_status fetch_only_adapter(locator *job, isb_error *err)
{
    ISB_TRY(fetch_optional(job, "config.json", MENTION, err));
    doubt of_weights = is_available(job, "config.json") ? REFUSE : IGNORE;
    for (const isb_checkpoint_layout *layout = isb_checkpoint_layouts; layout->name; layout++)
        if (!is_available(job, layout->name))
            ISB_TRY(fetch_optional(job, layout->name, of_weights, err));
    ISB_TRY(fetch_tokenizer(job, MENTION, err));
    return fetch_adapter(job, err);
}

static isb_status fetch_model(locator *job, const json_t *config, isb_error *err)
{
    if (isb_is_only_adapter(has_file, job, config))
        return fetch_only_adapter(job, err);
    isb_gguf_names ggufs = isb_name_ggufs(job->listing);
    bool has_only_ggufs = ggufs.text[0] && !json_object_get(config, ISB_WEIGHTS_KEY) &&
                          !(job->options.skip_weights && is_available(job, "config.json"));
    for (const isb_checkpoint_layout *layout = isb_checkpoint_layouts; layout->name; layout++)
        has_only_ggufs &= !is_available(job, layout->name);
    if (has_only_ggufs)
        return isb_fail(err, ISB_INVALID, "it holds GGUF files, so add a type, as in %s:Q4_K_M: %s",
                        job->id.text, ggufs.text);
    ISB_TRY(fetch(job, "config.json", err));
    /* Mamba's own repositories hold only a config and weights. */
    bool is_bare = json_object_get(config, "d_model") && !json_object_get(config, "model_type");
    ISB_TRY(fetch_tokenizer(job, is_bare ? IGNORE : REFUSE, err));
    ISB_TRY(fetch_optional(job, "generation_config.json", is_bare ? IGNORE : REFUSE, err));
    if (job->options.skip_weights)
        return ISB_OK;
    ISB_TRY(fetch_optional(job, ISB_ADAPTER_FILE, is_bare ? IGNORE : MENTION, err));
    ISB_TRY(fetch_weights(job, config, err));
    /* Last, so that a broken download is not taken for an adapter without a model. */
    return is_available(job, ISB_ADAPTER_FILE) ? fetch_adapter(job, err) : ISB_OK;
}

static isb_status fetch_gguf(locator *job, isb_error *err)
{
    json_t *files = job->listing ? json_incref(job->listing) : isb_list_files(job->snapshot.text);
    isb_status status = files
                            ? isb_choose_gguf(files, job->gguf_wanted.text, &job->gguf_chosen, err)
                            : isb_fail_memory(err);
    json_decref(files);
    ISB_TRY(status);
    const char *first = job->gguf_chosen.text;
    ISB_TRY(fetch(job, first, err));
    /* The first part holds the tokenizer, but the config rests on the tensors of all. */
    const isb_model_options *opening = job->options.opening;
    if (job->wanted == TOKENIZER ||
        (job->options.skip_weights && !(opening && opening->random_weights)))
        return ISB_OK;
    isb_gguf_part part = isb_gguf_read_name(first);
    for (part.number = 2; part.number <= part.count; part.number++) {
        isb_path name;
        ISB_TRY(isb_path_format(&name, err, ISB_GGUF_PART_FORMAT, part.stem_bytes, first,
                                part.number, part.count));
        ISB_TRY(fetch(job, name.text, err));
    }
    return ISB_OK;
}

/* Without a listing, this only checks that the snapshot is whole. */
static isb_status fill_snapshot(locator *job, isb_error *err)
{
    job->doubted.text[0] = '\0';
    ISB_TRY(isb_path_format(&job->snapshot, err, "%s/snapshots/%s", job->cache.folder.text,
                            job->commit));
    if (job->gguf_wanted.text[0])
        return fetch_gguf(job, err);
    if (job->wanted == TOKENIZER) {
        ISB_TRY(fetch_tokenizer(job, REFUSE, err));
        /* It may say which class of tokenizer this is. */
        return fetch_optional(job, "config.json", MENTION, err);
    }
    ISB_TRY(fetch_optional(job, "config.json", IGNORE, err));
    if (job->wanted == ADAPTER)
        return fetch_adapter(job, err);
    json_t *config = NULL;
    ISB_TRY(peek(job, "config.json", &config, err));
    isb_status status = fetch_model(job, config, err);
    json_decref(config);
    return status;
}

static isb_status use_cache(locator *job, isb_error *err)
{
    if (!isb_hub_cache_read_ref(&job->cache, job->revision, job->commit))
        return isb_fail(err, ISB_NOT_FOUND, "it was never downloaded");
    job->cached_tree = isb_hub_cache_read_tree(&job->cache, job->commit);
    isb_status status = fill_snapshot(job, err);
    json_decref(job->cached_tree);
    job->cached_tree = NULL;
    return status;
}

static void mention_doubts(const locator *job)
{
    /* A tokenizer that is borrowed from the cache never asks the hub, so nothing would settle it.
     */
    if (job->doubted.text[0] && !(job->wanted == TOKENIZER && job->options.offline))
        isb_hub_notice(&job->client,
                       "%s: the cache does not say whether these exist, so they are taken to be "
                       "absent until a run reaches the hub: %s",
                       job->id.text, job->doubted.text);
}

static isb_status fall_back(locator *job, const char *name, const isb_error *cause, isb_error *err)
{
    isb_error lack = {ISB_OK, ""};
    if (job->client.lacks_revision || use_cache(job, &lack) != ISB_OK) {
        bool is_partial = lack.status != ISB_OK && isb_path_exists(job->snapshot.text);
        return isb_fail(err, cause->status,
                        "%s: no such folder, and the hub does not give it: %s%s%s", name,
                        cause->message, is_partial ? ". The cache is not whole: " : "",
                        is_partial ? lack.message : "");
    }
    isb_hub_notice(&job->client,
                   "%s: using commit %s from the cache, as the hub gave no answer: %s", name,
                   job->commit, cause->message);
    mention_doubts(job);
    return ISB_OK;
}

static isb_status download(locator *job, isb_error *err)
{
    job->client.max_retries = MAX_RETRIES;
    ISB_TRY(fill_snapshot(job, err));
    /* Last, and never over a snapshot that may have weights with one that has none, so that the
     * revision stays at the last whole download. */
    char known[sizeof job->commit];
    if ((job->options.skip_weights || job->wanted == TOKENIZER) &&
        isb_hub_cache_read_ref(&job->cache, job->revision, known))
        return ISB_OK;
    return isb_hub_cache_write_ref(&job->cache, job->revision, job->commit, err);
}

static isb_status locate(locator *job, const char *name, isb_error *err)
{
    ISB_TRY(read_name(job, name, err));
    ISB_TRY(find_cache(job, err));
    const char *offline = job->options.offline ? "the offline option" : isb_hub_offline_variable();
    if (offline) {
        isb_status status = use_cache(job, err);
        if (status == ISB_OK)
            mention_doubts(job);
        else
            isb_error_prefix(err, "%s: no such folder, and %s allows only the cache", name,
                             offline);
        return status;
    }
    bool is_whole = use_cache(job, NULL) == ISB_OK;
    /* A commit never changes. */
    if (is_whole && !job->doubted.text[0] && isb_is_hash(job->revision, ISB_SHA1_DIGITS))
        return ISB_OK;

    job->client.max_retries = is_whole ? MAX_RETRIES_WITH_A_CACHE : MAX_RETRIES;
    ISB_TRY(connect_to_hub(job, err));
    isb_error cause = {ISB_OK, ""};
    isb_status status = list_files(job, &cause);
    if (status == ISB_IO || status == ISB_NOT_FOUND)
        return fall_back(job, name, &cause, err);
    status = status == ISB_OK ? download(job, err) : isb_fail(err, status, "%s", cause.message);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", name);
    return status;
}

static isb_status hand_over(const char *path, char **folder, isb_error *err)
{
    *folder = isb_duplicate(path, strlen(path));
    return *folder ? ISB_OK : isb_fail_memory(err);
}

static isb_status find_folder(const char *name, wish wanted, isb_hub_check_fn *check,
                              const isb_locate_options *options, char **folder, isb_error *err)
{
    static const char *const nouns[] = {"model", "tokenizer", "adapter"};
    static const char *const files[] = {"config.json", "tokenizer.json", ISB_ADAPTER_FILE};
    *folder = NULL;
    isb_locate_options ours = {0};
    ISB_TRY(isb_read_sized(&ours, sizeof ours, options, "isb_locate_options", err));
    if (!name || !*name)
        return isb_fail(err, ISB_INVALID, "no %s was named", nouns[wanted]);
    struct stat found;
    if (stat(name, &found) == 0)
        return S_ISDIR(found.st_mode) || (wanted != ADAPTER && isb_is_gguf(name))
                   ? hand_over(name, folder, err)
                   : isb_fail(err, ISB_INVALID, "%s: a file: give the folder with %s", name,
                              files[wanted]);

    locator *job = calloc(1, sizeof *job);
    if (!job)
        return isb_fail_memory(err);
    job->options = ours;
    job->wanted = wanted;
    job->check = check;
    job->client.progress = ours.progress;
    job->client.notice = ours.notice;
    job->client.progress_user = ours.progress_user;
    isb_status status = locate(job, name, err);
    isb_path path;
    if (status == ISB_OK)
        status = isb_path_format(&path, err, "%s%s%s", job->snapshot.text,
                                 job->gguf_chosen.text[0] ? "/" : "", job->gguf_chosen.text);
    if (status == ISB_OK)
        status = hand_over(path.text, folder, err);
    isb_hub_disconnect(&job->client);
    json_decref(job->listing);
    free(job);
    return status;
}

isb_status isb_hub_locate_model(const char *name, const isb_locate_options *options,
                                isb_hub_check_fn *check, char **folder, isb_error *err)
{
    return find_folder(name, MODEL, check, options, folder, err);
}

isb_status isb_hub_locate_tokenizer(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err)
{
    return find_folder(name, TOKENIZER, NULL, options, folder, err);
}

isb_status isb_hub_locate_adapter(const char *name, const isb_locate_options *options,
                                  char **folder, isb_error *err)
{
    return find_folder(name, ADAPTER, NULL, options, folder, err);
}
