/* What is compiled once per instruction set, and the jobs that it is given. project.c, attend.c,
 * recur.c and runner.c cut the work into tasks; kernels/ does the arithmetic. */
#ifndef ISB_BACKEND_CPU_KERNELS_H
#define ISB_BACKEND_CPU_KERNELS_H

#include "backend/cpu/integers.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/public_kernels.h"
#include "backend/cpu/slots.h"

/* AMX reads and writes whole tiles, so scratch rows come in multiples of this. */
enum {
    ISB_TILE_ROWS = 32
};

/* The rows on the left of a product, laid out as the kernel reads them: see kernels/inputs.h. */
typedef struct isb_inputs {
    char *data; /* of isb_inputs_bytes */
    int32_t n_rows;
    int32_t n_blocks;
    bool rounded; /* to bf16 */
} isb_inputs;

static inline size_t isb_inputs_bytes(int32_t n_rows, int32_t n_blocks)
{
    return ((size_t)n_rows * (size_t)n_blocks + ISB_TILE_ROWS) * ISB_BLOCK * sizeof(float);
}

/* The floats from one strip's sums, [row][32], to the next's. The extra row keeps strips out of
 * each other's cache sets. */
static inline size_t isb_sums_stride(int32_t n_rows)
{
    return (ISB_ROUND_UP((size_t)n_rows, ISB_TILE_ROWS) + 1) * ISB_STRIP;
}

/* Working memory, a piece for each thread. */
typedef struct isb_scratch {
    char *data;
    size_t bytes_each;
} isb_scratch;

static inline void *isb_scratch_piece(const isb_scratch *scratch, int32_t index)
{
    return scratch->data + (size_t)index * scratch->bytes_each;
}

/* ---- Products -------------------------------------------------------------------------------- */

/* How a product is cut to fit the caches. None of it changes a bit. */
typedef struct isb_blocking {
    int32_t group_rows;  /* multiplied at once, in registers */
    int32_t band_groups; /* in a task, at most */
    int32_t slab_strips; /* whose sums a thread holds at once */
} isb_blocking;

/* The rows are cut into bands and the strips into ranges. A task is one of each. */
typedef struct isb_product_job {
    const isb_projection *projection;
    isb_packing packing;
    isb_inputs inputs;
    int32_t n_bands;
    int32_t n_ranges;
    isb_scratch scratch;
    /* NULL, or the rows are these places of `grouped`, each row * n_places + place. */
    const int32_t *members;
    const isb_grouped_projection *grouped;
    /* NULL, or the matrix has panels. The inputs are then rounded to integers. */
    const isb_integer_kernels *integers;
    isb_strip_layout strip;
} isb_product_job;

static inline float *isb_locate_place(isb_places places, ptrdiff_t row, ptrdiff_t place)
{
    return (float *)places.data + row * places.row_stride + place * places.place_stride;
}

typedef struct isb_arrangement_job {
    const isb_arrangement *arrangement;
    const int32_t *positions;
} isb_arrangement_job;

/* ---- The operations of ops.h ----------------------------------------------------------------- */

enum {
    ISB_CONV_CHANNELS = 128, /* in a range */
    ISB_BURST_TOKENS = 16,   /* whose b and c are packed at once */
};

/* The rows of a sequence that is neither empty nor padding. */
typedef struct isb_extent {
    int32_t first_row;
    int32_t n_rows;
    int32_t slot;
    bool resumes;
} isb_extent;

static inline void *isb_locate_value(isb_rows rows, ptrdiff_t row, ptrdiff_t column)
{
    return (char *)rows.data +
           (size_t)(row * rows.stride + column) * isb_element_bytes(rows.element);
}

typedef void isb_row_fn(const void *context, int32_t row);

typedef struct isb_conversion {
    isb_rows to;
    isb_rows from;
    int32_t width;
} isb_conversion;

/* The channels are cut into ranges and the sequences into bands. A task is one of each. */
typedef struct isb_conv_job {
    const isb_conv *conv;
    const isb_extent *sequences;
    int32_t n_sequences;
    int32_t n_bands;
} isb_conv_job;

/* 16 of a token's values of b and of c. A burst's lie as [state_width / 16][token], so that one
 * pointer reaches several tokens' at fixed offsets. */
typedef struct isb_bc_block {
    float b[ISB_LANES];
    float c[ISB_LANES];
} isb_bc_block;

static inline int32_t isb_count_bc_blocks(int32_t state_width)
{
    return ISB_CEIL_DIV(state_width, ISB_LANES) * ISB_BURST_TOKENS;
}

/* Each group's ribbons are cut into ranges. A task is one range for one sequence. */
typedef struct isb_scan_job {
    const isb_scan *scan;
    const isb_extent *sequences;
    int32_t n_ranges;
    isb_scratch scratch; /* the blocks of b and c; then, for want of a slot, a range's ribbons */
} isb_scan_job;

/* Each head's ribbons are cut into ranges. A task is one range for one sequence. */
typedef struct isb_delta_job {
    const isb_delta *delta;
    const isb_extent *sequences;
    int32_t n_ranges;
    isb_scratch scratch; /* as a scan's, with queries and keys for b and c */
} isb_delta_job;

/* ---- Sampling -------------------------------------------------------------------------------- */

/* Task t takes rows t, t + n_tasks and so on, and piece t of the scratch. */
typedef struct isb_sampling_job {
    const isb_sampling *sampling;
    int32_t vocab_size;
    int32_t n_tasks;
    isb_scratch scratch; /* four arrays of isb_sampling_array_bytes */
} isb_sampling_job;

static inline size_t isb_sampling_array_bytes(int32_t vocab_size)
{
    return ISB_ROUND_UP((size_t)vocab_size, ISB_LANES) * sizeof(float);
}

/* ---- The table ------------------------------------------------------------------------------- */

typedef struct isb_kernels {
    isb_packing bf16_packing;
    isb_blocking blocking;
    isb_task_fn *pack_inputs; /* a task per group of rows */
    isb_task_fn *multiply;
    isb_task_fn *route;        /* by row, given an isb_routing */
    isb_task_fn *join;         /* by row, given an isb_join */
    isb_task_fn *end_pass;     /* by row, given an isb_pass_end */
    isb_task_fn *map;          /* by row, given an isb_mapping */
    isb_task_fn *arrange;      /* by row, given an isb_arrangement_job */
    isb_task_fn *bias_experts; /* by row, given an isb_expert_biases */
    isb_task_fn *append;       /* by span */
    isb_task_fn *attend;       /* by visit */
    isb_task_fn *merge;        /* by split span */
    isb_task_fn *convolve;
    isb_task_fn *scan;
    isb_task_fn *delta;
    isb_row_fn *gated_norm; /* given an isb_gated_norm */
    isb_row_fn *convert;    /* given an isb_conversion */
    isb_task_fn *sample;
    isb_public_kernels public_ops;
} isb_kernels;

extern const isb_kernels isb_kernels_scalar;
extern const isb_kernels isb_kernels_scalar_fma;
extern const isb_kernels isb_kernels_avx2;
extern const isb_kernels isb_kernels_avx512;
extern const isb_kernels isb_kernels_avx512bf16; /* for dtype bf16 only */
extern const isb_kernels isb_kernels_amx;        /* likewise */
extern const isb_kernels isb_kernels_neon;

#endif
