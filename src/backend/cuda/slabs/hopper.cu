/* The plain and the grouped product (GEMM) with quantised matrices, for sm_90a. Its order is in
 * product/epilogue.cuh.
 *
 * Each block is persistent. One warp streams slabs into a ring through the copy engine (TMA), and
 * never waits for the kernel before. The inputs have a ring of their own. Each team widens its
 * weights in registers, while the tensor cores multiply those that it widened before.
 *
 * All the encodings share a kernel, which chooses its inner loop for each tile. */
#include "backend/cuda/product/gather.cuh"
#include "backend/cuda/slabs/epilogue.cuh"
#include "backend/cuda/slabs/warp_chains.cuh"

constexpr int RINGS_BYTES = 198 << 10;
/* A narrow tile of few rows waits for its chain. Loading further ahead only delays the small
 * kernels before it, and leaves no room for a scan. */
constexpr int NARROW_RINGS_BYTES = 120 << 10;
constexpr int MAX_SLAB_STAGES = 32;
constexpr int MAX_INPUT_STAGES = 6;

/* A team takes 64 outputs. A THIN one takes 32, and leaves half of each step empty. No chain is
 * ever split, so that is how a matrix with few outputs gets a warp on every scheduler. */
template <int ROWS, int MAX_TEAMS, bool THIN = false> struct slab_tiling {
    /* With 8 rows, mma.sync is faster than wgmma. */
    static constexpr bool by_warps = ROWS == 8;
    static constexpr int rows = ROWS;
    static constexpr int max_teams = MAX_TEAMS;
    static constexpr int slabs = THIN ? 1 : 2; /* of a warp; and a team has as many panels */
    static constexpr int chunks = THIN || ROWS == 8 ? 2 : 1; /* in a stage of weights */
    static constexpr int tiles = chunks * CHUNK_INPUTS / ISB_TILE_INPUTS;
    static constexpr bool is_widest = ROWS == 256;      /* it cannot gather */
    static constexpr int depth = is_widest ? 1 : tiles; /* tiles in a stage of inputs */
    static constexpr int input_stages = ROWS >= 128 ? 4 : MAX_INPUT_STAGES;
    static constexpr int turned_rows = ISB_MIN(ROWS, MAX_TEAMS > 2 ? 16 : 32);
};

struct slab_problem {
    CUtensorMap inputs; /* of a dense product */
    isb_slab_product product;
    int n_teams;
    int loaded_rows; /* room for this many in a stage; the sums of rows not loaded are dropped */
    int chunk_bytes; /* of a panel */
    int n_weight_stages;
    uint64_t weight_policy;
};

template <typename Tiling> using tile_list = directory<Tiling::rows>;

