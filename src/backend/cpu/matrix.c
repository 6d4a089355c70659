/* Moving rows into and out of the layouts of layout.h and panels.h. */
#include "backend/cpu/device.h"
#include "backend/cpu/system.h"
#include "base/random.h"

#include <assert.h>

/* Enough to be worth a thread. */
#define RANDOM_WEIGHTS_PER_TASK ((size_t)1 << 18)

enum {
    PIECE_ALIGNMENT_BYTES = 256 /* as weights are aligned, so a stack has no gaps */
};

typedef struct packed_row {
    isb_packing packing;
    char *start; /* of input 0 */
} packed_row;

/* Its place among the outputs of all the strips. */
static size_t place_row(const isb_matrix_shape *shape, int32_t row)
{
    size_t output = (size_t)row;
    if (!shape->gated)
        return output;
    size_t n_gates = (size_t)shape->n_rows / 2;
    size_t gate = output % n_gates;
    return gate / ISB_LANES * ISB_STRIP + output / n_gates * ISB_LANES + gate % ISB_LANES;
}

static packed_row locate_row(const isb_device *device, const isb_matrix *matrix, int32_t row)
{
    const isb_matrix_shape *shape = &matrix->shape;
    size_t output = place_row(shape, row);
    isb_packing packing = isb_cpu_matrix_packing(device, shape);
    size_t strip_bytes = (size_t)isb_count_blocks(shape->n_inputs) * isb_block_bytes(packing);
    size_t offset =
        output / ISB_STRIP * strip_bytes + isb_output_index(packing, output % ISB_STRIP) *
                                               isb_element_bytes(isb_packing_element(packing));
    return (packed_row){packing, (char *)matrix->data + offset};
}

typedef struct panel_row {
    isb_encoding encoding;
    char *panel;
    size_t lane;
} panel_row;

static panel_row locate_in_panels(const isb_matrix *piece, int32_t row)
{
    isb_strip_layout strip = isb_lay_out_strip(&piece->shape);
    size_t output = place_row(&piece->shape, row);
    size_t half = output / ISB_LANES % 2;
    return (panel_row){strip.encodings[half],
                       (char *)piece->data + output / ISB_STRIP * strip.end +
                           half * strip.second_panel,
                       output % ISB_LANES};
}

static size_t piece_bytes(const isb_device *device, const isb_matrix_shape *shape)
{
    size_t n_strips = (size_t)isb_count_strips(shape);
    if (isb_cpu_has_panels(device, shape))
        return ISB_ROUND_UP(n_strips * isb_lay_out_strip(shape).end, PIECE_ALIGNMENT_BYTES);
    return n_strips * (size_t)isb_count_blocks(shape->n_inputs) *
           isb_block_bytes(isb_cpu_matrix_packing(device, shape));
}

static int32_t cut_shape(const isb_device *device, const isb_matrix_shape *shape,
                         isb_matrix_shape pieces[ISB_MAX_PARTS])
{
    if (!device->keeps_blocks || shape->gated || shape->runs[0].n_rows == 0) {
        pieces[0] = *shape;
        return 1;
    }
    int32_t count = 0;
    for (; count < ISB_MAX_PARTS && shape->runs[count].n_rows > 0; count++) {
        isb_row_run run = shape->runs[count];
        pieces[count] = (isb_matrix_shape){run.n_rows, shape->n_inputs, .encoding = run.encoding};
    }
    return count;
}

int32_t isb_cpu_cut_matrix(const isb_device *device, const isb_matrix *matrix,
                           isb_matrix pieces[ISB_MAX_PARTS])
{
    isb_matrix_shape shapes[ISB_MAX_PARTS];
    int32_t count = cut_shape(device, &matrix->shape, shapes);
    pieces[0] = (isb_matrix){.shape = shapes[0], .data = matrix->data};
    for (int32_t i = 1; i < count; i++)
        pieces[i] =
            (isb_matrix){.shape = shapes[i],
                         .data = (char *)pieces[i - 1].data + piece_bytes(device, &shapes[i - 1])};
    return count;
}

/* Changes `row` to count from the start of its piece. */
static isb_matrix find_piece(const isb_device *device, const isb_matrix *matrix, int32_t *row)
{
    isb_matrix pieces[ISB_MAX_PARTS];
    const isb_matrix *last = pieces + isb_cpu_cut_matrix(device, matrix, pieces) - 1;
    const isb_matrix *piece = pieces;
    for (; piece < last && *row >= piece->shape.n_rows; piece++)
        *row -= piece->shape.n_rows;
    return *piece;
}

size_t isb_cpu_matrix_bytes(const isb_device *device, const isb_matrix_shape *shape)
{
    isb_matrix_shape pieces[ISB_MAX_PARTS];
    size_t n_bytes = 0;
    for (int32_t i = cut_shape(device, shape, pieces); i-- > 0;)
        n_bytes += piece_bytes(device, &pieces[i]);
    return n_bytes;
}

