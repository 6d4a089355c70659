/* The causal convolution. A thread takes 8 channels. A slot is the last three inputs, as bf16
 * [3][channels], oldest first.
 *
 * One block for each sequence does all that touches its state: its first three tokens, and the new
 * state. The other blocks take the remaining rows, a run at a time.
 *
 * Order:   one chain from the bias, oldest input first.
 * Rounds:  the output.
 * Test:    tests/same/test_recurrent.py */
#include "backend/cuda/shared/batch.cuh"
#include "backend/cuda/shared/eight.cuh"

constexpr int THREADS = 128;
constexpr int KEPT = 3;
constexpr int RUN_TOKENS = 16;

struct filter {
    eight taps[KEPT + 1]; /* the last is the newest */
    eight bias = {};

    __device__ filter(const isb_conv &conv, int channel)
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float *weights = conv.weight + int64_t(channel + i) * conv.width;
            if (conv.width == KEPT + 1) {
                float4 all = *reinterpret_cast<const float4 *>(weights);
                taps[0].values[i] = all.x, taps[1].values[i] = all.y;
                taps[2].values[i] = all.z, taps[3].values[i] = all.w;
            } else {
#pragma unroll
                for (int tap = 0; tap <= KEPT; tap++)
                    taps[tap].values[i] = weights[max(conv.width - 1 - KEPT + tap, 0)];
            }
        }
        if (conv.bias)
            bias = load_eight(conv.bias + channel);
    }

    __device__ uint4 apply(const isb_conv &conv, const uint4 *window) const
    {
        eight y = bias;
#pragma unroll
        for (int tap = 0; tap <= KEPT; tap++) {
            if (tap + conv.width <= KEPT)
                continue;
            eight x = unpack_eight(window[tap]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                y.values[i] = fmaf(taps[tap].values[i], x.values[i], y.values[i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            y.values[i] = conv.silu ? silu(y.values[i]) : y.values[i];
        return pack_eight(y);
    }
};

__device__ static uint4 &channels_of(const isb_rows &rows, int row, int channel)
{
    return *reinterpret_cast<uint4 *>(row_of(rows, row) + channel);
}

__device__ static void begin_sequence(const isb_conv &conv, const sequence &seq, int channel)
{
    if (seq.length == 0 || channel >= conv.n_channels)
        return wait_for_earlier_kernels();
    isb_rows kept = {seq.slot, ISB_BF16, conv.n_channels};
    auto earlier = [&](int position) {
        return position < 0 && seq.resumes ? channels_of(kept, KEPT + position, channel) : uint4{};
    };
    uint4 first[2 * KEPT] = {}, last[KEPT];
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        first[i] = earlier(i - KEPT);
        last[i] = earlier(seq.length - KEPT + i);
    }
    filter weights(conv, channel);
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        if (i < seq.length)
            first[KEPT + i] = channels_of(conv.x, seq.start + i, channel);
        if (seq.length - KEPT + i >= 0)
            last[i] = channels_of(conv.x, seq.start + seq.length - KEPT + i, channel);
    }
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        if (i < seq.length)
            channels_of(conv.y, seq.start + i, channel) = weights.apply(conv, first + i);
        if (seq.slot)
            channels_of(kept, i, channel) = last[i];
    }
}

__device__ static void run_rows(const isb_conv &conv, const isb_cuda_batch &batch, int first_row,
                                int channel)
{
    /* Lane i looks at the row i - KEPT from the first. */
    int lane = threadIdx.x % WARP;
    int owner = owner_of(batch, first_row + lane - KEPT);
    bool inside =
        lane >= KEPT && lane < KEPT + RUN_TOKENS && first_row + lane - KEPT < batch.n_rows;
    bool continues = __shfl_up_sync(ALL_LANES, owner, KEPT) == owner;
    uint32_t computed = __ballot_sync(ALL_LANES, inside && owner >= 0 && continues) >> KEPT;
    uint32_t padding = __ballot_sync(ALL_LANES, inside && owner < 0) >> KEPT;
    wait_for_earlier_kernels();
    if (channel >= conv.n_channels)
        return;
    for (int i = 0; padding >> i; i++)
        if (padding >> i & 1)
            channels_of(conv.y, first_row + i, channel) = {};
    if (!computed)
        return;

    uint4 inputs[KEPT + RUN_TOKENS];
#pragma unroll
    for (int i = 0; i < KEPT + RUN_TOKENS; i++)
        inputs[i] =
            channels_of(conv.x, min(max(first_row + i - KEPT, 0), batch.n_rows - 1), channel);
    filter weights(conv, channel);
#pragma unroll
    for (int i = 0; i < RUN_TOKENS; i++)
        if (computed >> i & 1)
            channels_of(conv.y, first_row + i, channel) = weights.apply(conv, inputs + i);
}

static __global__ void __launch_bounds__(THREADS) convolve(isb_cuda_batch batch, isb_conv conv)
{
    let_next_kernel_start();
    wait_for_batch(batch);
    int channel = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (blockIdx.x < batch.n_seqs)
        begin_sequence(conv, sequence(batch, conv.state, blockIdx.x), channel);
    else
        run_rows(conv, batch, (blockIdx.x - batch.n_seqs) * RUN_TOKENS, channel);
}

static __global__ void transfer(isb_cuda_batch batch, isb_conv conv, isb_dense_state dense,
                                isb_direction direction)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int64_t seq = blockIdx.x;
    bf16 *kept = reinterpret_cast<bf16 *>(slot_of(batch, conv.state, blockIdx.x));
    int channel = blockIdx.y * THREADS + threadIdx.x;
    for (int age = 1; age <= dense.n_columns && channel < conv.n_channels; age++) {
        int column = dense.n_columns - age;
        int64_t at = dense.channels_fastest
                         ? (seq * dense.n_columns + column) * conv.n_channels + channel
                         : (seq * conv.n_channels + channel) * dense.n_columns + column;
        bf16 *value =
            kept && age < conv.width ? kept + (KEPT - age) * conv.n_channels + channel : nullptr;
        if (direction == ISB_EXPORT)
            isb_element_write(dense.element, dense.data, at, value ? isb_bf16_widen(*value) : 0);
        else if (value)
            *value = isb_bf16_round(isb_element_read(dense.element, dense.data, at));
    }
}

extern "C" isb_status isb_cuda_measure_conv(const isb_device *device, const isb_conv *conv,
                                            size_t *slot_bytes, isb_error *err)
{
    if (conv->n_channels % 8 != 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no convolution kernel for %d channels, only for multiples of 8",
                        device->id, conv->n_channels);
    *slot_bytes = ISB_ROUND_UP(KEPT * sizeof(bf16) * conv->n_channels, 64);
    return ISB_OK;
}

extern "C" cudaError_t isb_launch_conv(const isb_queue *queue, const isb_cuda_batch *batch,
                                       const isb_conv *conv)
{
    dim3 grid(batch->n_seqs + ISB_CEIL_DIV(batch->n_rows, RUN_TOKENS),
              ISB_CEIL_DIV(conv->n_channels, 8 * THREADS));
    return launch(queue, convolve, {grid, THREADS}, *batch, *conv);
}

extern "C" cudaError_t isb_launch_conv_transfer(const isb_queue *queue, const isb_cuda_batch *batch,
                                                const isb_conv *conv, const isb_dense_state *dense,
                                                isb_direction direction)
{
    dim3 grid(batch->n_seqs, ISB_CEIL_DIV(conv->n_channels, THREADS));
    return launch(queue, transfer, {grid, THREADS}, *batch, *conv, *dense, direction);
}
