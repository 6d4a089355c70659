#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum {
    FIRST_CAPACITY = 8,
    LARGEST_STRUCT_BYTES = 4096
};

void isb_free(void *memory)
{
    free(memory);
}

bool isb_grow(void *array_address, size_t *capacity, size_t n_needed, size_t item_bytes)
{
    if (n_needed <= *capacity)
        return true;
    if (n_needed > SIZE_MAX / 2 / item_bytes)
        return false;
    size_t grown = ISB_MAX(ISB_MAX(n_needed, 2 * *capacity), (size_t)FIRST_CAPACITY);
    void *array = NULL;
    memcpy(&array, array_address, sizeof array);
    array = realloc(array, grown * item_bytes);
    if (!array)
        return false;
    memcpy(array_address, &array, sizeof array);
    *capacity = grown;
    return true;
}

void *isb_duplicate(const void *data, size_t n_bytes)
{
    char *copy = malloc(n_bytes + 1);
    if (!copy)
        return NULL;
    if (n_bytes)
        memcpy(copy, data, n_bytes);
    copy[n_bytes] = '\0';
    return copy;
}

isb_status isb_read_sized(void *ours, size_t our_size, const void *theirs, const char *type_name,
                          isb_error *err)
{
    if (!theirs)
        return ISB_OK;
    size_t their_size = *(const size_t *)theirs;
    if (their_size < sizeof their_size || their_size > LARGEST_STRUCT_BYTES)
        return isb_fail(err, ISB_INVALID, "%s.size is %zu: set it to sizeof(%s)", type_name,
                        their_size, type_name);
    for (size_t at = our_size; at < their_size; at++)
        if (((const char *)theirs)[at])
            return isb_fail(err, ISB_UNSUPPORTED, "%s sets a field that isobatch %s does not have",
                            type_name, ISB_VERSION);
    memcpy(ours, theirs, ISB_MIN(our_size, their_size));
    return ISB_OK;
}
