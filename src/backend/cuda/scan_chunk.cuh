/* One head of one sequence, walked in chunks of 32 tokens counted from the sequence's start. With
 * L[t] the running sum of a * step inside the chunk, and S the state before it:
 *
 *     y[t] = e^L[t] S c[t] + sum over s <= t of M[t][s] x[s] + d x[t]
 *     M[t][s] = (c[t] . b[s]) e^(L[t] - L[s]) step[s]
 *     S' = e^L[31] S + sum over s of (e^(L[31] - L[s]) step[s] x[s]) b[s]^T
 *
 * A call that starts or ends inside a chunk computes its own rows of the same formula, from the
 * chunk's earlier inputs, which the slot keeps. A feeder does all that does not need S; a keeper
 * holds 16 rows of S in each warp's registers and does the rest.
 *
 * Order:   L is a doubling scan over the lanes; the products are chains of tensor-core steps of 16.
 * Rounds:  S, M and the weighted x as they enter a product; y, and again after a gate z.
 * Padding: a chunk's other tokens are never loaded, and may hold anything. M is masked by selection
 *          and x is made finite before it meets M, so no token is spoiled by a later one.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CUDA_SCAN_CHUNK_CUH
#define ISB_BACKEND_CUDA_SCAN_CHUNK_CUH

#include "backend/cuda/eight.cuh"
#include "backend/cuda/scan_state.cuh"

/* Rows in shared memory are 16 bytes longer than their data, to spread them over the banks. */
__host__ __device__ constexpr int padded_bytes(int n_values)
{
    return 2 * n_values + 16;
}

/* A stage is a chunk's b, c and x. */
__host__ __device__ inline int stage_bytes(const isb_scan &scan)
{
    return CHUNK * (2 * padded_bytes(scan.state_width) + padded_bytes(scan.head_width));
}

constexpr int M_ROW_BYTES = padded_bytes(CHUNK);

struct __align__(16) m_tile
{
    char bytes[CHUNK * M_ROW_BYTES];
};

/* One value for each token of a chunk. */
struct __align__(16) factors
{
    float step[CHUNK];
    float level[CHUNK]; /* L, in powers of two */
    float keep[CHUNK];  /* e^L */
    float weight[CHUNK];
};

/* Tokens `first` to below `end` of a chunk are this call's, and token 0 is or would be at `row`. */
struct chunk_span {
    int row, first, end;

    __device__ bool has(int token) const
    {
        return token >= first && token < end;
    }
};

struct head_walk {
    const isb_scan &scan;
    sequence seq;
    int head;
    head_status status;

    __device__ scan_slot slot() const
    {
        return {seq.slot, scan};
    }
    __device__ int n_tokens() const
    {
        return status.n_pending + seq.length;
    }
    __device__ bool ends_a_chunk() const
    {
        return n_tokens() >= CHUNK;
    }
    __device__ chunk_span span(int chunk) const
    {
        int before = chunk * CHUNK - status.n_pending;
        return {seq.start + before, max(-before, 0), min(seq.length - before, CHUNK)};
    }
};

__device__ inline float softplus(float x)
{
    float e = power_of_two(x * LOG2_E);
    float small = e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1);
    return x > 20 ? x : e < 0.03F ? small : binary_log(1 + e) * (1 / LOG2_E);
}

/* Where in a tile a lane points ldmatrix, for 16 rows by 16 values: to get them as an operand a, or
 * transposed as an operand b; and to get them as an operand b, or transposed as an operand a. */
__device__ inline int offset_by_rows(int row_bytes)
{
    return threadIdx.x % 16 * row_bytes + (threadIdx.x & 16);
}

__device__ inline int offset_by_columns(int row_bytes)
{
    return (threadIdx.x % 8 + (threadIdx.x & 16) / 2) * row_bytes + (threadIdx.x & 8) * 2;
}

