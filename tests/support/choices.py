"""The reference's choices of experts and exits: nudged, recorded and replayed.

Rounding tips a few close choices, in any engine, and a token that goes another way has a large
error that says nothing about the arithmetic. So the reference is searched for the same choices.
"""

import contextlib
from unittest import mock

import torch

from support.tiny_models import load_reference, reference_logprobs

CLOSE = 0.05  # the share by which a score may be nudged
N_ROUNDS = 200


class Chooser:
    """Runs a text. Its nudges change which choices are made, and no value."""

    def __init__(self, text, tokens):
        self.text, self.tokens = text, tokens
        self.nudges = {}  # for each choice in a pass, [token, ...]
        self.made = []

    def run(self, model, replays=False):
        """[position, token]: the log-probabilities of `tokens`."""
        earlier, self.made = self.made, []
        topk, choose_exits = torch.topk, getattr(model, "choose_exits", None)

        by_method = model.config.model_type == "granitemoehybrid"
        # A share of a logit says nothing of how close a choice is.
        ranks_logits = model.config.model_type in ("granitemoehybrid", "gpt_oss")

        def choose(shape, decide):
            index = len(self.made)
            nudge = self.nudges.setdefault(index, torch.zeros(shape))
            self.made.append(earlier[index] if replays else decide(1 + nudge))
            return self.made[-1]

        def choose_experts(scores, k, **options):
            shares = scores.float().softmax(-1) if ranks_logits else scores
            chosen = choose(scores.shape, lambda scale: topk(shares * scale, k, **options)[1])
            return scores.gather(-1, chosen), chosen

        def choose_passes(outputs):
            return choose(len(self.text), lambda scale: choose_exits(outputs, scale))

        with (
            mock.patch("torch.topk", choose_experts),
            mock.patch("torch.Tensor.topk", choose_experts)
            if by_method
            else contextlib.nullcontext(),
            mock.patch.object(model, "choose_exits", choose_passes, create=True),
        ):
            return reference_logprobs(model, self.text)[:-1].gather(1, self.tokens)

    def seek(self, model, ours, bound):
        """Each position's largest error, once those over `bound` have tried other close choices."""
        generator = torch.Generator().manual_seed(0)
        best = (ours - self.run(model)).abs().amax(1)
        for _ in range(N_ROUNDS):
            far = (best > bound).nonzero()[:, 0]
            if not len(far):
                break
            before = {index: nudge.clone() for index, nudge in self.nudges.items()}
            for nudge in self.nudges.values():
                size = CLOSE * torch.rand((), generator=generator)
                nudge[far] = size * (2 * torch.rand(nudge[far].shape, generator=generator) - 1)
            errors = (ours - self.run(model)).abs().amax(1)
            no_better = far[errors[far] >= 0.99 * best[far]]
            for index, nudge in self.nudges.items():
                nudge[no_better] = before[index][no_better]
            best = (ours - self.run(model)).abs().amax(1)
        return best


def errors_under_the_same_choices(comparison, folder):
    """Our largest error at each position, and transformers' in bf16 with float32's choices."""
    exact, rounded = load_reference(folder), load_reference(folder, torch.bfloat16)
    choosers = list(map(Chooser, comparison.texts, comparison.tokens))
    theirs = torch.cat(
        [(each.run(exact) - each.run(rounded, replays=True)).abs().amax(1) for each in choosers]
    )
    assert all(each.made for each in choosers)
    values = comparison.ours.split([each.tokens.numel() for each in choosers])
    ours = [
        each.seek(exact, part.view(each.tokens.shape), theirs.max())
        for each, part in zip(choosers, values, strict=True)
    ]
    return torch.cat(ours), theirs
