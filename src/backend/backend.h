/* The table of operations that a model is written against, and that each back end fills in.
 *
 * A device holds weights and changes only while none of its runners works. A runner holds what one
 * engine needs to compute: threads or a stream, scratch memory, graphs and the current step.
 *
 * Memory called "device" comes from `allocate`, and only the back end may read it. Rows of it are
 * dense. "fp32" rows are floats. "Activation" rows are `activation_bytes` a value, in a form that
 * the back end chooses.
 *
 * The contract of every operation: a row's bits depend on that row, its position and the earlier
 * rows of its own sequence, and on nothing else. Rows of padding may hold anything, NaN included,
 * and may be left in any state. */
#ifndef ISB_BACKEND_BACKEND_H
#define ISB_BACKEND_BACKEND_H

#include "backend/sampling.h"
#include "base/error.h"
#include "base/floats.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct isb_backend isb_backend;
typedef struct isb_public_ops isb_public_ops;

/* Each back end's device and runner begin with these. */
typedef struct isb_device {
    const isb_backend *ops;
    char id[16];       /* "cpu", "cuda:0" */
    char name[128];    /* for people: the instruction set or the GPU */
    char kind[32];     /* devices of one kind agree in bits: "cpu", "cuda-sm90" */
    isb_element dtype; /* ISB_BF16 or ISB_F32 */
    int32_t activation_bytes;
    bool on_host; /* its memory is the host's, and rows may be of any element type and alignment */
    int32_t page_tokens;
    int32_t size_multiple;    /* what a matrix's inputs must be a multiple of */
    int32_t n_matrix_writers; /* threads that may call matrix_write and upload at once; 0 is 1 */

    /* Defaults that suit the device. */
    int32_t max_batch;
    int32_t max_step_tokens;
    int32_t max_logit_rows;
    bool commits_lazily; /* allocated memory costs nothing until it is written */
} isb_device;

typedef struct isb_runner {
    const isb_device *device;
    int32_t threads;
    uint64_t n_graph_replays;
} isb_runner;

/* ---- Weights --------------------------------------------------------------------------------- */

typedef struct isb_matrix_shape {
    int32_t n_rows; /* one per output; in a gated matrix all the gates, then as many values */
    int32_t n_inputs;
    isb_element element; /* of the checkpoint. An f32 device keeps it; a bf16 one rounds to bf16 */
    bool gated;
} isb_matrix_shape;

/* Packed in the back end's own layout. */
typedef struct isb_matrix {
    isb_matrix_shape shape;
    void *data; /* device, of `matrix_bytes` */
} isb_matrix;

/* ---- Operations ------------------------------------------------------------------------------ */

/* x * (1 / sqrt(mean(x^2) + epsilon)) * weight */
typedef struct isb_norm {
    const float *weight; /* device; NULL: no norm */
    float epsilon;
} isb_norm;

typedef enum isb_epilogue {
    ISB_STORE,     /* activations = y */
    ISB_STORE_F32, /* fp32 = y */
    ISB_ADD_F32,   /* fp32 += y */
    ISB_SWIGLU,    /* activations = silu(y of the gates) * y of the values; the matrix is gated */
    ISB_RELU2,     /* activations = max(y, 0)^2; a NaN stays one */
} isb_epilogue;

/* y = norm(input) matrix^T + bias, then the epilogue. */
typedef struct isb_projection {
    const void *input; /* fp32 with a norm, activations without */
    isb_norm norm;
    /* NULL: all the step's rows. Else, only with a norm and outside `forward`, output row i is made
     * from input row picked_rows[i] (host). */
    const int32_t *picked_rows;
    int32_t n_picked;
    const isb_matrix *matrix;
    const float *bias; /* device, one per row of the matrix; or NULL */
    isb_epilogue epilogue;
    void *output;
} isb_projection;

#define ISB_MAX_EXPERTS 512
#define ISB_MAX_EXPERT_GROUPS 32
#define ISB_MAX_SHARED_EXPERTS 32
#define ISB_MAX_STACKED 1024

/* How a row's experts are chosen. Ties go to the lower index. */
typedef struct isb_router {
    int32_t n_experts;
    int32_t n_chosen;
    int32_t n_shared; /* more experts, numbered from n_experts, that every row takes at weight 1 */
    /* Experts lie in equal groups, each ranked by the sum of its two best. */
    int32_t n_groups;
    int32_t n_open_groups; /* that may be chosen from */
    bool sigmoid;          /* a score is the logit's sigmoid, and not its softmax */
    bool normalizes;       /* a weight is score / (the chosen scores' sum + 1e-20) */
    float scale;           /* of the weights */
} isb_router;

