/* What the teams of hopper.cu share: its tiles, and the barriers that hand them over. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_RINGS_CUH
#define ISB_BACKEND_CUDA_ATTENTION_RINGS_CUH

#include "backend/cuda/attention/job.cuh"
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx_hopper.cuh"

constexpr int THREADS = 3 * TEAM;
constexpr int TILE_ALIGNMENT = 1024;
constexpr int BOX_KEYS = 64;
constexpr int WARP_ROWS = 16;
constexpr int SHORT_KEYS = 64;
constexpr int MAX_STAGES = 4;
/* Named barriers. Each attending team has an output barrier of its own. */
constexpr int LOADER_BARRIER = 1, OUTPUT_BARRIER = 2;

template <int KEY_WIDTH, int VALUE_WIDTH> struct tiling {
    static constexpr bool latent = KEY_WIDTH == ISB_LATENT_KEY_WIDTH;
    static constexpr int key_slabs = KEY_WIDTH / SLAB_COLUMNS;
    static constexpr int value_slabs = latent ? 0 : VALUE_WIDTH / SLAB_COLUMNS;
    static constexpr int keys = ISB_BLOCK_KEYS(VALUE_WIDTH);
    static constexpr int rows = latent ? ISB_TEAM_ROWS : 2 * ISB_TEAM_ROWS;
    static constexpr int columns = latent ? VALUE_WIDTH / 2 : VALUE_WIDTH; /* of a team */
    static constexpr int stages = KEY_WIDTH == 64 ? MAX_STAGES : 2;
    static constexpr bool stashes_in_shared = KEY_WIDTH <= 128;
    static constexpr bool serves_steps = KEY_WIDTH <= 128 || latent;
    /* The three teams share what they start with, 168 each. */
    static constexpr int loader_registers = KEY_WIDTH == 256 ? 40 : 56;
    static constexpr int attender_registers = (3 * 168 - loader_registers) / 2;

    /* Shared memory is the queries, the keys' stages, the values' and the stash. */
    static constexpr int slab_bytes = keys * SLAB_ROW_BYTES;
    static constexpr int keys_offset = key_slabs * rows * SLAB_ROW_BYTES;
    static constexpr int values_offset = keys_offset + stages * key_slabs * slab_bytes;
    static constexpr int stash_offset = values_offset + stages * value_slabs * slab_bytes;
    static constexpr int shared_bytes =
        stash_offset + (stashes_in_shared ? 4 * rows * columns : 0) + TILE_ALIGNMENT;

    /* A power of two. Only heads of 256 have a choice. */
    __device__ static unsigned segment_keys(const problem &p)
    {
        return KEY_WIDTH == 256 ? p.shape.segment_keys : ISB_SEGMENT_KEYS(KEY_WIDTH);
    }
};

struct arguments {
    CUtensorMap query_map, output_map, key_map, value_map;
    problem p;
    bool maps_queries, maps_keys;
};

struct barrier_pair {
    uint64_t filled, emptied;
};

static __shared__ barrier_pair barrier_pairs[1 + 2 * MAX_STAGES];
/* Handed over with the queries. One without rows ends the block. */
static __shared__ job jobs[2];

/* Tiles that the loader fills and the other teams empty, in turn. `use` counts from the start. */
template <int STAGES, int TILE_BYTES> struct ring {
    uint32_t tiles, barriers;

    __device__ uint32_t tile(uint32_t use) const
    {
        return tiles + use % STAGES * TILE_BYTES;
    }
    __device__ uint32_t filled(uint32_t use) const
    {
        return barriers + use % STAGES * sizeof(barrier_pair);
    }
    __device__ uint32_t emptied(uint32_t use) const
    {
        return filled(use) + sizeof(uint64_t);
    }
    __device__ void init() const
    {
        for (int stage = 0; stage < STAGES; stage++) {
            barrier_init(filled(stage), TEAM / WARP);
            barrier_init(emptied(stage), 2 * TEAM / WARP);
        }
    }
    __device__ void wait_until_filled(uint32_t use) const
    {
        barrier_wait(filled(use), use / STAGES % 2);
    }
    __device__ void wait_until_empty(uint32_t use) const
    {
        barrier_wait(emptied(use), (use / STAGES + 1) % 2);
    }
    /* Once this warp's copy_async calls have landed. */
    __device__ void fill(uint32_t use) const
    {
        barrier_await_copies(filled(use));
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            barrier_arrive(filled(use));
    }
    __device__ void release(uint32_t use) const
    {
        warp_arrive(emptied(use));
    }
};

template <typename Tiling> struct rings {
    uint32_t base;
    /* Else the address is worked out anew at each use, from a slow special register. */
    uint32_t barriers = uniform(shared_address(barrier_pairs));
    ring<1, 0> queries = {base, barriers};
    ring<Tiling::stages, Tiling::key_slabs *Tiling::slab_bytes> keys = {
        base + Tiling::keys_offset, barriers + uint32_t(sizeof(barrier_pair))};
    ring<Tiling::stages, Tiling::value_slabs *Tiling::slab_bytes> values = {
        base + Tiling::values_offset, barriers + uint32_t((1 + MAX_STAGES) * sizeof(barrier_pair))};
};

/* The copy engine takes the blocks that need no zeros. */
template <int KEYS> struct boxed_blocks {
    int first, end;

    __device__ boxed_blocks(const arguments &args, const isb_attention_task &task)
        : first(uniform((unsigned(task.first_key) + KEYS - 1) / KEYS)),
          end(uniform(args.maps_keys && task.seen < 0 ? unsigned(task.end_key) / KEYS : 0))
    {
    }
    __device__ bool has(int block) const
    {
        return block >= first && block < end;
    }
};

/* Not for a joint task, whose queries lie apart. */
template <typename Tiling> __device__ bool has_boxed_queries(const arguments &args, int n_rows)
{
    return args.maps_queries && n_rows == Tiling::rows;
}

#endif
