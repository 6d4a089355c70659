"""Hands a trainer's tensors to the library."""

import ctypes
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from isobatch import _driver, _structs
from isobatch._dlpack import View
from isobatch._frameworks import Array, element_of, framework_of, host_view, view_of
from isobatch._library import call, make
from isobatch._model import Model

Weights = Iterable[tuple[str, Array]] | Mapping[str, Array]


class _Given(NamedTuple):
    name: str
    tensor: Array
    view: View  # of the tensor itself, when it was given
    version: int | None
    is_copied: bool


def _version(tensor: Array) -> int | None:
    """PyTorch's count of writes. A slice shares its buffer's, so there it says little."""
    if getattr(tensor, "_base", True) is not None or tensor.is_inference():
        return None
    return int(tensor._version)


def _outline(view: View) -> np.ndarray:
    """An array at the view's addresses, which must never be read: they may be a GPU's."""
    size = 4 if view.dtype == "float32" else 2
    interface = dict(
        version=3,
        typestr=f"<u{size}",
        data=(view.address, True),
        shape=view.shape,
        strides=tuple(size * stride for stride in view.strides),
    )
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _are_head_and_embeddings(*names: str) -> bool:
    return any(n.endswith("lm_head.weight") for n in names) and any("embed" in n for n in names)


def _refuse_shared_memory(given: list[_Given], may_tie: bool) -> None:
    """The library does this for the tensors that it reads in place, but cannot behind a copy."""
    if not any(one.is_copied for one in given):
        return
    outlined = [(one, _outline(one.view)) for one in given]
    reaching: list[tuple[_Given, np.ndarray]] = []
    for one, outline in sorted(outlined, key=lambda pair: pair[0].view.address):
        reaching = [pair for pair in reaching if np.may_share_memory(pair[1], outline)]
        for other, other_outline in reaching:
            is_tied = may_tie and _are_head_and_embeddings(other.name, one.name)
            if other.name != one.name and not is_tied and np.shares_memory(outline, other_outline):
                raise ValueError(
                    f"{other.name} and {one.name} share memory: "
                    "make a call for each filling of a buffer"
                )
        reaching.append((one, outline))


def _refuse_changes(given: list[_Given]) -> None:
    """An iterator may write to a tensor, or free it, once it has yielded it."""
    for one in given:
        if one.is_copied:
            continue
        has_moved = view_of(one.name, one.tensor).address != one.view.address
        if has_moved or _version(one.tensor) != one.version:
            raise ValueError(
                f"{one.name} changed after it was given, and before it was read: "
                "tensors that share memory or do not last need a call each"
            )


class Update:
    """Made on the caller's thread, whose streams it waits for."""

    def __init__(self, weights: Weights, device: str, may_tie: bool) -> None:
        self._views: list[View] = []
        self._tensors: list[Any] = []
        given, streams = [], set()
        for name, tensor in weights.items() if isinstance(weights, Mapping) else weights:
            view = view_of(name, tensor)
            is_copied = view.device not in ("cpu", device) or not view.is_dense()
            self._add(name, host_view(name, tensor) if is_copied else view)
            given.append(_Given(name, tensor, view, _version(tensor), is_copied))
            if view.device != "cpu" and not is_copied:
                streams.add(framework_of(tensor).stream())
        if not given and not isinstance(weights, Collection):
            raise ValueError("the iterator gave no weights: was it used before?")
        _refuse_shared_memory(given, may_tie)
        _refuse_changes(given)
        for stream in streams:
            _driver.wait(device, stream)

    def _add(self, name: str, view: View) -> None:
        tensor = make(
            _structs.NamedTensor,
            name=name,
            data=view.address,
            element=element_of(name, view),
            n_dims=len(view.shape),
            dims=(ctypes.c_int64 * len(view.shape))(*view.shape),
            on_device=view.device != "cpu",
        )
        self._views.append(view)
        self._tensors.append(tensor)

    def apply(self, model: Model) -> None:
        listed = (ctypes.c_void_p * len(self._tensors))(*map(ctypes.addressof, self._tensors))
        call("model_update", model.pointer, listed, ctypes.c_size_t(len(listed)))
