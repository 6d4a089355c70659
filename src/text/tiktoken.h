/* Moonshot's tokenizer, as Moonlight has it: tiktoken.model, in which each line is a token's bytes
 * in base64 and its rank, and the special tokens of tokenizer_config.json. */
#ifndef ISB_TEXT_TIKTOKEN_H
#define ISB_TEXT_TIKTOKEN_H

#include "text/tokenizer.h"

/* Fills a zeroed tokenizer, all but its chat template. */
isb_status isb_tiktoken_read(isb_tokenizer *tokenizer, const char *folder,
                             isb_tokenizer_config *config, isb_error *err);

#endif
