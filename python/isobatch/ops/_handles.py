"""Owns the library's objects, and keeps an isb_ops for each device and stream."""

import contextlib
import os
import sys
import threading
import weakref
from ctypes import byref, c_void_p

from isobatch import _driver
from isobatch._library import create, function, make
from isobatch.ops import _structs

_contexts: dict[tuple[str, int], "Handle"] = {}
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_unwanted: list[tuple[str, c_void_p]] = []


def is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _destroy(kind: str, pointer: c_void_p) -> None:
    """Freeing a GPU's memory would spoil a graph that is being captured, so it waits its turn."""
    _unwanted.append((kind, pointer))
    with contextlib.suppress(IndexError):
        while not is_capturing():
            kind, pointer = _unwanted.pop()
            function(f"{kind}_destroy", None)(pointer)


class Handle:
    """An isb_`kind`, which takes one call at a time."""

    def __init__(self, kind: str, *arguments: object) -> None:
        self.pointer = create(f"{kind}_create", *arguments)
        self.lock = threading.Lock()
        # At exit another thread may still be using it.
        weakref.finalize(self, _destroy, kind, self.pointer).atexit = False
        _handles.add(self)


def context(device: str, stream: int = 0) -> Handle:
    """Streams may run side by side, so each has its own scratch memory. It is never freed."""
    key = ("cuda:0" if device == "cuda" else device, stream)
    if key not in _contexts:
        options = make(_structs.Options, device=device)
        # Only the default stream, which is never captured, comes with a name that is unchecked.
        with _driver.beside_capture(device) if stream else contextlib.nullcontext():
            _contexts.setdefault(key, Handle("ops", byref(options)))
    return _contexts[key]


def _unlock_all() -> None:
    for handle in _handles:
        handle.lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_all)
