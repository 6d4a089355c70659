/* Why a request gets no answer, as OpenAI's API says it. */
#ifndef ISB_APP_OPENAI_REFUSAL_H
#define ISB_APP_OPENAI_REFUSAL_H

#include "requests/failure.h"

#include <jansson.h>

enum {
    STATUS_OK = 200,
    STATUS_NO_CONTENT = 204,
    STATUS_BAD_REQUEST = 400,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_WRONG_METHOD = 405,
    STATUS_TOO_LARGE = 413,
    STATUS_TOO_MANY = 429,
    STATUS_INTERNAL = 500,
    STATUS_UNAVAILABLE = 503,
};

typedef struct refusal {
    int status; /* 0: none */
    char param[64];
    isb_error cause;
} refusal;

void set_refusal(refusal *why, int status, const char *param);

/* These fill `why` and give false. `param` may be "". */
#define refuse_as(why, status, param, ...) \
    (set_refusal((why), (status), (param)), fail(&(why)->cause, __VA_ARGS__))
#define refuse(why, param, ...) refuse_as((why), STATUS_BAD_REQUEST, (param), __VA_ARGS__)
#define refuse_memory(why) (set_refusal((why), STATUS_INTERNAL, ""), fail_memory(&(why)->cause))

/* The same for a call that has failed with why->cause. */
#define refuse_for_cause(why, param) (set_refusal((why), status_of(&(why)->cause), (param)), false)
int status_of(const isb_error *cause);

json_t *refusal_json(const refusal *why);

#endif
