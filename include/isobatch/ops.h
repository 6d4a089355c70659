/* isobatch's kernels, on the caller's buffers and stream. The conventions of isobatch.h hold.
 *
 * Every kernel gives a sequence the bits that it would get alone, however it is batched, padded or
 * cut into calls.
 *
 *     isb_ops *ops;
 *     isb_ops_options options = {.size = sizeof options, .device = "cuda"};
 *     isb_ops_create(&options, &ops, &err);
 *
 *     // Three sequences in a buffer of 128 tokens; cu_seqlens holds 0, 10, 15, 37.
 *     isb_batch batch = {.size = sizeof batch, .n_tokens = 128, .n_seqs = 3,
 *                        .cu_seqlens = cu_seqlens, .stream = stream};
 *     isb_conv conv = {.size = sizeof conv, .n_channels = 5376, .width = 4, .silu = true,
 *                      .weight = weight, .x = {x, ISB_BF16}, .y = {y, ISB_BF16}};
 *     isb_conv_run(ops, &batch, &conv, &err);
 *
 * - Every pointer is to memory of the device, unless its comment says "host".
 * - On a GPU a call only queues kernels on batch->stream. It never allocates, waits or reads device
 *   memory, so it may be captured in a CUDA graph, which then serves any lengths that fit.
 * - An isb_ops holds scratch memory: use it, its mixers and its matmuls for one call, on one
 *   stream, at a time.
 * - An output must not overlap an input.
 * - On a GPU, the weight and bias of a convolution or a norm start at a multiple of 16 bytes.
 * - Sizes have no defaults. A struct that has no `size` never grows. */
#ifndef ISOBATCH_OPS_H
#define ISOBATCH_OPS_H

#include <isobatch/isobatch.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Devices, buffers and batches ------------------------------------------------------------ */

typedef struct isb_ops isb_ops;

typedef struct isb_ops_options {
    size_t size;
    const char *device; /* "cpu" (the default), "cuda" or "cuda:N" */
    const char *isa;    /* as in isb_model_options */
    int32_t threads;    /* default: the cores this process may use */
} isb_ops_options;

ISB_API isb_status isb_ops_create(const isb_ops_options *options, isb_ops **out, isb_error *err);
ISB_API void isb_ops_destroy(isb_ops *ops);

/* One row of consecutive values per token. The CPU takes every element type. A GPU takes bf16 rows
 * that each start at a multiple of 16 bytes, unless a field's comment says otherwise. */
typedef struct isb_rows {
    void *data; /* NULL, for an optional input: none */
    isb_element element;
    int64_t stride; /* values from one row to the next; 0: as many as a row has */
} isb_rows;

/* Dense values on the host. */
typedef struct isb_values {
    const void *data;
    isb_element element;
} isb_values;

#define ISB_MAX_BATCH_SEQS 32767

/* Which tokens of a buffer belong to which sequence. The other tokens are padding: they may hold
 * anything, NaN included, their outputs are zero, and they touch no state. A sequence may be empty,
 * and then leaves its state as it is.
 *
 * The CPU refuses arrays that break the rules below. A GPU cannot look at them before it runs: it
 * stays inside the buffers, and its results are unspecified. */
typedef struct isb_batch {
    size_t size;
    int32_t n_tokens; /* rows in each input and output, padding included */
    int32_t n_seqs;

    /* Give one of these two. Sequence s is tokens cu_seqlens[s] to below cu_seqlens[s + 1], which
     * never fall and end at or before n_tokens; or it is the consecutive tokens whose seq_idx is s,
     * with -1 for padding. */
    const int32_t *cu_seqlens; /* [n_seqs + 1] */
    const int32_t *seq_idx;    /* [n_tokens] */

    /* [n_seqs]: the slot that holds each sequence's state; no two the same. A sequence with a
     * negative one is padding. NULL: sequence s has slot s. */
    const int32_t *slots;
    /* [n_seqs]: 0 starts a sequence afresh, whatever its slot holds. NULL: all go on from theirs.
     */
    const int32_t *resumes;

    void *stream; /* a cudaStream_t; NULL is the default stream */
} isb_batch;

/* What sequences carry from one call to the next. Its form is private to a kind of device and a
 * release. A slot of zero bytes is a sequence's start, and a slot may be copied as bytes. */
