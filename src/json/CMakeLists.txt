isb_add_layer(json SOURCES read.c verbatim.c write.c USES isb_base PkgConfig::jansson m)
