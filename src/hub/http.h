/* GET requests to the hub. */
#ifndef ISB_HUB_HTTP_H
#define ISB_HUB_HTTP_H

#include "base/file.h"

#include <jansson.h>

typedef struct isb_hub_client {
    void *curl;
    isb_path endpoint; /* with no slash at its end */
    bool has_token;
    int max_retries;     /* of a request that the hub may yet answer */
    bool lacks_revision; /* the hub has said so */
    isb_progress_fn progress;
    void (*notice)(void *user, const char *message);
    void *progress_user;
} isb_hub_client;

/* Fills a client whose progress fields are set. `token` may be NULL. It is sent to the endpoint's
 * host alone, never after a redirect to another. */
isb_status isb_hub_connect(isb_hub_client *client, const char *endpoint, const char *token,
                           isb_error *err);
void isb_hub_disconnect(isb_hub_client *client);

ISB_PRINTF(2) void isb_hub_notice(const isb_hub_client *client, const char *format, ...);

/* Percent-encodes `text` for a URL. */
isb_status isb_hub_escape(isb_path *out, const char *text, bool keeps_slashes, isb_error *err);

/* Both fail with ISB_NOT_FOUND if the hub refuses, and ISB_IO if it is unreachable or broken. */

/* A list that comes in pages is joined. */
isb_status isb_hub_get_json(isb_hub_client *client, const char *url, json_t **out, isb_error *err);

/* Appends to the file at `path` until it has `n_bytes`, resuming after a broken connection. */
isb_status isb_hub_get_file(isb_hub_client *client, const char *url, const char *what,
                            const char *path, uint64_t n_bytes, isb_error *err);

#endif
