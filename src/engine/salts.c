#include "engine/salts.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

static int compare_salts(const void *left, const void *right)
{
    isb_string a = ((const isb_salt *)left)->bytes;
    isb_string b = ((const isb_salt *)right)->bytes;
    if (a.n_bytes != b.n_bytes)
        return a.n_bytes < b.n_bytes ? -1 : 1;
    return a.n_bytes ? memcmp(a.text, b.text, a.n_bytes) : 0;
}

isb_salt *isb_salts_hold(isb_salts *salts, isb_string bytes)
{
    isb_salt **known = tfind(&(isb_salt){.bytes = bytes}, &salts->tree, compare_salts);
    if (known) {
        (*known)->n_holders++;
        return *known;
    }
    isb_salt *salt = malloc(sizeof *salt + bytes.n_bytes);
    if (!salt)
        return NULL;
    *salt = (isb_salt){{(char *)(salt + 1), bytes.n_bytes}, ++salts->last_prefix, 1};
    if (bytes.n_bytes)
        memcpy(salt + 1, bytes.text, bytes.n_bytes);
    if (tsearch(salt, &salts->tree, compare_salts))
        return salt;
    free(salt);
    return NULL;
}

void isb_salts_drop(isb_salts *salts, isb_salt *salt)
{
    if (!salt || --salt->n_holders > 0)
        return;
    tdelete(salt, &salts->tree, compare_salts);
    free(salt);
}
