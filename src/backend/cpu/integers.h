/* Products with quantised matrices (integer GEMMs). They have kernels of their own, because the
 * instructions for them come and go apart from those for floats. integers/product.h has the
 * arithmetic. */
#ifndef ISB_BACKEND_CPU_INTEGERS_H
#define ISB_BACKEND_CPU_INTEGERS_H

#include "backend/cpu/panels.h"

enum {
    /* The most blocks that `multiply` takes at once: unpacked, they fit in L1. */
    ISB_INTEGER_SLICE_BLOCKS = 16,
    /* So few rows are bound by memory, and do not repay unpacking. */
    ISB_STREAMED_ROWS = 3,
};

/* Whether its levels need all 8 bits. Its inputs then have 16 bits, and otherwise 8. */
ISB_FOLDED bool isb_is_wide(isb_encoding encoding)
{
    return encoding == ISB_ENCODING_Q8_0 || encoding == ISB_ENCODING_IQ4_NL ||
           encoding == ISB_ENCODING_IQ4_XS;
}

/* A block of one row's rounded inputs. An instruction set chooses the form of the integers. */
typedef struct isb_narrow_inputs {
    float scale;
    float totals[2];   /* of each group: -(scale * the sum of its values) */
    int32_t starts[2]; /* of each group's sum, which make up for the codes' zero */
    int32_t values[ISB_BLOCK_STEPS];
} isb_narrow_inputs;

typedef struct isb_wide_inputs {
    float scale;
    int32_t starts[2];
    int32_t values[2 * ISB_BLOCK_STEPS];
} isb_wide_inputs;

_Static_assert(sizeof(isb_narrow_inputs) + sizeof(isb_wide_inputs) <= ISB_BLOCK * sizeof(float),
               "the inputs of gates and of values must fit where floats would");

ISB_FOLDED size_t isb_rounded_block_bytes(isb_encoding encoding)
{
    return isb_is_wide(encoding) ? sizeof(isb_wide_inputs) : sizeof(isb_narrow_inputs);
}

/* One row of inputs: x, or with gains (x * inverse_rms) * gains. */
typedef struct isb_input_row {
    const float *x;
    const float *gains;
    float inverse_rms;
    int32_t n_blocks;
} isb_input_row;

/* Some rows times some whole superblocks of one panel. */
typedef struct isb_panel_product {
    isb_encoding encoding;
    int32_t n_rows;
    int32_t n_blocks;
    bool continues;      /* from the sums that are there, and not from zero */
    const char *weights; /* this and the inputs begin at the first block */
    const char *inputs;
    size_t row_bytes;  /* of the inputs */
    float *sums;       /* rows of 16, ISB_STRIP apart */
    const char *ahead; /* for `multiply`: as many weights again, which are needed next */
    /* For `stream`, which takes several panels abreast: a core reads several streams faster. */
    int32_t n_panels;
    size_t panel_bytes, panel_sums; /* from one to the next */
} isb_panel_product;

typedef struct isb_integer_kernels {
    void (*round_row)(isb_encoding encoding, const isb_input_row *row, char *rounded);
    void (*multiply)(const isb_panel_product *product);
    void (*stream)(const isb_panel_product *product);
    /* If set, a thread calls these before and after its calls of `multiply`. */
    void (*begin)(void);
    void (*end)(void);
    /* If it is above ISB_STREAMED_ROWS, there is no `stream`. */
    int32_t min_rows;
    const struct isb_integer_kernels *for_fewer_rows;
} isb_integer_kernels;

extern const isb_integer_kernels isb_integers_scalar;
extern const isb_integer_kernels isb_integers_avx2;
extern const isb_integer_kernels isb_integers_vnni;
extern const isb_integer_kernels isb_integers_amx;
extern const isb_integer_kernels isb_integers_neon_dot;

#endif
