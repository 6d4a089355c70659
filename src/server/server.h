/* The server, as the network's thread sees it. */
#ifndef ISB_SERVER_SERVER_H
#define ISB_SERVER_SERVER_H

#include "connections.h"
#include "metrics.h"
#include "workers.h"

#include <openssl/sha.h>

typedef struct server {
    served_model model;
    connections clients;
    workers team;
    metrics counts;
    bool has_key, is_quiet;
    unsigned char key_hash[SHA256_DIGEST_LENGTH];
    int64_t start_time;
    uint64_t first_id, n_calls;
} server;

/* routes.c: the callbacks of `connections`. */
void route_request(void *user, connection *client);
void abandon_call(void *user, connection *client);

/* replies.c. These three end the client's request. */
void send_body(server *own, connection *client, int status, const char *type);
void send_json(server *own, connection *client, int status, json_t *body); /* takes it over */
void send_refusal(server *own, connection *client, const refusal *why);

/* Sends on some of what the workers have mailed, and says whether there may be more. */
bool deliver_mail(server *own);

#endif
