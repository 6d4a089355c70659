#include "app/server/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    /* One machine can have every IPv6 address that begins with these. */
    NETWORK_BYTES = 8,
    MAX_HOST_BYTES = 256,
};

bool add_key(access_rules *rules, isb_string key, isb_error *err)
{
    if (key.n_bytes == 0)
        return fail(err, "the API key is empty");
    void *grown = realloc(rules->key_hashes, (rules->n_keys + 1) * sizeof *rules->key_hashes);
    if (!grown)
        return fail_memory(err);
    rules->key_hashes = grown;
    return SHA256((const unsigned char *)key.text, key.n_bytes,
                  rules->key_hashes[rules->n_keys++]) ||
           fail_memory(err);
}

void release_access(access_rules *rules)
{
    free(rules->key_hashes);
}

/* Hashes are compared, so that the time does not even tell a key's length. */
static int32_t find_key(const access_rules *rules, isb_string given, unsigned char *hash)
{
    static const char scheme[] = "Bearer ";
    size_t start = strlen(scheme);
    if (given.n_bytes < start || strncasecmp(given.text, scheme, start) != 0 ||
        !SHA256((const unsigned char *)given.text + start, given.n_bytes - start, hash))
        return -1;
    int32_t found = -1;
    for (size_t i = rules->n_keys; i-- > 0;)
        if (CRYPTO_memcmp(hash, rules->key_hashes[i], SHA256_DIGEST_LENGTH) == 0)
            found = (int32_t)i;
    return found;
}

caller identify(const access_rules *rules, const struct sockaddr *address, isb_string authorization)
{
    struct in6_addr bytes = {0};
    if (address && address->sa_family == AF_INET6)
        bytes = ((const struct sockaddr_in6 *)address)->sin6_addr;
    else if (address && address->sa_family == AF_INET)
        memcpy(&bytes, &((const struct sockaddr_in *)address)->sin_addr, sizeof(struct in_addr));

    caller who = {0};
    if (rules->n_keys > 0)
        who.key = find_key(rules, authorization, who.cache_owner);
    else
        memcpy(who.cache_owner, &bytes, sizeof bytes);

    unsigned char name[sizeof who.key + sizeof bytes] = {0};
    unsigned char hash[SHA256_DIGEST_LENGTH] = {0};
    memcpy(name, &who.key, sizeof who.key);
    memcpy(name + sizeof who.key, &bytes,
           IN6_IS_ADDR_V4MAPPED(&bytes) ? sizeof bytes : (size_t)NETWORK_BYTES);
    (void)SHA256(name, sizeof name, hash);
    memcpy(&who.tenant, hash, sizeof who.tenant);
    return who;
}

static const char *header_of(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

static bool is_listed(const char *const *list, const char *name)
{
    while (*list && strcmp(*list, "*") != 0 && strcasecmp(*list, name) != 0)
        list++;
    return *list != NULL;
}

/* A page can point its own name at this machine, but not an address or a name under localhost. */
static bool is_own_host(const access_rules *rules, const char *header)
{
    bool is_bracketed = header[0] == '[';
    const char *start = header + is_bracketed;
    char name[MAX_HOST_BYTES];
    int length =
        snprintf(name, sizeof name, "%.*s", (int)strcspn(start, is_bracketed ? "]" : ":"), start);
    const char *dot = strrchr(name, '.');
    struct in6_addr address;
    return length < MAX_HOST_BYTES &&
           (inet_pton(is_bracketed ? AF_INET6 : AF_INET, name, &address) == 1 ||
            strcasecmp(dot ? dot + 1 : name, "localhost") == 0 ||
            strcasecmp(name, rules->own_host) == 0 || is_listed(rules->hosts, name) ||
            is_listed(rules->hosts, header));
}

bool check_site(const access_rules *rules, struct evhttp_request *request, refusal *why)
{
    const char *origin = header_of(request, "Origin");
    const char *host = header_of(request, "Host");
    if (rules->n_keys == 0 && origin && !is_listed(rules->origins, origin))
        return refuse_as(why, STATUS_FORBIDDEN, "",
                         "the origin %.200s is not allowed: see --allow-origin", origin);
    bool checks_host = rules->hosts[0] || (rules->is_local && rules->n_keys == 0);
    if (checks_host && host && !is_own_host(rules, host))
        return refuse_as(why, STATUS_FORBIDDEN, "",
                         "the host %.200s is not allowed: see --allow-host", host);
    return true;
}

bool greet_origin(const access_rules *rules, struct evhttp_request *request)
{
    const char *origin = header_of(request, "Origin");
    struct evkeyvalq *out = evhttp_request_get_output_headers(request);
    if (rules->origins[0])
        evhttp_add_header(out, "Vary", "Origin");
    if (!origin || !is_listed(rules->origins, origin))
        return false;
    evhttp_add_header(out, "Access-Control-Allow-Origin", origin);
    evhttp_add_header(out, "Access-Control-Expose-Headers", "Retry-After");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_OPTIONS ||
        !header_of(request, "Access-Control-Request-Method"))
        return false;
    const char *headers = header_of(request, "Access-Control-Request-Headers");
    if (headers)
        evhttp_add_header(out, "Access-Control-Allow-Headers", headers);
    if (header_of(request, "Access-Control-Request-Private-Network"))
        evhttp_add_header(out, "Access-Control-Allow-Private-Network", "true");
    evhttp_add_header(out, "Access-Control-Allow-Methods", "GET, POST");
    evhttp_add_header(out, "Access-Control-Max-Age", "600");
    return true;
}