typedef struct isb_state {
    void *data; /* aligned to 64 bytes. NULL: every sequence starts afresh, and nothing is kept */
    int32_t n_slots;
    size_t slot_stride; /* in bytes, a multiple of 64; 0: the slot's own size */
} isb_state;

/* ---- Attention ------------------------------------------------------------------------------- */

/* For each query head of each token, over the keys of its sequence that it may see:
 *
 *     score = scale * q . k, or with a soft cap, soft_cap * tanh(scale * q . k / soft_cap)
 *     out   = the sum of softmax(score) * v
 *     lse   = log2 of the sum of e^score
 *
 * A query that sees no key gets zeros and -inf. A finite key or value changes no row that cannot
 * see it, and one that no row sees may be NaN. Neither the form of the mask nor that of the keys
 * changes a bit.
 *
 * A plan holds the lengths and its own copy of the mask. It never changes, so any number of calls,
 * streams and graphs may share it. */
typedef struct isb_attention_plan isb_attention_plan;

/* Every pointer here is to the host's memory, and is not kept. */
typedef struct isb_attention_options {
    size_t size;
    int32_t n_seqs;
    int32_t n_qo_heads;
    int32_t n_kv_heads; /* query head h reads key head h / (n_qo_heads / n_kv_heads) */
    /* At most 32,768. On a GPU both are 64, 128, 192 or 256; or they are 192 and 128. */
    int32_t head_dim_qk;
    int32_t head_dim_vo;

    /* [n_seqs + 1], never falling. Sequence s has the queries from qo_indptr[s] to below
     * qo_indptr[s + 1], and likewise its keys. It may have none of either. */
    const int32_t *qo_indptr;
    const int32_t *kv_indptr;

    /* With page_tokens, kv_indptr gives only the counts: key j of sequence s is token
     * j % page_tokens of page pages[page_indptr[s] + j / page_tokens]. */
    int32_t page_tokens;
    const int32_t *page_indptr; /* [n_seqs + 1] */
    const int32_t *pages;

    /* A sequence's last query is aligned with its last key: query i has the position
     * p = i + its keys - its queries. */
    bool causal;    /* it sees no key j > p */
    int32_t window; /* if not 0, it sees no key j <= p - window, with any mask or none */

    /* Optional, and then `causal` is ignored. Each sequence's [queries][keys] in turn; true is
     * visible. A byte each, or if packed a bit each, the lowest first, with each sequence beginning
     * a new byte. */
    const uint8_t *mask;
    int64_t mask_bytes;
    bool mask_packed;

    float scale;    /* positive; 0: 1 / sqrt(head_dim_qk) */
    float soft_cap; /* positive; 0: none */
} isb_attention_options;

/* This call allocates and waits. `ops` must outlive the plan. */
ISB_API isb_status isb_attention_plan_create(const isb_ops *ops,
                                             const isb_attention_options *options,
                                             isb_attention_plan **out, isb_error *err);
/* No call with it may still be running, and no graph that holds it may be replayed. */
ISB_API void isb_attention_plan_destroy(isb_attention_plan *plan);

/* Heads of consecutive values. Strides count values. Pages, tokens and heads may nest in any order,
 * but no two heads may overlap. A stride of 0 just steps over the earlier fields' axes, so all
 * zeros mean a dense [page][token][head]. On a GPU each head starts at a multiple of 16 bytes. */
typedef struct isb_head_rows {
    void *data;
    int64_t head_stride;
    int64_t token_stride;
    int64_t page_stride; /* only in a paged cache */
} isb_head_rows;

typedef struct isb_attention_buffers {
    size_t size;
    isb_element element; /* of q, k, v and out: bf16 or f16, or on the CPU f32 */
    int32_t n_queries;   /* rows of q, out and lse. Those of no sequence get zeros and -inf */
    int32_t n_keys;      /* rows of k and v, or their pages */
    isb_head_rows q, k, v, out;
    float *lse;   /* [n_queries][n_qo_heads], or NULL */
    void *stream; /* as in isb_batch */
} isb_attention_buffers;

/* `ops` is the plan's, or another on the same device. */
ISB_API isb_status isb_attention_run(isb_ops *ops, const isb_attention_plan *plan,
                                     const isb_attention_buffers *buffers, isb_error *err);

/* ---- Appending to a paged cache -------------------------------------------------------------- */

