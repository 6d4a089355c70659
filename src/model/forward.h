/* Running a model: one engine's buffers, cache and runner, and the forward pass over them. */
#ifndef ISB_MODEL_FORWARD_H
#define ISB_MODEL_FORWARD_H

#include "model/model.h"

typedef struct isb_forward {
    const isb_model *model;
    const isb_backend *ops;
    isb_runner *runner;
    isb_runner_limits limits;

    /* Device memory. The buffers of a step lie in `workspace`, after the frequencies. */
    void *workspace;
    size_t workspace_bytes;
    float *frequencies;
    float *rotary_table;
    float *residual;
    void *mixer_input;
    void *inner; /* what a mixer or an MLP feeds its last product */
    void *scanned;
    void *normed;
    void *terms; /* what is about to join the residual */
    float *term_weights;
    float *router_logits;
    float *low_rank;           /* queries on their way */
    void *absorbed, *attended; /* each head's query and output, as wide as the latent's */
    float *exits, *chances;    /* with an exit gate; see isb_pass_end */
    float *logits;

    char *cache; /* [cache layer][page] */
    size_t cache_bytes;
    size_t layer_bytes;
    char *states; /* [slot][Mamba2 block] */
    int32_t n_slots;
} isb_forward;

/* Of `limits`, takes threads, max_rows and max_seqs, and works out the rest. */
isb_status isb_forward_init(isb_forward *forward, const isb_model *model, isb_runner_limits limits,
                            isb_error *err);
isb_status isb_forward_allocate_cache(isb_forward *forward, int32_t n_pages, isb_error *err);
isb_status isb_forward_allocate_slots(isb_forward *forward, int32_t n_slots, isb_error *err);
void isb_forward_release(isb_forward *forward);

/* Runs every block over the step. This and the next are in pass.c. */
isb_status isb_forward_step(isb_forward *forward, const isb_step *step, isb_error *err);

/* Fills `logits` for up to limits.max_logit_rows rows of the last step. */
void isb_forward_logits(isb_forward *forward, const int32_t *rows, int32_t n_rows);

void isb_forward_copy_slot(isb_forward *forward, int32_t to, int32_t from);
void isb_forward_copy_page(isb_forward *forward, int32_t to, int32_t from);

/* For a device that commits lazily: these give the memory back to the system. */
void isb_forward_discard_pages(isb_forward *forward, int32_t first_page);
void isb_forward_discard_slot(isb_forward *forward, int32_t slot);

/* Fills with NaN the buffers, and the pages and slots that the step is the first to write. */
void isb_forward_poison(isb_forward *forward, const isb_step *step);

#endif
