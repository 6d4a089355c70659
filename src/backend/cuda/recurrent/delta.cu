/* The gated delta rule, in chunks of 16 tokens counted from the sequence's start. One thread block
 * takes one value head of one sequence. With S the state at the chunk's start, and the terms of
 * delta_chunk.cuh:
 *
 *     e[i] = beta[i] (v[i] - exp(G[i]) r S^T k[i])
 *     u[i] = e[i] + the sum over j of solving[i][j] e[j]
 *     y[i] = exp(G[i]) r S^T q[i] + the sum over j of reading[i][j] u[j]
 *     S    = exp(G[last]) S + the sum over j of k[j] (carries[j] u[j])^T, once the chunk is full
 *
 * No token needs a later one. So a call that begins within a chunk, as decoding does, computes that
 * chunk again from the inputs that the slot keeps, and gets the same bits.
 *
 * Order:   each sum is one chain of tensor-core steps. G is a prefix sum by doubling, and a row of
 *          the inverse is an FMA chain with j rising.
 * Rounds:  S, e, u and the two matrices, each as it enters a product; and the output.
 * Free:    the number of feeders.
 * Test:    tests/same/test_recurrent.py */
#include "backend/cuda/recurrent/delta_feeder.cuh"
#include "backend/cuda/recurrent/delta_keeper.cuh"

/* Each takes a chunk in each round. Two rounds of three fit in 99 KB of shared memory. */
constexpr int PREFILL_FEEDERS = 3;

/* Each warp takes 32 rows. */
__device__ static void clear_padding(const isb_cuda_batch &batch, const isb_delta &delta, int row)
{
    int lane = threadIdx.x % WARP;
    uint32_t padding = __ballot_sync(ALL_LANES, row < batch.n_rows && owner_of(batch, row) < 0);
    wait_for_earlier_kernels();
    for (int i = 0; i < WARP; i++)
        for (int at = lane; (padding >> i & 1) && at < delta.n_value_heads * ROW_PIECES; at += WARP)
            reinterpret_cast<uint4 *>(row_of(delta.y, row - lane + i))[at] = {};
}

template <int FEEDERS> __device__ static void feed(const head_walk &walk, chunk *chunks)
{
    int feeder = threadIdx.x / WARP - KEEPERS;
    int n_chunks = ISB_CEIL_DIV(walk.n_tokens, CHUNK);
    wait_for_earlier_kernels();
    for (int index = feeder; index - feeder < n_chunks; index += FEEDERS) {
        if (index < n_chunks)
            prepare_chunk(walk, index * CHUNK, chunks[index % (2 * FEEDERS)]);
        meet();
    }
    /* By now every warp has read what it needs of the pending tokens. */
    if (walk.slot && (n_chunks - 1) % FEEDERS == feeder)
        keep_pending(walk, chunks[(n_chunks - 1) % (2 * FEEDERS)]);
}

template <int FEEDERS> __device__ static void keep(const head_walk &walk, const chunk *chunks)
{
    keeper own = {walk};
    own.load();
    wait_for_earlier_kernels();
    for (int index = 0; index * CHUNK < walk.n_tokens; index++) {
        if (index % FEEDERS == 0)
            meet();
        own.take(chunks[index % (2 * FEEDERS)], index * CHUNK);
    }
    own.store();
}

template <int FEEDERS>
static __global__ void __launch_bounds__((KEEPERS + FEEDERS) * WARP, FEEDERS == 1 ? 2 : 1)
    revise_heads(isb_cuda_batch batch, isb_delta delta)
{
    extern __shared__ chunk chunks[];
    let_next_kernel_start();
    wait_for_batch(batch);
    int beyond = int(blockIdx.x) - batch.n_seqs * delta.n_value_heads;
    if (beyond >= 0)
        return clear_padding(batch, delta, beyond * blockDim.x + threadIdx.x);
    sequence seq(batch, delta.state, blockIdx.x / delta.n_value_heads);
    if (seq.length == 0)
        return wait_for_earlier_kernels();
    head_walk walk(delta, seq, blockIdx.x % delta.n_value_heads);
    if (threadIdx.x / WARP < KEEPERS)
        keep<FEEDERS>(walk, chunks);
    else
        feed<FEEDERS>(walk, chunks);
}

template <int FEEDERS>
static cudaError_t launch_heads(const isb_queue *queue, const isb_cuda_batch &batch,
                                const isb_delta &delta)
{
    constexpr int THREADS = (KEEPERS + FEEDERS) * WARP;
    constexpr int SHARED_BYTES = 2 * FEEDERS * sizeof(chunk);
    static_assert(SHARED_BYTES <= 99 * 1024);
    /* A step's padding may be left as it is. */
    int n_clearing = batch.is_step ? 0 : ISB_CEIL_DIV(batch.n_rows, THREADS);
    dim3 grid(batch.n_seqs * delta.n_value_heads + n_clearing);
    cudaError_t error = allow_shared_bytes(revise_heads<FEEDERS>, SHARED_BYTES);
    if (error != cudaSuccess)
        return error;
    return launch(queue, revise_heads<FEEDERS>, {grid, THREADS, SHARED_BYTES}, batch, delta);
}

extern "C" isb_status isb_cuda_measure_delta(const isb_device *device, const isb_delta *delta,
                                             size_t *slot_bytes, isb_error *err)
{
    if (delta->key_width != WIDTH || delta->value_width != WIDTH)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no delta rule for keys of %d and values of %d, only for %d",
                        device->id, delta->key_width, delta->value_width, WIDTH);
    *slot_bytes = delta->n_value_heads * sizeof(head_slot);
    return ISB_OK;
}

/* With one feeder, two blocks share a multiprocessor, which suits many short sequences. */
extern "C" cudaError_t isb_launch_delta(const isb_queue *queue, const isb_cuda_batch *batch,
                                        const isb_delta *delta)
{
    return batch->n_rows <= 8 * batch->n_seqs
               ? launch_heads<1>(queue, *batch, *delta)
               : launch_heads<PREFILL_FEEDERS>(queue, *batch, *delta);
}
