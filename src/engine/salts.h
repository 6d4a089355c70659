/* Cache salts. Each distinct one starts a tree of prefixes of its own, so requests with different
 * salts can share neither pages nor snapshots. Salts are compared byte for byte. */
#ifndef ISB_ENGINE_SALTS_H
#define ISB_ENGINE_SALTS_H

#include "base/error.h"

/* Names a salt and the tokens from a sequence's start to the end of a remembered page. Never
 * reused. */
typedef uint64_t isb_prefix;
#define ISB_EMPTY_PREFIX 0

typedef struct isb_salt {
    isb_string bytes;
    isb_prefix root;  /* the prefix before a sequence's first page */
    size_t n_holders; /* sequences and remembered pages */
} isb_salt;

typedef struct isb_salts {
    void *tree;
    isb_prefix last_prefix;
} isb_salts;

/* The salt with these bytes, held once more. NULL only when memory runs out. */
isb_salt *isb_salts_hold(isb_salts *salts, isb_string bytes);
/* Accepts NULL. */
void isb_salts_drop(isb_salts *salts, isb_salt *salt);

#endif
