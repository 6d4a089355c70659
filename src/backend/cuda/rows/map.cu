/* The operations that treat each value, or each group of a row's values, by itself.
 *
 * Order:   thread t of 256 chains a group's values t, t + 256 and so on; then as in sum_block.
 * Rounds:  outputs that are activations.
 * Padding: no row reaches another.
 * Test:    tests/right/mappings.c, tests/same/test_later_families.py */
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/shared/activations.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int THREADS = 256;
constexpr int ABREAST = 4; /* values that a thread loads before it stores any */

struct group_values {
    const isb_operand &operand;
    int64_t first;

    __device__ group_values(const isb_operand &operand, int64_t row, int64_t group)
        : operand(operand),
          first(row * operand.places.row_stride + group * operand.places.place_stride)
    {
    }
    __device__ float load(int at, float absent) const
    {
        const void *data = operand.places.data;
        return !data            ? absent
               : operand.is_f32 ? static_cast<const float *>(data)[first + at]
                                : from_bf16(static_cast<const bf16 *>(data)[first + at]);
    }
    __device__ void store(int at, float value) const
    {
        if (operand.is_f32)
            static_cast<float *>(operand.places.data)[first + at] = value;
        else
            static_cast<bf16 *>(operand.places.data)[first + at] = to_bf16(value);
    }
};

__device__ static float finish_value(const isb_mapping &map, int at, float y)
{
    if (map.gains)
        y *= map.gains[at];
    if (map.bias)
        y += map.bias[at];
    if (map.scale != 0)
        y *= map.scale;
    y = activate(map.activation, y);
    return map.soft_cap != 0 ? map.soft_cap * hyperbolic_tangent(y / map.soft_cap) : y;
}

/* The grid is [row][group][share of the columns]. With a norm, one block has all the columns. */
static __global__ void __launch_bounds__(THREADS) map_rows(const __grid_constant__ isb_mapping map)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    group_values x(map.x, blockIdx.x, blockIdx.y), output(map.output, blockIdx.x, blockIdx.y);
    group_values times(map.times, blockIdx.x, blockIdx.y), plus(map.plus, blockIdx.x, blockIdx.y);
    float mean = 0, inverse = 1;
    if (map.norm == ISB_LAYER_NORM) {
#pragma unroll 4
        for (int at = threadIdx.x; at < map.width; at += THREADS)
            mean += x.load(at, 0);
        mean = sum_block<THREADS>(mean) / float(map.width);
        __syncthreads();
    }
    if (map.norm != ISB_UNNORMED) {
        float squares = 0;
#pragma unroll 4
        for (int at = threadIdx.x; at < map.width; at += THREADS) {
            float centered = x.load(at, 0) - mean;
            squares = fmaf(centered, centered, squares);
        }
        inverse = 1.0F / sqrtf(sum_block<THREADS>(squares) / float(map.width) + map.epsilon);
    }
    for (int first = blockIdx.z * ABREAST * THREADS + threadIdx.x; first < map.width;
         first += gridDim.z * ABREAST * THREADS) {
        float y[ABREAST];
#pragma unroll
        for (int i = 0; i < ABREAST; i++) {
            int at = first + i * THREADS;
            if (at < map.width)
                y[i] = finish_value(map, at, (x.load(at, 0) - mean) * inverse) * times.load(at, 1) +
                       plus.load(at, 0);
        }
#pragma unroll
        for (int i = 0; i < ABREAST; i++)
            if (first + i * THREADS < map.width)
                output.store(first + i * THREADS, y[i]);
    }
}

/* The grid is [row][place][share of the outputs]. Padding has no experts. */
static __global__ void __launch_bounds__(THREADS)
    bias_places(const isb_cuda_step *step, isb_expert_biases job)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int pair = blockIdx.z * THREADS + threadIdx.x, n_pairs = job.width / 2;
    if (rows_of(step)[blockIdx.x].token < 0 || pair >= n_pairs)
        return;
    int64_t index = int64_t(blockIdx.x) * job.n_places + blockIdx.y;
    uint32_t *own = static_cast<uint32_t *>(job.sums) + index * n_pairs + pair;
    const float *bias = job.biases + int64_t(job.experts[index]) * job.width + 2 * pair;
    float2 sums = unpack_bf16(*own);
    sums = {sums.x + bias[0], sums.y + bias[1]};
    if (!job.gated) {
        *own = pack_bf16(sums.x, sums.y);
        return;
    }
    float gate = isb_clamp_gate(sums.x);
    static_cast<bf16 *>(job.gated)[index * n_pairs + pair] =
        to_bf16(gate * logistic(gate * ISB_CLAMPED_SLOPE) * isb_clamp_value(sums.y));
}

static __global__ void __launch_bounds__(THREADS)
    pick_rows(const float *input, int64_t input_stride, const int32_t *picked_rows, int width,
              bf16 *output)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const float *row = input + picked_rows[blockIdx.x] * input_stride;
    for (int at = threadIdx.x; at < width; at += THREADS)
        output[int64_t(blockIdx.x) * width + at] = to_bf16(row[at]);
}

extern "C" cudaError_t isb_launch_map(const isb_queue *queue, int32_t n_rows,
                                      const isb_mapping *map)
{
    int n_shares = map->norm == ISB_UNNORMED ? ISB_CEIL_DIV(map->width, ABREAST * THREADS) : 1;
    return launch(queue, map_rows, {dim3(n_rows, map->n_groups, n_shares), THREADS}, *map);
}

extern "C" cudaError_t isb_launch_bias_experts(const isb_queue *queue, const isb_cuda_step *step,
                                               int32_t n_rows, const isb_expert_biases *job)
{
    dim3 grid(n_rows, job->n_places, ISB_CEIL_DIV(job->width / 2, THREADS));
    return launch(queue, bias_places, {grid, THREADS}, step, *job);
}

extern "C" cudaError_t isb_launch_pick(const isb_queue *queue, const float *input,
                                       int64_t input_stride, const int32_t *picked_rows,
                                       int32_t n_rows, int32_t width, void *output)
{
    return launch(queue, pick_rows, {dim3(n_rows), THREADS}, input, input_stride, picked_rows,
                  width, static_cast<bf16 *>(output));
}
