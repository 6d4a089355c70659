/* One model in the cache that huggingface_hub keeps:
 *
 *     models--OWNER--NAME/blobs/HASH                 a file's bytes
 *                        /snapshots/COMMIT/PATH      a link to a blob
 *                        /refs/REVISION              a commit
 *                        /.no_exist/COMMIT/PATH      the commit has no such file
 *                        /trees/COMMIT.json          all of the commit's files; we only read it
 *     .locks/models--OWNER--NAME/HASH.lock           held while a blob is downloaded */
#ifndef ISB_HUB_CACHE_H
#define ISB_HUB_CACHE_H

#include "hub/http.h"

enum {
    ISB_SHA1_DIGITS = 40,
    ISB_SHA256_DIGITS = 64
};

typedef struct isb_hub_cache {
    isb_path folder, locks;
} isb_hub_cache;

typedef struct isb_hub_file {
    const char *name; /* inside the repository; it stays inside a folder */
    const char *hash; /* the SHA-256 of a large file, or else git's SHA-1 of the blob */
    uint64_t n_bytes;
} isb_hub_file;

/* Whether `text`, which may be NULL, is exactly that many lower-case hexadecimal digits. */
bool isb_is_hash(const char *text, size_t n_digits);

/* Puts `file` into `snapshot`, downloading it from `url` and checking it unless its blob exists. */
isb_status isb_hub_cache_fetch(const isb_hub_cache *cache, isb_hub_client *client,
                               const char *snapshot, const isb_hub_file *file, const char *url,
                               isb_error *err);

/* A cache that cannot be written goes without the mark. */
void isb_hub_cache_mark_absent(const isb_hub_cache *cache, const char *commit, const char *name);
bool isb_hub_cache_is_absent(const isb_hub_cache *cache, const char *commit, const char *name);

/* An object whose keys are the commit's files, which the caller releases; or NULL. */
json_t *isb_hub_cache_read_tree(const isb_hub_cache *cache, const char *commit);

/* Which commit a revision last meant. Reading gives false if that is not known. */
bool isb_hub_cache_read_ref(const isb_hub_cache *cache, const char *revision,
                            char commit[ISB_SHA1_DIGITS + 1]);
isb_status isb_hub_cache_write_ref(const isb_hub_cache *cache, const char *revision,
                                   const char *commit, isb_error *err);

#endif
