/* Choosing the device and the dtype that a network runs in. */
#ifndef ISB_MODEL_PLACEMENT_H
#define ISB_MODEL_PLACEMENT_H

#include "model/network.h"

/* Sentences for the user about choices made for them. */
typedef struct isb_notice {
    char text[1024];
} isb_notice;

ISB_PRINTF(2) void isb_notice_add(isb_notice *notice, const char *format, ...);

/* Opens a device that can run and hold the network. */
isb_status isb_place_network(const isb_network *network, const isb_model_options *options,
                             isb_device **out, isb_notice *notice, isb_error *err);

#endif
