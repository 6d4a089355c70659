/* tokenizer.json's pre_tokenizer: cutting text into the words that BPE encodes one by one. */
#ifndef ISB_TEXT_SPLITTER_H
#define ISB_TEXT_SPLITTER_H

#include "formats/json.h"

typedef struct isb_splitter isb_splitter;

isb_status isb_splitter_read(const json_t *pre_tokenizer, isb_splitter **out, isb_error *err);
/* As one Split that isolates the pattern's matches. */
isb_status isb_splitter_compile(const char *pattern, isb_splitter **out, isb_error *err);
void isb_splitter_destroy(isb_splitter *splitter);

/* Overrules what ByteLevel says. */
void isb_splitter_set_prefix_space(isb_splitter *splitter, bool adds);
/* Whether some of a text may be in no word. */
bool isb_splitter_drops_text(const isb_splitter *splitter);

typedef isb_status (*isb_word_fn)(void *user, const char *word, size_t n_bytes, isb_error *err);

/* Calls `on_word` for each word of `text`, which is valid UTF-8. No word is empty. */
isb_status isb_splitter_run(const isb_splitter *splitter, const char *text, size_t n_bytes,
                            isb_word_fn on_word, void *user, isb_error *err);

#endif
