/* The tilings of hopper.cu, and the inner loops in which its teams widen and multiply. */
#ifndef ISB_BACKEND_CUDA_SLABS_TEAM_CHAINS_CUH
#define ISB_BACKEND_CUDA_SLABS_TEAM_CHAINS_CUH

#include "backend/cuda/product/ring.cuh"
#include "backend/cuda/slabs/warp_chains.cuh"

/* A team takes 64 outputs. A THIN one takes 32, and leaves half of each step empty. No chain is
 * ever split, so that is how a matrix with few outputs gets a warp on every scheduler. In a
 * tiling that RELAYS, all the teams share the same outputs: see relay_chains. */
template <int ROWS, int MAX_TEAMS, bool THIN = false, bool RELAYS = false> struct slab_tiling {
    /* With 8 rows, mma.sync is faster than wgmma. */
    static constexpr bool by_warps = ROWS == 8;
    static constexpr bool relays = RELAYS;
    static constexpr int rows = ROWS;
    static constexpr int max_teams = MAX_TEAMS;
    static constexpr int slabs = THIN ? 1 : 2; /* of a warp; and a team has as many panels */
    static constexpr int chunks = THIN || ROWS == 8 || RELAYS ? 2 : 1; /* in a stage of weights */
    static constexpr int tiles = chunks * CHUNK_INPUTS / ISB_TILE_INPUTS;
    static constexpr bool is_widest = ROWS == 256;      /* it cannot gather */
    static constexpr int depth = is_widest ? 1 : tiles; /* tiles in a stage of inputs */
    static constexpr int input_stages = ROWS >= 128 || (MAX_TEAMS > 2 && ROWS == 64) ? 4 : 6;
    static constexpr int rings_bytes = (RELAYS ? 190 : 198) << 10;
    static constexpr int turned_rows = ISB_MIN(ROWS, MAX_TEAMS > 2 && !RELAYS ? 16 : 32);

    /* Of a block's teams, those that have outputs of their own. */
    __host__ __device__ static constexpr int count_abreast(int n_teams)
    {
        return RELAYS ? 1 : n_teams;
    }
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

/* With those that fill the last stage: inputs that are zeros, times the last chunk again. */
template <typename Tiling> __device__ int count_input_tiles(const slab_problem &p)
{
    int n_chunks = count_chunks(p.product.groups.first_matrix.shape);
    return ISB_CEIL_DIV(n_chunks, Tiling::chunks) * Tiling::tiles;
}

/* A load from shared memory may still be waiting when a later arrival at a barrier has counted, and
 * the copy engine would then overwrite what it is to read. So the inner loops give a stage back
 * only once they have used all that they loaded from it. */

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

/* Teams take the stages in turn, and hand the sums on as the warps of relay/hopper.cu do. Returns
 * whether this team ended the chains. */
template <typename Tiling>
__device__ __forceinline__ bool relay_chains(float (&sums)[Tiling::rows / 2], const slab_problem &p,
                                             ring_cursor weights, ring_cursor inputs)
{
    constexpr int n_quads = Tiling::rows / 8, first_barrier = 1 + Tiling::max_teams;
    /* The sums of a thin team's empty half are not handed on. */
    using handed = std::conditional_t<Tiling::slabs == 1, float2, float4>;
    __shared__ handed baton[n_quads][WARPGROUP];
    uint32_t layer_bytes = p.loaded_rows * TILE_ROW_BYTES;
    int n_stages = count_input_tiles<Tiling>(p) / Tiling::tiles;
    int stage = uniform(threadIdx.x / WARPGROUP), thread = threadIdx.x % WARPGROUP;
    int own_barrier = first_barrier + stage, next_barrier = first_barrier + (stage + 1) % p.n_teams;
    uint32_t operands[Tiling::chunks * CHUNK_STEPS * 4] = {};
    pin(operands);
    weights.skip(stage);
    inputs.skip(stage);
#pragma unroll 1
    for (;; stage += p.n_teams) {
        barrier_wait(weights.filled(), weights.parity);
        choose_encoding(p.product.groups.first_matrix.shape.encoding, [&](auto chosen) {
            constexpr int slab_bytes = form_of(chosen.value).bytes();
            int own = fresh_thread_index() % WARPGROUP;
            const char *first =
                in_shared(weights.start()) + count_earlier_slabs<Tiling>(own) * slab_bytes;
#pragma unroll
            for (int i = 0; i < Tiling::chunks * Tiling::slabs; i++) {
                int chunk = i / Tiling::slabs, half = i % Tiling::slabs;
                lane_weights<chosen.value> slab;
                slab.load(first + (chunk * PANEL_SLABS + half) * slab_bytes, own % WARP);
#pragma unroll
                for (int step = 0; step < CHUNK_STEPS; step++) {
                    uint2 pairs = slab.widen(step);
                    operands[4 * (chunk * CHUNK_STEPS + step) + half] = pairs.x;
                    operands[4 * (chunk * CHUNK_STEPS + step) + half + 2] = pairs.y;
                }
            }
        });
        warp_arrive(weights.emptied()); /* all is widened where the encodings' branches join */
        weights.skip(p.n_teams);
        barrier_wait(inputs.filled(), inputs.parity);
        uint64_t x = move_operand(describe_operand(0), inputs.start());
        pin(operands);
        if (stage > 0) {
            meet_at<2 * WARPGROUP>(own_barrier);
#pragma unroll
            for (int i = 0; i < n_quads; i++) {
                handed given = baton[i][thread];
                memcpy(sums + 4 * i, &given, sizeof given);
            }
        }
        warpgroup_begin(sums);
#pragma unroll
        for (int step = 0; step < Tiling::chunks * CHUNK_STEPS; step++)
            warpgroup_multiply_add<false, false>(
                sums, operands + 4 * step, move_operand(x, step / 4 * layer_bytes + step % 4 * 32));
        warpgroup_end(sums);
        pin(operands);
        if (stage + 1 == n_stages)
            return true;
#pragma unroll
        for (int i = 0; i < n_quads; i++) {
            if constexpr (Tiling::slabs == 1)
                baton[i][thread] = {sums[4 * i], sums[4 * i + 1]};
            else
                baton[i][thread] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        }
        arrive_at<2 * WARPGROUP>(next_barrier);
        warp_arrive(inputs.emptied());
        inputs.skip(p.n_teams);
        if (stage + p.n_teams >= n_stages)
            return false;
    }
}

#endif
