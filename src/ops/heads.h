/* The checks on buffers of heads. */
#ifndef ISB_OPS_HEADS_H
#define ISB_OPS_HEADS_H

#include "ops/context.h"

#define ISB_MAX_OPS_HEAD_WIDTH (1 << 15)
#define ISB_MAX_PAGE_TOKENS (1 << 30)

typedef struct isb_head_shape {
    isb_element element;
    int32_t n_pages;  /* 1, if it is not paged */
    int32_t n_tokens; /* in each page */
    int32_t n_heads;
    int32_t width;
} isb_head_shape;

/* A buffer that is not paged, or else `n_rows` pages. */
static inline isb_head_shape isb_shape_heads(isb_element element, int32_t n_rows,
                                             int32_t page_tokens, int32_t n_heads, int32_t width)
{
    return (isb_head_shape){element, page_tokens ? n_rows : 1, page_tokens ? page_tokens : n_rows,
                            n_heads, width};
}

/* Fills in the strides. */
isb_status isb_check_heads(const isb_ops *ops, const char *name, isb_head_rows *rows,
                           isb_head_shape shape, isb_error *err);

#endif
