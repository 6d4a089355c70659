"""The structs of isobatch.h. Those that the library hands out end at the last field in use."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)

from isobatch._library import SIZE, Error, fields, struct

UNFINISHED, STOP, LENGTH, CANCELLED, FAILED = range(5)  # isb_finish
SPECULATE_AUTO, SPECULATE_OFF, SPECULATE_ALWAYS = range(3)  # isb_speculate

ProgressFunction = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_uint64, c_uint64)
_PROGRESS = fields(ProgressFunction, "progress") + fields(c_void_p, "progress_user")

NoticeFunction = CFUNCTYPE(None, c_void_p, c_char_p)

LocateOptions = struct(
    "isb_locate_options",
    SIZE,
    fields(c_bool, "skip_weights"),
    _PROGRESS,
    fields(c_bool, "offline"),
    fields(c_void_p, "opening"),
    fields(NoticeFunction, "notice"),
)
Chat = struct(
    "isb_chat",
    SIZE,
    fields(c_char_p, "messages_json variables_json date"),
    fields(c_bool, "parse_special"),
    fields(c_void_p, "date_used"),
)
ModelOptions = struct(
    "isb_model_options",
    SIZE,
    fields(c_char_p, "device dtype"),
    fields(c_bool, "random_weights"),
    fields(POINTER(c_char_p), "config_overrides"),
    fields(c_size_t, "n_config_overrides"),
    fields(c_char_p, "isa"),
    _PROGRESS,
    fields(c_char_p, "tokenizer"),
    fields(c_int64, "passes no_sampling_defaults"),
    fields(c_char_p, "adapter chat_template system"),
    fields(c_int64, "max_context"),
    fields(c_char_p, "quantize"),
)
ModelInfo = struct(
    "isb_model_info",
    fields(c_char_p, "fingerprint family device device_name dtype notice"),
    fields(c_int32, "vocab_size context_tokens"),
    fields(c_uint64, "n_parameters weight_bytes step_weight_bytes"),
    fields(c_uint64, "cache_bytes_per_token state_bytes_per_sequence"),
    fields(c_int64, "max_new_tokens"),
    fields(c_int32, "hidden_size n_layers n_token_experts n_sampled_ids window_tokens"),
    fields(c_uint64, "window_bytes_per_token device_bytes"),
)
NamedTensor = struct(
    "isb_named_tensor",
    SIZE,
    fields(c_char_p, "name"),
    fields(c_void_p, "data"),
    fields(c_int32, "element n_dims"),
    fields(POINTER(c_int64), "dims"),
    fields(c_bool, "on_device"),
)
LayerRecord = struct("isb_layer_record", fields(c_void_p, "inputs experts"))
TokenValue = struct("isb_token_value", fields(c_int32, "token"), fields(c_float, "value"))
String = struct("isb_string", fields(c_void_p, "text"), fields(c_size_t, "n_bytes"))
TokenList = struct("isb_token_list", fields(c_void_p, "ids"), fields(c_size_t, "n_ids"))
Request = struct(
    "isb_request",
    SIZE,
    fields(c_void_p, "user prompt"),
    fields(c_size_t, "n_prompt_tokens score_from"),
    fields(c_int32, "max_tokens"),
    fields(c_float, "repetition_penalty presence_penalty frequency_penalty"),
    fields(POINTER(TokenValue), "logit_bias"),
    fields(c_size_t, "n_logit_bias"),
    fields(c_float, "temperature"),
    fields(c_int32, "top_k"),
    fields(c_float, "top_p min_p"),
    fields(c_int64, "seed"),
    fields(c_int32, "sample_index"),
    fields(POINTER(String), "stop"),
    fields(c_size_t, "n_stop"),
    fields(POINTER(c_int32), "stop_token_ids"),
    fields(c_size_t, "n_stop_token_ids"),
    fields(c_bool, "ignore_eos"),
    fields(c_int32, "top_logprobs"),
    fields(c_bool, "processed_logprobs digests"),
    fields(c_void_p, "prompt_logits"),
    fields(c_bool, "final_only"),
    fields(c_size_t, "completion_from"),
    fields(String, "cache_salt"),
    fields(c_uint64, "group"),
    fields(POINTER(c_int32), "shown_token_ids"),
    fields(c_size_t, "n_shown_token_ids"),
    fields(c_bool, "scores_past_context"),
    fields(POINTER(c_int32), "allowed_token_ids"),
    fields(c_size_t, "n_allowed_token_ids"),
    fields(c_void_p, "bad_words"),
    fields(c_size_t, "n_bad_words"),
    fields(c_int32, "min_tokens"),
    fields(c_bool, "keep_special_tokens include_stop_str_in_output"),
    fields(POINTER(LayerRecord), "records"),
    fields(c_size_t, "first_record_row"),
    fields(c_void_p, "rule"),
    fields(TokenList, "drafts"),
)
ParsedRequest = struct(
    "isb_parsed_request",
    fields(POINTER(Request), "request"),
    fields(c_size_t, "n_prompt_tokens"),
    fields(c_int32, "n_samples"),
    fields(c_char_p, "date"),
    fields(c_int32, "n_completion_top n_prompt_top"),
)
Result = struct(
    "isb_result",
    fields(c_uint64, "id"),
    fields(c_void_p, "user"),
    fields(c_int32, "finish"),
    fields(POINTER(Error), "error"),
    fields(c_int64, "seed"),
    fields(c_size_t, "n_prompt_tokens n_cached_tokens n_tokens"),
    fields(POINTER(c_int32), "token_ids"),
    fields(c_size_t, "first_reported n_reported"),
    fields(POINTER(c_float), "logprobs"),
    fields(c_void_p, "digests"),
    fields(POINTER(TokenValue), "top_logprobs"),
    fields(c_int32, "n_top"),
    fields(c_void_p, "text"),
    fields(c_size_t, "text_bytes"),
    fields(c_int32, "stop_index stop_token"),
)
AnswerPart = struct(
    "isb_answer_part",
    fields(c_int32, "kind state"),
    fields(String, "text"),
    fields(c_char_p, "name id"),
)
EngineOptions = struct(
    "isb_engine_options",
    SIZE,
    fields(c_int32, "threads max_batch max_step_tokens pad_to"),
    fields(c_int64, "cache_tokens"),
    fields(c_bool, "no_prefix_cache poison"),
    fields(c_int64, "max_cache_bytes speculate"),
    fields(c_void_p, "draft_model"),
)
EngineStats = struct(
    "isb_engine_stats",
    fields(c_int32, "threads max_batch max_step_tokens page_tokens"),
    fields(c_int64, "cache_tokens"),
    fields(c_uint64, "n_waiting n_running cache_tokens_held n_steps n_computed_tokens"),
    fields(c_uint64, "n_generated_tokens n_padding_tokens n_mixed_steps n_prompt_cuts"),
    fields(c_uint64, "n_page_crossings n_preemptions n_prefix_hit_tokens n_graph_replays"),
    fields(c_int32, "state_slots"),
    fields(c_uint64, "n_snapshots_taken n_shared_keys window_tokens_held"),
    fields(c_uint64, "n_drafted_tokens n_accepted_tokens"),
)
