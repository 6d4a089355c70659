isb_add_layer(formats SOURCES checkpoint.c json.c safetensors.c USES isb_base PkgConfig::jansson)
