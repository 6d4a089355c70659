"""Times attention on a GPU against cuDNN's, through PyTorch, in bf16.

    python bench/gpu_attention.py

Every contestant runs from a CUDA graph, and they take turns. Figures are medians, with the least
and the most in brackets.
"""

import argparse
from dataclasses import dataclass
from typing import Any

import checkout  # noqa: F401
import torch
from graph_timer import Work, compare, take_turns
from report import print_table, ratios, spread
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from isobatch import ops

PAGE_TOKENS = 64


@dataclass
class Case:
    """Random inputs for both contestants: equal sequences, each as [token][head][value]."""

    n_seqs: int
    n_queries: int
    n_keys: int
    heads: tuple[int, int] = (32, 8)
    widths: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(self.n_seqs, *shape, dtype=torch.bfloat16, device="cuda")

        self.q = noise(self.n_queries, self.heads[0], self.widths[0])
        self.k, self.v = (noise(self.n_keys, self.heads[1], width) for width in self.widths)
        self.out = noise(self.n_queries, self.heads[0], self.widths[1])

    def starts(self, length: int) -> torch.Tensor:
        return torch.arange(self.n_seqs + 1, dtype=torch.int32) * length

    def ours(self, paged: bool = False, **options: Any) -> Work:
        k, v = self.k.flatten(0, 1), self.v.flatten(0, 1)
        if paged:
            order = torch.randperm(len(k) // PAGE_TOKENS)
            k, v = (t.unflatten(0, (-1, PAGE_TOKENS))[order.argsort()] for t in (k, v))
            options |= {
                "page_tokens": PAGE_TOKENS,
                "page_indptr": self.starts(self.n_keys // PAGE_TOKENS),
                "pages": order.int(),
            }
        starts = self.starts(self.n_queries), self.starts(self.n_keys)
        plan = ops.AttentionPlan(*starts, *self.heads, *self.widths, device="cuda", **options)
        q, out = self.q.flatten(0, 1), self.out.flatten(0, 1)
        return lambda: plan.run(q, k, v, out=out)

    def peers(self) -> dict[str, Work]:
        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return scaled_dot_product_attention(
                    q, k, v, is_causal=self.n_queries > 1, enable_gqa=True
                )

        views = [t.transpose(1, 2) for t in (self.q, self.k, self.v)]
        copies = [t.contiguous() for t in views]
        settings: dict[str, Work] = {
            "tokens first": lambda: attend(*views).transpose(1, 2),
            "heads first": lambda: attend(*copies).transpose(1, 2),
        }
        if self.n_queries == 1:
            groups = self.q.view(self.n_seqs, self.heads[1], -1, self.widths[0])
            settings["a group as queries"] = lambda: attend(groups, *copies[1:])
        return settings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds

    cases = {
        "causal, 1 x 8,192": Case(1, 8192, 8192),
        "causal, 16 x 512": Case(16, 512, 512),
        "causal, 1 x 4,096, 192/128": Case(1, 4096, 4096, (128, 128), (192, 128)),
        "decode, 64 x 2,048": Case(64, 1, 2048),
        "decode, 1 x 32,768": Case(1, 1, 32768),
    }
    rows = [
        compare(name, case.ours(paged=case.n_queries == 1, causal=True), case.peers(), rounds)
        for name, case in cases.items()
    ]
    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, cuDNN {cudnn}, {rounds} rounds\n")
    print_table([["microseconds", "isobatch", "cuDNN", "ratio", "its fastest setting"], *rows])

    case = Case(1, 4096, 4096)
    mask = torch.rand(case.n_queries, case.n_keys) < 0.5
    plain, masked = take_turns([case.ours(), case.ours(mask=mask)], rounds)
    print(
        f"\n1 x 4,096 takes {spread(plain, 1)} microseconds with no mask, and with a random one "
        f"{spread(masked, 1)}: {spread(ratios(masked, plain), 2, 'x')}."
    )


if __name__ == "__main__":
    main()
