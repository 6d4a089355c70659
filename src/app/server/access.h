/* Who a request comes from, and whether they may ask. */
#ifndef ISB_APP_SERVER_ACCESS_H
#define ISB_APP_SERVER_ACCESS_H

#include "app/openai/refusal.h"

#include <event2/http.h>
#include <openssl/sha.h>
#include <sys/socket.h>

typedef struct access_rules {
    unsigned char (*key_hashes)[SHA256_DIGEST_LENGTH];
    size_t n_keys;
    const char *const *origins, *const *hosts; /* that flags allow; each list ends with NULL */
    const char *own_host;
    bool is_local;
} access_rules;

typedef struct caller {
    int32_t key; /* its index; -1 if it is missing or wrong, and 0 if the server has none */
    /* What limits are shared out by: a hash of the key and the address. */
    uint64_t tenant;
    /* Whose prefix cache it uses: the key's hash, or where there are no keys the address. */
    unsigned char cache_owner[SHA256_DIGEST_LENGTH];
} caller;

bool add_key(access_rules *rules, isb_string key, isb_error *err);
void release_access(access_rules *rules);

/* `address` may be NULL. */
caller identify(const access_rules *rules, const struct sockaddr *address,
                isb_string authorization);

/* Refuses web pages that could otherwise use a server with no key. */
bool check_site(const access_rules *rules, struct evhttp_request *request, refusal *why);

/* Adds the CORS headers if the request has an allowed origin. Says whether it is also a preflight.
 */
bool greet_origin(const access_rules *rules, struct evhttp_request *request);

#endif
