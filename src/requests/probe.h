/* Learning what a chat template does with tools, by rendering a few made-up chats. */
#ifndef ISB_REQUESTS_PROBE_H
#define ISB_REQUESTS_PROBE_H

#include "answers/parser.h"
#include "requests/failure.h"

typedef struct template_habits {
    const call_syntax *calls; /* NULL if it writes them in a syntax that we do not know */
    bool lists_tools;         /* it tells the model of them */
    bool writes_calls;        /* it shows the model its earlier ones */
} template_habits;

/* The tokenizer has a template. Fails only if memory runs out. */
bool probe_template(const isb_tokenizer *tokenizer, template_habits *out, isb_error *err);

#endif
