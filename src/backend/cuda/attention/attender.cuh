/* The attending teams of hopper.cu. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_ATTENDER_CUH
#define ISB_BACKEND_CUDA_ATTENTION_ATTENDER_CUH

#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/attention/rings.cuh"

/* One team's part in one job. */
template <typename Tiling, bool HALF, bool JOINT> struct attender {
    static constexpr int KEYS = Tiling::keys;

    const arguments &args;
    const rings<Tiling> &from;
    const job &work;
    int team, n_rows;
    uint32_t job_use, use; /* of the queries, and of the current block's keys */
    tally<Tiling::columns> sums;

    int first_row = Tiling::latent ? 0 : team * ISB_TEAM_ROWS;
    int first = uniform(work.first_block<KEYS>()), last = uniform(work.last_block<KEYS>());
    boxed_blocks<KEYS> boxed = {args, work.task};
    sight<KEYS> view = {args.p, work, first_row};
    uint32_t weights[KEYS / 4];

    template <int N> __device__ void start_scores(float (&scores)[N]) const
    {
        uint64_t a = describe_operand(from.queries.tile(0) + first_row * SLAB_ROW_BYTES);
        uint64_t b = describe_operand(from.keys.tile(use));
        warpgroup_begin(scores);
        warpgroup_multiply_add<HALF, false>(scores, a, b);
#pragma unroll
        for (int step = 1; step < 4 * Tiling::key_slabs; step++) /* offsets count 16 bytes */
            warpgroup_multiply_add<HALF>(scores, a + step / 4 * 8 * Tiling::rows + step % 4 * 2,
                                         b + step / 4 * 8 * KEYS + step % 4 * 2);
        warpgroup_commit();
    }

    template <int N_KEYS = KEYS> __device__ void start_values(uint32_t tile)
    {
        uint64_t b = describe_operand(tile, Tiling::slab_bytes);
        pin(weights);
        warpgroup_begin(sums.values);
#pragma unroll
        for (int step = 0; step < N_KEYS / 16; step++)
            warpgroup_multiply_add<HALF>(sums.values, weights + 4 * step, b + step * 16 * 8);
        warpgroup_commit();
    }

    /* A PLAIN block is not the last, is seen whole and without a cap, and lies among boxed ones. A
     * warp's own chain of instructions bounds the speed, so those are spared every test. */
    template <bool PLAIN = false, typename Ring>
    __device__ void wait_for(const Ring &ring, int block, uint32_t at) const
    {
        ring.wait_until_filled(at);
        if (!PLAIN && !boxed.has(block))
            publish_copies();
    }

    template <bool PLAIN = false> __device__ void wait_for_next_keys(int block) const
    {
        if (PLAIN || block < last)
            wait_for<PLAIN>(from.keys, block + 1, use + 1);
    }

    __device__ bool opens_segment(int block) const
    {
        return block > first && (block & (Tiling::segment_keys(args.p) / KEYS - 1)) == 0;
    }

    template <bool PLAIN = false, int N>
    __device__ void weigh(float (&scores)[N], int block, visibility mask)
    {
        if (!PLAIN && block == last)
            from.queries.release(job_use);
        float factor = cap_scores(scores, args.p.scale, PLAIN ? 0 : args.p.soft_cap);
        if (!PLAIN)
            view.hide(scores, block, mask);
        sums.weigh(scores, factor, opens_segment(block));
        pin(scores);
    }

    template <int N_KEYS> __device__ void begin()
    {
        float scores[N_KEYS / 2];
        visibility mask = view.read_mask(first);
        wait_for(from.keys, first, use);
        start_scores(scores);
        warpgroup_wait<0>(scores);
        from.keys.release(use);
        wait_for_stores(); /* the job before may have left its output in the stash */
        weigh(scores, first, mask);
        round_weights<HALF>(weights, scores);
        wait_for_next_keys(first);
    }

    /* A block's scores are made, and weighed, while the block before meets its values. */
    template <int N_KEYS, bool PLAIN = false> __device__ void advance(int block)
    {
        float scores[N_KEYS / 2];
        use++;
        start_scores(scores);
        visibility mask = PLAIN ? visibility{} : view.read_mask(block);
        sums.rescale(opens_segment(block - 1));
        wait_for<PLAIN>(from.values, block - 1, use - 1);
        start_values(from.values.tile(use - 1));
        warpgroup_wait<1>(scores);
        from.keys.release(use);
        weigh<PLAIN>(scores, block, mask);
        /* Here, its branch keeps the assembler from moving the next wait above the softmax. */
        wait_for_next_keys<PLAIN>(block);
        warpgroup_wait<0>(sums.values);
        pin(weights);
        from.values.release(use - 1);
        round_weights<HALF>(weights, scores);
    }

    template <int N_KEYS> __device__ void end()
    {
        sums.rescale(opens_segment(last));
        wait_for(from.values, last, use);
        start_values<N_KEYS>(from.values.tile(use));
        warpgroup_wait<0>(sums.values);
        from.values.release(use);
    }

    /* Short prompts gain from leaving out the half of a last block that no row sees. */
    __device__ void run_overlapped()
    {
        int last_token = work.token(args.p, min(first_row + ISB_TEAM_ROWS, n_rows) - 1);
        bool ends_short =
            KEYS > SHORT_KEYS && uniform(view.end_key(last_token)) - last * KEYS <= SHORT_KEYS;
        if (ends_short && first == last) {
            begin<SHORT_KEYS>();
            return end<SHORT_KEYS>();
        }
        begin<KEYS>();
        int first_plain = max(view.first_plain, boxed.first + 1);
        int end_plain = args.p.soft_cap ? 0 : min(min(view.end_plain, last), boxed.end - 1);
#pragma unroll 1
        for (int block = first + 1;; block++) {
#pragma unroll 1
            for (; block >= first_plain && block < end_plain; block++)
                advance<KEYS, true>(block);
            if (block > last - ends_short)
                break;
            advance<KEYS>(block);
        }
        if (!ends_short)
            return end<KEYS>();
        advance<SHORT_KEYS>(last);
        end<SHORT_KEYS>();
    }

    __device__ void meet_latent_values()
    {
        start_values(from.keys.tile(use) +
                     team * Tiling::columns / SLAB_COLUMNS * Tiling::slab_bytes);
        warpgroup_wait<0>(sums.values);
        from.keys.release(use);
    }

    /* The keys serve as values, so holding two blocks would leave no stage to load. */
    __device__ void run_latent()
    {
#pragma unroll 1
        for (int block = first; block <= last; block++, use++) {
            float scores[KEYS / 2];
            wait_for(from.keys, block, use);
            start_scores(scores);
            warpgroup_wait<0>(scores);
            weigh(scores, block, view.read_mask(block));
            sums.rescale(opens_segment(block));
            round_weights<HALF>(weights, scores);
            meet_latent_values();
        }
    }

    template <typename Ring>
    __device__ void wait_for_visit(const Ring &ring, isb_block_visit visit, uint32_t at) const
    {
        ring.wait_until_filled(at);
        if (uniform(!args.maps_keys || visit.end_key - visit.first_key < KEYS))
            publish_copies();
    }

    __device__ void weigh_visit(float (&scores)[KEYS / 2], const joint_sight<KEYS> &own,
                                isb_block_visit visit, bool is_last, bool opens)
    {
        if (is_last)
            from.queries.release(job_use);
        float factor = cap_scores(scores, args.p.scale, args.p.soft_cap);
        own.hide(scores, visit);
        sums.weigh(scores, factor, opens);
        pin(scores);
    }

    __device__ bool opens_segment(isb_block_visit before, isb_block_visit visit) const
    {
        return uniform(!lie_in_one_segment(before, visit, Tiling::segment_keys(args.p)));
    }

    /* A joint task's visits overlap as blocks do in `advance`. */
    __device__ void run_joint()
    {
        joint_sight<KEYS> own(args.p, work);
        isb_block_visit visit = work.visit(args.p, first);
        bool opens = false;
        float scores[KEYS / 2];
        wait_for_visit(from.keys, visit, use);
        start_scores(scores);
        warpgroup_wait<0>(scores);
        from.keys.release(use);
        wait_for_stores(); /* as in `begin` */
        weigh_visit(scores, own, visit, first == last, opens);
        round_weights<HALF>(weights, scores);
        isb_block_visit next = work.visit(args.p, min(first + 1, last));
        if (first < last)
            wait_for_visit(from.keys, next, use + 1);
#pragma unroll 1
        for (int index = first + 1; index <= last; index++) {
            use++;
            start_scores(scores);
            sums.rescale(opens);
            wait_for_visit(from.values, visit, use - 1);
            start_values(from.values.tile(use - 1));
            opens = opens_segment(visit, next);
            visit = next;
            next = work.visit(args.p, min(index + 1, last));
            warpgroup_wait<1>(scores);
            from.keys.release(use);
            weigh_visit(scores, own, visit, index == last, opens);
            if (index < last)
                wait_for_visit(from.keys, next, use + 1);
            warpgroup_wait<0>(sums.values);
            pin(weights);
            from.values.release(use - 1);
            round_weights<HALF>(weights, scores);
        }
        sums.rescale(opens);
        wait_for_visit(from.values, visit, use);
        start_values(from.values.tile(use));
        warpgroup_wait<0>(sums.values);
        from.values.release(use);
    }

    __device__ void run_joint_latent()
    {
        joint_sight<KEYS> own(args.p, work);
        isb_block_visit before = work.visit(args.p, first);
#pragma unroll 1
        for (int index = first; index <= last; index++, use++) {
            float scores[KEYS / 2];
            isb_block_visit visit = work.visit(args.p, index);
            bool opens = opens_segment(before, visit);
            wait_for_visit(from.keys, visit, use);
            start_scores(scores);
            warpgroup_wait<0>(scores);
            weigh_visit(scores, own, visit, index == last, opens);
            sums.rescale(opens);
            round_weights<HALF>(weights, scores);
            meet_latent_values();
            before = visit;
        }
    }

    /* One lane does it, so that none can lag a phase behind. */
    __device__ void stand_by()
    {
        from.queries.release(job_use);
#pragma unroll 1
        for (int block = first; block <= last && threadIdx.x % WARP == 0; block++, use++) {
            from.keys.wait_until_filled(use);
            barrier_arrive(from.keys.emptied(use));
            from.values.wait_until_filled(use);
            barrier_arrive(from.values.emptied(use));
        }
    }

    /* Through the warp's own stash, so that it need not wait for the memory. */
    __device__ void box_output(const job_output<HALF, Tiling::columns, JOINT> &output)
    {
        constexpr int BOX_BYTES = WARP_ROWS * SLAB_ROW_BYTES;
        int lane = threadIdx.x % WARP;
        uint32_t tile = shared_address(sums.stash - lane);
        sums.close();
        const float scales[] = {normalizer(sums.whole[0]), normalizer(sums.whole[1])};
        __syncwarp();
#pragma unroll
        for (int step = 0; step < Tiling::columns / 16; step++) {
            const float *values = sums.values + 8 * step;
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] = normalize<HALF>(values[2 * i], values[2 * i + 1], scales[i % 2]);
            store_matrices(tile + step / 4 * BOX_BYTES +
                               swizzled<SLAB_ROW_BYTES>(lane % 16, step % 4 * 2 + lane / 16),
                           pairs);
        }
        publish_copies();
        __syncwarp();
        int row = first_row + own_row(0);
        if (lane == 0)
            for (int slab = 0; slab < Tiling::value_slabs; slab++)
                store_box(&args.output_map, slab * SLAB_COLUMNS, work.head(args.p, row),
                          work.task.first_query + work.token(args.p, row), tile + slab * BOX_BYTES);
        if (args.p.lse && lane % 4 == 0) {
            output.store_lse(row, sums.whole[0]);
            output.store_lse(row + 8, sums.whole[1]);
        }
    }

    __device__ void run(uint32_t &n_blocks)
    {
        n_blocks += last + 1 - first;
        if (!Tiling::latent && first_row >= n_rows)
            return stand_by();
        if constexpr (JOINT && Tiling::latent)
            run_joint_latent();
        else if constexpr (JOINT)
            run_joint();
        else if constexpr (Tiling::latent)
            run_latent();
        else
            run_overlapped();
        int first_column = Tiling::latent ? team * Tiling::columns : 0;
        job_output<HALF, Tiling::columns, JOINT> output = {
            args.p, work, first_row, first_column, Tiling::columns, OUTPUT_BARRIER + team};
        if (!JOINT && Tiling::stashes_in_shared && has_boxed_queries<Tiling>(args, n_rows))
            box_output(output);
        else
            output.store(sums);
    }
};

