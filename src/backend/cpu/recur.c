/* Cuts the operations of ops.h into tasks. No cut crosses a sum, so none changes a bit. */
#include "backend/cpu/runner.h"

#include <assert.h>

enum {
    TASKS_PER_THREAD = 6,   /* so that a fast thread can relieve a slow one */
    ROW_TASK_VALUES = 4096, /* fewer are not worth another thread's time */
    MAX_TASK_RIBBONS = 8,   /* enough to hide the cost of packing b and c */
};

static int64_t wanted_tasks(const isb_cpu_runner *runner)
{
    return (int64_t)runner->base.threads * TASKS_PER_THREAD;
}

/* ---- Row by row ------------------------------------------------------------------------------ */

typedef struct rows_job {
    const isb_cpu_runner *runner;
    isb_row_fn *compute; /* NULL: the sequences' rows are left as they are */
    const void *context;
    isb_rows output;
    int32_t width;
    int32_t n_tasks;
} rows_job;

static int32_t count_sequences_before(const isb_cpu_runner *runner, int32_t row)
{
    int32_t low = 0;
    for (int32_t high = runner->n_sequences; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (runner->sequences[middle].first_row + runner->sequences[middle].n_rows <= row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void rows_task(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const rows_job *job = context;
    const isb_cpu_runner *runner = job->runner;
    int32_t row = isb_share_start(runner->step.n_rows, job->n_tasks, task);
    int32_t end = isb_share_start(runner->step.n_rows, job->n_tasks, task + 1);
    for (int32_t next = count_sequences_before(runner, row); row < end; row++) {
        const isb_extent *sequence = &runner->sequences[next];
        if (next == runner->n_sequences || row < sequence->first_row) {
            memset(isb_locate_value(job->output, row, 0), 0,
                   (size_t)job->width * isb_element_bytes(job->output.element));
            continue;
        }
        if (job->compute)
            job->compute(job->context, row);
        next += row + 1 == sequence->first_row + sequence->n_rows;
    }
}

/* Computes the sequences' rows of `output`, and zeroes its rows of padding. */
static void fill_rows(isb_cpu_runner *runner, isb_row_fn *compute, const void *context,
                      isb_rows output, int32_t width)
{
    int64_t n_rows = runner->step.n_rows - (compute ? 0 : runner->n_sequence_rows);
    int64_t n_tasks = ISB_MIN(ISB_CEIL_DIV(n_rows * width, ROW_TASK_VALUES), n_rows);
    rows_job job = {runner, compute, context,
                    output, width,   (int32_t)ISB_MIN(n_tasks, wanted_tasks(runner))};
    isb_pool_run(runner->pool, rows_task, &job, job.n_tasks);
}

void isb_cpu_gated_norm(isb_runner *base, const isb_gated_norm *norm)
{
    fill_rows((isb_cpu_runner *)base, isb_cpu_kernels(base->device)->gated_norm, norm, norm->y,
              norm->width);
}

void isb_cpu_convert(isb_runner *base, isb_rows to, isb_rows from, int32_t width)
{
    fill_rows((isb_cpu_runner *)base, isb_cpu_kernels(base->device)->convert,
              &(isb_conversion){to, from, width}, to, width);
}

/* ---- Along sequences ------------------------------------------------------------------------- */

void isb_cpu_convolve(isb_runner *base, const isb_conv *conv)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    int32_t n_ranges = ISB_CEIL_DIV(conv->n_channels, ISB_CONV_CHANNELS);
    int64_t n_bands = ISB_MIN(ISB_CEIL_DIV(wanted_tasks(runner), n_ranges), runner->n_sequences);
    isb_conv_job job = {conv, runner->sequences, runner->n_sequences, (int32_t)n_bands};
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->convolve, &job,
                 n_ranges * job.n_bands);
    fill_rows(runner, NULL, NULL, conv->y, conv->n_channels);
}

size_t isb_cpu_scan_bytes(int32_t state_width)
{
    return (size_t)isb_count_bc_blocks(state_width) * sizeof(isb_bc_block) +
           MAX_TASK_RIBBONS * (size_t)isb_ribbon_values(isb_delta_keys(state_width)) *
               sizeof(float);
}

/* So many to a group that a task of the longest sequence is no more than its share of the work. */
static int32_t count_ribbon_ranges(const isb_cpu_runner *runner, int32_t n_groups,
                                   int32_t n_ribbons)
{
    int64_t longest = 0;
    for (int32_t i = 0; i < runner->n_sequences; i++)
        longest = ISB_MAX(longest, runner->sequences[i].n_rows);
    int64_t work = (int64_t)ISB_MAX(runner->n_sequence_rows, 1) * n_groups;
    int64_t n_ranges = ISB_MIN(ISB_CEIL_DIV(wanted_tasks(runner) * longest, work), n_ribbons);
    return (int32_t)ISB_MAX(n_ranges, ISB_CEIL_DIV(n_ribbons, MAX_TASK_RIBBONS));
}

/* In as many turns as keep the number of tasks within an int. `sequences` is a field of `job`. */
static void run_sequences(isb_cpu_runner *runner, isb_task_fn *task, const void *job,
                          const isb_extent **sequences, int32_t tasks_each)
{
    for (int32_t first = 0; first < runner->n_sequences;) {
        int32_t n_sequences = ISB_MIN(runner->n_sequences - first, INT32_MAX / tasks_each);
        *sequences = runner->sequences + first;
        isb_pool_run(runner->pool, task, job, n_sequences * tasks_each);
        first += n_sequences;
    }
}

void isb_cpu_scan(isb_runner *base, const isb_scan *scan)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    assert(scan->state_width <= runner->limits.max_state_width);
    int32_t n_ribbons = scan->n_heads / scan->n_groups * isb_head_ribbons(scan);
    isb_scan_job job = {.scan = scan,
                        .n_ranges = count_ribbon_ranges(runner, scan->n_groups, n_ribbons),
                        .scratch = runner->thread_scratch};
    run_sequences(runner, isb_cpu_kernels(base->device)->scan, &job, &job.sequences,
                  scan->n_groups * job.n_ranges);
    fill_rows(runner, NULL, NULL, scan->y, scan->n_heads * scan->head_width);
}

void isb_cpu_delta(isb_runner *base, const isb_delta *delta)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    assert(delta->key_width <= runner->limits.max_state_width);
    int32_t n_heads = delta->n_value_heads;
    isb_delta_job job = {.delta = delta,
                         .n_ranges = count_ribbon_ranges(runner, n_heads, isb_delta_ribbons(delta)),
                         .scratch = runner->thread_scratch};
    run_sequences(runner, isb_cpu_kernels(base->device)->delta, &job, &job.sequences,
                  n_heads * job.n_ranges);
    fill_rows(runner, NULL, NULL, delta->y, n_heads * delta->value_width);
}
