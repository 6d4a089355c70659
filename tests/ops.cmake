isb_add_test(unit/fp8.c isb_formats)
isb_add_test(unit/ops.c isb_ops)
isb_add_test(unit/attention_plan.c isb_ops)

# These run on the device that $ISOBATCH_TEST_DEVICE names.
add_library(ops_rig STATIC support/ops_rig.c support/planned_case.c support/planned_run.c
                           support/rows_case.c)
target_include_directories(ops_rig PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ops_rig PUBLIC kernel_rig isb_ops)
isb_add_test(right/planned_attention.c ops_rig)
isb_add_test(same/planned_attention.c ops_rig)
isb_add_test(right/row_kernels.c ops_rig)
isb_add_test(same/row_kernels.c ops_rig)
isb_add_test(same/views.c ops_rig isb_model)
isb_add_test(same/cache_append.c ops_rig)
isb_add_test(same/ops_digests.c ops_rig)
