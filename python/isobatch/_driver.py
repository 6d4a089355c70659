"""The little that the package asks of the CUDA driver itself."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

_RELAXED_CAPTURE = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


@functools.cache
def _context(device: str) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), int(device.removeprefix("cuda:")))
    return context


@contextlib.contextmanager
def _entered(device: str) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def wait(device: str, stream: int) -> None:
    with _entered(device):
        _call("cuStreamSynchronize", c_void_p(stream))


@contextlib.contextmanager
def beside_capture(device: str) -> Iterator[None]:
    """Lets this thread allocate without spoiling a graph that is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    with _entered(device):
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            _call("cuThreadExchangeStreamCaptureMode", byref(mode))
