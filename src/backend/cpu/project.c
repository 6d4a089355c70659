/* Cuts a projection (GEMM) into tasks. No cut crosses a sum, so none changes a bit. */
#include "backend/cpu/runner.h"

#include <assert.h>

/* Tasks are long, as the first weights of each have not been prefetched. Still, a thread gets
 * several, so that a fast one can take over from a slow one. Work counts blocks of weights times
 * groups of rows. */
enum {
    TASK_WORK = 256,
    MAX_TASKS_PER_THREAD = 8
};

size_t isb_cpu_inputs_bytes(const isb_runner_limits *limits)
{
    size_t plain = isb_inputs_bytes(ISB_MAX(limits->max_rows, limits->max_logit_rows),
                                    isb_count_blocks(limits->max_inputs));
    /* Each place's inputs are rounded up to a block, and each matrix's rows to a tile. */
    int32_t n_blocks = (int32_t)(limits->max_place_inputs / ISB_BLOCK) + limits->max_places;
    size_t grouped = isb_inputs_bytes(limits->max_rows, n_blocks) +
                     (size_t)limits->max_matrices * isb_inputs_bytes(0, 0);
    return ISB_MAX(plain, grouped);
}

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

static int32_t count_row_groups(const isb_cpu_runner *runner, int32_t n_rows)
{
    return ISB_CEIL_DIV(n_rows, isb_cpu_kernels(runner->base.device)->blocking.group_rows);
}

static isb_product_job plan_product(const isb_cpu_runner *runner, const isb_projection *projection,
                                    int32_t n_rows, int32_t n_threads)
{
    const isb_device *device = runner->base.device;
    const isb_blocking *blocking = &isb_cpu_kernels(device)->blocking;
    const isb_matrix_shape *shape = &projection->matrix->shape;
    int32_t n_groups = count_row_groups(runner, n_rows);
    isb_product_job job = {
        .projection = projection,
        .packing = isb_cpu_matrix_packing(device, shape),
        .inputs = {runner->inputs, n_rows, isb_count_blocks(shape->n_inputs),
                   device->dtype == ISB_BF16},
        .n_bands = ISB_CEIL_DIV(n_groups, blocking->band_groups),
        .scratch = runner->thread_scratch,
    };
    if (isb_cpu_has_panels(device, shape)) {
        const isb_integer_kernels *best = ((const isb_cpu_device *)device)->integers;
        job.integers = n_rows < best->min_rows ? best->for_fewer_rows : best;
        job.strip = isb_lay_out_strip(shape);
    }
    job.n_ranges = count_ranges(&job, blocking, n_groups, n_threads);
    return job;
}

void isb_cpu_project(isb_runner *base, const isb_projection *projection)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    const isb_kernels *kernels = isb_cpu_kernels(base->device);
    int32_t n_rows = projection->picked_rows ? projection->n_picked : runner->n_tokens;
    assert(projection->matrix->shape.n_inputs <= runner->limits.max_inputs);
    if (n_rows == 0)
        return;

    if (projection->picked_rows)
        isb_pool_revive(runner->pool);
    isb_matrix pieces[ISB_MAX_PARTS];
    int32_t n_pieces = isb_cpu_cut_matrix(base->device, projection->matrix, pieces);
    isb_projection share = *projection;
    share.output_stride = isb_output_stride(projection);
    for (int32_t i = 0; i < n_pieces; i++) {
        share.matrix = &pieces[i];
        isb_product_job job = plan_product(runner, &share, n_rows, base->threads);
        isb_pool_run(runner->pool, kernels->pack_inputs, &job, count_row_groups(runner, n_rows));
        isb_pool_run(runner->pool, kernels->multiply, &job, job.n_bands * job.n_ranges);
        share.output = (float *)share.output + isb_count_outputs(&pieces[i].shape);
        share.bias = share.bias ? share.bias + pieces[i].shape.n_rows : NULL;
    }
}

/* ---- Grouped projections: one product for each matrix in use, all in one run of the pool ----- */

