/* A family declares the weights it needs; they are then checked and loaded together. */
#ifndef ISB_MODEL_WEIGHTS_WEIGHTS_H
#define ISB_MODEL_WEIGHTS_WEIGHTS_H

#include "backend/backend.h"
#include "formats/spelling.h"
#include "model/config.h"
#include "model/weights/host_buffer.h"
#include "model/weights/rounding.h"

typedef enum isb_weight_kind {
    ISB_MATRIX,
    ISB_GATED_MATRIX,
    ISB_ROUTER, /* a matrix that is never quantised at load */
    /* The rest are held as dense fp32. */
    ISB_GAINS,
    ISB_OFFSET_GAINS, /* stored less 1 */
    ISB_BIASES,
    ISB_TAPS, /* a convolution's: [rows][1][n_inputs] */
    ISB_GATE, /* a matrix of one row */
    /* Named without a suffix. The first three are Mamba2's, one a head. */
    ISB_DECAYS, /* stored as log(-a) */
    ISB_SKIPS,
    ISB_STEP_BIASES,
    ISB_SCORE_BIASES,
    ISB_FACTORS,
    ISB_BIAS_ROWS, /* [rows][n_inputs]: each expert's */
} isb_weight_kind;

/* A tensor of the checkpoint, under a prefix and before ".weight" or ".bias". */
typedef struct isb_part {
    const char *name;
    int32_t n_rows;
} isb_part;

/* Where a matrix's part lies in a larger tensor. */
typedef struct isb_cut {
    int32_t n_rows, n_columns; /* of the tensor; 0: the part is all of it */
    int32_t first_row, first_column;
    bool transposed;   /* the tensor's rows are the matrix's inputs */
    int32_t part_rows; /* each part begins this many rows after the one before it */
} isb_cut;

/* One or more tensors, stacked by rows. Weights lie in memory in the order of their declaring. */
typedef struct isb_weight {
    struct isb_weight *next;
    isb_weight_kind kind;
    isb_matrix matrix;     /* of a vector, only the sizes and the address */
    bool joins_stack;      /* it follows the one before it in memory */
    bool is_quantised;     /* some part is */
    isb_rounding rounding; /* of its values, as they load or are updated */
    isb_cut cut;
    int32_t n_parts;
    struct {
        char name[96];
        int32_t n_rows;
        isb_encoding encoding;
        bool is_fp8;      /* see isb_tensor_is_fp8 */
        uint64_t hash[2]; /* of the tensor that it was last read from */
        bool is_missing;  /* discarded, and not given since */
    } parts[ISB_MAX_PARTS];
} isb_weight;

typedef struct isb_weights {
    isb_weight *first, *last;
    int32_t count;
    uint64_t n_parameters;
    char skipped[32]; /* the start of the names of tensors that inference has no use for */
    /* 0, or from this block on, files may hold weights for keys and values that nothing uses. */
    int32_t first_borrower;
    isb_tensor_spelling spelling;
    const isb_device *device; /* the rest is set by loading */
    void *memory;             /* NULL while they are parked or discarded */
    isb_host_buffer parked;   /* their copy on the host, which is stale while there is `memory` */
    int32_t n_missing;        /* parts */
    const char *first_missing;
    uint64_t n_bytes;
    uint64_t hash[2];
} isb_weights;

typedef struct isb_progress {
    isb_progress_fn report;
    void *user;
} isb_progress;

/* `parts` ends with one that has no name. A vector's `n_inputs` is 1. Returns NULL once `config`
 * has failed. */
isb_weight *isb_weights_declare(isb_weights *weights, const isb_config *config,
                                isb_weight_kind kind, const char *prefix, const isb_part *parts,
                                int32_t n_inputs);

/* Checks that the checkpoint has every part in its shape, and takes the matrices' encodings
 * from it. */
isb_status isb_weights_match(isb_weights *weights, const isb_checkpoint *checkpoint,
                             isb_error *err);

/* In place of a match, for judging the size: gives every matrix that can have it this encoding. */
void isb_weights_assume(isb_weights *weights, isb_encoding encoding);

/* After any match. `scheme` is "q8_0", "q4_0", "mxfp4" or "fp8". With 4 bits the embeddings and the
 * head get Q8_0. Routers stay as they are, and so do matrices whose rows are not whole blocks. */
isb_status isb_weights_quantise(isb_weights *weights, const char *scheme,
                                const isb_weight *embeddings, const isb_weight *head,
                                isb_error *err);

/* The first matrix that is quantised in its file, and so takes no new values; or NULL. */
const isb_weight *isb_weights_find_fixed(const isb_weights *weights);

/* Checks one tensor's shape. A message begins with `place`. */
isb_status isb_weight_check_shape(const isb_weight *weight, int32_t part, const isb_tensor *tensor,
                                  const char *place, isb_status status, isb_error *err);

/* Whether inference has no use for a tensor of this name, though files may hold it. */
bool isb_weights_skip(const isb_weights *weights, const char *name);

/* After a match, counts the tensors that no weight uses and that might matter, and names the first.
 */
size_t isb_weights_count_unused(const isb_weights *weights, const isb_checkpoint *checkpoint,
                                const char **first_name);

/* The encoding of most of the values. */
isb_encoding isb_weights_encoding(const isb_weights *weights);

bool isb_weights_are_quantised(const isb_weights *weights);

size_t isb_weight_bytes(const isb_weight *weight, const isb_device *device);
uint64_t isb_weights_bytes(const isb_weights *weights, const isb_device *device);

/* Without a checkpoint, makes seeded weights. */
isb_status isb_weights_load(isb_weights *weights, const isb_device *device,
                            const isb_checkpoint *checkpoint, isb_progress progress,
                            isb_error *err);

/* Lets the matrices take any new values, at a new address: an f32 device holds them in fp32 from
 * now on, and a GPU its FP8 in bf16. No value changes. */
isb_status isb_weights_widen(isb_weights *weights, isb_error *err);

/* Moves loaded weights from a GPU to the host, and back to a new address. */
isb_status isb_weights_park(isb_weights *weights, isb_error *err);
/* Frees them on any device. Unparking then gives them memory, with every part missing. */
void isb_weights_discard(isb_weights *weights);
isb_status isb_weights_unpark(isb_weights *weights, isb_error *err);

void isb_weights_release(isb_weights *weights);

static inline bool isb_weight_is_matrix(const isb_weight *weight)
{
    return weight->kind <= ISB_ROUTER;
}

static inline bool isb_weight_is_fixed(const isb_weight *weight)
{
    return weight->is_quantised && weight->rounding == ISB_UNROUNDED;
}

/* Whether it is held as its file's FP8, which only isb_weights_widen lets take other values. */
static inline bool isb_weight_is_stored_fp8(const isb_weight *weight, const isb_device *device)
{
    return device->keeps_fp8 && weight->matrix.shape.is_fp8 && !weight->rounding;
}

static inline size_t isb_weight_values(const isb_weight *weight)
{
    return (size_t)weight->matrix.shape.n_rows * (size_t)weight->matrix.shape.n_inputs;
}

/* A vector's values on the device; NULL for no weight. */
static inline const float *isb_weight_vector(const isb_weight *weight)
{
    return weight ? weight->matrix.data : NULL;
}

#endif
