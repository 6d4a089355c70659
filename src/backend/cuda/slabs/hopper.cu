/* The plain and the grouped product (GEMM) with quantised matrices, for sm_90a. Its order is in
 * product/epilogue.cuh.
 *
 * Each block is persistent. One warp streams slabs into a ring through the copy engine (TMA), and
 * never waits for the kernel before. The inputs have a ring of their own. Teams widen the weights
 * in registers, and multiply: see team_chains.cuh. Plain products of a few rows go to relay/.
 *
 * All the encodings share a kernel, which chooses its inner loop for each tile. */
#include "backend/cuda/product/gather.cuh"
#include "backend/cuda/slabs/epilogue.cuh"
#include "backend/cuda/slabs/team_chains.cuh"

/* A narrow tile of few rows waits for its chain. Loading further ahead only delays the small
 * kernels before it. */
constexpr int NARROW_RINGS_BYTES = 120 << 10;
constexpr int MAX_SLAB_STAGES = 32;
constexpr int MAX_INPUT_STAGES = OPENED_TOGETHER;

template <typename Tiling> using tile_list = directory<Tiling::rows>;

/* The copy engine is slow beyond a tensor's edge, so a dense product's last band is moved up to end
 * with the input. These first rows of it belong to the band above. */
template <typename Tiling> __device__ int count_borrowed(const slab_problem &p, group_tile tile)
{
    return p.product.is_dense && tile.first_member > 0 ? Tiling::rows - tile.n_rows : 0;
}

template <typename Tiling>
__device__ void stream_slabs(const slab_problem &p, const tile_list<Tiling> &tiles, ring_cursor at)
{
    int lane = threadIdx.x % WARP;
    int n_chunks = count_chunks(p.product.groups.first_matrix.shape);
    throttle requests = {at, max(IN_FLIGHT_BYTES / at.stage_bytes, 2)};
    for (int index = blockIdx.x; index < tiles.count_tiles(); index += gridDim.x) {
        const char *panel =
            find_panel(p.product, tiles.locate(index), lane / Tiling::chunks, p.chunk_bytes);
        for (int first = 0; first < n_chunks; first += Tiling::chunks, at.advance()) {
            if constexpr (Tiling::rows <= 64)
                requests.wait();
            barrier_wait(at.emptied(), at.parity ^ 1);
            if (lane == 0)
                barrier_arrive_expecting(at.filled(), at.stage_bytes);
            int chunk = min(first + lane % Tiling::chunks, n_chunks - 1);
            if (lane * p.chunk_bytes < at.stage_bytes)
                copy_bytes(at.start() + lane * p.chunk_bytes, panel + chunk * p.chunk_bytes,
                           p.chunk_bytes, at.filled(), p.weight_policy);
            __syncwarp();
        }
    }
}

template <typename Tiling>
__device__ void load_inputs(const slab_problem &p, const tile_list<Tiling> &tiles, ring_cursor at)
{
    for (int index = blockIdx.x; index < tiles.count_tiles(); index += gridDim.x) {
        group_tile tile = tiles.locate(index);
        int row = tile.first_member - count_borrowed<Tiling>(p, tile);
        wait_for_earlier_kernels();
        for (int k = 0; k < count_input_tiles<Tiling>(p); k += Tiling::depth, at.advance()) {
            barrier_wait(at.emptied(), at.parity ^ 1);
            barrier_arrive_expecting(at.filled(), at.stage_bytes);
            copy_box(at.start(), &p.inputs, row, 0, k, at.filled(), EVICT_NORMAL);
        }
    }
}

template <typename Tiling>
__device__ __forceinline__ void multiply_tiles(const slab_problem &p,
                                               const tile_list<Tiling> &tiles, ring_cursor weights,
                                               ring_cursor inputs)
{
    constexpr int pass_rows = Tiling::turned_rows;
    __shared__ turned_sums<pass_rows, Tiling::slabs>
        all_turned[Tiling::count_abreast(Tiling::max_teams)];
    const isb_grouped_product &groups = p.product.groups;
    int n_tiles = uniform(tiles.count_tiles());
    for (int index = blockIdx.x; index < n_tiles; index += gridDim.x) {
        group_tile tile = tiles.locate(index);
        /* A busy memory is slow to answer, so this is fetched early. */
        int member = Tiling::is_widest ? 0 : find_member(groups, tile, threadIdx.x % WARPGROUP);
        float sums[1][Tiling::rows / 2] = {};
        if constexpr (Tiling::relays) {
            if (!relay_chains<Tiling>(sums[0], p, weights, inputs))
                break;
        } else {
            choose_encoding(groups.first_matrix.shape.encoding, [&](auto chosen) {
                ring_feed feed = {weights, inputs};
                if constexpr (Tiling::by_warps)
                    run_warp_chains<chosen.value, Tiling>(
                        sums, feed, count_input_tiles<Tiling>(p) / Tiling::tiles,
                        Tiling::rows * TILE_ROW_BYTES);
                else
                    run_chains<chosen.value, Tiling>(sums[0], p, weights, inputs);
            });
        }

        wait_for_earlier_kernels();
        int thread = fresh_thread_index(), team = Tiling::relays ? 0 : thread / WARPGROUP;
        thread %= WARPGROUP;
        auto &turned = all_turned[team];
        int n_borrowed = count_borrowed<Tiling>(p, tile);
        for (int pass = n_borrowed / pass_rows; pass * pass_rows < n_borrowed + tile.n_rows;
             pass++) {
            meet_at<WARPGROUP>(1 + team);
            turned.template take<Tiling::slabs>(sums[0], pass, thread / WARP * Tiling::slabs,
                                                thread % WARP);
            int row = pass * pass_rows + thread - n_borrowed;
            if (p.product.is_dense && thread < pass_rows)
                turned.members[thread] = row < 0 ? -1 : find_member(groups, tile, row);
            if (!p.product.is_dense && thread / pass_rows == pass)
                turned.members[thread % pass_rows] = member;
            meet_at<WARPGROUP>(1 + team);
            turned.template finish<WARPGROUP>(p.product, tile.panel + team * Tiling::slabs, thread);
        }
    }
    /* The next kernel counts on this, even if there was no tile. */
    wait_for_earlier_kernels();
}

