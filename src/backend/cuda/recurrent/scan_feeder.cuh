/* The scan's loads, and what it computes without the state: see scan_chunk.cuh. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_SCAN_FEEDER_CUH
#define ISB_BACKEND_CUDA_RECURRENT_SCAN_FEEDER_CUH

#include "backend/cuda/recurrent/scan_chunk.cuh"

template <int STATE_WIDTH> struct feeder {
    using layout = stage_layout<STATE_WIDTH>;
    static constexpr int ROW_BYTES = layout::ROW_BYTES;

    const head_walk &walk;
    int thread, n_threads; /* among the feeding warps */
    int group = walk.head / (walk.scan.n_heads / walk.scan.n_groups);
    float a = walk.scan.a[walk.head];
    float dt_bias = walk.scan.dt_bias ? walk.scan.dt_bias[walk.head] : 0;
    float pending_step = 0, pending_decay = 0; /* of the lane's token */

    /* Calls visit(offset in the stage, address) for this thread's share of some tokens' rows in the
     * slot, in pieces of 16 bytes. */
    template <typename Visit>
    __device__ void for_pieces(int first, int end, int width, int offset, bf16 *rows,
                               Visit visit) const
    {
        int column = thread % 16 * 8;
#pragma unroll 1
        for (int token = first + thread / 16; token < end && column < width;
             token += n_threads / 16)
            visit(offset + token * padded_bytes(width) + 2 * column, rows + token * width + column);
    }

    template <typename Visit>
    __device__ void for_b(int first, int end, int buffer, Visit visit) const
    {
        for_pieces(first, end, STATE_WIDTH, 0, walk.slot().b(group, buffer), visit);
    }

    template <typename Visit> __device__ void for_x(int first, int end, Visit visit) const
    {
        for_pieces(first, end, walk.scan.head_width, layout::X_OFFSET, walk.slot().x(walk.head),
                   visit);
    }

    __device__ void load_pending(uint32_t stage) const
    {
        auto copy = [&](int offset, const bf16 *from) { copy_async(stage + offset, from); };
        int n_pending = walk.status.n_pending;
        if (n_pending == 0)
            return;
        for_b(0, n_pending, walk.status.buffer, copy);
        for_x(0, n_pending, copy);
    }

    /* One loop for b, c and x: its own instructions take longer than the copies'. */
    __device__ void load(int chunk, uint32_t stage) const
    {
        const isb_scan &scan = walk.scan;
        chunk_span at = walk.span(chunk);
        int token = at.first + thread / 16, column = thread % 16 * 8, hop = n_threads / 16;
        const bf16 *b = row_of(scan.b, at.row + token) + group * STATE_WIDTH + column;
        const bf16 *c = row_of(scan.c, at.row + token) + group * STATE_WIDTH + column;
        const bf16 *x = row_of(scan.x, at.row + token) + walk.head * scan.head_width + column;
        stage += 2 * column;
#pragma unroll 1
        for (; token < at.end; token += hop) {
            if (column < STATE_WIDTH) {
                copy_async(stage + token * ROW_BYTES, b);
                copy_async(stage + token * ROW_BYTES + layout::C_OFFSET, c);
            }
            if (column < scan.head_width)
                copy_async(stage + token * padded_bytes(scan.head_width) + layout::X_OFFSET, x);
            b += hop * scan.b.stride;
            c += hop * scan.c.stride;
            x += hop * scan.x.stride;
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
            uint32_t c_rows =
                stage + layout::C_OFFSET + first_t * ROW_BYTES + offset_by_rows(ROW_BYTES);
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
        for_x(at.first, at.end, store);
        if (walk.head * walk.scan.n_groups == group * walk.scan.n_heads)
            for_b(at.first, at.end, next.buffer, store);
        if (thread == 0)
            walk.slot().record(walk.head)->status = next;
    }
};

#endif
