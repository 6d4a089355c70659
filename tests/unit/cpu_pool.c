#include "backend/cpu/pool.h"
#include "support/test.h"

#include <fenv.h>
#include <float.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    N_THREADS = 5,
    MAX_TASKS = 40
};

static void count_task(const void *job, int32_t task, int32_t thread)
{
    (void)thread;
    int *const *counts = job;
    (*counts)[task]++;
}

static void every_task_runs_once(void **state)
{
    (void)state;
    for (int32_t n_threads = 1; n_threads <= 33; n_threads = 2 * n_threads - (n_threads > 1)) {
        isb_pool *pool;
        assert_ok(isb_pool_create(n_threads, &pool, &err));
        for (int32_t round = 0; round < 2000; round++) {
            int counts[MAX_TASKS] = {0};
            int32_t n_tasks = round % MAX_TASKS;
            isb_pool_run(pool, count_task, &(int *){counts}, n_tasks);
            for (int32_t task = 0; task < MAX_TASKS; task++)
                assert_int_equal(counts[task], task < n_tasks);
        }
        isb_pool_destroy(pool);
    }
}

static bool is_in_kernel_mode(void)
{
    volatile float smallest = FLT_MIN;
    volatile float half = smallest / 2;
    volatile float one = 1;
    return half == 0 && one + smallest == 1;
}

typedef struct meeting {
    atomic_int n_arrived;
    bool in_kernel_mode[N_THREADS];
} meeting;

static void meet_task(const void *job, int32_t task, int32_t thread)
{
    (void)task;
    meeting *all = *(meeting *const *)job;
    all->in_kernel_mode[thread] = is_in_kernel_mode();
    all->n_arrived++;
    while (all->n_arrived < N_THREADS)
        sched_yield();
    /* Long enough for the caller to fall asleep. */
    if (thread == N_THREADS - 1)
        usleep(30000);
}

/* Returns only if every thread takes a task. */
static bool all_meet_in_kernel_mode(isb_pool *pool)
{
    meeting all = {0};
    isb_pool_run(pool, meet_task, &(meeting *){&all}, N_THREADS);
    return memchr(all.in_kernel_mode, false, N_THREADS) == NULL;
}

static void sleeping_threads_wake_and_the_callers_mode_comes_back(void **state)
{
    (void)state;
    fesetround(FE_UPWARD);
    isb_pool *pool;
    assert_ok(isb_pool_create(N_THREADS, &pool, &err));
    for (int round = 0; round < 3; round++)
        assert_true(all_meet_in_kernel_mode(pool));
    isb_pool_destroy(pool);
    volatile float smallest = FLT_MIN;
    assert_true(smallest / 2 > 0 && 1 + smallest > 1);
    fesetround(FE_TONEAREST);
}

static void a_forked_child_gets_new_threads(void **state)
{
    (void)state;
    isb_pool *used;
    isb_pool *unused;
    assert_ok(isb_pool_create(N_THREADS, &used, &err));
    assert_ok(isb_pool_create(N_THREADS, &unused, &err));
    assert_true(all_meet_in_kernel_mode(used) && all_meet_in_kernel_mode(unused));
    pid_t child = fork();
    isb_pool_revive(used);
    bool met = all_meet_in_kernel_mode(used);
    isb_pool_destroy(used);
    isb_pool_destroy(unused);
    if (child == 0)
        _exit(!met);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(met && status == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleeping_threads_wake_and_the_callers_mode_comes_back),
        cmocka_unit_test(a_forked_child_gets_new_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
