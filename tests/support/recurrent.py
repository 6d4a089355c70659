"""The recurrent kernels of ops.h behind one interface, each with its formula in float64.

A kernel's input is one matrix with a row a token, so that its parts are strided views.
"""

import itertools

import pytest
import torch
import torch.nn.functional as functional

from isobatch import ops
from support.device import DEVICE, ON_GPU


def ints(values):
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=DEVICE)


def packed(lengths, slots=None):
    return ops.Batch(ints([0, *itertools.accumulate(lengths)]), slots=ints(slots))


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
    def inputs(self, n_tokens, dtype=torch.bfloat16):
        return torch.randn(n_tokens, self.n_inputs).to(DEVICE, dtype)

    def new_state(self, n_slots, fill=0):
        state = self.make_state(n_slots, like=ints([0]))
        state.buffer.fill_(fill)
        return state

    def __call__(self, batch, inputs, state=None, y=None):
        if y is None:
            y = inputs.new_full((len(inputs), self.n_outputs), torch.nan)
        self.run(batch, inputs, y, state)
        return y

    def dense(self, state, slots):
        """All of the slots' states, exported, one row a slot."""
        values = torch.full((len(slots), *self.dense_shape), torch.nan, device=DEVICE)
        return state.to_dense(ints(slots), out=values).flatten(1)


class ConvKernel(Kernel):
    def __init__(self, n_channels, width, bias=True, silu=True):
        self.silu = silu
        self.n_inputs = self.n_outputs = n_channels
        self.dense_shape = n_channels, width
        self.weight = torch.randn(n_channels, width)
        self.bias = torch.randn(n_channels) if bias else None
        self.fixed = dict(on_device(weight=self.weight, bias=self.bias), silu=silu)

    def make_state(self, n_slots, like):
        return ops.ConvState(n_slots, *self.dense_shape, like=like)

    def run(self, batch, inputs, y, state):
        ops.conv(inputs, **self.fixed, batch=batch, state=state, out=y)

    def reference(self, inputs):
        y = convolve(inputs.cpu().double(), self.weight.double(), self.bias)
        return functional.silu(y) if self.silu else y


class ScanKernel(Kernel):
    def __init__(self, n_heads, head_width, n_groups, state_width, gate=False, limit=None):
        self.gate, self.limit = gate, limit
        self.shape = n_heads, head_width, n_groups, state_width
        self.n_outputs = n_heads * head_width
        self.dense_shape = n_heads, head_width, state_width
        grouped = n_groups * state_width
        self.parts = [self.n_outputs, grouped, grouped, self.n_outputs, n_heads, -n_heads % 8]
        self.n_inputs = sum(self.parts)
        # From heads that forget at once to heads that remember thousands of tokens.
        self.a = -torch.logspace(-2, 1, n_heads)
        self.d, self.dt_bias = uniform(0, 1, n_heads), uniform(-3, -1, n_heads)
        self.fixed = on_device(a=self.a, d=self.d, dt_bias=self.dt_bias)
        self.fixed |= dict(dt_softplus=True, dt_limit=limit)

    def make_state(self, n_slots, like):
        return ops.ScanState(n_slots, *self.dense_shape, self.shape[2], like=like)

    def run(self, batch, inputs, y, state):
        x, b, c, z, dt, _ = inputs.split(self.parts, dim=1)
        x, z, y = (t.unflatten(1, self.shape[:2]) for t in (x, z, y))
        b, c = (t.unflatten(1, self.shape[2:]) for t in (b, c))
        z = z if self.gate else None
        ops.scan(x, dt, b=b, c=c, z=z, **self.fixed, batch=batch, state=state, out=y)

    def reference_with_state(self, inputs):
        n_heads, _, n_groups, _ = self.shape
        x, b, c, z, dt, _ = inputs.cpu().double().split(self.parts, dim=1)
        step = functional.softplus(dt + self.dt_bias).clamp(*self.limit or (0, torch.inf))
        b, c = (t.unflatten(1, (n_groups, -1)) for t in (b, c))
        y, state = recur(x.unflatten(1, (n_heads, -1)), step, b, c, self.a.double(), self.d)
        return y * functional.silu(z) if self.gate else y, state

    def reference(self, inputs):
        return self.reference_with_state(inputs)[0]


