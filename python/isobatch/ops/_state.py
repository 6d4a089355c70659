"""What sequences carry from one call to the next."""

from ctypes import byref, c_size_t
from typing import Any, NoReturn

from isobatch._dlpack import View
from isobatch._frameworks import Array, element_of
from isobatch._library import call, integer, make
from isobatch.ops import _structs
from isobatch.ops._call import Call
from isobatch.ops._handles import context


class Slots:
    """An array with a row of bytes for each slot."""

    def __init__(self, like: Call, n_slots: int, slot_bytes: int) -> None:
        if integer("n_slots", n_slots) < 1:
            raise ValueError(f"n_slots is {n_slots}, but must be 1 or more")
        self.array = like.framework.zeros((n_slots, slot_bytes), "uint8")
        self.shape = (n_slots, slot_bytes)

    def struct(self, user: Call, offset: int = 0) -> Any:
        # Read afresh: its owner may have moved or resized the array.
        view = user.read("the state", self.array, self.shape, "uint8")
        return _structs.State(user.address("the state", view) + offset, *view.shape)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a state is private to its process: copy its buffer, or use to_dense")


class State:
    _slots: Slots

    @property
    def buffer(self) -> Array:
        """[n_slots, bytes] of uint8, in a private form. Zero a row to reset a slot, or copy one."""
        return self._slots.array


class KernelState(State):
    _kernel: str
    _kind: Any
    _sizes: dict[str, int]
    _offset = 0

    def _measure(self, user: Call) -> int:
        n_bytes, sizes = c_size_t(), make(self._kind, **self._sizes)
        ops = context(user.device, user.stream)
        call(f"{self._kernel}_slot_bytes", ops.pointer, byref(sizes), byref(n_bytes))
        return n_bytes.value

    def _allocate(self, n_slots: int, like: Array) -> None:
        user = Call("like", like)
        self._slots = Slots(user, n_slots, self._measure(user))


class DenseState(KernelState):
    def _dense_shape(self, n_seqs: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _dense_layout(self, user: Call, view: View) -> dict[str, Any]:
        return {"data": user.address("the dense state", view)}

    def _transfer(self, direction: str, dense: Array, slots: Array) -> Array:
        user = Call("the state", self.buffer) if dense is None else Call("the dense state", dense)
        batch = make(_structs.Batch, n_seqs=self._slots.shape[0], stream=user.stream)
        if slots is not None:
            listed = user.indices("slots", slots, None)
            batch.slots, batch.n_seqs = listed.address, integer("n_seqs", listed.shape[0])
        shape = self._dense_shape(batch.n_seqs)
        if dense is None:
            dense, view = user.output("out", None, shape, "float32")
        else:
            take = user.write if direction == "export" else user.read
            free_columns = self._kernel == "conv"
            view = take("the dense state", dense, [*shape[:-1], None] if free_columns else shape)
        element = element_of("the dense state", view)
        layout = make(_structs.DenseState, element=element, **self._dense_layout(user, view))
        sizes = make(self._kind, **self._sizes, state=self._slots.struct(user, self._offset))
        user.run(f"{self._kernel}_{direction}", byref(batch), byref(sizes), byref(layout))
        return dense

    def to_dense(self, slots: Array = None, *, out: Array = None) -> Array:
        """The slots, by default all, in mamba_ssm's layout. A negative slot gives zeros."""
        return self._transfer("export", out, slots)

    def from_dense(self, dense: Array, slots: Array = None) -> None:
        """Sets the slots, by default all, from mamba_ssm's layout. A negative slot is skipped."""
        if dense is None:
            raise TypeError("dense must be an array, not None")
        self._transfer("import", dense, slots)


class ConvState(DenseState):
    """For `conv`, on the device of the array `like`. Dense, it is [slots, n_channels, width]."""

    _kernel, _kind = "conv", _structs.Conv

    def __init__(self, n_slots: int, n_channels: int, width: int, *, like: Array) -> None:
        self._sizes = dict(n_channels=n_channels, width=width)
        self._allocate(n_slots, like)

    def _dense_shape(self, n_seqs: int) -> tuple[int, ...]:
        return n_seqs, self._sizes["n_channels"], self._sizes["width"]

    def _dense_layout(self, user: Call, view: View) -> dict[str, Any]:
        if view.shape[2] == 0:
            raise ValueError("the dense state has no columns")
        shape, strides = ((axes[0], axes[2], axes[1]) for axes in (view.shape, view.strides))
        turned = view._replace(shape=shape, strides=strides)
        channels_fastest = turned.is_dense() and not view.is_dense()
        layout = super()._dense_layout(user, turned if channels_fastest else view)
        return layout | dict(n_columns=view.shape[2], channels_fastest=channels_fastest)


class ScanState(DenseState):
    """For `scan`, on the device of the array `like`.

    Dense, it is [slots, n_heads, head_width, state_width].
    """

    _kernel, _kind = "scan", _structs.Scan

    def __init__(
        self,
        n_slots: int,
        n_heads: int,
        head_width: int,
        state_width: int,
        n_groups: int = 1,
        *,
        like: Array,
    ) -> None:
        self._sizes = dict(
            n_heads=n_heads, head_width=head_width, state_width=state_width, n_groups=n_groups
        )
        self._allocate(n_slots, like)

    def _dense_shape(self, n_seqs: int) -> tuple[int, ...]:
        return n_seqs, *(self._sizes[name] for name in ("n_heads", "head_width", "state_width"))


class DeltaState(KernelState):
    """For `delta_rule`, on the device of the array `like`. It has no dense form."""

    _kernel, _kind = "delta", _structs.Delta

    def __init__(
        self,
        n_slots: int,
        n_key_heads: int,
        n_value_heads: int,
        key_width: int,
        value_width: int,
        *,
        like: Array,
    ) -> None:
        self._sizes = dict(
            n_key_heads=n_key_heads,
            n_value_heads=n_value_heads,
            key_width=key_width,
            value_width=value_width,
        )
        self._allocate(n_slots, like)


class Mamba2State(State):
    """Made by `Mamba2Mixer.new_state`. Its two parts share its buffer."""

    conv: ConvState
    scan: ScanState

    def __init__(self, _like: Call, _n_slots: int, _slot_bytes: int, _options: Any) -> None:
        self._slots = Slots(_like, _n_slots, _slot_bytes)
        self.conv, self.scan = object.__new__(ConvState), object.__new__(ScanState)
        self.conv._sizes, self.scan._sizes = mixer_sizes(_options)
        self.conv._slots = self.scan._slots = self._slots
        self.scan._offset = self.conv._measure(_like)


def mixer_sizes(options: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Of the convolution and the scan in an isb_mamba2_options."""
    n_channels = options.n_heads * options.head_width + 2 * options.n_groups * options.state_width
    names = ("n_heads", "head_width", "state_width", "n_groups")
    scan = {name: getattr(options, name) for name in names}
    return dict(n_channels=n_channels, width=options.conv_width), scan


def check_state(state: object, kind: type[KernelState], sizes: dict[str, int]) -> KernelState:
    if not isinstance(state, kind):
        raise TypeError(f"state must be a {kind.__name__}, not {type(state).__name__}")
    if state._sizes != sizes:
        raise ValueError(f"the state was made for {state._sizes}, and this call has {sizes}")
    return state


def state_struct(user: Call, state: object, kind: type[KernelState], sizes: dict[str, int]) -> Any:
    if state is None:
        return None
    checked = check_state(state, kind, sizes)
    return checked._slots.struct(user, checked._offset)
