isb_add_layer(text USES isb_formats PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash m)