/* `values` are one block's 32, already of the packing's element, and perhaps not aligned. */
static void write_block(const packed_row *row, size_t block, const char *values)
{
    char *to = row->start + block * isb_block_bytes(row->packing);
    switch (row->packing) {
    case ISB_PACK_BF16_PAIRS:
        for (size_t k = 0; k < ISB_BLOCK; k += 2)
            memcpy(to + 2 * isb_input_index(ISB_PACK_BF16_PAIRS, k), values + 2 * k, 4);
        break;
    case ISB_PACK_BF16_SKIPS:
#pragma GCC unroll 32
        for (size_t k = 0; k < ISB_BLOCK; k++)
            memcpy(to + 2 * isb_input_index(ISB_PACK_BF16_SKIPS, k), values + 2 * k, 2);
        break;
    case ISB_PACK_F16:
        for (size_t k = 0; k < ISB_BLOCK; k++)
            memcpy(to + 2 * isb_input_index(ISB_PACK_F16, k), values + 2 * k, 2);
        break;
    case ISB_PACK_F32:
        for (size_t k = 0; k < ISB_BLOCK; k++)
            memcpy(to + 4 * isb_input_index(ISB_PACK_F32, k), values + 4 * k, 4);
        break;
    }
}

typedef union block_values {
    uint16_t narrow[ISB_BLOCK];
    float wide[ISB_BLOCK];
} block_values;

/* For a block that is cut short or must change its element. */
static void convert_block(const packed_row *row, size_t block, isb_element element,
                          const char *values, size_t n_values)
{
    block_values given = {.wide = {0}};
    memcpy(&given, values, n_values * isb_element_bytes(element));
    block_values held = given;
    isb_element held_element = isb_packing_element(row->packing);
    if (held_element != element) {
        for (size_t k = 0; k < ISB_BLOCK; k++) {
            float value = isb_element_read(element, &given, k);
            if (held_element == ISB_F32)
                held.wide[k] = value;
            else
                held.narrow[k] = isb_bf16_round(value);
        }
    }
    write_block(row, block, (const char *)&held);
}

typedef uint32_t four_pairs __attribute__((vector_size(16), aligned(1), may_alias));

/* A 4 by 4 transpose of pairs: row i of `from` becomes lane i of four cache lines. */
static void turn_pairs(char *to, const char *from, size_t row_bytes)
{
    four_pairs rows[4];
    for (size_t i = 0; i < 4; i++)
        rows[i] = *(const four_pairs *)(from + i * row_bytes);
    for (int round = 0; round < 2; round++) {
        four_pairs a = rows[0];
        four_pairs b = rows[1];
        four_pairs c = rows[2];
        four_pairs d = rows[3];
        rows[0] = (four_pairs){a[0], c[0], a[1], c[1]};
        rows[1] = (four_pairs){a[2], c[2], a[3], c[3]};
        rows[2] = (four_pairs){b[0], d[0], b[1], d[1]};
        rows[3] = (four_pairs){b[2], d[2], b[3], d[3]};
    }
    for (size_t i = 0; i < 4; i++)
        *(four_pairs *)(to + i * ISB_LINE_BYTES) = rows[i];
}

/* The usual case, quickly: the whole blocks of 16 rows of bf16 that fill a half of a strip. Returns
 * how many inputs it wrote, which is none in any other case. */
static size_t write_half_strip(const packed_row *to, int32_t n_rows, isb_element element,
                               const char *rows, size_t n_inputs)
{
    if (n_rows < ISB_LANES || element != ISB_BF16 || to->packing != ISB_PACK_BF16_PAIRS)
        return 0;
    for (ptrdiff_t lane = 1; lane < ISB_LANES; lane++)
        if (to[lane].start != to->start + 4 * lane)
            return 0;
    size_t n_whole = n_inputs / ISB_BLOCK * ISB_BLOCK;
    /* A line is read whole, since rows often lie so far apart that they evict each other. */
    for (size_t block = 0; block < n_whole; block += ISB_BLOCK) {
        char *lines = to->start + 2 * isb_input_index(ISB_PACK_BF16_PAIRS, block);
        for (size_t lane = 0; lane < ISB_LANES; lane += 4)
            for (size_t k = 0; k < ISB_BLOCK; k += 8)
                turn_pairs(lines + k / 2 * ISB_LINE_BYTES + 4 * lane,
                           rows + 2 * (lane * n_inputs + block + k), 2 * n_inputs);
    }
    return n_whole;
}

