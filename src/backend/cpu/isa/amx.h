/* What AMX's kernels for floats and for integers share. */
#ifndef ISB_BACKEND_CPU_ISA_AMX_H
#define ISB_BACKEND_CPU_ISA_AMX_H

#include <stdint.h>

enum {
    TILE_HEIGHT = 16
};

/* As ldtilecfg reads it. */
typedef struct tile_config {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t n_rows[16];
} tile_config;

/* GCC's tile intrinsics do not tell it that they touch memory. */
static inline void order_tile_accesses(void)
{
    __asm__ volatile("" ::: "memory");
}

#endif
