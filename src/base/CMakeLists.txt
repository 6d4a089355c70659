isb_add_layer(base)
