/* The order in which the server's readers get their work. */
#include "app/server/mailbox.h"

#include "support/test.h"

static void tenants_take_turns(void **state)
{
    (void)state;
    mailbox box = NEW_MAILBOX(-1);
    letter many[4] = {{.tenant = 1}, {.tenant = 1}, {.tenant = 1}, {.tenant = 1}};
    letter few[2] = {{.tenant = 2}, {.tenant = 2}};
    for (size_t i = 0; i < 4; i++)
        post_in_turn(&box, &many[i]);
    assert_ptr_equal(take_letter(&box, false), &many[0]);
    post_in_turn(&box, &few[0]);
    post_in_turn(&box, &few[1]);
    const letter *order[] = {&many[1], &few[0], &many[2], &few[1], &many[3], NULL};
    for (size_t i = 0; i < 6; i++)
        assert_ptr_equal(take_letter(&box, false), order[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(tenants_take_turns)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
