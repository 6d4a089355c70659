/* Jinja's tests: what follows `is`. */
#include "text/jinja/builtins.h"

#define KIND(name) (1U << ISB_##name)
#define SIZED (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static const struct {
    const char *name;
    unsigned kinds;
} kind_tests[] = {
    {"boolean", KIND(BOOLEAN)},
    {"callable", KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION) | KIND(LOOP)},
    {"defined", ~KIND(UNDEFINED)},
    {"float", KIND(REAL)},
    {"integer", KIND(INTEGER)},
    {"iterable", SIZED | KIND(LOOP)},
    {"mapping", KIND(DICT)},
    {"none", KIND(NONE)},
    {"number", KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
    {"sequence", SIZED},
    {"string", KIND(STRING)},
    {"undefined", KIND(UNDEFINED)},
};

static const struct {
    const char *symbol, *name, *long_name;
} operator_tests[] = {
    {"==", "eq", "equalto"},    {"!=", "ne", "ne"}, {"<", "lt", "lessthan"}, {"<=", "le", "le"},
    {">", "gt", "greaterthan"}, {">=", "ge", "ge"}, {"in", "in", "in"},
};

static bool divides(isb_jinja *jinja, isb_value divisor, isb_value number)
{
    return !isb_value_truth(isb_apply_operator(jinja, "%", number, divisor));
}

bool isb_apply_test(isb_jinja *jinja, isb_chars name, isb_value self,
                    const isb_arguments *arguments)
{
    if (isb_chars_is(name, "sequence") && isb_is_list(self))
        return self.subtype == ISB_PLAIN;
    for (size_t i = 0; i < ISB_COUNT(kind_tests); i++)
        if (isb_chars_is(name, kind_tests[i].name))
            return kind_tests[i].kinds >> self.kind & 1U;
    isb_value other = isb_argument(arguments, 0, "other");
    for (size_t i = 0; i < ISB_COUNT(operator_tests); i++)
        if (isb_chars_is(name, operator_tests[i].symbol) ||
            isb_chars_is(name, operator_tests[i].name) ||
            isb_chars_is(name, operator_tests[i].long_name))
            return isb_value_truth(
                isb_apply_operator(jinja, operator_tests[i].symbol, self, other));

    if (isb_chars_is(name, "true") || isb_chars_is(name, "false"))
        return self.kind == ISB_BOOLEAN && self.integer == isb_chars_is(name, "true");
    if (isb_chars_is(name, "even") || isb_chars_is(name, "odd"))
        return divides(jinja, isb_integer(2), self) == isb_chars_is(name, "even");
    if (isb_chars_is(name, "divisibleby"))
        return divides(jinja, other, self);
    if (isb_chars_is(name, "sameas") && (isb_is_list(self) || self.kind == ISB_DICT))
        return self.kind == other.kind && self.list == other.list;
    if (isb_chars_is(name, "sameas"))
        return self.kind == other.kind && isb_value_equal(jinja, self, other);
    isb_jinja_fail(jinja, ISB_UNSUPPORTED, "the test '%s' is not supported",
                   isb_chars_encode(jinja, name));
    return false;
}
