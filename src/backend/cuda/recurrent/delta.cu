/* The gated delta rule, in chunks of 16 tokens counted from the sequence's start. One thread block
 * takes a few value heads of sequences, one after another. With S the state at the chunk's start,
 * and the terms of delta_chunk.cuh:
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
 * Free:    the number of feeders, and which heads a block takes.
 * Test:    tests/same/test_recurrent.py */
#include "backend/cuda/recurrent/delta_feeder.cuh"
#include "backend/cuda/recurrent/delta_keeper.cuh"

/* Each takes a chunk in each round. A chunk takes a feeder about seven times as long as it takes
 * the keepers, but only two rounds of three fit in 99 KB of shared memory. */
constexpr int MOST_FEEDERS = 7, FEW_FEEDERS = 3;
constexpr int PREFETCHED_HEADS = 2;

/* A block's heads. Their chunks are numbered on from one head to the next. */
struct itinerary {
    head_walk walks[WARP];
    int end_chunks[WARP];

    /* By one warp, so that the loads of all the heads are in flight together. */
    __device__ void fill(const isb_cuda_batch &batch, const isb_delta &delta, int n_blocks)
    {
        int lane = threadIdx.x, index = blockIdx.x + lane * n_blocks;
        head_walk walk = {};
        if (index < batch.n_seqs * delta.n_value_heads)
            walk = head_walk::of(sequence(batch, delta.state, index / delta.n_value_heads),
                                 index % delta.n_value_heads);
        int end = ISB_CEIL_DIV(walk.n_tokens, CHUNK);
#pragma unroll
        for (int stride = 1; stride < WARP; stride *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, end, stride);
            end += lane >= stride ? earlier : 0;
        }
        walks[lane] = walk;
        end_chunks[lane] = end;
    }

    __device__ int count_chunks() const
    {
        return end_chunks[WARP - 1];
    }
};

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

template <int FEEDERS>
__device__ static void feed(const isb_delta &delta, const itinerary &heads, chunk *chunks)
{
    int feeder = threadIdx.x / WARP - KEEPERS, at = 0;
    prefetch_pending(delta, heads.walks[feeder]);
    wait_for_earlier_kernels();
    for (int index = feeder; index - feeder < heads.count_chunks(); index += FEEDERS) {
        if (index >= heads.count_chunks())
            return meet();
        while (heads.end_chunks[at] <= index)
            at++;
        const head_walk &walk = heads.walks[at];
        chunk &own = chunks[index % (2 * FEEDERS)];
        prepare_chunk(delta, walk, (index - (at ? heads.end_chunks[at - 1] : 0)) * CHUNK, own);
        meet();
        /* By now every warp has read what it needs of the head's pending tokens. */
        if (walk.slot && index + 1 == heads.end_chunks[at])
            keep_pending(walk, own);
    }
}

template <int FEEDERS>
__device__ static void keep(const isb_delta &delta, const itinerary &heads, const chunk *chunks)
{
    for (int at = 1; at < PREFETCHED_HEADS; at++)
        prefetch_state(heads.walks[at]);
    for (int at = 0, index = 0; index < heads.count_chunks(); at++) {
        if (at + PREFETCHED_HEADS < WARP)
            prefetch_state(heads.walks[at + PREFETCHED_HEADS]);
        if (heads.walks[at].n_tokens == 0)
            continue;
        keeper own = {delta, heads.walks[at]};
        own.load();
        wait_for_earlier_kernels();
        for (int token = 0; index < heads.end_chunks[at]; index++, token += CHUNK) {
            if (index % FEEDERS == 0)
                meet();
            own.take(chunks[index % (2 * FEEDERS)], token);
        }
        own.store();
    }
}

/* The blocks from `n_blocks` on clear the padding. */
template <int FEEDERS>
static __global__ void __launch_bounds__((KEEPERS + FEEDERS) * WARP, 1)
    revise_heads(isb_cuda_batch batch, isb_delta delta, int n_blocks)
{
    extern __shared__ chunk chunks[];
    __shared__ itinerary heads;
    let_next_kernel_start();
    wait_for_batch(batch);
    int beyond = int(blockIdx.x) - n_blocks;
    if (beyond >= 0)
        return clear_padding(batch, delta, beyond * blockDim.x + threadIdx.x);
    if (threadIdx.x < WARP)
        heads.fill(batch, delta, n_blocks);
    __syncthreads();
    if (threadIdx.x / WARP < KEEPERS)
        keep<FEEDERS>(delta, heads, chunks);
    else
        feed<FEEDERS>(delta, heads, chunks);
}

constexpr int count_shared_bytes(int n_feeders)
{
    return 2 * n_feeders * sizeof(chunk);
}

template <int FEEDERS>
static cudaError_t launch_heads(const isb_queue *queue, const isb_cuda_batch &batch,
                                const isb_delta &delta)
{
    constexpr int THREADS = (KEEPERS + FEEDERS) * WARP;
    int n_heads = batch.n_seqs * delta.n_value_heads;
    int n_resident = queue->n_multiprocessors;
    int n_blocks = ISB_CEIL_DIV(n_heads, WARP * n_resident) * ISB_MIN(n_heads, n_resident);
    /* A step's padding may be left as it is. */
    int n_clearing = batch.is_step ? 0 : ISB_CEIL_DIV(batch.n_rows, THREADS);
    cudaError_t error = allow_shared_bytes(revise_heads<FEEDERS>, count_shared_bytes(FEEDERS));
    if (error != cudaSuccess)
        return error;
    return launch(queue, revise_heads<FEEDERS>,
                  {dim3(n_blocks + n_clearing), THREADS, count_shared_bytes(FEEDERS)}, batch, delta,
                  n_blocks);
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

/* With one feeder a block fits beside a GEMM's, and so starts early. That suits a few tokens. */
extern "C" cudaError_t isb_launch_delta(const isb_queue *queue, const isb_cuda_batch *batch,
                                        const isb_delta *delta)
{
    static_assert(count_shared_bytes(FEW_FEEDERS) + sizeof(itinerary) <= 99 * 1024);
    if (batch->n_rows <= 8 * batch->n_seqs &&
        batch->n_seqs * delta->n_value_heads <= queue->n_multiprocessors)
        return launch_heads<1>(queue, *batch, *delta);
    return count_shared_bytes(MOST_FEEDERS) + int(sizeof(itinerary)) <= queue->max_shared_bytes
               ? launch_heads<MOST_FEEDERS>(queue, *batch, *delta)
               : launch_heads<FEW_FEEDERS>(queue, *batch, *delta);
}
