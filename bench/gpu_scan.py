"""Times the Mamba2 scan on a GPU against mamba_ssm's Triton kernels, at mamba2-2.7b's shape.

    python bench/gpu_scan.py

mamba_ssm's source must be importable; its compiled extensions are not needed. Every contestant runs
from a CUDA graph, and they take turns. Figures are medians, with the least and the most in
brackets.
"""

import argparse
from collections.abc import Callable
from functools import partial

import checkout  # noqa: F401
import torch
from graph_timer import compare, take_turns
from mamba_kernels import CHUNKS, scan, update
from report import print_table, ratios, spread

from isobatch import ops

HEADS, HEAD_WIDTH, STATE_WIDTH = 80, 64, 128


class Case:
    """Random inputs for both contestants."""

    def __init__(self, cu_seqlens: list[int], n_tokens: int, resumes: bool) -> None:
        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(n_tokens, *shape, dtype=torch.bfloat16, device="cuda")

        self.n_seqs = len(cu_seqlens) - 1
        self.x, self.y, self.dt = noise(HEADS, HEAD_WIDTH), noise(HEADS, HEAD_WIDTH), noise(HEADS)
        self.b, self.c = noise(1, STATE_WIDTH), noise(1, STATE_WIDTH)
        self.a = -1 - 15 * torch.rand(HEADS, device="cuda")
        self.d = torch.rand(HEADS, device="cuda")
        self.dt_bias = self.d - 4
        self.state = ops.ScanState(self.n_seqs, HEADS, HEAD_WIDTH, STATE_WIDTH, like=self.x)
        self.batch = ops.Batch(
            torch.tensor(cu_seqlens, dtype=torch.int32, device="cuda"),
            resumes=torch.full([self.n_seqs], int(resumes), dtype=torch.int32, device="cuda"),
        )

    def ours(self) -> torch.Tensor:
        return ops.scan(
            self.x, self.dt, self.a, self.b, self.c, self.d,
            dt_bias=self.dt_bias, dt_softplus=True, batch=self.batch, state=self.state, out=self.y,
        )  # fmt: skip

    def peer_scan(self, chunk: int) -> torch.Tensor:
        """Equal sequences go in as a batch, which spares the peer seq_idx."""
        x, dt, b, c = (t.unflatten(0, (self.n_seqs, -1)) for t in (self.x, self.dt, self.b, self.c))
        return scan(x, dt, self.a, b, c, self.d, self.dt_bias, chunk)

    def peer_update(self, state: torch.Tensor) -> torch.Tensor:
        return update(state, self.x, self.dt, self.a, self.b, self.c, self.d, self.dt_bias)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds

    rows = []
    for n_seqs in (1, 32):
        case = Case(list(range(0, 8193, 8192 // n_seqs)), 8192, resumes=False)
        peers: dict[str, Callable[[], torch.Tensor]] = {
            f"chunks of {chunk}": partial(case.peer_scan, chunk) for chunk in CHUNKS
        }
        rows.append(compare(f"scan of {n_seqs} x {8192 // n_seqs:,}", case.ours, peers, rounds))
    case = Case(list(range(65)), 64, resumes=True)
    state = torch.zeros(64, HEADS, HEAD_WIDTH, STATE_WIDTH, device="cuda")
    peers = {"fp32 state": partial(case.peer_update, state)}
    rows.append(compare("update of 64 sequences", case.ours, peers, rounds))

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {rounds} rounds\n")
    print_table([["microseconds", "isobatch", "mamba_ssm", "ratio", "its fastest setting"], *rows])
    exact, padded = take_turns(
        [Case([0, 10, 15, 37], n_tokens, resumes=False).ours for n_tokens in (37, 128)], rounds
    )
    print(
        f"\n37 tokens take {spread(exact, 2)} microseconds, and padded to 128 "
        f"{spread(padded, 2)}: {spread(ratios(padded, exact), 3, 'x')}."
    )


if __name__ == "__main__":
    main()
