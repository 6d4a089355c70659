#include "engine/slots.h"

#include <stdlib.h>

enum {
    FEW_SNAPSHOTS = 8
};

struct isb_slot {
    bool held, touched;
    isb_prefix prefix; /* ISB_EMPTY_PREFIX: no snapshot */
    uint64_t written, used;
};

isb_status isb_slots_init(isb_slot_pool *pool, int32_t n_slots, int32_t max_snapshots,
                          isb_error *err)
{
    *pool = (isb_slot_pool){n_slots, max_snapshots, calloc((size_t)n_slots + 1, sizeof(isb_slot)),
                            .n_allowed = n_slots};
    return pool->slots ? ISB_OK : isb_fail_memory(err);
}

void isb_slots_release(isb_slot_pool *pool)
{
    free(pool->slots);
}

bool isb_slots_is_pending(const isb_slot_pool *pool, int32_t slot)
{
    return pool->slots[slot].written == pool->step;
}

/* A free slot, if possible a touched one, unless there are `max_snapshots` snapshots. Else the
 * stalest snapshot. */
static int32_t choose(const isb_slot_pool *pool, int32_t max_snapshots)
{
    int32_t unused = ISB_NO_SLOT;
    int32_t stalest = ISB_NO_SLOT;
    int32_t n_snapshots = 0;
    for (int32_t i = pool->n_slots - 1; i >= 0; i--) {
        const isb_slot *slot = &pool->slots[i];
        if (slot->prefix == ISB_EMPTY_PREFIX) {
            bool may_touch = pool->n_touched < pool->n_allowed &&
                             (unused == ISB_NO_SLOT || !pool->slots[unused].touched);
            unused = !slot->held && (slot->touched || may_touch) ? i : unused;
            continue;
        }
        n_snapshots++;
        if (!isb_slots_is_pending(pool, i) &&
            (stalest == ISB_NO_SLOT || slot->used <= pool->slots[stalest].used))
            stalest = i;
    }
    return unused != ISB_NO_SLOT && n_snapshots < max_snapshots ? unused : stalest;
}

static int32_t fill(isb_slot_pool *pool, int32_t slot, isb_slot content)
{
    if (slot != ISB_NO_SLOT) {
        pool->n_touched += !pool->slots[slot].touched;
        pool->slots[slot] = content;
        pool->slots[slot].touched = true;
    }
    return slot;
}

int32_t isb_slots_take(isb_slot_pool *pool)
{
    return fill(pool, choose(pool, INT32_MAX), (isb_slot){.held = true});
}

int32_t isb_slots_borrow(isb_slot_pool *pool)
{
    int32_t slot = choose(pool, INT32_MAX);
    int32_t n_snapshots = 0;
    for (int32_t i = 0; i < pool->n_slots; i++)
        n_snapshots += pool->slots[i].prefix != ISB_EMPTY_PREFIX;
    if (slot != ISB_NO_SLOT && pool->slots[slot].prefix != ISB_EMPTY_PREFIX &&
        n_snapshots <= FEW_SNAPSHOTS)
        return ISB_NO_SLOT;
    return fill(pool, slot, (isb_slot){.held = true});
}

void isb_slots_drop(isb_slot_pool *pool, int32_t slot)
{
    pool->slots[slot].held = false;
}

int32_t isb_slots_reserve_snapshot(isb_slot_pool *pool, isb_prefix prefix)
{
    return fill(pool, choose(pool, pool->max_snapshots),
                (isb_slot){.prefix = prefix, .written = pool->step, .used = pool->step});
}

int32_t isb_slots_shed(isb_slot_pool *pool, int32_t n_kept)
{
    for (int32_t i = 0; i < pool->n_slots; i++) {
        isb_slot *slot = &pool->slots[i];
        if (slot->touched && !slot->held && slot->prefix == ISB_EMPTY_PREFIX && n_kept-- == 0) {
            slot->touched = false;
            pool->n_touched--;
            return i;
        }
    }
    return ISB_NO_SLOT;
}

int32_t isb_slots_find(isb_slot_pool *pool, isb_prefix prefix)
{
    for (int32_t slot = 0; slot < pool->n_slots; slot++) {
        if (pool->slots[slot].prefix == prefix) {
            pool->slots[slot].used = pool->step;
            return slot;
        }
    }
    return ISB_NO_SLOT;
}
