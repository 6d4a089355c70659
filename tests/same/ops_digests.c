/* Prints a digest of the results of ops.h's kernels, and fails unless it is the one below for this
 * kind of device. On the CPU it goes through every instruction set, with differing thread counts.
 *
 * Changing a digest means raising the numerics version. */
#include "base/random.h"
#include "support/planned_case.h"
#include "support/rows_case.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Takes `values` and frees them. */
static uint64_t absorb(uint64_t digest, float *values, size_t n)
{
    for (size_t i = 0; i < n; i++)
        digest = isb_mix(digest + isb_float_bits(values[i]) + 1);
    free(values);
    return digest;
}

static uint64_t digest_attention(ops_rig *on)
{
    int32_t n_many = rig_is_cpu() ? 300 : 4500;
    uint64_t digest = 0;
    for (int i = 0; i < planned_count_heads(); i++) {
        planned_spec spec = {planned_heads_at(i),
                             i % ops_count_elements(),
                             2,
                             {14, 1},
                             {45, n_many},
                             .causal = true,
                             .window = i % 4 == 3 ? n_many - 35 : 0,
                             .soft_cap = i % 4 == 2 ? 3.0F : 0,
                             .mask_share = i % 4 == 1 ? 0.5F : 0};
        planned_case c = planned_make(spec);
        digest = absorb(digest, planned_run(on, &c, (planned_layout){0}),
                        planned_rows(&c) * planned_columns(&c));
        planned_free(&c);
    }
    return digest;
}

static uint64_t digest_rows(ops_rig *on)
{
    uint64_t digest = 0;
    for (int i = 0; i < rows_count_specs(); i++) {
        rows_case c = rows_make(on, rows_spec_at(i), 7);
        digest = absorb(digest, rows_run(on, &c, 0, c.n_rows, ROWS_PLAIN),
                        (size_t)c.n_rows * (size_t)c.spec.n_outputs);
        rows_free(&c);
    }
    return digest;
}

static const struct {
    const char *name;
    uint64_t (*digest)(ops_rig *on);
    uint64_t cpu, sm90;
} kernels[] = {
    {"attention", digest_attention, 0x6CEB3E50319B1105U, 0xCC632AB39A896969U},
    {"row kernels", digest_rows, 0xD84726311BFC6348U, 0x89ABB2ACF00C0E87U},
};

static bool check(const char *isa, int32_t threads)
{
    ops_rig on = ops_open(isa, threads);
    const char *kind = on.rig.device->kind;
    bool known = isa || strcmp(kind, "cuda-sm90") == 0;
    bool right = true;
    for (size_t i = 0; i < ISB_COUNT(kernels); i++) {
        uint64_t digest = kernels[i].digest(&on);
        bool differs = known && digest != (isa ? kernels[i].cpu : kernels[i].sm90);
        printf("%-10s  %-12s  0x%016" PRIX64 "U%s\n", isa ? isa : kind, kernels[i].name, digest,
               differs ? "  differs"
               : known ? ""
                       : "  none is recorded for this GPU");
        right &= !differs;
    }
    ops_close(&on);
    return right;
}

int main(void)
{
    bool right = rig_is_cpu() || check(NULL, 0);
    for (size_t i = 0; rig_is_cpu() && isb_cpu_isa(i); i++)
        right &= check(isb_cpu_isa(i), 1 + 2 * (int32_t)i);
    return !right;
}
