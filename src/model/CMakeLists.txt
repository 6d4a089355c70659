isb_add_layer(model
    SOURCES config.c forward.c generation.c model.c network.c placement.c rotary.c weights.c
            weights_load.c
            families/dense.c families/llama.c families/qwen2.c families/qwen3.c
    USES isb_backend isb_formats isb_text PkgConfig::xxhash m)
