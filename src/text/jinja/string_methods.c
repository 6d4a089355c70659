/* Python's str methods. Those that are also filters take any value as its printed text. */
#include "text/jinja/builtins.h"

static bool is_stripped(isb_jinja *jinja, isb_chars text, size_t index, isb_value set)
{
    if (!isb_jinja_spend(jinja, 1))
        return false;
    if (!isb_is_given(set))
        return isb_is_python_space(isb_chars_at(text, index));
    isb_chars character = isb_chars_part(text, index, index + 1);
    return isb_chars_find(jinja, isb_need_text(jinja, set), character, 0) != SIZE_MAX;
}

static ISB_BUILTIN(lstrip)
{
    isb_chars text = isb_value_print(jinja, self);
    size_t start = 0;
    while (start < text.n && is_stripped(jinja, text, start, isb_argument(arguments, 0, "chars")))
        start++;
    return isb_text(isb_chars_part(text, start, text.n));
}

static ISB_BUILTIN(rstrip)
{
    size_t end = self.text.n;
    while (end > 0 && is_stripped(jinja, self.text, end - 1, isb_argument(arguments, 0, "chars")))
        end--;
    return isb_text(isb_chars_part(self.text, 0, end));
}

ISB_BUILTIN(isb_string_strip)
{
    return rstrip(jinja, lstrip(jinja, self, arguments), arguments);
}

static isb_value split_words(isb_jinja *jinja, isb_chars text, int64_t n_cuts)
{
    isb_list words = {0};
    for (size_t at = 0; isb_jinja_spend(jinja, 1); n_cuts--) {
        while (isb_is_python_space(isb_chars_at(text, at)))
            at++;
        size_t start = at;
        while (at < text.n && (n_cuts == 0 || !isb_is_python_space(isb_chars_at(text, at))))
            at++;
        if (at == start)
            break;
        isb_list_push(jinja, &words, isb_text(isb_chars_part(text, start, at)));
    }
    isb_jinja_spend(jinja, text.n / 16);
    return isb_collection(jinja, ISB_LIST, words);
}

static ISB_BUILTIN(split)
{
    int64_t n_cuts = isb_need_integer(jinja, isb_argument(arguments, 1, "maxsplit"), -1);
    n_cuts = ISB_MAX(n_cuts, -1);
    if (!isb_is_given(isb_argument(arguments, 0, "sep")))
        return split_words(jinja, self.text, n_cuts);
    isb_chars separator = isb_need_text(jinja, isb_argument(arguments, 0, "sep"));
    if (separator.n == 0)
        isb_jinja_fail(jinja, ISB_INVALID, "split's separator is empty");

    isb_list parts = {0};
    for (size_t at = 0, cut = 0; cut != SIZE_MAX && isb_jinja_spend(jinja, 1); n_cuts--) {
        cut = n_cuts ? isb_chars_find(jinja, self.text, separator, at) : SIZE_MAX;
        isb_list_push(jinja, &parts,
                      isb_text(isb_chars_part(self.text, at, ISB_MIN(cut, self.text.n))));
        at = cut + separator.n;
    }
    return isb_collection(jinja, ISB_LIST, parts);
}

ISB_BUILTIN(isb_string_replace)
{
    isb_chars text = isb_value_print(jinja, self);
    isb_chars old = isb_value_print(jinja, isb_argument(arguments, 0, "old"));
    isb_chars replacement = isb_value_print(jinja, isb_argument(arguments, 1, "new"));
    uint64_t n_left = (uint64_t)isb_need_integer(jinja, isb_argument(arguments, 2, "count"), -1);
    isb_chars_builder out = {0};
    size_t at = 0;
    for (size_t from = 0; n_left && isb_jinja_spend(jinja, 1); n_left--) {
        size_t found = isb_chars_find(jinja, text, old, from);
        if (found == SIZE_MAX)
            break;
        isb_chars_append(jinja, &out, isb_chars_part(text, at, found));
        isb_chars_append(jinja, &out, replacement);
        at = found + old.n;
        from = at + (old.n == 0);
    }
    isb_chars_append(jinja, &out, isb_chars_part(text, at, text.n));
    return isb_text(isb_chars_built(&out));
}

/* What the optional start and end leave of `text`. */
static isb_chars narrow(isb_jinja *jinja, isb_chars text, const isb_arguments *arguments)
{
    if (arguments->positional.n < 2)
        return text;
    isb_value bounds[3] = {isb_argument(arguments, 1, ""), isb_argument(arguments, 2, ""),
                           isb_undefined()};
    isb_value part = isb_get_slice(jinja, isb_text(text), bounds);
    return part.kind == ISB_STRING ? part.text : text;
}

