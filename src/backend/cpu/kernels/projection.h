/* The tasks of a projection (GEMM). Its sums are those of group.h or, with a quantised matrix, of
 * integers/product.h; the bias is added to the finished sum, and the epilogue comes after that. */
#ifndef ISB_BACKEND_CPU_KERNELS_PROJECTION_H
#define ISB_BACKEND_CPU_KERNELS_PROJECTION_H

#include "backend/cpu/kernels/inputs.h"

enum {
    FEW_ROWS = 36,
    N_STREAMS = 4,            /* in which a few rows read a matrix: a core reads several faster */
    STREAM_AHEAD_BYTES = 896, /* how far ahead each is prefetched */
    LONE_AHEAD_BYTES = 6144,  /* the same for a lone group that reads one stream */
    OUTPUT_AHEAD_ROWS = 2,    /* a slab's rows are too short for the CPU to prefetch them */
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

KERNEL_INLINE float *locate_member(const isb_product_job *job, isb_places places, ptrdiff_t row)
{
    int32_t n_places = job->grouped->n_places;
    return isb_locate_place(places, job->members[row] / n_places, job->members[row] % n_places);
}

/* Rounded inputs lie as [slice][row][block], so that a slice is one stream. This counts the blocks
 * of the slice that begins at `first_block`. Streamed rows are one slice. */
KERNEL_INLINE int32_t count_slice_blocks(const isb_product_job *job, int32_t first_block)
{
    int32_t n_left = job->inputs.n_blocks - first_block;
    return job->inputs.n_rows <= ISB_STREAMED_ROWS ? n_left
                                                   : ISB_MIN(n_left, ISB_INTEGER_SLICE_BLOCKS);
}

/* A row's slice, for one of a strip's panels. Gates and values may need different forms. */
KERNEL_INLINE char *locate_rounded(const isb_product_job *job, ptrdiff_t half, ptrdiff_t row,
                                   int32_t first_block)
{
    const isb_encoding *encodings = job->strip.encodings;
    bool shares = encodings[0] == encodings[half] ||
                  (isb_is_wide(encodings[0]) && isb_is_wide(encodings[half]));
    size_t n_rows = (size_t)job->inputs.n_rows;
    size_t n_before = shares ? 0 : n_rows * (size_t)job->inputs.n_blocks;
    return job->inputs.data + n_before * isb_rounded_block_bytes(encodings[0]) +
           (first_block * n_rows + row * count_slice_blocks(job, first_block)) *
               isb_rounded_block_bytes(encodings[half]);
}

static void round_inputs(const isb_product_job *job, ptrdiff_t row, const float *x)
{
    isb_norm norm = job->projection->norm;
    isb_input_row inputs = {.inverse_rms = 1};
    if (norm.weight)
        inputs.inverse_rms = inverse_rms(x, job->projection->matrix->shape.n_inputs, norm.epsilon);
    ptrdiff_t n_forms = locate_rounded(job, 1, 0, 0) == job->inputs.data ? 1 : 2;
    for (int32_t block = 0; block < job->inputs.n_blocks; block += inputs.n_blocks) {
        inputs.x = x + (ptrdiff_t)block * ISB_BLOCK;
        inputs.gains = norm.weight ? norm.weight + (ptrdiff_t)block * ISB_BLOCK : NULL;
        inputs.n_blocks = count_slice_blocks(job, block);
        for (ptrdiff_t half = 0; half < n_forms; half++)
            job->integers->round_row(job->strip.encodings[half], &inputs,
                                     locate_rounded(job, half, row, block));
    }
}

static void pack_inputs_task(const void *context, int32_t group, int32_t thread)
{
    (void)thread;
    const isb_product_job *job = context;
    const isb_projection *projection = job->projection;
    ptrdiff_t n_inputs = projection->matrix->shape.n_inputs;
    for (int32_t i = 0; i < rows_in_group(&job->inputs, group); i++) {
        int32_t row = group * GROUP_ROWS + i;
        int32_t source = projection->picked_rows ? projection->picked_rows[row] : row;
        const float *x =
            job->members ? locate_member(job, job->grouped->input, row)
                         : (const float *)projection->input + source * isb_input_stride(projection);
        if (job->integers)
            round_inputs(job, row, x);
        else
            pack_row(job->inputs, row, x, n_inputs, projection->norm);
    }
}

/* Some blocks of one strip. */
typedef struct slice {
    int32_t strip;
    int32_t first_block;
    int32_t end_block;
    const char *weights;
} slice;

/* Many rows' inputs outgrow the caches, so a slice of them meets every strip before the next is
 * read. Few rows finish a strip at a time, which reads the weights as one stream. */
KERNEL_INLINE slice slice_at(const isb_product_job *job, const slab *outputs, int32_t n_slices,
                             int32_t turn)
{
    int32_t n_blocks = job->inputs.n_blocks;
    bool few_rows = (outputs->end_group - outputs->first_group) * GROUP_ROWS <= FEW_ROWS;
    int32_t n_abreast = few_rows ? 1 : outputs->end_strip - outputs->first_strip;
    int32_t index = turn / n_abreast % n_slices;
    slice next = {
        .strip = turn / n_abreast / n_slices * n_abreast + turn % n_abreast,
        .first_block = isb_share_start(n_blocks, n_slices, index),
        .end_block = isb_share_start(n_blocks, n_slices, index + 1),
    };
    size_t block = (size_t)(outputs->first_strip + next.strip) * n_blocks + next.first_block;
    next.weights =
        (const char *)job->projection->matrix->data + block * isb_block_bytes(job->packing);
    return next;
}

static void multiply_slab(const isb_product_job *job, const slab *outputs)
{
    /* Slices keep weights in L1 for the next group or pass, so a lone one needs none. */
    bool lone = outputs->end_group - outputs->first_group == 1 &&
                takes_one_pass(rows_in_group(&job->inputs, outputs->first_group));
    int32_t n_slices = lone ? 1 : ISB_CEIL_DIV(job->inputs.n_blocks, SLICE_BLOCKS);
    slice next = slice_at(job, outputs, n_slices, 0);
    for (int32_t turn = 0; turn < n_slices * (outputs->end_strip - outputs->first_strip); turn++) {
        slice now = next;
        next = slice_at(job, outputs, n_slices, turn + 1);
        group_product product = {
            .weights = now.weights,
            .packing = job->packing,
            .n_blocks = now.end_block - now.first_block,
            .sums = outputs->sums + (size_t)now.strip * outputs->sums_stride,
            .continues = now.first_block > 0,
            .ahead = lone ? now.weights + LONE_AHEAD_BYTES : next.weights,
        };
        multiply_groups(product, &job->inputs, outputs->first_group, outputs->end_group,
                        now.first_block);
    }
}

/* Each stream is a run of the slab's strips. */
static void stream_strips(const isb_product_job *job, const slab *outputs)
{
    const ptrdiff_t n_strips = outputs->end_strip - outputs->first_strip;
    const ptrdiff_t n_each = ISB_CEIL_DIV(n_strips, N_STREAMS);
    const ptrdiff_t n_blocks = job->inputs.n_blocks;
    const size_t block_bytes = isb_block_bytes(job->packing);
    const char *weights =
        (const char *)job->projection->matrix->data + outputs->first_strip * n_blocks * block_bytes;
    group_product product = {.packing = job->packing,
                             .n_rows = job->inputs.n_rows,
                             .n_blocks = 1,
                             .ahead_bytes = block_bytes};
    for (ptrdiff_t turn = 0; turn < n_each; turn++) {
        for (ptrdiff_t block = 0; block < n_blocks; block++) {
            product.inputs = locate_inputs(&job->inputs, 0, block);
            product.continues = block > 0;
            for (ptrdiff_t strip = turn; strip < n_strips; strip += n_each) {
                product.weights = weights + (strip * n_blocks + block) * block_bytes;
                product.ahead = product.weights + STREAM_AHEAD_BYTES;
                product.sums = outputs->sums + strip * outputs->sums_stride;
                multiply_group(&product);
            }
        }
    }
}

/* The slab's rows times one slice of one of its panels. */
static isb_panel_product describe_panel(const isb_product_job *job, const slab *outputs,
                                        size_t panel, int32_t first_block)
{
    int32_t first_row = outputs->first_group * GROUP_ROWS;
    int32_t n_blocks = count_slice_blocks(job, first_block);
    size_t half = panel % 2;
    isb_encoding encoding = job->strip.encodings[half];
    size_t offset =
        (outputs->first_strip + panel / 2) * job->strip.end + half * job->strip.second_panel;
    return (isb_panel_product){
        .encoding = encoding,
        .n_rows = ISB_MIN(outputs->end_group * GROUP_ROWS, job->inputs.n_rows) - first_row,
        .n_blocks = n_blocks,
        .continues = first_block > 0,
        .weights = (const char *)job->projection->matrix->data + offset +
                   (first_block ? isb_panel_bytes(encoding, first_block) : 0),
        .inputs = locate_rounded(job, (ptrdiff_t)half, first_row, first_block),
        .row_bytes = (size_t)n_blocks * isb_rounded_block_bytes(encoding),
        .sums = outputs->sums + panel / 2 * outputs->sums_stride + half * ISB_LANES,
        .n_panels = 1,
    };
}

/* Slices take turns as in slice_at, but with a panel in place of a strip. */
static isb_panel_product panel_slice_at(const isb_product_job *job, const slab *outputs,
                                        int32_t n_slices, int32_t turn)
{
    int32_t n_abreast =
        job->inputs.n_rows <= FEW_ROWS ? 1 : 2 * (outputs->end_strip - outputs->first_strip);
    int32_t panel = turn / n_abreast / n_slices * n_abreast + turn % n_abreast;
    return describe_panel(job, outputs, (size_t)panel,
                          turn / n_abreast % n_slices * ISB_INTEGER_SLICE_BLOCKS);
}

static void multiply_panels(const isb_product_job *job, const slab *outputs)
{
    if (job->integers->begin)
        job->integers->begin();
    int32_t n_slices = ISB_CEIL_DIV(job->inputs.n_blocks, ISB_INTEGER_SLICE_BLOCKS);
    isb_panel_product next = panel_slice_at(job, outputs, n_slices, 0);
    for (int32_t turn = 0; turn < 2 * (outputs->end_strip - outputs->first_strip) * n_slices;
         turn++) {
        isb_panel_product now = next;
        next = panel_slice_at(job, outputs, n_slices, turn + 1);
        now.ahead = next.weights;
        job->integers->multiply(&now);
    }
    if (job->integers->end)
        job->integers->end();
}

/* In the streams of stream_strips. */
static void stream_panels(const isb_product_job *job, const slab *outputs)
{
    int32_t n_strips = outputs->end_strip - outputs->first_strip;
    int32_t n_each = ISB_CEIL_DIV(n_strips, N_STREAMS);
    for (int32_t panel = 0; panel < 2 * n_each; panel++) {
        isb_panel_product product = describe_panel(job, outputs, (size_t)panel, 0);
        product.n_panels = ISB_CEIL_DIV(n_strips - panel / 2, n_each);
        product.panel_bytes = (size_t)n_each * job->strip.end;
        product.panel_sums = (size_t)n_each * outputs->sums_stride;
        job->integers->stream(&product);
    }
}

/* 16 sums, of which `n` are outputs, with the bias of the matrix's rows from `matrix_row` on. */
KERNEL_INLINE vec load_biased(const float *sums, const float *bias, ptrdiff_t matrix_row,
                              ptrdiff_t n)
{
    vec y = vec_load(sums);
    return bias ? vec_add(y, vec_load_first(bias + matrix_row, n, 0)) : y;
}

/* Activations are fp32 here, so two of the three stores are the same. */
KERNEL_INLINE void finish_outputs(const isb_product_job *job, const slab *outputs, ptrdiff_t row,
                                  const float *sums, isb_epilogue epilogue, bool gated)
{
    const isb_projection *projection = job->projection;
    const float *bias = projection->bias;
    ptrdiff_t n_outputs = isb_count_outputs(&projection->matrix->shape);
    ptrdiff_t strip_outputs = gated ? ISB_LANES : ISB_STRIP;
    ptrdiff_t stride = isb_output_stride(projection);
    float *output = job->members ? locate_member(job, job->grouped->output, row)
                                 : (float *)projection->output + row * stride;
    const float *ahead = job->members ? output : output + OUTPUT_AHEAD_ROWS * stride;
    for (ptrdiff_t strip = outputs->first_strip; strip < outputs->end_strip; strip++) {
        ptrdiff_t first = strip * strip_outputs;
        for (ptrdiff_t at = first; at < ISB_MIN(first + strip_outputs, n_outputs);
             at += ISB_LANES) {
            ptrdiff_t n = n_outputs - at;
            __builtin_prefetch(ahead + at);
            vec y = activate(epilogue.activation, load_biased(sums + (at - first), bias, at, n));
            if (gated)
                y = vec_mul(y, load_biased(sums + ISB_LANES, bias, n_outputs + at, n));
            if (epilogue.store == ISB_ADD_F32)
                y = vec_add(vec_load_first(output + at, n, 0), y);
            vec_store_first(output + at, n, y);
        }
        sums += outputs->sums_stride;
    }
}

/* The two commonest forms are compiled apart, which saves a prefill half a percent. */
static void finish_row(const isb_product_job *job, const slab *outputs, ptrdiff_t row,
                       const float *sums)
{
    const isb_epilogue epilogue = job->projection->epilogue;
    const bool gated = job->projection->matrix->shape.gated;
    if (gated && epilogue.activation == ISB_SILU && epilogue.store != ISB_ADD_F32)
        finish_outputs(job, outputs, row, sums, (isb_epilogue){ISB_SILU, ISB_STORE}, true);
    else if (!gated && epilogue.activation == ISB_IDENTITY)
        finish_outputs(job, outputs, row, sums, (isb_epilogue){ISB_IDENTITY, epilogue.store},
                       false);
    else
        finish_outputs(job, outputs, row, sums, epilogue, gated);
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
    /* So few rows leave room for the sums of longer streams. */
    bool streams = job->inputs.n_rows <= (job->integers ? ISB_STREAMED_ROWS : STREAMED_ROWS);
    int32_t n_slabs = ISB_CEIL_DIV(n_strips, SLAB_STRIPS * (streams ? N_STREAMS : 1));
    _Static_assert(N_STREAMS * (ISB_TILE_ROWS + 1) <= BAND_GROUPS * GROUP_ROWS, "they do not fit");

    if (!job->integers)
        begin_products();
    for (int32_t i = 0; i < n_slabs; i++) {
        next.first_strip = first_strip + isb_share_start(n_strips, n_slabs, i);
        next.end_strip = first_strip + isb_share_start(n_strips, n_slabs, i + 1);
        if (job->integers)
            (streams ? stream_panels : multiply_panels)(job, &next);
        else
            (streams ? stream_strips : multiply_slab)(job, &next);
        for (ptrdiff_t row = 0; row < n_rows; row++)
            finish_row(job, &next, first_row + row, next.sums + row * ISB_STRIP);
    }
    if (!job->integers)
        end_products();
}

#endif
