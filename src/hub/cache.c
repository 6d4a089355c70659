#include "hub/cache.h"

#include "base/memory.h"
#include "formats/json.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    HASH_CHUNK_BYTES = 1 << 20,
    LOCK_MODE = 0664, /* whatever the umask, so that a group can share the cache */
    LOCK_POLL_NANOSECONDS = 100 * 1000 * 1000
};

bool isb_is_hash(const char *text, size_t n_digits)
{
    return text && strspn(text, "0123456789abcdef") == n_digits && !text[n_digits];
}

static isb_status make_parents(isb_path path, isb_error *err)
{
    for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(path.text, F_OK) != 0 && mkdir(path.text, 0777) != 0 && errno != EEXIST)
            return isb_fail_errno(err, path.text);
        *slash = '/';
    }
    return ISB_OK;
}

static bool has_size(const char *path, uint64_t n_bytes)
{
    struct stat status;
    return stat(path, &status) == 0 && (uint64_t)status.st_size == n_bytes;
}

static isb_status hash_contents(EVP_MD_CTX *hasher, const char *path, isb_error *err)
{
    int descriptor = -1;
    uint64_t n_bytes = 0;
    ISB_TRY(isb_file_open(path, &descriptor, &n_bytes, err));
    char *chunk = malloc(HASH_CHUNK_BYTES);
    isb_status status = chunk ? ISB_OK : isb_fail_memory(err);
    for (uint64_t at = 0; status == ISB_OK && at < n_bytes; at += HASH_CHUNK_BYTES) {
        size_t length = ISB_MIN(n_bytes - at, (uint64_t)HASH_CHUNK_BYTES);
        status = isb_file_read_at(descriptor, path, at, chunk, length, err);
        if (status == ISB_OK && !EVP_DigestUpdate(hasher, chunk, length))
            status = isb_fail_memory(err);
    }
    free(chunk);
    close(descriptor);
    return status;
}

static isb_status check_hash(const char *path, const isb_hub_file *file, isb_error *err)
{
    bool is_git = strlen(file->hash) == ISB_SHA1_DIGITS;
    char header[32];
    size_t header_bytes = (size_t)snprintf(header, sizeof header, "blob %" PRIu64, file->n_bytes);
    EVP_MD_CTX *hasher = EVP_MD_CTX_new();
    bool started = hasher && EVP_DigestInit_ex(hasher, is_git ? EVP_sha1() : EVP_sha256(), NULL) &&
                   EVP_DigestUpdate(hasher, header, is_git ? header_bytes + 1 : 0);
    isb_status status = started ? hash_contents(hasher, path, err) : isb_fail_memory(err);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned n_digest_bytes = 0;
    if (status == ISB_OK && !EVP_DigestFinal_ex(hasher, digest, &n_digest_bytes))
        status = isb_fail_memory(err);
    EVP_MD_CTX_free(hasher);

    char found[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < n_digest_bytes; i++)
        snprintf(found + 2 * i, 3, "%02x", digest[i]);
    if (status == ISB_OK && strcmp(found, file->hash) != 0)
        return isb_fail(err, ISB_DAMAGED, "%s: the download's checksum is %s, not %s", file->name,
                        found, file->hash);
    return status;
}

static isb_status download(isb_hub_client *client, const isb_path *blob, const isb_hub_file *file,
                           const char *url, isb_error *err)
{
    isb_path partial;
    ISB_TRY(isb_path_format(&partial, err, "%s.incomplete", blob->text));
    ISB_TRY(make_parents(partial, err));
    /* The damage may be in what an earlier run left, so a resumed download gets a second try. */
    isb_status status = ISB_DAMAGED;
    for (int n_tries = 1 + isb_path_exists(partial.text); n_tries && status == ISB_DAMAGED;
         n_tries--) {
        status = isb_hub_get_file(client, url, file->name, partial.text, file->n_bytes, err);
        if (status == ISB_OK)
            status = check_hash(partial.text, file, err);
        if (status == ISB_DAMAGED)
            unlink(partial.text);
    }
    if (status == ISB_OK && rename(partial.text, blob->text) != 0)
        return isb_fail_errno(err, blob->text);
    return status;
}

/* Polls, so that the user can give up. A file system without locks goes without. */
static isb_status wait_for_lock(int lock, const isb_hub_client *client, isb_error *err)
{
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (client->progress &&
            !client->progress(client->progress_user, "waiting for another download", 0, 0))
            return isb_fail(err, ISB_INTERRUPTED, "interrupted");
        nanosleep(&(struct timespec){.tv_nsec = LOCK_POLL_NANOSECONDS}, NULL);
    }
    return ISB_OK;
}

