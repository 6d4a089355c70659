/* The input is tokenizer.json, tokenizer_config.json and a text to encode, with NULs between. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    write_file("tokenizer.json", take_field(&rest));
    write_file("tokenizer_config.json", take_field(&rest));
    exercise_tokenizer(rest);
    return 0;
}
