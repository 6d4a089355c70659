#include "grammar/compiler.h"

isb_term isb_markup(isb_compiler *compiler, isb_string text)
{
    isb_terms *terms = compiler->terms;
    isb_term before = ISB_EMPTY;
    size_t start = 0;
    for (size_t at = 0; at < text.n_bytes && isb_terms_spend(terms, 1);) {
        const struct isb_special_token *special =
            isb_special_at(compiler->index, (isb_string){text.text + at, text.n_bytes - at});
        if (!special) {
            at++;
            continue;
        }
        char room[ISB_SPECIAL_BYTES];
        isb_string token = isb_token_spelling(compiler->index->tokenizer, special->id, room);
        before = ISB_SEQUENCE(terms, before,
                              isb_literal(terms, (isb_string){text.text + start, at - start}),
                              isb_literal(terms, token));
        start = at += special->text.n_bytes;
    }
    return isb_concat(terms, before,
                      isb_literal(terms, (isb_string){text.text + start, text.n_bytes - start}));
}

isb_term isb_mention(isb_compiler *compiler, isb_string text)
{
    if (text.n_bytes == 0)
        return ISB_NOTHING;
    return isb_either(compiler->terms, isb_markup(compiler, text),
                      isb_literal(compiler->terms, text));
}

static isb_term any_text(isb_terms *terms)
{
    isb_term id = isb_repeat(terms, isb_byte_range(terms, 0, 255), ISB_SPECIAL_BYTES - 1,
                             ISB_SPECIAL_BYTES - 1);
    return isb_star(terms, isb_either(terms, isb_any_character(terms, (isb_spelling){0}),
                                      isb_concat(terms, isb_byte(ISB_SPECIAL_MARK), id)));
}

isb_term isb_text_holding(isb_compiler *compiler, isb_term part)
{
    isb_term any = any_text(compiler->terms);
    return ISB_SEQUENCE(compiler->terms, any, part, any);
}

isb_term isb_free_text(isb_compiler *compiler, isb_term unwanted)
{
    return isb_except(compiler->terms, any_text(compiler->terms),
                      isb_text_holding(compiler, unwanted));
}
