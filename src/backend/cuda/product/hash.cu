/* The long loop of XXH3, so that a tensor on the GPU gets the hash that it has in a file.
 *
 * A block's contribution to each accumulator is a plain sum, and only the scramble between blocks
 * is serial. One thread block hashes one tensor: its first warp scrambles a round of sums while the
 * others make the next. Tensors are hashed side by side, on their own streams.
 *
 * Test: tests/python/test_rl.py */
#include "backend/cuda/shared/launch.cuh"

constexpr int THREADS = 1024;
constexpr int WARP_THREADS = 32;
constexpr int LANES = ISB_HASH_LANES;
constexpr int STRIPES = ISB_HASH_BLOCK_BYTES / 8 / LANES;
constexpr int ROUND_BLOCKS = (THREADS - WARP_THREADS) / LANES;

/* The prefix and the data, as words of 8 bytes at any alignment. */
struct message {
    const uint64_t *aligned;
    int shift;
    uint64_t first;

    __device__ explicit message(const isb_hash_job &job) : first(job.prefix)
    {
        const uint8_t *data = static_cast<const uint8_t *>(job.data);
        for (int i = job.prefix_bytes; i < 8; i++)
            first |= uint64_t(data[i - job.prefix_bytes]) << 8 * i;
        uintptr_t start = reinterpret_cast<uintptr_t>(data) - job.prefix_bytes;
        aligned = reinterpret_cast<const uint64_t *>(start - start % 8);
        shift = start % 8 * 8;
    }

    /* The first aligned word may lie before the tensor, so it is never read. */
    __device__ uint64_t operator[](uint64_t index) const
    {
        const uint64_t *pair = aligned + (index ? index : 1);
        uint64_t word = pair[0] >> shift | pair[1] << 1 << (63 - shift);
        return index ? word : first;
    }
};

static __global__ void __launch_bounds__(THREADS) hash_blocks(isb_hash_job job, uint64_t *output)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    __shared__ uint64_t sums[2][ROUND_BLOCKS][LANES];
    __shared__ uint64_t secret[STRIPES + LANES];
    int lane = threadIdx.x % LANES;
    uint64_t accumulator = 0;
#pragma unroll
    for (int i = 0; i < STRIPES + LANES; i++) {
        if (threadIdx.x == 0)
            secret[i] = job.secret[i];
        if (i < LANES && i == lane)
            accumulator = job.accumulators[i % LANES];
    }
    __syncthreads();

    message words(job);
    uint64_t n_rounds = ISB_CEIL_DIV(job.n_blocks, uint64_t(ROUND_BLOCKS));
    for (uint64_t round = 0; round <= n_rounds; round++) {
        if (threadIdx.x >= WARP_THREADS && round < n_rounds) {
            int place = (threadIdx.x - WARP_THREADS) / LANES;
            uint64_t block = ISB_MIN(round * ROUND_BLOCKS + place, job.n_blocks - 1);
            uint64_t products = 0;
            uint64_t values = 0;
#pragma unroll
            for (int stripe = 0; stripe < STRIPES; stripe++) {
                uint64_t word = words[(block * STRIPES + stripe) * LANES + lane];
                uint64_t keyed = word ^ secret[stripe + lane];
                products += uint64_t(uint32_t(keyed)) * uint32_t(keyed >> 32);
                values += word;
            }
            sums[round % 2][place][lane] = products + __shfl_xor_sync(~0U, values, 1);
        } else if (threadIdx.x < LANES && round > 0) {
            uint64_t n_left = job.n_blocks - (round - 1) * ROUND_BLOCKS;
            int n_blocks = n_left < ROUND_BLOCKS ? int(n_left) : ROUND_BLOCKS;
            uint64_t key = secret[STRIPES + lane];
#pragma unroll 4
            for (int place = 0; place < n_blocks; place++) {
                accumulator += sums[(round - 1) % 2][place][lane];
                accumulator = (accumulator ^ accumulator >> 47 ^ key) * 0x9E3779B1U;
            }
        }
        __syncthreads();
    }
    if (threadIdx.x < LANES)
        output[lane] = accumulator;
}

extern "C" cudaError_t isb_launch_hash(const isb_queue *queue, const isb_hash_job *job,
                                       uint64_t *accumulators)
{
    return launch(queue, hash_blocks, {dim3(1), THREADS}, *job, accumulators);
}