/* Gives each row n_chosen + n_shared places, and each place an expert, in ascending order. The
 * runner keeps the experts until its next routing. */
typedef struct isb_routing {
    isb_router router;
    const float *logits; /* fp32, [n_experts] a row */
    const float *bias;   /* device; added to scores for choosing, not for weighing. May be NULL */
    float *weights;      /* fp32, one a place */
} isb_routing;

/* Activations for each place of each row. Strides are in values. */
typedef struct isb_places {
    void *data;
    int64_t row_stride;
    int64_t place_stride;
} isb_places;

/* A projection in which each place of a row, an expert's or a head's, has its own matrix. Only the
 * matrices in use are read, and each sum is that of `project`. */
typedef struct isb_grouped_projection {
    isb_places input, output;
    int32_t n_places;
    bool routed; /* a place's matrix is its expert's; otherwise place i has matrix i */
    const isb_matrix *first_matrix; /* the others follow it, `matrix_bytes` apart */
    int32_t n_matrices;             /* up to ISB_MAX_STACKED */
    isb_epilogue epilogue;          /* ISB_STORE or ISB_SWIGLU */
} isb_grouped_projection;

/* residual += the sum of a row's terms, in order, each times its weight; or += the norm of its only
 * term. Then output = norm(residual). */
typedef struct isb_join {
    float *residual;
    int32_t width;
    const void *terms;    /* activations, [n_terms][width] a row */
    int32_t n_terms;      /* may be 0 */
    const float *weights; /* fp32, [n_terms] a row; NULL with term_norm */
    isb_norm term_norm;
    isb_norm norm; /* without one there is no output */
    void *output;  /* activations */
} isb_join;

/* Ends a pass of a looped network: residual = norm(residual). With a gate, a row's chance of going
 * on is multiplied by 1 - sigmoid(gate . residual + gate_bias). In the first pass after which it is
 * `least_chance` or less, the row is copied to `exits` as it was before the norm. */
typedef struct isb_pass_end {
    float *residual;
    int32_t width;
    isb_norm norm;
    const float *gate, *gate_bias; /* device; NULL: nothing below is used */
    bool is_first, is_last;        /* every row that is left takes the last */
    float least_chance;
    float *chances; /* fp32, one a row; negative once it has left */
    float *exits;   /* fp32 */
} isb_pass_end;

/* Fills `table` with, for each of the step's rows, n_pairs cosines and then n_pairs sines:
 * (float)isb_sincos((float)position * frequency, rounded to float) * scale. */
typedef struct isb_rotary {
    const float *frequencies; /* device, [n_pairs] */
    int32_t n_pairs;
    float scale;
    float *table; /* device */
} isb_rotary;

typedef struct isb_heads {
    int32_t n_query;
    int32_t n_kv;  /* divides n_query; query head h reads head h / (n_query / n_kv) */
    int32_t width; /* even */
    /* Not 0: there is one key head and no value head, and a key's first latent_width values serve
     * as its value. */
    int32_t latent_width;
} isb_heads;

/* Norms each query and key head, rotates the pairs (i, i + width / 2), appends keys and values to
 * the pages, and attends causally. All of the step is appended before any of it is attended to:
 * a sequence may read pages that another fills in the same step. Slots of a page beyond a
 * sequence's length may hold anything. */
typedef struct isb_attention {
    isb_heads heads;
    void *qkv; /* activations: a row's query heads, key heads, value heads. May be overwritten */
    isb_norm query_norm;
    isb_norm key_norm;
    const float *rotary_table; /* NULL: no rotation */
    float scale;
    void *pages;  /* device: this layer's pool, each page `page_bytes` long */
    void *output; /* activations, [n_query * width] a row */
} isb_attention;

/* Attention over a latent. A key is the normed latent and then a rotated part, which all heads
 * share. A row of `qkv` is only the query heads, each with its first latent_width values filled in;
 * its rotated part is put after them. Each head's output is latent_width wide. */
typedef struct isb_latent_attention {
    isb_attention attention; /* key_norm is the latent's; there is no query_norm */
    isb_places unrotated;    /* of each query head */
    isb_places key;          /* one a row, neither normed nor rotated. May be overwritten */
    bool adjacent_pairs;     /* (2i, 2i + 1) turn together, and not the two halves */
} isb_latent_attention;

