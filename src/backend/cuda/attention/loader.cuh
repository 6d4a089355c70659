/* The loading team of hopper.cu. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_LOADER_CUH
#define ISB_BACKEND_CUDA_ATTENTION_LOADER_CUH

#include "backend/cuda/attention/rings.cuh"

static __shared__ uint32_t claims[2];

template <typename Tiling, bool SHARES> struct loader {
    static constexpr int KEYS = Tiling::keys;

    const arguments &args;
    rings<Tiling> to;
    job work;
    uint32_t n_jobs = 0, n_blocks = 0;
    int warp = uniform(threadIdx.x / WARP);

    template <int SLABS, typename Ring>
    __device__ void load_block(const job &work, const Ring &ring, const isb_head_rows &rows,
                               const CUtensorMap &map, boxed_blocks<KEYS> boxed, int block,
                               uint32_t use) const
    {
        if (!boxed.has(block)) {
            const uint16_t *own = work.key_at(args.p, rows, block * KEYS + loaded_row<KEYS>());
            ring.wait_until_empty(use);
            load_tile<KEYS>(ring.tile(use), own, SLABS);
            ring.fill(use);
            return;
        }
        constexpr int BOXES_DOWN = KEYS / BOX_KEYS, WARPS_ACROSS = TEAM / WARP / BOXES_DOWN;
        int first_key = warp % BOXES_DOWN * BOX_KEYS, first_slab = warp / BOXES_DOWN;
        uint64_t policy = work.task.n_rows < Tiling::rows ? EVICT_FIRST : EVICT_NORMAL;
        key_place at = work.place_of(args.p, block * KEYS + first_key);
        ring.wait_until_empty(use);
        if (threadIdx.x % WARP == 0) {
            int n_boxes = (SLABS - first_slab + WARPS_ACROSS - 1) / WARPS_ACROSS;
            barrier_arrive_expecting(ring.filled(use), n_boxes * BOX_KEYS * SLAB_ROW_BYTES);
#pragma unroll 1
            for (int slab = first_slab; slab < SLABS; slab += WARPS_ACROSS)
                copy_box(ring.tile(use) + (slab * KEYS + first_key) * SLAB_ROW_BYTES, &map,
                         at.token, work.kv_head, at.page, ring.filled(use), policy,
                         slab * SLAB_COLUMNS);
        }
        __syncwarp();
    }

    template <bool JOINT, int SLABS, typename Ring>
    __device__ void load(const Ring &ring, const isb_head_rows &rows, const CUtensorMap &map,
                         boxed_blocks<KEYS> boxed, int block, uint32_t use) const
    {
        if constexpr (JOINT) {
            job one = work.narrowed_to(work.visit(args.p, block));
            load_block<SLABS>(one, ring, rows, map, {args, one.task},
                              uniform(one.first_block<KEYS>()), use);
        } else {
            load_block<SLABS>(work, ring, rows, map, boxed, block, use);
        }
    }

    __device__ void box_queries() const
    {
        barrier_expect(to.queries.filled(0), Tiling::keys_offset);
        for (int slab = 0; slab < Tiling::key_slabs; slab++)
            copy_box(to.queries.tile(0) + slab * Tiling::rows * SLAB_ROW_BYTES, &args.query_map,
                     work.head(args.p, 0), work.task.first_query, 0, to.queries.filled(0),
                     EVICT_FIRST, slab * SLAB_COLUMNS);
    }

    template <bool JOINT> __device__ void hand_over()
    {
        const uint16_t *own = work.row_at<JOINT>(args.p, args.p.q, loaded_row<Tiling::rows>());
        to.queries.wait_until_empty(n_jobs);
        if (threadIdx.x == 0)
            jobs[n_jobs % 2] = work;
        if (!JOINT && has_boxed_queries<Tiling>(args, work.task.n_rows)) {
            if (threadIdx.x == 0)
                box_queries();
        } else if (work.task.n_rows > 0)
            load_tile<Tiling::rows>(to.queries.tile(0), own, Tiling::key_slabs);
        to.queries.fill(n_jobs++);
    }

    /* Keys run one block ahead of values, as they are used. Returns the next job's index, which it
     * claims near the end. With one claim for each job, the counter ends where it began. */
    template <bool JOINT> __device__ uint32_t load_job(uint32_t n_all)
    {
        uint32_t claim = 0;
        boxed_blocks<KEYS> boxed(args, work.task);
        int first = uniform(work.first_block<KEYS>()), last = uniform(work.last_block<KEYS>());
#pragma unroll 1
        for (int block = first; block <= last + 1; block++) {
            if (block == max(last - 1, first) && threadIdx.x == 0)
                claim = atomicInc(args.p.scratch.counters, n_all - 1);
            if (block <= last)
                load<JOINT, Tiling::key_slabs>(to.keys, args.p.k, args.key_map, boxed, block,
                                               n_blocks);
            if (block == first)
                hand_over<JOINT>();
            else if (!Tiling::latent)
                load<JOINT, Tiling::value_slabs>(to.values, args.p.v, args.value_map, boxed,
                                                 block - 1, n_blocks - 1);
            n_blocks += block <= last;
        }
        if (threadIdx.x == 0)
            claims[n_jobs % 2] = gridDim.x + claim;
        meet_at<TEAM>(LOADER_BARRIER);
        return uniform(claims[n_jobs % 2]);
    }

    /* A hint only, so it may run before earlier kernels have ended. All the blocks' keys together
     * must fit the L2 cache. */
    __device__ void prefetch(int n_keys) const
    {
        int key = work.task.first_key / BOX_KEYS * BOX_KEYS + threadIdx.x * BOX_KEYS;
        if (!args.maps_keys || (SHARES && work.task.members) || threadIdx.x * BOX_KEYS >= n_keys ||
            key >= work.task.end_key)
            return;
        key_place at = work.place_of(args.p, key);
#pragma unroll 1
        for (int slab = 0; slab < Tiling::key_slabs; slab++) {
            prefetch_box(&args.key_map, slab * SLAB_COLUMNS, at.token, work.kv_head, at.page);
            if (slab < Tiling::value_slabs)
                prefetch_box(&args.value_map, slab * SLAB_COLUMNS, at.token, work.kv_head, at.page);
        }
    }

    __device__ void run(uint32_t n_all)
    {
        work = job::find(args.p, blockIdx.x);
        prefetch(2 * n_all <= gridDim.x ? 512 : 128);
        wait_for_earlier_kernels();
        for (;;) {
            uint32_t index = SHARES && uniform(work.task.members) ? load_job<true>(n_all)
                                                                  : load_job<false>(n_all);
            if (index >= n_all)
                break;
            work = job::find(args.p, index);
        }
        work.task.n_rows = 0;
        hand_over<false>();
        commit_copies();
        wait_for_copies<0>();
    }
};

#endif
