/* Readies a step for attention over a latent: rotates each query head's last part into place, and
 * writes the normed latent and the rotated key to their page, which is [position][width]. One warp
 * takes the key, and the others the queries.
 *
 * Order:   the latent's squares: lane l chains values 8l to 8l + 7, then those 256 further on; then
 *          a butterfly.
 * Rounds:  the latent after its norm, and rotated parts after rotating.
 * Padding: as in append.cu, a latent that is not finite is stored as zeros, with a NaN in the
 *          rotated part, which only scores read.
 * Test:    tests/same/attention.c */
#include "backend/cuda/shared/eight.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int LATENT = 512, PAIRS = WARP, WIDTH = LATENT + 2 * PAIRS;
constexpr int QUERY_WARPS = 8;

/* A lane's pair. */
struct turn {
    int first, second;
    float cosine, sine;

    __device__ turn(const isb_latent_attention &latent, int64_t row)
    {
        int lane = threadIdx.x % WARP;
        first = latent.adjacent_pairs ? 2 * lane : lane;
        second = first + (latent.adjacent_pairs ? 1 : PAIRS);
        cosine = latent.attention.rotary_table[row * 2 * PAIRS + lane];
        sine = latent.attention.rotary_table[row * 2 * PAIRS + PAIRS + lane];
    }
    /* Queries and keys alike come out as adjacent pairs. */
    __device__ uint32_t operator()(const bf16 *part) const
    {
        float x = isb_bf16_widen(part[first]), y = isb_bf16_widen(part[second]);
        return pack_bf16(fmaf(x, cosine, -(y * sine)), fmaf(y, cosine, x * sine));
    }
};

__device__ static void append_key(bf16 *to, const bf16 *key, const turn &rotate,
                                  const eight (&gains)[2], float epsilon)
{
    int lane = threadIdx.x % WARP;
    uint32_t rotated = rotate(key + LATENT);
    eight x[2];
    float squares = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        x[half] = unpack_eight(reinterpret_cast<const uint4 *>(key)[half * WARP + lane]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares = fmaf(x[half].values[i], x[half].values[i], squares);
    }
    float scale = 1.0F / sqrtf(sum_lanes(squares) / LATENT + epsilon);
    uint4 packed[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[half].values[i] = x[half].values[i] * scale * gains[half].values[i];
        packed[half] = pack_eight(x[half]);
    }
    bool finite = __all_sync(ALL_LANES, all_finite(packed[0]) && all_finite(packed[1]));
#pragma unroll
    for (int half = 0; half < 2; half++)
        reinterpret_cast<uint4 *>(to)[half * WARP + lane] = finite ? packed[half] : uint4{};
    reinterpret_cast<uint32_t *>(to + LATENT)[lane] = finite ? rotated : 0xFFFFFFFF;
}

static __global__ void __launch_bounds__((QUERY_WARPS + 1) * WARP)
    append_rows(const isb_cuda_step *step, isb_latent_attention latent)
{
    let_next_kernel_start();
    const isb_attention &attention = latent.attention;
    int64_t index = blockIdx.x;
    isb_cuda_row row = rows_of(step)[index];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    eight gains[2] = {};
    if (warp == QUERY_WARPS) {
        gains[0] = load_eight(attention.key_norm.weight + 8 * lane);
        gains[1] = load_eight(attention.key_norm.weight + 8 * (WARP + lane));
    }
    wait_for_earlier_kernels();
    if (row.token < 0)
        return;

    turn rotate(latent, index);
    if (warp == QUERY_WARPS) {
        int64_t slot = int64_t(row.page) * ISB_PAGE_TOKENS + row.position % ISB_PAGE_TOKENS;
        append_key(static_cast<bf16 *>(attention.pages) + slot * WIDTH,
                   static_cast<const bf16 *>(latent.key.data) + index * latent.key.row_stride,
                   rotate, gains, attention.key_norm.epsilon);
        return;
    }
    int n_heads = attention.heads.n_query;
    const bf16 *from =
        static_cast<const bf16 *>(latent.unrotated.data) + index * latent.unrotated.row_stride;
    bf16 *to = static_cast<bf16 *>(attention.qkv) + index * n_heads * WIDTH + LATENT;
    /* Two heads at a time, so that it waits for their loads once. */
    for (int head = 2 * warp; head < n_heads; head += 2 * QUERY_WARPS) {
        int other = min(head + 1, n_heads - 1);
        uint2 rotated = {rotate(from + head * latent.unrotated.place_stride),
                         rotate(from + other * latent.unrotated.place_stride)};
        reinterpret_cast<uint32_t *>(to + head * WIDTH)[lane] = rotated.x;
        reinterpret_cast<uint32_t *>(to + other * WIDTH)[lane] = rotated.y;
    }
}

extern "C" cudaError_t isb_launch_append_latent(const isb_queue *queue, const isb_cuda_step *step,
                                                int32_t n_rows, const isb_latent_attention *latent)
{
    if (latent->attention.heads.width != WIDTH || latent->attention.heads.latent_width != LATENT)
        return cudaErrorInvalidValue;
    return launch(queue, append_rows, {dim3(n_rows), (QUERY_WARPS + 1) * WARP}, step, *latent);
}
