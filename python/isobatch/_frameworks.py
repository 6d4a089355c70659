"""Reads and makes the arrays of each framework. None is imported unless the caller has done so."""

import math
import sys
from typing import Any

import numpy as np

from isobatch import _dlpack
from isobatch._dlpack import View

# Anything with __dlpack__.
Array = Any

ELEMENTS = {"bfloat16": 0, "float16": 1, "float32": 2}  # isb_element
_ALIGNMENT = 64


class Framework:
    """Any producer of DLPack, given one of its arrays. New arrays go on that one's device."""

    # Whether its own work is ordered after what is queued on `stream`.
    shares_stream = False

    def __init__(self, like: Array) -> None:
        self.like = like

    def stream(self) -> int:
        return 0

    def view(self, array: Array) -> View:
        return _dlpack.view(array, self.stream())

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        if hasattr(self.like, "__array_namespace__"):
            space = self.like.__array_namespace__()
            return space.zeros(shape, dtype=getattr(space, dtype), device=self.like.device)
        if _dlpack.device_of(self.like) != "cpu" or dtype == "bfloat16":
            raise TypeError(f"cannot make a {type(self.like).__name__} of {dtype}: pass `out`")
        return NumPy(self.like).zeros(shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.zeros(shape, dtype)

    def view_new(self, array: Array) -> View:
        """Of an array that was made here, and that nobody has seen yet."""
        return framework_of(array).view(array)._replace(writable=True)

    def from_host(self, values: np.ndarray) -> Array:
        if hasattr(self.like, "__array_namespace__"):
            return self.like.__array_namespace__().asarray(values, device=self.like.device)
        return values

    def span(self, n_tokens: int) -> Array:
        """The cu_seqlens of one sequence."""
        return self.from_host(np.array([0, n_tokens], np.int32))

    def to_host(self, array: Array) -> Array:
        """The array if it is dense and on the host, or else such a copy."""
        view = self.view(array)
        if view.device == "cpu" and view.is_dense():
            return array
        return np.ascontiguousarray(np.from_dlpack(array, device="cpu"))


class NumPy(Framework):
    """Not through DLPack, which NumPy refuses for the bfloat16 of ml_dtypes."""

    def view(self, array: Array) -> View:
        size = array.itemsize
        if not size or not array.dtype.isnative or any(step % size for step in array.strides):
            raise ValueError("its values are byte-swapped or not aligned")
        strides = tuple(step // size for step in array.strides)
        address, read_only = array.__array_interface__["data"]
        return View(address, array.shape, strides, array.dtype.name, "cpu", not read_only, array)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        room = np.zeros(n_bytes + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        return room[start : start + n_bytes].view(dtype).reshape(shape)

    def from_host(self, values: np.ndarray) -> Array:
        return values

    def to_host(self, array: Array) -> Array:
        return np.asarray(array, order="C")


class Torch(Framework):
    """Not through DLPack, which is slower and which PyTorch refuses for parameters."""

    shares_stream = True

    def __init__(self, like: Array) -> None:
        super().__init__(like)
        self.torch = sys.modules["torch"]

    def stream(self) -> int:
        if not self.like.is_cuda:
            return 0
        return int(self.torch.cuda.current_stream(self.like.device).cuda_stream)

    def view(self, array: Array) -> View:
        if array.layout != self.torch.strided or array.is_neg() or array.is_nested:
            raise ValueError("it is sparse, nested or lazily negated")
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"it is on {array.device}")
        device = f"cuda:{array.get_device()}" if array.is_cuda else "cpu"
        dtype = str(array.dtype).removeprefix("torch.")
        address = array.data_ptr()
        # A view of storage that was freed, as FSDP frees it, points at its offset from nothing.
        if address == array.storage_offset() * array.element_size():
            address = 0
        return View(address, (*array.shape,), array.stride(), dtype, device, True, array)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.empty(shape, dtype).zero_()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device=self.like.device)

    def from_host(self, values: np.ndarray) -> Array:
        return self.torch.from_numpy(values).to(self.like.device)

    def span(self, n_tokens: int) -> Array:
        # A copy from the host could not be captured in a graph.
        return self.torch.arange(2, dtype=self.torch.int32, device=self.like.device) * n_tokens

    def to_host(self, array: Array) -> Array:
        return array.detach().resolve_neg().cpu().contiguous()


class Jax(Framework):
    def view(self, array: Array) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ValueError("it is being traced, and isobatch works only outside jax.jit")
        return super().view(array.block_until_ready())._replace(writable=False)

    def to_host(self, array: Array) -> Array:
        return np.asarray(array, order="C")


class CuPy(Framework):
    shares_stream = True

    def __init__(self, like: Array) -> None:
        super().__init__(like)
        self.cupy = sys.modules["cupy"]

    def stream(self) -> int:
        with self.like.device:
            return int(self.cupy.cuda.get_current_stream().ptr)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        with self.like.device:
            return self.cupy.zeros(shape, dtype)

    def from_host(self, values: np.ndarray) -> Array:
        with self.like.device:
            return self.cupy.asarray(values)

    def to_host(self, array: Array) -> Array:
        return array.get(order="C")


_KNOWN = (
    ("torch", "Tensor", Torch),
    ("numpy", "ndarray", NumPy),
    ("jax", "Array", Jax),
    ("cupy", "ndarray", CuPy),
)


def framework_of(array: Array, name: str = "an argument") -> Framework:
    for module, array_type, framework in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), array_type, ())):
            return framework(array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be an array with DLPack, not {type(array).__name__}")
    return Framework(array)


def view_of(name: str, array: Array) -> View:
    try:
        view = framework_of(array, name).view(array)
    except (ValueError, BufferError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    if not view.address and 0 not in view.shape:
        raise ValueError(f"{name} has no memory of its own")
    return view


def element_of(name: str, view: View) -> int:
    if view.dtype not in ELEMENTS:
        raise TypeError(f"{name} is {view.dtype}, and must be bfloat16, float16 or float32")
    return ELEMENTS[view.dtype]


def host_view(name: str, array: Array) -> View:
    """Dense and on the host, through a copy if need be."""
    return view_of(name, framework_of(array, name).to_host(array))


def to_numpy(name: str, values: Any) -> np.ndarray:
    """Of a list, or of an array of integers or booleans on any device."""
    if not hasattr(values, "__dlpack__"):
        return np.asarray(values)
    on_host = framework_of(values, name).to_host(values)
    return on_host if isinstance(on_host, np.ndarray) else np.from_dlpack(on_host)


def to_int32(name: str, values: Any, ndim: int = 1) -> np.ndarray:
    given = to_numpy(name, values)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {given.dtype}")
    if given.ndim != ndim:
        raise ValueError(f"{name} has shape {given.shape}, and must have {ndim} dimensions")
    narrow = given.astype(np.int32, order="C")
    if given.dtype != np.int32 and (narrow != given).any():
        raise ValueError(f"{name} holds {given[narrow != given][0]}, which is out of range")
    return narrow
