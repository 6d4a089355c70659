/* Cuts a projection into tasks. No cut crosses a sum, so none changes a bit. */
#include "backend/cpu/runner.h"

#include <assert.h>

/* Each task starts with a cold stream of weights, so tasks are long. But several to a thread let a
 * fast thread relieve a slow one. Work is in blocks times groups. */
enum {
    TASK_WORK = 256,
    MAX_TASKS_PER_THREAD = 8
};

size_t isb_cpu_project_bytes(const isb_blocking *blocking)
{
    return (size_t)blocking->slab_strips *
           isb_sums_stride(blocking->band_groups * blocking->group_rows) * sizeof(float);
}

/* Enough ranges to give every thread the same number of tasks, if the strips allow. */
static int32_t count_ranges(const isb_product_job *job, const isb_blocking *blocking,
                            int32_t n_groups, int32_t n_threads)
{
    int32_t n_strips = isb_count_strips(&job->projection->matrix->shape);
    int64_t work = (int64_t)n_strips * job->inputs.n_blocks * n_groups;
    int64_t per_thread = ISB_MIN(work / n_threads / TASK_WORK, MAX_TASKS_PER_THREAD);
    int64_t n_ranges = ISB_CEIL_DIV(per_thread * n_threads, job->n_bands);
    /* Narrower ranges than a slab would fetch a large band's inputs more often. */
    if (n_groups > blocking->band_groups / 2)
        n_ranges = ISB_MIN(n_ranges, ISB_CEIL_DIV(n_strips, blocking->slab_strips));
    while (n_ranges < 1 || n_ranges * job->n_bands % n_threads != 0)
        n_ranges++;
    return (int32_t)ISB_MIN(n_ranges, n_strips);
}

void isb_cpu_project(isb_runner *base, const isb_projection *projection)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    const isb_kernels *kernels = isb_cpu_kernels(base->device);
    const isb_matrix_shape *shape = &projection->matrix->shape;
    int32_t n_rows = projection->picked_rows ? projection->n_picked : runner->n_tokens;
    assert(shape->n_inputs <= runner->limits.max_inputs);
    assert(shape->gated == (projection->epilogue == ISB_SWIGLU));
    if (n_rows == 0)
        return;

    int32_t n_groups = ISB_CEIL_DIV(n_rows, kernels->blocking.group_rows);
    isb_product_job job = {
        .projection = projection,
        .packing = isb_cpu_packing(base->device, shape->element),
        .inputs = {runner->inputs, n_rows, isb_count_blocks(shape->n_inputs),
                   base->device->dtype == ISB_BF16},
        .n_bands = ISB_CEIL_DIV(n_groups, kernels->blocking.band_groups),
        .scratch = runner->thread_scratch,
    };
    job.n_ranges = count_ranges(&job, &kernels->blocking, n_groups, base->threads);

    if (projection->picked_rows)
        isb_pool_revive(runner->pool);
    isb_pool_run(runner->pool, kernels->pack_inputs, &job, n_groups);
    isb_pool_run(runner->pool, kernels->multiply, &job, job.n_bands * job.n_ranges);
}
