/* A faulty CPU back end, for proving that the checks can fail. Like many libraries, it splits a
 * product's sum in two when a step has few rows. Link with --wrap=isb_cpu_open. */
#include "backend/backend.h"

enum {
    FEW_ROWS = 4,
    MAX_INPUTS = 4096
};

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
isb_status __real_isb_cpu_open(const char *isa, isb_element dtype, isb_device **out,
                               isb_error *err);
isb_status __wrap_isb_cpu_open(const char *isa, isb_element dtype, isb_device **out,
                               isb_error *err);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static const isb_backend *honest;
static isb_backend faulty;
static size_t n_tokens;

static isb_status run_step(isb_runner *runner, const isb_step *step, isb_forward_fn forward,
                           void *context, isb_error *err)
{
    n_tokens = (size_t)step->cu_seqlens[step->n_seqs];
    return honest->run_step(runner, step, forward, context, err);
}

static void project(isb_runner *runner, const isb_projection *projection)
{
    static char half_input[FEW_ROWS * MAX_INPUTS * sizeof(float)];
    size_t n_inputs = (size_t)projection->matrix->shape.n_inputs;
    if (projection->epilogue.store != ISB_ADD_F32 || n_tokens > FEW_ROWS || n_inputs > MAX_INPUTS) {
        honest->project(runner, projection);
        return;
    }
    size_t value_bytes = (size_t)runner->device->activation_bytes;
    for (size_t half = 0; half < 2; half++) {
        memcpy(half_input, projection->input, n_tokens * n_inputs * value_bytes);
        for (size_t i = 0; i < n_tokens * n_inputs; i++)
            if (i % n_inputs * 2 / n_inputs != half)
                memset(half_input + i * value_bytes, 0, value_bytes);
        isb_projection part = *projection;
        part.input = half_input;
        part.bias = half ? NULL : projection->bias;
        honest->project(runner, &part);
    }
}

isb_status __wrap_isb_cpu_open(const char *isa, isb_element dtype, isb_device **out, isb_error *err)
{
    ISB_TRY(__real_isb_cpu_open(isa, dtype, out, err));
    honest = (*out)->ops;
    faulty = *honest;
    faulty.run_step = run_step;
    faulty.project = project;
    (*out)->ops = &faulty;
    return ISB_OK;
}
