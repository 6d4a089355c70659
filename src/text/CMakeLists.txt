isb_add_layer(text
    SOURCES added_tokens.c borrowing.c bpe.c chat.c chat_template.c encode.c messages.c splitter.c stream.c
            tiktoken.c token_list.c tokenizer.c tokenizer_config.c
            unicode.c unicode_versions.c vocabulary.c
            jinja/access.c jinja/chars.c jinja/context.c jinja/filters.c jinja/functions.c
            jinja/letter_case.c jinja/lexer.c jinja/numbers.c
            jinja/operators.c jinja/parse_expression.c jinja/parse_statement.c
            jinja/parser.c jinja/predicates.c jinja/print.c jinja/render.c jinja/string_methods.c
            jinja/value.c
    USES isb_formats PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash m)
