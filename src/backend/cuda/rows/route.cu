/* Chooses and weighs each row's experts, a warp a row, and lists the row under each of them.
 *
 * Order:   lane l holds experts l, l + 32 and so on. A sum chains a lane's own, in that order, and
 *          then runs a butterfly. Atomics order only the lists, on which no sum depends.
 * Padding: takes no expert. A row of NaN still gets distinct ones.
 * Test:    tests/same/experts.c */
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"

constexpr int MAX_WARPS = 32;

__device__ static float sigmoid(float x)
{
    return 1.0F / (1.0F + power_of_two(-LOG2_E * x));
}

/* Orders as the floats do, and is never 0, which stands for an expert that cannot be chosen. */
__device__ static uint32_t rank_of(float value)
{
    uint32_t bits = __float_as_uint(value + 0.0F);
    return max(bits >> 31 ? ~bits : bits | 0x80000000U, 1U);
}

__device__ static int expert_at(int held)
{
    return held * WARP + threadIdx.x % WARP;
}

template <int HELD>
__device__ void score_experts(const isb_router &router, const float *logits, float (&scores)[HELD])
{
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        scores[i] = expert_at(i) < router.n_experts ? logits[expert_at(i)] : -INFINITY;
        largest = fmaxf(largest, scores[i]);
    }
    if (router.sigmoid) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            scores[i] = sigmoid(scores[i]);
        return;
    }
    largest = max_lanes(largest);
    float total = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
        total += scores[i] = power_of_two((scores[i] - largest) * LOG2_E);
    float share = 1.0F / sum_lanes(total);
#pragma unroll
    for (int i = 0; i < HELD; i++)
        scores[i] *= share;
}

/* Returns a bit for each of the lane's own that is among the warp's best `n_taken`. */
template <int HELD> __device__ uint32_t take_best(uint32_t (&ranks)[HELD], int n_taken)
{
    uint32_t taken = 0;
    for (; n_taken > 0; n_taken--) {
        uint32_t best = ranks[0], index = expert_at(0);
#pragma unroll
        for (int i = 1; i < HELD; i++) {
            index = ranks[i] > best ? expert_at(i) : index;
            best = max(ranks[i], best);
        }
        uint32_t winner =
            __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? index : ~0U);
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            taken |= uint32_t(winner == expert_at(i)) << i;
            ranks[i] = winner == expert_at(i) ? 0 : ranks[i];
        }
    }
    return taken;
}

__device__ static float value_of(uint32_t rank)
{
    return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFFU : ~rank);
}

template <int HELD> __device__ void close_groups(const isb_router &router, uint32_t (&ranks)[HELD])
{
    int group_size = router.n_experts / router.n_groups;
    uint32_t group_rank[1] = {0}; /* of the lane's group */
    for (int group = 0; group < router.n_groups; group++) {
        uint32_t best = 0, second = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            uint32_t rank = unsigned(expert_at(i) - group * group_size) < group_size ? ranks[i] : 0;
            second = max(second, min(rank, best));
            best = max(best, rank);
        }
        uint32_t top = __reduce_max_sync(ALL_LANES, best);
        bool holds_top = __ffs(__ballot_sync(ALL_LANES, best == top)) - 1 == expert_at(0);
        uint32_t next = __reduce_max_sync(ALL_LANES, holds_top ? second : best);
        if (group == expert_at(0))
            group_rank[0] = rank_of(value_of(top) + value_of(next));
    }
    uint32_t open = __ballot_sync(ALL_LANES, take_best(group_rank, router.n_open_groups));
#pragma unroll
    for (int i = 0; i < HELD; i++)
        ranks[i] = open >> min(expert_at(i) / group_size, WARP - 1) & 1 ? ranks[i] : 0;
}

static __global__ void clear_counts(int n_matrices, isb_routes routes)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int i = threadIdx.x; i < n_matrices; i += blockDim.x)
        routes.counts[i * ISB_COUNT_STRIDE] = 0;
}

