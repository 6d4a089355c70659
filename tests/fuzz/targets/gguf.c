/* The input is a GGUF file, which is opened both as a model and as a tokenizer. */
#include "harness.h"

#include "formats/gguf/gguf.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    const char *path = write_file("model.gguf", (isb_string){data, n_bytes});
    isb_error err = {ISB_OK, ""};
    json_t *config = NULL;
    isb_checkpoint *checkpoint = NULL;
    if (accepted(isb_gguf_open(path, &config, &checkpoint, &err), &err)) {
        char *text = isb_json_write(config, ISB_JSON_SORTED, NULL);
        require(text);
        free(text);
        read_tensors(checkpoint);
    }
    json_decref(config);
    isb_checkpoint_destroy(checkpoint);
    exercise_tokenizer_at(path, isb_string_of("It's 12  fishes <|end|> e\xCC\x81"));
    return 0;
}
