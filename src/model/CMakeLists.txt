isb_add_layer(model
    SOURCES config.c forward.c generation.c locate.c model.c network.c pass.c placement.c
            rotary.c weights.c weights_load.c weights_read.c weights_update.c
            families/blocks.c families/deepseek_v3.c families/dense.c families/llama.c
            families/mamba2.c families/nemotron_h.c families/ouro.c families/qwen2.c
            families/qwen3.c families/qwen3_moe.c families/stacks.c
    USES isb_ops isb_formats isb_text PkgConfig::xxhash Threads::Threads m)