/* The link is relative, so that the cache can move. */
static isb_status link_blob(const isb_path *link, const isb_hub_file *file, isb_error *err)
{
    isb_path target;
    ISB_TRY(isb_path_format(&target, err, "../../blobs/%s", file->hash));
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/')) {
        isb_path shallower = target;
        ISB_TRY(isb_path_format(&target, err, "../%s", shallower.text));
    }
    ISB_TRY(make_parents(*link, err));
    unlink(link->text);
    return symlink(target.text, link->text) == 0 ? ISB_OK : isb_fail_errno(err, link->text);
}

isb_status isb_hub_cache_fetch(const isb_hub_cache *cache, isb_hub_client *client,
                               const char *snapshot, const isb_hub_file *file, const char *url,
                               isb_error *err)
{
    isb_path link;
    ISB_TRY(isb_path_format(&link, err, "%s/%s", snapshot, file->name));
    if (has_size(link.text, file->n_bytes))
        return ISB_OK;

    isb_path blob;
    isb_path lock_path;
    ISB_TRY(isb_path_format(&blob, err, "%s/blobs/%s", cache->folder.text, file->hash));
    ISB_TRY(isb_path_format(&lock_path, err, "%s/%s.lock", cache->locks.text, file->hash));
    ISB_TRY(make_parents(lock_path, err));
    int lock = open(lock_path.text, O_RDWR | O_CREAT | O_CLOEXEC, LOCK_MODE);
    if (lock < 0)
        return isb_fail_errno(err, lock_path.text);
    (void)fchmod(lock, LOCK_MODE); /* fails on another user's */
    isb_status status = wait_for_lock(lock, client, err);
    if (status == ISB_OK && !has_size(blob.text, file->n_bytes))
        status = download(client, &blob, file, url, err);
    if (status == ISB_OK && !has_size(link.text, file->n_bytes))
        status = link_blob(&link, file, err);
    close(lock);
    return status;
}

static bool find_mark(isb_path *path, const isb_hub_cache *cache, const char *commit,
                      const char *name)
{
    return isb_path_format(path, NULL, "%s/.no_exist/%s/%s", cache->folder.text, commit, name) ==
           ISB_OK;
}

void isb_hub_cache_mark_absent(const isb_hub_cache *cache, const char *commit, const char *name)
{
    isb_path path;
    if (!find_mark(&path, cache, commit, name) || make_parents(path, NULL) != ISB_OK)
        return;
    int mark = open(path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (mark >= 0)
        close(mark);
}

bool isb_hub_cache_is_absent(const isb_hub_cache *cache, const char *commit, const char *name)
{
    isb_path path;
    return find_mark(&path, cache, commit, name) && isb_path_exists(path.text);
}

json_t *isb_hub_cache_read_tree(const isb_hub_cache *cache, const char *commit)
{
    isb_path name;
    json_t *tree = NULL;
    if (isb_path_format(&name, NULL, "trees/%s.json", commit) != ISB_OK ||
        isb_json_read(cache->folder.text, name.text, &tree, NULL) != ISB_OK)
        return NULL;
    json_t *files = json_object_get(tree, "files");
    bool is_known = json_integer_value(json_object_get(tree, "format_version")) == 1;
    files = is_known && json_is_object(files) ? json_incref(files) : NULL;
    json_decref(tree);
    return files;
}

bool isb_hub_cache_read_ref(const isb_hub_cache *cache, const char *revision,
                            char commit[ISB_SHA1_DIGITS + 1])
{
    if (isb_is_hash(revision, ISB_SHA1_DIGITS)) {
        memcpy(commit, revision, ISB_SHA1_DIGITS + 1);
        return true;
    }
    isb_path path;
    char *text = NULL;
    size_t n_bytes = 0;
    if (isb_path_format(&path, NULL, "%s/refs/%s", cache->folder.text, revision) != ISB_OK ||
        isb_file_read_text(path.text, ISB_SHA256_DIGITS, &text, &n_bytes, NULL) != ISB_OK)
        return false;
    snprintf(commit, ISB_SHA1_DIGITS + 1, "%s", text);
    free(text);
    return isb_is_hash(commit, ISB_SHA1_DIGITS);
}

isb_status isb_hub_cache_write_ref(const isb_hub_cache *cache, const char *revision,
                                   const char *commit, isb_error *err)
{
    char known[ISB_SHA1_DIGITS + 1];
    if (isb_hub_cache_read_ref(cache, revision, known) && !strcmp(known, commit))
        return ISB_OK;
    isb_path path;
    isb_path draft;
    ISB_TRY(isb_path_format(&path, err, "%s/refs/%s", cache->folder.text, revision));
    ISB_TRY(isb_path_format(&draft, err, "%s.%d.tmp", path.text, (int)gettid()));
    ISB_TRY(make_parents(path, err));
    FILE *file = fopen(draft.text, "we");
    if (!file)
        return isb_fail_errno(err, draft.text);
    bool written = fputs(commit, file) >= 0;
    if (fclose(file) == 0 && written && rename(draft.text, path.text) == 0)
        return ISB_OK;
    isb_status status = isb_fail_errno(err, path.text);
    unlink(draft.text);
    return status;
}