/* Sorts the places by matrix. Those of matrix i then end at ends[i]. */
static void sort_places(isb_cpu_runner *runner, const isb_grouped_projection *grouped,
                        int32_t *ends)
{
    const int32_t *experts = grouped->routes;
    int32_t n_members = runner->n_tokens * grouped->n_places;
    for (int32_t i = 0; i < n_members; i++)
        ends[experts ? experts[i] : i % grouped->n_places]++;
    for (int32_t matrix = 0, start = 0; matrix < grouped->n_matrices; matrix++) {
        int32_t count = ends[matrix];
        ends[matrix] = start;
        start += count;
    }
    for (int32_t i = 0; i < n_members; i++)
        runner->members[ends[experts ? experts[i] : i % grouped->n_places]++] = i;
}

/* Returns how many matrices are in use. */
static int32_t plan_groups(isb_cpu_runner *runner, const isb_grouped_projection *grouped)
{
    int32_t ends[ISB_MAX_STACKED] = {0};
    sort_places(runner, grouped, ends);
    const isb_matrix *first = grouped->first_matrix;
    size_t matrix_bytes = isb_cpu_matrix_bytes(runner->base.device, &first->shape);
    /* At least n_places products share the threads. */
    int32_t n_threads = ISB_CEIL_DIV(runner->base.threads, grouped->n_places);
    char *inputs = runner->inputs;
    isb_group *group = runner->groups;
    for (int32_t i = 0, start = 0, first_index = 0; i < grouped->n_matrices; start = ends[i++]) {
        if (first->next_unlike && i == first_index + first->n_alike) {
            first = first->next_unlike;
            first_index = i;
            matrix_bytes = isb_cpu_matrix_bytes(runner->base.device, &first->shape);
        }
        if (ends[i] == start)
            continue;
        group->matrix =
            (isb_matrix){.shape = first->shape,
                         .data = (char *)first->data + (size_t)(i - first_index) * matrix_bytes};
        group->projection = (isb_projection){.matrix = &group->matrix,
                                             .epilogue = {grouped->activation, ISB_STORE}};
        group->job = plan_product(runner, &group->projection, ends[i] - start, n_threads);
        group->job.grouped = grouped;
        group->job.members = runner->members + start;
        group->job.inputs.data = inputs;
        inputs += isb_inputs_bytes(ends[i] - start, group->job.inputs.n_blocks);
        group++;
    }
    return (int32_t)(group - runner->groups);
}

typedef struct groups_job {
    const isb_group *groups;
    int32_t n_groups;
    isb_task_fn *run;
} groups_job;

static void run_in_group(const void *context, int32_t task, int32_t thread)
{
    const groups_job *job = context;
    const isb_group *group = job->groups + job->n_groups - 1;
    while (group->first_task > task)
        group--;
    job->run(&group->job, task - group->first_task, thread);
}

void isb_cpu_project_groups(isb_runner *base, const isb_grouped_projection *grouped)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    const isb_kernels *kernels = isb_cpu_kernels(base->device);
    assert(grouped->n_places <= runner->limits.max_places);
    assert(grouped->n_matrices <= runner->limits.max_matrices);
    groups_job job = {runner->groups, plan_groups(runner, grouped), kernels->pack_inputs};
    isb_group *end = runner->groups + job.n_groups;

    int32_t n_tasks = 0;
    for (isb_group *group = runner->groups; group < end; group++) {
        group->first_task = n_tasks;
        n_tasks += count_row_groups(runner, group->job.inputs.n_rows);
    }
    isb_pool_run(runner->pool, run_in_group, &job, n_tasks);

    n_tasks = 0;
    for (isb_group *group = runner->groups; group < end; group++) {
        group->first_task = n_tasks;
        n_tasks += group->job.n_bands * group->job.n_ranges;
    }
    job.run = kernels->multiply;
    isb_pool_run(runner->pool, run_in_group, &job, n_tasks);
}
