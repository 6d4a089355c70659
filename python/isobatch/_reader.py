"""The library's reader of requests, which the commands and the server use too."""

import ctypes
import json
import weakref
from collections.abc import Mapping
from ctypes import POINTER, c_int32, c_size_t, c_void_p
from typing import Any

import numpy as np

from isobatch import _structs
from isobatch._library import create, function

TO_GENERATE, TO_SCORE, TO_TOKENIZE = range(3)  # isb_purpose


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    # An OpenAI client's own message, or an array of any framework.
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def to_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=_plain).encode()


class Parsed:
    """An isb_parsed_request."""

    def __init__(self, model: c_void_p, request: Mapping[str, Any], purpose: int) -> None:
        text = to_json(request)
        pointer = create("request_parse", model, text, c_size_t(len(text)), purpose)
        self.pointer = pointer
        destroy = function("parsed_request_destroy", None, quick=True)
        weakref.finalize(self, destroy, pointer).atexit = False
        parsed = ctypes.cast(pointer, POINTER(_structs.ParsedRequest)).contents
        self._request = parsed.request.contents
        self.n_samples: int = parsed.n_samples
        self.n_completion_top: int = parsed.n_completion_top
        self.n_prompt_top: int = parsed.n_prompt_top
        self.date: str | None = parsed.date and parsed.date.decode()

    @property
    def settings(self) -> Any:
        """A copy of its isb_request, which keeps alive the lists that it points to."""
        copied = _structs.Request.from_buffer_copy(self._request)
        copied.owner = self
        return copied

    @property
    def token_ids(self) -> np.ndarray:
        n_bytes = self._request.n_prompt_tokens * ctypes.sizeof(c_int32)
        return np.frombuffer(ctypes.string_at(self._request.prompt or 0, n_bytes), np.int32)
