isb_add_layer(engine
    SOURCES engine.c pages.c penalties.c readout.c request.c scheduler.c sequence.c sizing.c
            slots.c
    USES isb_model)
