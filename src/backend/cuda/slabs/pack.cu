/* Puts rows of blocks into their slabs. Plain or seeded rows are rounded to blocks first. A thread
 * takes one chunk of one row. */
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/slabs/widen.cuh"
#include "base/block_fields.h"
#include "base/block_rounding.h"
#include "base/random.h"

constexpr int THREADS = 128;

/* The reverse of widen_e4m3. */
__device__ static uint32_t place_e4m3(uint32_t code, int index)
{
    uint32_t sign = code >> 7, size = code & 0x7F;
    return (index < 2 ? sign << 15 | size << 7 : sign << 14 | size) << index % 2 * 16;
}

/* The reverse of widen_e2m1, for the first code of a pair. */
__device__ static uint32_t place_e2m1(uint32_t code, int pair)
{
    uint32_t sign = code >> 3, size = code & 7;
    return pair < 3 ? (sign << 15 | size << 6) >> 3 * pair
                    : sign << 14 | size >> 2 << 13 | (size & 3) << 10;
}

struct row_chunk {
    slab_form form;
    uint32_t low[4][8] = {}, high[4][2] = {}; /* for each of the row's lanes */
    uint32_t scales[4] = {};

    __device__ void put_code(int input, uint32_t code)
    {
        int lane = input % 8 / 2, step = input / 16, index = input % 2 + input % 16 / 8 * 2;
        auto put_field = [&](uint32_t *words, int bits, uint32_t field) {
            words[step * bits / 8] |= (field & (1 << bits) - 1) << 8 * index + step * bits % 8;
        };
        if (form.codes == E4M3) {
            low[lane][step] |= place_e4m3(code, index);
        } else if (form.codes == E2M1) {
            low[lane][step / 2] |= place_e2m1(code, step % 2 * 2 + index / 2) << index % 2 * 16;
        } else if (form.codes == CURVED) {
            low[lane][step / 2] |= code << step % 2 * 16 + 4 * index;
        } else if (form.is_nibbles()) {
            low[lane][step % 2 * 2 + index / 2] |= code << index % 2 * 16 + step / 2 * 4;
        } else {
            put_field(low[lane], form.low_bits, code);
            put_field(high[lane], form.high_bits, code >> form.low_bits);
        }
    }

    __device__ void put_scale(int byte, uint32_t value)
    {
        scales[byte / 4] |= value << byte % 4 * 8;
    }

    /* `group` counts in the chunk, and `own` in the block. */
    __device__ void put_group(int group, const isb_block &block, int own)
    {
        uint8_t scale = block.scales[own];
        uint32_t min_factor = form.has_mins ? block.min_factor : 0;
        if (form.scales == HALVES) {
            put_scale(2 * group, block.factor);
            put_scale(8 + 2 * group, min_factor);
        } else if (form.scales == EXPONENTS) { /* of the bf16 that widen_e2m1's are multiplied by */
            put_scale(group, min(block.factor + 126 - SHRINKING, 255));
        } else if (form.scales == WITH_ZERO) {
            scales[0] = block.factor | isb_f16_round(scale) << 16;
        } else if (form.scales == EIGHTHS) {
            scales[0] = block.factor;
            scales[1 + group / 4] |= place_e4m3(scale, group % 4);
        } else {
            scales[0] = block.factor | min_factor << 16;
            put_scale(4 + group, scale);
            if (form.has_mins && form.group_values == 16)
                put_scale(4 + group, block.mins[own] << 4);
            else if (form.has_mins)
                put_scale(8 + group, block.mins[own]);
        }
    }

    /* No code is widened to NaN, so the scale takes that on. */
    __device__ void put_fp8(const isb_fp8_block &block)
    {
        scales[0] = __float_as_uint(block.scale);
#pragma unroll 1
        for (int i = 0; i < CHUNK_INPUTS; i++) {
            put_code(i, block.codes[i]);
            if (isnan(isb_e4m3_widen(block.codes[i])))
                scales[0] = __float_as_uint(NAN);
        }
    }