static inline int32_t isb_value_width(const isb_heads *heads)
{
    return heads->latent_width ? heads->latent_width : heads->width;
}

/* The operations of the public ops.h are given that header's structs, checked and with every stride
 * filled in. Activation rows are to them ISB_BF16 or ISB_F32, by their size. In run_batch they
 * write zeros to rows of padding; and a sequence whose slot is negative is padding, with or without
 * a state. */

typedef enum isb_direction {
    ISB_EXPORT,
    ISB_IMPORT,
} isb_direction;

/* ---- Steps ----------------------------------------------------------------------------------- */

/* One flat run of tokens. All of it is host memory, and lasts until the runner's next step. */
typedef struct isb_step {
    int32_t n_rows; /* cu_seqlens[n_seqs] tokens, then padding */
    int32_t n_seqs;
    const int32_t *tokens;          /* [cu_seqlens[n_seqs]] */
    const int32_t *cu_seqlens;      /* [n_seqs + 1]; no sequence is empty */
    const int32_t *start_positions; /* [n_seqs]: of each sequence's first token in this step */
    /* [n_seqs]: position p of sequence s is in page page_tables[s][p / page_tokens]. */
    const int32_t *const *page_tables;
    /* [n_seqs], or NULL if no operation has a state. A sequence at position 0 starts afresh. */
    const int32_t *slots;
} isb_step;

#define ISB_MAX_THREADS 1024

/* The most that a runner will be asked for, so that it can allocate once. What is never used may be
 * 0. In `run_batch`, only `project` is bound by max_rows. */
typedef struct isb_runner_limits {
    int32_t threads; /* 0: the cores this process may use */
    int32_t max_rows;
    int32_t max_seqs;
    int32_t max_context;     /* tokens in a sequence */
    int32_t max_inputs;      /* of any matrix */
    int32_t max_logit_rows;  /* in a call of `sample`, or picked by a projection */
    int32_t max_adjustments; /* in a call of `sample` */
    int32_t vocab_size;
    isb_heads heads;         /* all 0: `attend` is never called, and steps have no page tables */
    int32_t max_state_width; /* of any scan */
    bool attends_by_plan;
    /* Of any grouped projection. */
    int32_t max_places;
    int32_t max_matrices;
    int64_t max_place_inputs; /* of all of a row's places together */
} isb_runner_limits;

/* Issues the same operations on the same buffers whenever it is called with one runner, so that a
 * back end may record it once and replay it. */
typedef void (*isb_forward_fn)(void *context);

struct isb_backend {
    const isb_public_ops *public_ops;

    void (*close)(isb_device *device);

    /* What could still be allocated and written. */
    uint64_t (*free_bytes)(const isb_device *device);
    /* Only where the device commits lazily: how much more of what is allocated could be written,
     * and a way to give written memory back. Its contents are lost, and it stays allocated. */
    uint64_t (*writable_bytes)(const isb_device *device);
    void (*discard)(void *memory, size_t n_bytes);
    /* Zeroed and aligned to 64 bytes or more. `release` accepts NULL. */
    isb_status (*allocate)(const isb_device *device, size_t n_bytes, void **out, isb_error *err);
    void (*release)(const isb_device *device, void *memory, size_t n_bytes);
    isb_status (*upload)(const isb_device *device, void *to, const void *from, size_t n_bytes,
                         isb_error *err);
    /* The other way. Unlike `download`, it waits for no runner. */
    isb_status (*fetch)(const isb_device *device, void *to, const void *from, size_t n_bytes,
                        isb_error *err);

    size_t (*matrix_bytes)(const isb_device *device, const isb_matrix_shape *shape);
    /* Packs any run of rows, given row-major on the host. `element` is the shape's, unless the
     * shape's is ISB_F32 or the device's is ISB_BF16. */
    isb_status (*matrix_write)(const isb_device *device, const isb_matrix *matrix,
                               int32_t first_row, int32_t n_rows, isb_element element,
                               const void *rows, isb_error *err);
    /* Only on an f32 device: one row's values, on the host. */
    void (*matrix_read)(const isb_device *device, const isb_matrix *matrix, int32_t row,
                        float *values);
    /* Sets [row][input] to isb_random_weight(seed, row * n_inputs + input, bound). The shape's
     * element is ISB_BF16. */
    isb_status (*matrix_randomize)(const isb_device *device, const isb_matrix *matrix,
                                   uint64_t seed, float bound, isb_error *err);

