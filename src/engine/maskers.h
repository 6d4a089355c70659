/* Threads that make the masks of a step's constrained sequences while the model runs. */
#ifndef ISB_ENGINE_MASKERS_H
#define ISB_ENGINE_MASKERS_H

#include "engine/guide.h"

typedef struct isb_maskers isb_maskers;

/* The threads start when they are first needed. NULL if memory runs out. */
isb_maskers *isb_maskers_create(int32_t max_masks);
void isb_maskers_destroy(isb_maskers *maskers);

/* Add the masks, start, and then touch none of their guides until they are finished. */
void isb_maskers_add(isb_maskers *maskers, isb_guide *guide, isb_token_list completion);
void isb_maskers_start(isb_maskers *maskers);

/* The caller makes those that no thread has begun. */
void isb_maskers_finish(isb_maskers *maskers);

#endif
