#include "support/ops_rig.h"

#include <stdlib.h>

/* cudaStreamPerThread, which the back end's `upload` waits for. */
#define THREAD_STREAM ((void *)2) /* NOLINT(performance-no-int-to-ptr) */

ops_rig ops_open(const char *isa, int32_t threads)
{
    ops_rig on = {.rig = rig_open(isa, ISB_BF16, 1), .stream = rig_is_cpu() ? NULL : THREAD_STREAM};
    on.runner = rig_runner(&on.rig, (isb_runner_limits){0});
    on.spare_byte = rig_allocate(&on.rig, 1);
    isb_ops_options options = {sizeof options, on.rig.device->id, isa, threads};
    RIG_OK(isb_ops_create(&options, &on.ops, &err));
    return on;
}

void ops_close(ops_rig *on)
{
    isb_ops_destroy(on->ops);
    on->rig.ops->runner_destroy(on->runner);
    rig_close(&on->rig);
}

int ops_count_elements(void)
{
    return rig_is_cpu() ? 3 : 2;
}

const char *element_name(isb_element element)
{
    return element == ISB_BF16 ? "bf16" : element == ISB_F16 ? "f16" : "f32";
}

void round_to_element(isb_element element, float *values, size_t n)
{
    for (size_t i = 0; i < n && element != ISB_F32; i++) {
        uint16_t narrow = 0;
        isb_element_write(element, &narrow, 0, values[i]);
        values[i] = isb_element_read(element, &narrow, 0);
    }
}

void *ops_copy(ops_rig *on, const void *bytes, size_t n_bytes)
{
    void *copy = rig_allocate(&on->rig, ISB_MAX(n_bytes, 1));
    RIG_OK(on->rig.ops->upload(on->rig.device, copy, bytes, n_bytes, &err));
    return copy;
}

void *ops_copy_as(ops_rig *on, isb_element element, const float *values, size_t n)
{
    void *copy = rig_allocate(&on->rig, ISB_MAX(n * isb_element_bytes(element), 1));
    ops_write(on, element, copy, values, n);
    return copy;
}

void ops_wait(ops_rig *on)
{
    RIG_OK(on->rig.ops->upload(on->rig.device, on->spare_byte, "", 1, &err));
}

void ops_write(ops_rig *on, isb_element element, void *to, const float *values, size_t n)
{
    void *narrow = host_array(n, isb_element_bytes(element));
    for (size_t i = 0; i < n; i++)
        isb_element_write(element, narrow, i, values[i]);
    RIG_OK(on->rig.ops->upload(on->rig.device, to, narrow, n * isb_element_bytes(element), &err));
    free(narrow);
}

float *ops_read(ops_rig *on, isb_element element, const void *from, size_t n)
{
    void *narrow = host_array(n, isb_element_bytes(element));
    float *values = host_array(n, sizeof *values);
    ops_wait(on);
    RIG_OK(on->rig.ops->download(on->runner, narrow, from, n * isb_element_bytes(element), &err));
    for (size_t i = 0; i < n; i++)
        values[i] = isb_element_read(element, narrow, i);
    free(narrow);
    return values;
}

float *host_nans(size_t n)
{
    float *values = host_array(n, sizeof *values);
    return memset(values, 0xFF, n * sizeof *values);
}
