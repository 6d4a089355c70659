/* The JSON reader when memory runs out, and on what Jansson's own cannot keep. The fuzzer compares
 * the rest with Jansson. */
#include "json/json.h"
#include "support/test.h"

#include <stdlib.h>

static const isb_json_rules from_user = {.from_user = true};

static long n_allocations_left = -1;

static void *allocate_or_fail(size_t n_bytes)
{
    return n_allocations_left-- == 0 ? NULL : malloc(n_bytes);
}

static void any_failed_allocation_gives_out_of_memory(void **state)
{
    (void)state;
    enum {
        LONG_BYTES = 512 << 10
    };
    char *text = malloc(LONG_BYTES + 200);
    int n_bytes =
        sprintf(text, "{\"a\":[1,2.5,{\"b\":null},1e999],\"long\":\"\\n%*s\"}", LONG_BYTES, "");
    json_set_alloc_funcs(allocate_or_fail, free);
    isb_status status = ISB_NO_MEMORY;
    for (long n_allowed = 0; status == ISB_NO_MEMORY; n_allowed++) {
        n_allocations_left = n_allowed;
        json_t *value = NULL;
        status = isb_json_load((isb_string){text, (size_t)n_bytes}, from_user, &value, NULL);
        assert_int_equal(status, n_allocations_left < 0 ? ISB_NO_MEMORY : ISB_OK);
        char *written = isb_json_write(value, 0, NULL);
        assert_true(status == ISB_OK ? strcmp(written, text) == 0 : !written);
        free(written);
        json_decref(value);
    }
    json_set_alloc_funcs(malloc, free);
    free(text);
}

static void every_valid_value_comes_back(void **state)
{
    (void)state;
    static const char text[] =
        "[18446744073709551616,-1E400,\"\\ud800x\",{\"a\\u0000b\":\"\\u0000\"}]";
    json_t *value = NULL;
    assert_int_equal(isb_json_load(isb_string_of(text), (isb_json_rules){0}, &value, NULL),
                     ISB_DAMAGED);
    assert_int_equal(isb_json_load(isb_string_of(text), from_user, &value, NULL), ISB_OK);
    char *written = isb_json_write(value, 0, NULL);
    assert_string_equal(written, text);
    free(written);
    json_decref(value);
}

static void a_text_of_tiny_values_is_refused_before_it_takes_much(void **state)
{
    (void)state;
    enum {
        N_BYTES = 4 << 20
    };
    char *text = malloc(N_BYTES);
    for (size_t i = 0; i < N_BYTES; i++)
        text[i] = (char)(i ? ",{}"[i % 3] : '[');
    json_t *value = NULL;
    isb_error err;
    assert_int_equal(isb_json_load((isb_string){text, N_BYTES}, from_user, &value, &err),
                     ISB_UNSUPPORTED);
    assert_non_null(strstr(err.message, "too many values"));
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_failed_allocation_gives_out_of_memory),
        cmocka_unit_test(every_valid_value_comes_back),
        cmocka_unit_test(a_text_of_tiny_values_is_refused_before_it_takes_much),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