    __device__ void store(char *slab, int row) const
    {
        auto word_at = [&](int byte) { return reinterpret_cast<uint32_t *>(slab + byte); };
        for (int lane = 0; lane < 4; lane++) {
            for (int word = 0; word < form.low_bits; word++)
                *word_at(form.low_at(4 * row + lane, word)) = low[lane][word];
            for (int word = 0; word < form.high_bits; word++)
                word_at(form.high_at(4 * row + lane))[word] = high[lane][word];
        }
        for (int word = 0; word < form.scale_words; word++)
            word_at(form.scales_at())[row * form.scale_words + word] = scales[word];
    }
};

/* The block that holds a value, which counts from the job's first row. */
__device__ static void fetch_block(const isb_pack_job &job, uint64_t value, isb_block *block)
{
    isb_encoding encoding = job.matrix.shape.encoding;
    const uint8_t *bytes = static_cast<const uint8_t *>(job.rows.data);
    uint8_t rounded[ISB_MAX_ROUNDED_BYTES];
    if (job.rows.encoding == encoding) {
        bytes += isb_encoded_bytes(encoding, value);
    } else {
        float values[ISB_ROUNDED_VALUES];
#pragma unroll 1
        for (int i = 0; i < ISB_ROUNDED_VALUES; i++)
            values[i] = bytes ? isb_decode_value(job.rows.encoding, bytes, value + i)
                              : isb_random_weight(job.seed, value + i, job.bound);
        isb_round_block(encoding, values, rounded);
        bytes = rounded;
    }
    isb_read_fields(encoding, bytes, block);
}

static __global__ void __launch_bounds__(THREADS, 4) pack_slabs(isb_pack_job job, slab_form form)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const isb_matrix_shape &shape = job.matrix.shape;
    uint64_t index = uint64_t(blockIdx.x) * THREADS + threadIdx.x;
    int row = index / count_chunks(shape), chunk = index % count_chunks(shape);
    if (row >= job.rows.n_rows)
        return;
    row_chunk packed = {form};
    int n_values = min(shape.n_inputs - chunk * CHUNK_INPUTS, CHUNK_INPUTS);
    int block_values = isb_describe_encoding(shape.encoding).block_values;
    if (form.codes == E4M3)
        packed.put_fp8(static_cast<const isb_fp8_block *>(job.rows.data)[index]);
    for (int at = 0; at < n_values && form.codes != E4M3; at += block_values) {
        uint64_t value = uint64_t(row) * shape.n_inputs + chunk * CHUNK_INPUTS + at;
        int skipped = value % block_values;
        isb_block block;
        fetch_block(job, value, &block);
        for (int i = 0; i < min(block_values, CHUNK_INPUTS); i++) {
            packed.put_code(at + i, block.codes[skipped + i]);
            if (i % form.group_values == 0)
                packed.put_group((at + i) / form.group_values, block,
                                 (skipped + i) / form.group_values);
        }
    }
    int place = place_row(shape, job.first_row + row);
    packed.store(find_slab(job.matrix, form.bytes(), place, chunk), place % SLAB_ROWS);
}

static __global__ void widen_slabs(isb_matrix to, isb_matrix from)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    visit_slab_row(from, blockIdx.x, [&](int input, float2 pair) {
        static_cast<uint32_t *>(to.data)[packed_index(to.shape, blockIdx.x, input) / 2] =
            pack_bf16(pair.x, pair.y);
    });
}

extern "C" size_t isb_count_slab_bytes(const isb_matrix_shape *shape)
{
    return size_t(ISB_CEIL_DIV(shape->n_rows, ISB_PANEL_ROWS)) * count_chunks(*shape) *
           PANEL_SLABS * form_of(shape->encoding).bytes();
}

extern "C" cudaError_t isb_launch_pack_slabs(const isb_queue *queue, const isb_pack_job *job)
{
    int64_t n_chunks = int64_t(job->rows.n_rows) * count_chunks(job->matrix.shape);
    return launch(queue, pack_slabs, {dim3(ISB_CEIL_DIV(n_chunks, THREADS)), THREADS}, *job,
                  form_of(job->matrix.shape.encoding));
}

extern "C" cudaError_t isb_launch_widen_slabs(const isb_queue *queue, const isb_matrix *to,
                                              const isb_matrix *from)
{
    return launch(queue, widen_slabs, {dim3(from->shape.n_rows), THREADS}, *to, *from);
}
