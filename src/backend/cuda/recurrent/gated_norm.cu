/* The gated RMSNorm, one thread block for each group of each row, or for 16 heads.
 *
 * Order:   thread t of 256 chains the squares of values 8t to 8t + 7, then of those 2,048 further
 *          on, and so on; then a butterfly in each warp; then one over the 8 warps. A head takes
 *          16 threads, and one butterfly.
 * Rounds:  the output.
 * Test:    tests/same/test_recurrent.py */
#include "backend/cuda/shared/batch.cuh"
#include "backend/cuda/shared/eight.cuh"

constexpr int THREADS = 256;
constexpr int HOP = 8 * THREADS;

struct gated_bits {
    uint4 x = {}, z = {};

    __device__ static gated_bits load(const isb_gated_norm &norm, int64_t row, int at)
    {
        return {*reinterpret_cast<const uint4 *>(row_of(norm.x, row) + at),
                norm.z.data ? *reinterpret_cast<const uint4 *>(row_of(norm.z, row) + at) : uint4{}};
    }
    __device__ eight gated(const isb_gated_norm &norm) const
    {
        eight values = unpack_eight(x), gates = unpack_eight(z);
#pragma unroll
        for (int i = 0; norm.z.data && i < 8; i++)
            values.values[i] *= silu(gates.values[i]);
        return values;
    }
};

/* A thread keeps its first HELD runs of eight in registers, and reads any others twice. */
template <int HELD>
static __global__ void __launch_bounds__(THREADS)
    norm_groups(isb_cuda_batch batch, isb_gated_norm norm)
{
    let_next_kernel_start();
    int row = blockIdx.x;
    int group_width = norm.width / norm.n_groups;
    int first = blockIdx.y * group_width + 8 * threadIdx.x;
    int end = (blockIdx.y + 1) * group_width;
    wait_for_batch(batch);
    bool real = owner_of(batch, row) >= 0;
    eight gains[HELD], held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        gains[i] = first + i * HOP < end ? load_eight(norm.weight + first + i * HOP) : eight{};
    wait_for_earlier_kernels();

    gated_bits bits[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (first + i * HOP < end)
            bits[i] = gated_bits::load(norm, row, first + i * HOP);
    float sum = 0;
    auto add_squares = [&](const eight &x) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum = fmaf(x.values[i], x.values[i], sum);
    };
#pragma unroll
    for (int i = 0; i < HELD; i++)
        add_squares(held[i] = bits[i].gated(norm));
    for (int at = first + HELD * HOP; at < end; at += HOP)
        add_squares(gated_bits::load(norm, row, at).gated(norm));
    float scale = 1.0F / sqrtf(sum_block<THREADS>(sum) / float(group_width) + norm.epsilon);

    auto store = [&](int at, eight x, const eight &gain) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.values[i] = real ? x.values[i] * scale * gain.values[i] : 0;
        *reinterpret_cast<uint4 *>(row_of(norm.y, row) + at) = pack_eight(x);
    };
#pragma unroll
    for (int i = 0; i < HELD; i++)
        if (first + i * HOP < end)
            store(first + i * HOP, held[i], gains[i]);
    for (int at = first + HELD * HOP; at < end; at += HOP)
        store(at, gated_bits::load(norm, row, at).gated(norm), load_eight(norm.weight + at));
}

constexpr int HEAD_LANES = 16;

static __global__ void __launch_bounds__(THREADS)
    norm_heads(isb_cuda_batch batch, isb_gated_norm norm)
{
    let_next_kernel_start();
    int row = blockIdx.x;
    int head = (blockIdx.y * THREADS + threadIdx.x) / HEAD_LANES;
    int width = norm.width / norm.n_groups;
    int first = 8 * (threadIdx.x % HEAD_LANES);
    int end = head < norm.n_groups ? width : 0;
    wait_for_batch(batch);
    bool real = batch.is_step || owner_of(batch, row) >= 0;
    wait_for_earlier_kernels();

    float sum = 0;
    for (int at = first; at < end; at += 8 * HEAD_LANES) {
        eight x = unpack_eight(gated_bits::load(norm, row, head * width + at).x);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum = fmaf(x.values[i], x.values[i], sum);
    }
    float scale = 1.0F / sqrtf(sum_lanes<HEAD_LANES>(sum) / float(width) + norm.epsilon);
    for (int at = first; at < end; at += 8 * HEAD_LANES) {
        gated_bits bits = gated_bits::load(norm, row, head * width + at);
        eight y = bits.gated(norm), gain = load_eight(norm.weight + at);
#pragma unroll
        for (int i = 0; i < 8; i++)
            y.values[i] = real ? y.values[i] * scale * gain.values[i] : 0;
        *reinterpret_cast<uint4 *>(row_of(norm.y, row) + head * width + at) = pack_eight(y);
    }
}

extern "C" cudaError_t isb_launch_gated_norm(const isb_queue *queue, const isb_cuda_batch *batch,
                                             const isb_gated_norm *norm)
{
    if (norm->by_head) {
        dim3 grid(batch->n_rows, ISB_CEIL_DIV(norm->n_groups, THREADS / HEAD_LANES));
        return launch(queue, norm_heads, {grid, THREADS}, *batch, *norm);
    }
    auto kernel = norm->width / norm->n_groups <= HOP ? norm_groups<1> : norm_groups<3>;
    return launch(queue, kernel, {dim3(batch->n_rows, norm->n_groups), THREADS}, *batch, *norm);
}
