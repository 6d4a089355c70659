/* The table of operations that a model is written against, and that each back end fills in.
 *
 * A device holds weights and changes only while none of its runners works. A runner holds what one
 * engine needs to compute: threads or a stream, scratch memory, graphs and the current step.
 *
 * Memory called "device" comes from `allocate`, and only the back end may read it. Rows of it are
 * dense unless a stride is given. "fp32" rows are floats. "Activation" rows are `activation_bytes`
 * a value, in a form that the back end chooses.
 *
 * The contract of every operation: a row's bits depend on that row, its position and the earlier
 * rows of its own sequence, and on nothing else. Rows of padding may hold anything, NaN included,
 * and may be left in any state. */
#ifndef ISB_BACKEND_BACKEND_H
#define ISB_BACKEND_BACKEND_H

#include "backend/operations.h"
#include "backend/sampling.h"
#include "backend/step.h"
#include "base/error.h"

#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct isb_backend isb_backend;
typedef struct isb_public_ops isb_public_ops;

/* Each back end's device and runner begin with these. */
typedef struct isb_device {
    const isb_backend *ops;
    char id[16];       /* "cpu", "cuda:0" */
    char name[128];    /* for people: the instruction set or the GPU */
    char kind[32];     /* devices of one kind agree in bits: "cpu", "cuda-sm90" */
    isb_element dtype; /* ISB_BF16 or ISB_F32 */
    int32_t activation_bytes;
    bool on_host; /* its memory is the host's, and rows may be of any element type and alignment */
    uint64_t own_bytes; /* of memory; 0 if it is the host's */
    bool keeps_blocks;  /* it holds quantised matrices as they are, and takes their rows so */
    bool rounds_blocks; /* it also takes plain rows for Q8_0, Q4_0 and MXFP4, and rounds them */
    bool keeps_fp8;     /* it holds a matrix that is_fp8 in FP8_128, and takes its rows so */
    int32_t page_tokens;
    /* 0, or attention's heads are this wide times a power of two, and others are filled up. */
    int32_t least_head_width;
    int32_t n_matrix_writers; /* threads that may move weights at once; 0 is 1 */

    /* Defaults that suit the device. */
    int32_t max_batch;
    int32_t max_step_tokens;
    int32_t max_logit_rows;
    int32_t balanced_rows; /* about so many take as long to multiply as the weights to read */
    /* What a layer's fixed cost grows by when a sequence has several rows, in bytes of reading. */
    int32_t unfused_bytes;
    bool runs_ahead;     /* it works while the host does, so it pays to keep a step queued */
    bool commits_lazily; /* allocated memory costs nothing until it is written */
} isb_device;

typedef struct isb_runner {
    const isb_device *device;
    int32_t threads;
    uint64_t n_graph_replays;
    uint64_t n_shared_keys; /* as in isb_engine_stats: in each step, of the view with the most */
} isb_runner;

/* The most that a runner will be asked for, so that it can allocate once. What is never used may be
 * 0. In `run_batch`, only `project` is bound by max_rows. */
typedef struct isb_runner_limits {
    int32_t threads; /* 0: the cores this process may use */
    int32_t max_rows;
    int32_t max_seqs;
    int32_t max_context;     /* tokens in a sequence */
    int32_t max_inputs;      /* of any matrix */
    int32_t max_logit_rows;  /* in a call of `sample`, or picked by a projection */
    int32_t max_adjustments; /* in a call of `sample` */
    int32_t vocab_size;
    /* Each kind of attention that a step may hold. With none, steps have no page tables. */
    isb_view views[ISB_MAX_VIEWS];
    int32_t n_views;
    int32_t max_state_width; /* of any scan, or of the keys of a delta rule */
    bool attends_by_plan;
    /* Of any grouped projection. */
    int32_t max_places;
    int32_t max_matrices;
    int64_t max_place_inputs; /* of all of a row's places together */
} isb_runner_limits;

/* The index of a view among the limits', or n_views if it is not there. */
static inline int32_t isb_find_view(const isb_runner_limits *limits, isb_view view)
{
    int32_t index = 0;
    while (index < limits->n_views && memcmp(&limits->views[index], &view, sizeof view) != 0)
        index++;
    return index;
}

enum {
    ISB_HASH_BLOCK_BYTES = 1024,
    ISB_HASH_LANES = 8,
};

