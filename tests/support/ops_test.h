/* A cmocka group whose tests share one ops_rig. */
#ifndef ISB_TESTS_OPS_TEST_H
#define ISB_TESTS_OPS_TEST_H

#include "support/ops_rig.h"
#include "support/test.h"

static ops_rig on;

static int set_up(void **state)
{
    (void)state;
    on = ops_open(NULL, 2);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    ops_close(&on);
    return 0;
}

#endif
