/* What every kind of layer is written against.
 *
 * A layer adds output_norm(f(norm(residual))) to the residual, so a transformer block is two
 * layers. Each kind has one file, which keeps its sizes and weights in a struct of its own and
 * gives three functions: one that builds it, `measure` and `run`. layers.h lists the kinds. */
#ifndef ISB_MODEL_LAYERS_LAYER_H
#define ISB_MODEL_LAYERS_LAYER_H

#include "model/weights/weights.h"

/* An RMSNorm, or with a bias a LayerNorm. Only a layer's `norm` and the final one may be that. */
typedef struct isb_norm_weights {
    const isb_weight *gains; /* NULL: no norm */
    float epsilon;
    const isb_weight *bias;
} isb_norm_weights;

#define ISB_NO_NORM ((isb_norm_weights){NULL, 0, NULL})
#define ISB_MAX_LENDERS 2

typedef struct isb_linear {
    const isb_weight *matrix;
    const isb_weight *bias; /* or NULL */
} isb_linear;

/* A kind's own struct begins with this. */
typedef struct isb_layer {
    const struct isb_layer_kind *kind;
    struct isb_layer *next;
    isb_norm_weights norm, output_norm;
    float output_scale;             /* multiplies what it adds; 0: nothing does */
    const isb_weight *stream_scale; /* NULL, or one number that then multiplies the residual */
    /* It reads the residual that the layer before it read. For experts, the sum of both outputs
     * goes through `sum_norm`. */
    bool is_parallel;
    isb_norm_weights sum_norm;
} isb_layer;

/* Whether its output takes more than its last GEMM can do. */
static inline bool isb_layer_adds_a_term(const isb_layer *layer)
{
    return layer->output_norm.gains || layer->output_scale != 0 || layer->stream_scale;
}

/* Hands out a layer's buffers from one area, which the next layer uses again. Without memory it
 * only counts, so `measure` and `run` can share the function that takes them. */
typedef struct isb_arena {
    char *memory;
    size_t n_rows, activation_bytes;
    size_t n_bytes; /* taken so far */
} isb_arena;

/* A buffer with this many values in each of the step's rows. */
void *isb_take_activations(isb_arena *scratch, size_t n_values);
float *isb_take_floats(isb_arena *scratch, size_t n_values);
/* One of this size for the whole step. */
void *isb_take_bytes(isb_arena *scratch, size_t n_bytes);
void *isb_skip_activations(const isb_arena *scratch, void *activations, int64_t n_values);

/* What one layer needs. `measure` sets the fields that apply to it, and raises `limits`, which all
 * layers share. */
typedef struct isb_needs {
    isb_runner_limits *limits;
    isb_arena scratch;
    int32_t n_terms;              /* that it passes to isb_pass_add_terms */
    int32_t n_token_experts;      /* that it passes to isb_pass_keep_experts */
    size_t n_token_inputs;        /* that it leaves in each row of the pass's token_inputs */
    size_t page_bytes;            /* of the KV cache, for one page of tokens */
    int32_t window;               /* of those pages' attention; 0: none */
    size_t slot_bytes;            /* of recurrent state, for one sequence */
    uint64_t unread_weight_bytes; /* that a step of one token does not read */
} isb_needs;

/* Adds a view to the limits and sets page_bytes, or refuses one that the device cannot run. */
isb_status isb_needs_view(isb_needs *needs, const isb_device *device, isb_view view,
                          isb_error *err);

/* Makes room in the runner for a grouped projection. */
void isb_needs_groups(isb_needs *needs, int32_t n_places, int32_t n_matrices, int32_t n_inputs);

/* One run through the layers. All memory is the device's. */
typedef struct isb_pass {
    const isb_backend *ops;
    isb_runner *runner;
    float *const *rotary_tables;
    const isb_step *step; /* only for the rows that it keeps */

    /* The running layer's own. */
    size_t index; /* counting through all passes */
    isb_arena scratch;
    void *pages;
    isb_state state;

    /* [n_terms][hidden] activations and [n_terms] floats a row, for isb_pass_add_terms. */
    void *terms;
    float *term_weights;

    /* What a layer leaves for later ones. */
    void *lent_pages[ISB_MAX_LENDERS];
    float *token_inputs;

    /* Only for pass.c. */
    int32_t hidden_size;
    float *residual;
    void *normed;
    float *branches[2]; /* the outputs of two parallel layers */
    isb_join pending;
} isb_pass;

typedef struct isb_layer_kind {
    /* Refuses what the device cannot run, and fills in `needs`. */
    isb_status (*measure)(const isb_layer *layer, const isb_device *device, isb_needs *needs,
                          isb_error *err);
    /* Issues the layer's operations: always the same ones, as a GPU records and replays them. */
    void (*run)(isb_pass *pass, const isb_layer *layer);
} isb_layer_kind;

static inline isb_norm isb_norm_of(isb_norm_weights weights)
{
    return (isb_norm){isb_weight_vector(weights.gains), weights.epsilon};
}

/* The epilogues without an activation function. */
#define ISB_TO_ACTIVATIONS ((isb_epilogue){ISB_IDENTITY, ISB_STORE})
#define ISB_TO_F32 ((isb_epilogue){ISB_IDENTITY, ISB_STORE_F32})

/* output = linear(input). With a norm `input` is fp32, and otherwise activations. */
void isb_pass_project(const isb_pass *pass, const void *input, isb_norm_weights norm,
                      isb_linear linear, isb_epilogue epilogue, void *output);

/* A layer begins with one of these two. The first gives linear(norm(residual)), and the second
 * norm(residual) itself, as activations. */
void isb_pass_read(isb_pass *pass, const isb_layer *layer, isb_linear linear, isb_epilogue epilogue,
                   void *output);
void *isb_pass_read_normed(isb_pass *pass, const isb_layer *layer);
/* The first, into activations whose rows may be longer than the linear's outputs. */
void isb_pass_read_strided(isb_pass *pass, const isb_layer *layer, isb_linear linear,
                           isb_places output);
/* After reading: output = norm(residual) * scale, as activations or in the residual's place. */
void isb_pass_norm(const isb_pass *pass, isb_norm_weights norm, float scale, void *output);

/* It ends with one of these two. The first adds linear(input) to the residual, and the second the
 * weighted sum of the pass's terms. The second applies output_norm only in a parallel layer. */
void isb_pass_add(isb_pass *pass, const isb_layer *layer, const void *input, isb_linear linear);
void isb_pass_add_terms(isb_pass *pass, const isb_layer *layer, int32_t n_terms);

/* Brings the residual up to date after the last layer. */
void isb_pass_settle(isb_pass *pass);

/* These copy the step's kept rows to the running layer's record. Reading does the first. */
void isb_pass_keep_inputs(const isb_pass *pass);
void isb_pass_keep_experts(const isb_pass *pass, const int32_t *experts, int32_t n_places);

static inline isb_places isb_dense_places(void *data, int64_t n_places, int64_t width)
{
    return (isb_places){data, n_places * width, width};
}

/* A copy between dense rows, for the caller to add steps to. */
static inline isb_mapping isb_map_rows(void *from, bool from_f32, void *to, bool to_f32,
                                       int32_t width)
{
    return (isb_mapping){.x = {{from, width, 0}, from_f32},
                         .output = {{to, width, 0}, to_f32},
                         .n_groups = 1,
                         .width = width};
}

/* As transformers rounds a constant that it keeps with the weights. */
static inline float isb_round_to_dtype(const isb_device *device, float value)
{
    return device->dtype == ISB_BF16 ? isb_bf16_widen(isb_bf16_round(value)) : value;
}

#endif
