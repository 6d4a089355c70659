/* Usage: damage_checkpoint FOLDER FILE FIRST END
 * Damages FILE at each byte from FIRST to END, in several ways, and opens the folder's checkpoint.
 * Prints a line each time: the byte's offset, and the refusal or a hash of all that was read. */
#include "base/memory.h"
#include "formats/checkpoint.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static void require(bool condition, const char *what)
{
    if (!condition) {
        (void)fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

static uint64_t hash_tensor(const isb_tensor *tensor, uint64_t hash)
{
    isb_error err = {ISB_OK, ""};
    char *data = malloc(tensor->n_bytes + 1);
    require(data && isb_tensor_read(tensor, 0, data, tensor->n_bytes, &err) == ISB_OK, err.message);
    hash = XXH3_64bits_withSeed(data, tensor->n_bytes, hash);
    hash = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), hash);
    free(data);
    return XXH3_64bits_withSeed(tensor->dims, sizeof tensor->dims, hash);
}

static void print_outcome(const char *folder, off_t offset)
{
    isb_error err;
    isb_checkpoint *checkpoint = NULL;
    if (isb_checkpoint_open(folder, NULL, &checkpoint, &err) != ISB_OK) {
        for (char *newline; (newline = strchr(err.message, '\n'));)
            *newline = ' ';
        printf("%jd refused %s\n", (intmax_t)offset, err.message);
        return;
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < checkpoint->n_tensors; i++)
        hash = hash_tensor(&checkpoint->tensors[i], hash);
    printf("%jd read %016" PRIx64 "\n", (intmax_t)offset, hash);
    isb_checkpoint_destroy(checkpoint);
}

int main(int argc, char **argv)
{
    static const uint8_t flips[] = {0x01, 0x02, 0x10, 0x80, 0xFF, 0}; /* the last repairs it */
    require(argc == 5, "usage: damage_checkpoint FOLDER FILE FIRST END");
    int descriptor = open(argv[2], O_RDWR | O_CLOEXEC);
    print_outcome(argv[1], -1);
    for (off_t at = strtoll(argv[3], NULL, 10); at < strtoll(argv[4], NULL, 10); at++) {
        uint8_t byte = 0;
        require(pread(descriptor, &byte, 1, at) == 1, "cannot read the file");
        for (size_t i = 0; i < ISB_COUNT(flips); i++) {
            uint8_t changed = byte ^ flips[i];
            require(pwrite(descriptor, &changed, 1, at) == 1, "cannot write the file");
            if (flips[i])
                print_outcome(argv[1], at);
        }
    }
    return close(descriptor);
}
