/* The arguments of the operations in backend.h. */
#ifndef ISB_BACKEND_OPERATIONS_H
#define ISB_BACKEND_OPERATIONS_H

#include "base/elementary.h"
#include "base/encoding.h"

/* ---- Weights --------------------------------------------------------------------------------- */

#define ISB_MAX_PARTS 4

/* Consecutive rows of a matrix that have one encoding. */
typedef struct isb_row_run {
    int32_t n_rows;
    isb_encoding encoding;
} isb_row_run;

typedef struct isb_matrix_shape {
    int32_t n_rows; /* one per output; in a gated matrix all the gates, then as many values */
    int32_t n_inputs;
    /* The checkpoint's. An f32 device keeps a plain one, and a bf16 device rounds it to bf16. A
     * quantised one is decoded, unless the device keeps_blocks. */
    isb_encoding encoding;
    bool gated;
    bool is_fp8; /* it is BF16, but has the same values in FP8_128 */
    /* All empty, or the rows differ in encoding, and `encoding` is a quantised one of theirs. A
     * gated matrix then has two runs, its gates and its values, and both are quantised. */
    isb_row_run runs[ISB_MAX_PARTS];
} isb_matrix_shape;

static inline int32_t isb_count_outputs(const isb_matrix_shape *shape)
{
    return shape->gated ? shape->n_rows / 2 : shape->n_rows;
}

/* Packed in the back end's own layout. */
typedef struct isb_matrix {
    isb_matrix_shape shape;
    void *data; /* device, of `matrix_bytes` */
    /* In a stack, NULL or the next matrix that has another encoding. It is n_alike places on. */
    const struct isb_matrix *next_unlike;
    int32_t n_alike;
} isb_matrix;

/* ---- Operations ------------------------------------------------------------------------------ */

/* RMSNorm: x * (1 / sqrt(mean(x^2) + epsilon)) * weight */
typedef struct isb_norm {
    const float *weight; /* device; NULL: no norm */
    float epsilon;
} isb_norm;

typedef enum isb_activation {
    ISB_IDENTITY,
    ISB_SILU,
    ISB_RELU2, /* max(y, 0)^2; a NaN stays one */
    ISB_GELU_TANH,
    ISB_GELU,
    ISB_SIGMOID,
} isb_activation;

/* GELU by tanh is x * sigmoid(LINEAR x + CUBIC x^3). */
#define ISB_GELU_LINEAR 1.5957691216F
#define ISB_GELU_CUBIC 0.0713548163F
/* The normal distribution's tail beyond x >= 0 is exp(-x^2 / 2) times a polynomial in
 * t = 1 / (1 + SLOPE x), to 1e-7 (Abramowitz and Stegun, 7.1.26). The terms run from t^5 to t. */
#define ISB_NORMAL_TAIL_SLOPE 0.231641888F
#define ISB_NORMAL_TAIL_TERMS                                                     \
    {                                                                             \
        0.5307027145F, -0.7265760135F, 0.7107068705F, -0.142248368F, 0.127414796F \
    }

typedef enum isb_store {
    ISB_STORE,     /* activations = y */
    ISB_STORE_F32, /* fp32 = y */
    ISB_ADD_F32,   /* fp32 += y */
} isb_store;

/* What becomes of a product's sums. With a gated matrix, y = activation(gates) * values: SiLU then
 * gives SwiGLU. A GPU has only the combinations that cuda/product/epilogue.cuh lists. */
typedef struct isb_epilogue {
    isb_activation activation;
    isb_store store;
} isb_epilogue;

/* A GEMM: y = norm(input) matrix^T + bias, then the epilogue. */
typedef struct isb_projection {
    const void *input; /* fp32 with a norm or picked rows, otherwise activations */
    isb_norm norm;
    /* NULL: all the step's rows. Else, only outside `forward`, output row i is made
     * from input row picked_rows[i] (host). */
    const int32_t *picked_rows;
    int32_t n_picked;
    const isb_matrix *matrix;
    const float *bias; /* device, one per row of the matrix; or NULL */
    isb_epilogue epilogue;
    void *output; /* apart from the input */
    /* Values from one row to the next; 0 if rows are dense. What lies between rows is left alone,
     * so several matrices can fill one row. Off the host, rows start at multiples of 16 bytes;
     * with ISB_STORE_F32 only the first output row must. */
    int64_t input_stride, output_stride;
} isb_projection;

