/* Which slots of recurrent state are free, held by a running sequence, or a snapshot: the state
 * after a remembered prefix. It knows slot numbers, and nothing of what a slot holds. */
#ifndef ISB_ENGINE_SLOTS_H
#define ISB_ENGINE_SLOTS_H

#include "engine/pages.h"

#define ISB_NO_SLOT (-1)

typedef struct isb_slot isb_slot;

typedef struct isb_slot_pool {
    int32_t n_slots; /* 0 for a model without such state */
    int32_t max_snapshots;
    isb_slot *slots;
    uint64_t step;     /* raised by the scheduler before it plans one */
    int32_t n_touched; /* slots whose memory is in use */
    int32_t n_allowed; /* to be touched: n_slots, unless memory is short */
} isb_slot_pool;

isb_status isb_slots_init(isb_slot_pool *pool, int32_t n_slots, int32_t max_snapshots,
                          isb_error *err);
void isb_slots_release(isb_slot_pool *pool);

/* A slot for a sequence, at the cost of the least recently used snapshot if need be; or
 * ISB_NO_SLOT. */
int32_t isb_slots_take(isb_slot_pool *pool);
/* The same for the length of a step, which is worth a snapshot only if there are many. */
int32_t isb_slots_borrow(isb_slot_pool *pool);
void isb_slots_drop(isb_slot_pool *pool, int32_t slot);

/* A slot to copy the state after `prefix` to, at the end of this step; or ISB_NO_SLOT. */
int32_t isb_slots_reserve_snapshot(isb_slot_pool *pool, isb_prefix prefix);

/* The snapshot of `prefix`, which counts as a use; or ISB_NO_SLOT. */
int32_t isb_slots_find(isb_slot_pool *pool, isb_prefix prefix);

/* If more than `n_kept` touched slots are free, one of them, which now counts as untouched; or
 * ISB_NO_SLOT. */
int32_t isb_slots_shed(isb_slot_pool *pool, int32_t n_kept);

/* Whether a snapshot is only reserved so far. */
bool isb_slots_is_pending(const isb_slot_pool *pool, int32_t slot);

#endif
