/* What the kernel tests stand on: the device that $ISOBATCH_TEST_DEVICE names ("cpu" or "cuda"),
 * memory on it, and seeded data. It needs no test library, so that it can be cross-compiled: when
 * the back end fails, it prints why and exits. */
#ifndef ISB_TESTS_RIG_H
#define ISB_TESTS_RIG_H

#include "backend/backend.h"
#include "base/memory.h"

typedef struct test_rig {
    isb_device *device;
    const isb_backend *ops;
    int32_t threads;
    size_t n_blocks;
    struct {
        void *memory;
        size_t n_bytes;
    } blocks[32];
} test_rig;

/* Prints why and exits. */
_Noreturn ISB_PRINTF(1) void rig_give_up(const char *format, ...);

void rig_check(isb_status status, const isb_error *err);
#define RIG_OK(call)                  \
    do {                              \
        isb_error err = {ISB_OK, ""}; \
        rig_check((call), &err);      \
    } while (0)

bool rig_is_cpu(void);

/* bf16 and, on the CPU, f32. */
int rig_count_dtypes(void);
isb_element rig_dtype(int index);

/* `isa` and `threads` are for the CPU, and may be NULL and 0. */
test_rig rig_open(const char *isa, isb_element dtype, int32_t threads);
void rig_close(test_rig *rig);

/* What the device needs a matrix's inputs to be a multiple of. */
int32_t rig_input_multiple(const test_rig *rig);

/* 0 if the device has no kernel for these heads. */
size_t rig_page_bytes(const test_rig *rig, isb_heads heads);

/* Device memory, kept until the rig closes or is rewound to an earlier n_blocks. */
void *rig_allocate(test_rig *rig, size_t n_bytes);
void rig_rewind(test_rig *rig, size_t n_blocks);

/* A copy on the device, or NULL for NULL. */
float *rig_copy(test_rig *rig, const float *values, size_t n);

/* Limits left at zero get small values. */
isb_runner *rig_runner(const test_rig *rig, isb_runner_limits limits);

/* Floats to and from device values of `value_bytes`: 4 for fp32, or 2 for bf16. */
void rig_write(const test_rig *rig, void *to, const float *from, size_t n, size_t value_bytes);
void rig_read(isb_runner *runner, float *to, const void *from, size_t n, size_t value_bytes);

/* Runs one sequence of `n_tokens` from position 0, followed by padding. `tokens` may be NULL. */
void rig_step(isb_runner *runner, const int32_t *tokens, int32_t n_tokens, int32_t n_padding,
              isb_forward_fn forward, void *context);

/* Zeroed host memory to free. */
void *host_array(size_t count, size_t bytes_each);

uint64_t random_bits(uint64_t *state);
int32_t random_below(uint64_t *state, int32_t bound);
/* Uniform in [-bound, bound), with all 24 bits in use. */
float random_float(uint64_t *state, float bound);
float *random_floats(uint64_t *state, size_t n, float center, float bound);
void round_to_bf16(float *values, size_t n);

/* Prints the first difference in bits, if there is one, as a row and a column. */
bool same_bits(const float *expected, const float *actual, size_t n_rows, size_t n_columns);

#endif
