#include "backend/cuda/attention/plan_mask.h"

#include "base/memory.h"

int64_t isb_plan_mask_words(const isb_attending_seq *seq)
{
    return ((int64_t)seq->n_queries + 1) * isb_key_mask_words(seq->n_keys);
}

/* Up to 32 bits, reading no byte beyond the last of them. */
static uint32_t read_bits(const uint8_t *packed, int64_t first, int64_t n_bits)
{
    uint64_t bits = 0;
    for (int64_t byte = (first + n_bits - 1) / 8; byte >= first / 8; byte--)
        bits = bits << 8 | packed[byte];
    return (uint32_t)(bits >> first % 8 & ((UINT64_C(1) << n_bits) - 1));
}

/* Bits 2 * lane and 2 * lane + 1 of each byte, side by side. */
static uint32_t share_of_lane(uint32_t bits, int lane)
{
    bits = bits >> 2 * lane & 0x03030303;
    bits |= bits >> 6;
    return (bits | bits >> 12) & 0xFF;
}

void isb_plan_mask_write(uint32_t *words, int64_t place, const uint8_t *packed,
                         isb_key_range *visible, isb_attending_seq *seq)
{
    int64_t stride = isb_key_mask_words(seq->n_keys);
    seq->visible = visible;
    seq->mask = place;
    seq->seen = place + seq->n_queries * stride;
    uint32_t *seen = words + seq->seen;
    isb_key_range all = {0, 0};

    for (int32_t query = 0; query < seq->n_queries; query++) {
        int32_t first_key = isb_unmasked_keys(seq, query).first;
        visible[query] = (isb_key_range){0, 0};
        for (int64_t key = first_key - first_key % 32; key < seq->n_keys; key += 32) {
            uint32_t bits = read_bits(packed, (int64_t)query * seq->n_keys + key,
                                      ISB_MIN(seq->n_keys - key, 32));
            bits &= ~0U << ISB_MAX(first_key - key, 0);
            if (bits == 0)
                continue;
            seen[key / 32] |= bits;
            isb_key_range_join(&visible[query],
                               (isb_key_range){(int32_t)key + __builtin_ctz(bits),
                                               (int32_t)(key + 32 - __builtin_clz(bits))});
            uint32_t *lanes = words + place + query * stride + key / ISB_MASK_KEYS * 4;
            for (int lane = 0; lane < 4; lane++)
                lanes[lane] |= share_of_lane(bits, lane) << key % ISB_MASK_KEYS / 4;
        }
        isb_key_range_join(&all, visible[query]);
    }

    int64_t n_seen = 0;
    for (int64_t i = 0; i < stride; i++)
        n_seen += __builtin_popcount(seen[i]);
    if (n_seen == all.end - all.first)
        seq->seen = -1;
}
