#include "text/jinja/context.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    BLOCK_BYTES = 32 << 10
};

typedef struct isb_jinja_block {
    struct isb_jinja_block *next;
    size_t n_used, n_bytes;
    alignas(max_align_t) char bytes[];
} block;

void isb_jinja_release(isb_jinja *jinja)
{
    while (jinja->blocks) {
        block *next = jinja->blocks->next;
        free(jinja->blocks);
        jinja->blocks = next;
    }
}

void *isb_jinja_allocate(isb_jinja *jinja, size_t n_bytes)
{
    if (jinja->status != ISB_OK)
        return NULL;
    n_bytes = ISB_ROUND_UP(n_bytes, alignof(max_align_t));
    block *current = jinja->blocks;
    if (!current || n_bytes > current->n_bytes - current->n_used) {
        size_t block_bytes = ISB_MAX(n_bytes, (size_t)BLOCK_BYTES);
        jinja->memory_bytes += block_bytes;
        if (jinja->memory_bytes > ISB_JINJA_MAX_MEMORY_BYTES) {
            isb_jinja_fail(jinja, ISB_INVALID, "needs more than %d MiB of memory",
                           ISB_JINJA_MAX_MEMORY_BYTES >> 20);
            return NULL;
        }
        current = calloc(1, sizeof *current + block_bytes);
        if (!current) {
            isb_jinja_fail(jinja, ISB_NO_MEMORY, "out of memory");
            return NULL;
        }
        current->next = jinja->blocks;
        current->n_bytes = block_bytes;
        jinja->blocks = current;
    }
    current->n_used += n_bytes;
    return current->bytes + current->n_used - n_bytes;
}

void isb_jinja_fail(isb_jinja *jinja, isb_status status, const char *format, ...)
{
    if (jinja->status != ISB_OK)
        return;
    jinja->status = status;
    char cause[sizeof jinja->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    isb_error_set(jinja->err, status, "%s", cause);
    if (jinja->line)
        isb_error_prefix(jinja->err, "line %d", jinja->line);
}

bool isb_jinja_spend(isb_jinja *jinja, size_t n_steps)
{
    jinja->n_steps += n_steps;
    if (jinja->n_steps > ISB_JINJA_MAX_STEPS)
        isb_jinja_fail(jinja, ISB_INVALID, "takes more than %d steps", ISB_JINJA_MAX_STEPS);
    return jinja->status == ISB_OK;
}

bool isb_jinja_enter(isb_jinja *jinja)
{
    if (jinja->depth == ISB_JINJA_MAX_DEPTH)
        isb_jinja_fail(jinja, ISB_INVALID, "nested more than %d deep", ISB_JINJA_MAX_DEPTH);
    if (!isb_jinja_spend(jinja, 1))
        return false;
    jinja->depth++;
    return true;
}

void isb_jinja_leave(isb_jinja *jinja)
{
    jinja->depth--;
}
