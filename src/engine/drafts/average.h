/* A running average that starts from a guess, and in which old observations fade. */
#ifndef ISB_ENGINE_DRAFTS_AVERAGE_H
#define ISB_ENGINE_DRAFTS_AVERAGE_H

typedef struct isb_average {
    float sum, weight;
} isb_average;

static inline float isb_average_of(isb_average seen, float guess, float guess_weight)
{
    return (seen.sum + guess * guess_weight) / (seen.weight + guess_weight);
}

/* What it has seen so far keeps the part `kept` of its weight. */
static inline void isb_average_add(isb_average *seen, float kept, float sum, float weight)
{
    *seen = (isb_average){seen->sum * kept + sum, seen->weight * kept + weight};
}

#endif
