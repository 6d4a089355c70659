isb_add_layer(grammar USES isb_text PkgConfig::utf8proc Threads::Threads m)
