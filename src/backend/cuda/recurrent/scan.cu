/* The selective scan, for prefill and decode alike: one thread block for each head of each
 * sequence. Its arithmetic is in scan_chunk.cuh. The two schedules here run the same steps, and so
 * give the same bits. */
#include "backend/cuda/recurrent/scan_feeder.cuh"
#include "backend/cuda/recurrent/scan_keeper.cuh"

constexpr int MAX_HEAD_WIDTH = 128;
constexpr int MAX_SHARED_BYTES = 110 << 10;
constexpr int STATIC_BYTES = 8 << 10;
/* As many as have registers enough. Those that no other part takes are mixers. */
constexpr int PIPELINED_THREADS = 12 * WARP;
constexpr int LOADING_THREADS = 3 * WARP;
constexpr int MAX_PIPELINED_WIDTH = 80; /* which leaves three mixers */
constexpr int MOST_REGISTERS = 168;
/* Enough for a token that ends no chunk. A large batch then has twice the blocks at work, which is
 * worth the spills of one token in 32. */
constexpr int DECODING_REGISTERS = 96;
constexpr int COMPACT_STAGES = 2;
constexpr int PIPELINED_STAGES = 4;

extern __shared__ __align__(16) char stages[];
static __shared__ factors chunk_factors[PIPELINED_STAGES];
static __shared__ m_tile m[2];

/* The same warps feed and keep. Small blocks, many to a multiprocessor, suit many short runs. */
template <int STATE_WIDTH, bool ADVANCES> __device__ static void run_compact(const head_walk &walk)
{
    auto stage = [&](int chunk) {
        return stages + chunk % COMPACT_STAGES * stage_bytes(walk.scan);
    };
    feeder<STATE_WIDTH> feed = {walk, int(threadIdx.x), int(blockDim.x)};
    bool finds_factors = threadIdx.x >= blockDim.x - WARP;
    if (finds_factors)
        feed.load_pending_step();
    feed.load_pending(shared_address(stage(0)));
    keeper<STATE_WIDTH, ADVANCES> keep = {walk};
    finisher own = {walk, int(threadIdx.x / WARP)};
    keep.load_state();
    wait_for_earlier_kernels();
    uint32_t dt = finds_factors ? feed.load_dt(0) : 0;
    feed.load(0, shared_address(stage(0)));

    int n_chunks = ADVANCES ? ISB_CEIL_DIV(walk.n_tokens(), CHUNK) : 1;
    for (int chunk = 0; chunk < n_chunks; chunk++) {
        if (finds_factors) {
            feed.find_factors(chunk, dt, chunk_factors[chunk % 2]);
            dt = ADVANCES ? feed.load_dt(chunk + 1) : 0;
        }
        wait_for_copies<0>();
        __syncthreads();
        if (ADVANCES)
            feed.load(chunk + 1, shared_address(stage(chunk + 1)));
        feed.mix(chunk, shared_address(stage(chunk)), chunk_factors[chunk % 2], m[0]);
        keep.begin(chunk, shared_address(stage(chunk)), chunk_factors[chunk % 2], own);
        __syncthreads();
        own.finish<!ADVANCES>(chunk, m[0]);
    }
    keep.store_state();
    feed.store_pending(stage(walk.n_tokens() / CHUNK));
}

/* A long run is a chain of chunks, so the keepers do only what needs the state. Loaders run two
 * chunks ahead of them and a warp of factors one; mixers find M, and finish the chunk before. */
template <int STATE_WIDTH> __device__ static void run_pipelined(const head_walk &walk)
{
    auto stage = [&](unsigned chunk) {
        return stages + chunk % PIPELINED_STAGES * stage_bytes(walk.scan);
    };
    auto factors_of = [](unsigned chunk) -> factors & {
        return chunk_factors[chunk % PIPELINED_STAGES];
    };
    int n_chunks = ISB_CEIL_DIV(walk.n_tokens(), CHUNK);
    int n_bands = walk.scan.head_width / 16, warp = threadIdx.x / WARP;
    auto sums_of = [&](unsigned chunk, int band) -> band_sums & {
        char *first = stages + PIPELINED_STAGES * stage_bytes(walk.scan);
        return reinterpret_cast<band_sums *>(first)[2 * band + chunk % 2];
    };
    int n_mixers = (PIPELINED_THREADS - LOADING_THREADS) / WARP - 1 - n_bands;
    int thread = threadIdx.x - n_bands * WARP;
    wait_for_earlier_kernels();

    if (warp < n_bands) {
        keeper<STATE_WIDTH, true> keep = {walk};
        finisher own = {walk, warp};
        keep.load_state();
        meet();
        for (int chunk = 0; chunk < n_chunks; chunk++) {
            keep.begin(chunk, shared_address(stage(chunk)), factors_of(chunk), own);
            own.give(sums_of(chunk, warp));
            meet();
        }
        keep.store_state();
    } else if (warp < n_bands + n_mixers) {
        feeder<STATE_WIDTH> feed = {walk, thread, n_mixers * WARP};
        finisher other = {walk};
        meet();
        for (int chunk = 0; chunk < n_chunks; chunk++) {
            feed.mix(chunk, shared_address(stage(chunk)), factors_of(chunk), m[chunk % 2]);
            meet();
            for (other.band = thread / WARP; other.band < n_bands; other.band += n_mixers) {
                other.load_x(shared_address(stage(chunk)) + stage_layout<STATE_WIDTH>::X_OFFSET);
                other.take(sums_of(chunk, other.band));
                other.finish(chunk, m[chunk % 2]);
            }
        }
    } else if (threadIdx.x < PIPELINED_THREADS - WARP) {
        feeder<STATE_WIDTH> feed = {walk, thread - n_mixers * WARP, LOADING_THREADS};
        feed.load_pending(shared_address(stage(0)));
        feed.load(0, shared_address(stage(0)));
        for (int chunk = 0; chunk <= n_chunks; chunk++) {
            feed.load(chunk + 1, shared_address(stage(chunk + 1)));
            wait_for_copies<1>();
            meet();
        }
        feed.store_pending(stage(walk.n_tokens() / CHUNK));
    } else {
        feeder<STATE_WIDTH> feed = {walk, thread % WARP, WARP};
        feed.load_pending_step();
        uint32_t dt = feed.load_dt(0);
        for (int chunk = 0; chunk < n_chunks; chunk++) {
            uint32_t next_dt = feed.load_dt(chunk + 1);
            feed.find_factors(chunk, dt, factors_of(chunk));
            meet();
            dt = next_dt;
        }
        meet();
    }
}