/* With those that fill the last stage: inputs that are zeros, times the last chunk again. */
template <typename Tiling> __device__ int count_input_tiles(const slab_problem &p)
{
    int n_chunks = count_chunks(p.product.groups.first_matrix.shape);
    return ISB_CEIL_DIV(n_chunks, Tiling::chunks) * Tiling::tiles;
}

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
    for (int index = blockIdx.x; index < tiles.count_tiles(); index += gridDim.x) {
        const char *panel =
            find_panel(p.product, tiles.locate(index), lane / Tiling::chunks, p.chunk_bytes);
        for (int first = 0; first < n_chunks; first += Tiling::chunks, at.advance()) {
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

/* A load from shared memory may still be waiting when a later arrival at a barrier has counted, and
 * the copy engine would then overwrite what it is to read. So both inner loops give a stage back
 * only once they have multiplied all that they loaded from it. */

/* For run_warp_chains. */
struct ring_feed {
    ring_cursor &weights, &inputs;
    uint32_t finished[2] = {};

    __device__ slab_stage take(bool real) const
    {
        if (real)
            barrier_wait_both(weights.filled(), weights.parity, inputs.filled(), inputs.parity);
        return {inputs.start(), weights.start()};
    }
    __device__ void advance()
    {
        finished[0] = weights.emptied();
        finished[1] = inputs.emptied();
        weights.advance();
        inputs.advance();
    }
    __device__ void release() const
    {
        warp_arrive(finished[0]);
        warp_arrive(finished[1]);
    }
};

/* Gives a thread its operands, a tile of 64 inputs at a time. */
template <isb_encoding ENCODING, typename Tiling> struct widener {
    static constexpr int slab_bytes = form_of(ENCODING).bytes();
    lane_weights<ENCODING> own[2]; /* a stage: two slabs of one chunk, or one of each of two */
    static_assert(Tiling::chunks * Tiling::slabs == 2);
    int lane, offset;

    __device__ widener()
    {
        int thread = fresh_thread_index();
        lane = thread % WARP;
        offset = count_earlier_slabs<Tiling>(thread) * slab_bytes;
    }

    /* `tile` counts in the stage. If that is not `real`, the operands are garbage. */
    __device__ __forceinline__ void widen(uint32_t (&operands)[16], const ring_cursor &at, int tile,
                                          bool real = true)
    {
        if (tile == 0 && real)
            barrier_wait(at.filled(), at.parity);
        if (tile == 0) {
            const char *stage = in_shared(at.start() + offset);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int chunk = i / Tiling::slabs;
                own[i].load(stage + (chunk * PANEL_SLABS + i % Tiling::slabs) * slab_bytes, lane);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int step = i / 2, half = i % 2;
            uint2 pairs =
                half < Tiling::slabs ? own[tile / 2 + half].widen(tile % 2 * 4 + step) : uint2{};
            operands[4 * step + half] = pairs.x;
            operands[4 * step + half + 2] = pairs.y;
        }
    }
};

/* The team widens a tile while the tensor cores multiply those before it. None is in flight where
 * the loop repeats, or the assembler would keep registers for every encoding at once. */
template <isb_encoding ENCODING, typename Tiling>
__device__ __forceinline__ void run_chains(float (&sums)[Tiling::rows / 2], const slab_problem &p,
                                           ring_cursor &weights, ring_cursor &inputs)
{
    uint32_t layer_bytes = p.loaded_rows * TILE_ROW_BYTES;
    int n_left = count_input_tiles<Tiling>(p);
    widener<ENCODING, Tiling> source;
    uint32_t operands[Tiling::tiles][16];
    source.widen(operands[0], weights, 0);
    /* If the loop could be skipped, the assembler would make each step wait for the last. */
    do {
        n_left -= Tiling::tiles;
#pragma unroll
        for (int tile = 0; tile < Tiling::tiles; tile++) {
            uint32_t earlier = inputs.emptied();
            if (tile > 0 && tile % Tiling::depth == 0)
                inputs.advance();
            if (tile % Tiling::depth == 0) {
                barrier_wait(inputs.filled(), inputs.parity);
                if (!Tiling::is_widest && !p.product.is_dense)
                    publish_copies();
            }
            uint64_t x = move_operand(describe_operand(0), inputs.start());
            pin(operands[tile]);
            warpgroup_begin(sums);
#pragma unroll
            for (int step = 0; step < 4; step++)
                warpgroup_multiply_add<false, false>(
                    sums, operands[tile] + 4 * step,
                    move_operand(x, tile % Tiling::depth * layer_bytes + step * 32));
            warpgroup_commit();
            if (tile + 1 == Tiling::tiles)
                warpgroup_wait<Tiling::tiles - 1>(sums);
            if (tile > 0 && tile % Tiling::depth == 0)
                warp_arrive(earlier);
            int next = (tile + 1) % Tiling::tiles;
            if (next == 0) {
                warp_arrive(weights.emptied());
                weights.advance();
            }
            source.widen(operands[next], weights, next, next > 0 || n_left > 0);
        }
        pin(operands[0]);
        warpgroup_wait<0>(sums);
        warp_arrive(inputs.emptied());
        inputs.advance();
    } while (n_left > 0);
}

template <typename Tiling>
__device__ __forceinline__ void multiply_tiles(const slab_problem &p,
                                               const tile_list<Tiling> &tiles, ring_cursor weights,
                                               ring_cursor inputs)
{
    constexpr int pass_rows = Tiling::turned_rows;
    __shared__ turned_sums<pass_rows, Tiling::slabs> all_turned[Tiling::max_teams];
    const isb_grouped_product &groups = p.product.groups;
    int n_tiles = uniform(tiles.count_tiles());
    for (int index = blockIdx.x; index < n_tiles; index += gridDim.x) {
        group_tile tile = tiles.locate(index);
        /* A busy memory is slow to answer, so this is fetched early. */
        int member = Tiling::is_widest ? 0 : find_member(groups, tile, threadIdx.x % WARPGROUP);
        float sums[1][Tiling::rows / 2] = {};
        choose_encoding(groups.first_matrix.shape.encoding, [&](auto chosen) {
            ring_feed feed = {weights, inputs};
            if constexpr (Tiling::by_warps)
                run_warp_chains<chosen.value, Tiling>(sums, feed,
                                                      count_input_tiles<Tiling>(p) / Tiling::tiles,
                                                      Tiling::rows * TILE_ROW_BYTES);
            else
                run_chains<chosen.value, Tiling>(sums[0], p, weights, inputs);
        });

        wait_for_earlier_kernels();
        int thread = fresh_thread_index(), team = thread / WARPGROUP;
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
    int n_panels = p.n_teams * Tiling::slabs;
    ring_cursor inputs = {uint32_t(uniform(ISB_ROUND_UP(shared_address(rings), STAGE_ALIGNMENT))),
                          uint32_t(uniform(shared_address(barriers))),
                          Tiling::depth * p.loaded_rows * TILE_ROW_BYTES, Tiling::input_stages};
    ring_cursor weights = {inputs.ring + inputs.n_stages * inputs.stage_bytes,
                           inputs.barriers + 16 * MAX_INPUT_STAGES,
                           n_panels * Tiling::chunks * p.chunk_bytes, p.n_weight_stages};
    if (loader == 1)
        inputs.open(p.product.is_dense ? 1 : GATHERERS, 4 * p.n_teams);
    if (loader == 2)
        weights.open(1, 4 * p.n_teams);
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
    int n_panels = n_teams * Tiling::slabs;
    slab_problem p = {};
    p.product = *product;
    p.n_teams = n_teams;
    p.loaded_rows = ISB_MIN(ISB_ROUND_UP(groups.n_rows, 8), Tiling::rows);
    p.chunk_bytes = PANEL_SLABS * form_of(shape.encoding).bytes();
    p.weight_policy = groups.n_rows <= Tiling::rows ? EVICT_FIRST : EVICT_NORMAL;
    int n_bytes = Tiling::rows == 8 && n_panels <= 4 ? NARROW_RINGS_BYTES : RINGS_BYTES;
    int input_bytes = Tiling::input_stages * Tiling::depth * p.loaded_rows * TILE_ROW_BYTES;
    int stage_bytes = n_panels * Tiling::chunks * p.chunk_bytes;
    p.n_weight_stages = ISB_MIN((n_bytes - input_bytes) / stage_bytes, MAX_SLAB_STAGES);

    const isb_places &input = groups.projection.input;
    if (product->is_dense &&
        !map_inputs(queue, &p.inputs, input.data, input.row_stride, groups.n_rows, shape.n_inputs,
                    p.loaded_rows, Tiling::depth))
        return cudaErrorInvalidValue;
    cudaError_t error = allow_shared_bytes(multiply_slabs<Tiling>, RINGS_BYTES + STAGE_ALIGNMENT);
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
    cudaError_t (*launch)(const isb_queue *, const isb_slab_product *, int n_teams);
    int step_nanoseconds, more_per_team; /* on an H100 with Q4_0 */

    template <typename Tiling> static constexpr slab_candidate of(int nanoseconds, int more)
    {
        return {Tiling::rows,         Tiling::slabs, Tiling::max_teams,
                launch_tiled<Tiling>, nanoseconds,   more};
    }

    /* In nanoseconds, were the memory no limit. */
    int64_t estimate(const isb_queue *queue, const isb_grouped_product &product, int n_teams) const
    {
        int64_t n_tiles = int64_t(expect_bands(product, rows)) *
                          ISB_CEIL_DIV(count_panels(product), n_teams * team_panels);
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
    slab_candidate::of<slab_tiling<64, 2>>(45, 29),
    slab_candidate::of<slab_tiling<128, 2>>(57, 40),
    slab_candidate::of<slab_tiling<256, 2>>(157, 0),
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
        bool is_widest = other.rows == 256;
        for (int n_teams = is_widest ? 2 : 1; n_teams <= other.max_teams; n_teams++) {
            int64_t estimate = other.estimate(queue, product->groups, n_teams);
            if (estimate < least && (product->is_dense || !is_widest))
                best = &other, best_teams = n_teams, least = estimate;
        }
    }
    return best->launch(queue, product, best_teams);
}
