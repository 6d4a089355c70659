"""Times a Llama's prefill on this CPU against PyTorch's bf16, which on a Xeon uses AMX.

    python bench/cpu_pytorch.py MODEL_FOLDER

The folder needs only a config.json: the weights are random. The peer is in torch_models.py. It runs
with plain weights, and with weights that oneDNN has packed in advance. All take turns, and figures
are medians, with the least and the most in brackets.
"""

import argparse
import copy
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import isobatch_runner
import torch
import torch_models
from report import print_table, ratios, spread
from workloads import make_even_workload

TOKENS = 512
SETTLING_SECONDS = 0.25  # for the last engine's threads to stop spinning


def pack(network: torch_models.Network) -> torch_models.Network:
    """As torch.compile does when it freezes a model."""
    reorder, multiply = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise
    packed = copy.copy(network)
    packed.matrices = [[reorder(matrix, TOKENS) for matrix in pair] for pair in network.matrices]
    packed.head = reorder(network.head, 1)
    packed.linear = lambda x, matrix: multiply(x, matrix, None, "none", [], "")
    return packed


def time_peer(
    network: torch_models.Network, tokens: torch.Tensor, mix: torch_models.Mixer
) -> float:
    start = time.perf_counter()
    network.logits(tokens, mix)
    return time.perf_counter() - start


def tokens_a_second(run: Callable[[], float]) -> float:
    time.sleep(SETTLING_SECONDS)
    return TOKENS / run()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)

    model = isobatch_runner.Model(arguments.model, random_weights=True)
    workload = make_even_workload(model.info.vocab_size, 1, TOKENS)
    runner = isobatch_runner.Runner(model, workload, arguments.threads)
    network = torch_models.load(arguments.model, "cpu")
    (mix,) = network.mixers(1, 0, TOKENS).values()
    peers = {"plain weights": network, "packed weights": pack(network)}
    tokens = torch.tensor(workload.prompts)
    runs: list[Callable[[], float]] = [runner.run]
    runs += [partial(time_peer, peer, tokens, mix) for peer in peers.values()]
    turns = [[tokens_a_second(run) for run in runs] for _ in range(1 + arguments.rounds)]
    ours, *others = zip(*turns[1:], strict=True)
    runner.close()

    print(
        f"{model.info.device_name.decode()}, {arguments.threads} threads, {arguments.rounds} rounds"
    )
    print(f"torch {torch.__version__}\n")
    rows = [
        [name, spread(ours, 0), spread(theirs, 0), spread(ratios(ours, theirs), 2, "x")]
        for name, theirs in zip(peers, others, strict=True)
    ]
    print_table([["Prefill, tokens a second", "isobatch", "PyTorch", "Speed"], *rows])


if __name__ == "__main__":
    main()