static inline int64_t isb_input_stride(const isb_projection *projection)
{
    return projection->input_stride ? projection->input_stride : projection->matrix->shape.n_inputs;
}

static inline int64_t isb_output_stride(const isb_projection *projection)
{
    return projection->output_stride ? projection->output_stride
                                     : isb_count_outputs(&projection->matrix->shape);
}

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
    bool gates_shared;     /* the shared experts' weight is the sigmoid of one more logit */
} isb_router;

/* A place is one of the experts that a row goes through. */
static inline int32_t isb_count_places(const isb_router *router)
{
    return router->n_chosen + router->n_shared;
}

static inline int32_t isb_count_experts(const isb_router *router)
{
    return router->n_experts + router->n_shared;
}

ISB_INLINE int32_t isb_count_logits(const isb_router *router)
{
    return router->n_experts + router->gates_shared;
}

/* Gives each place of each row an expert, in ascending order, and a weight. */
typedef struct isb_routing {
    isb_router router;
    const float *logits; /* fp32, isb_count_logits a row */
    const float *bias;   /* device; added to scores for choosing, not for weighing. May be NULL */
    float *weights;      /* fp32, one a place */
    void *routes;        /* device, of `routes_bytes`: the experts, in the back end's own form */
    int32_t *experts;    /* device, one a place: the same for anyone to read. May be NULL */
    const float *expert_scales; /* device; a further factor of each expert's weight. May be NULL */
} isb_routing;

/* Activations for each place of each row. Strides are in values. */
typedef struct isb_places {
    void *data;
    int64_t row_stride;
    int64_t place_stride;
} isb_places;

/* A grouped GEMM, in which each place of a row, an expert's or a head's, has its own matrix. Only
 * the matrices in use are read, and each sum is that of `project`. */
typedef struct isb_grouped_projection {
    isb_places input, output;
    int32_t n_places;
    /* What `route` filled in this step, which picks each place's matrix. NULL: place i has matrix
     * i. */
    const void *routes;
    const isb_matrix *first_matrix; /* the others follow it, each after `matrix_bytes` */
    int32_t n_matrices;             /* up to ISB_MAX_STACKED */
    isb_activation activation;      /* as in isb_epilogue */
} isb_grouped_projection;

/* Adds its expert's biases to each place's sums. With `gated`, the sums are pairs of a gate and a
 * value, and each pair gives gpt-oss's clamped SwiGLU. */
typedef struct isb_expert_biases {
    void *sums; /* activations, [n_places][width] a row */
    int32_t n_places, width;
    const int32_t *experts; /* a routing's */
    const float *biases;    /* device, [expert][width] */
    void *gated;            /* activations, [n_places][width / 2] a row; or NULL */
} isb_expert_biases;

/* That is g * sigmoid(SLOPE * g) * v, with g and v from the next two. A NaN stays one. */
#define ISB_CLAMPED_SLOPE 1.702F

ISB_INLINE float isb_clamp_gate(float gate)
{
    return gate > 7 ? 7 : gate;
}

ISB_INLINE float isb_clamp_value(float value)
{
    return (value < -7 ? -7 : isb_clamp_gate(value)) + 1;
}

/* Groups of values in each row. */
typedef struct isb_operand {
    isb_places places; /* without data it is left out */
    bool is_f32;       /* otherwise activations */
} isb_operand;

typedef enum isb_norm_kind {
    ISB_UNNORMED,
    ISB_RMS_NORM,
    ISB_LAYER_NORM, /* the mean is subtracted first */
} isb_norm_kind;

/* The steps between products that no other operation has room for. For each group of each row:
 *
 *     output = cap(activation((norm(x) * gains + bias) * scale)) * times + plus
 *
 * What is 0 or NULL is left out, and without x the formula starts from zeros. The output may be in
 * the very place of another operand. */
typedef struct isb_mapping {
    isb_operand x, times, plus, output;
    int32_t n_groups, width; /* of a group */
    isb_norm_kind norm;
    float epsilon;
    const float *gains, *bias; /* device, [width] */
    float scale;
    isb_activation activation;
    float soft_cap; /* as in isb_attention */
    int32_t n_rows; /* 0: the step's. Otherwise outside `forward` */
} isb_mapping;

/* residual += the sum of a row's terms, in order, each times its weight; or += its only term,
 * perhaps normed. Then output = norm(residual). */
