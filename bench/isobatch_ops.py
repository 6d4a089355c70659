"""ops.h on PyTorch tensors, for the benchmarks and the tests."""

import ctypes
from ctypes import (
    Structure,
    byref,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
    sizeof,
)
from pathlib import Path

import torch
from isobatch_runner import Error

ELEMENTS = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}


class RefusedError(Exception):
    pass


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def struct(*groups: list[tuple[str, type]]) -> type[Structure]:
    members = [member for group in groups for member in group]
    return type("Struct", (Structure,), {"_fields_": members})


SIZE = fields(c_size_t, "size")
Options = struct(SIZE, fields(c_char_p, "device isa"), fields(c_int32, "threads"))
Rows = struct(fields(c_void_p, "data"), fields(c_int, "element"), fields(c_int64, "stride"))
Values = struct(fields(c_void_p, "data"), fields(c_int, "element"))
State = struct(fields(c_void_p, "data"), fields(c_int32, "n_slots"), fields(c_size_t, "stride"))
Batch = struct(
    SIZE,
    fields(c_int32, "n_tokens n_seqs"),
    fields(c_void_p, "cu_seqlens seq_idx slots resumes stream"),
)
AttentionOptions = struct(
    SIZE,
    fields(c_int32, "n_seqs n_qo_heads n_kv_heads head_dim_qk head_dim_vo"),
    fields(c_void_p, "qo_indptr kv_indptr"),
    fields(c_int32, "page_tokens"),
    fields(c_void_p, "page_indptr pages"),
    fields(c_bool, "causal"),
    fields(c_int32, "window"),
    fields(c_void_p, "mask"),
    fields(c_int64, "mask_bytes"),
    fields(c_bool, "mask_packed"),
    fields(c_float, "scale soft_cap"),
)
HeadRows = struct(fields(c_void_p, "data"), fields(c_int64, "head_stride token_stride page_stride"))
AttentionBuffers = struct(
    SIZE,
    fields(c_int, "element"),
    fields(c_int32, "n_queries n_keys"),
    fields(HeadRows, "q k v out"),
    fields(c_void_p, "lse stream"),
)
Conv = struct(
    SIZE,
    fields(c_int32, "n_channels width"),
    fields(c_void_p, "weight bias"),
    fields(c_bool, "silu"),
    fields(Rows, "x y"),
    fields(State, "state"),
)
Scan = struct(
    SIZE,
    fields(c_int32, "n_heads head_width n_groups state_width"),
    fields(c_void_p, "a d dt_bias"),
    fields(c_bool, "dt_softplus"),
    fields(c_float * 2, "dt_limit"),
    fields(Rows, "x dt b c z y"),
    fields(State, "state"),
)
GatedNorm = struct(
    SIZE,
    fields(c_int32, "width n_groups"),
    fields(c_float, "epsilon"),
    fields(c_void_p, "weight"),
    fields(Rows, "x z y"),
)
DenseState = struct(
    SIZE,
    fields(c_void_p, "data"),
    fields(c_int, "element"),
    fields(c_int32, "n_columns"),
    fields(c_bool, "channels_fastest"),
)
MixerOptions = struct(
    SIZE,
    fields(c_int32, "hidden_size n_heads head_width n_groups state_width conv_width"),
    fields(c_float, "epsilon"),
    fields(c_float * 2, "dt_limit"),
    fields(c_int32, "max_tokens"),
    fields(c_int, "dtype"),
    fields(Values, "in_proj_weight in_proj_bias conv1d_weight conv1d_bias a_log d dt_bias"),
    fields(Values, "norm_weight out_proj_weight out_proj_bias"),
)


def convert(kind: object, value: object) -> object:
    """A tensor as the C type `kind`. A state is a tensor of bytes with a row for each slot."""
    if not isinstance(value, torch.Tensor):
        return value
    if kind is Rows:
        return Rows(value.data_ptr(), ELEMENTS[value.dtype], value.stride(0))
    if kind is HeadRows:
        return HeadRows(value.data_ptr(), value.stride(-2), value.stride(-3), value.stride(0))
    if kind is Values:
        return Values(value.data_ptr(), ELEMENTS[value.dtype])
    if kind is State:
        return State(value.data_ptr(), len(value), value.stride(0))
    return value.data_ptr()


def make(kind: type[Structure], **members: object) -> Structure:
    kinds = {field[0]: field[1] for field in kind._fields_}
    given = {name: convert(kinds[name], v) for name, v in members.items() if v is not None}
    made = kind(size=sizeof(kind), **given)
    made.keeps_alive = members
    return made


class Ops:
    def __init__(self, library: Path, device: str, threads: int = 0) -> None:
        self.library = ctypes.CDLL(str(library.resolve()))
        self.library.isb_mamba2_slot_bytes.restype = c_size_t
        self.device = device
        self.handle = c_void_p()
        options = make(Options, device=device.encode(), threads=threads)
        self.call("isb_ops_create", byref(options), byref(self.handle))

    def close(self) -> None:
        self.library.isb_ops_destroy(self.handle)

    def call(self, function: str, *arguments: object) -> None:
        error = Error()
        if self.library[function](*arguments, byref(error)):
            raise RefusedError(error.message.decode())

    def run(self, function: str, batch: Structure, *arguments: Structure) -> None:
        """Calls isb_`function` on PyTorch's current stream."""
        self.call(f"isb_{function}", self.handle, self.on_stream(batch), *map(byref, arguments))

    def on_stream(self, batch: Structure) -> object:
        if self.device != "cpu":
            batch.stream = torch.cuda.current_stream().cuda_stream
        return byref(batch)

    def slot_bytes(self, kernel: str, sizes: Structure) -> int:
        n_bytes = c_size_t()
        self.call(f"isb_{kernel}_slot_bytes", self.handle, byref(sizes), byref(n_bytes))
        return n_bytes.value


class Mixer:
    def __init__(self, ops: Ops, **options: object) -> None:
        self.ops = ops
        self.handle = c_void_p()
        made = make(MixerOptions, **options)
        ops.call("isb_mamba2_create", ops.handle, byref(made), byref(self.handle))
        self.slot_bytes: int = ops.library.isb_mamba2_slot_bytes(self.handle)

    def close(self) -> None:
        self.ops.library.isb_mamba2_destroy(self.handle)

    def run(
        self, batch: Structure, x: torch.Tensor, y: torch.Tensor, state: torch.Tensor | None
    ) -> None:
        slots = State() if state is None else convert(State, state)
        rows = convert(Rows, x), convert(Rows, y)
        self.ops.call("isb_mamba2_run", self.handle, self.ops.on_stream(batch), *rows, slots)
