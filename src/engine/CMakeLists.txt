isb_add_layer(engine USES isb_model)
