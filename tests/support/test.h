/* cmocka, with the headers that it needs first. */
#ifndef ISB_TESTS_TEST_H
#define ISB_TESTS_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include <isobatch/isobatch.h>

/* Both run `call`, in which `&err` names an error declared here. */
#define assert_ok(call)                  \
    do {                                 \
        isb_error err = {ISB_OK, ""};    \
        if ((call) != ISB_OK)            \
            fail_msg("%s", err.message); \
    } while (0)

#define assert_refused(call, expected_status, words)               \
    do {                                                           \
        isb_error err = {ISB_OK, ""};                              \
        assert_int_equal((call), (expected_status));               \
        if (!strstr(err.message, (words)))                         \
            fail_msg("\"%s\" lacks \"%s\"", err.message, (words)); \
    } while (0)

#endif