/* Copies each token's keys and values to its position in its sequence's pages, which are listed as
 * in isb_attention_options. Padding writes nothing, and no two tokens may share a place.
 *
 * The CPU refuses a token that has no page in the cache, and then writes nothing. A GPU skips it.
 */
typedef struct isb_cache_append {
    size_t size;
    isb_element element; /* of all four buffers: bf16 or f16, or on the CPU f32 */
    int32_t n_kv_heads;
    int32_t head_dim_qk; /* on a GPU, both are multiples of 8 */
    int32_t head_dim_vo;
    int32_t page_tokens;
    int32_t n_pages;  /* in each cache */
    int32_t n_listed; /* the room in `pages` */

    const int32_t *positions;   /* [n_seqs]: of each sequence's first token in this batch */
    const int32_t *page_indptr; /* [n_seqs + 1] */
    const int32_t *pages;

    isb_head_rows k, v; /* a row for each of the batch's tokens */
    isb_head_rows k_cache, v_cache;
} isb_cache_append;

ISB_API isb_status isb_cache_append_run(isb_ops *ops, const isb_batch *batch,
                                        const isb_cache_append *append, isb_error *err);

/* ---- Matrix product -------------------------------------------------------------------------- */

/* y = x weight^T + bias, summed in fp32: the product that the engine runs. It holds its own packed
 * copy of the weights. */
typedef struct isb_matmul isb_matmul;

typedef struct isb_matmul_options {
    size_t size;
    int32_t n_inputs; /* on a GPU, a multiple of 64 */
    int32_t n_outputs;
    int32_t max_tokens; /* the largest n_tokens of a batch */
    isb_element dtype;  /* x and the weight are rounded to it: ISB_BF16, or on the CPU ISB_F32 */
    isb_values weight;  /* [n_outputs][n_inputs] */
    isb_values bias;    /* [n_outputs]; optional */
} isb_matmul_options;

/* It runs on the device, instruction set and number of threads of `ops`, which must outlive it.
 * This call allocates and waits. */
ISB_API isb_status isb_matmul_create(const isb_ops *ops, const isb_matmul_options *options,
                                     isb_matmul **out, isb_error *err);
ISB_API void isb_matmul_destroy(isb_matmul *matmul);

/* `x` may have any element type and alignment on a GPU too, though only dense bf16 spares a copy.
 * There `y` is dense and starts at a multiple of 16 bytes. It is f32, or if n_outputs is a multiple
 * of 8, bf16. */
ISB_API isb_status isb_matmul_run(isb_matmul *matmul, const isb_batch *batch, isb_rows x,
                                  isb_rows y, isb_error *err);

/* ---- RMSNorm and log-softmax ----------------------------------------------------------------- */

/* y = weight * x / sqrt(mean(x^2) + epsilon) */
typedef struct isb_rms_norm {
    size_t size;
    int32_t width;       /* on a GPU, a multiple of 8 */
    float epsilon;       /* 0: 1e-5 */
    const float *weight; /* [width] */
    isb_rows x;
    isb_rows y;
} isb_rms_norm;

ISB_API isb_status isb_rms_norm_run(isb_ops *ops, const isb_batch *batch, const isb_rms_norm *norm,
                                    isb_error *err);

/* y = x - ln(the sum of e^x), as the engine computes log-probabilities. -inf stays -inf. A row that
 * holds NaN or +inf, or only -inf, becomes NaN. */
typedef struct isb_log_softmax {
    size_t size;
    int32_t width;
    isb_rows x; /* both of any element type and alignment on a GPU too */
    isb_rows y;
} isb_log_softmax;

ISB_API isb_status isb_log_softmax_run(isb_ops *ops, const isb_batch *batch,
                                       const isb_log_softmax *softmax, isb_error *err);

/* ---- Causal depthwise convolution ------------------------------------------------------------ */

/* y[t][c] = bias[c] + the sum over i of weight[c][i] * x[t - (width - 1) + i][c], with zeros before
 * a sequence's start. */
typedef struct isb_conv {
    size_t size;
    int32_t n_channels; /* on a GPU, a multiple of 8 */
    int32_t width;      /* 2 to 4 */
    const float *weight;
    const float *bias; /* or NULL */
    bool silu;         /* apply it to y */
    isb_rows x;
    isb_rows y;
    isb_state state;
} isb_conv;

