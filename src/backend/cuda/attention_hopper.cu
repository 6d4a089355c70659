/* Attention for sm_90a. Its order is in attention_softmax.cuh.
 *
 * Each block is persistent. One team, the loader, claims jobs and keeps rings of keys and values
 * full. Two more attend, to 64 rows each; with a latent, to the same rows and half of the columns
 * each. Making the two take turns at the tensor cores gains nothing on an H200. */
#include "backend/cuda/attention_output.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ptx_hopper.cuh"
#include "backend/cuda/tensor_map.cuh"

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
    static constexpr int segment_blocks = ISB_SEGMENT_KEYS(KEY_WIDTH) / keys;
    static constexpr int rows = latent ? ISB_TEAM_ROWS : 2 * ISB_TEAM_ROWS;
    static constexpr int columns = latent ? VALUE_WIDTH / 2 : VALUE_WIDTH; /* of a team */
    static constexpr int stages = KEY_WIDTH == 64 ? MAX_STAGES : 2;
    static constexpr bool stashes_in_shared = KEY_WIDTH <= 128;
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

template <typename Tiling> __device__ bool has_boxed_queries(const arguments &args, int n_rows)
{
    return args.maps_queries && n_rows == Tiling::rows;
}

template <typename Tiling> struct loader {
    static constexpr int KEYS = Tiling::keys;

    const arguments &args;
    rings<Tiling> to;
    job work;
    uint32_t n_jobs = 0, n_blocks = 0;
    int warp = uniform(threadIdx.x / WARP);

    template <int SLABS, typename Ring>
    __device__ void load_block(const Ring &ring, const isb_head_rows &rows, const CUtensorMap &map,
                               boxed_blocks<KEYS> boxed, int block, uint32_t use) const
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

    __device__ void box_queries() const
    {
        barrier_expect(to.queries.filled(0), Tiling::keys_offset);
        for (int slab = 0; slab < Tiling::key_slabs; slab++)
            copy_box(to.queries.tile(0) + slab * Tiling::rows * SLAB_ROW_BYTES, &args.query_map,
                     work.head(args.p, 0), work.task.first_query, 0, to.queries.filled(0),
                     EVICT_FIRST, slab * SLAB_COLUMNS);
    }

    __device__ void hand_over()
    {
        const uint16_t *own = work.row_at(args.p, args.p.q, loaded_row<Tiling::rows>());
        to.queries.wait_until_empty(n_jobs);
        if (threadIdx.x == 0)
            jobs[n_jobs % 2] = work;
        if (has_boxed_queries<Tiling>(args, work.task.n_rows)) {
            if (threadIdx.x == 0)
                box_queries();
        } else if (work.task.n_rows > 0)
            load_tile<Tiling::rows>(to.queries.tile(0), own, Tiling::key_slabs);
        to.queries.fill(n_jobs++);
    }

    /* Keys run one block ahead of values, as they are used. Returns the next job's index, which it
     * claims near the end. With one claim for each job, the counter ends where it began. */
    __device__ uint32_t load_job(uint32_t n_all)
    {
        __shared__ uint32_t claims[2];
        uint32_t claim = 0;
        boxed_blocks<KEYS> boxed(args, work.task);
        int first = uniform(work.first_block<KEYS>()), last = uniform(work.last_block<KEYS>());
#pragma unroll 1
        for (int block = first; block <= last + 1; block++) {
            if (block == max(last - 1, first) && threadIdx.x == 0)
                claim = atomicInc(args.p.scratch.counters, n_all - 1);
            if (block <= last)
                load_block<Tiling::key_slabs>(to.keys, args.p.k, args.key_map, boxed, block,
                                              n_blocks);
            if (block == first)
                hand_over();
            else if (!Tiling::latent)
                load_block<Tiling::value_slabs>(to.values, args.p.v, args.value_map, boxed,
                                                block - 1, n_blocks - 1);
            n_blocks += block <= last;
        }
        if (threadIdx.x == 0)
            claims[n_jobs % 2] = gridDim.x + claim;
        meet_at<TEAM>(LOADER_BARRIER);
        return uniform(claims[n_jobs % 2]);
    }

    __device__ void run(uint32_t n_all)
    {
        work = job::find(args.p, blockIdx.x);
        if (args.maps_keys && threadIdx.x < 2)
            prefetch_map(threadIdx.x ? &args.value_map : &args.key_map);
        if (2 * n_all <= gridDim.x) /* more would not stay in the L2 cache */
            work.prefetch(args.p);
        wait_for_earlier_kernels();
        for (;;) {
            uint32_t index = load_job(n_all);
            if (index >= n_all)
                break;
            work = job::find(args.p, index);
        }
        work.task.n_rows = 0;
        hand_over();
        commit_copies();
        wait_for_copies<0>();
    }
};