typedef struct isb_join {
    float *residual;
    int32_t width;
    const void *terms;    /* activations, [n_terms][width] a row */
    int32_t n_terms;      /* may be 0 */
    const float *weights; /* fp32, [n_terms] a row; NULL for an only term */
    isb_norm term_norm;
    float term_scale;          /* multiplies what is added; 0: nothing does */
    const float *stream_scale; /* device, or NULL: one number, which then multiplies the residual */
    isb_norm norm;             /* without one there is no output */
    void *output;              /* activations */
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

/* For RoPE. Fills `table` with, for each of the step's rows, n_pairs cosines and then n_pairs
 * sines: (float)isb_sincos((float)position * frequency, rounded to float) * scale. */
typedef struct isb_rotary {
    const float *frequencies; /* device, [n_pairs] */
    int32_t n_pairs;
    float scale;
    float *table; /* device */
} isb_rotary;

typedef struct isb_heads {
    int32_t n_query;
    int32_t n_kv;  /* divides n_query (GQA): query head h reads head h / (n_query / n_kv) */
    int32_t width; /* even */
    /* Not 0 for MLA: there is one key head and no value head, and a key's first latent_width values
     * serve as its value. */
    int32_t latent_width;
    /* 0, or a power of two from 64: a GPU cuts the keys of heads of 256 into segments no longer
     * than this. Shorter ones decode faster and prefill slower, with other bits. */
    int32_t max_segment_keys;
} isb_heads;

#define ISB_MAX_VIEWS 4

/* All that decides how a step's attention is cut into tasks. Layers with one view share them. */
typedef struct isb_view {
    isb_heads heads;
    int32_t window; /* 0: none. Else a query sees so many keys, its own included */
} isb_view;

/* Norms each query and key head, rotates the pairs (i, i + width / 2), appends keys and values to
 * the pages of the KV cache, and attends causally. All of the step is appended before any of it is
 * attended to: a sequence may read pages that another fills in the same step. Slots of a page
 * beyond a sequence's length may hold anything. */
typedef struct isb_attention {
    isb_heads heads;
    int32_t window; /* with `heads`, one of the runner's views */
    float soft_cap; /* 0: none. Else a scaled score s becomes soft_cap * tanh(s / soft_cap) */
    void *qkv; /* activations: a row's query heads, key heads, value heads. May be overwritten */
    isb_norm query_norm;
    isb_norm key_norm;
    const float *rotary_table; /* NULL: no rotation */
    float scale;
    void *pages;  /* device: this layer's pool, each page `page_bytes` long */
    void *output; /* activations, [n_query * width] a row */
    /* The pages are another layer's, which has filled them. The queries are taken as they are. */
    bool only_reads;
    const float *sinks; /* device, or NULL: for each query head, a score that has no value */
    float *log_totals;  /* with sinks, scratch: fp32, [n_query] a row */
} isb_attention;

/* Fills an isb_attention's `qkv` with heads that need more than `attend` does: they lie in another
 * order, turn only in part, or are narrower than the device's, and so are filled up with zeros. */
typedef struct isb_arrangement {
    isb_places queries, keys, values; /* without keys, only the queries are written */
    int32_t width;                    /* of those heads */
    isb_norm query_norm, key_norm;
    const float *rotary_table; /* NULL: no rotation */
    int32_t n_pairs;           /* (i, i + n_pairs) turn together */
    float query_growth;        /* 0, or see isb_query_factor */
    int32_t growth_tokens;
    isb_heads heads;
    void *qkv;
} isb_arrangement;

ISB_INLINE float isb_query_factor(const isb_arrangement *heads, int32_t position)
{
    int32_t n_spans = heads->query_growth != 0 ? position / heads->growth_tokens : 0;
    return n_spans > 0 ? 1 + heads->query_growth * (float)isb_log(1 + n_spans) : 1;
}

/* Attention over a latent (MLA). A key is the normed latent and then a rotated part, which all
 * heads share. A row of `qkv` is only the query heads, each with its first latent_width values
 * filled in; its rotated part is put after them. Each head's output is latent_width wide. */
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

#define ISB_DELTA_EPSILON 1e-6F /* of its L2 norms */

typedef enum isb_direction {
    ISB_EXPORT,
    ISB_IMPORT,
} isb_direction;

#endif
