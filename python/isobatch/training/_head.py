"""The gradient of the head and its softmax, a slice of rows at a time.

So the logits of all tokens never exist together.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from isobatch.training._parts import Parts, Tensor
from isobatch.training._replay import Later, replaced

_CPU_SLICE_LOGITS, _GPU_SLICE_LOGITS = 1 << 24, 1 << 28


class Scored(NamedTuple):
    """What the engine found for each recorded row."""

    next_tokens: Tensor
    logprobs: Tensor
    places: Tensor  # as in the Recording
    temperature: float
    n_sampled_ids: int
    wants_entropies: bool

    def slices(self, rows: Tensor) -> Any:
        most = _GPU_SLICE_LOGITS if rows.is_cuda else _CPU_SLICE_LOGITS
        return rows.split(max(1, most // self.n_sampled_ids))

    def scale(self, logits: Tensor) -> Tensor:
        """Those that the sampler sees."""
        sampled = logits[:, : self.n_sampled_ids]
        return sampled if self.temperature == 1 else sampled.float() / self.temperature


def _entropies(scored: Scored, logits: Tensor) -> Tensor:
    return torch.special.entr(scored.scale(logits).softmax(-1, dtype=torch.float32)).sum(-1)


def _pull(scored: Scored, rows: Tensor, gradient: Tensor, logits: Tensor) -> Tensor:
    """From the gradient of these rows' log-probabilities and entropies, that of their logits."""
    weights = gradient[:, rows, None] / scored.temperature
    chances = scored.scale(logits).softmax(-1, dtype=torch.float32)
    chosen = scored.next_tokens[rows, None]
    if scored.wants_entropies and weights[1].any():
        terms = torch.special.entr(chances)
        chances.mul_(-weights[0] - weights[1] * terms.sum(-1, keepdim=True))
        pulled = chances.addcmul_(terms, weights[1]).scatter_add_(1, chosen, weights[0])
    else:  # fewer passes over the slice
        chances.scatter_add_(1, chosen, torch.full_like(weights[0], -1))
        pulled = torch.mul(chances, -weights[0], out=torch.empty_like(chances, dtype=logits.dtype))
    n_padding = logits.shape[1] - scored.n_sampled_ids
    return torch.nn.functional.pad(pulled, (0, n_padding)) if n_padding else pulled


class _Head(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, later: Later, scored: Scored, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.later, ctx.scored = later, scored
        ctx.save_for_backward(hidden, *weights)
        if not scored.wants_entropies:
            return scored.logprobs[None].clone()
        flat = hidden.flatten(0, 1)
        slices = [
            _entropies(scored, later(flat[places])) for places in scored.slices(scored.places)
        ]
        return torch.stack([scored.logprobs, torch.cat(slices)])

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, *weights = ctx.saved_tensors
        scored, flat = ctx.scored, hidden.flatten(0, 1)
        of_flat = torch.zeros_like(flat)
        totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        # A loss usually leaves out the prompts.
        for rows in scored.slices(gradient.any(0).nonzero()[:, 0]):
            places, pull = scored.places[rows], functools.partial(_pull, scored, rows, gradient)
            of_flat[places], *others = ctx.later.differentiate(flat[places], weights, pull)
            for total, other in zip(totals, others, strict=True):
                if other is not None:
                    total += other
        return None, None, of_flat.view(hidden.shape), *totals


@contextlib.contextmanager
def scoring(parts: Parts, scored: Scored) -> Iterator[None]:
    """Meanwhile, the model's `logits` are [log-probabilities] or [log-probabilities, entropies]."""
    head, run = parts.head, parts.head.forward

    def forward(hidden: Tensor) -> Tensor:
        later = Later(head, lambda rows: parts.finish_logits(run(rows)), hidden.device.type)
        return _Head.apply(later, scored, hidden, *later.trainable.values())

    with replaced(head, "forward", forward):
        yield
