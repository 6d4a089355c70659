/* JSON's decimal point, whatever locale the host program has set. */
#ifndef ISB_JSON_NUMBERS_H
#define ISB_JSON_NUMBERS_H

#include <locale.h>

/* Switches this thread to the C locale, and gives what to pass to isb_leave_c_locale. Asking for
 * that locale allocates nothing, so it cannot fail. */
static inline locale_t isb_enter_c_locale(void)
{
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static inline void isb_leave_c_locale(locale_t earlier)
{
    freelocale(uselocale(earlier));
}

#endif
