/* Reading a batch's arrays. A caller's may be the output of the kernel before, and may be wrong:
 * read them after wait_for_batch, and only through these. */
#ifndef ISB_BACKEND_CUDA_SHARED_BATCH_CUH
#define ISB_BACKEND_CUDA_SHARED_BATCH_CUH

#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"

/* After this the arrays and the slots may be read, but not yet the rows. With few rows a kernel's
 * time is the loads that it waits for in turn, and a step's are done while the kernel before runs.
 */
__device__ inline void wait_for_batch(const isb_cuda_batch &batch)
{
    if (!batch.is_step)
        wait_for_earlier_kernels();
}

/* The sequence's slot, or NULL if it has none. */
__device__ inline char *slot_of(const isb_cuda_batch &batch, const isb_state &state, int seq)
{
    int slot = batch.slots ? batch.slots[seq] : seq;
    bool exists = state.data && slot >= 0 && slot < state.n_slots;
    return exists ? static_cast<char *>(state.data) + slot * state.slot_stride : nullptr;
}

struct sequence {
    int start, length; /* padding has no length */
    char *slot;
    bool resumes; /* only with a slot */

    __device__ sequence(const isb_cuda_batch &batch, const isb_state &state, int seq)
        : start(batch.starts[seq]), slot(slot_of(batch, state, seq))
    {
        int end = batch.ends[seq];
        resumes = (!batch.resumes || batch.resumes[seq]) && slot;
        bool real = start >= 0 && start <= end && end <= batch.n_rows &&
                    (!batch.slots || batch.slots[seq] >= 0);
        length = real ? end - start : 0;
    }
};

/* The sequence that a row belongs to, or -1. */
__device__ inline int owner_of(const isb_cuda_batch &batch, int row)
{
    if (row < 0 || row >= batch.n_rows || batch.n_seqs == 0)
        return -1;
    int seq = 0;
    if (batch.seq_idx) {
        seq = batch.seq_idx[row];
    } else if (row < batch.starts[0] || row >= batch.ends[batch.n_seqs - 1]) {
        return -1;
    } else {
        for (int last = batch.n_seqs - 1; seq < last;) {
            int middle = (seq + last) / 2;
            if (batch.ends[middle] <= row)
                seq = middle + 1;
            else
                last = middle;
        }
    }
    return seq >= 0 && seq < batch.n_seqs && (!batch.slots || batch.slots[seq] >= 0) ? seq : -1;
}

__device__ inline bf16 *row_of(const isb_rows &rows, int64_t row)
{
    return static_cast<bf16 *>(rows.data) + row * rows.stride;
}

#endif
