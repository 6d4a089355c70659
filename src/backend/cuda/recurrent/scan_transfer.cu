/* A scan's slots to and from dense states, one thread block for each head of each sequence. */
#include "backend/cuda/recurrent/scan_state.cuh"

constexpr int THREADS = 256;

static __global__ void __launch_bounds__(THREADS)
    transfer(isb_cuda_batch batch, isb_scan scan, isb_dense_state dense, isb_direction direction)
{
    __shared__ float keeps[CHUNK];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int head = blockIdx.x;
    int group = head / (scan.n_heads / scan.n_groups);
    scan_slot slot = {slot_of(batch, scan.state, blockIdx.y), scan};
    if (direction == ISB_IMPORT && !slot.base)
        return;
    head_status status = direction == ISB_EXPORT && slot.base ? slot.status(head) : head_status{};
    if (threadIdx.x < status.n_pending)
        keeps[threadIdx.x] = power_of_two(slot.record(head)->decays[threadIdx.x]);
    __syncthreads();

    int64_t first = (int64_t(blockIdx.y) * scan.n_heads + head) * slot.plane_values();
    for (int i = threadIdx.x; i < slot.plane_values(); i += THREADS) {
        int tile = i / 256, lane = i / 8 % WARP;
        int row = tile / (scan.state_width / 16) * 16 + lane / 4 + (i & 2) * 4;
        int column = tile % (scan.state_width / 16) * 16 + (i & 4) * 2 + lane % 4 * 2 + (i & 1);
        int64_t at = first + row * scan.state_width + column;
        if (direction == ISB_IMPORT) {
            float value = isb_element_read(dense.element, dense.data, at);
            value = uint16_t(__float_as_uint(value)) == 0x8000 ? make_odd(value) : value;
            slot.rounded(head)[i] = bf16(pack_bf16(value, 0));
            slot.low_bits(head)[i] = uint16_t(__float_as_uint(value));
            continue;
        }
        float value = status.has_state ? join_planes(isb_bf16_widen(slot.rounded(head)[i]),
                                                     slot.low_bits(head)[i])
                                       : 0;
        for (int token = 0; token < status.n_pending; token++) {
            float x = isb_bf16_widen(slot.x(head)[token * scan.head_width + row]);
            float b =
                isb_bf16_widen(slot.b(group, status.buffer)[token * scan.state_width + column]);
            value = fmaf(slot.record(head)->steps[token] * x, b, value * keeps[token]);
        }
        isb_element_write(dense.element, dense.data, at, value);
    }
    if (direction == ISB_IMPORT && threadIdx.x == 0)
        slot.record(head)->status = {0, 1, 0};
}

extern "C" cudaError_t isb_launch_scan_transfer(const isb_queue *queue, const isb_cuda_batch *batch,
                                                const isb_scan *scan, const isb_dense_state *dense,
                                                isb_direction direction)
{
    return launch(queue, transfer, {dim3(scan->n_heads, batch->n_seqs), THREADS}, *batch, *scan,
                  *dense, direction);
}