template <int STATE_WIDTH> struct feeder {
    static constexpr int ROW_BYTES = padded_bytes(STATE_WIDTH);
    static constexpr int C_OFFSET = CHUNK * ROW_BYTES;
    static constexpr int X_OFFSET = 2 * C_OFFSET;

    const head_walk &walk;
    int thread, n_threads; /* among the feeding warps */
    int group = walk.head / (walk.scan.n_heads / walk.scan.n_groups);
    float a = walk.scan.a[walk.head];
    float dt_bias = walk.scan.dt_bias ? walk.scan.dt_bias[walk.head] : 0;
    float pending_step = 0, pending_decay = 0; /* of the lane's token */

    /* Calls visit(offset in the stage, address) for this thread's share of some tokens' rows, in
     * pieces of 16 bytes. A token's row is at `rows` + token * `stride`. */
    template <int LANES, typename Visit>
    __device__ void for_pieces(int first, int end, int width, int offset, bf16 *rows, int stride,
                               Visit visit) const
    {
        int token = first + thread / LANES, piece = thread % LANES, hop = n_threads / LANES;
        offset += token * padded_bytes(width) + 16 * piece;
        rows += int64_t(token) * stride + 8 * piece;
#pragma unroll 1
        for (; token < end && 8 * piece < width; token += hop) {
            visit(offset, rows);
            offset += hop * padded_bytes(width);
            rows += int64_t(hop) * stride;
        }
    }

    template <typename Visit>
    __device__ void for_b(int first, int end, int offset, bf16 *rows, int stride, Visit visit) const
    {
        for_pieces<STATE_WIDTH / 8>(first, end, STATE_WIDTH, offset, rows, stride, visit);
    }

    template <typename Visit>
    __device__ void for_x(int first, int end, bf16 *rows, int stride, Visit visit) const
    {
        for_pieces<16>(first, end, walk.scan.head_width, X_OFFSET, rows, stride, visit);
    }

    __device__ void load_pending(uint32_t stage) const
    {
        auto copy = [&](int offset, const bf16 *from) { copy_async(stage + offset, from); };
        int n_pending = walk.status.n_pending;
        if (n_pending == 0)
            return;
        for_b(0, n_pending, 0, walk.slot().b(group, walk.status.buffer), STATE_WIDTH, copy);
        for_x(0, n_pending, walk.slot().x(walk.head), walk.scan.head_width, copy);
    }

    __device__ void load(int chunk, uint32_t stage) const
    {
        auto copy = [&](int offset, const bf16 *from) { copy_async(stage + offset, from); };
        const isb_scan &scan = walk.scan;
        chunk_span at = walk.span(chunk);
        if (at.end > 0) {
            int grouped = group * STATE_WIDTH;
            for_b(at.first, at.end, 0, row_of(scan.b, at.row) + grouped, scan.b.stride, copy);
            for_b(at.first, at.end, C_OFFSET, row_of(scan.c, at.row) + grouped, scan.c.stride,
                  copy);
            for_x(at.first, at.end, row_of(scan.x, at.row) + walk.head * scan.head_width,
                  scan.x.stride, copy);
        }
        commit_copies();
    }

    /* The bits of the lane's dt. Widening them waits until they are needed, a chunk later. */
    __device__ uint32_t load_dt(int chunk) const
    {
        const isb_rows &dt = walk.scan.dt;
        chunk_span at = walk.span(chunk);
        int token = thread % WARP;
        int64_t index = (at.row + token) * dt.stride + walk.head;
        return !at.has(token)          ? 0
               : dt.element == ISB_F32 ? static_cast<const uint32_t *>(dt.data)[index]
                                       : static_cast<const uint16_t *>(dt.data)[index];
    }

    __device__ float step_of(uint32_t dt_bits) const
    {
        const isb_scan &scan = walk.scan;
        float step = dt_bias + (scan.dt.element == ISB_F32    ? __uint_as_float(dt_bits)
                                : scan.dt.element == ISB_BF16 ? isb_bf16_widen(dt_bits)
                                                              : isb_f16_widen(dt_bits));
        step = scan.dt_softplus ? softplus(step) : step;
        float least = scan.dt_limit[0], most = scan.dt_limit[1];
        return least == 0 && most == 0 ? step : step < least ? least : step > most ? most : step;
    }

    /* By the warp that finds the factors. */
    __device__ void load_pending_step()
    {
        if (thread % WARP >= walk.status.n_pending)
            return;
        pending_step = walk.slot().record(walk.head)->steps[thread % WARP];
        pending_decay = walk.slot().record(walk.head)->decays[thread % WARP];
    }

    /* By one warp. An unfinished chunk's new steps go to the slot. */
    __device__ void find_factors(int chunk, uint32_t dt_bits, factors &out) const
    {
        chunk_span at = walk.span(chunk);
        int token = thread % WARP;
        float step = step_of(dt_bits);
        float level = step * a * LOG2_E;
        if (token < at.first) {
            step = pending_step;
            level = pending_decay;
        } else if (token < at.end && at.end < CHUNK && walk.seq.slot) {
            walk.slot().record(walk.head)->steps[token] = step;
            walk.slot().record(walk.head)->decays[token] = level;
        }
#pragma unroll
        for (int stride = 1; stride < CHUNK; stride *= 2) {
            float before = __shfl_up_sync(ALL_LANES, level, stride);
            level = token >= stride ? before + level : level;
        }
        out.step[token] = step;
        out.level[token] = level;
        out.keep[token] = power_of_two(level);
        out.weight[token] = power_of_two(__shfl_sync(ALL_LANES, level, CHUNK - 1) - level) * step;
    }

    /* A warp to each of the three 16x16 blocks of M that are not all zero. */
    __device__ void mix(int chunk, uint32_t stage, const factors &f, m_tile &m) const
    {
        chunk_span at = walk.span(chunk);
        int lane = thread % WARP;
#pragma unroll 1
        for (int block = thread / WARP; block < 3; block += n_threads / WARP) {
            int first_t = block > 0 ? 16 : 0, first_s = block > 1 ? 16 : 0;
            if (at.first >= first_t + 16 || at.end <= first_t)
                continue;
            uint32_t c_rows = stage + C_OFFSET + first_t * ROW_BYTES + offset_by_rows(ROW_BYTES);
            uint32_t b_rows = stage + first_s * ROW_BYTES + offset_by_columns(ROW_BYTES);
            float products[8] = {};
#pragma unroll
            for (int step = 0; step < STATE_WIDTH / 16; step++) {
                uint32_t c[4], b[4];
                load_matrices(c, c_rows + 32 * step);
                load_matrices(b, b_rows + 32 * step);
                multiply_add(products, c, b[0], b[1]);
                multiply_add(products + 4, c, b[2], b[3]);
            }
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int t = first_t + lane / 4 + i % 2 * 8, s = first_s + i / 2 * 8 + lane % 4 * 2;
                auto entry = [&](int j) {
                    float decay = power_of_two(f.level[t] - f.level[s + j]);
                    float value = products[2 * i + j] * decay * f.step[s + j];
                    return s + j <= t ? value : 0;
                };
                pairs[i] = pack_bf16(entry(0), entry(1));
            }
            char *corner =
                m.bytes + (first_t + lane / 4) * M_ROW_BYTES + 2 * first_s + lane % 4 * 4;
#pragma unroll
            for (int i = 0; i < 4; i++)
                *reinterpret_cast<uint32_t *>(corner + i % 2 * 8 * M_ROW_BYTES + i / 2 * 16) =
                    pairs[i];
        }
    }

    /* `stage` holds the unfinished chunk, if there is one. */
    __device__ void store_pending(const char *stage) const
    {
        if (!walk.seq.slot)
            return;
        auto store = [&](int offset, bf16 *to) {
            *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<const uint4 *>(stage + offset);
        };
        head_status next = {walk.n_tokens() % CHUNK, walk.status.has_state || walk.ends_a_chunk(),
                            walk.status.buffer ^ walk.ends_a_chunk()};
        chunk_span at = walk.span(walk.n_tokens() / CHUNK);
        for_x(at.first, at.end, walk.slot().x(walk.head), walk.scan.head_width, store);
        if (walk.head * walk.scan.n_groups == group * walk.scan.n_heads)
            for_b(at.first, at.end, 0, walk.slot().b(group, next.buffer), STATE_WIDTH, store);
        if (thread == 0)
            walk.slot().record(walk.head)->status = next;
    }
};

