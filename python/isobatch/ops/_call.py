"""Checks the arrays of one call against each other, and describes them to the library."""

import math
from collections.abc import Sequence
from ctypes import byref
from dataclasses import KW_ONLY, dataclass
from typing import Any

from isobatch import _driver
from isobatch._dlpack import View
from isobatch._frameworks import Array, element_of, framework_of, to_int32, view_of
from isobatch._library import call, integer, make
from isobatch.ops import _structs
from isobatch.ops._handles import Handle, context

# None stands for any size.
Shape = Sequence[int | None]

_VALUE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint8": 1}


@dataclass(frozen=True, eq=False)
class Batch:
    """Which rows of a buffer belong to which sequence. The other rows are padding.

    Give `cu_seqlens`, which need not cover the buffer; or `seq_idx`, one for each row with -1 for
    padding, and `n_seqs`. Sequence s keeps its state in slot `slots[s]`, by default s, and is
    padding if that is negative. It starts afresh if `resumes[s]` is 0.

    Each is an int32 array on the buffers' device, or a list, which is copied there at each call.
    """

    cu_seqlens: Array = None
    _: KW_ONLY
    seq_idx: Array = None
    n_seqs: int | None = None
    slots: Array = None
    resumes: Array = None


def check_shape(name: str, view: View, shape: Shape) -> None:
    if len(view.shape) != len(shape) or any(
        wanted not in (None, size) for wanted, size in zip(shape, view.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(view.shape)}, and must have [{wanted}]")


def _refuse_strides(name: str, view: View, rule: str) -> ValueError:
    return ValueError(f"{name} has strides {list(view.strides)}, but {rule}: pass a dense copy")


def _outer_strides(name: str, view: View, n_axes: int) -> list[int]:
    """The library reads a stride of 0 as "dense", so it must never see a broadcast's."""
    if not view.is_dense(n_axes):
        raise _refuse_strides(name, view, "the values of each row must be consecutive")
    axes = list(zip(view.shape, view.strides, strict=True))[:n_axes]
    if 0 not in view.shape and any(size > 1 and stride <= 0 for size, stride in axes):
        raise _refuse_strides(name, view, "it may be neither broadcast nor reversed")
    return [stride if size > 1 and 0 not in view.shape else 0 for size, stride in axes]


def _extent(view: View, first_axis: int) -> int:
    axes = list(zip(view.shape, view.strides, strict=True))[first_axis:]
    return (1 + sum((size - 1) * stride for size, stride in axes)) * _VALUE_BYTES[view.dtype]


def _overlap(first: View, second: View) -> bool:
    if first.address > second.address:
        first, second = second, first
    gap = second.address - first.address
    if 0 in first.shape or 0 in second.shape or gap >= _extent(first, 0):
        return False
    # Columns of one buffer interleave without touching.
    step, other = (view.strides[0] * _VALUE_BYTES[view.dtype] for view in (first, second))
    apart = step == other > 0 and _extent(first, 1) <= gap % step <= step - _extent(second, 1)
    return not apart


class Call:
    """Its first array gives the device, the stream and the type of any new arrays."""

    def __init__(self, name: str, first: Array) -> None:
        self.framework = framework_of(first, name)
        self.first = view_of(name, first)
        self.device = self.first.device
        self.stream = self.framework.stream()
        self._views: list[tuple[str, View]] = []
        self._outputs: list[tuple[str, View]] = []

    def read(self, name: str, array: Array, shape: Shape, dtype: str | None = None) -> View:
        """Without a `dtype`, any of floating point."""
        view = self.first if array is self.framework.like else view_of(name, array)
        if view.device != self.device:
            raise ValueError(f"{name} is on {view.device}, and must be on {self.device}")
        if dtype is None:
            element_of(name, view)
        elif view.dtype != dtype:
            raise TypeError(f"{name} is {view.dtype}, and must be {dtype}")
        check_shape(name, view, shape)
        self._views.append((name, view))
        return view

    def write(self, name: str, array: Array, shape: Shape, dtype: str | None = None) -> View:
        view = self.read(name, array, shape, dtype)
        if not view.writable:
            raise ValueError(f"{name} is read-only")
        self._outputs.append(self._views.pop())
        return view

    def output(
        self, name: str, given: Array, shape: tuple[int, ...], dtype: str, any_dtype: bool = True
    ) -> tuple[Array, View]:
        if given is not None:
            return given, self.write(name, given, shape, None if any_dtype else dtype)
        made = self.framework.empty(shape, dtype)
        return made, self.framework.view_new(made)

    def rows(self, name: str, view: View) -> Any:
        (stride,) = _outer_strides(name, view, 1)
        return _structs.Rows(view.address, element_of(name, view), stride)

    def read_rows(self, name: str, array: Array, shape: Shape) -> Any:
        return self.rows(name, self.read(name, array, shape))

    def heads(self, name: str, view: View) -> Any:
        strides = _outer_strides(name, view, len(view.shape) - 1)
        return _structs.HeadRows(view.address, *reversed(strides))

    def address(self, name: str, view: View) -> int:
        if not view.is_dense():
            raise _refuse_strides(name, view, "its values must be consecutive")
        return view.address

    def floats(self, name: str, array: Array, *shape: int) -> int | None:
        if array is None:
            return None
        return self.address(name, self.read(name, array, shape, "float32"))

    def indices(self, name: str, values: Array, length: int | None) -> View:
        if isinstance(values, list | tuple | range):
            values = self.framework.from_host(to_int32(name, values))
        view = self.read(name, values, [length], "int32")
        self.address(name, view)
        return view

    def batch(self, batch: Batch | None, n_tokens: int) -> Any:
        """Without one, all the rows are one sequence."""
        if batch is None:
            batch = Batch(self.framework.span(integer("the number of rows", n_tokens)))
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be a Batch, not {type(batch).__name__}")
        if (batch.cu_seqlens is None) == (batch.seq_idx is None):
            raise ValueError("a Batch needs exactly one of cu_seqlens and seq_idx")
        made = make(_structs.Batch, n_tokens=n_tokens, n_seqs=batch.n_seqs, stream=self.stream)
        if batch.seq_idx is None:
            length = None if batch.n_seqs is None else made.n_seqs + 1
            ends = self.indices("cu_seqlens", batch.cu_seqlens, length)
            made.cu_seqlens, made.n_seqs = ends.address, integer("n_seqs", ends.shape[0] - 1)
        elif batch.n_seqs is None:
            raise ValueError("a Batch with seq_idx needs n_seqs")
        else:
            made.seq_idx = self.indices("seq_idx", batch.seq_idx, n_tokens).address
        for name in ("slots", "resumes"):
            if (values := getattr(batch, name)) is not None:
                setattr(made, name, self.indices(name, values, made.n_seqs).address)
        return made

    def run(self, function: str, *arguments: object, handle: Handle | None = None) -> None:
        """Its first argument is `handle`, or else the stream's isb_ops."""
        for index, (name, output) in enumerate(self._outputs):
            for other_name, other in self._views + self._outputs[:index]:
                if _overlap(output, other):
                    raise ValueError(f"{name} overlaps {other_name}")
        handle = handle or context(self.device, self.stream)
        with handle.lock:
            call(function, handle.pointer, *arguments)
        if self.device != "cpu" and not self.framework.shares_stream:
            _driver.wait(self.device, self.stream)

    def run_batch(self, function: str, batch: Batch | None, arguments: Any) -> None:
        self.run(function, byref(self.batch(batch, self.first.shape[0])), byref(arguments))

    def require(self, what: str, device: str) -> None:
        if device != self.device:
            raise ValueError(f"the {what} is for {device}, and the arrays are on {self.device}")


def positive(name: str, value: float | None) -> float | None:
    """The library reads 0 as the default, and a float holds nothing much smaller than this."""
    if value is not None and not 1e-37 < value < math.inf:
        raise ValueError(f"{name} is {value}, but must be positive and finite")
    return value


def device_name(device: object) -> str:
    """As an array's device is named. Takes a torch.device too."""
    return "cuda:0" if str(device) == "cuda" else str(device)
