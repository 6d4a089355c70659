# Like the request reader, it is linked into the commands and the server as well as the library.
isb_add_layer(answers USES isb_json PkgConfig::xxhash)
