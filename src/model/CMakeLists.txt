isb_add_layer(model USES isb_ops isb_hub isb_text PkgConfig::xxhash Threads::Threads m)
