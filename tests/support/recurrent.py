"""The recurrent kernels of ops.h behind one interface, each with its formula in float64.

A kernel's input is one matrix with a row a token, so that its parts are strided views.
"""

import itertools
import os

import pytest
import torch
import torch.nn.functional as functional
from isobatch_ops import Batch, Conv, DenseState, GatedNorm, Mixer, Ops, Scan, make

DEVICE = os.environ.get("ISOBATCH_TEST_DEVICE", "cpu")
ON_GPU = DEVICE != "cpu"
F32_ELEMENT = 2


def ints(values):
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=DEVICE)


def packed(lengths, n_tokens=None, slots=None, resumes=None):
    cu_seqlens = [0, *itertools.accumulate(lengths)]
    return make(
        Batch,
        n_tokens=cu_seqlens[-1] if n_tokens is None else n_tokens,
        n_seqs=len(lengths),
        cu_seqlens=ints(cu_seqlens),
        slots=ints(slots),
        resumes=ints(resumes),
    )


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape)


def on_device(**tensors):
    return {name: None if value is None else value.to(DEVICE) for name, value in tensors.items()}


def assert_same_bits(got, expected):
    got, expected = (tensor.contiguous().cpu().view(torch.uint8) for tensor in (got, expected))
    assert got.shape == expected.shape
    assert torch.equal(got, expected), f"first differs at {(got != expected).nonzero()[0].tolist()}"


def relative_error(got, expected):
    return ((got.cpu().double() - expected).norm() / expected.norm()).item()


def convolve(x, weight, bias):
    padded = functional.pad(x, (0, 0, weight.shape[1] - 1, 0))
    y = sum(weight[:, i] * padded[i : i + len(x)] for i in range(weight.shape[1]))
    return y if bias is None else y + bias


