isb_add_layer(json USES isb_base PkgConfig::jansson m)
