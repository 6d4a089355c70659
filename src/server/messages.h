/* OpenAI's messages and tools, in the form that chat templates expect. */
#ifndef ISB_SERVER_MESSAGES_H
#define ISB_SERVER_MESSAGES_H

#include "refusal.h"

/* In place: content becomes a string, a tool call's arguments an object, and "developer" "system".
 */
bool adapt_messages(json_t *messages, refusal *why);

bool check_tools(const json_t *tools, refusal *why);

#endif
