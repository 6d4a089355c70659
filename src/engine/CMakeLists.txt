isb_add_layer(engine
    SOURCES engine.c footprint.c jobs.c pages.c penalties.c readout.c request.c scheduler.c sequence.c sizing.c
            preemption.c salts.c slots.c
    USES isb_model)
