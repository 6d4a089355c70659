isb_add_layer(formats USES isb_json PkgConfig::zip)
