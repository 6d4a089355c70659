/* The server, as the network's thread sees it. */
#ifndef ISB_APP_SERVER_SERVER_H
#define ISB_APP_SERVER_SERVER_H

#include "app/server/connections.h"
#include "app/server/metrics.h"
#include "app/server/workers.h"

typedef struct server {
    served_model model;
    connections clients;
    workers team;
    metrics counts;
    access_rules access;
    bool is_quiet, serves_trainer;
    int64_t start_time;
} server;

#define refuse_for_room(why) \
    refuse_as((why), STATUS_TOO_MANY, "", "this client's share of --max-held-bytes is in use")

/* routes.c: the callbacks of `connections`. */
bool judge_head(void *user, connection *client, const request_head *head);
void route_request(void *user, connection *client);
void abandon_call(void *user, connection *client);

/* replies.c. These three end the client's request. `type` is NULL if there is no body. */
void send_body(server *own, connection *client, int status, const char *type);
void send_json(server *own, connection *client, int status, json_t *body); /* takes it over */
void send_refusal(server *own, connection *client, const refusal *why);

/* Sends on some of what the workers have mailed, and says whether there may be more. */
bool deliver_mail(server *own);

#endif
