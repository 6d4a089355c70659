"""How to sample, and the requests that say so to the library."""

import secrets
from collections.abc import Mapping, Sequence
from ctypes import c_int32
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from isobatch import _structs
from isobatch._frameworks import to_int32
from isobatch._library import fill, integer

_MAX_SAMPLES = 1 << 20
_AS_NAMED = (
    *("max_tokens", "temperature", "top_p", "min_p", "seed", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(kw_only=True)
class SamplingParams:
    """The keys of a command-line request. What is None comes from the model's
    generation_config.json; failing that, temperature is 1, max_tokens 256 and the rest off.
    """

    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None: a fresh one for each prompt, which its result reports
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    top_logprobs: int | None = None
    logprobs: int | None = None  # vLLM's name for top_logprobs
    logprobs_mode: str = "raw"  # or "processed": the sampler's distribution


class Request(NamedTuple):
    """What differs from the isb_request in `settings`, which many may share."""

    settings: Any
    prompt: np.ndarray
    seed: int = 0
    sample_index: int = 0
    score_from: int = 0
    logits: np.ndarray | None = None


def fresh_seed() -> int:
    return secrets.randbits(53)


def apply(params: SamplingParams, request: Any) -> Any:
    """Onto an isb_request that holds the model's defaults. The library checks the other ranges."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    if not 1 <= integer("n", params.n) <= _MAX_SAMPLES:
        raise ValueError(f"n is {params.n}, but must be from 1 to {_MAX_SAMPLES}")
    if params.logprobs_mode not in ("raw", "processed"):
        raise ValueError(f'logprobs_mode is "{params.logprobs_mode}", not raw or processed')
    fill(request, **{name: getattr(params, name) for name in _AS_NAMED})
    if request.max_tokens < 1:
        raise ValueError(f"max_tokens is {request.max_tokens}, but must be 1 or more")
    if params.seed is not None and params.seed < 0:
        raise ValueError(f"seed is {params.seed}, but must be 0 or more")

    stops = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
    if not all(isinstance(stop, str) for stop in stops):
        raise TypeError("stop must be a string or a list of strings")
    texts = [stop.encode() for stop in stops]
    ends = to_int32(
        "stop_token_ids", () if params.stop_token_ids is None else params.stop_token_ids
    )
    biases = [(integer("a key of logit_bias", k), v) for k, v in (params.logit_bias or {}).items()]
    if not all(isinstance(bias, SupportsFloat) for _, bias in biases):
        raise TypeError("the values of logit_bias must be numbers")
    return fill(
        request,
        top_k=0 if params.top_k == -1 else params.top_k,
        top_logprobs=params.logprobs if params.top_logprobs is None else params.top_logprobs,
        processed_logprobs=params.logprobs_mode == "processed",
        stop=(_structs.String * len(texts))(*((text, len(text)) for text in texts)),
        n_stop=len(texts),
        stop_token_ids=(c_int32 * len(ends))(*ends),
        n_stop_token_ids=len(ends),
        logit_bias=(_structs.TokenValue * len(biases))(*biases),
        n_logit_bias=len(biases),
    )


def samples(settings: Any, prompt: np.ndarray, n: int) -> list[Request]:
    seed = settings.seed if settings.seed >= 0 else fresh_seed()
    return [Request(settings, prompt, seed, index) for index in range(n)]
