/* The matrix product (GEMM) of up to 8 rows, for sm_90a, with bf16 or quantised weights. Its order
 * is in product/epilogue.cuh.
 *
 * No chain is ever split, and a warp that fetches or widens its weights as it goes runs one well
 * below the tensor cores' pace. So a team of warps shares a panel as in a relay: each runner takes
 * a leg into its registers, waits for the sums, runs its leg, and hands them on.
 *
 * Each block is persistent. One thread streams legs into a ring through the copy engine (TMA), and
 * never waits for the kernel before. */
#include "backend/cuda/relay/runner.cuh"

constexpr int MAX_RING_LEGS = 16;
constexpr int MOST_BYTES = 217 << 10; /* with the batons, all that a block may have */

/* Eight runners that widen have registers enough only if the loading team gives up its own. */
template <bool QUANTISED> struct relay_block {
    static constexpr int max_runners = QUANTISED ? MAX_RUNNERS : MAX_RUNNERS - 1;
    static constexpr int max_threads = max_runners * WARP + (QUANTISED ? WARPGROUP : WARP);
};

/* A leg that is not whole is filled up, for inputs that are zeros: with zeros, or with its first
 * chunk again. A tile at the edge takes the last panel again, and drops those sums. */
template <bool QUANTISED>
__device__ void copy_leg(const relay_problem &p, const ring_cursor &to, int panel, int leg)
{
    const isb_matrix &matrix = p.product.matrix;
    barrier_arrive_expecting(to.filled(), p.leg_bytes);
    panel = min(panel, (matrix.shape.n_rows - 1) / ISB_PANEL_ROWS);
    if constexpr (QUANTISED) {
        int chunk_bytes = p.leg_bytes / LEG_CHUNKS, n_chunks = count_chunks(matrix.shape);
        const char *from = static_cast<const char *>(matrix.data) +
                           int64_t(panel * n_chunks + leg * LEG_CHUNKS) * chunk_bytes;
        bool is_whole = (leg + 1) * LEG_CHUNKS <= n_chunks;
        copy_bytes(to.start(), from, is_whole ? p.leg_bytes : chunk_bytes, to.filled(),
                   EVICT_FIRST);
        if (!is_whole)
            copy_bytes(to.start() + chunk_bytes, from, chunk_bytes, to.filled(), EVICT_FIRST);
    } else {
        copy_box(to.start(), &p.weights, 0, panel, leg * LEG_TILES, to.filled(), EVICT_FIRST);
    }
}

/* Leg by leg, and within that panel by panel, so each runner takes every so many. */
template <bool QUANTISED>
__device__ void stream_legs(const relay_problem &p, ring_cursor at, int first_tile)
{
    throttle requests = {at, p.n_in_flight};
    for (int tile = first_tile; tile < p.n_tiles; tile += p.n_blocks) {
#pragma unroll 1
        for (int leg = 0; leg < p.n_legs; leg++) {
#pragma unroll 1
            for (int panel = 0; panel < p.n_panels; panel++, at.advance()) {
                requests.wait();
                barrier_wait(at.emptied(), at.parity ^ 1);
                copy_leg<QUANTISED>(p, at, tile * p.n_panels + panel, leg);
            }
        }
    }
}

template <bool QUANTISED>
static __global__ void __launch_bounds__(relay_block<QUANTISED>::max_threads, 1)
    relay(const __grid_constant__ relay_problem p)
{
    extern __shared__ char memory[];
    __shared__ uint64_t barriers[2 * MAX_RING_LEGS];
    __shared__ baton batons[MAX_RUNNERS];
    let_next_kernel_start();
    unsigned place = blockIdx.x * p.n_blocks, first_tile = place / gridDim.x;
    if (place + p.n_blocks < (first_tile + 1) * gridDim.x) {
        wait_for_earlier_kernels(); /* or the next block would take this multiprocessor */
        return;
    }
    int warp = uniform(threadIdx.x / WARP), n_runners = p.n_panels * p.team_size;
    int loader = QUANTISED ? MAX_RUNNERS : n_runners;
    ring_cursor ring = {uint32_t(uniform(ISB_ROUND_UP(shared_address(memory), STAGE_ALIGNMENT))),
                        uint32_t(uniform(shared_address(barriers))), p.leg_bytes, p.n_ring_legs};
    if (warp >= loader) {
        if constexpr (QUANTISED)
            shrink_registers<24>();
        else if (threadIdx.x % WARP == 0)
            prefetch_map(&p.weights);
        if (warp == loader)
            ring.open(1, 1);
        __syncwarp();
        meet();
        if (threadIdx.x == loader * WARP)
            stream_legs<QUANTISED>(p, ring, first_tile);
    } else {
        if constexpr (QUANTISED)
            grow_registers<240>();
        meet();
        char *inputs =
            memory + (ring.ring - shared_address(memory)) + ring.n_stages * ring.stage_bytes;
        ring.stage = warp;
        runner<QUANTISED>{p, ring, inputs, batons, warp}.run(first_tile);
    }
}

