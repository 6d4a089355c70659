"""Llama and Mamba2 in PyTorch, written for speed and with no care for invariance.

Projections that share an input are one product, and torch.compile fuses all that lies between the
libraries' kernels. Weights are random. A step stays at one position, so no length is padded or
masked.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mamba_kernels
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import TEMPERATURE, TOP_K, TOP_P

EPSILON = 1e-5

Mixer = Callable[[int, Tensor], Tensor]

torch._dynamo.config.recompile_limit = 64
compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = partial(
    torch.compile, dynamic=False, fullgraph=True
)


def norm(x: Tensor, gains: Tensor) -> Tensor:
    return (functional.rms_norm(x.float(), gains.shape, eps=EPSILON) * gains).to(gains.dtype)


@compiled
def add_and_norm(residual: Tensor, term: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + term
    return residual, norm(residual, gains)


@compiled
def gate(both: Tensor) -> Tensor:
    gates, values = both.chunk(2, -1)
    return functional.silu(gates) * values


@compiled
def rotate_and_store(heads: Tensor, turns: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns the queries. All are [sequence][token][head][value]."""

    def rotate(x: Tensor) -> Tensor:
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return (x * turns[0] + swapped * turns[1]).to(x.dtype)

    n_kv = keys.shape[2]
    keys.copy_(rotate(heads[:, :, -2 * n_kv : -n_kv]))
    values.copy_(heads[:, :, -n_kv:])
    return rotate(heads[:, :, : -2 * n_kv])


