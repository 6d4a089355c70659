"""The kernels that hold their own packed copy of the weights."""

from collections.abc import Mapping
from ctypes import byref, c_size_t
from typing import Any

from isobatch._capture import is_capturing
from isobatch._dlpack import View
from isobatch._frameworks import ELEMENTS, Array, element_of, host_view, view_of
from isobatch._library import fill, function, make
from isobatch.ops import _structs
from isobatch.ops._call import Batch, Call, Shape, check_shape, device_name, positive
from isobatch.ops._handles import Handle, context
from isobatch.ops._recurrent import limit_pair
from isobatch.ops._state import ConvState, Mamba2State, ScanState, check_state, mixer_sizes


class Packed:
    def _choose(self, name: str, weight: Array, device: object, dtype: str) -> int:
        """Sets the device, and returns the isb_element of the products."""
        if is_capturing():
            raise RuntimeError("weights cannot be packed while a graph is being captured")
        view = view_of(name, weight)
        self._device = view.device if device is None else device_name(device)
        if dtype not in ("auto", "bf16", "f32"):
            raise ValueError(f'dtype "{dtype}" is not auto, bf16 or f32')
        if dtype == "auto":
            dtype = "f32" if self._device == "cpu" and view.dtype != "bfloat16" else "bf16"
        return ELEMENTS["bfloat16" if dtype == "bf16" else "float32"]

    def _pack(self, kind: str, options: Any, weights: Mapping[str, View]) -> None:
        for field, view in weights.items():
            setattr(options, field, _structs.Values(view.address, element_of(field, view)))
        self._handle = Handle(kind, context(self._device).pointer, byref(options))
        self._options = options

    def _begin(
        self, x: Array, out: Array, batch: Batch | None, n_inputs: int, n_outputs: int
    ) -> tuple[Call, Array, list[Any]]:
        call = Call("x", x)
        call.require("packed copy of the weights", self._device)
        inputs = call.read("x", x, [None, n_inputs])
        out, outputs = call.output("out", out, (inputs.shape[0], n_outputs), inputs.dtype)
        tokens = byref(call.batch(batch, inputs.shape[0]))
        return call, out, [tokens, call.rows("x", inputs), call.rows("out", outputs)]


def _on_host(name: str, array: Array, shape: Shape) -> View:
    view = host_view(name, array)
    check_shape(name, view, shape)
    return view


class Matmul(Packed):
    """x @ weight.T + bias, summed in float32, for up to `max_tokens` rows.

    `device` is by default the weight's. x and the weight are rounded to `dtype`: "bf16", or on the
    CPU "f32"; "auto" is bf16 on a GPU or for a bfloat16 weight. Use it on one stream at a time, and
    keep it as long as any graph that runs it.
    """

    def __init__(
        self,
        weight: Array,
        bias: Array = None,
        *,
        max_tokens: int = 8192,
        dtype: str = "auto",
        device: object = None,
    ) -> None:
        element = self._choose("weight", weight, device, dtype)
        weights = {"weight": _on_host("weight", weight, [None, None])}
        n_outputs, n_inputs = weights["weight"].shape
        if bias is not None:
            weights["bias"] = _on_host("bias", bias, [n_outputs])
        options = make(_structs.MatmulOptions, n_inputs=n_inputs, n_outputs=n_outputs)
        self._pack("matmul", fill(options, max_tokens=max_tokens, dtype=element), weights)

    def __call__(self, x: Array, *, batch: Batch | None = None, out: Array = None) -> Array:
        sizes = self._options
        call, out, arguments = self._begin(x, out, batch, sizes.n_inputs, sizes.n_outputs)
        call.run("matmul_run", *arguments, handle=self._handle)
        return out


_OPTIONAL = ("in_proj.bias", "conv1d.bias", "out_proj.bias")


def _mixer_shapes(weights: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    """Those that the sizes of three of the weights imply."""

    def shape_of(name: str, ndim: int) -> tuple[int, ...]:
        view = view_of(name, weights[name])
        check_shape(name, view, [None] * ndim)
        return view.shape

    hidden, inner = shape_of("out_proj.weight", 2)
    channels, _, width = shape_of("conv1d.weight", 3)
    heads = shape_of("A_log", 1)
    return {
        "in_proj.weight": (inner + channels + heads[0], hidden),
        "in_proj.bias": (inner + channels + heads[0],),
        "conv1d.weight": (channels, 1, width),
        "conv1d.bias": (channels,),
        "A_log": heads,
        "D": heads,
        "dt_bias": heads,
        "norm.weight": (inner,),
        "out_proj.weight": (hidden, inner),
        "out_proj.bias": (hidden,),
    }


class Mamba2Mixer(Packed):
    """in_proj, the convolution, the scan, the gated norm and out_proj, on [tokens, hidden].

    `weights` is named and shaped as the state_dict of mamba_ssm's Mamba2. The last three arguments,
    and the rules for streams and graphs, are those of `Matmul`.
    """

    def __init__(
        self,
        weights: Mapping[str, Array],
        *,
        n_groups: int = 1,
        epsilon: float = 1e-5,
        dt_limit: tuple[float, float] | None = None,
        max_tokens: int = 8192,
        dtype: str = "auto",
        device: object = None,
    ) -> None:
        shapes = _mixer_shapes(weights)
        if odd := (set(weights) ^ set(shapes)) - set(_OPTIONAL):
            raise ValueError(f"these weights are missing or unknown: {sorted(odd)}")
        hidden, inner = shapes["out_proj.weight"]
        channels, _, width = shapes["conv1d.weight"]
        (n_heads,) = shapes["A_log"]
        if min(n_heads, n_groups) < 1 or inner % n_heads or (channels - inner) % (2 * n_groups):
            raise ValueError(
                f"{inner} values and {channels} channels do not divide "
                f"into {n_heads} heads and {n_groups} groups"
            )
        options = make(
            _structs.MixerOptions,
            dtype=self._choose("in_proj.weight", weights["in_proj.weight"], device, dtype),
            hidden_size=hidden,
            n_heads=n_heads,
            head_width=inner // n_heads,
            n_groups=n_groups,
            state_width=(channels - inner) // (2 * n_groups),
            conv_width=width,
            epsilon=positive("epsilon", epsilon),
            dt_limit=limit_pair(dt_limit),
            max_tokens=max_tokens,
        )
        views = {
            name.replace(".", "_").lower(): _on_host(name, array, shapes[name])
            for name, array in weights.items()
        }
        self._pack("mamba2", options, views)

    def new_state(self, n_slots: int, *, like: Array) -> Mamba2State:
        """Slots at a sequence's start, in an array of the same kind as `like`."""
        call = Call("like", like)
        call.require("mixer", self._device)
        slot_bytes = function("mamba2_slot_bytes", c_size_t)(self._handle.pointer)
        return Mamba2State(call, n_slots, slot_bytes, self._options)

    def __call__(
        self,
        x: Array,
        *,
        batch: Batch | None = None,
        state: Mamba2State | None = None,
        out: Array = None,
    ) -> Array:
        hidden = self._options.hidden_size
        call, out, arguments = self._begin(x, out, batch, hidden, hidden)
        slots = _structs.State()
        if state is not None:
            if not isinstance(state, Mamba2State):
                raise TypeError(f"state must be a Mamba2State, not {type(state).__name__}")
            conv_sizes, scan_sizes = mixer_sizes(self._options)
            check_state(state.conv, ConvState, conv_sizes)
            check_state(state.scan, ScanState, scan_sizes)
            slots = state._slots.struct(call)
        call.run("mamba2_run", *arguments, slots, handle=self._handle)
        return out
