/* Messages as OpenAI's clients send them, put in the form that chat templates expect. */
#ifndef ISB_TEXT_MESSAGES_H
#define ISB_TEXT_MESSAGES_H

#include "base/error.h"
#include "json/json.h"

/* In place. Content becomes one string, a tool call's arguments an object and "developer" "system".
 * Keys that are null go, since templates ask whether a key is there. */
isb_status isb_messages_adapt(json_t *messages, isb_error *err);

#endif
