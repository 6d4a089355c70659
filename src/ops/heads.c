#include "ops/heads.h"

#include "base/memory.h"

#include <inttypes.h>

/* In values. It keeps every offset in bytes far inside 64 bits. */
#define MAX_EXTENT (INT64_C(1) << 47)

typedef struct axis {
    const char *name;
    int64_t stride;
    int64_t count;
} axis;

/* Pages, tokens and heads may nest in any order, but no two heads may overlap. */
static isb_status check_nesting(const char *name, axis axes[3], int64_t width, isb_error *err)
{
    int64_t extent = width;
    for (int i = 0; i < 3; i++) {
        for (int later = i + 1; later < 3; later++) {
            if (axes[later].stride < axes[i].stride) {
                axis swapped = axes[i];
                axes[i] = axes[later];
                axes[later] = swapped;
            }
        }
        if (axes[i].count < 2)
            continue;
        if (axes[i].stride < extent)
            return isb_fail(err, ISB_INVALID,
                            "%s has a %s of %" PRId64 ", and must step over %" PRId64 " values",
                            name, axes[i].name, axes[i].stride, extent);
        if (axes[i].stride > (MAX_EXTENT - extent) / (axes[i].count - 1))
            return isb_fail(err, ISB_INVALID, "%s has a %s of %" PRId64 ", which no memory holds",
                            name, axes[i].name, axes[i].stride);
        extent += (axes[i].count - 1) * axes[i].stride;
    }
    return ISB_OK;
}

static isb_status check_stride(const isb_ops *ops, const char *name, axis along, isb_error *err)
{
    if (along.stride < 0 || along.stride > MAX_EXTENT)
        return isb_fail(err, ISB_INVALID, "%s has a %s of %" PRId64, name, along.name,
                        along.stride);
    if (!ops->device->on_host && along.stride % 8 != 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "on %s, the %s of %s must be a multiple of 8, not %" PRId64,
                        ops->device->id, along.name, name, along.stride);
    return ISB_OK;
}

static int64_t span_of(axis along)
{
    return along.count > MAX_EXTENT / ISB_MAX(along.stride, 1) ? MAX_EXTENT
                                                               : along.count * along.stride;
}

isb_status isb_check_heads(const isb_ops *ops, const char *name, isb_head_rows *rows,
                           isb_head_shape shape, isb_error *err)
{
    ISB_TRY(isb_check_element(name, shape.element, err));
    if (!ops->device->on_host && shape.element == ISB_F32)
        return isb_fail(err, ISB_UNSUPPORTED, "on %s, %s must be bf16 or f16", ops->device->id,
                        name);
    bool empty = shape.n_pages == 0 || shape.n_tokens == 0;
    ISB_TRY(isb_check_address(ops, name, rows->data, isb_element_bytes(shape.element),
                              empty ? ISB_OPTIONAL : 0, err));

    rows->head_stride = rows->head_stride ? rows->head_stride : shape.width;
    axis heads = {"head_stride", rows->head_stride, shape.n_heads};
    ISB_TRY(check_stride(ops, name, heads, err));
    rows->token_stride = rows->token_stride ? rows->token_stride : span_of(heads);
    axis tokens = {"token_stride", rows->token_stride, shape.n_tokens};
    ISB_TRY(check_stride(ops, name, tokens, err));
    if (!rows->page_stride)
        rows->page_stride = ISB_MAX(span_of(heads), span_of(tokens));
    axis pages = {"page_stride", rows->page_stride, shape.n_pages};
    ISB_TRY(check_stride(ops, name, pages, err));
    return check_nesting(name, (axis[]){heads, tokens, pages}, shape.width, err);
}
