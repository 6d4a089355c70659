/* What the products with quantised matrices do with their sums. Their order is that of
 * product/epilogue.cuh.
 *
 * The weights are the tensor cores' first operand, so a thread has sums of two outputs for many
 * rows. They pass through shared memory, a few rows at a time, to be stored along the rows.
 *
 * Test: tests/same/slabs.c */
#ifndef ISB_BACKEND_CUDA_SLABS_EPILOGUE_CUH
#define ISB_BACKEND_CUDA_SLABS_EPILOGUE_CUH

#include "backend/cuda/product/groups.cuh"
#include "backend/cuda/slabs/layout.cuh"

__device__ inline const char *find_panel(const isb_slab_product &product, const group_tile &tile,
                                         int panel, int chunk_bytes)
{
    const isb_matrix &first = product.groups.first_matrix;
    /* A tile at the edge takes the last panel again, and drops those sums. */
    int64_t index = min(tile.panel + panel, count_panels(product.groups) - 1);
    return static_cast<const char *>(first.data) + tile.matrix * product.matrix_bytes +
           index * count_chunks(first.shape) * chunk_bytes;
}

inline bool has_epilogue(const isb_slab_product &product)
{
    return product_forms::has({product.groups.projection.activation, product.store},
                              product.groups.first_matrix.shape);
}

/* Lives in shared memory. */
template <int ROWS, int PANELS> struct __align__(16) turned_sums
{
    float sums[ROWS][ISB_MAX(PANELS, 2) * ISB_PANEL_ROWS + 4];
    int members[ROWS]; /* as find_member gives them */

    /* Takes the rows of one pass from a warp's sums for two slabs, laid out as by multiply_add for
     * one run of 8 rows after another. If a warp has only one, the empty sums go to a spare panel:
     * were they unused, the assembler would make each wgmma wait for the last. */
    template <int SLABS, int N>
    __device__ void take(const float(&own)[N], int pass, int first_slab, int lane)
    {
        float *first = &sums[lane % 4 * 2][first_slab * SLAB_ROWS + lane / 4];
        constexpr int stride = sizeof sums[0] / sizeof(float);
#pragma unroll
        for (int each = 0; each < 2 * N / ROWS; each++) {
            if (each != pass)
                continue;
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++)
                first[(i / 4 * 8 + i % 2) * stride +
                      i % 4 / 2 * (SLABS > 1 ? SLAB_ROWS : ISB_PANEL_ROWS)] =
                    own[each * ROWS / 2 + i];
        }
    }

    template <typename Form, int THREADS>
    __device__ void finish_as(const isb_slab_product &job, int first_panel, int thread) const
    {
        const isb_places &output = job.groups.projection.output;
        isb_product product = {nullptr,     0, job.groups.first_matrix, job.bias, {},
                               output.data, 0, output.row_stride};
        constexpr int width = Form::gated ? HALF_PANEL : ISB_PANEL_ROWS;
        constexpr int quads = PANELS * width / 4;
        int at = thread % quads * 4, column = first_panel * width + at;
        float factor = restoring_factor(product.matrix.shape.encoding);
        auto fetch = [&](const float *from, int output) {
            float4 y = *reinterpret_cast<const float4 *>(from);
            return biased<false>(product, {y.x * factor, y.y * factor, y.z * factor, y.w * factor},
                                 output);
        };
#pragma unroll 1
        for (int row = thread / quads; row < ROWS; row += THREADS / quads) {
            if (members[row] < 0)
                continue;
            const float *from = &sums[row][at / width * ISB_PANEL_ROWS + at % width];
            float4 y = Form::activate(fetch(from, column));
            if constexpr (Form::gated) {
                float4 v = fetch(from + HALF_PANEL, column + product.matrix.shape.n_rows / 2);
                y = {y.x * v.x, y.y * v.y, y.z * v.z, y.w * v.w};
            }
            write_outputs<Form, false>(product, offset_of(output, members[row]), column, y);
        }
    }

    /* THREADS threads call this, and meet before and after. */
    template <int THREADS>
    __device__ void finish(const isb_slab_product &job, int first_panel, int thread) const
    {
        product_forms::choose(
            {job.groups.projection.activation, job.store}, job.groups.first_matrix.shape,
            [&](auto chosen) { finish_as<decltype(chosen), THREADS>(job, first_panel, thread); });
    }
};

#endif