class DeltaKernel(Kernel):
    """With `raw` it is given what Qwen3.5's layer gives it, and otherwise finished values."""

    def __init__(self, n_key_heads, n_value_heads, key_width, value_width, raw=True):
        self.shape, self.raw = (n_key_heads, n_value_heads, key_width, value_width), raw
        keys, self.n_outputs = n_key_heads * key_width, n_value_heads * value_width
        gates = [n_value_heads, n_value_heads, -2 * n_value_heads % 8]
        self.parts = [keys, keys, self.n_outputs, *gates]
        self.n_inputs = sum(self.parts)
        self.a, self.dt_bias = (
            -torch.logspace(-3, 1.5, n_value_heads),
            uniform(-1, 1, n_value_heads),
        )
        self.fixed = on_device(a=self.a, dt_bias=self.dt_bias) | dict(l2_norm=True)
        self.fixed = self.fixed | dict(beta_sigmoid=True) if raw else dict(scale=0.5)
        self.probe = self.inputs(20)

    def inputs(self, n_tokens, dtype=torch.bfloat16):
        inputs = super().inputs(n_tokens, dtype)
        _, k, _, g, beta, _ = inputs.split(self.parts, dim=1)
        # Keys that are alike, as real ones are, make each token depend on the last few.
        k += 0.7
        if not self.raw:
            k /= (1.5 * self.shape[2]) ** 0.5
            g.abs_().div_(-20)
            beta.sigmoid_()
        return inputs

    def make_state(self, n_slots, like):
        return ops.DeltaState(n_slots, *self.shape, like=like)

    def dense(self, state, slots):
        """It has no dense form, so this gives what follows from a copy of each slot."""
        copy = self.new_state(len(slots))
        copy.buffer.copy_(state.buffer[slots])
        y = self(packed([len(self.probe)] * len(slots)), self.probe.repeat(len(slots), 1), copy)
        return y.view(len(slots), -1)

    def heads(self, inputs):
        q, k, v, g, beta, _ = inputs.split(self.parts, dim=1)
        q, k = (t.unflatten(1, self.shape[::2]) for t in (q, k))
        return q, k, v.unflatten(1, self.shape[1::2]), g, beta

    def run(self, batch, inputs, y, state):
        out = y.unflatten(1, self.shape[1::2])
        ops.delta_rule(*self.heads(inputs), **self.fixed, batch=batch, state=state, out=out)

    def reference(self, inputs):
        q, k, v, g, beta = self.heads(inputs.cpu().double())
        q, k = (t.repeat_interleave(self.shape[1] // self.shape[0], dim=1) for t in (q, k))
        if self.raw:
            q, k = (t * (t.square().sum(2, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
            g, beta = self.a * functional.softplus(g + self.dt_bias), beta.sigmoid()
        state, y = torch.zeros(self.shape[1:], dtype=torch.float64), torch.empty_like(v)
        for t in range(len(inputs)):
            state *= g[t, :, None, None].exp()
            error = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state.addcmul_(k[t, :, :, None], error)
            y[t] = (q[t, :, None] @ state)[:, 0]
        return y.flatten(1) * self.fixed.get("scale", self.shape[2] ** -0.5)


class NormKernel(Kernel):
    def __init__(self, width, n_groups, gate=True):
        self.n_groups, self.gate = n_groups, gate
        self.n_inputs, self.n_outputs = 2 * width, width
        self.weight = uniform(0.5, 1.5, width)
        self.fixed = dict(on_device(weight=self.weight), n_groups=n_groups)

    def make_state(self, n_slots, like):
        """It has none: this is only for the tests that every kernel shares."""
        return ops.ConvState(n_slots, 8, 2, like=like)

    def dense(self, state, slots):
        return torch.zeros(len(slots), 1)

    def run(self, batch, inputs, y, state):
        x, z = inputs.chunk(2, dim=1)
        ops.gated_norm(x, z=z if self.gate else None, **self.fixed, batch=batch, out=y)

    def reference(self, inputs):
        x, z = inputs.cpu().double().chunk(2, dim=1)
        return gated_norm(x, z if self.gate else None, self.weight, self.n_groups)


class HeadNormKernel(NormKernel):
    def __init__(self, width, n_groups):
        super().__init__(width, n_groups)
        self.weight = self.weight[: width // n_groups]
        self.fixed |= dict(on_device(weight=self.weight), by_head=True)

    def reference(self, inputs):
        x, z = inputs.cpu().double().chunk(2, dim=1)
        weight = self.weight.repeat(self.n_groups)
        return gated_norm(x, None, weight, self.n_groups) * functional.silu(z)


class MixerKernel(Kernel):
    def __init__(self, hidden, n_heads, head_width, n_groups, state_width, f32=False):
        self.n_inputs = self.n_outputs = hidden
        inner = n_heads * head_width
        channels = inner + 2 * n_groups * state_width
        self.parts = [inner, channels, n_heads]
        self.conv = ConvKernel(channels, 4)
        self.scan = ScanKernel(n_heads, head_width, n_groups, state_width)

        def matrix(n_rows, n_inputs):
            bound = (3 / n_inputs) ** 0.5
            return torch.empty(n_rows, n_inputs, dtype=torch.bfloat16).uniform_(-bound, bound)

        self.weights = {
            "in_proj.weight": matrix(sum(self.parts), hidden),
            "in_proj.bias": uniform(-0.2, 0.2, sum(self.parts)),
            "conv1d.weight": self.conv.weight[:, None],
            "conv1d.bias": self.conv.bias,
            "A_log": (-self.scan.a).log(),
            "D": self.scan.d,
            "dt_bias": self.scan.dt_bias,
            "norm.weight": uniform(0.5, 1.5, inner).half(),
            "out_proj.weight": matrix(hidden, inner),
            "out_proj.bias": uniform(-0.2, 0.2, hidden),
        }
        dtype = "f32" if f32 else "bf16"
        self.mixer = ops.Mamba2Mixer(
            self.weights, n_groups=n_groups, max_tokens=1024, dtype=dtype, device=DEVICE
        )
        self.make_state = self.mixer.new_state

    def run(self, batch, inputs, y, state):
        self.mixer(inputs, batch=batch, state=state, out=y)

    def dense(self, state, slots):
        parts = self.conv.dense(state.conv, slots), self.scan.dense(state.scan, slots)
        return torch.cat(parts, 1)

    def reference(self, inputs):
        w = {name: value.double() for name, value in self.weights.items()}
        projected = functional.linear(inputs.cpu().double(), w["in_proj.weight"], w["in_proj.bias"])
        z, channels, dt = projected.split(self.parts, dim=1)
        filler = torch.zeros(len(z), self.scan.parts[-1])
        y = self.scan.reference(torch.cat([self.conv.reference(channels), z, dt, filler], 1))
        normed = gated_norm(y, z, w["norm.weight"], self.scan.shape[2])
        return functional.linear(normed, w["out_proj.weight"], w["out_proj.bias"])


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
    "norm-heads": (HeadNormKernel, 19 * 136, 19),
    "delta": (DeltaKernel, 2, 4, 128, 128),
    "delta-plain": (DeltaKernel, 1, 1, 128, 128, False),
    "mixer": (MixerKernel, 64, 8, 16, 2, 64),
}
if not ON_GPU:
    KERNELS |= {
        "conv-odd": (ConvKernel, 37, 4),
        "scan-odd": (ScanKernel, 6, 7, 3, 19, True),
        "norm-odd": (NormKernel, 3 * 11, 3),
        "delta-odd": (DeltaKernel, 2, 6, 19, 151),
        "mixer-odd": (MixerKernel, 35, 6, 9, 2, 5, True),
    }


@pytest.fixture(name="kernel", params=KERNELS)
def kernel_fixture(request):
    torch.manual_seed(0)
    kind, *sizes = KERNELS[request.param]
    return kind(*sizes)
