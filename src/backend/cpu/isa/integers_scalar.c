/* The integer kernels for any CPU, with no intrinsics. */
#include "backend/cpu/isa/portable.h"

#define TILE_ROWS 1
#define WIDE_ZERO 128

#include "backend/cpu/kernels/vec.h"

static part_bits look_up(const int8_t *levels, int32_t zero, part_bits codes)
{
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++)
        bytes[i] = (uint8_t)(levels[bytes[i]] + zero);
    memcpy(&codes, bytes, sizeof codes);
    return codes;
}

static inline part_bits load_bytes(const char *from)
{
    const int8_t *bytes = (const int8_t *)from;
    return (part_bits){(uint32_t)bytes[0], (uint32_t)bytes[1], (uint32_t)bytes[2],
                       (uint32_t)bytes[3]};
}

static inline uint32_t largest_lane(part_bits a)
{
    uint32_t even = ISB_MAX(a[0], a[2]);
    uint32_t odd = ISB_MAX(a[1], a[3]);
    return ISB_MAX(even, odd);
}

/* Each product fits 16 bits, which every CPU's vectors can multiply. */
static part_bits add_dots(part_bits sums, part_bits codes, part_bits inputs)
{
    typedef int16_t shorts __attribute__((vector_size(sizeof(part))));
    typedef int32_t ints __attribute__((vector_size(sizeof(part))));
    ints even = (ints)((shorts)(codes & 0x00FF00FFU) * ((shorts)(inputs << 8) >> 8));
    ints odd = (ints)((shorts)(codes >> 8 & 0x00FF00FFU) * ((shorts)inputs >> 8));
    ints lower = ((ints)((part_bits)even << 16) >> 16) + ((ints)((part_bits)odd << 16) >> 16);
    return sums + (part_bits)(lower + (even >> 16) + (odd >> 16));
}

/* Unrolled, these kernels would take longer to compile than all the others. */
#define EACH(index, count) for (ptrdiff_t index = 0; (index) < (count); (index)++)

#include "backend/cpu/integers/dots.h"

#include "backend/cpu/integers/product.h"

const isb_integer_kernels isb_integers_scalar = INTEGER_TABLE;
