isb_add_test(unit/ops.c isb_ops)
