/* A warp's band of a chunk's outputs: see scan_chunk.cuh. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_SCAN_FINISHER_CUH
#define ISB_BACKEND_CUDA_RECURRENT_SCAN_FINISHER_CUH

#include "backend/cuda/recurrent/scan_chunk.cuh"

/* How y passes from one warp to another. */
struct band_sums {
    float4 quads[4][WARP];
};

/* Outputs are held transposed: y[half][i] is the band's row lane / 4 + 4 (i & 2), at
 * token_of(half, i). x[half][i / 2] holds the same places. A keeper begins y. */
struct finisher {
    const head_walk &walk;
    int band;
    float d = walk.scan.d ? walk.scan.d[walk.head] : 0;
    uint32_t x[2][4];
    float y[2][8];

    __device__ static int token_of(int half, int i)
    {
        return 16 * half + (i & 4) * 2 + threadIdx.x % 4 * 2 + (i & 1);
    }

    __device__ void load_x(uint32_t rows)
    {
        int row_bytes = padded_bytes(walk.scan.head_width);
        rows += offset_by_columns(row_bytes) + band * 32;
        load_matrices_transposed(x[0], rows);
        load_matrices_transposed(x[1], rows + 16 * row_bytes);
    }

    __device__ void give(band_sums &to) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *sums = y[i / 2] + i % 2 * 4;
            to.quads[i][threadIdx.x % WARP] = {sums[0], sums[1], sums[2], sums[3]};
        }
    }

    __device__ void take(const band_sums &from)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 quad = from.quads[i][threadIdx.x % WARP];
            float *sums = y[i / 2] + i % 2 * 4;
            sums[0] = quad.x, sums[1] = quad.y, sums[2] = quad.z, sums[3] = quad.w;
        }
    }

    /* With FEW tokens, most of the chunk has no output. */
    template <bool FEW = false> __device__ void finish(int chunk, const m_tile &m)
    {
        uint32_t m_rows = shared_address(m.bytes) + offset_by_columns(M_ROW_BYTES);
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const uint32_t finite[] = {make_finite(x[s][0]), make_finite(x[s][1]),
                                       make_finite(x[s][2]), make_finite(x[s][3])};
#pragma unroll
            for (int t = s; t < 2; t++) {
                uint32_t block[4];
                load_matrices(block, m_rows + 16 * t * M_ROW_BYTES + 32 * s);
                multiply_add(y[t], finite, block[0], block[1]);
                multiply_add(y[t] + 4, finite, block[2], block[3]);
            }
        }
        write_outputs<FEW>(walk.span(chunk));
    }

    /* Four consecutive outputs of token 8 * `quarter` + lane / 4. */
    __device__ uint2 four_outputs(int quarter) const
    {
        auto transposed = [&](int i) {
            float2 own = unpack_bf16(x[quarter / 2][i]);
            const float *sums = y[quarter / 2] + 2 * i;
            return transpose(pack_bf16(fmaf(d, own.x, sums[0]), fmaf(d, own.y, sums[1])));
        };
        uint32_t upper = transposed(quarter % 2 * 2), lower = transposed(quarter % 2 * 2 + 1);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, threadIdx.x % 2 ? upper : lower, 1);
        return threadIdx.x % 2 ? uint2{traded, lower} : uint2{upper, traded};
    }

    __device__ static uint32_t gated(uint32_t y_pair, uint32_t z_pair)
    {
        float2 value = unpack_bf16(y_pair), z = unpack_bf16(z_pair);
        return pack_bf16(value.x * silu(z.x), value.y * silu(z.y));
    }

    template <bool FEW> __device__ void write_outputs(chunk_span at) const
    {
        const isb_scan &scan = walk.scan;
        int lane = threadIdx.x % WARP;
        int column = walk.head * scan.head_width + band * 16 + lane % 2 * 8 + (lane & 2) * 2;
        uint2 outputs[CHUNK / 8];
#pragma unroll
        for (int i = 0; i < CHUNK / 8; i++)
            outputs[i] = !FEW || at.has_any(8 * i, 8) ? four_outputs(i) : uint2{};
        if (scan.z.data) {
#pragma unroll
            for (int i = 0; i < CHUNK / 8; i++) {
                const bf16 *from = row_of(scan.z, at.row + 8 * i + lane / 4) + column;
                uint2 z =
                    at.has(8 * i + lane / 4) ? *reinterpret_cast<const uint2 *>(from) : uint2{};
                outputs[i] = {gated(outputs[i].x, z.x), gated(outputs[i].y, z.y)};
            }
        }
        bf16 *to = row_of(scan.y, at.row + lane / 4) + column;
#pragma unroll
        for (int i = 0; i < CHUNK / 8; i++, to += 8 * scan.y.stride)
            if (at.has(8 * i + lane / 4))
                *reinterpret_cast<uint2 *>(to) = outputs[i];
    }
};

#endif
