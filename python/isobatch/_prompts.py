"""The forms that prompts and conversations may take."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from isobatch._frameworks import to_int32
from isobatch._model import Model

# Text, token ids, or vLLM's {"prompt": text} or {"prompt_token_ids": ids}.
Prompt = str | Sequence[int] | np.ndarray | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]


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


def encode(model: Model, prompt: Prompt, bare: bool = False) -> np.ndarray:
    if isinstance(prompt, Mapping):
        if len(prompt) != 1 or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
            raise ValueError(f'it needs one key, "prompt" or "prompt_token_ids", not {[*prompt]}')
        (prompt,) = prompt.values()
    if not isinstance(prompt, str):
        return to_int32("the prompt", prompt)
    request = {"prompt": prompt, "add_special_tokens": not bare}
    return model.parse(request).token_ids
