isb_add_layer(model USES isb_backend isb_hub isb_grammar PkgConfig::xxhash Threads::Threads m)
