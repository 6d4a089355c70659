#include "backend/backend.h"
#include "support/test.h"

#include <sys/mman.h>
#include <unistd.h>

static void every_listed_instruction_set_opens(void **state)
{
    (void)state;
    assert_string_equal(isb_cpu_isa(0), "scalar");
    for (size_t i = 0; isb_cpu_isa(i); i++) {
        isb_device *device;
        assert_ok(isb_cpu_open(isb_cpu_isa(i), ISB_F32, &device, &err));
        assert_string_equal(device->name, isb_cpu_isa(i));
        device->ops->close(device);
    }
}

static void other_instruction_sets_are_refused_by_name(void **state)
{
    (void)state;
#ifdef __x86_64__
    const char *foreign = "neon";
#else
    const char *foreign = "avx2";
#endif
    isb_device *device;
    assert_refused(isb_cpu_open(foreign, ISB_BF16, &device, &err), ISB_UNSUPPORTED, foreign);
    assert_refused(isb_cpu_open("mmx", ISB_BF16, &device, &err), ISB_INVALID,
                   "\"mmx\": this CPU runs scalar");
    assert_refused(isb_cpu_open(NULL, ISB_F16, &device, &err), ISB_INVALID, "bf16 or f32");
    assert_null(device);
}

static void memory_is_committed_only_where_written(void **state)
{
    (void)state;
    const size_t n_bytes = ((size_t)1 << 30) + 1;
    isb_device *device;
    void *memory;
    assert_ok(isb_cpu_open(NULL, ISB_BF16, &device, &err));
    assert_ok(device->ops->allocate(device, n_bytes, &memory, &err));
    char *bytes = memory;
    bytes[0] = bytes[n_bytes - 1] = 1;
    unsigned char resident;
    assert_int_equal(mincore(bytes + n_bytes / 2, (size_t)getpagesize(), &resident), 0);
    assert_false(resident & 1);
    device->ops->release(device, memory, n_bytes);

    assert_refused(device->ops->allocate(device, (size_t)1 << 62, &memory, &err), ISB_NO_MEMORY,
                   "4611686018427387904 bytes");
    device->ops->release(device, memory, (size_t)1 << 62);
    device->ops->close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_listed_instruction_set_opens),
        cmocka_unit_test(other_instruction_sets_are_refused_by_name),
        cmocka_unit_test(memory_is_committed_only_where_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
