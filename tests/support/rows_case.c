#include "support/rows_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    SPARE_ROWS = 6, /* that a layout adds */
    GAP = 8
};

/* A GPU takes all but the last few. */
static const rows_spec specs[] = {
    {MATMUL, 192, 72, ISB_BF16, ISB_BF16, ISB_BF16, true},
    {MATMUL, 64, 259, ISB_BF16, ISB_F32, ISB_BF16, false},
    {MATMUL, 1088, 40, ISB_F16, ISB_F32, ISB_BF16, true},
    {MATMUL, 128, 8, ISB_F32, ISB_BF16, ISB_BF16, false},
    {RMS_NORM, 8, 8, ISB_BF16, .y_element = ISB_BF16},
    {RMS_NORM, 2120, 2120, ISB_BF16, .y_element = ISB_BF16},
    {LOG_SOFTMAX, 1, 1, ISB_F32, .y_element = ISB_F32},
    {LOG_SOFTMAX, 9001, 9001, ISB_F32, .y_element = ISB_F32},
    {LOG_SOFTMAX, 259, 259, ISB_BF16, .y_element = ISB_F32},
    {LOG_SOFTMAX, 1300, 1300, ISB_F16, .y_element = ISB_BF16},

    {MATMUL, 77, 45, ISB_F32, ISB_F32, ISB_F32, true},
    {MATMUL, 33, 19, ISB_BF16, ISB_F16, ISB_F32, false},
    {RMS_NORM, 77, 77, ISB_F32, .y_element = ISB_F32},
    {RMS_NORM, 300, 300, ISB_F16, .y_element = ISB_F32},
};

int rows_count_specs(void)
{
    return ISB_COUNT(specs) - (rig_is_cpu() ? 0 : 4);
}

rows_spec rows_spec_at(int index)
{
    return specs[index];
}

rows_case rows_make(ops_rig *on, rows_spec spec, int32_t n_rows)
{
    uint64_t state = (uint64_t)spec.n_inputs;
    size_t n_inputs = (size_t)spec.n_inputs;
    rows_case c = {spec, n_rows, .x = random_floats(&state, n_rows * n_inputs, 0, 8)};
    round_to_element(spec.x_element, c.x, n_rows * n_inputs);
    if (spec.kernel == RMS_NORM)
        c.weight = random_floats(&state, n_inputs, 1, 0.5F);
    if (spec.kernel != MATMUL)
        return c;

    c.weight = random_floats(&state, spec.n_outputs * n_inputs, 0, 0.5F / sqrtf((float)n_inputs));
    c.bias = spec.has_bias ? random_floats(&state, (size_t)spec.n_outputs, 0, 1) : NULL;
    isb_matmul_options options = {sizeof options,      spec.n_inputs, spec.n_outputs,
                                  n_rows + SPARE_ROWS, spec.dtype,    {c.weight, ISB_F32},
                                  {c.bias, ISB_F32}};
    RIG_OK(isb_matmul_create(on->ops, &options, &c.matmul, &err));
    return c;
}

void rows_free(rows_case *c)
{
    isb_matmul_destroy(c->matmul);
    free(c->x);
    free(c->weight);
    free(c->bias);
}

void rows_describe(const rows_case *c)
{
    static const char *const names[] = {"matmul", "RMSNorm", "log-softmax"};
    (void)fprintf(stderr, "%s from %d %s to %d %s, of %d rows\n", names[c->spec.kernel],
                  c->spec.n_inputs, element_name(c->spec.x_element), c->spec.n_outputs,
                  element_name(c->spec.y_element), c->n_rows);
}

/* The rows come in two halves: after two rows of padding, with two between them and two after. */
static int32_t place_row(rows_layout layout, int32_t n_rows, int32_t row)
{
    return layout == ROWS_PLAIN ? row : row + (row < n_rows / 2 ? 2 : 4);
}

