/* The launchers of the CUDA kernels. None allocates or waits. All pointers are to memory that the
 * device can reach. Activations are bf16. */
#ifndef ISB_BACKEND_CUDA_KERNELS_H
#define ISB_BACKEND_CUDA_KERNELS_H

#include "backend/backend.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    /* A packed matrix is panels of 32 rows, each a run of [32][64] tiles: see layout.cuh. */
    ISB_PANEL_ROWS = 32,
    ISB_TILE_INPUTS = 64,
    ISB_RELAY_ROWS = 8, /* on Hopper, the relay runs products of up to this many */
    ISB_PAGE_TOKENS = 64,
    ISB_COUNT_STRIDE = 32, /* a cache line, so that atomics on different counts do not queue */
    /* This fixes the order of the scan's sums: changing it changes bits. */
    ISB_CHUNK_TOKENS = 32,
};

/* Where and how to launch. */
typedef struct isb_queue {
    cudaStream_t stream;
    int32_t n_multiprocessors;
    int32_t max_shared_bytes; /* of one block */
    bool hopper;              /* use wgmma and the copy engine (TMA) */
    bool
        overlaps; /* a kernel may start before the last has ended (programmatic dependent launch) */
    __typeof__(cuTensorMapEncodeTiled) *encode_tensor_map;
} isb_queue;

/* ---- The step, as the kernels read it -------------------------------------------------------- */

typedef struct isb_cuda_row {
    int32_t token; /* -1: padding */
    int32_t position;
    int32_t page, window_page;
} isb_cuda_row;

/* Attention's work for one view. Every task runs once for each KV head: see attention.h. */
typedef struct isb_task_list {
    int32_t n_tasks;
    int32_t tasks; /* where they start, in words from this struct */
    int32_t heads_per_pass;
} isb_task_list;

/* Followed by one isb_cuda_row per row, the arrays of an isb_cuda_batch, the page tables and the
 * tasks of each view. */
typedef struct isb_cuda_step {
    isb_task_list attention[ISB_MAX_VIEWS];
} isb_cuda_step;

/* Which rows each sequence has, in a step or in a caller's isb_batch. */
typedef struct isb_cuda_batch {
    int32_t n_rows;
    int32_t n_seqs;
    const int32_t *starts, *ends;
    const int32_t *seq_idx; /* NULL: `starts` ascends, and is searched instead */
    const int32_t *slots;   /* these two as in isb_batch */
    const int32_t *resumes;
    /* The arrays, and the slots that they name, were complete before the step's first kernel. */
    bool is_step;
    bool decodes, holds_keys, shares; /* see isb_bucket */
} isb_cuda_batch;

/* ---- Launchers ------------------------------------------------------------------------------- */

/* Their matrices are pieces: see matrix.h. */

/* Packs `rows` into the matrix from `first_row` on. Without data, they are made from the seed. */
typedef struct isb_pack_job {
    isb_matrix matrix;
    int32_t first_row;
    isb_encoded_rows rows;
    uint64_t seed;
    float bound;
} isb_pack_job;
cudaError_t isb_launch_pack(const isb_queue *queue, const isb_pack_job *packing);
/* The same for a quantised matrix. Rows that do not have its encoding are rounded to it. */
cudaError_t isb_launch_pack_slabs(const isb_queue *queue, const isb_pack_job *job);
size_t isb_count_slab_bytes(const isb_matrix_shape *shape);
cudaError_t isb_launch_widen_slabs(const isb_queue *queue, const isb_matrix *to,
                                   const isb_matrix *from);

cudaError_t isb_launch_hash(const isb_queue *queue, const isb_hash_job *job,
                            uint64_t *accumulators);

cudaError_t isb_launch_sampled_tokens(const isb_queue *queue, isb_cuda_step *step, int32_t n_rows,
                                      const isb_token_value *chosen);

/* Loads one kernel, compiling its PTX if need be, and gives the architecture that it was written
 * for, such as 80. */
cudaError_t isb_load_first_kernel(int32_t *architecture);

/* output = each token's row of the table, or output += each position's. */
cudaError_t isb_launch_look_up(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                               isb_matrix table, bool adds_positions, float *output);

cudaError_t isb_launch_map(const isb_queue *queue, int32_t n_rows, const isb_mapping *map);
cudaError_t isb_launch_bias_experts(const isb_queue *queue, const isb_cuda_step *step,
                                    int32_t n_rows, const isb_expert_biases *job);
cudaError_t isb_launch_arrange(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                               const isb_arrangement *job);
/* Follows attention that has left its log_totals, in base 2. */
cudaError_t isb_launch_sinks(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                             const isb_attention *attention);

/* From fp32 rows to dense activations. */
cudaError_t isb_launch_pick(const isb_queue *queue, const float *input, int64_t input_stride,
                            const int32_t *picked_rows, int32_t n_rows, int32_t width,
                            void *output);

cudaError_t isb_launch_rotary(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                              const isb_rotary *rotary);