/* The block's first warps. Outputs are held transposed: y[half][i] is the warp's row lane / 4 +
 * 4 (i & 2), at token_of(half, i). x[half][i / 2] holds the same places.
 *
 * Unless the call ends a chunk and so ADVANCES the state, its rounded plane is enough. */
template <int STATE_WIDTH, bool ADVANCES> struct keeper {
    using layout = feeder<STATE_WIDTH>;
    static constexpr int STEPS = STATE_WIDTH / 16;
    static constexpr int ROW_BYTES = layout::ROW_BYTES;

    const head_walk &walk;
    float d = walk.scan.d ? walk.scan.d[walk.head] : 0;
    float state[STEPS][8];
    uint4 plane[STEPS]; /* in place of the state, unless it ADVANCES */
    uint32_t x[2][4];
    float y[2][8];

    __device__ static int token_of(int half, int i)
    {
        return 16 * half + (i & 4) * 2 + threadIdx.x % 4 * 2 + (i & 1);
    }

    __device__ static uint4 *own_part(uint16_t *plane)
    {
        return reinterpret_cast<uint4 *>(plane) + threadIdx.x / WARP * STEPS * WARP +
               threadIdx.x % WARP;
    }

    __device__ void round_state(int step, uint32_t (&out)[4]) const
    {
        const uint32_t loaded[] = {plane[step].x, plane[step].y, plane[step].z, plane[step].w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = ADVANCES ? pack_bf16(state[step][2 * i], state[step][2 * i + 1]) : loaded[i];
    }

    __device__ void load_state()
    {
        const uint4 *rounded = own_part(walk.slot().rounded(walk.head));
        const uint4 *low_bits = own_part(walk.slot().low_bits(walk.head));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            plane[step] = walk.status.has_state ? rounded[step * WARP] : uint4{};
            uint4 low = ADVANCES && walk.status.has_state ? low_bits[step * WARP] : uint4{};
            const uint32_t pairs[] = {low.x, low.y, low.z, low.w};
            eight high = unpack_eight(plane[step]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                state[step][i] = join_planes(high.values[i], pairs[i / 2] >> i % 2 * 16);
        }
    }

    __device__ void store_state() const
    {
        if (!ADVANCES || !walk.seq.slot || !walk.ends_a_chunk())
            return;
        uint4 *rounded = own_part(walk.slot().rounded(walk.head));
        uint4 *low_bits = own_part(walk.slot().low_bits(walk.head));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            auto lows = [&](int i) {
                return __byte_perm(__float_as_uint(state[step][i]),
                                   __float_as_uint(state[step][i + 1]), 0x5410);
            };
            uint32_t highs[4];
            round_state(step, highs);
            rounded[step * WARP] = {highs[0], highs[1], highs[2], highs[3]};
            low_bits[step * WARP] = {lows(0), lows(2), lows(4), lows(6)};
        }
    }

    /* All of a chunk that does not need M. */
    __device__ void begin(int chunk, uint32_t stage, const factors &f)
    {
        int x_row_bytes = padded_bytes(walk.scan.head_width);
        uint32_t x_rows =
            stage + layout::X_OFFSET + offset_by_columns(x_row_bytes) + threadIdx.x / WARP * 32;
        load_matrices_transposed(x[0], x_rows);
        load_matrices_transposed(x[1], x_rows + 16 * x_row_bytes);
        read_state(stage + layout::C_OFFSET + offset_by_columns(ROW_BYTES), f);
        if (ADVANCES && walk.span(chunk).end == CHUNK)
            advance_state(stage + offset_by_rows(ROW_BYTES), f);
    }

    __device__ void read_state(uint32_t c_rows, const factors &f)
    {
#pragma unroll
        for (int i = 0; i < 16; i++)
            y[i / 8][i % 8] = 0;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t rounded[4];
            round_state(step, rounded);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint32_t c[4];
                load_matrices(c, c_rows + 16 * half * ROW_BYTES + 32 * step);
                multiply_add(y[half], rounded, c[0], c[1]);
                multiply_add(y[half] + 4, rounded, c[2], c[3]);
            }
        }
        /* Adding +0 leaves no -0, which the zeros of M could change. */
