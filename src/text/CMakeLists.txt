isb_add_layer(text
    SOURCES added_tokens.c bpe.c encode.c splitter.c stream.c tokenizer.c unicode.c vocabulary.c
    USES isb_formats PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
