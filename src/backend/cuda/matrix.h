/* How a GPU holds a matrix, and which kernels multiply by it. */
#ifndef ISB_BACKEND_CUDA_MATRIX_H
#define ISB_BACKEND_CUDA_MATRIX_H

#include "backend/cuda/kernels.h"

size_t isb_cuda_matrix_bytes(const isb_device *device, const isb_matrix_shape *shape);

/* The piece that holds a row, as kernels take it: with one encoding, which is BF16 or that of its
 * slabs. Changes `row` to count from the piece's start. */
isb_matrix isb_cuda_find_piece(const isb_matrix *matrix, int32_t *row);

/* The same for a matrix that is one piece. */
isb_matrix isb_cuda_only_piece(const isb_matrix *matrix);

cudaError_t isb_launch_product(const isb_queue *queue, const isb_product *product);
cudaError_t isb_launch_groups(const isb_queue *queue, const isb_grouped_product *product);

#endif