    /* One layer's keys and values for page_tokens positions. 0 if such heads are not supported. */
    size_t (*page_bytes)(const isb_device *device, const isb_heads *heads);

    /* A slot's size: a multiple of 64, or 0 if the device has no kernel for these sizes. */
    size_t (*conv_slot_bytes)(const isb_device *device, const isb_conv *conv);
    size_t (*scan_slot_bytes)(const isb_device *device, const isb_scan *scan);

    isb_status (*runner_create)(const isb_device *device, const isb_runner_limits *limits,
                                isb_runner **out, isb_error *err);
    void (*runner_destroy)(isb_runner *runner);

    /* From here on, calls take effect in order but may return early. A failure is kept, and
     * reported by the next call that returns a status. */

    /* Sets every byte to 0xFF, which is NaN in every format. */
    void (*poison)(isb_runner *runner, void *memory, size_t n_bytes);

    void (*copy)(isb_runner *runner, void *to, const void *from, size_t n_bytes);

    /* Makes `step` current and runs `forward`, which calls the operations below. */
    isb_status (*run_step)(isb_runner *runner, const isb_step *step, isb_forward_fn forward,
                           void *context, isb_error *err);
    /* The same for a caller's batch, on its stream, and never recorded. It has no tokens, positions
     * or pages. Where the host can read its arrays, they have been checked. With n_tokens 0 it may
     * have neither cu_seqlens nor seq_idx. */
    isb_status (*run_batch)(isb_runner *runner, const isb_batch *batch, isb_forward_fn forward,
                            void *context, isb_error *err);
    /* fp32 output = the matrix's row for each token. */
    void (*embed)(isb_runner *runner, const isb_matrix *table, float *output);
    void (*rotary)(isb_runner *runner, const isb_rotary *rotary);
    void (*project)(isb_runner *runner, const isb_projection *projection);
    void (*route)(isb_runner *runner, const isb_routing *routing);
    void (*project_groups)(isb_runner *runner, const isb_grouped_projection *projection);
    void (*join)(isb_runner *runner, const isb_join *join);
    void (*end_pass)(isb_runner *runner, const isb_pass_end *end);
    void (*attend)(isb_runner *runner, const isb_attention *attention);
    void (*attend_latent)(isb_runner *runner, const isb_latent_attention *latent);
    void (*convolve)(isb_runner *runner, const isb_conv *conv);
    void (*scan)(isb_runner *runner, const isb_scan *scan);
    void (*gated_norm)(isb_runner *runner, const isb_gated_norm *norm);
    /* Between rows of any element type and alignment. */
    void (*convert)(isb_runner *runner, isb_rows to, isb_rows from, int32_t width);
    /* dense->n_columns is filled in. */
    void (*transfer_conv)(isb_runner *runner, const isb_conv *conv, const isb_dense_state *dense,
                          isb_direction direction);
    void (*transfer_scan)(isb_runner *runner, const isb_scan *scan, const isb_dense_state *dense,
                          isb_direction direction);

    /* These three wait for all earlier work. */
    isb_status (*sample)(isb_runner *runner, const isb_sampling *sampling, isb_error *err);
    isb_status (*download)(isb_runner *runner, void *to, const void *from, size_t n_bytes,
                           isb_error *err);
    isb_status (*wait)(isb_runner *runner, isb_error *err);
};

/* `name` is "cpu", "cuda" or "cuda:N". A NULL `isa` is $ISOBATCH_ISA, else the fastest. */
isb_status isb_device_open(const char *name, const char *isa, isb_element dtype, isb_device **out,
                           isb_error *err);

/* `allocate`, but it first asks whether there is room, and names `purpose` if not. 0 bytes leave
 * `*out` as it is. */
isb_status isb_device_allocate(const isb_device *device, size_t n_bytes, const char *purpose,
                               void **out, isb_error *err);

/* The N of "cuda:N", 0 for "cuda", and otherwise -1. */
int32_t isb_cuda_index(const char *name);

/* `isa` is one of isb_cpu_isa, or NULL for the fastest. */
isb_status isb_cpu_open(const char *isa, isb_element dtype, isb_device **out, isb_error *err);

/* Loads the CUDA library on first use. ISB_NOT_FOUND if it, a driver or that GPU is absent. */
isb_status isb_cuda_open(int32_t index, isb_device **out, isb_error *err);

#ifdef __cplusplus
}
#endif

#endif
