/* Messages as OpenAI's clients send them, put in the form that chat templates expect. */
#ifndef ISB_TEXT_MESSAGES_H
#define ISB_TEXT_MESSAGES_H

#include "base/error.h"
#include "json/json.h"

/* In place. Content becomes one string, a tool call's arguments an object and "developer" "system".
 * Keys that are null go, since templates ask whether a key is there. */
isb_status isb_messages_adapt(json_t *messages, isb_error *err);

bool isb_messages_have_calls(const json_t *messages);

/* What a template may want of an earlier turn, where most want what isb_messages_adapt gives. */
enum {
    ISB_ARGUMENTS_AS_TEXT = 1, /* DeepSeek's add them to a string */
    ISB_NO_CONTENT = 2,        /* R1's shows calls only where the content is none */
    ISB_UNWRAPPED_CALLS = 4,   /* an early one of gpt-oss reads call.name */
    ISB_THINKING_KEY = 8,      /* gpt-oss's and LFM2's name for reasoning_content */
};

/* In place, on adapted messages. It leaves the first wish to the renderer, which can spell reals as
 * Python does. */
isb_status isb_messages_reshape(json_t *messages, unsigned wishes, isb_error *err);

#endif
