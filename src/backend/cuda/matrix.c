#include "backend/cuda/matrix.h"

#include "backend/cuda/device.h"
#include "base/memory.h"

enum {
    PIECE_ALIGNMENT_BYTES = 256, /* as weights are aligned, so a stack has no gaps */
    STORED_OUTPUTS = 8,          /* 16 bytes: a piece's outputs must begin at a multiple */
};

static size_t count_piece_bytes(const isb_matrix_shape *shape)
{
    if (isb_is_quantised(shape->encoding))
        return ISB_ROUND_UP(isb_count_slab_bytes(shape), PIECE_ALIGNMENT_BYTES);
    return ISB_ROUND_UP((size_t)shape->n_rows, ISB_PANEL_ROWS) *
           isb_encoded_bytes(ISB_ENCODING_BF16, (size_t)shape->n_inputs);
}

/* Each run of rows is a piece. Runs that cannot have a product of their own are widened to bf16. */
static int32_t cut_shape(const isb_matrix_shape *shape, isb_matrix_shape pieces[ISB_MAX_PARTS])
{
    int32_t n_runs = 0;
    bool parts = !shape->gated;
    for (; n_runs < ISB_MAX_PARTS && shape->runs[n_runs].n_rows > 0; n_runs++) {
        isb_row_run run = shape->runs[n_runs];
        parts &= run.n_rows % STORED_OUTPUTS == 0;
        pieces[n_runs] = (isb_matrix_shape){
            run.n_rows, shape->n_inputs,
            .encoding = isb_is_quantised(run.encoding) ? run.encoding : ISB_ENCODING_BF16};
    }
    if (n_runs > 0 && parts)
        return n_runs;
    bool keeps = n_runs == 0 && isb_is_quantised(shape->encoding);
    isb_encoding held = shape->is_fp8 ? ISB_ENCODING_FP8_128
                        : keeps       ? shape->encoding
                                      : ISB_ENCODING_BF16;
    pieces[0] = (isb_matrix_shape){shape->n_rows, shape->n_inputs, held, .gated = shape->gated};
    return 1;
}

size_t isb_cuda_matrix_bytes(const isb_device *device, const isb_matrix_shape *shape)
{
    (void)device;
    isb_matrix_shape pieces[ISB_MAX_PARTS];
    size_t n_bytes = 0;
    for (int32_t i = cut_shape(shape, pieces); i-- > 0;)
        n_bytes += count_piece_bytes(&pieces[i]);
    return n_bytes;
}

isb_matrix isb_cuda_find_piece(const isb_matrix *matrix, int32_t *row)
{
    isb_matrix_shape pieces[ISB_MAX_PARTS];
    const isb_matrix_shape *last = pieces + cut_shape(&matrix->shape, pieces) - 1;
    const isb_matrix_shape *piece = pieces;
    char *data = matrix->data;
    for (; piece < last && *row >= piece->n_rows; piece++) {
        *row -= piece->n_rows;
        data += count_piece_bytes(piece);
    }
    return (isb_matrix){.shape = *piece, .data = data};
}

isb_matrix isb_cuda_only_piece(const isb_matrix *matrix)
{
    return isb_cuda_find_piece(matrix, &(int32_t){0});
}

static cudaError_t launch_slabs(const isb_queue *queue, isb_slab_product product)
{
    product.matrix_bytes = (int64_t)count_piece_bytes(&product.groups.first_matrix.shape);
    return queue->hopper ? isb_launch_hopper_slabs(queue, &product)
                         : isb_launch_portable_slabs(queue, &product);
}

static cudaError_t launch_piece(const isb_queue *queue, const isb_product *product)
{
    if (queue->hopper && product->n_rows <= ISB_RELAY_ROWS)
        return isb_launch_relay(queue, product);
    if (!isb_is_quantised(product->matrix.shape.encoding))
        return queue->hopper ? isb_launch_hopper_product(queue, product)
                             : isb_launch_portable_product(queue, product);
    isb_grouped_projection projection = {
        .input = {(void *)product->input, product->input_stride, 0},
        .output = {product->output, product->output_stride, 0},
        .n_places = 1,
        .n_matrices = 1,
        .activation = product->epilogue.activation,
    };
    return launch_slabs(queue,
                        (isb_slab_product){
                            .groups = {projection, product->matrix, .n_rows = product->n_rows},
                            .bias = product->bias,
                            .store = product->epilogue.store,
                            .is_dense = true,
                        });
}

cudaError_t isb_launch_product(const isb_queue *queue, const isb_product *product)
{
    size_t output_bytes = product->epilogue.store == ISB_STORE ? sizeof(uint16_t) : sizeof(float);
    cudaError_t error = cudaSuccess;
    isb_product piece = *product;
    for (int32_t row = 0; row < product->matrix.shape.n_rows; row += piece.matrix.shape.n_rows) {
        piece.matrix = isb_cuda_find_piece(&product->matrix, &(int32_t){row});
        piece.bias = product->bias ? product->bias + row : NULL;
        piece.output = (char *)product->output + (size_t)row * output_bytes;
        ISB_CUDA_THEN(error, launch_piece(queue, &piece));
    }
    return error;
}

static cudaError_t launch_alike(const isb_queue *queue, const isb_grouped_product *product)
{
    if (isb_is_quantised(product->first_matrix.shape.encoding))
        return launch_slabs(queue, (isb_slab_product){.groups = *product, .store = ISB_STORE});
    return queue->hopper ? isb_launch_hopper_groups(queue, product)
                         : isb_launch_portable_groups(queue, product);
}

/* Makes a later matrix of the stack its first. */
static void skip_matrices(isb_grouped_product *product, int32_t count)
{
    isb_grouped_projection *projection = &product->projection;
    if (projection->routes) {
        product->routes.counts += (ptrdiff_t)count * ISB_COUNT_STRIDE;
        product->routes.members += (ptrdiff_t)count * product->routes.max_rows;
        return;
    }
    projection->input.data =
        (uint16_t *)projection->input.data + count * projection->input.place_stride;
    projection->output.data =
        (uint16_t *)projection->output.data + count * projection->output.place_stride;
}

cudaError_t isb_launch_groups(const isb_queue *queue, const isb_grouped_product *product)
{
    cudaError_t error = cudaSuccess;
    isb_grouped_product alike = *product;
    int32_t n_left = product->projection.n_matrices;
    for (const isb_matrix *first = &product->first_matrix; first && n_left > 0;
         first = first->next_unlike) {
        int32_t count = first->next_unlike ? ISB_MIN(first->n_alike, n_left) : n_left;
        alike.first_matrix = isb_cuda_only_piece(first);
        alike.projection.n_matrices = count;
        alike.projection.n_places = ISB_MIN(product->projection.n_places, count);
        ISB_CUDA_THEN(error, launch_alike(queue, &alike));
        skip_matrices(&alike, count);
        alike.follows_routing = false;
        n_left -= count;
    }
    return error;
}
