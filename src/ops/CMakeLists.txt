isb_add_layer(ops USES isb_backend)