/* The first blocks of XXH3 over a short prefix and then device memory. */
typedef struct isb_hash_job {
    uint64_t prefix;
    int32_t prefix_bytes; /* fewer than 8 */
    const void *data;     /* it goes on for at least 16 bytes after the blocks */
    uint64_t n_blocks;
    uint64_t secret[24];
    uint64_t accumulators[ISB_HASH_LANES]; /* before the blocks, and after */
} isb_hash_job;

/* Issues the same operations on the same buffers whenever one runner calls it with the same
 * `context`, so that a back end may record it once and replay it, as a CUDA graph. */
typedef void (*isb_forward_fn)(void *context);

struct isb_backend {
    const isb_public_ops *public_ops;

    void (*close)(isb_device *device);

    /* What could still be allocated and written. */
    uint64_t (*free_bytes)(const isb_device *device);
    /* Only where the device commits lazily: how much more of what is allocated could be written,
     * and a way to give written memory back. Its contents are lost, and it stays allocated. */
    uint64_t (*writable_bytes)(const isb_device *device);
    void (*discard)(void *memory, size_t n_bytes);
    /* Zeroed and aligned to 64 bytes or more. `release` accepts NULL. */
    isb_status (*allocate)(const isb_device *device, size_t n_bytes, void **out, isb_error *err);
    void (*release)(const isb_device *device, void *memory, size_t n_bytes);
    /* `from` may also be on the device. */
    isb_status (*upload)(const isb_device *device, void *to, const void *from, size_t n_bytes,
                         isb_error *err);
    /* The other way. Unlike `download`, it waits for no runner. */
    isb_status (*fetch)(const isb_device *device, void *to, const void *from, size_t n_bytes,
                        isb_error *err);

    /* These five only where the device's memory is not the host's. Pinned memory is the host's, and
     * is copied at full speed; NULL if there is too little. */
    void *(*allocate_pinned)(const isb_device *device, size_t n_bytes);
    void (*release_pinned)(const isb_device *device, void *memory);
    isb_status (*hash)(const isb_device *device, isb_hash_job *job, isb_error *err);
    /* matrix_write for rows that are on the device. */
    isb_status (*matrix_pack)(const isb_device *device, const isb_matrix *matrix, int32_t first_row,
                              isb_encoded_rows rows, isb_error *err);

    /* Copies a matrix that is_fp8 to one that is not. Runners then record their steps anew. */
    isb_status (*matrix_widen)(const isb_device *device, const isb_matrix *to,
                               const isb_matrix *from, isb_error *err);

    size_t (*matrix_bytes)(const isb_device *device, const isb_matrix_shape *shape);
    /* Packs any run of rows, given on the host. They have the shape's encoding, unless that is F32
     * or the device's dtype is ISB_BF16. Quantised rows come as F32, unless the device
     * keeps_blocks: then they have exactly their run's encoding. */
    isb_status (*matrix_write)(const isb_device *device, const isb_matrix *matrix,
                               int32_t first_row, isb_encoded_rows rows, isb_error *err);
    /* Only on the CPU: one row's values. */
    void (*matrix_read)(const isb_device *device, const isb_matrix *matrix, int32_t row,
                        float *values);
    /* Sets [row][input] to isb_random_weight(seed, row * n_inputs + input, bound). The shape's
     * encoding is BF16, or one that the device rounds to. */
    isb_status (*matrix_randomize)(const isb_device *device, const isb_matrix *matrix,
                                   uint64_t seed, float bound, isb_error *err);

    /* What the device has kernels for. These fail with ISB_UNSUPPORTED and say what it would take;
     * the caller puts the name of the tensor or setting in front. They are given sound sizes: see
     * measure.h. */

    isb_status (*measure_matrix)(const isb_device *device, const isb_matrix_shape *shape,
                                 isb_error *err);
    /* Of a run of values that kernels load and store whole: a row, a head, or a norm's group. */
    isb_status (*measure_width)(const isb_device *device, int32_t n_values, isb_error *err);
    /* A page is one layer's KV cache for page_tokens positions. */
    isb_status (*measure_attention)(const isb_device *device, const isb_view *view,
                                    size_t *page_bytes, isb_error *err);
    /* A slot is one sequence's recurrent state. Its size is a multiple of 64. */
    isb_status (*measure_conv)(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                               isb_error *err);
    isb_status (*measure_scan)(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                               isb_error *err);
    isb_status (*measure_delta)(const isb_device *device, const isb_delta *delta,
                                size_t *slot_bytes, isb_error *err);

    size_t (*routes_bytes)(const isb_device *device, const isb_router *router, int32_t max_rows);

