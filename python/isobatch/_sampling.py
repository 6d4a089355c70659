"""How to sample, and the requests that say so to the library."""

import copy
import math
import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from isobatch._frameworks import to_int32
from isobatch._library import integer

_MAX_SAMPLES = 1 << 20
_TO_THE_CONTEXTS_END = 2**31 - 1
_NUMBERS = (
    *("n", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_tokens", "prompt_logprobs", "best_of"),
)
_SWITCHES = (
    *("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
    "continue_final_message",
)


@dataclass
class StructuredOutputsParams:
    """What a completion must look like, as in vLLM. Set exactly one of the first five."""

    json: Any = None  # a JSON Schema, as a dict or as text, or a Pydantic model
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    disable_fallback: bool = False  # asks for nothing here
    # These are refused.
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool = False


@dataclass(kw_only=True)
class SamplingParams:
    """The keys of a command-line request. As in vLLM they are complete: the model's
    generation_config.json applies only where a call is given none, or to a field set to None.
    """

    n: int = 1
    max_tokens: int | None = 256  # None: to the end of the context
    min_tokens: int = 0
    temperature: float | None = 1.0  # 0 is greedy
    top_k: int | None = 0  # 0 or -1 is off
    top_p: float | None = 1.0
    min_p: float | None = 0.0
    repetition_penalty: float | None = 1.0
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    response_format: Mapping[str, Any] | None = None  # as in OpenAI's API
    seed: int | None = None  # None or -1: a fresh one for each prompt, which its result reports
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    continue_final_message: bool = False  # for chats
    top_logprobs: int | None = None
    logprobs: int | None = None  # top_logprobs, and each token's can be read as vLLM's dict
    prompt_logprobs: int | None = None
    logprobs_mode: str | None = None  # "raw", "processed" (the sampler's), or else the LLM's
    cache_salt: str | None = None  # the prefix cache is shared only under equal salts
    # These ask for nothing here.
    best_of: int | None = None
    detokenize: bool = True
    spaces_between_special_tokens: bool = True

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


class Reports(NamedTuple):
    """Which log-probabilities a generation gives. The counts are as in isb_parsed_request."""

    n_completion_top: int
    n_prompt_top: int
    as_dicts: bool


class Request(NamedTuple):
    """What differs from the isb_request in `settings`, which many may share."""

    settings: Any
    prompt: np.ndarray
    seed: int = 0
    sample_index: int = 0
    score_from: int = 0
    completion_from: int = 0
    logits: np.ndarray | None = None
    reports: Reports | None = None  # None: all that the engine gives counts as the completion
    records: Any = None  # an array of isb_layer_record, which keeps its memory alive
    first_record_row: int = 0


def _number(name: str, value: Any) -> float | None:
    """As JSON can write it. The library checks its range."""
    if value is None:
        return None
    if not isinstance(value, SupportsFloat):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        real = float(value)
    if math.isnan(real):
        raise ValueError(f"{name} is nan")
    return max(-1e300, min(real, 1e300))


def _strings(name: str, given: str | Sequence[str] | None) -> list[str]:
    strings = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name} must be a string or a list of strings")
    return strings


def _structure(given: StructuredOutputsParams | Mapping[str, Any] | None) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, StructuredOutputsParams | Mapping):
        kind = type(given).__name__
        raise TypeError(
            f"structured_outputs must be a StructuredOutputsParams or a dict, not {kind}"
        )
    keys = dict(given if isinstance(given, Mapping) else vars(given))
    if hasattr(keys.get("json"), "model_json_schema"):
        keys["json"] = keys["json"].model_json_schema()
    return keys


def as_keys(params: SamplingParams | None) -> dict[str, Any]:
    """The settings of a request, for the library's reader."""
    if params is None:
        return {}
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    keys: dict[str, Any] = {name: _number(name, getattr(params, name)) for name in _NUMBERS}
    if (keys["n"] or 1) > _MAX_SAMPLES:
        raise ValueError(f"n is {params.n}, but must be at most {_MAX_SAMPLES}")
    if keys["best_of"] == keys["n"]:
        del keys["best_of"]
    keys |= {name: bool(getattr(params, name)) for name in _SWITCHES}
    if not params.continue_final_message:  # so that chat_template_kwargs may say so
        del keys["continue_final_message"]
    if params.allowed_token_ids is not None:
        keys["allowed_token_ids"] = to_int32("allowed_token_ids", params.allowed_token_ids).tolist()
    ends = () if params.stop_token_ids is None else params.stop_token_ids
    max_tokens = _TO_THE_CONTEXTS_END if params.max_tokens is None else params.max_tokens
    n_top = params.logprobs if params.top_logprobs is None else params.top_logprobs
    return keys | dict(
        max_tokens=_number("max_tokens", max_tokens),
        top_logprobs=_number("top_logprobs", n_top),
        logit_bias={
            integer("a key of logit_bias", token): _number("each value of logit_bias", bias)
            for token, bias in (params.logit_bias or {}).items()
        },
        stop=_strings("stop", params.stop),
        bad_words=_strings("bad_words", params.bad_words),
        stop_token_ids=to_int32("stop_token_ids", ends).tolist(),
        structured_outputs=_structure(params.structured_outputs),
        response_format=params.response_format,
        logprobs_mode=params.logprobs_mode,
        cache_salt=params.cache_salt,
    )


def as_params(settings: Any) -> SamplingParams:
    """The fields of an isb_request that generation_config.json can set."""
    reals = ("temperature", "top_p", "min_p", "repetition_penalty")
    # The shortest decimal that gives the same float32.
    fields: dict[str, Any] = {
        name: float(str(np.float32(getattr(settings, name)))) for name in reals
    }
    return SamplingParams(max_tokens=settings.max_tokens, top_k=settings.top_k, **fields)


def samples(
    settings: Any,
    prompt: np.ndarray,
    n: int,
    reports: Reports | None = None,
    draw_bits: Callable[[int], int] = secrets.randbits,
) -> list[Request]:
    """Only the first scores the prompt, so that the others can take it from the cache."""
    seed = settings.seed if settings.seed >= 0 else draw_bits(53)
    scores = reports is not None and reports.n_prompt_top >= 0
    return [
        Request(settings, prompt, seed, index, int(scores and index == 0), reports=reports)
        for index in range(n)
    ]
