/* Unpacks a slice of a panel into L1, where many rows then meet it.
 *
 * The including file defines unpack_codes, and TILE_ROWS: the rows in one pass over the slice. */
#ifndef ISB_BACKEND_CPU_INTEGERS_UNPACK_H
#define ISB_BACKEND_CPU_INTEGERS_UNPACK_H

#include "backend/cpu/integers/weights.h"

/* Every pass over the blocks fetches an equal share of the next weights. */
typedef struct prefetcher {
    const char *next;
    size_t bytes_each;
} prefetcher;

KERNEL_INLINE void prefetch_share(prefetcher *ahead)
{
    for (size_t offset = 0; offset < ahead->bytes_each; offset += ISB_LINE_BYTES)
        prefetch(ahead->next + offset);
    ahead->next += ahead->bytes_each;
}

KERNEL_INLINE prefetcher unpack_panel(const isb_panel_product *product, isb_encoding encoding,
                                      unpacked_block *restrict to)
{
    const isb_panel_layout at = isb_lay_out_panel(encoding);
    uint32_t n_passes = 1 + (uint32_t)ISB_CEIL_DIV(product->n_rows, TILE_ROWS);
    prefetcher ahead = {product->ahead, ISB_CEIL_DIV((uint32_t)(at.end / at.n_blocks), n_passes)};
    for (size_t index = 0; index < (size_t)product->n_blocks; index++, to++) {
        weight_block block = {.encoding = encoding,
                              .superblock = product->weights + index / at.n_blocks * at.end,
                              .index = (ptrdiff_t)(index % at.n_blocks)};
        prefetch_share(&ahead);
        unpack_codes(block, to);
        EACH (group, count_groups(encoding)) {
            EACH (i, N_PARTS) {
                to->scales[group][i] = load_scales(block, false, group, i);
                if (isb_describe_blocks(encoding).has_mins)
                    to->offsets[group][i] = load_scales(block, true, group, i);
            }
        }
    }
    return ahead;
}

/* Returns what the later passes are left to fetch. */
KERNEL_INLINE prefetcher unpack_slice(const isb_panel_product *product, unpacked_block *to)
{
#define UNPACK_CASE(encoding) \
    case encoding:            \
        return unpack_panel(product, encoding, to)
    ISB_SWITCH_ENCODING(product->encoding, UNPACK_CASE)
}

#endif
