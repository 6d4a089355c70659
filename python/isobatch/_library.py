"""Loads libisobatch, calls it, and turns its errors into exceptions."""

import ctypes
import functools
import operator
import os
from pathlib import Path
from typing import Any, TypeVar

# By isb_status.
_EXCEPTIONS: dict[int, type[BaseException]] = {
    1: ValueError,
    2: FileNotFoundError,
    3: ValueError,
    4: NotImplementedError,
    5: MemoryError,
    6: OSError,
    8: KeyboardInterrupt,
}
_INTEGER_BITS = {ctypes.c_int32: 31, ctypes.c_int64: 63, ctypes.c_size_t: 63}


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int32), ("message", ctypes.c_char * 1024))

    def exception(self) -> BaseException:
        return _EXCEPTIONS.get(self.status, RuntimeError)(self.message.decode(errors="replace"))


def native_folder() -> Path:
    """Where the library and the command are: in the package, or in a checkout's build folder."""
    package = Path(__file__).resolve().parent
    if (package / "_native").is_dir():
        return package / "_native"
    return package.parents[1] / os.environ.get("ISOBATCH_BUILD", "build")


@functools.cache
def function(name: str, returns: Any = ctypes.c_int32, quick: bool = False) -> Any:
    """isb_`name`. A quick one keeps the GIL, which would take longer to get back than the call."""
    loader = ctypes.PyDLL if quick else ctypes.CDLL
    found = loader(str(native_folder() / "libisobatch.so.0"))[f"isb_{name}"]
    found.restype = returns
    return found


def call(name: str, *arguments: object, quick: bool = False) -> None:
    """Calls a function that ends with an isb_error."""
    error = Error()
    if function(name, quick=quick)(*arguments, ctypes.byref(error)):
        raise error.exception()


def create(name: str, *arguments: object) -> ctypes.c_void_p:
    """Calls a function that gives one pointer."""
    made = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(made))
    return made


def integer(name: str, value: Any, bits: int = 31) -> int:
    """ctypes would wrap a number that does not fit."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not -(1 << bits) <= number < 1 << bits:
        raise ValueError(f"{name} is {number}, which is out of range")
    return number


def c_string(name: str, value: Any) -> bytes:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"{name} holds a NUL character")
    return encoded


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def struct(c_name: str, *groups: list[tuple[str, Any]]) -> Any:
    """The mirror of a C struct, whose fields have the same names."""
    members = [member for group in groups for member in group]
    return type(c_name, (ctypes.Structure,), {"_fields_": members, "kinds": dict(members)})


SIZE = fields(ctypes.c_size_t, "size")
_Struct = TypeVar("_Struct")


def fill(target: _Struct, **members: Any) -> _Struct:
    """Sets the members that are not None."""
    for name, value in members.items():
        if value is None:
            continue
        kind = target.kinds[name]  # type: ignore[attr-defined]
        if kind in _INTEGER_BITS:
            value = integer(name, value, _INTEGER_BITS[kind])
        elif kind is ctypes.c_char_p:
            value = c_string(name, value)
        try:
            setattr(target, name, value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
    return target


def make(kind: Any, **members: Any) -> Any:
    """A struct that begins with its size."""
    return fill(kind(ctypes.sizeof(kind)), **members)
