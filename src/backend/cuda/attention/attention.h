/* Attention's launchers, for the engine's steps and for plans alike. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_ATTENTION_H
#define ISB_BACKEND_CUDA_ATTENTION_ATTENTION_H

#include "backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These two fix the order of the sums: changing them changes bits. Wide heads have longer segments,
 * unless they ask for short ones, because shared memory has no room to fold theirs. A latent (MLA)
 * has shorter ones: with one KV head, segments are all that a decoding step can run in parallel.
 * Still shorter ones decode no faster on Hopper. */
#define ISB_BLOCK_KEYS(value_width) ((value_width) <= 128 ? 128 : 64)
#define ISB_SEGMENT_KEYS(key_width) ((key_width) <= 128 ? 512 : (key_width) <= 256 ? 2048 : 256)

enum {
    ISB_LATENT_KEY_WIDTH = 576,
    ISB_LATENT_VALUE_WIDTH = 512,
    ISB_WIDEST_HEAD = 512, /* only the portable kernel takes it, on any GPU */
    /* A team is four warps (a warpgroup). A row is one query head of one token. */
    ISB_TEAM_ROWS = 64,
    ISB_MAX_GROUP = 1 << 15, /* up to this, multiplying by group_inverse divides exactly */
    /* A partial is a row's values, its peak and its total, and padding. */
    ISB_PARTIAL_EXTRA = 4,
    ISB_PARTIAL_FLOATS = 4 << 20,
    /* When several jobs share a row's output, each takes a multiple of this many columns. */
    ISB_PART_COLUMNS = 128,
    ISB_MAX_VALUE_PARTS = ISB_LATENT_VALUE_WIDTH / ISB_PART_COLUMNS,
    ISB_STASH_FLOATS = 2 * ISB_TEAM_ROWS * 256, /* for each multiprocessor */
    /* A token's mask has four words for this many keys: one for each lane that holds its scores. */
    ISB_MASK_KEYS = 128,
    ISB_LATENT_DECODING_PARTS = 2, /* thread blocks that share a task */
    ISB_STREAMING_TEAMS = 3,       /* on a multiprocessor, at most */
};

typedef struct isb_attention_shape {
    int32_t n_kv;
    int32_t group; /* query heads to a KV head (GQA) */
    int32_t key_width, value_width;
    int32_t segment_keys;
    uint32_t group_inverse; /* 2^31 / group, rounded up */
} isb_attention_shape;

/* Consecutive rows of one sequence against a run of its keys. Rows count a group's heads, then
 * tokens. A job is a task for one key head. Places are in words from the isb_task_list. */
typedef struct isb_attention_task {
    int64_t mask; /* the place of its first token's mask, or -1 */
    int64_t seen; /* the place of a bit for each key that some row sees; -1: all are seen */
    int32_t mask_stride;
    int32_t first_query, first_position, first_head; /* of its first row */
    int32_t n_rows;
    int32_t first_key, end_key; /* no other key is loaded */
    int32_t keys;               /* the row of the sequence's key 0, or the place of its pages */
    /* Rows may have one task for each of n_segments segments, which leave partials. Else 0. */
    int32_t n_segments, segment;
    int32_t first_partial;
    /* 0, or the place of a joint task's members: one token from each of several sequences that
     * share pages. Then `keys` is the place of a list of visits, and first_key and end_key count a
     * block's keys for each visit in that list. */
    int32_t members;
} isb_attention_task;

typedef struct isb_task_member {
    int32_t query;
    int32_t first_key; /* of its window */
} isb_task_member;

/* Keys of one block, and the members of a joint task whose keys they are. */
typedef struct isb_block_visit {
    int32_t keys; /* the place of a page table */
    int32_t first_key, end_key;
    int16_t first_member, end_member;
} isb_block_visit;

typedef struct isb_attention_scratch {
    float *partials;
    float *stashes;
    uint32_t *counters; /* the jobs claimed, then each split row's arrivals; 0 between launches */
} isb_attention_scratch;

typedef struct isb_attention_problem {
    const isb_task_list *list;
    isb_attention_shape shape;
    isb_element element;
    isb_head_rows q, k, v, out;
    float *lse;          /* or NULL */
    int32_t n_keys;      /* rows of k and v, or their pages, or more */
    int32_t page_tokens; /* 0: ragged */
    bool causal;
    bool shares; /* some tasks may be joint ones; only in a step */
    int32_t window;
    float scale, soft_cap;
    isb_attention_scratch scratch;
} isb_attention_problem;

/* These two give the same bits. */
cudaError_t isb_launch_portable_attention(const isb_queue *queue,
                                          const isb_attention_problem *problem);
cudaError_t isb_launch_hopper_attention(const isb_queue *queue,
                                        const isb_attention_problem *problem);

static inline cudaError_t isb_launch_attention(const isb_queue *queue,
                                               const isb_attention_problem *problem)
{
    return queue->hopper && problem->shape.key_width != ISB_WIDEST_HEAD
               ? isb_launch_hopper_attention(queue, problem)
               : isb_launch_portable_attention(queue, problem);
}

/* Gives the queries from `first` to below `end` zeros and -inf. */
cudaError_t isb_launch_blank_attention(const isb_queue *queue, const isb_attention_problem *problem,
                                       int32_t first, int32_t end);

cudaError_t isb_attention_scratch_create(const isb_queue *queue, const isb_runner_limits *limits,
                                         isb_attention_scratch *scratch);
void isb_attention_scratch_destroy(isb_attention_scratch *scratch);

isb_attention_shape isb_attention_shape_make(int32_t n_query, int32_t n_kv, int32_t key_width,
                                             int32_t value_width);
isb_attention_shape isb_attention_shape_of(const isb_heads *heads);

/* A page is [key head][keys, then values][position][width]; a latent one is [position][width]. */
isb_status isb_cuda_measure_attention(const isb_device *device, const isb_view *view,
                                      size_t *page_bytes, isb_error *err);

/* Describes a step's attention, once its keys are in the pages. `list` is its view's. With a
 * latent, a row of `qkv` is only its query heads, and each head's output is latent_width wide. */
isb_attention_problem isb_step_attention(const isb_task_list *list, const isb_attention *attention,
                                         const isb_attention_scratch *scratch);

/* The decode kernels are for a step that decodes (see isb_bucket), on a GPU that has them. */
bool isb_has_decoding_kernel(const isb_queue *queue, const isb_attention_shape *shape);
bool isb_has_streaming_kernel(const isb_queue *queue, const isb_attention_shape *shape);
bool isb_has_latent_decoding_kernel(const isb_queue *queue);
/* Gives the bits of isb_launch_attention. */
cudaError_t isb_launch_latent_decoding(const isb_queue *queue,
                                       const isb_attention_problem *problem);
/* These two give those of isb_launch_append and then isb_launch_attention. */
cudaError_t isb_launch_decoding_attention(const isb_queue *queue,
                                          const isb_attention_problem *problem,
                                          const isb_attention *attention);
cudaError_t isb_launch_streaming_attention(const isb_queue *queue,
                                           const isb_attention_problem *problem,
                                           const isb_attention *attention);

#ifdef __cplusplus
}
#endif

#endif
