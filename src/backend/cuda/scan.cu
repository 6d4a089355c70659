/* The selective scan, for prefill and decode alike: one thread block for each head of each
 * sequence, which walks chunks of 32 tokens counted from the sequence's start. Each warp keeps 16
 * rows of the state S in registers. With L[t] the running sum of a * step inside the chunk:
 *
 *     y[t] = e^L[t] S c[t] + sum over s <= t of M[t][s] x[s] + d x[t]
 *     M[t][s] = (c[t] . b[s]) e^(L[t] - L[s]) step[s]
 *     S' = e^L[31] S + sum over s of (e^(L[31] - L[s]) step[s] x[s]) b[s]^T
 *
 * A call that starts or ends inside a chunk computes its own rows of the same formula, from the
 * chunk's earlier inputs, which the slot keeps.
 *
 * Order:   L is a doubling scan over the lanes; the products are chains of tensor-core steps of 16.
 * Rounds:  S, M and the weighted x as they enter a product; y, and again after a gate z.
 * Padding: a chunk's tokens beyond the sequence are loaded as zeros. M is masked by selection, and
 *          an x that is not finite meets it as zero, so no token is spoiled by a later one.
 * Test:    tests/same/ */
#include "backend/cuda/scan_state.cuh"

constexpr int STAGES = 3;
constexpr int MAX_HEAD_WIDTH = 128;
/* Rows that are not swizzled are 16 bytes longer than their data, to spread them over the banks. */
constexpr int M_ROW_BYTES = 2 * CHUNK + 16;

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

__host__ __device__ static int x_row_bytes(const isb_scan &scan)
{
    return 2 * scan.head_width + 16;
}

/* A stage is a chunk's b, c and x. */
__host__ __device__ static int stage_bytes(const isb_scan &scan)
{
    return CHUNK * (4 * scan.state_width + x_row_bytes(scan));
}

__device__ static float softplus(float x)
{
    float e = power_of_two(x * LOG2_E);
    return x > 20      ? x
           : e < 0.03F ? e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1)
                       : binary_log(1 + e) * (1 / LOG2_E);
}