    isb_status (*runner_create)(const isb_device *device, const isb_runner_limits *limits,
                                isb_runner **out, isb_error *err);
    void (*runner_destroy)(isb_runner *runner);

    /* From here on, calls take effect in order but may return early. A failure is kept, and
     * reported by the next call that returns a status. */

    /* Sets every byte to 0xFF, which is NaN in every format. */
    void (*poison)(isb_runner *runner, void *memory, size_t n_bytes);

    void (*copy)(isb_runner *runner, void *to, const void *from, size_t n_bytes);

    /* Makes `step` current and runs `forward`, which calls the operations below. */
    isb_status (*run_step)(isb_runner *runner, const isb_step *step, isb_forward_fn forward,
                           void *context, isb_error *err);
    /* The same for a caller's batch, on its stream, and never recorded. It has no tokens, positions
     * or pages. Where the host can read its arrays, they have been checked. With n_tokens 0 it may
     * have neither cu_seqlens nor seq_idx. */
    isb_status (*run_batch)(isb_runner *runner, const isb_batch *batch, isb_forward_fn forward,
                            void *context, isb_error *err);
    /* fp32 output = the matrix's row for each token. */
    void (*embed)(isb_runner *runner, const isb_matrix *table, float *output);
    /* fp32 output += the matrix's row for each position. */
    void (*add_positions)(isb_runner *runner, const isb_matrix *table, float *output);
    void (*map)(isb_runner *runner, const isb_mapping *mapping);
    void (*arrange)(isb_runner *runner, const isb_arrangement *arrangement);
    void (*bias_experts)(isb_runner *runner, const isb_expert_biases *biases);
    void (*rotary)(isb_runner *runner, const isb_rotary *rotary);
    void (*project)(isb_runner *runner, const isb_projection *projection);
    void (*route)(isb_runner *runner, const isb_routing *routing);
    void (*project_groups)(isb_runner *runner, const isb_grouped_projection *projection);
    void (*join)(isb_runner *runner, const isb_join *join);
    void (*end_pass)(isb_runner *runner, const isb_pass_end *end);
    void (*attend)(isb_runner *runner, const isb_attention *attention);
    void (*attend_latent)(isb_runner *runner, const isb_latent_attention *latent);
    void (*convolve)(isb_runner *runner, const isb_conv *conv);
    void (*scan)(isb_runner *runner, const isb_scan *scan);
    void (*delta)(isb_runner *runner, const isb_delta *delta);
    void (*gated_norm)(isb_runner *runner, const isb_gated_norm *norm);
    /* Between rows of any element type and alignment. */
    void (*convert)(isb_runner *runner, isb_rows to, isb_rows from, int32_t width);
    /* dense->n_columns is filled in. */
    void (*transfer_conv)(isb_runner *runner, const isb_conv *conv, const isb_dense_state *dense,
                          isb_direction direction);
    void (*transfer_scan)(isb_runner *runner, const isb_scan *scan, const isb_dense_state *dense,
                          isb_direction direction);

    /* Its outcomes are not there until it is collected, and it must last until then. */
    void (*sample)(isb_runner *runner, const isb_sampling *sampling);

    /* These two wait for all earlier work. `sampling` is NULL, or the last that was sampled: then
     * a step that was launched after it may still be running. */
    isb_status (*collect)(isb_runner *runner, const isb_sampling *sampling, isb_error *err);
    isb_status (*download)(isb_runner *runner, void *to, const void *from, size_t n_bytes,
                           isb_error *err);
};

/* `name` is "cpu", "cuda" or "cuda:N". A NULL `isa` is $ISOBATCH_ISA, else the fastest. */
isb_status isb_device_open(const char *name, const char *isa, isb_element dtype, isb_device **out,
                           isb_error *err);

/* `allocate`, but it first asks whether there is room, and names `purpose` if not. 0 bytes leave
 * `*out` as it is. */
isb_status isb_device_allocate(const isb_device *device, size_t n_bytes, const char *purpose,
                               void **out, isb_error *err);

/* The N of "cuda:N", 0 for "cuda", and otherwise -1. */
int32_t isb_cuda_index(const char *name);

/* `isa` is one of isb_cpu_isa, or NULL for the fastest. */
isb_status isb_cpu_open(const char *isa, isb_element dtype, isb_device **out, isb_error *err);

/* Loads the CUDA library on first use. ISB_NOT_FOUND if it, a driver or that GPU is absent. */
isb_status isb_cuda_open(int32_t index, isb_device **out, isb_error *err);

#ifdef __cplusplus
}
#endif

#endif