/* The blocks of one more sequence share out the rows, a warp to each. */
__device__ static void clear_padding(const isb_cuda_batch &batch, const isb_scan &scan)
{
    int64_t n_warps = int64_t(gridDim.x) * (blockDim.x / WARP);
    int64_t warp = int64_t(blockIdx.x) * (blockDim.x / WARP) + threadIdx.x / WARP;
    for (int64_t first = warp; first < batch.n_rows; first += WARP * n_warps) {
        int64_t row = first + threadIdx.x % WARP * n_warps;
        uint32_t padding =
            __ballot_sync(ALL_LANES, row < batch.n_rows && owner_of(batch, int(row)) < 0);
        for (; padding; padding &= padding - 1) {
            uint4 *to =
                reinterpret_cast<uint4 *>(row_of(scan.y, first + (__ffs(padding) - 1) * n_warps));
            for (int at = threadIdx.x % WARP; at < scan.n_heads * scan.head_width / 8; at += WARP)
                to[at] = {};
        }
    }
}

template <int STATE_WIDTH, bool PIPELINED, int REGISTERS = MOST_REGISTERS>
static __global__ void __maxnreg__(REGISTERS)
    scan_heads(const __grid_constant__ isb_cuda_batch batch, const __grid_constant__ isb_scan scan)
{
    let_next_kernel_start();
    if (blockIdx.y == batch.n_seqs) {
        wait_for_earlier_kernels();
        return clear_padding(batch, scan);
    }
    wait_for_batch(batch);
    head_walk walk = {scan, sequence(batch, scan.state, blockIdx.y), int(blockIdx.x)};
    if (walk.seq.length == 0)
        return wait_for_earlier_kernels();
    if (walk.seq.resumes)
        walk.status = walk.slot().status(walk.head);
    if constexpr (PIPELINED)
        run_pipelined<STATE_WIDTH>(walk);
    else if (walk.ends_a_chunk())
        run_compact<STATE_WIDTH, true>(walk);
    else
        run_compact<STATE_WIDTH, false>(walk);
}

extern "C" isb_status isb_cuda_measure_scan(const isb_device *device, const isb_scan *scan,
                                            size_t *slot_bytes, isb_error *err)
{
    if (scan->head_width % 16 != 0 || scan->head_width > MAX_HEAD_WIDTH ||
        (scan->state_width != 64 && scan->state_width != 128))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no scan kernel for heads of %d by %d: a head must be a multiple of "
                        "16 wide, up to %d, and its state 64 or 128",
                        device->id, scan->head_width, scan->state_width, int(MAX_HEAD_WIDTH));
    *slot_bytes = scan_slot{nullptr, *scan}.b_offset(scan->n_groups, 0);
    return ISB_OK;
}

template <int STATE_WIDTH>
static cudaError_t launch_width(const isb_queue *queue, const isb_cuda_batch *batch,
                                const isb_scan *scan)
{
    int n_bands = scan->head_width / 16;
    int room = ISB_MIN(MAX_SHARED_BYTES, queue->max_shared_bytes - STATIC_BYTES);
    int pipelined_bytes = PIPELINED_STAGES * stage_bytes(*scan) + 2 * n_bands * sizeof(band_sums);
    bool pipelined = batch->n_rows > PIPELINED_STAGES * CHUNK * batch->n_seqs &&
                     batch->n_seqs * scan->n_heads <= 2 * queue->n_multiprocessors &&
                     scan->head_width <= MAX_PIPELINED_WIDTH && pipelined_bytes <= room;
    bool decodes_many = batch->n_rows <= batch->n_seqs &&
                        batch->n_seqs * scan->n_heads > 4 * queue->n_multiprocessors;
    auto kernel = pipelined      ? scan_heads<STATE_WIDTH, true>
                  : decodes_many ? scan_heads<STATE_WIDTH, false, DECODING_REGISTERS>
                                 : scan_heads<STATE_WIDTH, false>;
    cudaError_t error = allow_shared_bytes(kernel, room);
    if (error != cudaSuccess)
        return error;
    /* One token needs one stage, and a step's padding need not be cleared. The next product then
     * has room to start. */
    launch_shape shape = {dim3(scan->n_heads, batch->n_seqs + !batch->is_step), n_bands * WARP,
                          (batch->decodes ? 1 : COMPACT_STAGES) * stage_bytes(*scan)};
    if (pipelined)
        shape = {shape.grid, PIPELINED_THREADS, pipelined_bytes};
    return launch(queue, kernel, shape, *batch, *scan);
}

extern "C" cudaError_t isb_launch_scan(const isb_queue *queue, const isb_cuda_batch *batch,
                                       const isb_scan *scan)
{
    return (scan->state_width == 64 ? launch_width<64> : launch_width<128>)(queue, batch, scan);
}
