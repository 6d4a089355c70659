isb_add_layer(base SOURCES error.c file.c memory.c utf8.c version.c)
