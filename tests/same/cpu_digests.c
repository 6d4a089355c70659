/* Prints a digest of each kernel's outputs on each instruction set that this CPU runs, and fails
 * unless all are the ones below. It needs only libc, so that it can run on emulated CPUs too.
 * An argument names an instruction set that must be the last one offered.
 *
 * Changing a digest means raising the numerics version. */
#include "base/random.h"
#include "support/attention_case.h"
#include "support/experts_case.h"
#include "support/quantised_case.h"
#include "support/recurrent_case.h"
#include "support/sampler_case.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Takes `words` and frees them. */
static uint64_t absorb(uint64_t digest, void *words, size_t n_bytes)
{
    for (size_t offset = 0; offset < n_bytes; offset += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (char *)words + offset, sizeof word);
        digest = isb_mix(digest + word + 1);
    }
    free(words);
    return digest;
}

static uint64_t digest_products(test_rig *rig)
{
    static const product_spec specs[] = {
        {1, 70, 300, ISB_BF16, PRODUCT_STORE, true, true},
        {23, 45, 77, ISB_F16, PRODUCT_SWIGLU, true, true},
        {7, 259, 33, ISB_F32, PRODUCT_STORE_F32, true, false},
        {38, 33, 600, ISB_BF16, PRODUCT_ADD_F32, false, false},
        {5, 40, 96, ISB_BF16, PRODUCT_STORE_F32, false, false},
    };
    uint64_t digest = 0;
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        product_case c = product_make(specs[i]);
        /* The first row of a product without a norm lies at the edge of underflow. */
        for (int32_t k = 0; !c.spec.has_norm && k < c.spec.n_inputs; k++)
            c.inputs[k] *= 0x1p-122F;
        isb_matrix matrix = product_load(rig, &c);
        digest = absorb(digest, product_run(rig, &c, &matrix, 0, c.spec.n_rows, 2),
                        (size_t)c.spec.n_rows * (size_t)c.spec.n_outputs * sizeof(float));
        product_free(&c);
    }
    return digest;
}

static uint64_t digest_relu2(test_rig *rig)
{
    product_case c = product_make((product_spec){14, 45, 77, ISB_BF16, PRODUCT_RELU2, true, true});
    isb_matrix matrix = product_load(rig, &c);
    uint64_t digest = absorb(0, product_run(rig, &c, &matrix, 0, c.spec.n_rows, 2),
                             (size_t)c.spec.n_rows * (size_t)c.spec.n_outputs * sizeof(float));
    product_free(&c);
    return digest;
}

/* Each encoding, with many rows and with one. */
static uint64_t digest_encodings(test_rig *rig, isb_encoding first, isb_encoding end)
{
    uint64_t digest = 0;
    for (isb_encoding encoding = first; encoding < end; encoding++) {
        product_spec spec = {15, 21, 256, ISB_F32, PRODUCT_STORE, encoding % 2, true};
        product_case c = quantised_make(spec, encoding, encoding);
        isb_matrix matrix = quantised_load(rig, &c, NULL);
        size_t row_bytes = (size_t)spec.n_outputs * sizeof(float);
        digest = absorb(digest, product_run(rig, &c, &matrix, 0, spec.n_rows, 2),
                        (size_t)spec.n_rows * row_bytes);
        digest = absorb(digest, product_run(rig, &c, &matrix, 2, 1, 0), row_bytes);
        product_free(&c);
    }
    return digest;
}

static uint64_t digest_quantised(test_rig *rig)
{
    return digest_encodings(rig, ISB_ENCODING_Q8_0, ISB_ENCODING_UINT4_128);
}

static uint64_t digest_packed(test_rig *rig)
{
    return digest_encodings(rig, ISB_ENCODING_UINT4_128, ISB_N_ENCODINGS);
}

static uint64_t digest_attention(test_rig *rig)
{
    static const attention_spec specs[] = {
        {{6, 2, 64, 0, 0}, false, true, {40, 3}},
        {{1, 1, 22, 0, 0}, true, true, {530}},
    };
    uint64_t digest = 0;
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        attention_case c = attention_make(specs[i]);
        attention_schedule schedule = {.max_chunk = 40, .poisoned = true, .seed = 1};
        digest = absorb(digest, attention_run(rig, &c, schedule),
                        (size_t)c.n_rows * c.output_width * sizeof(float));
        attention_free(&c);
    }
    return digest;
}