template <int HELD>
__device__ void route_row(const isb_routing &routing, const isb_routes &routes, int row,
                          const float (&biases)[HELD], int *own_counts)
{
    const isb_router &router = routing.router;
    int lane = threadIdx.x % WARP;
    float scores[HELD];
    const float *logits = routing.logits + int64_t(row) * isb_count_logits(&router);
    float shared_weight = router.gates_shared ? sigmoid(logits[router.n_experts]) : 1;
    score_experts(router, logits, scores);
    uint32_t ranks[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        ranks[i] = expert_at(i) < router.n_experts ? rank_of(scores[i] + biases[i]) : 0;
    if (router.n_open_groups < router.n_groups)
        close_groups(router, ranks);
    uint32_t taken = take_best(ranks, router.n_chosen);

    /* All the atomics are in flight before the first is needed. */
    auto enlist = [&](int expert) {
        return gridDim.x == 1 ? atomicAdd(own_counts + expert, 1)
                              : atomicAdd(routes.counts + expert * ISB_COUNT_STRIDE, 1);
    };
    int turns[HELD];
    float total = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        turns[i] = taken >> i & 1 ? enlist(expert_at(i)) : 0;
        total += taken >> i & 1 ? scores[i] : 0;
    }
    int shared_turn = lane < router.n_shared ? enlist(router.n_experts + lane) : 0;
    float divisor = router.normalizes ? sum_lanes(total) + 1e-20F : 1;

    auto record = [&](int expert, int turn, int place, float weight) {
        int64_t index = int64_t(row) * (router.n_chosen + router.n_shared) + place;
        routing.weights[index] = weight;
        if (routing.experts)
            routing.experts[index] = expert;
        routes.members[int64_t(expert) * routes.max_rows + turn] = row * ISB_MAX_STACKED + place;
    };
    int first_place = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        uint32_t lanes = __ballot_sync(ALL_LANES, taken >> i & 1);
        if (taken >> i & 1)
            record(expert_at(i), turns[i], first_place + __popc(lanes & ((1U << lane) - 1)),
                   scores[i] / divisor * router.scale *
                       (routing.expert_scales ? routing.expert_scales[expert_at(i)] : 1));
        first_place += __popc(lanes);
    }
    if (lane < router.n_shared)
        record(router.n_experts + lane, shared_turn, router.n_chosen + lane, shared_weight);
}

/* A lone block counts in its own memory, and so needs no clearing first. */
template <int HELD>
static __global__ void __launch_bounds__(MAX_WARPS *WARP)
    route_rows(const isb_cuda_step *step, int n_rows, isb_routing routing, isb_routes routes)
{
    __shared__ int own_counts[ISB_MAX_EXPERTS + ISB_MAX_SHARED_EXPERTS];
    let_next_kernel_start();
    int n_experts = routing.router.n_experts, n_matrices = n_experts + routing.router.n_shared;
    int row = blockIdx.x * MAX_WARPS + threadIdx.x / WARP;
    bool real = row < n_rows && rows_of(step)[row].token >= 0;
    float biases[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        biases[i] = routing.bias && expert_at(i) < n_experts ? routing.bias[expert_at(i)] : 0;
    for (int i = threadIdx.x; i < n_matrices; i += blockDim.x)
        own_counts[i] = 0;
    __syncthreads();
    wait_for_earlier_kernels();

    if (real)
        route_row(routing, routes, row, biases, own_counts);
    __syncthreads();
    for (int i = threadIdx.x; gridDim.x == 1 && i < n_matrices; i += blockDim.x)
        routes.counts[i * ISB_COUNT_STRIDE] = own_counts[i];
}

extern "C" cudaError_t isb_launch_route(const isb_queue *queue, const isb_cuda_step *step,
                                        int32_t n_rows, const isb_routing *routing,
                                        isb_routes routes)
{
    cudaError_t error = cudaSuccess;
    if (n_rows > MAX_WARPS)
        error = launch(queue, clear_counts, {dim3(1), ISB_MAX_EXPERTS},
                       routing->router.n_experts + routing->router.n_shared, routes);
    if (error != cudaSuccess)
        return error;
    int n_experts = routing->router.n_experts;
    auto kernel = n_experts <= 4 * WARP   ? route_rows<4>
                  : n_experts <= 8 * WARP ? route_rows<8>
                                          : route_rows<ISB_MAX_EXPERTS / WARP>;
    return launch(queue, kernel,
                  {dim3(ISB_CEIL_DIV(n_rows, MAX_WARPS)), ISB_MIN(n_rows, MAX_WARPS) * WARP}, step,
                  n_rows, *routing, routes);
}