/* Reads only the sizes in `conv`. */
ISB_API isb_status isb_conv_slot_bytes(const isb_ops *ops, const isb_conv *conv, size_t *n_bytes,
                                       isb_error *err);
ISB_API isb_status isb_conv_run(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                                isb_error *err);

/* ---- Selective scan (Mamba2) ----------------------------------------------------------------- */

/* For each head, whose state S is head_width by state_width, and each token:
 *
 *     step = clamp(softplus(dt + dt_bias), dt_limit)
 *     S    = exp(a * step) * S + step * x b^T
 *     y    = (S c + d * x) * silu(z)
 *
 * An input that is not finite spoils no earlier token. Its own outputs are not finite, and later
 * ones are meaningless, though on a GPU they may be finite until the chunk ends.
 *
 * Head h uses group h / (n_heads / n_groups) of b and c. On a GPU, head_width is a multiple of 16
 * up to 128, and state_width is 64 or 128. */
typedef struct isb_scan {
    size_t size;
    int32_t n_heads;
    int32_t head_width;
    int32_t n_groups;
    int32_t state_width;

    const float *a;       /* [n_heads], negative: Mamba's -exp(A_log) */
    const float *d;       /* [n_heads], or NULL */
    const float *dt_bias; /* [n_heads], or NULL */
    bool dt_softplus;
    float dt_limit[2]; /* the least and the most; two zeros mean no limit */

    isb_rows x;  /* [n_heads][head_width] */
    isb_rows dt; /* [n_heads]; any element type and alignment on a GPU too */
    isb_rows b;  /* [n_groups][state_width] */
    isb_rows c;  /* the same */
    isb_rows z;  /* as x; optional */
    isb_rows y;  /* as x */
    isb_state state;
} isb_scan;

/* Reads only the sizes in `scan`. */
ISB_API isb_status isb_scan_slot_bytes(const isb_ops *ops, const isb_scan *scan, size_t *n_bytes,
                                       isb_error *err);
ISB_API isb_status isb_scan_run(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                                isb_error *err);

/* ---- Gated delta rule (Gated DeltaNet) ------------------------------------------------------- */

/* For each value head, whose state S is key_width by value_width, and each token:
 *
 *     S = exp(g) * S
 *     S = S + k (beta * (v - S^T k))^T
 *     y = scale * S^T q
 *
 * An input that is not finite spoils no earlier token, and later ones are meaningless.
 *
 * Value head h uses head h / (n_value_heads / n_key_heads) of q and k. On a GPU both widths are
 * 128. */
typedef struct isb_delta {
    size_t size;
    int32_t n_key_heads;
    int32_t n_value_heads;
    int32_t key_width;
    int32_t value_width;

    float scale;       /* 0: 1 / sqrt(key_width) */
    bool l2_norm;      /* first divide each head of q and k by sqrt(its sum of squares + 1e-6) */
    bool beta_sigmoid; /* first take beta's sigmoid */
    /* [n_value_heads] each, or NULL. They first turn g into a * softplus(g + dt_bias). */
    const float *a; /* negative: -exp(A_log) */
    const float *dt_bias;

    isb_rows q, k;    /* [n_key_heads][key_width] */
    isb_rows v;       /* [n_value_heads][value_width] */
    isb_rows g, beta; /* [n_value_heads]; any element type and alignment on a GPU too */
    isb_rows y;       /* as v */
    isb_state state;
} isb_delta;

/* Reads only the sizes in `delta`. */
ISB_API isb_status isb_delta_slot_bytes(const isb_ops *ops, const isb_delta *delta, size_t *n_bytes,
                                        isb_error *err);
ISB_API isb_status isb_delta_run(isb_ops *ops, const isb_batch *batch, const isb_delta *delta,
                                 isb_error *err);

/* ---- Gated group RMSNorm --------------------------------------------------------------------- */

/* With g = x * silu(z): y = weight * g / sqrt(mean(g^2) + epsilon), the mean being over each of a
 * row's n_groups equal parts. */
typedef struct isb_gated_norm {
    size_t size;
    int32_t width;
    int32_t n_groups;    /* on a GPU, each has a multiple of 8 values */
    float epsilon;       /* 0: 1e-5 */
    const float *weight; /* [width] */
    isb_rows x;
    isb_rows z; /* optional */
    isb_rows y;
    /* Gated DeltaNet's form: the mean is that of x^2, and all groups share one group's weight. */
    bool by_head;
} isb_gated_norm;