/* `picked_rows` may be NULL. The output is dense. */
cudaError_t isb_launch_norm(const isb_queue *queue, const float *input, int64_t input_stride,
                            const int32_t *picked_rows, int32_t n_rows, int32_t width,
                            isb_norm norm, void *output);

/* A GEMM. */
typedef struct isb_product {
    const void *input; /* activations */
    int32_t n_rows;
    isb_matrix matrix;
    const float *bias;
    isb_epilogue epilogue;
    void *output;
    int64_t input_stride, output_stride; /* never 0 */
    isb_norm norm; /* with a weight, the input is fp32 and is normed first: see isb_relay_norms */
} isb_product;
/* These three give the same bits. Only the relay takes a quantised matrix or a norm. */
cudaError_t isb_launch_portable_product(const isb_queue *queue, const isb_product *product);
cudaError_t isb_launch_hopper_product(const isb_queue *queue, const isb_product *product);
cudaError_t isb_launch_relay(const isb_queue *queue, const isb_product *product);
/* Whether the relay will run this product, and can norm its input. */
bool isb_relay_norms(const isb_queue *queue, const isb_product *product);

/* A routing's `routes`: the places that go to each matrix, in no fixed order, as no sum depends on
 * it. */
typedef struct isb_routes {
    int32_t *counts;  /* ISB_COUNT_STRIDE apart */
    int32_t *members; /* [matrix][max_rows], each row * ISB_MAX_STACKED + place */
    int32_t max_rows;
} isb_routes;

cudaError_t isb_launch_route(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                             const isb_routing *routing, isb_routes routes);

typedef struct isb_grouped_product {
    isb_grouped_projection projection;
    isb_matrix first_matrix; /* where the device can read it */
    int32_t n_rows;
    isb_routes routes;
    bool follows_routing; /* no grouped product has yet waited for the last routing */
} isb_grouped_product;
/* These two give the bits of the two above. */
cudaError_t isb_launch_portable_groups(const isb_queue *queue, const isb_grouped_product *product);
cudaError_t isb_launch_hopper_groups(const isb_queue *queue, const isb_grouped_product *product);

/* Either kind of product, with quantised matrices. A dense one has one place and one matrix. */
typedef struct isb_slab_product {
    isb_grouped_product groups;
    int64_t matrix_bytes;
    const float *bias;
    isb_store store;
    bool is_dense;
} isb_slab_product;
/* These two give the bits that the four above give for the widened matrices. */
cudaError_t isb_launch_portable_slabs(const isb_queue *queue, const isb_slab_product *product);
cudaError_t isb_launch_hopper_slabs(const isb_queue *queue, const isb_slab_product *product);

cudaError_t isb_launch_join(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                            const isb_join *join);
cudaError_t isb_launch_end_pass(const isb_queue *queue, int32_t n_rows, const isb_pass_end *end);

/* Completes the queries, and writes each row's key to its page. */
cudaError_t isb_launch_append_latent(const isb_queue *queue, const isb_cuda_step *step,
                                     int32_t n_rows, const isb_latent_attention *latent);

/* Norms and rotates the queries in place, and the keys on their way into the pages. */
cudaError_t isb_launch_append(const isb_queue *queue, const isb_cuda_step *step, int32_t n_rows,
                              const isb_attention *attention);

/* Fills `starts` and `ends` from the batch's seq_idx. */
cudaError_t isb_launch_find_spans(const isb_queue *queue, const isb_cuda_batch *batch,
                                  int32_t *starts, int32_t *ends);

cudaError_t isb_launch_convert(const isb_queue *queue, const isb_cuda_batch *batch, isb_rows to,
                               isb_rows from, int32_t width);

isb_status isb_cuda_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                                 isb_error *err);
cudaError_t isb_launch_conv(const isb_queue *queue, const isb_cuda_batch *batch,
                            const isb_conv *conv);
cudaError_t isb_launch_conv_transfer(const isb_queue *queue, const isb_cuda_batch *batch,
                                     const isb_conv *conv, const isb_dense_state *dense,
                                     isb_direction direction);

isb_status isb_cuda_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                                 isb_error *err);
cudaError_t isb_launch_scan(const isb_queue *queue, const isb_cuda_batch *batch,
                            const isb_scan *scan);
cudaError_t isb_launch_scan_transfer(const isb_queue *queue, const isb_cuda_batch *batch,
                                     const isb_scan *scan, const isb_dense_state *dense,
                                     isb_direction direction);

isb_status isb_cuda_measure_delta(const isb_device *device, const isb_delta *delta,
                                  size_t *slot_bytes, isb_error *err);
cudaError_t isb_launch_delta(const isb_queue *queue, const isb_cuda_batch *batch,
                             const isb_delta *delta);

cudaError_t isb_launch_gated_norm(const isb_queue *queue, const isb_cuda_batch *batch,
                                  const isb_gated_norm *norm);

/* `saved_logits` has room for one float per adjustment. */
cudaError_t isb_launch_sample(const isb_queue *queue, const isb_sampling *sampling,
                              int32_t vocab_size, float *saved_logits);

#ifdef __cplusplus
}
#endif

#endif
