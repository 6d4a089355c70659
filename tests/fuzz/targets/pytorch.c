/* The input is a whole archive or, unless it begins with 'P', a pickle, which is put into one: so
 * the pickle can change without spoiling the archive's sizes and checksums. */
#include "harness.h"

#include "base/buffer.h"

#include <stdlib.h>

static void append_number(isb_buffer *out, uint64_t number, size_t n_bytes)
{
    isb_buffer_append(out, &number, n_bytes);
}

/* What a local header and a directory entry both hold: stored, with no date and no checksum. */
static void describe_member(isb_buffer *out, const char *name, size_t n_bytes)
{
    append_number(out, 0, 8);
    append_number(out, 0, 6);
    append_number(out, n_bytes, 4);
    append_number(out, n_bytes, 4);
    append_number(out, strlen(name), 4);
}

static void add_member(isb_buffer *file, isb_buffer *directory, const char *name, isb_string data)
{
    isb_buffer_append(directory, "PK\1\2\0", 6);
    describe_member(directory, name, data.n_bytes);
    append_number(directory, 0, 8);
    append_number(directory, 0, 2);
    append_number(directory, file->n_bytes, 4);
    isb_buffer_append(directory, name, strlen(name));

    isb_buffer_append(file, "PK\3\4", 4);
    describe_member(file, name, data.n_bytes);
    isb_buffer_append(file, name, strlen(name));
    isb_buffer_append(file, data.text, data.n_bytes);
}

static void write_archive(isb_string pickle)
{
    static const char values[48];
    isb_buffer file = {0};
    isb_buffer directory = {0};
    add_member(&file, &directory, "a/data.pkl", pickle);
    add_member(&file, &directory, "a/data/0", (isb_string){values, 48});
    add_member(&file, &directory, "a/data/1", (isb_string){values, 12});
    size_t directory_start = file.n_bytes;
    isb_buffer_append(&file, directory.bytes, directory.n_bytes);
    isb_buffer_append(&file, "PK\5\6\0\0\0\0\3\0\3", 12);
    append_number(&file, directory.n_bytes, 4);
    append_number(&file, directory_start, 6);
    write_file("pytorch_model.bin", (isb_string){file.bytes, file.n_bytes});
    free(file.bytes);
    free(directory.bytes);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    if (n_bytes && data[0] != 'P')
        write_archive((isb_string){data, n_bytes});
    else
        write_file("pytorch_model.bin", (isb_string){data, n_bytes});
    exercise_checkpoint();
    return 0;
}
