/* What the product (GEMM) kernels do with their sums.
 *
 *     y[m][n] = sum over k of x[m][k] * w[n][k]
 *
 * Order:   one chain of tensor-core steps of 16, k ascending from a sum of +0, never split; then
 *          the bias, or +0. mma.sync and wgmma give the same bits for it.
 * Free:    tiling and scheduling over m and n.
 * Rounds:  outputs that are activations.
 * Padding: no row reaches another.
 * Test:    tests/same/product.c */
#ifndef ISB_BACKEND_CUDA_PRODUCT_EPILOGUE_CUH
#define ISB_BACKEND_CUDA_PRODUCT_EPILOGUE_CUH

#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/activations.cuh"

/* An epilogue that is known when compiling. */
template <isb_activation ACTIVATION, isb_store STORE, bool GATED = false> struct form {
    static constexpr isb_store store = STORE;
    static constexpr bool gated = GATED;

    __host__ __device__ static bool is(isb_epilogue epilogue, const isb_matrix_shape &shape)
    {
        return epilogue.activation == ACTIVATION && epilogue.store == STORE && shape.gated == GATED;
    }
    __device__ static float activate(float y)
    {
        return ::activate(ACTIVATION, y);
    }
    __device__ static float4 activate(float4 y)
    {
        return {activate(y.x), activate(y.y), activate(y.z), activate(y.w)};
    }
};

template <typename... Forms> struct form_list {
    static bool has(isb_epilogue epilogue, const isb_matrix_shape &shape)
    {
        return (Forms::is(epilogue, shape) || ...);
    }
    /* Calls `use` with the form that matches. */
    template <typename Use>
    __device__ static void choose(isb_epilogue epilogue, const isb_matrix_shape &shape, Use use)
    {
        (void)((Forms::is(epilogue, shape) && (use(Forms{}), true)) || ...);
    }
};

/* Each form is compiled into every tiling, so only those in use are listed. The launchers refuse
 * the others. */
using swiglu = form<ISB_SILU, ISB_STORE, true>;
using geglu = form<ISB_GELU_TANH, ISB_STORE, true>;
using grouped_forms =
    form_list<swiglu, form<ISB_IDENTITY, ISB_STORE>, form<ISB_RELU2, ISB_STORE>, geglu>;
using product_forms =
    form_list<form<ISB_IDENTITY, ISB_STORE>, form<ISB_IDENTITY, ISB_ADD_F32>, swiglu,
              form<ISB_IDENTITY, ISB_STORE_F32>, form<ISB_RELU2, ISB_STORE>, geglu>;

/* Each output is added to once, so the order is fixed. A reduction saves waiting for a load. */
__device__ inline void add_to(float *output, float4 y)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(output), "f"(y.x), "f"(y.y),
                 "f"(y.z), "f"(y.w)
                 : "memory");
#else
    atomicAdd(output, y.x);
    atomicAdd(output + 1, y.y);
    atomicAdd(output + 2, y.z);
    atomicAdd(output + 3, y.w);
#endif
}

/* A thread's four consecutive outputs, out of the 8 sums of a half panel. */
__device__ inline float4 own_outputs(const float *sums)
{
    return {sums[0], sums[1], sums[4], sums[5]};
}

/* The outputs from `column` on. */
template <bool PLAIN>
__device__ inline float4 biased(const isb_product &product, float4 y, int column)
{
    float bias[4] = {};
    if (!PLAIN && product.bias) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            bias[i] = product.bias[min(column + i, product.matrix.shape.n_rows - 1)];
    }
    return {y.x + bias[0], y.y + bias[1], y.z + bias[2], y.w + bias[3]};
}

template <typename Form>
__device__ inline void write_output(const isb_product &product, int64_t at, float y)
{
    float *wide = static_cast<float *>(product.output) + at;
    if constexpr (Form::store == ISB_ADD_F32)
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(wide), "f"(y) : "memory");
    else if constexpr (Form::store == ISB_STORE)
        static_cast<bf16 *>(product.output)[at] = to_bf16(y);
    else
        *wide = y;
}

