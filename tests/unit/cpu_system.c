/* Cgroup limits, read from a made-up /proc and /sys. */
#include "backend/cpu/system.h"
#include "support/test.h"

#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static int make_root(void **state)
{
    char *root = strdup("cpu_system_XXXXXX");
    *state = root;
    return !root || !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

static int remove_root(void **state)
{
    int failure = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return failure;
}

static void put(const char *root, const char *name, const char *text)
{
    char path[256];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0);
    assert_int_equal(fclose(file), 0);
}

static int count_allowed_cpus(void)
{
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    return CPU_COUNT(&allowed);
}

static void version_2_limits_are_inherited(void **state)
{
    const char *root = *state;
    put(root, "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
    put(root, "proc/self/cgroup", "0::/outer/inner\n");
    put(root, "sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    put(root, "sys/fs/cgroup/outer/inner/memory.max", "max\n");
    assert_int_equal(isb_system_cores(root), count_allowed_cpus());
    assert_int_equal(isb_system_free_bytes(root), 8000 * 1024);

    put(root, "sys/fs/cgroup/outer/cpu.max", "50000 100000\n");
    put(root, "sys/fs/cgroup/outer/memory.max", "5000\n");
    put(root, "sys/fs/cgroup/outer/memory.current", "4000\n");
    put(root, "sys/fs/cgroup/outer/memory.stat", "anon 1\ninactive_file 200\nactive_file 30\n");
    assert_int_equal(isb_system_cores(root), 1);
    assert_int_equal(isb_system_free_bytes(root), 1230);

    put(root, "sys/fs/cgroup/outer/memory.high", "4500\n");
    assert_int_equal(isb_system_free_bytes(root), 730);
}

static void limits_on_mappings_count(void **state)
{
    const char *root = *state;
    put(root, "proc/self/status", "VmSize:\t  3 kB\nVmData:\t  2 kB\n");
    put(root, "proc/meminfo", "CommitLimit: 9 kB\nCommitted_AS: 8 kB\n");
    put(root, "proc/self/limits",
        "Max data size  unlimited  unlimited  bytes\nMax address space  8192  unlimited  bytes\n");
    assert_int_equal(isb_system_mappable_bytes(root), 5 * 1024);
    put(root, "proc/self/limits", "Max data size  4096  unlimited  bytes\n");
    assert_int_equal(isb_system_mappable_bytes(root), 2 * 1024);
    put(root, "proc/sys/vm/overcommit_memory", "2\n");
    assert_int_equal(isb_system_mappable_bytes(root), 1024);
}

static void version_1_limits_are_found_in_a_container(void **state)
{
    const char *root = *state;
    put(root, "proc/meminfo", "MemAvailable: 8000 kB\n");
    put(root, "proc/self/cgroup", "5:cpuset:/x\n4:memory:/docker/a\n3:cpuacct,cpu:/docker/a\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    assert_int_equal(isb_system_cores(root), count_allowed_cpus());

    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    put(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    put(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "5100\n");
    assert_int_equal(isb_system_cores(root), 1);
    assert_int_equal(isb_system_free_bytes(root), 0);
}

static void without_the_files_the_affinity_decides(void **state)
{
    assert_true(isb_system_free_bytes(*state) > 0);
    cpu_set_t allowed;
    cpu_set_t one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(isb_system_cores(*state), 1);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(version_2_limits_are_inherited, make_root, remove_root),
        cmocka_unit_test_setup_teardown(limits_on_mappings_count, make_root, remove_root),
        cmocka_unit_test_setup_teardown(version_1_limits_are_found_in_a_container, make_root,
                                        remove_root),
        cmocka_unit_test_setup_teardown(without_the_files_the_affinity_decides, make_root,
                                        remove_root),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
