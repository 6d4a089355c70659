/* What Linux lets this process use. `root` goes before /proc and /sys: "", except in tests. */
#ifndef ISB_BACKEND_CPU_SYSTEM_H
#define ISB_BACKEND_CPU_SYSTEM_H

#include <stdint.h>

/* The CPUs in the affinity mask, or the cgroup's quota rounded up if that is less. */
int32_t isb_system_cores(const char *root);

/* The memory that could be written without swapping or passing a cgroup's limit. */
uint64_t isb_system_free_bytes(const char *root);

/* The memory that could be allocated, written or not: what `ulimit -v`, `ulimit -d` and a kernel
 * that does not overcommit leave. */
uint64_t isb_system_mappable_bytes(const char *root);

#endif
