"""Freeing a GPU's memory spoils a graph that is being captured, and garbage may go at any time."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial

_postponed: list[Callable[[], object]] = []


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def release_postponed() -> None:
    with contextlib.suppress(IndexError):
        while _postponed and not is_capturing():
            _postponed.pop(0)()


def release(destroy: Callable[..., object], *arguments: object) -> None:
    """Now, or if a graph is being captured, with the next release or the next new LLM."""
    _postponed.append(partial(destroy, *arguments))
    release_postponed()
