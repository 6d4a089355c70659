/* What a kernel with weights of its own holds: a device, a runner, and memory there. */
#ifndef ISB_OPS_MODULE_H
#define ISB_OPS_MODULE_H

#include "ops/context.h"

#define ISB_MAX_MODULE_ALLOCATIONS 16

/* Starts zeroed. */
typedef struct isb_module {
    isb_ops ops;
    int32_t max_tokens;
    int32_t n_allocations;
    struct {
        void *memory;
        size_t n_bytes;
    } allocations[ISB_MAX_MODULE_ALLOCATIONS];
} isb_module;

/* On the device, instruction set and number of threads of `like`. On failure, release it all the
 * same. */
isb_status isb_module_init(isb_module *module, const isb_ops *like, isb_element dtype,
                           int32_t max_tokens, int32_t max_inputs, isb_error *err);
void isb_module_release(isb_module *module);

isb_status isb_module_allocate(isb_module *module, size_t n_bytes, void **out, isb_error *err);

isb_status isb_module_load_matrix(isb_module *module, const char *name, isb_values values,
                                  int32_t n_rows, int32_t n_inputs, isb_matrix *out,
                                  isb_error *err);

typedef struct isb_module_vector {
    const char *name;
    isb_values values;
    const float **out;
    int32_t n_values;
    bool optional;
    float (*map)(float value); /* applied to each value, unless NULL */
} isb_module_vector;

isb_status isb_module_load_vector(isb_module *module, const isb_module_vector *from,
                                  isb_error *err);

/* isb_read_batch, which must also fit max_tokens. `noun` names the module. */
isb_status isb_module_read_batch(const isb_module *module, const char *noun, const isb_batch *given,
                                 const isb_state *state, isb_batch *out, isb_error *err);

#endif
