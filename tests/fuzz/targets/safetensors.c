/* The input is a whole file or, if it begins with '{', a header, a NUL and the data: so the header
 * can grow and shrink without spoiling its length. */
#include "harness.h"

#include "base/buffer.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    isb_buffer file = {0};
    if (n_bytes && data[0] == '{') {
        isb_string header = take_field(&rest);
        isb_buffer_append(&file, &(uint64_t){header.n_bytes}, sizeof(uint64_t));
        isb_buffer_append(&file, header.text, header.n_bytes);
    }
    isb_buffer_append(&file, rest.text, rest.n_bytes);
    write_file("model.safetensors", (isb_string){file.bytes, file.n_bytes});
    free(file.bytes);
    exercise_checkpoint();
    return 0;
}
