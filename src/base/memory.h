/* Growing arrays, sizes and versioned structs. Plain malloc and free do the rest. */
#ifndef ISB_BASE_MEMORY_H
#define ISB_BASE_MEMORY_H

#include "base/error.h"

#define ISB_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ISB_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ISB_MAX(a, b) ((a) > (b) ? (a) : (b))
#define ISB_CEIL_DIV(n, unit) (((n) + (unit)-1) / (unit))
#define ISB_ROUND_UP(n, unit) (ISB_CEIL_DIV(n, unit) * (unit))

#ifdef __cplusplus
extern "C" {
#endif

/* Makes room for `n_needed` items in the array whose pointer is at `array_address`, at least
 * doubling it. On failure the array is as it was. */
bool isb_grow(void *array_address, size_t *capacity, size_t n_needed, size_t item_bytes);
#define ISB_GROW(array, capacity, n_needed) \
    isb_grow((void *)&(array), &(capacity), (n_needed), sizeof *(array))

/* A copy to free, followed by a NUL. NULL only when memory runs out. */
void *isb_duplicate(const void *data, size_t n_bytes);

/* Copies a caller's struct that begins with its size over `ours`, whose later fields keep their
 * values. `theirs` may be NULL. One from a newer header is refused if it sets a field we lack.
 * So that a struct's size tells its release, the first field that a release adds must be 8 bytes
 * wide: a smaller one could fall into the padding at the old end. */
isb_status isb_read_sized(void *ours, size_t our_size, const void *theirs, const char *type_name,
                          isb_error *err);

#ifdef __cplusplus
}
#endif

#endif
