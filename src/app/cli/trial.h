/* For verify: running requests together, and comparing each with its run alone. */
#ifndef ISB_APP_CLI_TRIAL_H
#define ISB_APP_CLI_TRIAL_H

#include "requests/request.h"

enum {
    SCAN_CHUNK_TOKENS = 32 /* of the GPU's scan, counted from a sequence's start */
};

/* A request, and what it gave alone at every position. */
typedef struct probe {
    char name[80];
    parsed_request parsed;
    isb_request request;
    size_t n_tokens;
    int32_t *token_ids;
    int32_t *spoilt_ids; /* the same, but every third is another token */
    float *logprobs;     /* [n_tokens - 1], from position 1 */
    uint64_t *digests;   /* likewise */
} probe;

void release_probe(probe *subject);

typedef enum part {
    RECORDED,  /* its result becomes the probe's reference */
    COMPARED,  /* must equal the reference */
    SHORTENED, /* must equal its start */
    CANCELLED, /* likewise, and is cancelled as soon as it has a token */
    DOOMED,    /* is meant to fail */
} part;

typedef struct entrant {
    probe *subject;
    part role;
    isb_request request;
    uint64_t arrival_step;
    bool has_result;
} entrant;

typedef struct trial_outcome {
    uint64_t n_sequences, n_positions; /* that were compared */
    uint64_t n_cancelled, n_failed, n_late;
    uint64_t n_cached_tokens; /* that sequences found in the prefix cache when they first started */
    uint64_t n_chunk_crossings; /* decode steps that began a new chunk */
    uint64_t n_overtakings; /* sequences with a token before the one that came just before them */
    uint64_t n_mismatches;
    isb_error first_mismatch;
} trial_outcome;

/* Adds to `outcome`. Entrants stand in the order they arrive. A mismatch is not a failure. */
bool run_trial(isb_engine *engine, const char *title, entrant *entrants, size_t n_entrants,
               trial_outcome *outcome, isb_error *err);

#endif