static void write_plain(const isb_device *device, const isb_matrix *matrix, int32_t first_row,
                        isb_encoded_rows rows)
{
    isb_element element = isb_plain_element(rows.encoding);
    size_t n_inputs = (size_t)matrix->shape.n_inputs;
    size_t row_bytes = isb_encoded_bytes(rows.encoding, n_inputs);
    size_t block_bytes = isb_encoded_bytes(rows.encoding, ISB_BLOCK);
    /* Rows that share cache lines are written together, a block at a time. */
    for (int32_t done = 0; done < rows.n_rows; done += ISB_LANES) {
        int32_t n_together = ISB_MIN(rows.n_rows - done, ISB_LANES);
        packed_row to[ISB_LANES];
        for (int32_t i = 0; i < n_together; i++)
            to[i] = locate_row(device, matrix, first_row + done + i);
        const char *from = (const char *)rows.data + (size_t)done * row_bytes;
        for (size_t k = write_half_strip(to, n_together, element, from, n_inputs); k < n_inputs;
             k += ISB_BLOCK) {
            size_t n_values = ISB_MIN(n_inputs - k, ISB_BLOCK);
            for (int32_t i = 0; i < n_together; i++) {
                const char *values = from + (size_t)i * row_bytes + k / ISB_BLOCK * block_bytes;
                if (n_values == ISB_BLOCK && element == isb_packing_element(to[i].packing))
                    write_block(&to[i], k / ISB_BLOCK, values);
                else
                    convert_block(&to[i], k / ISB_BLOCK, element, values, n_values);
            }
        }
    }
}

isb_status isb_cpu_matrix_write(const isb_device *device, const isb_matrix *matrix,
                                int32_t first_row, isb_encoded_rows rows, isb_error *err)
{
    (void)err;
    isb_matrix piece = find_piece(device, matrix, &first_row);
    if (!isb_cpu_has_panels(device, &piece.shape)) {
        write_plain(device, &piece, first_row, rows);
        return ISB_OK;
    }
    size_t row_bytes = isb_encoded_bytes(rows.encoding, (size_t)piece.shape.n_inputs);
    for (int32_t row = 0; row < rows.n_rows; row++) {
        panel_row to = locate_in_panels(&piece, first_row + row);
        assert(to.encoding == rows.encoding);
        isb_panel_write(to.encoding, to.panel, to.lane,
                        (const char *)rows.data + (size_t)row * row_bytes, piece.shape.n_inputs);
    }
    return ISB_OK;
}

typedef struct random_job {
    const isb_device *device;
    const isb_matrix *matrix;
    uint64_t seed;
    float bound;
    int32_t n_tasks;
} random_job;

static void randomize_rows(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const random_job *job = context;
    const isb_matrix_shape *shape = &job->matrix->shape;
    size_t n_inputs = (size_t)shape->n_inputs;
    int32_t end = isb_share_start(shape->n_rows, job->n_tasks, task + 1);
    for (int32_t row = isb_share_start(shape->n_rows, job->n_tasks, task); row < end; row++) {
        packed_row to = locate_row(job->device, job->matrix, row);
        for (size_t k = 0; k < n_inputs; k += ISB_BLOCK) {
            uint16_t values[ISB_BLOCK] = {0};
            for (size_t i = 0; i < ISB_MIN(n_inputs - k, ISB_BLOCK); i++) {
                float value = isb_random_weight(job->seed, row * n_inputs + k + i, job->bound);
                values[i] = (uint16_t)(isb_float_bits(value) >> 16);
            }
            write_block(&to, k / ISB_BLOCK, (const char *)values);
        }
    }
}

isb_status isb_cpu_matrix_randomize(const isb_device *device, const isb_matrix *matrix,
                                    uint64_t seed, float bound, isb_error *err)
{
    size_t n_weights = (size_t)matrix->shape.n_rows * (size_t)matrix->shape.n_inputs;
    size_t n_cores = (size_t)isb_system_cores("");
    int32_t n_tasks = (int32_t)ISB_MIN(n_weights / RANDOM_WEIGHTS_PER_TASK + 1, n_cores);
    isb_pool *pool;
    ISB_TRY(isb_pool_create(n_tasks, &pool, err));
    isb_pool_run(pool, randomize_rows, &(random_job){device, matrix, seed, bound, n_tasks},
                 n_tasks);
    isb_pool_destroy(pool);
    return ISB_OK;
}

void isb_cpu_matrix_read(const isb_device *device, const isb_matrix *matrix, int32_t row,
                         float *values)
{
    isb_matrix piece = find_piece(device, matrix, &row);
    if (isb_cpu_has_panels(device, &piece.shape)) {
        panel_row held = locate_in_panels(&piece, row);
        isb_panel_read(held.encoding, held.panel, held.lane, values, piece.shape.n_inputs);
        return;
    }
    packed_row from = locate_row(device, &piece, row);
    isb_element element = isb_packing_element(from.packing);
    for (size_t k = 0; k < (size_t)matrix->shape.n_inputs; k++)
        values[k] = isb_element_read(element, from.start, isb_input_index(from.packing, k));
}
