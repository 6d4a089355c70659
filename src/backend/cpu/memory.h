/* Zeroed, aligned memory that, when large, costs nothing until it is written. */
#ifndef ISB_BACKEND_CPU_MEMORY_H
#define ISB_BACKEND_CPU_MEMORY_H

#include "base/error.h"

/* Huge pages speed up streaming, but are committed 2 MiB at a time. */
typedef enum isb_page_size {
    ISB_SMALL_PAGES,
    ISB_HUGE_PAGES
} isb_page_size;

isb_status isb_cpu_allocate(size_t n_bytes, isb_page_size page_size, void **out, isb_error *err);

/* Accepts NULL. */
void isb_cpu_release(void *memory, size_t n_bytes);

/* Gives the system back the whole pages in this part of a block. */
void isb_cpu_discard(void *memory, size_t n_bytes);

#endif
