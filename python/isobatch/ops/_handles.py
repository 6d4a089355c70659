"""Owns the library's objects, and keeps an isb_ops for each device and stream."""

import contextlib
import os
import threading
import weakref
from ctypes import byref

from isobatch import _driver
from isobatch._capture import release
from isobatch._library import create, function, make
from isobatch.ops import _structs

_contexts: dict[tuple[str, int], "Handle"] = {}
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """An isb_`kind`, which takes one call at a time."""

    def __init__(self, kind: str, *arguments: object) -> None:
        self.pointer = create(f"{kind}_create", *arguments)
        self.lock = threading.Lock()
        # At exit another thread may still be using it.
        destroy = function(f"{kind}_destroy", None)
        weakref.finalize(self, release, destroy, self.pointer).atexit = False
        _handles.add(self)


def context(device: str, stream: int = 0) -> Handle:
    """Streams may run side by side, so each has its own scratch memory. It is never freed."""
    key = device, stream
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