static uint64_t digest_latent(test_rig *rig)
{
    attention_case c = attention_make((attention_spec){{3, 1, 43, 37, 0}, true, true, {40, 3}});
    uint64_t digest = absorb(0, attention_run(rig, &c, (attention_schedule){.poisoned = true}),
                             (size_t)c.n_rows * c.output_width * sizeof(float));
    attention_free(&c);
    return digest;
}

static uint64_t digest_experts(test_rig *rig)
{
    static const experts_spec specs[] = {
        {{21, 3, 0, 1, 1, false, true, 1, false}, 9, 45, 19},
        {{6, 2, 1, 3, 2, true, true, 2.5F, false}, 35, 33, 40},
    };
    uint64_t digest = 0;
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        experts_case c = experts_make(specs[i]);
        expert_stacks stacks = experts_load(rig, &c);
        digest = absorb(digest, experts_run(rig, &c, &stacks, c.spec.n_rows, 2),
                        (size_t)c.spec.n_rows * 2 * (size_t)c.spec.hidden * sizeof(float));
        experts_free(&c);
    }
    return digest;
}

/* How these are cut into tasks depends on the number of threads. */
static uint64_t digest_recurrent(test_rig *rig)
{
    static const recurrent_spec specs[] = {
        {4, 80, 2, 32, 4, ISB_F32, true},
        {6, 21, 3, 19, 3, ISB_BF16, true},
        {3, 33, 1, 5, 2, ISB_F16, true},
        {2, 7, 1, 40, 4, ISB_F32, false},
    };
    uint64_t digest = 0;
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        size_t n_values;
        float *values = recurrent_run(rig, specs[i], &n_values);
        digest = absorb(digest, values, n_values * sizeof(float));
    }
    return digest;
}

static uint64_t digest_sampler(test_rig *rig)
{
    sampler_case c = sampler_make_varied(60, 1301);
    uint64_t digest =
        absorb(0, sampler_run(rig, &c, 0, c.n_rows), (size_t)c.n_rows * sizeof(sampler_outcome));
    sampler_free(&c);
    return digest;
}

#define RECURRENT_DIGEST 0x3816FD6A553F0026U

static const struct {
    const char *name;
    uint64_t (*digest)(test_rig *rig);
    isb_element dtype;
    int32_t threads;
    uint64_t expected;
} kernels[] = {
    {"products, bf16", digest_products, ISB_BF16, 2, 0x15CBDE5A05B7A377U},
    {"products, f32", digest_products, ISB_F32, 2, 0x45D28CB6BD30770FU},
    {"squared ReLU", digest_relu2, ISB_BF16, 2, 0xE4588CBD9669038CU},
    {"quantised", digest_quantised, ISB_BF16, 2, 0xFCF101D9FC811045U},
    {"packed", digest_packed, ISB_BF16, 2, 0x159229F256EC417AU},
    {"attention, bf16", digest_attention, ISB_BF16, 2, 0x714E3C433E3D32A1U},
    {"attention, f32", digest_attention, ISB_F32, 2, 0x6F722171A398F412U},
    {"latent", digest_latent, ISB_BF16, 2, 0xA56CF4DA6A52026EU},
    {"experts, bf16", digest_experts, ISB_BF16, 2, 0x2E3542C0A7020799U},
    {"experts, f32", digest_experts, ISB_F32, 3, 0x62568FFC1D297301U},
    {"Mamba2", digest_recurrent, ISB_BF16, 1, RECURRENT_DIGEST},
    {"Mamba2, threads", digest_recurrent, ISB_F32, 7, RECURRENT_DIGEST},
    {"sampler", digest_sampler, ISB_BF16, 2, 0x148E93B2E2E52545U},
};

int main(int argc, char **argv)
{
    bool failed = false;
    const char *isa = "";
    for (size_t index = 0; isb_cpu_isa(index); index++) {
        isa = isb_cpu_isa(index);
        for (size_t i = 0; i < ISB_COUNT(kernels); i++) {
            test_rig rig = rig_open(isa, kernels[i].dtype, kernels[i].threads);
            uint64_t digest = kernels[i].digest(&rig);
            rig_close(&rig);
            bool differs = digest != kernels[i].expected;
            printf("%-10s  %-15s  %016" PRIX64 "%s\n", isa, kernels[i].name, digest,
                   differs ? "  differs" : "");
            failed |= differs;
        }
    }
    if (argc > 1 && strcmp(isa, argv[1]) != 0) {
        printf("the last instruction set is %s, not %s\n", isa, argv[1]);
        failed = true;
    }
    return failed;
}
