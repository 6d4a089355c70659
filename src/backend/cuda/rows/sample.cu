/* The sampler of backend/sampling.h, one thread block a row.
 *
 * Order:   the sum of exponentials: thread t of 1,024 chains tokens t, t + 1,024 and so on; then a
 *          butterfly in each warp; then one over the warps. All other sums are of integers.
 * Test:    tests/right/sampler.c, tests/same/sampler.c */
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"

#include <float.h>

using u64 = unsigned long long;

constexpr int THREADS = WARP * WARP;
constexpr int MAX_NARROWED = THREADS / 4;
constexpr int BOUND_BITS = 18;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int KEY_DIGITS = 5;
static_assert(u64(ISB_MAX_VOCAB) << 32 <= u64(1) << (KEY_DIGITS * DIGIT_BITS));

/* The halves of each bin's weight, for keep_first. */
static __shared__ uint32_t low[BINS], high[BINS];

/* Gives every thread the values of all the warps, one to a lane. */
template <typename Value> __device__ static Value exchange_warps(Value value)
{
    __shared__ Value values[WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0)
        values[threadIdx.x / WARP] = value;
    __syncthreads();
    return values[threadIdx.x % WARP];
}

/* Lays the lanes' lengths end to end. Returns the lane that holds `point`, and makes `point`
 * relative to that lane's start. */
__device__ static int find_lane(u64 length, u64 &point)
{
    u64 end = length;
    for (int stride = 1; stride < WARP; stride *= 2) {
        u64 before = __shfl_up_sync(ALL_LANES, end, stride);
        end += int(threadIdx.x % WARP) >= stride ? before : 0;
    }
    int lane = __popc(__ballot_sync(ALL_LANES, end <= point));
    point -= __shfl_sync(ALL_LANES, end - length, lane);
    return lane;
}

/* A row's logits, and the distribution that is being made of them. */
struct distribution {
    float *logits;
    int n_tokens;
    int best = 0;
    float peak = 0;
    float log_total = 0; /* NaN if the logits are not finite */
    float temperature = 1;
    u64 min_key = 0; /* with the next, which tokens are kept */
    u64 min_mass = 0;
    /* The best of the thread's tokens. Once `narrowed`, the threads' own are all the tokens that
     * can still be kept, and no more logits are read. */
    isb_token_value own = {-1, -INFINITY};
    bool narrowed = false;