/* One team's part in one job. */
template <typename Tiling, bool HALF> struct attender {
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
        return block > first && unsigned(block) % Tiling::segment_blocks == 0;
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
            start_values(from.keys.tile(use) +
                         team * Tiling::columns / SLAB_COLUMNS * Tiling::slab_bytes);
            warpgroup_wait<0>(sums.values);
            from.keys.release(use);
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
    __device__ void box_output(const job_output<HALF, Tiling::columns> &output)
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

    __device__ void run()
    {
        if constexpr (Tiling::latent)
            run_latent();
        else if (first_row < n_rows)
            run_overlapped();
        else
            return stand_by();
        int first_column = Tiling::latent ? team * Tiling::columns : 0;
        job_output<HALF, Tiling::columns> output = {
            args.p, work, first_row, first_column, Tiling::columns, OUTPUT_BARRIER + team};
        if (Tiling::stashes_in_shared && has_boxed_queries<Tiling>(args, n_rows))
            box_output(output);
        else
            output.store(sums);
    }
};

template <typename Tiling, bool HALF>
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
        if (!has_boxed_queries<Tiling>(args, n_rows))
            publish_copies();
        attender<Tiling, HALF> part = {args,   from,   work,     team,
                                       n_rows, n_jobs, n_blocks, {own_stash}};
        n_blocks += part.last + 1 - part.first;
        part.run();
        __syncwarp();
    }
    wait_for_stores();
}

template <typename Tiling, bool HALF>
static __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ arguments args)
{
    extern __shared__ char memory[];
    let_next_kernel_start();
    uint32_t n_jobs = uniform(args.p.list->n_tasks * args.p.shape.n_kv);
    if (blockIdx.x >= n_jobs)
        return;
    rings<Tiling> shared = {
        uint32_t(uniform(ISB_ROUND_UP(shared_address(memory), TILE_ALIGNMENT)))};
    if (threadIdx.x == 0) {
        shared.queries.init();
        shared.keys.init();
        shared.values.init();
        publish_barriers();
    }
    __syncthreads();

    if (uniform(threadIdx.x / TEAM) == 0) {
        shrink_registers<Tiling::loader_registers>();
        loader<Tiling>{args, shared}.run(n_jobs);
    } else {
        grow_registers<Tiling::attender_registers>();
        run_attender<Tiling, HALF>(args, shared, memory + (shared.base - shared_address(memory)));
    }
}

/* These two are false if the copy engine cannot take such rows. */
static bool map_keys(const isb_queue *queue, CUtensorMap *map, const problem &p,
                     const isb_head_rows &rows, cuuint64_t width)
{
    bool paged = p.page_tokens > 0;
    cuuint64_t n_tokens = paged ? p.page_tokens : p.n_keys, n_pages = paged ? p.n_keys : 1;
    cuuint64_t token_bytes = 2 * rows.token_stride, head_bytes = 2 * rows.head_stride;
    return p.page_tokens % BOX_KEYS == 0 &&
           encode_map(queue, map, rows.data, {width, n_tokens, cuuint64_t(p.shape.n_kv), n_pages},
                      {token_bytes, head_bytes, paged ? 2 * rows.page_stride : token_bytes},
                      {SLAB_COLUMNS, BOX_KEYS, 1, 1});
}

static bool map_rows(const isb_queue *queue, CUtensorMap *map, const problem &p,
                     const isb_head_rows &rows, cuuint64_t width, int n_rows)
{
    cuuint32_t box_heads = ISB_MIN(p.shape.group, n_rows);
    cuuint64_t token_bytes = 2 * rows.token_stride, head_bytes = 2 * rows.head_stride;
    cuuint64_t n_heads = p.shape.n_kv * p.shape.group;
    return ISB_MAX(p.shape.group, n_rows) % box_heads == 0 &&
           encode_map(queue, map, rows.data, {width, n_heads, INT32_MAX, 1},
                      {head_bytes, token_bytes, token_bytes},
                      {SLAB_COLUMNS, box_heads, n_rows / box_heads, 1});
}

template <int KEY_WIDTH, int VALUE_WIDTH>
static cudaError_t launch_widths(const isb_queue *queue, const problem &p)
{
    using Tiling = tiling<KEY_WIDTH, VALUE_WIDTH>;
    arguments args = {};
    args.p = p;
    args.maps_queries = map_rows(queue, &args.query_map, p, p.q, KEY_WIDTH, Tiling::rows) &&
                        map_rows(queue, &args.output_map, p, p.out, VALUE_WIDTH, WARP_ROWS);
    args.maps_keys = map_keys(queue, &args.key_map, p, p.k, KEY_WIDTH) &&
                     map_keys(queue, &args.value_map, p, p.v, VALUE_WIDTH);
    auto kernel =
        args.p.element == ISB_F16 ? attend<Tiling, !Tiling::latent> : attend<Tiling, false>;
    cudaError_t error = allow_shared_bytes(kernel, Tiling::shared_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, kernel, {dim3(queue->n_multiprocessors), THREADS, Tiling::shared_bytes},
                  args);
}

extern "C" cudaError_t isb_launch_hopper_attention(const isb_queue *queue, const problem *p)
{
    switch (p->shape.key_width) {
    case 64:
        return launch_widths<64, 64>(queue, *p);
    case 128:
        return launch_widths<128, 128>(queue, *p);
    case 192:
        return p->shape.value_width == 128 ? launch_widths<192, 128>(queue, *p)
                                           : launch_widths<192, 192>(queue, *p);
    case 256:
        return launch_widths<256, 256>(queue, *p);
    default:
        return launch_widths<ISB_LATENT_KEY_WIDTH, ISB_LATENT_VALUE_WIDTH>(queue, *p);
    }
}