template <typename Tiling, bool HALF, bool SHARES>
__device__ static void run_attender(const arguments &args, const rings<Tiling> &from, char *tiles)
{
    int team = uniform(threadIdx.x / TEAM - 1);
    void *stash = Tiling::stashes_in_shared
                      ? static_cast<void *>(tiles + Tiling::stash_offset)
                      : args.p.scratch.stashes + blockIdx.x * ISB_STASH_FLOATS;
    float4 *own_stash =
        static_cast<float4 *>(stash) + stash_index<Tiling::columns>(threadIdx.x - TEAM);
    wait_for_earlier_kernels();

    for (uint32_t n_jobs = 0, n_blocks = 0;; n_jobs++) {
        from.queries.wait_until_filled(n_jobs);
        const job &work = jobs[n_jobs % 2];
        int n_rows = uniform(work.task.n_rows);
        if (n_rows == 0)
            break;
        if (SHARES && uniform(work.task.members)) {
            publish_copies();
            attender<Tiling, HALF, true>{args,   from,   work,     team,
                                         n_rows, n_jobs, n_blocks, {own_stash}}
                .run(n_blocks);
        } else {
            if (!has_boxed_queries<Tiling>(args, n_rows))
                publish_copies();
            attender<Tiling, HALF, false>{args,   from,   work,     team,
                                          n_rows, n_jobs, n_blocks, {own_stash}}
                .run(n_blocks);
        }
        __syncwarp();
    }
    wait_for_stores();
}

#endif
