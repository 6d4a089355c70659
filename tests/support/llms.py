"""Small engines on the device under test."""

import warnings

from isobatch import LLM, SamplingParams
from support.device import DEVICE

# A variant of each family.
FAMILIES = [
    *("llama", "qwen2", "qwen3", "mamba2", "nemotron-h"),
    *("qwen3-moe", "deepseek-v3", "moonlight", "ouro", "ouro-gated"),
]


def open_llm(folder, **options):
    """Without the notices of a missing tokenizer or of rounded weights."""
    with warnings.catch_warnings(action="ignore"):
        return LLM(folder, **dict(device=DEVICE, cache_tokens=4096, max_batch=16) | options)


def outcome(llm):
    """What two LLMs with the same weights must agree on."""
    sample = llm.generate([[3, 4, 5]], SamplingParams(seed=1, max_tokens=4))[0]
    return llm.fingerprint, sample.token_ids, sample.logprobs


def saying(ids):
    """Settings under which any model says these tokens, in order. None may come twice."""
    biases = {token: 1000 - 50 * rank for rank, token in enumerate(ids)}
    return dict(logit_bias=biases, presence_penalty=2000)
