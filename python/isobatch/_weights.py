"""Hands a trainer's tensors to the library."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from isobatch import _driver, _structs
from isobatch._dlpack import View
from isobatch._frameworks import Array, element_of, framework_of, host_view, view_of
from isobatch._library import call, make
from isobatch._model import Model

Weights = Iterable[tuple[str, Array]] | Mapping[str, Array]

_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def _as_in_files(name: str, tensor: Array) -> Iterator[tuple[str, Array]]:
    """transformers holds a layer's experts in two tensors, and files hold three for each."""
    fused = _FUSED_EXPERTS.fullmatch(name)
    if not fused or len(getattr(tensor, "shape", ())) != 3:
        yield name, tensor
        return
    n_experts, n_rows, _ = tensor.shape
    for expert in range(n_experts):
        if fused[2] == "down_proj":
            yield f"{fused[1]}.{expert}.down_proj.weight", tensor[expert]
        else:
            yield f"{fused[1]}.{expert}.gate_proj.weight", tensor[expert, : n_rows // 2]
            yield f"{fused[1]}.{expert}.up_proj.weight", tensor[expert, n_rows // 2 :]


class Update:
    """Made on the caller's thread, whose streams it waits for."""

    def __init__(self, weights: Weights, device: str) -> None:
        self._views: list[View] = []
        self._tensors: list[Any] = []
        streams = set()
        for given in weights.items() if isinstance(weights, Mapping) else weights:
            for name, tensor in _as_in_files(*given):
                view = view_of(name, tensor)
                if view.device not in ("cpu", device) or not view.is_dense():
                    view = host_view(name, tensor)
                if view.device != "cpu":
                    streams.add(framework_of(tensor).stream())
                self._add(name, view)
        if isinstance(weights, Iterator):
            self._refuse_a_reused_buffer()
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

    def _refuse_a_reused_buffer(self) -> None:
        """Nothing is read until the iterator has ended, when only its last contents are left."""
        names: dict[int, bytes] = {}
        for tensor in self._tensors:
            if tensor.name == b"lm_head.weight":  # it may be tied
                continue
            if (first := names.setdefault(tensor.data, tensor.name)) != tensor.name:
                raise ValueError(
                    f"{first.decode()} and {tensor.name.decode()} share memory: "
                    "an iterator must not fill one buffer again and again"
                )

    def apply(self, model: Model) -> None:
        listed = (ctypes.c_void_p * len(self._tensors))(*map(ctypes.addressof, self._tensors))
        call("model_update", model.pointer, listed, ctypes.c_size_t(len(listed)))