template <int STATE_WIDTH> struct walker {
    static constexpr int ROW_BYTES = 2 * STATE_WIDTH;
    static constexpr int STEPS = STATE_WIDTH / 16;

    const isb_scan &scan;
    sequence seq;
    int head;
    head_status status;
    char *stages;

    __device__ scan_slot slot() const
    {
        return {seq.slot, scan};
    }
    __device__ chunk_span span(int chunk) const
    {
        int before = chunk * CHUNK - status.n_pending;
        return {seq.start + before, max(-before, 0), min(seq.length - before, CHUNK)};
    }
    __device__ char *b_tile(int chunk) const
    {
        return stages + chunk % STAGES * stage_bytes(scan);
    }
    __device__ char *c_tile(int chunk) const
    {
        return b_tile(chunk) + CHUNK * ROW_BYTES;
    }
    __device__ char *x_tile(int chunk) const
    {
        return c_tile(chunk) + CHUNK * ROW_BYTES;
    }

    /* Both call visit(token, 16-byte piece of its row) for this thread's share of a tile. */
    template <typename Visit> __device__ static void for_b_pieces(Visit visit)
    {
        constexpr int PIECES = ROW_BYTES / 16;
        for (int token = threadIdx.x / PIECES; token < CHUNK; token += blockDim.x / PIECES)
            visit(token, int(threadIdx.x % PIECES));
    }
    template <typename Visit> __device__ static void for_x_pieces(Visit visit)
    {
        int token = threadIdx.x % WARP / 2, piece = threadIdx.x / WARP * 2 + threadIdx.x % 2;
        visit(token, piece);
        visit(token + 16, piece);
    }

    __device__ void load_chunk(int chunk) const
    {
        chunk_span at = span(chunk);
        int group = head / (scan.n_heads / scan.n_groups);
        if (at.end > 0) {
            for_b_pieces([&](int token, int piece) {
                int64_t row = at.row + min(max(token, at.first), at.end - 1);
                const bf16 *b = token < at.first
                                    ? slot().b(head, status.buffer) + token * STATE_WIDTH
                                    : row_of(scan.b, row) + group * STATE_WIDTH;
                uint32_t to = shared_address(b_tile(chunk)) + swizzled<ROW_BYTES>(token, piece);
                copy_async(to, b + 8 * piece, token < at.end);
                copy_async(to + CHUNK * ROW_BYTES,
                           row_of(scan.c, row) + group * STATE_WIDTH + 8 * piece, at.has(token));
            });
            for_x_pieces([&](int token, int piece) {
                const bf16 *x = token < at.first ? slot().x(head) + token * scan.head_width
                                                 : row_of(scan.x, at.row + min(token, at.end - 1)) +
                                                       head * scan.head_width;
                copy_async(shared_address(x_tile(chunk)) + token * x_row_bytes(scan) + 16 * piece,
                           x + 8 * piece, token < at.end);
            });
        }
        commit_copies();
    }

    /* The bits of the lane's dt. Widening them waits until they are needed, a chunk later. */
    __device__ uint32_t load_dt(int chunk) const
    {
        chunk_span at = span(chunk);
        int token = threadIdx.x % WARP;
        int64_t index = (at.row + token) * scan.dt.stride + head;
        return !at.has(token)               ? 0
               : scan.dt.element == ISB_F32 ? static_cast<const uint32_t *>(scan.dt.data)[index]
                                            : static_cast<const uint16_t *>(scan.dt.data)[index];
    }

    /* By one warp. An unfinished chunk's new steps go to the slot. */
    __device__ void find_factors(int chunk, uint32_t dt_bits, float a, float bias,
                                 factors &out) const
    {
        chunk_span at = span(chunk);
        int token = threadIdx.x % WARP;
        float step = bias + (scan.dt.element == ISB_F32    ? __uint_as_float(dt_bits)
                             : scan.dt.element == ISB_BF16 ? isb_bf16_widen(dt_bits)
                                                           : isb_f16_widen(dt_bits));
        step = scan.dt_softplus ? softplus(step) : step;
        if (scan.dt_limit[0] != 0 || scan.dt_limit[1] != 0)
            step = step < scan.dt_limit[0]   ? scan.dt_limit[0]
                   : step > scan.dt_limit[1] ? scan.dt_limit[1]
                                             : step;
        step = at.has(token) ? step : 0;
        float level = step * a * LOG2_E;
        if (token < at.first) {
            step = slot().record(head)->steps[token];
            level = slot().record(head)->decays[token];
        } else if (token < at.end && at.end < CHUNK && seq.slot) {
            slot().record(head)->steps[token] = step;
            slot().record(head)->decays[token] = level;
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

    __device__ int plane_index(int step) const
    {
        return (threadIdx.x / WARP * STEPS + step) * WARP + threadIdx.x % WARP;
    }

    __device__ void load_state(float (&state)[STEPS][8], bool exactly) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint4 high = {}, low = {};
            if (status.has_state)
                high = reinterpret_cast<const uint4 *>(slot().rounded(head))[plane_index(step)];
            if (status.has_state && exactly)
                low = reinterpret_cast<const uint4 *>(slot().low_bits(head))[plane_index(step)];
            const uint32_t highs[] = {high.x, high.y, high.z, high.w};
            const uint32_t lows[] = {low.x, low.y, low.z, low.w};
#pragma unroll
            for (int i = 0; i < 8; i++)
                state[step][i] = join_planes(highs[i / 2] >> i % 2 * 16, lows[i / 2] >> i % 2 * 16);
        }
    }

    __device__ void store_state(const float (&state)[STEPS][8]) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float *s = state[step];
            auto lows = [&](int i) {
                return __byte_perm(__float_as_uint(s[i]), __float_as_uint(s[i + 1]), 0x5410);
            };
            reinterpret_cast<uint4 *>(slot().rounded(head))[plane_index(step)] = {
                pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]),
                pack_bf16(s[6], s[7])};
            reinterpret_cast<uint4 *>(slot().low_bits(head))[plane_index(step)] = {
                lows(0), lows(2), lows(4), lows(6)};
        }
    }

    /* One of the three 16x16 blocks of M that are not all zero. */
    __device__ void mix_block(int chunk, int block, const factors &f, char *m_tile) const
    {
        int lane = threadIdx.x % WARP;
        int first_t = block > 0 ? 16 : 0, first_s = block > 1 ? 16 : 0;
        float products[8] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t c[4], b[4];
            load_matrices(c, shared_address(c_tile(chunk)) +
                                 swizzled<ROW_BYTES>(first_t + lane % 16, 2 * step + lane / 16));
            load_operand_b<ROW_BYTES>(b, shared_address(b_tile(chunk)), first_s, step);
            multiply_add(products, c, b[0], b[1]);
            multiply_add(products + 4, c, b[2], b[3]);
        }
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            int t = first_t + lane / 4 + (i & 2) * 4, s = first_s + (i & 4) * 2 + lane % 4 * 2;
            auto entry = [&](int j) {
                float value =
                    products[i + j] * power_of_two(f.level[t] - f.level[s + j]) * f.step[s + j];
                return s + j <= t ? value : 0;
            };
            *reinterpret_cast<uint32_t *>(m_tile + t * M_ROW_BYTES + 2 * s) =
                pack_bf16(entry(0), entry(1));
        }
    }

    /* Outputs are held transposed: y[half][i] is row lane / 4 + 4 (i & 2) of the warp's 16, at this
     * token. x[half][i / 2] holds the same places. */
    __device__ static int token_of(int half, int i)
    {
        return 16 * half + (i & 4) * 2 + threadIdx.x % 4 * 2 + (i & 1);
    }

    __device__ void read_state(float (&y)[2][8], const float (&state)[STEPS][8], int chunk,
                               const factors &f) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float *s = state[step];
            const uint32_t rounded[] = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]),
                                        pack_bf16(s[4], s[5]), pack_bf16(s[6], s[7])};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint32_t c[4];
                load_operand_b<ROW_BYTES>(c, shared_address(c_tile(chunk)), 16 * half, step);
                multiply_add(y[half], rounded, c[0], c[1]);
                multiply_add(y[half] + 4, rounded, c[2], c[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < 16; i++)
            y[i / 8][i % 8] *= f.keep[token_of(i / 8, i % 8)];
    }

    __device__ void advance_state(float (&state)[STEPS][8], const uint32_t (&x)[2][4], int chunk,
                                  const factors &f) const
    {
        int lane = threadIdx.x % WARP;
        uint32_t weighted[2][4];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float2 pair = unpack_bf16(x[i / 4][i % 4]);
            const float *weights = f.weight + token_of(i / 4, i % 4 * 2);
            weighted[i / 4][i % 4] = pack_bf16(pair.x * weights[0], pair.y * weights[1]);
        }
        float keep = f.keep[CHUNK - 1];
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] *= keep;
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                uint32_t b[4];
                load_matrices_transposed(
                    b, shared_address(b_tile(chunk)) +
                           swizzled<ROW_BYTES>(16 * half + lane % 16, 2 * step + lane / 16));
                multiply_add(state[step], weighted[half], b[0], b[1]);
                multiply_add(state[step] + 4, weighted[half], b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] = make_odd(state[i / 8][i % 8]);
    }

    __device__ static void add_chunk(float (&y)[2][8], const uint32_t (&x)[2][4],
                                     const char *m_tile)
    {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            uint32_t finite[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                finite[i] = x[s][i] & ~not_finite(x[s][i]);
#pragma unroll
            for (int t = s; t < 2; t++) {
                uint32_t m[4];
                load_matrices(m, shared_address(m_tile) +
                                     (16 * t + lane % 8 + lane / 16 * 8) * M_ROW_BYTES + 32 * s +
                                     lane / 8 % 2 * 16);
                multiply_add(y[t], finite, m[0], m[1]);
                multiply_add(y[t] + 4, finite, m[2], m[3]);
            }
        }
    }

    __device__ void write_outputs(const float (&y)[2][8], const uint32_t (&x)[2][4], float d,
                                  chunk_span at) const
    {
        int lane = threadIdx.x % WARP;
        int column =
            head * scan.head_width + threadIdx.x / WARP * 16 + lane % 2 * 8 + (lane & 2) * 2;
#pragma unroll
        for (int eighth = 0; eighth < CHUNK / 8; eighth++) {
            auto outputs = [&](int i) { /* +0 hides whether zeros were added along the way */
                                        float2 own = unpack_bf16(x[eighth / 2][i]);
                                        return transpose(pack_bf16(
                                            fmaf(d, own.x, y[eighth / 2][2 * i]) + 0.0F,
                                            fmaf(d, own.y, y[eighth / 2][2 * i + 1]) + 0.0F));
            };
            uint32_t upper = outputs(eighth % 2 * 2), lower = outputs(eighth % 2 * 2 + 1);
            /* Neighbours trade, so that each holds four consecutive values. */
            uint32_t traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? upper : lower, 1);
            uint2 four = lane % 2 ? uint2{traded, lower} : uint2{upper, traded};
            int token = 8 * eighth + lane / 4;
            if (!at.has(token))
                continue;
            if (scan.z.data) {
                uint2 z = *reinterpret_cast<const uint2 *>(row_of(scan.z, at.row + token) + column);
                four = {gated(four.x, z.x), gated(four.y, z.y)};
            }
            *reinterpret_cast<uint2 *>(row_of(scan.y, at.row + token) + column) = four;
        }
    }

    __device__ static uint32_t gated(uint32_t y_pair, uint32_t z_pair)
    {
        float2 y = unpack_bf16(y_pair), z = unpack_bf16(z_pair);
        return pack_bf16(y.x * silu(z.x), y.y * silu(z.y));
    }

    __device__ void store_pending(int chunk, int buffer) const
    {
        chunk_span at = span(chunk);
        for_x_pieces([&](int token, int piece) {
            if (at.has(token))
                reinterpret_cast<uint4 *>(slot().x(head) + token * scan.head_width)[piece] =
                    reinterpret_cast<const uint4 *>(x_tile(chunk) +
                                                    token * x_row_bytes(scan))[piece];
        });
        if (head % (scan.n_heads / scan.n_groups) != 0)
            return;
        for_b_pieces([&](int token, int piece) {
            if (at.has(token))
                reinterpret_cast<uint4 *>(slot().b(head, buffer) + token * STATE_WIDTH)[piece] =
                    *reinterpret_cast<const uint4 *>(b_tile(chunk) +
                                                     swizzled<ROW_BYTES>(token, piece));
        });
    }

    __device__ void run(factors (&chunk_factors)[2], char *m_tile) const
    {
        int warp = threadIdx.x / WARP, n_warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
        int n_tokens = status.n_pending + seq.length;
        bool ends_a_chunk = n_tokens >= CHUNK;
        for (int chunk = 0; chunk < STAGES - 1; chunk++)
            load_chunk(chunk);
        /* The last warp has the fewest blocks of M, so it finds the next chunk's factors. */
        bool finds_factors = warp == n_warps - 1;
        float a = scan.a[head], d = scan.d ? scan.d[head] : 0;
        float bias = scan.dt_bias ? scan.dt_bias[head] : 0;
        uint32_t first_dt = finds_factors ? load_dt(0) : 0,
                 next_dt = finds_factors ? load_dt(1) : 0;
        float state[STEPS][8];
        load_state(state, ends_a_chunk);
        if (finds_factors)
            find_factors(0, first_dt, a, bias, chunk_factors[0]);

        for (int chunk = 0; chunk * CHUNK < n_tokens; chunk++) {
            const factors &f = chunk_factors[chunk % 2];
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            load_chunk(chunk + STAGES - 1);
            if (finds_factors && (chunk + 1) * CHUNK < n_tokens) {
                find_factors(chunk + 1, next_dt, a, bias, chunk_factors[(chunk + 1) % 2]);
                next_dt = load_dt(chunk + 2);
            }
            for (int block = warp; block < 3; block += n_warps)
                mix_block(chunk, block, f, m_tile);

            uint32_t x[2][4];
#pragma unroll
            for (int half = 0; half < 2; half++)
                load_matrices_transposed(x[half], shared_address(x_tile(chunk)) +
                                                      (16 * half + lane % 8 + lane / 16 * 8) *
                                                          x_row_bytes(scan) +
                                                      32 * warp + lane / 8 % 2 * 16);
            float y[2][8] = {};
            read_state(y, state, chunk, f);
            if (span(chunk).end == CHUNK)
                advance_state(state, x, chunk, f);
            __syncthreads();
            add_chunk(y, x, m_tile);
            write_outputs(y, x, d, span(chunk));
        }
        if (!seq.slot)
            return;
        head_status next = {n_tokens % CHUNK, status.has_state || ends_a_chunk,
                            status.buffer ^ ends_a_chunk};
        if (ends_a_chunk)
            store_state(state);
        store_pending(n_tokens / CHUNK, next.buffer);
        if (threadIdx.x == 0)
            slot().record(head)->status = next;
    }
};

