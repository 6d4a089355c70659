"""How to sample, and the requests that say so to the library."""

import math
import operator
import secrets
from collections.abc import Mapping, Sequence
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
)


@dataclass(kw_only=True)
class SamplingParams:
    """The keys of a command-line request. As in vLLM they are complete: the model's
    generation_config.json applies only where a call is given none, or to a field set to None.
    """

    n: int = 1
    max_tokens: int | None = 256  # None: to the end of the context
    temperature: float | None = 1.0  # 0 is greedy
    top_k: int | None = 0  # 0 or -1 is off
    top_p: float | None = 1.0
    min_p: float | None = 0.0
    repetition_penalty: float | None = 1.0
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None or -1: a fresh one for each prompt, which its result reports
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    top_logprobs: int | None = None
    logprobs: int | None = None  # vLLM's name for top_logprobs
    logprobs_mode: str = "raw"  # or "processed": the sampler's distribution
    cache_salt: str | None = None  # the prefix cache is shared only under equal salts


class Request(NamedTuple):
    """What differs from the isb_request in `settings`, which many may share."""

    settings: Any
    prompt: np.ndarray
    seed: int = 0
    sample_index: int = 0
    score_from: int = 0
    completion_from: int = 0
    logits: np.ndarray | None = None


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


def as_keys(params: SamplingParams | None) -> dict[str, Any]:
    """The settings of a request, for the library's reader."""
    if params is None:
        return {}
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    keys: dict[str, Any] = {name: _number(name, getattr(params, name)) for name in _NUMBERS}
    if (keys["n"] or 1) > _MAX_SAMPLES:
        raise ValueError(f"n is {params.n}, but must be at most {_MAX_SAMPLES}")
    stops = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
    if not all(isinstance(stop, str) for stop in stops):
        raise TypeError("stop must be a string or a list of strings")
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
        stop=stops,
        stop_token_ids=to_int32("stop_token_ids", ends).tolist(),
        ignore_eos=bool(params.ignore_eos),
        logprobs_mode=params.logprobs_mode,
        cache_salt=params.cache_salt,
    )


def samples(settings: Any, prompt: np.ndarray, n: int) -> list[Request]:
    seed = settings.seed if settings.seed >= 0 else secrets.randbits(53)
    return [Request(settings, prompt, seed, index) for index in range(n)]
