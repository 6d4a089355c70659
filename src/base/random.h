/* Counter-based random numbers: any element can be made alone. Shared with CUDA code. */
#ifndef ISB_BASE_RANDOM_H
#define ISB_BASE_RANDOM_H

#include "base/floats.h"

/* The output step of SplitMix64: a bijection that spreads every bit. */
ISB_INLINE uint64_t isb_mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9U;
    value = (value ^ value >> 27) * 0x94D049BB133111EBU;
    return value ^ value >> 31;
}

/* Element `index` of a random tensor: uniform in [-bound, bound), and a bf16 value. */
ISB_INLINE float isb_random_weight(uint64_t seed, uint64_t index, float bound)
{
    int32_t steps = (int32_t)(isb_mix(seed + index * 0x9E3779B97F4A7C15U) >> 40) - (1 << 23);
    return isb_bf16_widen(isb_bf16_round((float)steps * 0x1p-23F * bound));
}

/* Philox4x32-10 (Salmon et al., 2011), in place on the counter. */
ISB_INLINE void isb_philox(uint64_t key, uint32_t counter[4])
{
    uint32_t key_low = (uint32_t)key;
    uint32_t key_high = (uint32_t)(key >> 32);
    for (int round = 0; round < 10; round++, key_low += 0x9E3779B9U, key_high += 0xBB67AE85U) {
        uint64_t first = (uint64_t)0xD2511F53U * counter[0];
        uint64_t second = (uint64_t)0xCD9E8D57U * counter[2];
        counter[0] = (uint32_t)(second >> 32) ^ counter[1] ^ key_low;
        counter[1] = (uint32_t)second;
        counter[2] = (uint32_t)(first >> 32) ^ counter[3] ^ key_high;
        counter[3] = (uint32_t)first;
    }
}

#endif
