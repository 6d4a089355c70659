/* The input is a whole file or, if it begins with '{', a header, a NUL and the data: so the header
 * can grow and shrink without spoiling its length. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    if (n_bytes && data[0] == '{') {
        isb_string header = take_field(&rest);
        write_safetensors("model.safetensors", header, rest);
    } else {
        write_file("model.safetensors", rest);
    }
    exercise_checkpoint();
    return 0;
}
