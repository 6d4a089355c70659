/* Turns the rows of a step whose logits are wanted into tokens and log-probabilities. It takes a
 * few rows at a time, so that scoring a long text never holds all its logits. */
#ifndef ISB_ENGINE_READOUT_H
#define ISB_ENGINE_READOUT_H

#include "engine/sequence.h"
#include "model/forward.h"

typedef struct isb_readout {
    isb_forward *forward;
    int32_t n_rows;
    int32_t n_adjustments;
    isb_adjustment *adjustments;
    float *host_logits; /* one row, to hash */
    /* One entry per row. */
    isb_sequence **sequences;
    int32_t *positions;
    int32_t *step_rows;
    isb_sample_row *rows;
    uint64_t *digests;
    isb_token_value *chosen;
    isb_token_value *top;
} isb_readout;

isb_status isb_readout_init(isb_readout *readout, isb_forward *forward, isb_error *err);
void isb_readout_release(isb_readout *readout);

/* Hands each sequence its outcomes of the step just run, and waits for that step to end. */
isb_status isb_readout_step(isb_readout *readout, const isb_piece *pieces, int32_t n_pieces,
                            isb_error *err);

#endif