/* The blocks after the sequences' share out the rows, a warp to each. */
__device__ static void clear_padding(const isb_cuda_batch &batch, const isb_scan &scan,
                                     int n_heads_blocks)
{
    int64_t n_warps = int64_t(gridDim.x - n_heads_blocks) * (blockDim.x / WARP);
    int64_t warp = int64_t(blockIdx.x - n_heads_blocks) * (blockDim.x / WARP) + threadIdx.x / WARP;
    for (int64_t first = warp; first < batch.n_rows; first += WARP * n_warps) {
        int64_t row = first + threadIdx.x % WARP * n_warps;
        uint32_t padding =
            __ballot_sync(ALL_LANES, row < batch.n_rows && owner_of(batch, int(row)) < 0);
        for (; padding; padding &= padding - 1) {
            uint4 *to =
                reinterpret_cast<uint4 *>(row_of(scan.y, first + (__ffs(padding) - 1) * n_warps));
            for (int at = threadIdx.x % WARP; at < scan.n_heads * scan.head_width / 8; at += WARP)
                to[at] = {};
        }
    }
}

template <int STATE_WIDTH>
static __global__ void __maxnreg__(168)
    scan_heads(const __grid_constant__ isb_cuda_batch batch, const __grid_constant__ isb_scan scan)
{
    extern __shared__ __align__(128) char stages[];
    __shared__ factors chunk_factors[2];
    __shared__ __align__(16) char m_tile[CHUNK * M_ROW_BYTES];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    if (blockIdx.x >= batch.n_seqs * scan.n_heads)
        return clear_padding(batch, scan, batch.n_seqs * scan.n_heads);

    int head = blockIdx.x % scan.n_heads;
    sequence seq(batch, scan.state, blockIdx.x / scan.n_heads);
    if (seq.length == 0)
        return;
    head_status status = seq.resumes ? scan_slot{seq.slot, scan}.status(head) : head_status{};
    walker<STATE_WIDTH>{scan, seq, head, status, stages}.run(chunk_factors, m_tile);
}

