#include "support/quantised_case.h"

#include "base/blocks.h"

#include <math.h>
#include <stdlib.h>

isb_encoded_rows quantised_row(const product_case *c, int32_t row)
{
    const isb_matrix_shape *shape = &c->shape;
    bool is_mixed = shape->runs[0].n_rows > 0;
    isb_encoding encoding =
        is_mixed ? shape->runs[row >= shape->runs[0].n_rows].encoding : shape->encoding;
    return (isb_encoded_rows){encoding, 1,
                              (const float *)c->weights + (size_t)row * (size_t)shape->n_inputs};
}

/* Between 2^-10 and 2^-6, of either sign. */
static void write_factor(uint64_t *state, uint8_t *bytes)
{
    uint16_t half = (uint16_t)((random_bits(state) & 0x8FFFU) + 0x1400U);
    memcpy(bytes, &half, sizeof half);
}

/* A `filler` of -1 means random bytes. */
static void make_block(uint64_t *state, isb_encoding encoding, int filler, uint8_t *bytes)
{
    size_t n_bytes = isb_describe_encoding(encoding).block_bytes;
    for (size_t i = 0; i < n_bytes; i++)
        bytes[i] = (uint8_t)(filler < 0 ? random_bits(state) : (uint64_t)filler);
    if (encoding == ISB_ENCODING_MXFP4) {
        bytes[0] = (uint8_t)(random_below(state, 8) ? 120 + random_below(state, 8)
                                                    : random_below(state, 2));
        return;
    }
    if (encoding == ISB_ENCODING_NVFP4_128) {
        float factor = random_float(state, 0x1p-24F);
        memcpy(bytes, &factor, sizeof factor);
        return;
    }
    bool has_mins = isb_describe_blocks(encoding).has_mins;
    if (encoding == ISB_ENCODING_Q2_K || encoding == ISB_ENCODING_Q3_K ||
        encoding == ISB_ENCODING_Q6_K)
        bytes += n_bytes - (has_mins ? 4 : 2);
    write_factor(state, bytes);
    if (has_mins)
        write_factor(state, bytes + 2);
}

static void make_row(uint64_t *state, const product_case *c, int32_t row)
{
    static const int fillers[] = {-1, 0x00, -1, 0xFF, -1, 0x80, -1, 0x7F, -1, 0x77, -1};
    isb_encoded_rows to = quantised_row(c, row);
    isb_encoding_info info = isb_describe_encoding(to.encoding);
    for (size_t i = 0; i < (size_t)c->shape.n_inputs / info.block_values; i++) {
        if (isb_is_quantised(to.encoding))
            make_block(state, to.encoding, fillers[(size_t)row % ISB_COUNT(fillers)],
                       (uint8_t *)to.data + i * info.block_bytes);
        else
            isb_element_write(isb_plain_element(to.encoding), (void *)to.data, i,
                              random_float(state, 1));
    }
}

product_case quantised_make(product_spec spec, isb_encoding first, isb_encoding second)
{
    spec.element = ISB_F32; /* so that each row has room in any encoding */
    product_case c = product_make(spec);
    isb_matrix_shape *shape = &c.shape;
    shape->encoding = isb_is_quantised(first) ? first : second;
    if (first != second) {
        int32_t n_first = shape->gated ? spec.n_outputs : spec.n_outputs * 2 / 3;
        shape->runs[0] = (isb_row_run){n_first, first};
        shape->runs[1] = (isb_row_run){shape->n_rows - n_first, second};
    }
    uint64_t state = (uint64_t)first << 8 | second;
    for (int32_t row = 0; row < shape->n_rows; row++)
        make_row(&state, &c, row);
    static const float bounds[] = {1, 3, 0, 0x1p-110F, 1e-3F, 100, 1};
    for (int32_t i = 0; i < spec.n_rows * spec.n_inputs; i++) {
        int32_t row = i / spec.n_inputs;
        float bound = bounds[(size_t)(row + i % spec.n_inputs / 32) % ISB_COUNT(bounds)];
        c.inputs[i] = row % 5 == 1 ? bound : row % 5 == 3 ? -bound : random_float(&state, bound);
    }
    return c;
}

isb_matrix quantised_load(test_rig *rig, const product_case *c, void *data)
{
    isb_matrix matrix = {.shape = c->shape, .data = data};
    if (!data)
        matrix.data = rig_allocate(rig, rig->ops->matrix_bytes(rig->device, &c->shape));
    for (int32_t row = c->shape.n_rows; row-- > 0;)
        RIG_OK(rig->ops->matrix_write(rig->device, &matrix, row, quantised_row(c, row), &err));
    return matrix;
}