template <typename Form, bool PLAIN>
__device__ inline void write_outputs(const isb_product &product, int64_t start, int column,
                                     float4 y)
{
    int width = product.matrix.shape.n_rows / (Form::gated ? 2 : 1);
    if (!PLAIN && column >= width)
        return;
    int64_t at = start + column;
    float *wide = static_cast<float *>(product.output) + at;
    if constexpr (Form::store == ISB_ADD_F32) {
        add_to(wide, y);
    } else if constexpr (Form::store == ISB_STORE) {
        *reinterpret_cast<uint2 *>(static_cast<bf16 *>(product.output) + at) = pack_bf16(y);
    } else if ((width | int(product.output_stride)) % 4 == 0) {
        *reinterpret_cast<float4 *>(wide) = y;
    } else { /* a vocabulary may have any size */
        const float values[] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (column + i < width)
                wide[i] = values[i];
    }
}

/* PLAIN panels have no bias and lie wholly in the matrix, so their code has no branch. */
template <typename Form, bool PLAIN, int N_SUMS>
__device__ inline void finish_panels(const isb_product &product, const float (&sums)[N_SUMS],
                                     int lower, int64_t start, int first_panel)
{
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int panel = 0; panel < N_SUMS / 16; panel++) {
        const float *half = sums + 16 * panel + 2 * lower;
        if constexpr (Form::gated) {
            int column = (first_panel + panel) * HALF_PANEL + lane % 4 * 4;
            float4 g = Form::activate(biased<PLAIN>(product, own_outputs(half), column));
            float4 v = biased<PLAIN>(product, own_outputs(half + 8),
                                     column + product.matrix.shape.n_rows / 2);
            write_outputs<Form, PLAIN>(product, start, column,
                                       {g.x * v.x, g.y * v.y, g.z * v.z, g.w * v.w});
        } else {
            int column = (first_panel + panel) * ISB_PANEL_ROWS + lane % 4 * 4;
            write_outputs<Form, PLAIN>(
                product, start, column,
                Form::activate(biased<PLAIN>(product, own_outputs(half), column)));
            column += HALF_PANEL;
            write_outputs<Form, PLAIN>(
                product, start, column,
                Form::activate(biased<PLAIN>(product, own_outputs(half + 8), column)));
        }
    }
}

/* A thread's sums for its upper or its lower row, whose outputs begin `start` values in. */
template <typename Form, int N_SUMS>
__device__ inline void finish_row(const isb_product &product, const float (&sums)[N_SUMS],
                                  int lower, int64_t start, int first_panel)
{
    int end = (first_panel + N_SUMS / 16) * ISB_PANEL_ROWS;
    if (N_SUMS >= 64 && !product.bias && end <= product.matrix.shape.n_rows)
        finish_panels<Form, true>(product, sums, lower, start, first_panel);
    else
        finish_panels<Form, false>(product, sums, lower, start, first_panel);
}

template <typename Form, int N_SUMS>
__device__ inline void finish_as(const isb_product &product, const float (&sums)[N_SUMS],
                                 int first_row, int first_panel, int min_row)
{
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        int row = first_row + threadIdx.x % WARP / 4 + 8 * lower;
        if (row >= min_row && row < product.n_rows)
            finish_row<Form>(product, sums, lower, row * product.output_stride, first_panel);
    }
}

/* Takes a warp's sums for 16 rows and N_SUMS / 16 panels. Rows before `min_row` are dropped. */
template <int N_SUMS>
__device__ inline void finish(const isb_product &product, const float (&sums)[N_SUMS],
                              int first_row, int first_panel, int min_row)
{
    product_forms::choose(product.epilogue, product.matrix.shape, [&](auto chosen) {
        finish_as<decltype(chosen)>(product, sums, first_row, first_panel, min_row);
    });
}

#endif
