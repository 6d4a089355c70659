/* Where a job's rows and keys lie, and which keys each row sees. A team is four warps. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_JOB_CUH
#define ISB_BACKEND_CUDA_ATTENTION_JOB_CUH

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/shared/ptx.cuh"

using problem = isb_attention_problem;

constexpr int TEAM = 4 * WARP;
/* A tile in shared memory is slabs of 64 columns, each of them swizzled rows. */
constexpr int SLAB_COLUMNS = 64;
constexpr int SLAB_ROW_BYTES = 2 * SLAB_COLUMNS;

template <typename Value> __device__ inline const Value *placed_at(const problem &p, int64_t place)
{
    return reinterpret_cast<const Value *>(reinterpret_cast<const int32_t *>(p.list) + place);
}

__device__ inline uint16_t *head_at(const isb_head_rows &rows, int page, int token, int head)
{
    return static_cast<uint16_t *>(rows.data) + page * rows.page_stride +
           token * rows.token_stride + head * rows.head_stride;
}

struct key_place {
    int page, token;
};

struct job {
    isb_attention_task task;
    int kv_head;

    /* Each pass runs all the tasks for a few heads. The short pass comes first, so that the last
     * has enough jobs to end evenly. */
    __device__ static job find(const problem &p, int index)
    {
        unsigned n_heads = p.list->heads_per_pass, n_tasks = p.list->n_tasks;
        unsigned n_first = p.shape.n_kv % n_heads, within = index, first_head = 0;
        if (within < n_first * n_tasks) {
            n_heads = n_first;
        } else {
            within -= n_first * n_tasks;
            first_head = n_first + within / (n_heads * n_tasks) * n_heads;
            within %= n_heads * n_tasks;
        }
        return {placed_at<isb_attention_task>(p, p.list->tasks)[within / n_heads],
                int(first_head + within % n_heads)};
    }

    /* Counted from the task's first. */
    __device__ int token(const problem &p, int row) const
    {
        return __umulhi(2 * (task.first_head + row), p.shape.group_inverse);
    }
    __device__ int head(const problem &p, int row) const
    {
        return (kv_head - token(p, row)) * p.shape.group + task.first_head + row;
    }
    __device__ isb_task_member member(const problem &p, int row) const
    {
        return placed_at<isb_task_member>(p, task.members)[token(p, row)];
    }
    template <bool JOINT> __device__ int query(const problem &p, int row) const
    {
        return JOINT ? member(p, row).query : task.first_query + token(p, row);
    }
    /* Of q or out; null if the task has no such row. */
    template <bool JOINT>
    __device__ uint16_t *row_at(const problem &p, const isb_head_rows &rows, int row) const
    {
        return row < task.n_rows ? head_at(rows, 0, query<JOINT>(p, row), head(p, row)) : nullptr;
    }

    /* A task without keys runs one block, all hidden. */
    template <int KEYS> __device__ int first_block() const
    {
        return unsigned(task.first_key) / KEYS;
    }
    template <int KEYS> __device__ int last_block() const
    {
        return unsigned(max(task.end_key - 1, 0)) / KEYS;
    }

    /* A joint task's blocks are its visits. */
    __device__ isb_block_visit visit(const problem &p, int index) const
    {
        return placed_at<isb_block_visit>(p, task.keys)[index];
    }
    /* A job of one block, to load a visit's keys with. */
    __device__ job narrowed_to(isb_block_visit visit) const
    {
        job one = *this;
        one.task.seen = -1;
        one.task.keys = visit.keys;
        one.task.first_key = visit.first_key;
        one.task.end_key = visit.end_key;
        return one;
    }

    __device__ key_place place_of(const problem &p, unsigned key) const
    {
        if (p.page_tokens == 0)
            return {0, task.keys + int(key)};
        return {placed_at<int32_t>(p, task.keys)[key / p.page_tokens], int(key % p.page_tokens)};
    }
    /* Of k or v; null if the key must not be loaded. */
    __device__ const uint16_t *key_at(const problem &p, const isb_head_rows &rows, int key) const
    {
        if (key < task.first_key || key >= task.end_key ||
            (task.seen >= 0 && !(placed_at<uint32_t>(p, task.seen)[key / 32] >> key % 32 & 1)))
            return nullptr;
        key_place at = place_of(p, key);
        return head_at(rows, at.page, at.token, kv_head);
    }
};

/* The row of a tile whose address this thread gives to load_tile. */
template <int ROWS> __device__ inline int loaded_row()
{
    return threadIdx.x % TEAM / WARP * (ROWS / 4) + threadIdx.x % (ROWS / 4);
}

/* By a team. A row without an address is filled with zeros. */
template <int ROWS>
__device__ inline void load_tile(uint32_t tile, const uint16_t *own, int n_slabs)
{
    int lane = threadIdx.x % WARP;
#pragma unroll 2
    for (int i = lane / 8; i < ROWS / 4; i += 4) {
        auto from = reinterpret_cast<const uint16_t *>(
            __shfl_sync(ALL_LANES, reinterpret_cast<uintptr_t>(own), i));
        int row = threadIdx.x % TEAM / WARP * (ROWS / 4) + i;
        for (int slab = 0; slab < n_slabs; slab++)
            copy_async(tile + slab * ROWS * SLAB_ROW_BYTES +
                           swizzled<SLAB_ROW_BYTES>(row, lane % 8),
                       from + slab * SLAB_COLUMNS + lane % 8 * 8, from != nullptr);
    }
}

