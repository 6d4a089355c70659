#include "backend/cpu/device.h"

#include "backend/cpu/dispatch.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/runner.h"
#include "backend/cpu/system.h"

#include <stdio.h>
#include <stdlib.h>

static void close_device(isb_device *device)
{
    free(device);
}

static uint64_t writable_bytes(const isb_device *device)
{
    (void)device;
    return isb_system_free_bytes("");
}

static uint64_t free_bytes(const isb_device *device)
{
    uint64_t writable = writable_bytes(device);
    uint64_t mappable = isb_system_mappable_bytes("");
    return ISB_MIN(writable, mappable);
}

static isb_status allocate(const isb_device *device, size_t n_bytes, void **out, isb_error *err)
{
    (void)device;
    return isb_cpu_allocate(n_bytes, ISB_HUGE_PAGES, out, err);
}

static void release(const isb_device *device, void *memory, size_t n_bytes)
{
    (void)device;
    isb_cpu_release(memory, n_bytes);
}

static isb_status upload(const isb_device *device, void *to, const void *from, size_t n_bytes,
                         isb_error *err)
{
    (void)device;
    (void)err;
    if (n_bytes)
        memcpy(to, from, n_bytes);
    return ISB_OK;
}

/* The CPU takes any size. */
static isb_status measure_matrix(const isb_device *device, const isb_matrix_shape *shape,
                                 isb_error *err)
{
    (void)device, (void)shape, (void)err;
    return ISB_OK;
}

static isb_status measure_width(const isb_device *device, int32_t n_values, isb_error *err)
{
    (void)device, (void)n_values, (void)err;
    return ISB_OK;
}

static isb_status measure_attention(const isb_device *device, const isb_view *view,
                                    size_t *page_bytes, isb_error *err)
{
    (void)err;
    *page_bytes = isb_page_bytes(isb_cpu_packing(device, ISB_F32), &view->heads);
    return ISB_OK;
}

/* Each place's expert. */
static size_t routes_bytes(const isb_device *device, const isb_router *router, int32_t max_rows)
{
    (void)device;
    return (size_t)max_rows * (size_t)isb_count_places(router) * sizeof(int32_t);
}

static void poison(isb_runner *runner, void *memory, size_t n_bytes)
{
    (void)runner;
    if (n_bytes)
        memset(memory, 0xFF, n_bytes);
}

static isb_status download(isb_runner *runner, void *to, const void *from, size_t n_bytes,
                           isb_error *err)
{
    return upload(runner->device, to, from, n_bytes, err);
}

/* Every operation has finished by the time it returns. */
static isb_status collect(isb_runner *runner, const isb_sampling *sampling, isb_error *err)
{
    (void)sampling;
    (void)runner;
    (void)err;
    return ISB_OK;
}

static const isb_backend cpu_backend = {
    .public_ops = &isb_cpu_public_ops,
    .close = close_device,
    .free_bytes = free_bytes,
    .writable_bytes = writable_bytes,
    .discard = isb_cpu_discard,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .fetch = upload,
    .matrix_bytes = isb_cpu_matrix_bytes,
    .matrix_write = isb_cpu_matrix_write,
    .matrix_read = isb_cpu_matrix_read,
    .matrix_randomize = isb_cpu_matrix_randomize,
    .measure_matrix = measure_matrix,
    .measure_width = measure_width,
    .measure_attention = measure_attention,
    .measure_conv = isb_cpu_measure_conv,
    .measure_scan = isb_cpu_measure_scan,
    .measure_delta = isb_cpu_measure_delta,
    .routes_bytes = routes_bytes,
    .runner_create = isb_cpu_runner_create,
    .runner_destroy = isb_cpu_runner_destroy,
    .poison = poison,
    .copy = isb_cpu_copy,
    .run_step = isb_cpu_run_step,
    .run_batch = isb_cpu_run_batch,
    .embed = isb_cpu_embed,
    .add_positions = isb_cpu_add_positions,
    .map = isb_cpu_map,
    .arrange = isb_cpu_arrange,
    .bias_experts = isb_cpu_bias_experts,
    .rotary = isb_cpu_rotary,
    .project = isb_cpu_project,
    .route = isb_cpu_route,
    .project_groups = isb_cpu_project_groups,
    .join = isb_cpu_join,
    .end_pass = isb_cpu_end_pass,
    .attend = isb_cpu_attend,
    .attend_latent = isb_cpu_attend_latent,
    .convolve = isb_cpu_convolve,
    .scan = isb_cpu_scan,
    .delta = isb_cpu_delta,
    .gated_norm = isb_cpu_gated_norm,
    .convert = isb_cpu_convert,
    .transfer_conv = isb_cpu_transfer_conv,
    .transfer_scan = isb_cpu_transfer_scan,
    .sample = isb_cpu_sample,
    .download = download,
    .collect = collect,
};

isb_status isb_cpu_open(const char *isa, isb_element dtype, isb_device **out, isb_error *err)
{
    *out = NULL;
    if (dtype != ISB_BF16 && dtype != ISB_F32)
        return isb_fail(err, ISB_INVALID, "the CPU computes in bf16 or f32");
    const isb_kernels *kernels;
    ISB_TRY(isb_kernels_choose(&isa, dtype, &kernels, err));

    isb_cpu_device *device = malloc(sizeof *device);
    if (!device)
        return isb_fail_memory(err);
    device->kernels = kernels;
    device->integers = isb_integer_kernels_choose(isa);
    device->base = (isb_device){
        .ops = &cpu_backend,
        .id = "cpu",
        .kind = "cpu",
        .dtype = dtype,
        .activation_bytes = sizeof(float),
        .on_host = true,
        .keeps_blocks = dtype == ISB_BF16,
        .page_tokens = ISB_PAGE_TOKENS,
        .n_matrix_writers = isb_system_cores(""),
        .max_batch = 64,
        .max_step_tokens = 512,
        .max_logit_rows = 64,
        .balanced_rows = 8,
        .commits_lazily = true,
    };
    (void)snprintf(device->base.name, sizeof device->base.name, "%s", isa);
    *out = &device->base;
    return ISB_OK;
}
