/* Finding a model's chat template, and the special tokens that it may name. */
#ifndef ISB_TEXT_CHAT_TEMPLATE_H
#define ISB_TEXT_CHAT_TEMPLATE_H

#include "base/file.h"
#include "text/jinja/syntax.h"
#include "text/tokenizer_config.h"

typedef struct isb_chat_template {
    isb_error problem; /* why there is no chat, unless its status is ISB_OK */
    isb_path path;     /* where the template came from */
    char *source;      /* of the default template, even if it is wrong; or NULL */
    isb_jinja memory;
    const isb_node *statements;
    const isb_node *tool_statements; /* NULL unless there is a template of its own for tools */
    isb_list special_tokens;         /* bos_token and the like, as a dict's keys and values */
    json_t *system; /* NULL, or the text for chats that begin with no system message */
} isb_chat_template;

/* Fills a zeroed `chat`. A missing or wrong template goes into `problem`: the call itself fails
 * only when memory runs out. */
isb_status isb_chat_template_read(isb_chat_template *chat, const char *folder,
                                  const isb_tokenizer_config *config, isb_error *err);
/* A template that is named must be right, so this fails if it is not. */
isb_status isb_chat_template_replace(isb_chat_template *chat, const char *path, isb_error *err);
/* The same from a GGUF file's templates, which may be NULL, and its tokens by name. */
isb_status isb_chat_template_take(isb_chat_template *chat, const json_t *plain, const json_t *tools,
                                  json_t *named, isb_error *err);
void isb_chat_template_release(isb_chat_template *chat);

#endif
