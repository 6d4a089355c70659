#include "backend/cpu/memory.h"

#include "backend/cpu/layout.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* Smaller blocks come from the heap, where sanitizers can watch their ends. */
static bool is_mapped(size_t n_bytes)
{
    return n_bytes >= HUGE_PAGE_BYTES;
}

/* Maps a huge page too much, to cut the block out at a huge page's boundary. */
static void *map_aligned(size_t n_bytes)
{
    if (n_bytes > SIZE_MAX / 2)
        return NULL;
    size_t kept = ISB_ROUND_UP(n_bytes, (size_t)getpagesize());
    char *mapped = mmap(NULL, kept + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    size_t skipped = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (skipped)
        munmap(mapped, skipped);
    munmap(mapped + skipped + kept, HUGE_PAGE_BYTES - skipped);
    return mapped + skipped;
}

isb_status isb_cpu_allocate(size_t n_bytes, isb_page_size page_size, void **out, isb_error *err)
{
    *out = NULL;
    if (is_mapped(n_bytes)) {
        *out = map_aligned(n_bytes);
        if (*out)
            madvise(*out, n_bytes, page_size == ISB_HUGE_PAGES ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    } else if (posix_memalign(out, ISB_LINE_BYTES, ISB_MAX(n_bytes, 1)) == 0) {
        memset(*out, 0, n_bytes);
    }
    return *out ? ISB_OK : isb_fail(err, ISB_NO_MEMORY, "cannot allocate %zu bytes", n_bytes);
}

void isb_cpu_release(void *memory, size_t n_bytes)
{
    if (memory && is_mapped(n_bytes))
        munmap(memory, n_bytes);
    else
        free(memory);
}

void isb_cpu_discard(void *memory, size_t n_bytes)
{
    size_t page_bytes = (size_t)getpagesize();
    size_t skipped = -(uintptr_t)memory % page_bytes;
    if (n_bytes > skipped)
        madvise((char *)memory + skipped, (n_bytes - skipped) / page_bytes * page_bytes,
                MADV_DONTNEED);
}
