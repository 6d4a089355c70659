/* How the stepper follows a trainer's orders, one at a time and between steps.
 *
 * A call is in the lanes under one set of weights only. Those that arrive during a pause, a sleep
 * or an order are held back, and those that a pause kept are taken out when the weights change. */
#ifndef ISB_APP_SERVER_CONTROL_H
#define ISB_APP_SERVER_CONTROL_H

#include "app/server/workers.h"

/* Carries out the orders that need not wait for calls to end. */
void follow_orders(workers *team, letters *outgoing);

/* Moves the held calls into the lanes if they may run, and lets go of those that never will. */
void admit_held(workers *team, letters *outgoing);

#endif
