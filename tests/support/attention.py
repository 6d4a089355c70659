"""Attention in float64, and graphs, for the tests of the Python package."""

import itertools
import math

import pytest
import torch

from support.device import DEVICE, ON_GPU

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def positions(n_queries, n_keys):
    """How far each key lies before each query."""
    return torch.arange(n_keys - n_queries, n_keys)[:, None] - torch.arange(n_keys)


def attend(q, k, v, masks, scale=None, soft_cap=None):
    """The output and the base-2 log-sum-exp. Each sequence's mask gives its lengths."""
    q, k, v = (t.cpu().double() for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    n_queries, n_keys = zip(*(mask.shape for mask in masks), strict=True)
    outputs, sums = [], []
    parts = q.split(n_queries), k.split(n_keys), v.split(n_keys), masks
    for queries, keys, values, mask in zip(*parts, strict=True):
        scores = torch.einsum("qhd,khd->qhk", queries, keys) * (scale or q.shape[2] ** -0.5)
        if soft_cap:
            scores = soft_cap * (scores / soft_cap).tanh()
        scores = scores.masked_fill(~mask[:, None], -math.inf)
        outputs.append(torch.einsum("qhk,khd->qhd", scores.softmax(2).nan_to_num(), values))
        sums.append(scores.logsumexp(2) / math.log(2))
    return torch.cat(outputs), torch.cat(sums)


def captured(work):
    """Captures `work` without running it. The returned function replays it for its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay():
        graph.replay()
        return result

    return replay


def run_eagerly_or_from_a_graph(work, in_graph):
    return captured(work)() if in_graph else work()


either_way = pytest.mark.parametrize(
    "in_graph", [False, pytest.param(True, marks=needs_gpu)], ids=["eager", "graph"]
)
