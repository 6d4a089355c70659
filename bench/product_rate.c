/* Prints the CPU's product kernel's rate in cache, in operations a second: product-rate THREADS */
#include "backend/cpu/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
    N_ROWS = 96, /* whole groups, and one band, on every instruction set */
    N_OUTPUTS = 64,
    MAX_INPUTS = 1024,
    N_REPEATS = 20, /* in a task */
    TASKS_PER_THREAD = 40,
};

/* All threads read the same weights and inputs, and each writes its own outputs. */
typedef struct trial {
    const isb_kernels *kernels;
    isb_product_job job;
    isb_scratch outputs;
} trial;

static void multiply_again(const void *context, int32_t task, int32_t thread)
{
    (void)task;
    const trial *run = context;
    isb_product_job job = run->job;
    isb_projection projection = *job.projection;
    projection.output = isb_scratch_piece(&run->outputs, thread);
    job.projection = &projection;
    for (int i = 0; i < N_REPEATS; i++)
        run->kernels->multiply(&job, 0, thread);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void *allocate(const isb_device *device, size_t n_bytes)
{
    void *memory;
    if (device->ops->allocate(device, n_bytes, &memory, NULL) != ISB_OK)
        exit(EXIT_FAILURE);
    return memory;
}

static isb_scratch allocate_scratch(const isb_device *device, int32_t n_threads, size_t n_bytes)
{
    return (isb_scratch){allocate(device, (size_t)n_threads * n_bytes), n_bytes};
}

static double measure(const isb_device *device, isb_pool *pool, int32_t n_threads, int32_t n_inputs)
{
    static float rows[N_ROWS * MAX_INPUTS];
    for (size_t i = 0; i < ISB_COUNT(rows); i++)
        rows[i] = (float)(i % 251) - 125;
    isb_matrix matrix = {.shape = {N_OUTPUTS, n_inputs, .encoding = ISB_ENCODING_BF16}};
    matrix.data = allocate(device, isb_cpu_matrix_bytes(device, &matrix.shape));
    isb_cpu_matrix_write(device, &matrix, 0, (isb_encoded_rows){ISB_ENCODING_F32, N_OUTPUTS, rows},
                         NULL);

    const isb_kernels *kernels = isb_cpu_kernels(device);
    int32_t n_blocks = isb_count_blocks(n_inputs);
    isb_product_job job = {
        .projection = &(isb_projection){.input = rows, .matrix = &matrix},
        .packing = kernels->bf16_packing,
        .inputs = {allocate(device, isb_inputs_bytes(N_ROWS, n_blocks)), N_ROWS, n_blocks, true},
        .n_bands = 1,
        .n_ranges = 1,
        .scratch = allocate_scratch(device, n_threads, isb_cpu_project_bytes(&kernels->blocking)),
    };
    isb_pool_run(pool, kernels->pack_inputs, &job, N_ROWS / kernels->blocking.group_rows);
    trial run = {kernels, job,
                 allocate_scratch(device, n_threads, sizeof(float) * N_ROWS * N_OUTPUTS)};

    int32_t n_tasks = n_threads * TASKS_PER_THREAD;
    double start = now();
    isb_pool_run(pool, multiply_again, &run, n_tasks);
    return 2.0 * N_ROWS * N_OUTPUTS * n_inputs * N_REPEATS * n_tasks / (now() - start);
}

int main(int argc, char **argv)
{
    int32_t n_threads = argc == 2 ? (int32_t)strtol(argv[1], NULL, 10) : 0;
    isb_error error = {.message = "usage: product-rate THREADS"};
    isb_device *device;
    isb_pool *pool;
    if (n_threads < 1 || isb_cpu_open(getenv("ISOBATCH_ISA"), ISB_BF16, &device, &error) ||
        isb_pool_create(n_threads, &pool, &error)) {
        (void)fprintf(stderr, "%s\n", error.message);
        return EXIT_FAILURE;
    }
    /* Longer sums spend less on their ends, and shorter ones fit a smaller cache. */
    double best = 0;
    for (int32_t n_inputs = MAX_INPUTS; n_inputs >= MAX_INPUTS / 4; n_inputs /= 2) {
        double rate = measure(device, pool, n_threads, n_inputs);
        best = ISB_MAX(best, rate);
    }
    printf("%.0f\n", best);
    isb_pool_destroy(pool);
    device->ops->close(device);
    return EXIT_SUCCESS;
}