/* Of a team's rows, a lane holds two: 0 is the upper, and 1 the row 8 below. */
__device__ inline int own_row(int lower)
{
    return threadIdx.x % TEAM / WARP * 16 + threadIdx.x % WARP / 4 + 8 * lower;
}

/* For each of a lane's rows, a bit for each of its scores in a block. Bit i is that of key
 * i / 2 * 8 + lane % 4 * 2 + i % 2. */
struct visibility {
    uint32_t bits[2];
};

template <int N> __device__ inline void hide_unseen(float (&scores)[N], int lower, uint32_t bits)
{
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        float &score = scores[i / 2 * 4 + 2 * lower + i % 2];
        score = bits & 1U << i ? score : -INFINITY;
    }
}

template <int KEYS> struct sight {
    const problem &p;
    const isb_attention_task &task;
    bool has_mask = uniform(task.mask >= 0);
    int tokens[2];
    int first_plain, end_plain; /* the blocks that every row sees whole */

    __device__ sight(const problem &p, const job &work, int first_row) : p(p), task(work.task)
    {
        int last_row = task.n_rows - 1;
#pragma unroll
        for (int lower = 0; lower < 2; lower++)
            tokens[lower] = work.token(p, min(first_row + own_row(lower), last_row));
        first_plain = uniform((unsigned(first_key(work.token(p, last_row))) + KEYS - 1) / KEYS);
        end_plain = uniform(has_mask ? 0 : end_key(0) / KEYS);
    }

    __device__ int first_key(int token) const
    {
        int position = max(task.first_position + token, 0);
        return max(task.first_key, p.window ? position - p.window + 1 : 0);
    }
    __device__ int end_key(int token) const
    {
        return p.causal ? max(min(task.end_key, task.first_position + token + 1), 0) : task.end_key;
    }
    __device__ static uint32_t bits_before(int key)
    {
        unsigned own = min(max(key - int(threadIdx.x % 4) * 2, 0), KEYS);
        return __funnelshift_lc(~0U, 0, own / 8 * 2 + min(own % 8, 2U));
    }

    /* Apart from `hide`, so that the load has time to arrive. */
    __device__ visibility read_mask(int block) const
    {
        if (!has_mask)
            return {{~0U, ~0U}};
        const uint32_t *words = placed_at<uint32_t>(p, task.mask) +
                                unsigned(block) / (ISB_MASK_KEYS / KEYS) * 4 + threadIdx.x % 4;
        return {{__ldg(words + int64_t(tokens[0]) * task.mask_stride),
                 __ldg(words + int64_t(tokens[1]) * task.mask_stride)}};
    }

    /* The scores may be those of the block's first keys only. */
    template <int N> __device__ void hide(float (&scores)[N], int block, visibility mask) const
    {
        if (block >= first_plain && block < end_plain)
            return;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            uint32_t bits = mask.bits[lower] >> unsigned(block) % (ISB_MASK_KEYS / KEYS) * KEYS / 4;
            if (!has_mask)
                bits = bits_before(end_key(tokens[lower]) - block * KEYS) &
                       ~bits_before(first_key(tokens[lower]) - block * KEYS);
            hide_unseen(scores, lower, bits);
        }
    }
};

/* In a joint task, a row sees only its own member's visits. The others leave its sums as they
 * were, since every value in the KV cache is finite (see append.cuh). */
template <int KEYS> struct joint_sight {
    int members[2], first_keys[2];

    __device__ joint_sight(const problem &p, const job &work)
    {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            int row = min(own_row(lower), work.task.n_rows - 1);
            members[lower] = work.token(p, row);
            first_keys[lower] = work.member(p, row).first_key;
        }
    }

    __device__ void hide(float (&scores)[KEYS / 2], isb_block_visit visit) const
    {
        int start = unsigned(visit.first_key) / KEYS * KEYS;
        uint32_t seen[2];
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            bool is_own = members[lower] >= visit.first_member && members[lower] < visit.end_member;
            uint32_t bits = sight<KEYS>::bits_before(visit.end_key - start) &
                            ~sight<KEYS>::bits_before(first_keys[lower] - start);
            seen[lower] = is_own ? bits : 0;
        }
        if (__all_sync(ALL_LANES, (seen[0] & seen[1]) == sight<KEYS>::bits_before(KEYS)))
            return;
        hide_unseen(scores, 0, seen[0]);
        hide_unseen(scores, 1, seen[1]);
    }
};

__device__ inline bool lie_in_one_segment(isb_block_visit a, isb_block_visit b, unsigned n_keys)
{
    return a.first_key / n_keys == b.first_key / n_keys;
}

#endif
