/* Turns a request's bad_words into the sequences of tokens that it may not generate. */
#ifndef ISB_REQUESTS_BAD_WORDS_H
#define ISB_REQUESTS_BAD_WORDS_H

#include "requests/request.h"

bool read_bad_words(const isb_tokenizer *tokenizer, parsed_request *out, isb_error *err);
void release_bad_words(parsed_request *parsed);

#endif
