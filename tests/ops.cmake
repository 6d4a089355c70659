isb_add_test(unit/ops.c isb_ops)
isb_add_test(unit/fp8.c isb_formats)
