/* A warp of hopper.cu that runs legs. */
#ifndef ISB_BACKEND_CUDA_RELAY_RUNNER_CUH
#define ISB_BACKEND_CUDA_RELAY_RUNNER_CUH

#include "backend/cuda/product/epilogue.cuh"
#include "backend/cuda/product/ring.cuh"
#include "backend/cuda/relay/legs.cuh"
#include "backend/cuda/relay/norm.cuh"

constexpr int MAX_RUNNERS = 8;
constexpr int INPUT_ROW_BYTES = 2 * LEG_INPUTS + 16; /* eight rows touch every bank once */
/* Named barriers. Each runner has one before these. */
constexpr int SQUARES_BARRIER = 1 + MAX_RUNNERS, NORMED_BARRIER = SQUARES_BARRIER + 1;

struct relay_problem {
    CUtensorMap weights; /* of bf16 */
    int n_panels;        /* of a tile */
    int team_size;       /* the runners of a panel */
    int n_legs;          /* of a panel */
    int n_tiles;
    int n_blocks; /* that work: see spreads_out */
    int leg_bytes, n_ring_legs, n_in_flight;
    isb_product product;
};

/* A panel's sums on their way to a runner, in shared memory. */
struct baton {
    float4 strips[STRIPS][WARP];
};

