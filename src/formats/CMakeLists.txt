isb_add_layer(formats SOURCES json.c USES isb_base PkgConfig::jansson)
