#include "backend/cpu/system.h"

#include "base/memory.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNLIMITED UINT64_MAX

enum {
    PATH_BYTES = 4096,
    NEVER_OVERCOMMIT = 2,
};

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_BYTES];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length > 0 && length < PATH_BYTES ? fopen(path, "re") : NULL;
}

/* Number `index` after `label` on the first line that starts with it. Cgroups write "max" or -1
 * for no limit: those, like a missing file, give `absent`. */
static uint64_t read_number(const char *folder, const char *name, const char *label, int index,
                            uint64_t absent)
{
    FILE *file = open_in(folder, name);
    if (!file)
        return absent;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, label, strlen(label)) == 0;
    (void)fclose(file);

    long long number = 0;
    char *rest = line + strlen(label);
    for (int i = 0; found && i <= index; i++) {
        const char *start = rest;
        number = strtoll(start, &rest, 10);
        found = rest != start && number >= 0;
    }
    return found ? (uint64_t)number : absent;
}

static bool lists(const char *names, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = names;; at++) {
        size_t n_bytes = strcspn(at, ",");
        if (n_bytes == length && strncmp(at, name, length) == 0)
            return true;
        at += n_bytes;
        if (!*at)
            return false;
    }
}

/* The least that `limit` gives for this process's cgroup and those above it. The controller ""
 * stands for version 2. In a container only the top of the path may exist. */
static uint64_t tightest(const char *root, const char *controller,
                         uint64_t (*limit)(const char *folder))
{
    uint64_t least = UNLIMITED;
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return least;
    for (char line[PATH_BYTES]; fgets(line, sizeof line, file);) {
        char *names = strchr(line, ':');
        char *group = names ? strchr(++names, ':') : NULL;
        if (!group)
            continue;
        *group++ = '\0';
        group[strcspn(group, "\n")] = '\0';
        for (char *cut = lists(names, controller) ? strchr(group, '\0') : NULL; cut;
             cut = strrchr(group, '/')) {
            *cut = '\0';
            char folder[PATH_BYTES];
            int length =
                snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controller, group);
            uint64_t here = length > 0 && length < PATH_BYTES ? limit(folder) : UNLIMITED;
            least = ISB_MIN(least, here);
        }
    }
    (void)fclose(file);
    return least;
}

static uint64_t cores_in_quota(uint64_t quota, uint64_t period)
{
    return quota == UNLIMITED || period == 0 ? UNLIMITED : ISB_CEIL_DIV(quota, period);
}

static uint64_t cores_v1(const char *folder)
{
    return cores_in_quota(read_number(folder, "cpu.cfs_quota_us", "", 0, UNLIMITED),
                          read_number(folder, "cpu.cfs_period_us", "", 0, 0));
}

static uint64_t cores_v2(const char *folder)
{
    return cores_in_quota(read_number(folder, "cpu.max", "", 0, UNLIMITED),
                          read_number(folder, "cpu.max", "", 1, 0));
}

int32_t isb_system_cores(const char *root)
{
    cpu_set_t allowed;
    long n_cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t v1 = tightest(root, "cpu", cores_v1);
    uint64_t v2 = tightest(root, "", cores_v2);
    uint64_t quota = ISB_MIN(v1, v2);
    return n_cpus < 1 || quota < 1 ? 1 : (int32_t)ISB_MIN((uint64_t)n_cpus, quota);
}

/* Cached files count as used, but the kernel gives them up on demand. */
static uint64_t room(uint64_t limit, uint64_t used, uint64_t cached)
{
    uint64_t held = used - ISB_MIN(used, cached);
    return limit - ISB_MIN(limit, held);
}

static uint64_t room_v1(const char *folder)
{
    return room(read_number(folder, "memory.limit_in_bytes", "", 0, UNLIMITED),
                read_number(folder, "memory.usage_in_bytes", "", 0, 0),
                read_number(folder, "memory.stat", "total_active_file ", 0, 0) +
                    read_number(folder, "memory.stat", "total_inactive_file ", 0, 0));
}

static uint64_t room_v2(const char *folder)
{
    /* Past memory.high a process is not killed, but slowed until it is of no use. */
    uint64_t hard = read_number(folder, "memory.max", "", 0, UNLIMITED);
    uint64_t soft = read_number(folder, "memory.high", "", 0, UNLIMITED);
    return room(ISB_MIN(hard, soft), read_number(folder, "memory.current", "", 0, 0),
                read_number(folder, "memory.stat", "active_file ", 0, 0) +
                    read_number(folder, "memory.stat", "inactive_file ", 0, 0));
}

uint64_t isb_system_free_bytes(const char *root)
{
    uint64_t installed_kib = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize() / 1024;
    uint64_t available =
        read_number(root, "proc/meminfo", "MemAvailable:", 0, installed_kib) * 1024;
    uint64_t v1 = tightest(root, "memory", room_v1);
    uint64_t v2 = tightest(root, "", room_v2);
    uint64_t allowed = ISB_MIN(v1, v2);
    return ISB_MIN(available, allowed);
}

static uint64_t room_in_limit(const char *root, const char *limit, const char *usage)
{
    return room(read_number(root, "proc/self/limits", limit, 0, UNLIMITED),
                read_number(root, "proc/self/status", usage, 0, 0) * 1024, 0);
}

uint64_t isb_system_mappable_bytes(const char *root)
{
    uint64_t addresses = room_in_limit(root, "Max address space", "VmSize:");
    uint64_t data = room_in_limit(root, "Max data size", "VmData:");
    uint64_t least = ISB_MIN(addresses, data);
    if (read_number(root, "proc/sys/vm/overcommit_memory", "", 0, 0) != NEVER_OVERCOMMIT)
        return least;
    uint64_t uncommitted =
        room(read_number(root, "proc/meminfo", "CommitLimit:", 0, UNLIMITED / 1024) * 1024,
             read_number(root, "proc/meminfo", "Committed_AS:", 0, 0) * 1024, 0);
    return ISB_MIN(least, uncommitted);
}