ISB_API isb_status isb_gated_norm_run(isb_ops *ops, const isb_batch *batch,
                                      const isb_gated_norm *norm, isb_error *err);

/* ---- State in mamba_ssm's dense layout ------------------------------------------------------- */

/* One entry for each of a batch's sequences, in order, of any element type on any device.
 *
 * In fp32, a convolution's state survives the trip exactly, as does a scan's on the CPU. A GPU
 * scans in chunks of 32 tokens, counted from the sequence's start, and its slots hold the inputs of
 * the unfinished chunk. Exporting changes no slot. Importing begins a new chunk, so what follows
 * agrees with an unbroken run within rounding, not in bits; it still does not depend on neighbours
 * or padding. */
typedef struct isb_dense_state {
    size_t size;
    void *data;
    isb_element element;
    /* A scan's is [n_seqs][n_heads][head_width][state_width].
     *
     * A convolution's is [n_seqs][n_channels][n_columns], the newest input last. Columns older than
     * the last width - 1 are exported as zeros and never read. */
    int32_t n_columns;     /* at least width - 1; 0: width, as in mamba_ssm */
    bool channels_fastest; /* it is [n_seqs][n_columns][n_channels] in memory */
} isb_dense_state;

/* Of `batch` these read n_seqs, slots and stream; of `conv` and `scan`, the sizes and the state. A
 * sequence with a negative slot is skipped on import, and exported as zeros. */
ISB_API isb_status isb_conv_export(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                                   const isb_dense_state *dense, isb_error *err);
ISB_API isb_status isb_conv_import(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                                   const isb_dense_state *dense, isb_error *err);
ISB_API isb_status isb_scan_export(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                                   const isb_dense_state *dense, isb_error *err);
ISB_API isb_status isb_scan_import(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                                   const isb_dense_state *dense, isb_error *err);

/* ---- The whole Mamba2 mixer ------------------------------------------------------------------ */

/* in_proj, the convolution with SiLU, the scan, the gated norm and out_proj: the code that the
 * engine runs. It holds its own packed copy of the weights. */
typedef struct isb_mamba2 isb_mamba2;

/* With inner = n_heads * head_width and channels = inner + 2 * n_groups * state_width. On a GPU,
 * hidden_size and inner are multiples of 64, and n_heads of 8. */
typedef struct isb_mamba2_options {
    size_t size;
    int32_t hidden_size;
    int32_t n_heads;
    int32_t head_width;
    int32_t n_groups;
    int32_t state_width;
    int32_t conv_width;
    float epsilon; /* 0: 1e-5 */
    float dt_limit[2];
    int32_t max_tokens; /* the largest n_tokens of a batch */
    isb_element dtype;  /* of the products' inputs: ISB_BF16, or on the CPU ISB_F32 */

    /* Named and shaped as in mamba_ssm's state_dict. The three biases are optional. */
    isb_values in_proj_weight; /* [inner + channels + n_heads][hidden_size] */
    isb_values in_proj_bias;
    isb_values conv1d_weight; /* [channels][conv_width] */
    isb_values conv1d_bias;
    isb_values a_log; /* [n_heads], as are the next two */
    isb_values d;
    isb_values dt_bias;
    isb_values norm_weight;     /* [inner] */
    isb_values out_proj_weight; /* [hidden_size][inner] */
    isb_values out_proj_bias;
} isb_mamba2_options;

/* The mixer runs on the device, instruction set and number of threads of `ops`, which must outlive
 * it. `options` is required. This call allocates and waits. */
ISB_API isb_status isb_mamba2_create(const isb_ops *ops, const isb_mamba2_options *options,
                                     isb_mamba2 **out, isb_error *err);
ISB_API void isb_mamba2_destroy(isb_mamba2 *mixer);

/* A slot is the convolution's and then, isb_conv_slot_bytes further on, the scan's. To export or
 * import either, give its state that offset and this stride. */
ISB_API size_t isb_mamba2_slot_bytes(const isb_mamba2 *mixer);

/* `x` and `y` have hidden_size values a row, of any element type and alignment on any device. */
ISB_API isb_status isb_mamba2_run(isb_mamba2 *mixer, const isb_batch *batch, isb_rows x, isb_rows y,
                                  isb_state state, isb_error *err);

#ifdef __cplusplus
}
#endif

#endif
