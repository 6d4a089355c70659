/* The input is a tokenizer's four files and a text to encode, with NULs between. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    write_file("tokenizer.json", take_field(&rest));
    write_file("tokenizer_config.json", take_field(&rest));
    write_file("added_tokens.json", take_field(&rest));
    write_file("special_tokens_map.json", take_field(&rest));
    exercise_tokenizer(rest);
    return 0;
}
