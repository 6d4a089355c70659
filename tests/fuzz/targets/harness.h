/* What the libFuzzer targets share. The parsers read folders, so each input is written to one. */
#ifndef ISB_TESTS_FUZZ_HARNESS_H
#define ISB_TESTS_FUZZ_HARNESS_H

#include "json/json.h"

#include <isobatch/isobatch.h>

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes);

/* Aborts, which makes libFuzzer keep the input. */
#define require(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
_Noreturn void give_up(const char *condition, const char *file, int line);

/* Takes from `rest` what comes before its first NUL. */
isb_string take_field(isb_string *rest);

/* Made under $TMPDIR. */
const char *scratch_folder(void);

/* Into that folder. Gives the path, which lasts until the next call. */
const char *write_file(const char *name, isb_string content);
void write_safetensors(const char *name, isb_string header, isb_string data);

/* Whether `status` is ISB_OK. A refusal must say why, in UTF-8. */
bool accepted(isb_status status, const isb_error *err);

/* Every tensor of a checkpoint that opens must be readable to its end, unless it holds decays or
 * packed scales, whose values are checked as they are read. */
struct isb_checkpoint;
void read_tensors(const struct isb_checkpoint *checkpoint);
void exercise_checkpoint(void);

/* Opens the folder's tokenizer, then encodes `text` and decodes it. */
void exercise_tokenizer(isb_string text);
void exercise_tokenizer_at(const char *path, isb_string text);

/* A small tokenizer with this chat template. */
isb_tokenizer *open_with_template(isb_string source);

#endif
