#include "support/test.h"

#include "base/elementary.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "formats/json.h"

#include <math.h>

/* The known answers that Random123 publishes. */
static void philox_gives_the_published_values(void **state)
{
    (void)state;
    uint32_t zeros[4] = {0};
    isb_philox(0, zeros);
    assert_memory_equal(zeros, ((uint32_t[]){0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}), 16);
    uint32_t digits[] = {0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344};
    isb_philox(0x299F31D0A4093822, digits);
    assert_memory_equal(digits, ((uint32_t[]){0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}), 16);
}

static void elementary_functions_agree_with_libm(void **state)
{
    (void)state;
    for (int i = 0; i < 20000; i++) {
        double x = 1e-6 * pow(1.0015, i);
        double sine = 0;
        double cosine = 0;
        isb_sincos(x, &sine, &cosine);
        assert_true(fabs(sine - sin(x)) < 1e-9 && fabs(cosine - cos(x)) < 1e-9);
        assert_true(fabs(isb_log(x) - log(x)) < 1e-14);
        assert_true(fabs(isb_exp(log(x)) / x - 1) < 1e-14);
    }
    assert_true(isb_log(1) == 0 && isb_exp(0) == 1);
}

static void every_half_widens_and_rounds_exactly(void **state)
{
    (void)state;
    for (int bits = 0; bits < 0x7C00; bits++) {
        int exponent = bits >> 10;
        float value =
            ldexpf((float)(bits % 1024 + (exponent ? 1024 : 0)), ISB_MAX(exponent, 1) - 25);
        assert_int_equal(isb_float_bits(isb_f16_widen((uint16_t)bits)), isb_float_bits(value));
        assert_int_equal(isb_float_bits(isb_f16_widen((uint16_t)(bits | 0x8000))),
                         isb_float_bits(-value));
        /* Back again, and from halfway to the next half to whichever is even. */
        assert_int_equal(isb_f16_round(-value), bits | 0x8000);
        float halfway = value + ldexpf(0.5F, ISB_MAX(exponent, 1) - 25);
        assert_int_equal(isb_f16_round(halfway), bits + bits % 2);
    }
    assert_true(isinf(isb_f16_widen(0x7C00)) && isnan(isb_f16_widen(0x7C01)));
}

static void bf16_rounds_ties_to_even(void **state)
{
    (void)state;
    assert_int_equal(isb_bf16_round(isb_bits_float(0x3F808000)), 0x3F80);
    assert_int_equal(isb_bf16_round(isb_bits_float(0x3F818000)), 0x3F82);
    assert_true(isnan(isb_bf16_widen(isb_bf16_round(isb_bits_float(0x7F800001)))));
}

static void messages_are_valid_utf8(void **state)
{
    (void)state;
    isb_error err;
    isb_error_set(&err, ISB_IO, "%s", "caf\xE9 \xC3\xA9");
    isb_error_prefix(&err, "line %d", 7);
    assert_string_equal(err.message, "line 7: caf? \xC3\xA9");
}

static void names_cannot_leave_their_folder(void **state)
{
    (void)state;
    assert_true(isb_path_stays_inside("a/b..c") && isb_path_stays_inside("..a"));
    assert_false(isb_path_stays_inside("") || isb_path_stays_inside("/a") ||
                 isb_path_stays_inside("..") || isb_path_stays_inside("a/../../b"));
}

static void a_newer_callers_unknown_field_is_refused(void **state)
{
    (void)state;
    size_t ours[2] = {0};
    size_t theirs[3] = {sizeof theirs, 5, 0};
    assert_ok(isb_read_sized(ours, sizeof ours, theirs, "options", &err));
    assert_int_equal(ours[1], 5);
    theirs[2] = 1;
    assert_refused(isb_read_sized(ours, sizeof ours, theirs, "options", &err), ISB_UNSUPPORTED,
                   "options sets a field");
}

static void json_takes_what_python_writes(void **state)
{
    (void)state;
    const char text[] = "[-Infinity, \"\\\" NaN\", 1000000000000000019884624838656, 12]";
    json_t *json = NULL;
    assert_ok(isb_json_parse(text, sizeof text - 1, "text", &json, &err));
    assert_true(isb_json_is(json_object_get(json_array_get(json, 0), "__float__"), "-Infinity"));
    assert_true(isb_json_is(json_array_get(json, 1), "\" NaN"));
    assert_true(json_real_value(json_array_get(json, 2)) == 1e30);
    assert_int_equal(json_integer_value(json_array_get(json, 3)), 12);
    json_decref(json);
    assert_refused(isb_json_parse("{\n\"a\": }", 8, "text", &json, &err), ISB_DAMAGED, "line 2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(philox_gives_the_published_values),
        cmocka_unit_test(elementary_functions_agree_with_libm),
        cmocka_unit_test(every_half_widens_and_rounds_exactly),
        cmocka_unit_test(bf16_rounds_ties_to_even),
        cmocka_unit_test(messages_are_valid_utf8),
        cmocka_unit_test(names_cannot_leave_their_folder),
        cmocka_unit_test(a_newer_callers_unknown_field_is_refused),
        cmocka_unit_test(json_takes_what_python_writes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
