"""The structs of ops.h."""

from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

from isobatch._library import SIZE, fields, struct

_ELEMENT = fields(c_int32, "element")
_DATA = fields(c_void_p, "data")

Options = struct(
    "isb_ops_options", SIZE, fields(c_char_p, "device isa"), fields(c_int32, "threads")
)
Rows = struct("isb_rows", _DATA, _ELEMENT, fields(c_int64, "stride"))
Values = struct("isb_values", _DATA, _ELEMENT)
State = struct("isb_state", _DATA, fields(c_int32, "n_slots"), fields(c_size_t, "slot_stride"))
HeadRows = struct("isb_head_rows", _DATA, fields(c_int64, "head_stride token_stride page_stride"))
Batch = struct(
    "isb_batch",
    SIZE,
    fields(c_int32, "n_tokens n_seqs"),
    fields(c_void_p, "cu_seqlens seq_idx slots resumes stream"),
)
AttentionOptions = struct(
    "isb_attention_options",
    SIZE,
    fields(c_int32, "n_seqs n_qo_heads n_kv_heads head_dim_qk head_dim_vo"),
    fields(c_void_p, "qo_indptr kv_indptr"),
    fields(c_int32, "page_tokens"),
    fields(c_void_p, "page_indptr pages"),
    fields(c_bool, "causal"),
    fields(c_int32, "window"),
    fields(c_void_p, "mask"),
    fields(c_int64, "mask_bytes"),
    fields(c_bool, "mask_packed"),
    fields(c_float, "scale soft_cap"),
)
AttentionBuffers = struct(
    "isb_attention_buffers",
    SIZE,
    fields(c_int32, "element n_queries n_keys"),
    fields(HeadRows, "q k v out"),
    fields(c_void_p, "lse stream"),
)
CacheAppend = struct(
    "isb_cache_append",
    SIZE,
    fields(c_int32, "element n_kv_heads head_dim_qk head_dim_vo page_tokens n_pages n_listed"),
    fields(c_void_p, "positions page_indptr pages"),
    fields(HeadRows, "k v k_cache v_cache"),
)
MatmulOptions = struct(
    "isb_matmul_options",
    SIZE,
    fields(c_int32, "n_inputs n_outputs max_tokens dtype"),
    fields(Values, "weight bias"),
)
RmsNorm = struct(
    "isb_rms_norm",
    SIZE,
    fields(c_int32, "width"),
    fields(c_float, "epsilon"),
    fields(c_void_p, "weight"),
    fields(Rows, "x y"),
)
LogSoftmax = struct("isb_log_softmax", SIZE, fields(c_int32, "width"), fields(Rows, "x y"))
Conv = struct(
    "isb_conv",
    SIZE,
    fields(c_int32, "n_channels width"),
    fields(c_void_p, "weight bias"),
    fields(c_bool, "silu"),
    fields(Rows, "x y"),
    fields(State, "state"),
)
Scan = struct(
    "isb_scan",
    SIZE,
    fields(c_int32, "n_heads head_width n_groups state_width"),
    fields(c_void_p, "a d dt_bias"),
    fields(c_bool, "dt_softplus"),
    fields(c_float * 2, "dt_limit"),
    fields(Rows, "x dt b c z y"),
    fields(State, "state"),
)
Delta = struct(
    "isb_delta",
    SIZE,
    fields(c_int32, "n_key_heads n_value_heads key_width value_width"),
    fields(c_float, "scale"),
    fields(c_bool, "l2_norm beta_sigmoid"),
    fields(c_void_p, "a dt_bias"),
    fields(Rows, "q k v g beta y"),
    fields(State, "state"),
)
GatedNorm = struct(
    "isb_gated_norm",
    SIZE,
    fields(c_int32, "width n_groups"),
    fields(c_float, "epsilon"),
    fields(c_void_p, "weight"),
    fields(Rows, "x z y"),
    fields(c_bool, "by_head"),
)
DenseState = struct(
    "isb_dense_state",
    SIZE,
    _DATA,
    fields(c_int32, "element n_columns"),
    fields(c_bool, "channels_fastest"),
)
MixerOptions = struct(
    "isb_mamba2_options",
    SIZE,
    fields(c_int32, "hidden_size n_heads head_width n_groups state_width conv_width"),
    fields(c_float, "epsilon"),
    fields(c_float * 2, "dt_limit"),
    fields(c_int32, "max_tokens dtype"),
    fields(Values, "in_proj_weight in_proj_bias conv1d_weight conv1d_bias a_log d dt_bias"),
    fields(Values, "norm_weight out_proj_weight out_proj_bias"),
)
