"""What the library needs to know of an array, and how to learn it through DLPack."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from isobatch._library import fields, struct

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_READ_ONLY, _COPIED = 1, 2

_Tensor = struct(
    "DLTensor",
    fields(c_void_p, "data"),
    fields(c_int32, "device_type device_id ndim"),
    fields(c_uint8, "code bits"),
    fields(c_uint16, "lanes"),
    fields(POINTER(c_int64), "shape strides"),
    fields(c_uint64, "byte_offset"),
)
_Versioned = struct(
    "DLManagedTensorVersioned",
    fields(c_uint32, "major minor"),
    fields(c_void_p, "manager deleter"),
    fields(c_uint64, "flags"),
    fields(_Tensor, "tensor"),
)
_is_named, _contents = (
    ctypes.PYFUNCTYPE(returns, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, returns in (("PyCapsule_IsValid", c_int32), ("PyCapsule_GetPointer", c_void_p))
)


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in values
    dtype: str  # as NumPy names it
    device: str  # "cpu" or "cuda:N"
    writable: bool
    owner: object  # keeps the memory alive

    def is_dense(self, first_axis: int = 0) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(n == 1 or a == b for n, a, b in list(axes)[first_axis:])


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def device_of(array: Any) -> str:
    kind, index = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST):
        raise ValueError(f"its DLPack device type is {int(kind)}, which is neither CPU nor CUDA")
    return f"cuda:{index}" if kind == _CUDA else "cpu"


def view(array: Any, stream: int) -> View:
    """On a GPU, the producer makes the array's contents ready for work on `stream`."""
    device = device_of(array)
    # DLPack calls the default stream 1.
    asked = {} if device == "cpu" else {"stream": stream or 1}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **asked)
    except TypeError:
        capsule = array.__dlpack__(**asked)

    # The capsule is never marked as consumed, so its own destructor gives the array back.
    writable = True
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            raise ValueError(f"it has DLPack version {versioned.major}")
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _COPIED)
    else:
        tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    known = tensor.lanes == 1 and tensor.code in _TYPE_NAMES
    dtype = f"{_TYPE_NAMES[tensor.code]}{tensor.bits}" if known else f"DLPack type {tensor.code}"
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, shape, strides, dtype, device, writable, capsule)