@compiled
def convolve(x: Tensor, kept: Tensor | None, taps: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the inputs that a next step would need."""
    n_kept, n_tokens = len(taps) - 1, x.shape[1]
    window = functional.pad(x, (0, 0, n_kept, 0)) if kept is None else torch.cat([kept, x], 1)
    y = sum(window[:, i : i + n_tokens].float() * taps[i] for i in range(len(taps))) + bias
    return functional.silu(y).to(x.dtype), window[:, -n_kept:].clone()


@compiled
def gate_and_norm(y: Tensor, z: Tensor, gains: Tensor) -> Tensor:
    return norm(y * functional.silu(z.float()), gains)


@compiled
def draw(logits: Tensor) -> Tensor:
    best, tokens = logits.topk(TOP_K)
    chances = (best.float() / TEMPERATURE).softmax(-1)
    chances = chances * (chances.cumsum(-1) - chances < TOP_P)
    return tokens.gather(-1, (chances / -torch.rand_like(chances).log()).argmax(-1, keepdim=True))


class Network(ABC):
    """Blocks that each norm the residual, run a product, a mixer and a product, and add to it."""

    residual_dtype = torch.bfloat16
    linear: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, device: str, vocab_size: int, shapes: list[tuple[int, int, int]]) -> None:
        """A block's shape is its first product's outputs, its second's inputs and the residual."""
        self.device = device
        self.linear = functional.linear
        hidden = shapes[0][2]
        self.gains = [self.noise(hidden, scale=0.1) + 1 for _ in range(len(shapes) + 1)]
        self.embeddings = self.matrix(vocab_size, hidden)
        self.head = self.embeddings.clone()
        made = {s: (self.matrix(s[0], hidden), self.matrix(hidden, s[1])) for s in set(shapes)}
        self.matrices = [[matrix.clone() for matrix in made[shape]] for shape in shapes]

    def noise(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).uniform_(-scale, scale)

    def matrix(self, n_outputs: int, n_inputs: int) -> Tensor:
        return self.noise(n_outputs, n_inputs, scale=(3 / n_inputs) ** 0.5)

    @abstractmethod
    def mixers(self, n_seqs: int, n_earlier: int, n_tokens: int) -> dict[str, Mixer]:
        """What runs between a block's two products, by setting."""

    def logits(self, tokens: Tensor, mix: Mixer) -> Tensor:
        """Of each sequence's last token."""
        term = self.embeddings[tokens]
        residual = torch.zeros_like(term, dtype=self.residual_dtype)
        for index, (first, second) in enumerate(self.matrices):
            residual, x = add_and_norm(residual, term, self.gains[index])
            term = self.linear(mix(index, self.linear(x, first)), second)
        _, x = add_and_norm(residual[:, -1], term[:, -1], self.gains[-1])
        return self.linear(x, self.head)

    def step(self, tokens: Tensor, mix: Mixer) -> Tensor:
        return tokens[:, -1:].copy_(draw(self.logits(tokens, mix)))

    def products(self, n_rows: int) -> Callable[[], Tensor]:
        """The blocks' products alone."""
        widths = {matrix.shape[1] for pair in self.matrices for matrix in pair}
        inputs = {width: self.noise(n_rows, width) for width in widths}

        def multiply() -> Tensor:
            for matrix in (matrix for pair in self.matrices for matrix in pair):
                y = self.linear(inputs[matrix.shape[1]], matrix)
            return y

        return multiply


class Llama(Network):
    def __init__(self, config: dict[str, Any], device: str) -> None:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        n_heads, self.n_kv = config["num_attention_heads"], config["num_key_value_heads"]
        self.width = config.get("head_dim", hidden // n_heads)
        self.theta = config.get("rope_theta", 1e4)
        attention = ((n_heads + 2 * self.n_kv) * self.width, n_heads * self.width, hidden)
        shapes = [attention, (2 * inner, inner, hidden)] * config["num_hidden_layers"]
        super().__init__(device, config["vocab_size"], shapes)

    def turns(self, n_earlier: int, n_tokens: int) -> Tensor:
        frequencies = self.theta ** -(torch.arange(0, self.width, 2) / self.width)
        angles = torch.arange(n_earlier, n_earlier + n_tokens)[:, None, None] * frequencies
        cosines, sines = angles.cos(), angles.sin()
        both = [torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)]
        return torch.stack(both).to(self.device)

    def mixers(self, n_seqs: int, n_earlier: int, n_tokens: int) -> dict[str, Mixer]:
        shape = n_seqs, self.n_kv, n_earlier + n_tokens, self.width
        cache = [self.noise(*shape) for _ in self.matrices]
        turns = self.turns(n_earlier, n_tokens)

        def mix(kernel: SDPBackend, index: int, x: Tensor) -> Tensor:
            if index % 2:
                return gate(x)
            keys, values = cache[index : index + 2]
            new = (t[:, :, n_earlier:].transpose(1, 2) for t in (keys, values))
            queries = rotate_and_store(x.unflatten(-1, (-1, self.width)), turns, *new)
            with sdpa_kernel(kernel):
                y = functional.scaled_dot_product_attention(
                    queries.transpose(1, 2), keys, values, is_causal=n_tokens > 1, enable_gqa=True
                )
            return y.transpose(1, 2).flatten(2)

        mixers: dict[str, Mixer] = {"FlashAttention": partial(mix, SDPBackend.FLASH_ATTENTION)}
        if self.device == "cuda":
            mixers["cuDNN"] = partial(mix, SDPBackend.CUDNN_ATTENTION)
        return mixers


class Mamba2(Network):
    """With its authors' default sizes."""

    residual_dtype = torch.float32
    HEAD_WIDTH, STATE_WIDTH, CONV_WIDTH = 64, 128, 4

    def __init__(self, config: dict[str, Any], device: str) -> None:
        hidden = config["d_model"]
        self.inner = 2 * hidden
        self.n_heads = self.inner // self.HEAD_WIDTH
        self.channels = self.inner + 2 * self.STATE_WIDTH
        shape = (self.inner + self.channels + self.n_heads, self.inner, hidden)
        multiple = config.get("pad_vocab_size_multiple", 8)
        vocab_size = -(-config["vocab_size"] // multiple) * multiple
        super().__init__(device, vocab_size, [shape] * config["n_layer"])
        self.taps, self.bias = self.noise(self.CONV_WIDTH, self.channels), self.noise(self.channels)
        self.d = torch.rand(self.n_heads, device=device)
        self.a, self.dt_bias = -1 - 15 * self.d, self.d - 4
        self.inner_gains = self.noise(self.inner, scale=0.1) + 1

    def mixers(self, n_seqs: int, n_earlier: int, n_tokens: int) -> dict[str, Mixer]:
        shape = n_seqs, self.n_heads, self.HEAD_WIDTH, self.STATE_WIDTH
        narrow = [self.noise(*shape) for _ in self.matrices if n_earlier]
        wide = [state.float() for state in narrow]
        kept = [self.noise(n_seqs, self.CONV_WIDTH - 1, self.channels) for _ in self.matrices]

        def mix(states: list[Tensor], chunk: int, index: int, projected: Tensor) -> Tensor:
            z, x, dt = projected.split([self.inner, self.channels, self.n_heads], -1)
            x, _ = convolve(x, kept[index] if n_earlier else None, self.taps, self.bias)
            x, b, c = x.split([self.inner, self.STATE_WIDTH, self.STATE_WIDTH], -1)
            x = x.unflatten(-1, (-1, self.HEAD_WIDTH))
            last = self.d, self.dt_bias
            if n_earlier:
                y = mamba_kernels.update(states[index], x[:, 0], dt[:, 0], self.a, b, c, *last)
            else:
                y = mamba_kernels.scan(x, dt, self.a, b[:, :, None], c[:, :, None], *last, chunk)
            return gate_and_norm(y.view(z.shape), z, self.inner_gains)

        if n_earlier:
            return {"fp32 state": partial(mix, wide, 0), "bf16 state": partial(mix, narrow, 0)}
        return {f"chunks of {chunk}": partial(mix, [], chunk) for chunk in mamba_kernels.CHUNKS}


def load(folder: Path, device: str) -> Network:
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") == "llama":
        return Llama(config, device)
    if config.get("ssm_cfg") == {"layer": "Mamba2"} and device == "cuda":
        return Mamba2(config, device)
    raise SystemExit(f"{folder}: this peer knows only Llama and, on a GPU, the original Mamba2")
