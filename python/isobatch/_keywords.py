"""vLLM's keywords for LLM: other names for ours, and those that can ask for nothing here."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from isobatch import _structs
from isobatch._library import integer
from isobatch._model import Model

_Value = TypeVar("_Value")

# They tune machinery that isobatch does not have, or permit what it does anyway.
_WITHOUT_EFFECT = {
    *("enforce_eager", "compilation_config", "max_seq_len_to_capture", "block_size"),
    *("swap_space", "enable_chunked_prefill", "async_scheduling", "disable_cascade_attn"),
    *("disable_custom_all_reduce", "distributed_executor_backend", "disable_log_stats"),
    *("disable_async_output_proc", "enable_sleep_mode", "max_logprobs", "skip_tokenizer_init"),
    *("use_tqdm_on_load", "model_impl", "attention_backend", "served_model_name"),
    *("limit_mm_per_prompt", "max_lora_rank", "max_loras"),
}
# Besides None, the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "enable_expert_parallel": (False,),
    "cpu_offload_gb": (0,),
    "kv_cache_dtype": ("auto",),
    "tokenizer_mode": ("auto", "hf", "slow"),
    "load_format": ("auto", "safetensors", "pt", "gguf", "dummy"),
    "config_format": ("auto", "hf"),
    "task": ("auto", "generate"),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "scheduling_policy": ("fcfs",),
    "hf_token": (True,),
    "download_dir": (),
    "override_generation_config": ({},),
    "enable_lora": (False,),
    "enable_prompt_embeds": (False,),
    "speculative_config": (),
    "logits_processors": ([],),
    "worker_extension_cls": ("",),
    "mm_processor_kwargs": ({},),
}
_LOGPROBS_MODES = {"raw_logprobs": "raw", "processed_logprobs": "processed"}


def refuse_unless(name: str, value: object, *neutral: object) -> None:
    if value is not None and value not in neutral:
        allowed = " or ".join(map(repr, neutral or [None]))
        raise NotImplementedError(f"{name}={value!r} is not supported, only {allowed}")


def check_quantization(model: Model, name: str | None) -> None:
    """vLLM's name for how the weights are stored, which may end in that of a kernel."""
    stored = (model.config.get("quantization_config") or {}).get("quant_method")
    if os.path.isfile(model.folder or ""):
        stored = "gguf"
    if name is not None and name.removesuffix("_marlin").removesuffix("_fp4") != stored:
        raise NotImplementedError(
            f"quantization={name!r} is not supported: the model's quant_method is {stored!r}. "
            "To quantise a model as it loads, set quantize"
        )


def check_unused(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _NEUTRAL:
            refuse_unless(name, value, *_NEUTRAL[name])
        elif name not in _WITHOUT_EFFECT:
            raise TypeError(f"LLM got an unexpected keyword argument {name!r}")


def either(name: str, value: _Value, vllm_name: str, vllm_value: _Value | None) -> _Value:
    """One setting that has two names. Ours is false unless it was given."""
    if value and vllm_value is not None and vllm_value != value:
        raise ValueError(f"{name} and {vllm_name} contradict each other")
    return value if vllm_value is None else vllm_value


def pin(name: str | os.PathLike[str], revision: str | None) -> str | os.PathLike[str]:
    """A folder or a file has no revisions."""
    if revision is None or os.path.exists(name):
        return name
    repository, _, own = os.fspath(name).partition("@")
    if own not in ("", revision):
        raise ValueError(f'the revision is "{revision}", but "{name}" names another')
    return f"{repository}@{revision}"


def merge_overrides(config: Mapping[str, Any] | None, hf_overrides: object) -> dict[str, Any]:
    if hf_overrides is not None and not isinstance(hf_overrides, Mapping):
        raise NotImplementedError("hf_overrides is supported only as a dict")
    return {**(hf_overrides or {}), **(config or {})}


def read_logprobs_mode(mode: str) -> str:
    refuse_unless("logprobs_mode", mode, *_LOGPROBS_MODES, *_LOGPROBS_MODES.values())
    return _LOGPROBS_MODES.get(mode, mode)


def read_speculate(mode: str) -> int:
    if mode not in ("auto", "off"):
        raise ValueError(f'speculate is "{mode}", not auto or off')
    return _structs.SPECULATE_AUTO if mode == "auto" else _structs.SPECULATE_OFF


def check_memory_share(share: float | None) -> None:
    if share is not None and not 0 < share <= 1:
        raise ValueError(f"gpu_memory_utilization is {share}, but must be above 0 and at most 1")


def cache_bytes(model: Model, share: float | None, draft: Model | None = None) -> int:
    """What the weights leave of that share of the GPU's memory. 0 is no limit."""
    if share is None or not model.info.device_bytes:
        return 0
    n_bytes, n_taken = int(share * model.info.device_bytes), int(model.info.weight_bytes)
    n_taken += draft.info.weight_bytes if draft else 0
    if n_bytes <= n_taken:
        raise MemoryError(
            f"gpu_memory_utilization={share} allows {n_bytes / 1e9:.1f} GB, "
            f"and the weights take {n_taken / 1e9:.1f} GB"
        )
    return n_bytes - n_taken


def longest_sequence(model: Model, max_model_len: int | None) -> int:
    context = int(model.info.context_tokens)
    if max_model_len in (None, -1):
        return context
    length = integer("max_model_len", max_model_len)
    if not 1 <= length <= context:
        raise ValueError(f"max_model_len is {length}, and the model's context is {context}")
    return length
