/* Which tokens a folder adds to its vocabulary, with the ids and flags that transformers gives
 * them. */
#ifndef ISB_TEXT_TOKEN_LIST_H
#define ISB_TEXT_TOKEN_LIST_H

#include "text/tokenizer.h"

/* `file` is tokenizer.json, whose model and normalizer have been read. Names that only the
 * tokenizer's class gives are added to `config`. */
isb_status isb_token_list_read(isb_tokenizer *tokenizer, const json_t *file,
                               isb_tokenizer_config *config, isb_error *err);

#endif
