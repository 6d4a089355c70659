/* The calls that the stepper serves, and how they share the engine.
 *
 * A lane is one of the engine's groups. A call gets a lane of its own until its tenant has several,
 * and then joins one of those: so a tenant's calls take turns, and sending more of them wins no
 * larger share. Small calls have their own lanes, and so, up to a point, has each user that a
 * tenant names. A call's choices enter the engine only as there is room, since each gets a copy of
 * its prompt and settings there. */
#ifndef ISB_APP_SERVER_LANES_H
#define ISB_APP_SERVER_LANES_H

#include "app/server/call.h"

typedef struct lanes {
    isb_engine *engine; /* NULL during a sleep, when there are no lanes */
    uint64_t max_queue;
    struct lane *first;
    uint64_t last_group;
} lanes;

/* Says whether the call was taken. If not, it has its refusal. */
bool enter_lane(lanes *all, call *asked);

/* Submits choices for the next step. */
void feed_engine(lanes *all);

/* Cancels what nobody waits for, and moves the calls that have left the engine to `done`. */
void sweep_lanes(lanes *all, letters *done);

/* Cancels every call. They leave the engine in its next step. */
void cancel_lanes(lanes *all);

bool any_call_started_over(const lanes *all);
size_t count_unsubmitted(const lanes *all);

#endif
