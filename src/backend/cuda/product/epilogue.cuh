/* What the product kernels do with their sums.
 *
 *     y[m][n] = sum over k of x[m][k] * w[n][k]
 *
 * Order:   one chain of tensor-core steps of 16, k ascending from a sum of +0, never split; then
 *          the bias, or +0. mma.sync and wgmma give the same bits for it.
 * Free:    tiling and scheduling over m and n.
 * Rounds:  outputs that are activations.
 * Padding: no row reaches another.
 * Test:    tests/same/ */
#ifndef ISB_BACKEND_CUDA_PRODUCT_EPILOGUE_CUH
#define ISB_BACKEND_CUDA_PRODUCT_EPILOGUE_CUH

#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/ptx.cuh"

__device__ inline float squared_relu(float y)
{
    return y < 0 ? 0 : y * y;
}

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

/* A thread's four consecutive outputs, from `column` on, out of the 8 sums of a half panel. */
template <bool PLAIN>
__device__ inline float4 biased(const isb_product &product, const float *sums, int column)
{
    float bias[4] = {};
    if (!PLAIN && product.bias) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            bias[i] = product.bias[min(column + i, product.matrix.shape.n_rows - 1)];
    }
    return {sums[0] + bias[0], sums[1] + bias[1], sums[4] + bias[2], sums[5] + bias[3]};
}

template <isb_epilogue EPILOGUE> __device__ inline int count_outputs(const isb_product &product)
{
    return product.matrix.shape.n_rows / (EPILOGUE == ISB_SWIGLU ? 2 : 1);
}

template <isb_epilogue EPILOGUE, bool PLAIN>
__device__ inline void write_outputs(const isb_product &product, int64_t start, int column,
                                     float4 y)
{
    int width = count_outputs<EPILOGUE>(product);
    if (!PLAIN && column >= width)
        return;
    if constexpr (EPILOGUE == ISB_RELU2)
        y = {squared_relu(y.x), squared_relu(y.y), squared_relu(y.z), squared_relu(y.w)};
    int64_t at = start + column;
    float *wide = static_cast<float *>(product.output) + at;
    if constexpr (EPILOGUE == ISB_ADD_F32) {
        add_to(wide, y);
    } else if constexpr (EPILOGUE != ISB_STORE_F32) {
        *reinterpret_cast<uint2 *>(static_cast<bf16 *>(product.output) + at) = pack_bf16(y);
    } else if (width % 4 == 0) {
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
template <isb_epilogue EPILOGUE, bool PLAIN, int N_SUMS>
__device__ inline void finish_panels(const isb_product &product, const float (&sums)[N_SUMS],
                                     int lower, int64_t start, int first_panel)
{
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int panel = 0; panel < N_SUMS / 16; panel++) {
        const float *half = sums + 16 * panel + 2 * lower;
        if constexpr (EPILOGUE == ISB_SWIGLU) {
            int column = (first_panel + panel) * HALF_PANEL + lane % 4 * 4;
            float4 g = biased<PLAIN>(product, half, column);
            float4 v = biased<PLAIN>(product, half + 8, column + product.matrix.shape.n_rows / 2);
            write_outputs<EPILOGUE, PLAIN>(
                product, start, column,
                {silu(g.x) * v.x, silu(g.y) * v.y, silu(g.z) * v.z, silu(g.w) * v.w});
        } else {
            int column = (first_panel + panel) * ISB_PANEL_ROWS + lane % 4 * 4;
            write_outputs<EPILOGUE, PLAIN>(product, start, column,
                                           biased<PLAIN>(product, half, column));
            column += HALF_PANEL;
            write_outputs<EPILOGUE, PLAIN>(product, start, column,
                                           biased<PLAIN>(product, half + 8, column));
        }
    }
}

/* A thread's sums for its upper or its lower row, whose outputs begin `start` values in. */
template <isb_epilogue EPILOGUE, int N_SUMS>
__device__ inline void finish_row(const isb_product &product, const float (&sums)[N_SUMS],
                                  int lower, int64_t start, int first_panel)
{
    int end = (first_panel + N_SUMS / 16) * ISB_PANEL_ROWS;
    if (N_SUMS >= 64 && !product.bias && end <= product.matrix.shape.n_rows)
        finish_panels<EPILOGUE, true>(product, sums, lower, start, first_panel);
    else
        finish_panels<EPILOGUE, false>(product, sums, lower, start, first_panel);
}

template <isb_epilogue EPILOGUE, int N_SUMS>
__device__ inline void finish_as(const isb_product &product, const float (&sums)[N_SUMS],
                                 int first_row, int first_panel, int min_row)
{
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        int row = first_row + threadIdx.x % WARP / 4 + 8 * lower;
        if (row >= min_row && row < product.n_rows)
            finish_row<EPILOGUE>(product, sums, lower,
                                 int64_t(row) * count_outputs<EPILOGUE>(product), first_panel);
    }
}

/* Takes a warp's sums for 16 rows and N_SUMS / 16 panels. Rows before `min_row` are dropped. */
template <int N_SUMS>
__device__ inline void finish(const isb_product &product, const float (&sums)[N_SUMS],
                              int first_row, int first_panel, int min_row)
{
    switch (product.epilogue) {
    case ISB_STORE:
        return finish_as<ISB_STORE>(product, sums, first_row, first_panel, min_row);
    case ISB_STORE_F32:
        return finish_as<ISB_STORE_F32>(product, sums, first_row, first_panel, min_row);
    case ISB_ADD_F32:
        return finish_as<ISB_ADD_F32>(product, sums, first_row, first_panel, min_row);
    case ISB_RELU2:
        return finish_as<ISB_RELU2>(product, sums, first_row, first_panel, min_row);
    case ISB_SWIGLU:
        return finish_as<ISB_SWIGLU>(product, sums, first_row, first_panel, min_row);
    }
}

#endif