static isb_batch make_batch(ops_rig *on, rows_layout layout, int32_t n_rows)
{
    isb_batch batch = {sizeof batch, n_rows + (layout == ROWS_PLAIN ? 0 : SPARE_ROWS), 4,
                       .stream = on->stream};
    int32_t half = n_rows / 2;
    if (layout == ROWS_PLAIN) {
        batch.n_seqs = 1;
        batch.cu_seqlens = ops_copy(on, (int32_t[]){0, n_rows}, 2 * sizeof(int32_t));
    } else if (layout == ROWS_RAGGED) {
        int32_t cu_seqlens[] = {2, 2 + half, 4 + half, 4 + half, 4 + n_rows};
        batch.cu_seqlens = ops_copy(on, cu_seqlens, sizeof cu_seqlens);
        batch.slots = ops_copy(on, (int32_t[]){3, -1, 1, 0}, 4 * sizeof(int32_t));
    } else {
        size_t n_bytes = (size_t)batch.n_tokens * sizeof(int32_t);
        int32_t *seq_idx = memset(host_array(n_bytes, 1), 0xFF, n_bytes);
        for (int32_t row = 0; row < n_rows; row++)
            seq_idx[place_row(layout, n_rows, row)] = row < half ? 3 : 1;
        batch.seq_idx = ops_copy(on, seq_idx, n_bytes);
        free(seq_idx);
    }
    return batch;
}

static void call_kernel(ops_rig *on, const rows_case *c, const isb_batch *batch, isb_rows x,
                        isb_rows y)
{
    int32_t width = c->spec.n_inputs;
    if (c->spec.kernel == MATMUL) {
        RIG_OK(isb_matmul_run(c->matmul, batch, x, y, &err));
    } else if (c->spec.kernel == RMS_NORM) {
        isb_rms_norm norm = {
            sizeof norm, width, ROWS_EPSILON, rig_copy(&on->rig, c->weight, (size_t)width), x, y};
        RIG_OK(isb_rms_norm_run(on->ops, batch, &norm, &err));
    } else {
        isb_log_softmax softmax = {sizeof softmax, width, x, y};
        RIG_OK(isb_log_softmax_run(on->ops, batch, &softmax, &err));
    }
}

float *rows_run(ops_rig *on, const rows_case *c, int32_t first_row, int32_t n_rows,
                rows_layout layout)
{
    const rows_spec *spec = &c->spec;
    size_t n_blocks = on->rig.n_blocks;
    isb_batch batch = make_batch(on, layout, n_rows);
    bool y_is_dense = layout != ROWS_RAGGED || (spec->kernel == MATMUL && !rig_is_cpu());
    isb_rows x = {NULL, spec->x_element, spec->n_inputs + (layout == ROWS_RAGGED ? GAP : 0)};
    isb_rows y = {NULL, spec->y_element, spec->n_outputs + (y_is_dense ? 0 : GAP)};
    size_t n_x = (size_t)(batch.n_tokens * x.stride);
    size_t n_y = (size_t)((batch.n_tokens + 1) * y.stride);
    float *values = host_nans(ISB_MAX(n_x, n_y));
    y.data = ops_copy_as(on, y.element, values, n_y);
    for (int32_t row = 0; row < n_rows; row++)
        memcpy(values + place_row(layout, n_rows, row) * x.stride,
               c->x + (ptrdiff_t)(first_row + row) * spec->n_inputs,
               (size_t)spec->n_inputs * sizeof(float));
    x.data = ops_copy_as(on, x.element, values, n_x);
    free(values);

    call_kernel(on, c, &batch, x, y);
    values = ops_read(on, y.element, y.data, n_y);
    rig_rewind(&on->rig, n_blocks);
    size_t row_bytes = (size_t)spec->n_outputs * sizeof(float);
    float *outputs = host_array((size_t)n_rows, row_bytes);
    for (int32_t row = 0; row < n_rows; row++) {
        float *placed = values + place_row(layout, n_rows, row) * y.stride;
        memcpy(outputs + (ptrdiff_t)row * spec->n_outputs, placed, row_bytes);
        memset(placed, 0, row_bytes);
    }
    for (int64_t i = 0; i < (int64_t)n_y; i++) {
        bool in_row = i % y.stride < spec->n_outputs && i / y.stride < batch.n_tokens;
        if (in_row ? isb_float_bits(values[i]) != 0 : !isnan(values[i])) {
            rows_describe(c);
            rig_give_up("layout %d: row %d, column %d, of padding or a gap, holds %g", layout,
                        (int)(i / y.stride), (int)(i % y.stride), values[i]);
        }
    }
    free(values);
    return outputs;
}
