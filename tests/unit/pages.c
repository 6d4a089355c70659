#include "support/test.h"

#include "engine/pages.h"

static const int32_t one[] = {1, 2};
static const int32_t other[] = {3, 4};

static int32_t write_page(isb_page_pool *pool, isb_prefix *prefix, const int32_t *tokens)
{
    int32_t page = isb_pages_take(pool);
    isb_salt *salt = isb_salts_hold(&pool->salts, (isb_string){0});
    isb_pages_remember(pool, page, salt, prefix, tokens);
    isb_salts_drop(&pool->salts, salt);
    return page;
}

static void a_page_is_found_only_after_its_own_prefix(void **state)
{
    (void)state;
    isb_page_pool pool;
    assert_ok(isb_pages_init(&pool, 4, 2, 4, &err));
    isb_prefix prefix = ISB_EMPTY_PREFIX;
    int32_t first = write_page(&pool, &prefix, one);
    int32_t second = write_page(&pool, &prefix, other);

    prefix = ISB_EMPTY_PREFIX;
    assert_int_equal(isb_pages_find(&pool, &prefix, other), ISB_NO_PAGE);
    assert_int_equal(isb_pages_find(&pool, &prefix, one), first);
    assert_int_equal(isb_pages_find(&pool, &prefix, other), second);
    isb_pages_release(&pool);
}

static void a_reused_page_does_not_inherit_what_followed_it(void **state)
{
    (void)state;
    isb_page_pool pool;
    assert_ok(isb_pages_init(&pool, 2, 2, 2, &err));
    isb_prefix prefix = ISB_EMPTY_PREFIX;
    int32_t first = write_page(&pool, &prefix, one);
    write_page(&pool, &prefix, one);
    isb_pages_drop(&pool, first);

    prefix = ISB_EMPTY_PREFIX;
    assert_int_equal(write_page(&pool, &prefix, other), first);
    assert_int_equal(isb_pages_find(&pool, &prefix, one), ISB_NO_PAGE);
    assert_int_equal(isb_pages_available(&pool), 0);
    isb_pages_release(&pool);
}

static void idle_pages_are_bounded_and_the_oldest_goes_first(void **state)
{
    (void)state;
    isb_page_pool pool;
    assert_ok(isb_pages_init(&pool, 100, 2, 3, &err));
    for (int32_t i = 0; i < 50; i++) {
        isb_prefix prefix = ISB_EMPTY_PREFIX;
        isb_pages_drop(&pool, write_page(&pool, &prefix, (const int32_t[]){i, i}));
    }
    assert_int_equal(pool.n_touched, 3);
    for (int32_t i = 0; i < 50; i++) {
        isb_prefix prefix = ISB_EMPTY_PREFIX;
        assert_int_equal(isb_pages_find(&pool, &prefix, (const int32_t[]){i, i}) != ISB_NO_PAGE,
                         i >= 47);
    }
    isb_pages_release(&pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_page_is_found_only_after_its_own_prefix),
        cmocka_unit_test(a_reused_page_does_not_inherit_what_followed_it),
        cmocka_unit_test(idle_pages_are_bounded_and_the_oldest_goes_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