#pragma unroll
        for (int i = 0; i < 16; i++)
            y[i / 8][i % 8] = fmaf(y[i / 8][i % 8], f.keep[token_of(i / 8, i % 8)], 0.0F);
    }

    __device__ void advance_state(uint32_t b_rows, const factors &f)
    {
        float keep = f.keep[CHUNK - 1];
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] *= keep;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t weighted[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_bf16(x[half][i]);
                const float *weights = f.weight + token_of(half, 2 * i);
                weighted[i] = pack_bf16(pair.x * weights[0], pair.y * weights[1]);
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                uint32_t b[4];
                load_matrices_transposed(b, b_rows + 16 * half * ROW_BYTES + 32 * step);
                multiply_add(state[step], weighted, b[0], b[1]);
                multiply_add(state[step] + 4, weighted, b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] = make_odd(state[i / 8][i % 8]);
    }

    __device__ void end(int chunk, const m_tile &m)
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
        write_outputs(walk.span(chunk));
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

    __device__ void write_outputs(chunk_span at) const
    {
        const isb_scan &scan = walk.scan;
        int lane = threadIdx.x % WARP;
        int column =
            walk.head * scan.head_width + threadIdx.x / WARP * 16 + lane % 2 * 8 + (lane & 2) * 2;
        uint2 outputs[CHUNK / 8];
#pragma unroll
        for (int i = 0; i < CHUNK / 8; i++)
            outputs[i] = four_outputs(i);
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