extern "C" size_t isb_cuda_scan_slot_bytes(const isb_device *, const isb_scan *scan)
{
    bool supported = scan->head_width % 16 == 0 && scan->head_width <= MAX_HEAD_WIDTH &&
                     (scan->state_width == 64 || scan->state_width == 128);
    return supported ? scan_slot{nullptr, *scan}.b_offset(scan->n_groups, 0) : 0;
}

extern "C" cudaError_t isb_launch_scan(const isb_queue *queue, const isb_cuda_batch *batch,
                                       const isb_scan *scan)
{
    auto kernel = scan->state_width == 64 ? scan_heads<64> : scan_heads<128>;
    isb_scan widest = *scan;
    widest.head_width = MAX_HEAD_WIDTH;
    cudaError_t error = allow_shared_bytes(kernel, STAGES * stage_bytes(widest));
    if (error != cudaSuccess)
        return error;
    int n_warps = scan->head_width / 16;
    int n_clearing = ISB_MIN(ISB_CEIL_DIV(batch->n_rows, n_warps), queue->n_multiprocessors);
    return launch(queue, kernel,
                  {dim3(batch->n_seqs * scan->n_heads + n_clearing), n_warps * WARP,
                   STAGES * stage_bytes(*scan)},
                  *batch, *scan);
}