template <typename Tiling>
static __global__ void __launch_bounds__((Tiling::max_teams + 1) * WARPGROUP, 1)
    multiply_slabs(const __grid_constant__ slab_problem p)
{
    extern __shared__ char rings[];
    __shared__ uint64_t barriers[2 * (MAX_INPUT_STAGES + MAX_SLAB_STAGES)];
    __shared__ tile_list<Tiling> tiles;
    int loader = uniform(threadIdx.x / WARP) - 4 * p.n_teams; /* counts warps */
    int n_abreast = Tiling::count_abreast(p.n_teams), n_panels = n_abreast * Tiling::slabs;
    ring_cursor inputs = {uint32_t(uniform(ISB_ROUND_UP(shared_address(rings), STAGE_ALIGNMENT))),
                          uint32_t(uniform(shared_address(barriers))),
                          Tiling::depth * p.loaded_rows * TILE_ROW_BYTES, Tiling::input_stages};
    ring_cursor weights = {inputs.ring + inputs.n_stages * inputs.stage_bytes,
                           inputs.barriers + 16 * MAX_INPUT_STAGES,
                           n_panels * Tiling::chunks * p.chunk_bytes, p.n_weight_stages};
    if (loader == 1)
        inputs.open(p.product.is_dense ? 1 : GATHERERS, 4 * n_abreast);
    if (loader == 2)
        weights.open(1, 4 * n_abreast);
    if (threadIdx.x == p.n_teams * WARPGROUP && p.product.is_dense)
        prefetch_map(&p.inputs);
    tiles.fill(p.product.groups, n_panels);

    if (loader < 0) {
        if constexpr (Tiling::is_widest)
            grow_registers<232>();
        multiply_tiles<Tiling>(p, tiles, weights, inputs);
    } else {
        if constexpr (Tiling::is_widest)
            shrink_registers<40>();
        if (loader == GATHERERS / WARP)
            stream_slabs<Tiling>(p, tiles, weights);
        else if (threadIdx.x == p.n_teams * WARPGROUP && p.product.is_dense)
            load_inputs<Tiling>(p, tiles, inputs);
        else if constexpr (!Tiling::is_widest)
            if (loader < GATHERERS / WARP && !p.product.is_dense)
                gather_inputs<Tiling>(p.product.groups, tiles, inputs, p.loaded_rows,
                                      count_input_tiles<Tiling>(p));
    }
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_slab_product *product,
                                int n_teams)
{
    const isb_grouped_product &groups = product->groups;
    const isb_matrix_shape &shape = groups.first_matrix.shape;
    int n_panels = Tiling::count_abreast(n_teams) * Tiling::slabs;
    constexpr int most_input_bytes =
        Tiling::input_stages * Tiling::depth * Tiling::rows * TILE_ROW_BYTES;
    constexpr int most_team_bytes =
        Tiling::slabs * Tiling::chunks * PANEL_SLABS * form_of(ISB_ENCODING_Q8_0).bytes();
    /* Each team of a relay holds a stage, and other teams need two. */
    static_assert(most_input_bytes +
                      (Tiling::relays ? 1 : 2) * Tiling::max_teams * most_team_bytes <=
                  Tiling::rings_bytes);
    slab_problem p = {};
    p.product = *product;
    p.n_teams = n_teams;
    p.loaded_rows = ISB_MIN(ISB_ROUND_UP(groups.n_rows, 8), Tiling::rows);
    p.chunk_bytes = PANEL_SLABS * form_of(shape.encoding).bytes();
    p.weight_policy = groups.n_rows <= Tiling::rows ? EVICT_FIRST : EVICT_NORMAL;
    int n_bytes = Tiling::rows == 8 && n_panels <= 4 ? NARROW_RINGS_BYTES : Tiling::rings_bytes;
    int input_bytes = Tiling::input_stages * Tiling::depth * p.loaded_rows * TILE_ROW_BYTES;
    int stage_bytes = n_panels * Tiling::chunks * p.chunk_bytes;
    p.n_weight_stages = ISB_MIN((n_bytes - input_bytes) / stage_bytes, MAX_SLAB_STAGES);

    const isb_places &input = groups.projection.input;
    if (product->is_dense &&
        !map_inputs(queue, &p.inputs, input.data, input.row_stride, groups.n_rows, shape.n_inputs,
                    p.loaded_rows, Tiling::depth))
        return cudaErrorInvalidValue;
    cudaError_t error =
        allow_shared_bytes(multiply_slabs<Tiling>, Tiling::rings_bytes + STAGE_ALIGNMENT);
    if (error != cudaSuccess)
        return error;
    int n_tiles = bound_tiles(groups, Tiling::rows, n_panels);
    int n_blocks = ISB_MIN(n_tiles, queue->n_multiprocessors);
    /* Use the fewest blocks that finish in as many rounds. The next kernel can then start early on
     * the multiprocessors that are left. */
    if (product->is_dense && Tiling::rows <= 32)
        n_blocks = ISB_CEIL_DIV(n_tiles, ISB_CEIL_DIV(n_tiles, n_blocks));
    return launch(queue, multiply_slabs<Tiling>,
                  {dim3(n_blocks), (n_teams + 1) * WARPGROUP, n_bytes + STAGE_ALIGNMENT}, p);
}

