isb_add_layer(hub USES isb_formats PkgConfig::curl PkgConfig::crypto)
