"""Times the gated delta rule on a GPU against flash-linear-attention, at Qwen3.5-9B's shape.

    pip install fla-core
    python bench/gpu_delta.py

Both norm the queries and keys, are given finished gates, and write their final states. They run
from CUDA graphs, and take turns.
"""

import argparse

import checkout  # noqa: F401
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from graph_timer import compare
from report import print_table

from isobatch import ops

KEY_HEADS, VALUE_HEADS, WIDTH = 16, 32, 128


class Case:
    def __init__(self, n_seqs: int, length: int) -> None:
        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(n_seqs * length, *shape, dtype=torch.bfloat16, device="cuda")

        self.n_seqs, self.decodes = n_seqs, length == 1
        self.y = noise(VALUE_HEADS, WIDTH)
        q, k, v = (noise(n_heads, WIDTH) for n_heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS))
        self.inputs = q, k, v, -noise(VALUE_HEADS).float().abs() / 20, noise(VALUE_HEADS).sigmoid()
        self.state = ops.DeltaState(n_seqs, KEY_HEADS, VALUE_HEADS, WIDTH, WIDTH, like=q)
        self.dense_state = torch.zeros(n_seqs, VALUE_HEADS, WIDTH, WIDTH, device="cuda")
        self.batch = ops.Batch(
            torch.arange(n_seqs + 1, dtype=torch.int32, device="cuda") * length,
            resumes=torch.full([n_seqs], int(self.decodes), dtype=torch.int32, device="cuda"),
        )

    def ours(self) -> torch.Tensor:
        return ops.delta_rule(
            *self.inputs, l2_norm=True, batch=self.batch, state=self.state, out=self.y
        )

    def peer(self) -> torch.Tensor:
        q, k, v, g, beta = (t.unflatten(0, (self.n_seqs, -1)) for t in self.inputs)
        rule = fused_recurrent_gated_delta_rule if self.decodes else chunk_gated_delta_rule
        y: torch.Tensor = rule(
            q, k, v, g=g, beta=beta, initial_state=self.dense_state if self.decodes else None,
            output_final_state=True, use_qk_l2norm_in_kernel=True,
        )[0]  # fmt: skip
        return y


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    rows = []
    for n_seqs, length in (64, 1), (1, 8192), (32, 256):
        case = Case(n_seqs, length)
        kind = "recurrent" if case.decodes else "chunked"
        rows.append(compare(f"{n_seqs} x {length:,}", case.ours, {kind: case.peer}, rounds))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {rounds} rounds\n")
    print_table([["microseconds", "isobatch", "fla", "ratio", "its kernel"], *rows])


if __name__ == "__main__":
    main()
