#include "app/server/budget.h"

bool can_hold(const budget *all, uint64_t tenant, size_t n_more_bytes)
{
    size_t n_held = all->n_bytes + n_more_bytes;
    if (n_held <= all->max_bytes / 2)
        return true;
    size_t n_own = n_more_bytes;
    for (const holding *one = LIST_FIRST(&all->holdings); one; one = LIST_NEXT(one, link))
        n_own += one->tenant == tenant ? one->n_bytes : 0;
    return n_held + n_own <= all->max_bytes;
}

void hold(budget *all, holding *one, uint64_t tenant, size_t n_bytes)
{
    if (one->n_bytes == 0 && n_bytes > 0)
        LIST_INSERT_HEAD(&all->holdings, one, link);
    else if (one->n_bytes > 0 && n_bytes == 0)
        LIST_REMOVE(one, link);
    all->n_bytes = all->n_bytes - one->n_bytes + n_bytes;
    one->tenant = tenant;
    one->n_bytes = n_bytes;
}
