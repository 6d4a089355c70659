#include <isobatch/isobatch.h>

const char *isb_version(void)
{
    return ISB_VERSION;
}

/* Raise it with any change to the digests that the tests hold: see docs/numerics.md. */
int32_t isb_numerics_version(void)
{
    return 2;
}
