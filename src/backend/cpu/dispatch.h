/* Choosing the kernels for this CPU. */
#ifndef ISB_BACKEND_CPU_DISPATCH_H
#define ISB_BACKEND_CPU_DISPATCH_H

#include "backend/cpu/kernels.h"

/* A NULL `*name` asks for the fastest instruction set, and is replaced by its name. */
isb_status isb_kernels_choose(const char **name, isb_element dtype, const isb_kernels **out,
                              isb_error *err);

/* Those that go with an instruction set that was chosen. */
const isb_integer_kernels *isb_integer_kernels_choose(const char *name);

#endif
