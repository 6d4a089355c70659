/* The tensors of a model's folder, whichever files hold them. */
#ifndef ISB_FORMATS_CHECKPOINT_H
#define ISB_FORMATS_CHECKPOINT_H

#include "base/encoding.h"
#include "base/error.h"
#include "formats/shuffle.h"

#define ISB_MAX_DIMS 8

typedef struct isb_tensor_file {
    char *path;
    int descriptor;
    uint64_t n_bytes;
} isb_tensor_file;

typedef struct isb_tensor {
    char *name;
    const isb_tensor_file *file;
    uint64_t offset; /* of its dense, row-major data in the file */
    uint64_t n_bytes;
    int32_t n_dims;
    int64_t dims[ISB_MAX_DIMS];
    char
        type_name[16]; /* as safetensors spells it; for messages, and types that have no encoding */
    isb_encoding encoding;
    struct isb_block_scales *scales; /* if not NULL, the file holds FP8: see fp8.h */
    struct isb_packing *packing;     /* if not NULL, several tensors make it: see packed.h */
    struct isb_merge *merge;         /* if not NULL, an adapter changes it: see merge.h */
    /* If not NULL, the file holds MXFP4, and its scales are there: see mxfp4.h. */
    const isb_tensor_file *exponents_file;
    uint64_t exponents_offset;
    isb_shuffle shuffle;
    /* These two are set by spelling.h. */
    uint64_t skipped_bytes; /* it is a piece of a larger tensor, which begins this much earlier */
    bool is_transposed;     /* a matrix whose values lie column after column */
} isb_tensor;

typedef struct isb_checkpoint {
    char *path; /* of the index, or of the only file */
    isb_tensor_file *files;
    size_t n_files;
    isb_tensor *tensors; /* sorted by name */
    size_t n_tensors, tensor_capacity;
    struct isb_checkpoint *adapter; /* NULL, or the one whose files merged tensors read */
} isb_checkpoint;

/* A way to store weights in a folder. */
typedef struct isb_checkpoint_layout {
    const char *name; /* of the only file, or of the index of the shards */
    bool is_index;
    isb_status (*list)(const isb_tensor_file *file, isb_checkpoint *checkpoint, isb_error *err);
} isb_checkpoint_layout;

/* Ends in a NULL name. As in transformers, the first that a folder has wins. */
extern const isb_checkpoint_layout isb_checkpoint_layouts[];

/* The key by which config.json names its own file of weights, or its own index. */
#define ISB_WEIGHTS_KEY "transformers_weights"
isb_status isb_checkpoint_name_layout(const char *name, isb_checkpoint_layout *out, isb_error *err);

#define ISB_ADAPTER_FILE "adapter_config.json"
extern const isb_checkpoint_layout isb_adapter_layouts[];

/* Reads and checks the headers alone. `named` is the value of ISB_WEIGHTS_KEY, or NULL. */
isb_status isb_checkpoint_open(const char *folder, const char *named, isb_checkpoint **out,
                               isb_error *err);
isb_status isb_checkpoint_open_adapter(const char *folder, isb_checkpoint **out, isb_error *err);
void isb_checkpoint_destroy(isb_checkpoint *checkpoint);

/* After names have changed. It fails if two are the same. */
isb_status isb_checkpoint_sort(isb_checkpoint *checkpoint, isb_error *err);

/* `dropped` has a flag for each tensor. All tensors move. */
void isb_checkpoint_drop(isb_checkpoint *checkpoint, const bool *dropped);

/* NULL if there is none. */
const isb_tensor *isb_checkpoint_find(const isb_checkpoint *checkpoint, const char *name);

/* Adds a tensor under a new name that reads as one which no adapter has changed. All tensors move.
 */
isb_status isb_checkpoint_alias(isb_checkpoint *checkpoint, const isb_tensor *tensor,
                                const char *name, isb_error *err);

/* Reads whole values. */
isb_status isb_tensor_read(const isb_tensor *tensor, uint64_t first_byte, void *data,
                           size_t n_bytes, isb_error *err);

/* The same for a tensor that has no merge. */
isb_status isb_tensor_read_stored(const isb_tensor *tensor, uint64_t first_byte, void *data,
                                  size_t n_bytes, isb_error *err);

/* Whether a matrix that reads as BF16 is FP8 in its file, and has the same values in FP8_128. */
bool isb_tensor_is_fp8(const isb_tensor *tensor);
/* Reads whole rows of such a matrix. */
isb_status isb_tensor_read_fp8(const isb_tensor *tensor, uint64_t first_value,
                               isb_fp8_block *blocks, size_t n_values, isb_error *err);

/* The failure of a read that has met a scale which cannot be. */
isb_status isb_tensor_refuse_scale(const isb_tensor *tensor, float scale, isb_error *err);

/* Whether two tensors hold the same bytes. */
isb_status isb_tensor_equal(const isb_tensor *a, const isb_tensor *b, bool *equal, isb_error *err);

#endif
