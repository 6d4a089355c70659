/* Attention for sm_90a. Its order is in softmax.cuh.
 *
 * Each block is persistent. One team, the loader, claims jobs and keeps rings of keys and values
 * full. Two more attend, to 64 rows each; with a latent, to the same rows and half of the columns
 * each. Making the two take turns at the tensor cores gains nothing on an H200. */
#include "backend/cuda/attention/attender.cuh"
#include "backend/cuda/attention/loader.cuh"
#include "backend/cuda/shared/tensor_map.cuh"

/* Only with SHARES can it run joint tasks. Their code costs the other tasks registers. */
template <typename Tiling, bool HALF, bool SHARES>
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
        loader<Tiling, SHARES>{args, shared}.run(n_jobs);
    } else {
        grow_registers<Tiling::attender_registers>();
        run_attender<Tiling, HALF, SHARES>(args, shared,
                                           memory + (shared.base - shared_address(memory)));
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
    auto kernel = p.shares               ? attend<Tiling, false, Tiling::serves_steps>
                  : p.element == ISB_F16 ? attend<Tiling, !Tiling::latent, false>
                                         : attend<Tiling, false, false>;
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
