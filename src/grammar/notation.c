#include "grammar/notation.h"

/* White space is bounded, so that a model cannot write it for ever. */
#define SPACE "( |\\n[ \\t]{0,48})?"

static isb_term read_mark(isb_compiler *compiler, const json_t *description, const char *key,
                          const char *usual)
{
    const json_t *mark = isb_json_member(description, key);
    size_t n_choices = json_is_array(mark) ? json_array_size(mark) : 1;
    size_t first = compiler->terms->n_stack;
    for (size_t i = 0; mark && i < n_choices; i++) {
        const json_t *choice = json_is_array(mark) ? json_array_get(mark, i) : mark;
        if (!json_is_string(choice))
            isb_refuse(compiler, "notation: %s must be a string or a list of strings", key);
        isb_push(compiler->terms, isb_markup(compiler, isb_text_of(choice)));
    }
    return mark ? isb_unite(compiler->terms, first)
                : isb_literal(compiler->terms, isb_string_of(usual));
}

static bool read_flag(isb_compiler *compiler, const json_t *description, const char *key,
                      bool usual)
{
    const json_t *flag = isb_json_member(description, key);
    if (flag && !json_is_boolean(flag))
        isb_refuse(compiler, "notation: %s must be true or false", key);
    return flag ? json_is_true(flag) : usual;
}

static isb_string trim(isb_string text)
{
    size_t n_spaces = strspn(text.text, " \n");
    text = (isb_string){text.text + n_spaces, text.n_bytes - n_spaces};
    while (text.n_bytes > 0 && strchr(" \n", text.text[text.n_bytes - 1]))
        text.n_bytes--;
    return text;
}

static void read_quotes(isb_compiler *compiler, const json_t *description, isb_notation *out)
{
    const json_t *quotes = isb_json_member(description, "quotes");
    bool escapes = read_flag(compiler, description, "escapes", true);
    out->n_quotes = quotes ? ISB_MIN(json_array_size(quotes), ISB_MAX_QUOTES) : 1;
    if (quotes && (out->n_quotes == 0 || out->n_quotes < json_array_size(quotes)))
        isb_refuse(compiler, "notation: quotes must be a list of 1 to %d strings", ISB_MAX_QUOTES);
    for (size_t i = 0; i < out->n_quotes; i++) {
        isb_string mark = quotes ? isb_text_of(json_array_get(quotes, i)) : isb_string_of("\"");
        if (escapes && !(mark.n_bytes == 1 && (mark.text[0] == '"' || mark.text[0] == '\'')))
            isb_refuse(compiler, "notation: with escapes, a quote must be \" or '");
        isb_string end =
            mark.n_bytes ? mark : trim(isb_text_of(isb_json_member(description, "after_value")));
        out->quotes[i] = (isb_quote){
            isb_markup(compiler, mark),
            {escapes, mark.text[0]},
            escapes ? ISB_NOTHING : isb_text_holding(compiler, isb_mention(compiler, end)),
        };
    }
}

static void check_keys(isb_compiler *compiler, json_t *description)
{
    static const char *const keys[] = {"open",      "comma",       "close",     "before_key",
                                       "after_key", "after_value", "bare_keys", "quotes",
                                       "escapes",   "true",        "false",     "null",
                                       "spaces",    "sorted",      "nested"};
    if (description && !json_is_object(description))
        isb_refuse(compiler, "notation must be an object");
    for (void *item = json_object_iter(description); item;
         item = json_object_iter_next(description, item)) {
        size_t i = 0;
        while (i < ISB_COUNT(keys) && strcmp(keys[i], json_object_iter_key(item)) != 0)
            i++;
        if (i == ISB_COUNT(keys))
            isb_refuse(compiler, "notation: unknown key \"%s\"", json_object_iter_key(item));
    }
}

static void read_one(isb_compiler *compiler, json_t *description, isb_notation *out)
{
    isb_terms *terms = compiler->terms;
    check_keys(compiler, description);
    bool spaces = read_flag(compiler, description, "spaces", true);
    *out = (isb_notation){.nested = out};
    out->open = read_mark(compiler, description, "open", "{");
    out->comma = read_mark(compiler, description, "comma", ",");
    out->close = read_mark(compiler, description, "close", "}");
    out->before_key = read_mark(compiler, description, "before_key", "");
    out->after_key = isb_concat(terms, read_mark(compiler, description, "after_key", ":"),
                                isb_repeat(terms, isb_byte(' '), 0, spaces));
    out->after_value = read_mark(compiler, description, "after_value", "");
    out->yes = read_mark(compiler, description, "true", "true");
    out->no = read_mark(compiler, description, "false", "false");
    out->null = read_mark(compiler, description, "null", "null");
    out->space = isb_pattern(compiler, isb_string_of(spaces ? SPACE : ""), (isb_pattern_use){0});
    out->bare_keys = read_flag(compiler, description, "bare_keys", false);
    out->sorted = read_flag(compiler, description, "sorted", false);
    read_quotes(compiler, description, out);
}

void isb_notation_read(isb_compiler *compiler, json_t *description, isb_notation *out)
{
    read_one(compiler, description, out);
    for (int i = 1; (description = isb_json_member(description, "nested")); i++) {
        if (i == ISB_MAX_NOTATIONS) {
            isb_refuse(compiler, "notation: more than %d are nested", ISB_MAX_NOTATIONS);
            return;
        }
        read_one(compiler, description, &out[i]);
        out[i - 1].nested = &out[i];
    }
}
