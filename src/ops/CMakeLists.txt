isb_add_layer(ops SOURCES context.c mamba2.c mixer.c recurrent.c USES isb_backend)
