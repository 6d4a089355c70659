/* Every kernel, for the instruction set whose file includes this after its vectors (see vec.h) and
 * its innermost product (see group.h). */
#ifndef ISB_BACKEND_CPU_KERNELS_TABLE_H
#define ISB_BACKEND_CPU_KERNELS_TABLE_H

#include "backend/cpu/kernels/convolution.h"
#include "backend/cpu/kernels/delta.h"
#include "backend/cpu/kernels/gated_norm.h"
#include "backend/cpu/kernels/mapping.h"
#include "backend/cpu/kernels/paged_attention.h"
#include "backend/cpu/kernels/projection.h"
#include "backend/cpu/kernels/public_table.h"
#include "backend/cpu/kernels/residual.h"
#include "backend/cpu/kernels/routing.h"
#include "backend/cpu/kernels/sampler.h"
#include "backend/cpu/kernels/scan.h"

#define KERNEL_TABLE                                                                              \
    {                                                                                             \
        .bf16_packing = BF16_PACKING, .blocking = {GROUP_ROWS, BAND_GROUPS, SLAB_STRIPS},         \
        .pack_inputs = pack_inputs_task, .multiply = multiply_task, .append = append_task,        \
        .attend = attend_task, .merge = merge_task, .convolve = convolve_task, .scan = scan_task, \
        .delta = delta_task, .gated_norm = gated_norm_row, .convert = convert_row,                \
        .sample = sample_task, .route = route_task, .join = join_task, .end_pass = end_pass_task, \
        .map = map_task, .arrange = arrange_task, .bias_experts = bias_experts_task,              \
        .public_ops = PUBLIC_KERNEL_TABLE,                                                        \
    }

#endif