struct slab_candidate {
    int rows, team_panels, max_teams;
    bool relays;
    cudaError_t (*launch)(const isb_queue *, const isb_slab_product *, int n_teams);
    int step_nanoseconds, more_per_team; /* on Hopper with Q4_0; only their ratios count */

    template <typename Tiling> static constexpr slab_candidate of(int nanoseconds, int more)
    {
        return {
            Tiling::rows, Tiling::slabs, Tiling::max_teams, Tiling::relays, launch_tiled<Tiling>,
            nanoseconds,  more};
    }

    /* In nanoseconds, were the memory no limit; or the most, if it cannot take the product. */
    int64_t estimate(const isb_queue *queue, const isb_slab_product &job, int n_teams) const
    {
        const isb_grouped_product &product = job.groups;
        int64_t n_tiles = int64_t(expect_bands(product, rows)) *
                          ISB_CEIL_DIV(count_panels(product), (relays ? 1 : n_teams) * team_panels);
        bool is_rigid = relays || rows == 256;
        if (is_rigid && (!job.is_dense || n_teams < max_teams))
            return INT64_MAX;
        /* A relay runs one tile, and each team needs a stage of it. */
        if (relays && (n_tiles > queue->n_multiprocessors ||
                       count_chunks(product.first_matrix.shape) <= 2 * (n_teams - 1)))
            return INT64_MAX;
        int n_steps = product.first_matrix.shape.n_inputs / 16;
        int epilogue = 800 + 12 * rows;
        return ISB_CEIL_DIV(n_tiles, queue->n_multiprocessors) *
               (n_steps * (step_nanoseconds + more_per_team * (n_teams - 1)) + epilogue);
    }
};

static const slab_candidate candidates[] = {
    slab_candidate::of<slab_tiling<8, 2, true>>(23, 10),
    slab_candidate::of<slab_tiling<8, 4>>(34, 18),
    slab_candidate::of<slab_tiling<32, 2, true>>(27, 16),
    slab_candidate::of<slab_tiling<32, 4>>(41, 23),
    slab_candidate::of<slab_tiling<64, 4>>(45, 28),
    slab_candidate::of<slab_tiling<128, 2>>(57, 40),
    slab_candidate::of<slab_tiling<256, 2>>(157, 0),
    slab_candidate::of<slab_tiling<32, 3, true, true>>(19, 0),
    slab_candidate::of<slab_tiling<32, 3, false, true>>(28, 0),
    slab_candidate::of<slab_tiling<64, 3, true, true>>(27, 0),
    slab_candidate::of<slab_tiling<64, 3, false, true>>(42, 0),
};

extern "C" cudaError_t isb_launch_hopper_slabs(const isb_queue *queue,
                                               const isb_slab_product *product)
{
    if (!has_epilogue(*product))
        return cudaErrorNotSupported;
    const slab_candidate *best = candidates;
    int best_teams = 1;
    int64_t least = INT64_MAX;
    for (const slab_candidate &other : candidates) {
        for (int n_teams = 1; n_teams <= other.max_teams; n_teams++) {
            int64_t estimate = other.estimate(queue, *product, n_teams);
            if (estimate < least)
                best = &other, best_teams = n_teams, least = estimate;
        }
    }
    return best->launch(queue, product, best_teams);
}
