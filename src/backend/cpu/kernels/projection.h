/* The tasks of a projection. Its sums are those of group.h; the bias is added to the finished sum,
 * and the epilogue comes after that. */
#ifndef ISB_BACKEND_CPU_KERNELS_PROJECTION_H
#define ISB_BACKEND_CPU_KERNELS_PROJECTION_H

#include "backend/cpu/kernels/inputs.h"

/* How far ahead of a lone group the weights are prefetched. */
enum {
    STREAM_AHEAD_BYTES = 4096
};

/* The outputs whose sums a thread holds at once. */
typedef struct slab {
    int32_t first_group;
    int32_t end_group;
    int32_t first_strip;
    int32_t end_strip;
    float *sums; /* [strip][row][32] */
    size_t sums_stride;
} slab;

static void pack_inputs_task(const void *context, int32_t group, int32_t thread)
{
    (void)thread;
    const isb_product_job *job = context;
    const isb_projection *projection = job->projection;
    ptrdiff_t n_inputs = projection->matrix->shape.n_inputs;
    for (int32_t i = 0; i < rows_in_group(&job->inputs, group); i++) {
        int32_t row = group * GROUP_ROWS + i;
        int32_t source = projection->picked_rows ? projection->picked_rows[row] : row;
        pack_row(job->inputs, row, (const float *)projection->input + source * n_inputs, n_inputs,
                 projection->norm);
    }
}

static void multiply_slab(const isb_product_job *job, const slab *part_of)
{
    const char *matrix = job->projection->matrix->data;
    int32_t n_blocks = job->inputs.n_blocks;
    size_t block_bytes = isb_block_bytes(job->packing);
    size_t strip_bytes = (size_t)n_blocks * block_bytes;
    /* A few groups' inputs stay in the caches whole, and then the weights are one stream. */
    bool streams = (part_of->end_group - part_of->first_group) * GROUP_ROWS <= ISB_TILE_ROWS;
    int32_t n_slices = ISB_CEIL_DIV(n_blocks, SLICE_BLOCKS);
    bool lone = part_of->end_group - part_of->first_group == 1;
    if (lone)
        n_slices = 1;
    int32_t n_strips = part_of->end_strip - part_of->first_strip;

    for (int32_t turn = 0; turn < n_slices * n_strips; turn++) {
        int32_t slice = streams ? turn % n_slices : turn / n_strips;
        int32_t strip = streams ? turn / n_slices : turn % n_strips;
        int32_t first_block = isb_share_start(n_blocks, n_slices, slice);
        int32_t end_block = isb_share_start(n_blocks, n_slices, slice + 1);
        const char *strip_start = matrix + (size_t)(part_of->first_strip + strip) * strip_bytes;
        group_product product = {
            .weights = strip_start + (size_t)first_block * block_bytes,
            .packing = job->packing,
            .n_blocks = end_block - first_block,
            .sums = part_of->sums + (size_t)strip * part_of->sums_stride,
            .continues = slice > 0,
        };
        if (lone)
            product.ahead = product.weights + STREAM_AHEAD_BYTES;
        else if (streams || (slice + 1 == n_slices && strip + 1 == n_strips))
            product.ahead = strip_start + (size_t)end_block * block_bytes;
        else if (strip + 1 < n_strips)
            product.ahead = product.weights + strip_bytes;
        else
            product.ahead =
                strip_start - (size_t)strip * strip_bytes + (size_t)end_block * block_bytes;
        multiply_groups(product, &job->inputs, part_of->first_group, part_of->end_group,
                        first_block);
    }
}

/* 16 sums, of which `n` are outputs, with the bias of the matrix's rows from `matrix_row` on. */
KERNEL_INLINE vec load_biased(const float *sums, const float *bias, ptrdiff_t matrix_row,
                              ptrdiff_t n)
{
    vec y = vec_load(sums);
    return bias ? vec_add(y, vec_load_first(bias + matrix_row, n, 0)) : y;
}

static void finish_row(const isb_projection *projection, const slab *part_of, ptrdiff_t row,
                       const float *sums)
{
    const float *bias = projection->bias;
    const isb_epilogue epilogue = projection->epilogue;
    ptrdiff_t n_outputs = projection->matrix->shape.n_rows / (epilogue == ISB_SWIGLU ? 2 : 1);
    float *output = (float *)projection->output + row * n_outputs;
    for (ptrdiff_t strip = part_of->first_strip; strip < part_of->end_strip; strip++) {
        if (epilogue == ISB_SWIGLU) {
            ptrdiff_t at = strip * ISB_LANES;
            vec gates = load_biased(sums, bias, at, n_outputs - at);
            vec values = load_biased(sums + ISB_LANES, bias, n_outputs + at, n_outputs - at);
            vec_store_first(output + at, n_outputs - at, vec_mul(vec_silu(gates), values));
        } else {
            ptrdiff_t first = strip * ISB_STRIP;
            for (ptrdiff_t at = first; at < ISB_MIN(first + ISB_STRIP, n_outputs);
                 at += ISB_LANES) {
                vec y = load_biased(sums + (at - first), bias, at, n_outputs - at);
                if (epilogue == ISB_ADD_F32)
                    y = vec_add(vec_load_first(output + at, n_outputs - at, 0), y);
                vec_store_first(output + at, n_outputs - at, y);
            }
        }
        sums += part_of->sums_stride;
    }
}

static void multiply_task(const void *context, int32_t task, int32_t thread)
{
    const isb_product_job *job = context;
    int32_t n_groups = ISB_CEIL_DIV(job->inputs.n_rows, GROUP_ROWS);
    int32_t band = task % job->n_bands;
    slab next = {
        .first_group = isb_share_start(n_groups, job->n_bands, band),
        .end_group = isb_share_start(n_groups, job->n_bands, band + 1),
        .sums = isb_scratch_piece(&job->scratch, thread),
    };
    int32_t first_row = next.first_group * GROUP_ROWS;
    int32_t n_rows = ISB_MIN(next.end_group * GROUP_ROWS, job->inputs.n_rows) - first_row;
    next.sums_stride = isb_sums_stride(n_rows);

    int32_t all_strips = isb_count_strips(&job->projection->matrix->shape);
    int32_t range = task / job->n_bands;
    int32_t first_strip = isb_share_start(all_strips, job->n_ranges, range);
    int32_t n_strips = isb_share_start(all_strips, job->n_ranges, range + 1) - first_strip;
    int32_t n_slabs = ISB_CEIL_DIV(n_strips, SLAB_STRIPS);

    begin_products();
    for (int32_t i = 0; i < n_slabs; i++) {
        next.first_strip = first_strip + isb_share_start(n_strips, n_slabs, i);
        next.end_strip = first_strip + isb_share_start(n_strips, n_slabs, i + 1);
        multiply_slab(job, &next);
        for (ptrdiff_t row = 0; row < n_rows; row++)
            finish_row(job->projection, &next, first_row + row, next.sums + row * ISB_STRIP);
    }
    end_products();
}

#endif