template <bool QUANTISED> struct runner {
    const relay_problem &p;
    ring_cursor ring;
    char *input_memory;
    baton *batons;
    int warp;
    const isb_product &product = p.product;
    int lane = threadIdx.x % WARP;
    int n_runners = p.n_panels * p.team_size;
    int successor = (warp + p.n_panels) % n_runners;
    /* Room for this leg's inputs and for the next one's. */
    uint32_t inputs = shared_address(input_memory) + 2 * warp * product.n_rows * INPUT_ROW_BYTES;
    uint32_t next_inputs = inputs + product.n_rows * INPUT_ROW_BYTES;
    leg_weights<QUANTISED> weights;

    /* Four lanes to a row. Inputs past the last are zeros. */
    __device__ void fetch_inputs(int leg) const
    {
        int n_left = product.matrix.shape.n_inputs - leg * LEG_INPUTS, row = lane / 4;
        uint32_t to = next_inputs + row * INPUT_ROW_BYTES + lane % 4 * 16;
        const bf16 *from = static_cast<const bf16 *>(product.input) + row * product.input_stride +
                           leg * LEG_INPUTS + lane % 4 * 8;
        if (row < product.n_rows && n_left > 0) {
#pragma unroll
            for (int at = 0; at < LEG_INPUTS; at += 32)
                copy_async_cached(to + 2 * at, from + at,
                                  at / ISB_TILE_INPUTS * ISB_TILE_INPUTS < n_left);
        }
        commit_copies();
    }

    /* All the runners call this once. Those that do not norm wait for those that do. */
    __device__ __forceinline__ void meet_for_norm(bool norms) const
    {
        if (norms)
            lone_norm().run(reinterpret_cast<uint2 *>(input_memory), product.input,
                            product.matrix.shape.n_inputs, product.norm, SQUARES_BARRIER);
        wait_for_earlier_kernels();
        meet_at(NORMED_BARRIER, (QUANTISED ? MAX_RUNNERS : n_runners) * WARP);
    }

    /* These two return where the lane's load_matrices finds the leg's inputs. */
    __device__ uint32_t take_inputs(int leg, bool is_first)
    {
        if (is_first) {
            wait_for_earlier_kernels();
            fetch_inputs(leg);
        }
        uint32_t arriving = next_inputs;
        next_inputs = inputs;
        inputs = arriving;
        int next = leg + p.team_size;
        fetch_inputs(next >= p.n_legs && p.n_tiles > p.n_blocks ? next - p.n_legs : next);
        wait_for_copies<1>();
        __syncwarp();
        return inputs + min(lane % 8, product.n_rows - 1) * INPUT_ROW_BYTES + lane / 8 * 16;
    }

    __device__ __forceinline__ uint32_t take_normed(int leg, bool is_first) const
    {
        if (is_first && (!QUANTISED || warp < NORMING_WARPS))
            meet_for_norm(!QUANTISED && warp < NORMING_WARPS);
        return shared_address(input_memory) + 2 * leg * LEG_INPUTS + lane / 8 * 16;
    }

    /* Goes on from the baton, unless the leg `opens` a tile. No baton comes for the block's first.
     */
    __device__ __forceinline__ void run_leg(float (&sums)[STRIPS][4], uint32_t own_inputs,
                                            bool opens, bool is_first) const
    {
        uint32_t x[LEG_STEPS / 2][4];
#pragma unroll
        for (int i = 0; i < LEG_STEPS / 2; i++)
            load_matrices(x[i], own_inputs + 64 * i);
        if (p.team_size > 1 && !(opens && is_first))
            meet_at<2 * WARP>(1 + warp);
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            float4 given = opens ? float4{} : batons[warp].strips[i][lane];
            sums[i][0] = given.x, sums[i][1] = given.y, sums[i][2] = given.z, sums[i][3] = given.w;
        }
#pragma unroll
        for (int step = 0; step < LEG_STEPS; step++)
#pragma unroll
            for (int i = 0; i < STRIPS; i++)
                multiply_add(sums[i], weights.operands[step][i], x[step / 2][step % 2 * 2],
                             x[step / 2][step % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; i < STRIPS; i++)
            batons[successor].strips[i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
        if (p.team_size > 1)
            arrive_at<2 * WARP>(1 + successor);
    }

    template <typename Form>
    __device__ void finish_as(const float (&sums)[STRIPS][4], int panel) const
    {
        const isb_matrix_shape &shape = product.matrix.shape;
        constexpr int n_strips = Form::gated ? 1 : STRIPS;
        int width = Form::gated ? shape.n_rows / 2 : shape.n_rows;
        auto total = [&](float sum, int output) {
            if constexpr (QUANTISED)
                sum *= restoring_factor(shape.encoding);
            return sum + (product.bias ? product.bias[min(output, shape.n_rows - 1)] : 0.0F);
        };
#pragma unroll
        for (int i = 0; i < 4 * n_strips; i++) {
            int row = lane % 4 * 2 + i % 2;
            int column =
                (panel * n_strips + i / 4) * HALF_PANEL + weights.own_output(lane, i / 2 % 2);
            float y = Form::activate(total(sums[i / 4][i % 4], column));
            if constexpr (Form::gated)
                y *= total(sums[1][i], width + column);
            if (row < product.n_rows && column < width)
                write_output<Form>(product, row * product.output_stride + column, y);
        }
    }

    /* The team's turns run on from one tile to the next. */
    __device__ __forceinline__ void run(int first_tile)
    {
        int leg = warp / p.n_panels, own_panel = warp % p.n_panels;
        bool is_first = true;
        /* Widening takes long, so the second four warps norm while the first widen. */
        if (QUANTISED && product.norm.weight && warp >= NORMING_WARPS)
            meet_for_norm(true);
        if (warp >= n_runners)
            return;
        if (!QUANTISED && product.norm.weight && 32 * threadIdx.x < product.matrix.shape.n_inputs)
            prefetch_line(product.norm.weight + 32 * threadIdx.x);
#pragma unroll 1
        for (int tile = first_tile; tile < p.n_tiles; is_first = false) {
            barrier_wait(ring.filled(), ring.parity);
            weights.load(ring.start(), product.matrix.shape.encoding);
            warp_arrive(ring.emptied());
            ring.skip(n_runners);
            uint32_t own_inputs =
                product.norm.weight ? take_normed(leg, is_first) : take_inputs(leg, is_first);
            float sums[STRIPS][4];
            run_leg(sums, own_inputs, leg == 0, is_first);
            if (leg + 1 == p.n_legs) {
                product_forms::choose(product.epilogue, product.matrix.shape, [&](auto chosen) {
                    finish_as<decltype(chosen)>(sums, tile * p.n_panels + own_panel);
                });
            }
            if ((leg += p.team_size) >= p.n_legs) {
                leg -= p.n_legs;
                tile += p.n_blocks;
            }
        }
        wait_for_copies<0>();
    }
};

#endif