    template <typename Visit> __device__ void for_each(Visit visit) const
    {
        constexpr int AHEAD = 16;
        if (narrowed) {
            if (own.token >= 0)
                visit(own.value, own.token);
            return;
        }
        for (int first = threadIdx.x; first < n_tokens; first += AHEAD * THREADS) {
            float values[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                values[i] = logits[min(first + i * THREADS, n_tokens - 1)];
#pragma unroll
            for (int i = 0; i < AHEAD; i++)
                if (first + i * THREADS < n_tokens)
                    visit(values[i], first + i * THREADS);
        }
    }

    __device__ u64 largest_key_below(u64 limit) const
    {
        u64 largest = 0;
        for_each([&](float logit, int token) {
            u64 key = isb_rank_key(logit, token);
            largest = key < limit ? max(largest, key) : largest;
        });
        return max_lanes(exchange_warps(max_lanes(largest)));
    }

    __device__ void measure()
    {
        own = {int(threadIdx.x) < n_tokens ? int(threadIdx.x) : -1, -INFINITY};
        for_each([&](float logit, int token) {
            own = logit > own.value ? isb_token_value{token, logit} : own;
        });
        u64 key = own.token < 0 ? 0 : isb_rank_key(own.value, own.token);
        best = isb_rank_token(max_lanes(exchange_warps(max_lanes(key))));
        peak = logits[best];
        float total = 0;
        for_each([&](float logit, int) { total += power_of_two((logit - peak) * LOG2_E); });
        total = sum_lanes(exchange_warps(sum_lanes(total)));
        log_total = isnan(total) ? total : float(isb_log(total));
    }

    __device__ float exponent(float logit) const
    {
        return (logit - peak) / temperature;
    }
    __device__ u64 full_mass(float logit) const
    {
        return u64(power_of_two(exponent(logit) * LOG2_E) * ISB_FULL_MASS);
    }
    __device__ u64 mass(float logit, int token) const
    {
        u64 full = isb_rank_key(logit, token) >= min_key ? full_mass(logit) : 0;
        return full >= min_mass ? full : 0;
    }
    __device__ float logprob(float logit) const
    {
        return exponent(logit) - log_total;
    }

    /* Raises min_key until the kept tokens' weights only just reach `target(their sum)`. A radix
     * search down the keys, with exact sums built from 32-bit atomics. */
    template <typename Weigh, typename Target>
    __device__ void keep_first(Weigh weigh, Target target)
    {
        auto bin = [&](int index) { return u64(high[index]) << 32 | low[index]; };
        int lane = threadIdx.x % WARP;
        u64 prefix = 0;
        u64 point = 0;
        for (int shift = (KEY_DIGITS - 1) * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            __syncthreads();
            for (int i = threadIdx.x; i < BINS; i += THREADS)
                low[i] = high[i] = 0;
            __syncthreads();
            for_each([&](float logit, int token) {
                u64 digits = isb_rank_key(logit, token) >> shift;
                u64 weight = digits >> DIGIT_BITS == prefix ? weigh(logit, token) : 0;
                if (weight == 0)
                    return;
                int index = BINS - 1 - int(digits % BINS); /* largest first */
                uint32_t before = atomicAdd(&low[index], uint32_t(weight));
                uint32_t upper = uint32_t(weight >> 32) + (before + uint32_t(weight) < before);
                if (upper)
                    atomicAdd(&high[index], upper);
            });
            __syncthreads();

            u64 warp_weight =
                exchange_warps(sum_lanes(bin(2 * threadIdx.x) + bin(2 * threadIdx.x + 1)));
            if (shift == (KEY_DIGITS - 1) * DIGIT_BITS)
                point = target(sum_lanes(warp_weight)) - 1;
            int index = 2 * WARP * find_lane(warp_weight, point);
            index += 2 * find_lane(bin(index + 2 * lane) + bin(index + 2 * lane + 1), point);
            if (point >= bin(index))
                point -= bin(index++);
            prefix = prefix << DIGIT_BITS | (BINS - 1 - index);
            if (point + 1 == bin(index) || shift == 0) { /* all of this bin is needed */
                min_key = max(min_key, prefix << shift);
                return;
            }
        }
    }

    /* The threads' own tokens have k that reach this, and few more. If fewer are finite, all those
     * reach it. */
    __device__ float bound_top(int k) const
    {
        uint32_t ordered = uint32_t(isb_rank_key(own.value, 0) / ISB_MAX_VOCAB), bound = 0;
        for (uint32_t bit = 1U << 31; bit >= 1U << (32 - BOUND_BITS); bit /= 2)
            bound |= __syncthreads_count(ordered >= (bound | bit)) >= k ? bit : 0;
        /* What lies below -INFINITY in this order is a NaN, which fmaxf passes over. */
        return fmaxf(__uint_as_float(bound >> 31 ? bound ^ 1U << 31 : ~bound), -FLT_MAX);
    }

    /* Gives thread i the token of rank i < k if that is finite, unless too many reach the bound. */
    __device__ void narrow(int k)
    {
        __shared__ u64 keys[THREADS];
        __shared__ short owners[THREADS];
        __shared__ int ranked[MAX_NARROWED], n_owners, n_listed;
        int thread = threadIdx.x;
        if (thread == 0)
            n_owners = n_listed = 0;
        float least = bound_top(k);
        if (own.value >= least)
            owners[atomicAdd(&n_owners, 1)] = thread;
        __syncthreads();
        /* Only those threads' tokens can reach it, and the whole block searches them. */
        int n_each = ISB_CEIL_DIV(n_tokens, THREADS);
#pragma unroll 4
        for (int i = thread; i < n_owners * n_each; i += THREADS) {
            int token = owners[i / n_each] + i % n_each * THREADS;
            float logit = token < n_tokens ? logits[token] : -INFINITY;
            int index = logit >= least ? atomicAdd(&n_listed, 1) : THREADS;
            if (index < THREADS)
                keys[index] = isb_rank_key(logit, token);
        }
        __syncthreads();
        if (n_listed > THREADS)
            return;
        if (thread < n_listed) {
            int rank = 0;
#pragma unroll 8
            for (int i = 0; i < n_listed; i++)
                rank += keys[i] > keys[thread];
            if (rank < k)
                ranked[rank] = isb_rank_token(keys[thread]);
        }
        __syncthreads();
        narrowed = true;
        own = thread < min(k, n_listed) ? isb_token_value{ranked[thread], logits[ranked[thread]]}
                                        : isb_token_value{-1, -INFINITY};
    }

    __device__ u64 sum_masses() const
    {
        u64 sum = 0;
        for_each([&](float logit, int) { sum += full_mass(logit); });
        return sum_lanes(exchange_warps(sum_lanes(sum)));
    }

    struct stretch {
        u64 start, length, total;
    };

    /* Where the thread's own lies once the k narrowed masses are laid end to end, by `place`. */
    __device__ stretch lay_out(int k, int place) const
    {
        __shared__ u64 masses[MAX_NARROWED];
        __shared__ int places[MAX_NARROWED];
        stretch laid = {0, own.token < 0 ? 0 : mass(own.value, own.token), 0};
        __syncthreads();
        if (int(threadIdx.x) < k) {
            masses[threadIdx.x] = laid.length;
            places[threadIdx.x] = place;
        }
        laid.total = sum_lanes(exchange_warps(sum_lanes(laid.length)));
#pragma unroll 4
        for (int i = 0; i < (own.token < 0 ? 0 : k); i++)
            laid.start += places[i] < place ? masses[i] : 0;
        return laid;
    }

    /* `share` is the mass that top_p keeps. */
    __device__ int sample_narrowed(const isb_sample_row &row, int k, u64 share)
    {
        if (row.top_p < 1)
            own.token = lay_out(k, threadIdx.x).start < share ? own.token : -1;
        min_mass = isb_mass_share(row.min_p, u64(ISB_FULL_MASS));
        stretch by_id = lay_out(k, own.token);
        log_total = isb_log_mass(by_id.total);
        bool is_drawn = isb_mass_point(row.random, by_id.total) - by_id.start < by_id.length;
        return max_lanes(exchange_warps(max_lanes(is_drawn ? own.token : -1)));
    }

    /* Each warp sums a 32nd of the range that is left, until one token is. */
    __device__ int draw(u64 random)
    {
        int first = 0;
        u64 point = 0;
        int span = n_tokens;
        do {
            int part = ISB_CEIL_DIV(span, WARP);
            int begin = first + threadIdx.x / WARP * part;
            int end = min(begin + part, first + span);
            u64 sum = 0;
#pragma unroll 8
            for (int token = begin + threadIdx.x % WARP; token < end; token += WARP)
                sum += mass(logits[token], token);
            sum = exchange_warps(sum_lanes(sum));
            if (span == n_tokens) {
                u64 total = sum_lanes(sum);
                point = isb_mass_point(random, total);
                log_total = isb_log_mass(total);
            }
            int skipped = find_lane(sum, point) * part;
            first += skipped;
            span = min(part, span - skipped);
        } while (span > 1);
        return first;
    }

    __device__ int sample(const isb_sample_row &row)
    {
        temperature = row.temperature;
        bool has_top_k = row.top_k > 0 && row.top_k < n_tokens;
        if (has_top_k ? row.top_k <= MAX_NARROWED : row.top_p < 1) {
            /* A trained model seldom needs more tokens than this to reach top_p. */
            int k = has_top_k ? row.top_k : MAX_NARROWED;
            u64 total = has_top_k ? 0 : sum_masses();
            narrow(k);
            u64 kept = narrowed ? sum_masses() : 0;
            u64 share = isb_mass_share(row.top_p, max(total, kept));
            if (narrowed && kept >= share)
                return sample_narrowed(row, k, share);
            narrowed = false;
        }
        if (has_top_k)
            keep_first([](float, int) { return u64(1); }, [&](u64) { return u64(row.top_k); });
        if (row.top_p < 1)
            keep_first([&](float logit, int token) { return mass(logit, token); },
                       [&](u64 total) { return isb_mass_share(row.top_p, total); });
        min_mass = isb_mass_share(row.min_p, u64(ISB_FULL_MASS));
        return draw(row.random);
    }

    /* Every thread must call it. */
    __device__ bool keeps(int token) const
    {
        bool is_left = !narrowed || __syncthreads_or(own.token == token);
        return is_left && (min_mass == 0 || mass(logits[token], token) > 0);
    }

    __device__ void write_top(isb_token_value *top, int n_top) const
    {
        u64 key = ~u64(0);
        for (int i = 0; i < n_top; i++) {
            key = largest_key_below(key);
            isb_token_value entry = {-1, -INFINITY};
            if (key != 0) {
                int token = isb_rank_token(key);
                float value = logprob(logits[token]);
                if (isfinite(value) && (min_mass == 0 || mass(logits[token], token) > 0))
                    entry = {token, value};
            }
            if (threadIdx.x == 0)
                top[i] = entry;
        }
    }
};

/* The mask lies in the host's memory, so each word is read once: a warp fetches 32 words, and then
 * takes them one at a time, a token to a lane. */
__device__ static void apply_mask(const uint32_t *mask, float *logits, int vocab_size)
{
    int lane = threadIdx.x % WARP;
    int n_words = isb_mask_words(vocab_size);
    for (int first = threadIdx.x - lane; first < n_words; first += THREADS) {
        uint32_t fetched = first + lane < n_words ? mask[first + lane] : ~0U;
        for (int i = 0; i < WARP; i++) {
            uint32_t word = __shfl_sync(ALL_LANES, fetched, i);
            int token = (first + i) * WARP + lane;
            if (!(word >> lane & 1) && token < vocab_size)
                logits[token] = -INFINITY;
        }
    }
}

static __global__ void __launch_bounds__(THREADS)
    sample_rows(isb_sampling sampling, int vocab_size, float *saved_logits)
{
    __shared__ isb_sample_row row;
    let_next_kernel_start();
    if (threadIdx.x == 0)
        row = sampling.rows[blockIdx.x];
    __syncthreads();
    wait_for_earlier_kernels();
    isb_token_value *top = sampling.top + int64_t(blockIdx.x) * ISB_MAX_TOP_LOGPROBS;
    auto conclude = [&](int token, float logprob) {
        sampling.chosen[blockIdx.x] = {token, logprob};
    };
    bool is_first = threadIdx.x == 0;

    distribution raw = {sampling.logits + int64_t(blockIdx.x) * vocab_size, vocab_size};
    raw.measure();
    if (isnan(raw.log_total)) {
        if (is_first)
            conclude(ISB_LOGITS_NOT_FINITE, NAN);
        return;
    }
    bool only_scores = row.forced_token >= 0 && !row.scores_as_sampled;
    if (!row.processed || only_scores)
        raw.write_top(top, row.n_top);
    if (only_scores) {
        if (is_first)
            conclude(row.forced_token, raw.logprob(raw.logits[row.forced_token]));
        return;
    }

    distribution processed = raw;
    const isb_adjustment *adjustments = sampling.adjustments + row.first_adjustment;
    saved_logits += row.first_adjustment;
    if (row.n_adjustments > 0 || row.mask) {
        __syncthreads();
        for (int i = threadIdx.x; i < row.n_adjustments; i += THREADS)
            saved_logits[i] = raw.logits[adjustments[i].token];
        if (row.bans_unlisted) {
            __syncthreads();
            for (int i = threadIdx.x; i < vocab_size; i += THREADS)
                raw.logits[i] = -INFINITY;
            __syncthreads();
        }
        for (int i = threadIdx.x; i < row.n_adjustments; i += THREADS) {
            isb_adjustment adjustment = adjustments[i];
            raw.logits[adjustment.token] = isb_adjust(saved_logits[i], &adjustment);
        }
        __syncthreads();
        if (row.mask) {
            apply_mask(row.mask, raw.logits, vocab_size);
            __syncthreads();
        }
        processed.measure();
    }
    if (isnan(processed.log_total)) {
        if (is_first)
            conclude(ISB_NO_TOKEN_LEFT, NAN);
        return;
    }

    int token = row.temperature > 0 ? processed.sample(row) : processed.best;
    if (row.processed)
        processed.write_top(top, row.n_top);
    if (row.scores_as_sampled) {
        token = row.forced_token;
        bool is_kept = !isb_row_filters(&row) || processed.keeps(token);
        if (is_first)
            conclude(token, is_kept ? processed.logprob(raw.logits[token]) : -INFINITY);
        return;
    }
    bool restored = false;
    for (int i = threadIdx.x; i < row.n_adjustments && !row.processed; i += THREADS) {
        if (adjustments[i].token == token) {
            conclude(token, raw.logprob(saved_logits[i]));
            restored = true;
        }
    }
    if (!__syncthreads_or(restored) && is_first)
        conclude(token, (row.processed ? processed : raw).logprob(raw.logits[token]));
}

extern "C" cudaError_t isb_launch_sample(const isb_queue *queue, const isb_sampling *sampling,
                                         int32_t vocab_size, float *saved_logits)
{
    return launch(queue, sample_rows, {dim3(sampling->n_rows), THREADS}, *sampling, vocab_size,
                  saved_logits);
}