def recur(x, step, b, c, a, d):
    """x is [tokens][heads][width], b and c [tokens][groups][state]. Returns y and the state."""
    b, c = (t.repeat_interleave(x.shape[1] // t.shape[1], dim=1) for t in (b, c))
    state = torch.zeros(*x.shape[1:], b.shape[2], dtype=torch.float64)
    y = d[:, None] * x
    keeps, scaled = (step * a).exp(), step[:, :, None] * x
    for t in range(len(x)):
        state.mul_(keeps[t, :, None, None]).addcmul_(scaled[t, :, :, None], b[t, :, None])
        y[t] += (state @ c[t, :, :, None])[:, :, 0]
    return y.flatten(1), state


def gated_norm(x, z, weight, n_groups):
    groups = (x if z is None else x * functional.silu(z)).unflatten(1, (n_groups, -1))
    return (groups * (groups.square().mean(2, keepdim=True) + 1e-5).rsqrt()).flatten(1) * weight


class Kernel:
    slot_bytes = 64

    def inputs(self, n_tokens, dtype=torch.bfloat16):
        return torch.randn(n_tokens, self.n_inputs).to(DEVICE, dtype)

    def new_state(self, n_slots, fill=0):
        return torch.full((n_slots, self.slot_bytes), fill, dtype=torch.uint8, device=DEVICE)

    def __call__(self, batch, inputs, state=None, y=None):
        if y is None:
            y = inputs.new_full((len(inputs), self.n_outputs), torch.nan)
        self.run(batch, inputs, y, state)
        return y

    def dense(self, state, slots):
        """All of the slots' states, exported, one row a slot."""
        return torch.zeros(len(slots), 1)


class Transferring(Kernel):
    def transfer(self, direction, state, slots, values, **layout):
        batch = make(Batch, n_seqs=len(slots), slots=ints(slots))
        dense = make(DenseState, data=values, element=F32_ELEMENT, **layout)
        self.ops.run(f"{self.name}_{direction}", batch, self.arguments(state=state), dense)
        return values

    def dense(self, state, slots):
        values = torch.full((len(slots), self.n_dense), torch.nan, device=DEVICE)
        return self.transfer("export", state, slots, values)


class ConvKernel(Transferring):
    name = "conv"

    def __init__(self, ops, n_channels, width, bias=True, silu=True):
        self.ops, self.silu = ops, silu
        self.n_inputs = self.n_outputs = n_channels
        self.n_dense = n_channels * width
        self.weight = torch.randn(n_channels, width)
        self.bias = torch.randn(n_channels) if bias else None
        self.fixed = dict(n_channels=n_channels, width=width, silu=silu)
        self.fixed |= on_device(weight=self.weight, bias=self.bias)
        self.slot_bytes = ops.slot_bytes("conv", self.arguments())

    def arguments(self, **more):
        return make(Conv, **self.fixed, **more)

    def run(self, batch, inputs, y, state):
        self.ops.run("conv_run", batch, self.arguments(x=inputs, y=y, state=state))

    def reference(self, inputs):
        y = convolve(inputs.cpu().double(), self.weight.double(), self.bias)
        return functional.silu(y) if self.silu else y


class ScanKernel(Transferring):
    name = "scan"

    def __init__(self, ops, n_heads, head_width, n_groups, state_width, gate=False, limit=None):
        self.ops, self.gate, self.limit = ops, gate, limit
        self.shape = n_heads, head_width, n_groups, state_width
        self.n_outputs = n_heads * head_width
        self.n_dense = self.n_outputs * state_width
        grouped = n_groups * state_width
        self.parts = [self.n_outputs, grouped, grouped, self.n_outputs, n_heads, -n_heads % 8]
        self.n_inputs = sum(self.parts)
        # From heads that forget at once to heads that remember thousands of tokens.
        self.a = -torch.logspace(-2, 1, n_heads)
        self.d, self.dt_bias = uniform(0, 1, n_heads), uniform(-3, -1, n_heads)
        names = ("n_heads", "head_width", "n_groups", "state_width")
        self.fixed = dict(zip(names, self.shape, strict=True), dt_softplus=True, dt_limit=limit)
        self.fixed |= on_device(a=self.a, d=self.d, dt_bias=self.dt_bias)
        self.slot_bytes = ops.slot_bytes("scan", self.arguments())

    def arguments(self, **more):
        return make(Scan, **self.fixed, **more)

    def run(self, batch, inputs, y, state):
        x, b, c, z, dt, _ = inputs.split(self.parts, dim=1)
        rows = dict(x=x, b=b, c=c, z=z if self.gate else None, dt=dt, y=y)
        self.ops.run("scan_run", batch, self.arguments(state=state, **rows))

    def reference_with_state(self, inputs):
        n_heads, _, n_groups, _ = self.shape
        x, b, c, z, dt, _ = inputs.cpu().double().split(self.parts, dim=1)
        step = functional.softplus(dt + self.dt_bias).clamp(*self.limit or (0, torch.inf))
        b, c = (t.unflatten(1, (n_groups, -1)) for t in (b, c))
        y, state = recur(x.unflatten(1, (n_heads, -1)), step, b, c, self.a.double(), self.d)
        return y * functional.silu(z) if self.gate else y, state

    def reference(self, inputs):
        return self.reference_with_state(inputs)[0]


class NormKernel(Kernel):
    def __init__(self, ops, width, n_groups, gate=True):
        self.ops, self.n_groups, self.gate = ops, n_groups, gate
        self.n_inputs, self.n_outputs = 2 * width, width
        self.weight = uniform(0.5, 1.5, width)
        self.fixed = dict(width=width, n_groups=n_groups, epsilon=1e-5)
        self.fixed |= on_device(weight=self.weight)

    def run(self, batch, inputs, y, state):
        x, z = inputs.chunk(2, dim=1)
        norm = make(GatedNorm, **self.fixed, x=x, z=z if self.gate else None, y=y)
        self.ops.run("gated_norm_run", batch, norm)

    def reference(self, inputs):
        x, z = inputs.cpu().double().chunk(2, dim=1)
        return gated_norm(x, z if self.gate else None, self.weight, self.n_groups)


class MixerKernel(Kernel):
    def __init__(self, ops, hidden, n_heads, head_width, n_groups, state_width, f32=False):
        self.n_inputs = self.n_outputs = hidden
        inner = n_heads * head_width
        channels = inner + 2 * n_groups * state_width
        self.parts = [inner, channels, n_heads]
        self.conv = ConvKernel(ops, channels, 4)
        self.scan = ScanKernel(ops, n_heads, head_width, n_groups, state_width)

        def matrix(n_rows, n_inputs):
            bound = (3 / n_inputs) ** 0.5
            return torch.empty(n_rows, n_inputs, dtype=torch.bfloat16).uniform_(-bound, bound)

        self.weights = dict(
            in_proj_weight=matrix(sum(self.parts), hidden),
            in_proj_bias=uniform(-0.2, 0.2, sum(self.parts)),
            conv1d_weight=self.conv.weight,
            conv1d_bias=self.conv.bias,
            a_log=(-self.scan.a).log(),
            d=self.scan.d,
            dt_bias=self.scan.dt_bias,
            norm_weight=uniform(0.5, 1.5, inner).half(),
            out_proj_weight=matrix(hidden, inner),
            out_proj_bias=uniform(-0.2, 0.2, hidden),
        )
        sizes = dict(n_heads=n_heads, head_width=head_width, n_groups=n_groups, conv_width=4)
        self.mixer = Mixer(
            ops,
            **sizes,
            **self.weights,
            hidden_size=hidden,
            state_width=state_width,
            epsilon=1e-5,
            max_tokens=1024,
            dtype=F32_ELEMENT if f32 else 0,
        )
        self.slot_bytes = self.mixer.slot_bytes

    def __del__(self):
        if hasattr(self, "mixer"):
            self.mixer.close()

    def run(self, batch, inputs, y, state):
        self.mixer.run(batch, inputs, y, state)

    def dense(self, state, slots):
        scan_state = state[:, self.conv.slot_bytes :]
        return torch.cat([self.conv.dense(state, slots), self.scan.dense(scan_state, slots)], 1)

    def reference(self, inputs):
        w = {name: value.double() for name, value in self.weights.items()}
        projected = functional.linear(inputs.cpu().double(), w["in_proj_weight"], w["in_proj_bias"])
        z, channels, dt = projected.split(self.parts, dim=1)
        filler = torch.zeros(len(z), self.scan.parts[-1])
        y = self.scan.reference(torch.cat([self.conv.reference(channels), z, dt, filler], 1))
        normed = gated_norm(y, z, w["norm_weight"], self.scan.shape[2])
        return functional.linear(normed, w["out_proj_weight"], w["out_proj_bias"])


# Sizes that every device takes, and then some that only the CPU does.
KERNELS = {
    "conv4": (ConvKernel, 1032, 4),
    "conv3-plain": (ConvKernel, 64, 3, False, False),
    "conv2": (ConvKernel, 8, 2),
    "scan-groups": (ScanKernel, 6, 64, 2, 128),
    "scan-80-gated": (ScanKernel, 4, 80, 4, 128, True, (0.05, 0.3)),
    "scan-16": (ScanKernel, 3, 16, 1, 64),
    "scan-128": (ScanKernel, 2, 128, 1, 64),
    "norm": (NormKernel, 2 * 2600, 2),
    "norm-plain": (NormKernel, 24, 3, False),
    "mixer": (MixerKernel, 64, 8, 16, 2, 64),
}
if not ON_GPU:
    KERNELS |= {
        "conv-odd": (ConvKernel, 37, 4),
        "scan-odd": (ScanKernel, 6, 7, 3, 19, True),
        "norm-odd": (NormKernel, 3 * 11, 3),
        "mixer-odd": (MixerKernel, 35, 6, 9, 2, 5, True),
    }


@pytest.fixture(name="ops", scope="module")
def ops_fixture(build_folder):
    opened = Ops(build_folder / "libisobatch.so", DEVICE)
    yield opened
    opened.close()


@pytest.fixture(name="kernel", params=KERNELS)
def kernel_fixture(request, ops):
    torch.manual_seed(0)
    kind, *sizes = KERNELS[request.param]
    return kind(ops, *sizes)
