"""The forms that prompts and conversations may take."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

import numpy as np

from isobatch._frameworks import to_int32
from isobatch._model import Model
from isobatch._reader import TO_SCORE

# Text, token ids, or vLLM's TextPrompt or TokensPrompt.
Prompt = str | Sequence[int] | np.ndarray | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


class TextPrompt(TypedDict, total=False):
    prompt: str
    cache_salt: str


class TokensPrompt(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt: str  # only to come back in the result
    cache_salt: str


@contextlib.contextmanager
def named(place: str) -> Iterator[None]:
    """Says which of many inputs an error is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{place}: {error}") from None


def list_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    if isinstance(prompts, bytes | bytearray):
        raise TypeError("a prompt must be a string or token ids, not bytes")
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts)
    holds_ids = listed and (isinstance(listed[0], Integral) or getattr(listed[0], "ndim", 1) == 0)
    return [prompts] if holds_ids and not isinstance(listed[0], str) else listed


def list_conversations(messages: Conversation | Sequence[Conversation]) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise TypeError(f"messages must be a list, not {type(messages).__name__}")
    listed = list(messages)
    is_one = listed and (isinstance(listed[0], Mapping) or hasattr(listed[0], "model_dump"))
    return [listed] if is_one else listed


def text_of(prompt: Prompt) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def salt_of(prompt: Prompt) -> str | None:
    return prompt.get("cache_salt") if isinstance(prompt, Mapping) else None


def encode(model: Model, prompt: Prompt, continues: bool = False) -> np.ndarray:
    if isinstance(prompt, Mapping):
        keys = prompt.keys() - {"cache_salt"}
        if not keys or not keys <= {"prompt", "prompt_token_ids"}:
            raise ValueError(f'it needs one key, "prompt" or "prompt_token_ids", not {[*prompt]}')
        prompt = prompt["prompt_token_ids" if "prompt_token_ids" in keys else "prompt"]
    if not isinstance(prompt, str):
        return to_int32("the prompt", prompt)
    if continues:
        return model.parse({"prompt_token_ids": [], "completion": prompt}, TO_SCORE).token_ids
    return model.parse({"prompt": prompt}).token_ids
