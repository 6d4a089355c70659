/* decode_blocks ENCODING: turns the blocks on stdin into fp32 on stdout. */
#include "base/blocks.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    isb_encoding encoding = argc == 2 ? isb_find_encoding(argv[1]) : ISB_NO_ENCODING;
    if (!isb_is_quantised(encoding))
        return 2;
    isb_encoding_info info = isb_describe_encoding(encoding);
    char bytes[ISB_MAX_BLOCK_VALUES];
    float values[ISB_MAX_BLOCK_VALUES];
    while (fread(bytes, info.block_bytes, 1, stdin) == 1) {
        isb_decode_values(encoding, bytes, info.block_values, values);
        if (fwrite(values, sizeof *values, info.block_values, stdout) != info.block_values)
            return 1;
    }
    return 0;
}