static isb_value has_affix(isb_jinja *jinja, isb_chars text, isb_value affixes, bool at_end)
{
    isb_list choices =
        affixes.kind == ISB_TUPLE ? isb_value_iterate(jinja, affixes) : (isb_list){&affixes, 1, 1};
    for (size_t i = 0; i < choices.n; i++) {
        isb_chars affix = isb_need_text(jinja, choices.items[i]);
        if (isb_chars_has_at(jinja, text, at_end ? text.n - affix.n : 0, affix))
            return isb_boolean(true);
    }
    return isb_boolean(false);
}

static ISB_BUILTIN(startswith)
{
    return has_affix(jinja, narrow(jinja, self.text, arguments),
                     isb_argument(arguments, 0, "prefix"), false);
}

static ISB_BUILTIN(endswith)
{
    return has_affix(jinja, narrow(jinja, self.text, arguments),
                     isb_argument(arguments, 0, "suffix"), true);
}

static ISB_BUILTIN(find)
{
    isb_chars part = isb_need_text(jinja, isb_argument(arguments, 0, "sub"));
    int64_t from = isb_need_integer(jinja, isb_argument(arguments, 1, "start"), 0);
    if (from < 0)
        from = ISB_MAX(from + (int64_t)self.text.n, 0);
    int64_t end = isb_need_integer(jinja, isb_argument(arguments, 2, "end"), (int64_t)self.text.n);
    end = end < 0 ? ISB_MAX(end + (int64_t)self.text.n, 0) : ISB_MIN(end, (int64_t)self.text.n);
    size_t found =
        isb_chars_find(jinja, isb_chars_part(self.text, 0, (size_t)end), part, (size_t)from);
    return isb_integer(found == SIZE_MAX ? -1 : (int64_t)found);
}

static ISB_BUILTIN(join)
{
    return isb_apply_filter(jinja, isb_chars_of(jinja, "join"), isb_argument(arguments, 0, ""),
                            &(isb_arguments){.positional = {&self, 1, 1}});
}

/* `field` is what stands between the braces: nothing, a position or a name. */
static isb_value find_field(isb_jinja *jinja, isb_chars field, const isb_arguments *arguments,
                            size_t *n_unnamed)
{
    const isb_value *found = isb_dict_find(jinja, &arguments->named, isb_text(field));
    size_t position = field.n == 0   ? (*n_unnamed)++
                      : field.n == 1 ? (size_t)isb_chars_at(field, 0) - '0'
                                     : SIZE_MAX;
    if (position < arguments->positional.n && (field.n == 0 || position <= 9))
        found = &arguments->positional.items[position];
    if (!found)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED,
                       "format: {%s} is not just an argument's place or name",
                       isb_chars_encode(jinja, field));
    return found ? *found : isb_undefined();
}

static ISB_BUILTIN(format)
{
    isb_chars text = self.text;
    isb_chars_builder out = {0};
    size_t n_unnamed = 0;
    for (size_t at = 0; at < text.n && isb_jinja_spend(jinja, 1); at++) {
        int32_t character = isb_chars_at(text, at);
        bool is_brace = character == '{' || character == '}';
        if (!is_brace || isb_chars_at(text, at + 1) == character) {
            isb_chars_put(jinja, &out, text.cells[at]);
            at += is_brace;
            continue;
        }
        size_t start = at + 1;
        while (at < text.n && isb_chars_at(text, at) != '}')
            at++;
        if (at < start || at == text.n) {
            isb_jinja_fail(jinja, ISB_INVALID, "format: a brace is unmatched");
            break;
        }
        isb_value value = find_field(jinja, isb_chars_part(text, start, at), arguments, &n_unnamed);
        isb_chars_append(jinja, &out, isb_value_print(jinja, value));
    }
    return isb_text(isb_chars_built(&out));
}

const isb_builtin isb_string_methods[] = {
    {"capitalize", isb_string_capitalize},
    {"endswith", endswith},
    {"find", find},
    {"format", format},
    {"join", join},
    {"lower", isb_string_lower},
    {"lstrip", lstrip},
    {"replace", isb_string_replace},
    {"rstrip", rstrip},
    {"split", split},
    {"startswith", startswith},
    {"strip", isb_string_strip},
    {"title", isb_string_title},
    {"upper", isb_string_upper},
    {NULL, NULL},
};
