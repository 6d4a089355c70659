isb_add_layer(model USES isb_backend isb_hub isb_text PkgConfig::xxhash Threads::Threads m)