/* A short product on half of the multiprocessors leaves the rest to the next kernel, which then
 * starts loading early. Qwen3-0.6B decodes 15% faster for it. */
template <bool QUANTISED>
static bool spares_multiprocessors(const isb_queue *queue, const isb_matrix_shape &shape)
{
    return shape.n_inputs <= (QUANTISED ? 1024 : 4096) &&
           4 * shape.n_rows > 3 * ISB_PANEL_ROWS * queue->n_multiprocessors;
}

/* A kernel that starts early gets the multiprocessors that fall free first, and those may be
 * neighbours that share a path to the memory. A long product on few of them therefore puts idle
 * blocks between its own. On an H200, phi-4 decodes 8% faster for it. */
static bool spreads_out(const isb_queue *queue, int n_blocks, int64_t n_bytes)
{
    return n_bytes >= 90 << 20 && 100 * n_blocks <= 92 * queue->n_multiprocessors;
}

struct panel_box {
    static constexpr int panels = 1, sharers = 1, depth = LEG_TILES;
};

template <bool QUANTISED>
static cudaError_t launch_relay(const isb_queue *queue, const isb_product *product)
{
    using block = relay_block<QUANTISED>;
    const isb_matrix_shape &shape = product->matrix.shape;
    int n_all = ISB_CEIL_DIV(shape.n_rows, ISB_PANEL_ROWS);
    int n_rounds = ISB_CEIL_DIV(n_all, queue->n_multiprocessors * block::max_runners);
    relay_problem p = {};
    p.product = *product;
    p.n_legs = ISB_CEIL_DIV(shape.n_inputs, LEG_INPUTS);
    p.n_panels = ISB_MAX(ISB_CEIL_DIV(n_all, queue->n_multiprocessors * n_rounds),
                         1 + spares_multiprocessors<QUANTISED>(queue, shape));
    int most_in_team = QUANTISED ? MAX_RUNNERS : 4;
    p.team_size = ISB_MIN(ISB_MIN(block::max_runners / p.n_panels, most_in_team), p.n_legs);
    if (product->norm.weight)
        p.n_panels = ISB_MAX(p.n_panels, ISB_CEIL_DIV(NORMING_WARPS, p.team_size));
    p.n_tiles = ISB_CEIL_DIV(n_all, p.n_panels);
    p.leg_bytes = QUANTISED ? LEG_CHUNKS * PANEL_SLABS * form_of(shape.encoding).bytes()
                            : LEG_TILES * 2 * TILE_VALUES;

    /* A stage of the ring always serves the same runner. */
    int n_runners = p.n_panels * p.team_size;
    int input_bytes =
        product->norm.weight ? 2 * MOST_NORMED : 2 * n_runners * product->n_rows * INPUT_ROW_BYTES;
    int n_fitting =
        ISB_MIN((MOST_BYTES - STAGE_ALIGNMENT - input_bytes) / p.leg_bytes, MAX_RING_LEGS);
    p.n_ring_legs = n_fitting / n_runners * n_runners;
    p.n_in_flight = IN_FLIGHT_BYTES / p.leg_bytes;
    if (!QUANTISED && !map_weights<panel_box>(queue, &p.weights, product->matrix.data, n_all,
                                              shape.n_inputs / ISB_TILE_INPUTS))
        return cudaErrorInvalidValue;

    cudaError_t error = allow_shared_bytes(relay<QUANTISED>, MOST_BYTES);
    if (error != cudaSuccess)
        return error;
    /* Use the fewest blocks that finish in as many rounds. The next kernel can then start early on
     * the multiprocessors that are left. */
    p.n_blocks = ISB_CEIL_DIV(p.n_tiles, ISB_CEIL_DIV(p.n_tiles, queue->n_multiprocessors));
    bool spreads = spreads_out(queue, p.n_blocks, int64_t(n_all) * p.n_legs * p.leg_bytes);
    return launch(queue, relay<QUANTISED>,
                  {dim3(spreads ? queue->n_multiprocessors : p.n_blocks),
                   QUANTISED ? block::max_threads : (n_runners + 1) * WARP,
                   STAGE_ALIGNMENT + p.n_ring_legs * p.leg_bytes + input_bytes},
                  p);
}

extern "C" bool isb_relay_norms(const isb_queue *queue, const isb_product *product)
{
    return queue->hopper && product->n_rows == 1 && product->matrix.shape.n_inputs <= MOST_NORMED;
}

extern "C" cudaError_t isb_launch_relay(const isb_queue *queue, const isb_product *product)
{
    if (!product_forms::has(product->epilogue, product->matrix.shape))
        return cudaErrorNotSupported;
    return isb_is_quantised(product->matrix.shape.encoding) ? launch_relay<true>(queue, product)
                                                            : launch_relay<false>(queue, product);
}
