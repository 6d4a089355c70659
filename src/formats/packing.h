/* Where one packed matrix's numbers lie: what packing.c finds out, for packed_read.c. */
#ifndef ISB_FORMATS_PACKING_H
#define ISB_FORMATS_PACKING_H

#include "formats/packed.h"

typedef enum isb_number_kind {
    ISB_UNSIGNED,
    ISB_SIGNED_BYTE, /* read as 128 more */
    ISB_E2M1,
    ISB_E4M3,
    ISB_E8M0,
    ISB_PLAIN_FLOAT,
} isb_number_kind;

/* A table of numbers with a row for each output, or for each block of outputs. It is stored as a
 * matrix of words, each of which holds one number or several, from its lowest bits up. */
typedef struct isb_grid {
    const isb_tensor_file *file; /* NULL if the matrix has no such table */
    uint64_t offset;
    size_t n_rows, n_columns;
    isb_number_kind kind;
    isb_encoding encoding; /* of plain floats */
    unsigned bits, word_bytes;
    bool is_transposed;
    bool packs_rows;     /* a word holds neighbours in a column, and not in a row */
    bool has_awqs_order; /* of 0, 2, 4, 6, 1, 3, 5, 7 */
    unsigned bias;       /* is added to each number, which wraps around */
} isb_grid;

typedef struct isb_packing {
    isb_grid codes, scales, zeros; /* without zeros, an integer's is its middle code */
    size_t block_rows, group_columns;
    float multiplier, divisor; /* of every scale */
    bool has_scattered_groups;
    int32_t groups[]; /* then, each column's */
} isb_packing;

/* Finds the tensors that go with `codes`, sets their flags in `is_taken`, and gives `codes` its
 * packing, and the encoding and the shape in which it is then read. */
isb_status isb_packing_attach(const isb_checkpoint *checkpoint, const isb_packed_format *format,
                              isb_tensor *codes, bool *is_taken, isb_error *err);

/* What follows the last dot. */
static inline const char *isb_name_ending(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* The rows and the columns of the stored matrix of words. */
void isb_grid_count_words(const isb_grid *grid, size_t n_words[2]);

/* Of rows of numbers of up to 8 bits, a byte each. The caller frees `*out`, even after a failure.
 */
isb_status isb_grid_read_codes(const isb_grid *grid, size_t first_row, size_t n_rows, uint8_t **out,
                               isb_error *err);

#endif
