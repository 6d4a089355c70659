"""Small engines on the device under test."""

import warnings

from isobatch import LLM
from support.recurrent import DEVICE

# A variant of each family.
FAMILIES = [
    *("llama", "qwen2", "qwen3", "mamba2", "nemotron-h"),
    *("qwen3-moe", "deepseek-v3", "moonlight", "ouro", "ouro-gated"),
]


def open_llm(folder, **options):
    """Without the notices of a missing tokenizer or of rounded weights."""
    with warnings.catch_warnings(action="ignore"):
        return LLM(folder, **dict(device=DEVICE, cache_tokens=4096, max_batch=16) | options)
