"""Times whole models on a GPU against PyTorch, compiled and replayed from a CUDA graph.

    python bench/gpu_pytorch.py MODEL_FOLDER...

A folder needs only the config.json of a Llama or a Mamba2, which needs mamba_ssm's source on
PYTHONPATH. The peer is in torch_models.py; a trial finds its fastest setting, and then the two take
turns. Figures are medians, with the least and the most in brackets.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import isobatch_runner
import torch
import torch_models
from graph_timer import Timer, Work
from report import note, print_table, ratios, spread
from workloads import make_even_workload

DECODES = ((1, 2048), (64, 2048))
PREFILLS = ((16, 512), (1, 8192))
STEPS = 32
# The GPU slows as it warms, so each contestant's turn begins with a run that is not timed.
PREFILL_RUNS = 2
TITLES = ["Shape", "Milliseconds", "isobatch", "PyTorch", "Speed", "Its fastest setting"]


def fastest(works: Mapping[str, Work], n_runs: int) -> tuple[str, Callable[[], float]]:
    """The best setting, and a way to take its milliseconds."""
    timers: dict[str, Timer] = {}
    for library in ("cublas", "cublaslt"):
        torch.backends.cuda.preferred_blas_library(library)
        timers |= {f"{library}, {name}": Timer(work, 1) for name, work in works.items()}
    totals = dict.fromkeys(timers, 0.0)
    for name in (*timers, *reversed(timers)):
        totals[name] += timers[name].microseconds(n_runs)
    best = min(totals, key=totals.__getitem__)
    timer = timers[best]
    return best, lambda: timer.microseconds(n_runs) / 1e3


def fastest_step(
    network: torch_models.Network, n_seqs: int, n_earlier: int, n_tokens: int
) -> tuple[str, Callable[[], float]]:
    tokens = torch.randint(len(network.head), (n_seqs, n_tokens), device="cuda")
    mixers = network.mixers(n_seqs, n_earlier, n_tokens)
    works = {name: partial(network.step, tokens, mix) for name, mix in mixers.items()}
    return fastest(works, STEPS if n_earlier else PREFILL_RUNS)


def make_rows(
    ours: Callable[[], float], peers: dict[str, tuple[str, Callable[[], float]]], rounds: int
) -> list[list[str]]:
    turns = [[ours(), *(peer() for _, peer in peers.values())] for _ in range(rounds)]
    own, *others = zip(*turns, strict=True)
    return [
        [name, spread(own, 2), spread(times, 2), spread(ratios(times, own), 2, "x"), setting]
        for (name, (setting, _)), times in zip(peers.items(), others, strict=True)
    ]


def compare_decode(
    model: isobatch_runner.Model, network: torch_models.Network, shape: tuple[int, int], rounds: int
) -> list[list[str]]:
    """Our context grows, and is on average where the peer's stays."""
    n_seqs, context = shape
    n_timed = rounds * (STEPS + 1)
    workload = make_even_workload(
        model.info.vocab_size, n_seqs, context - n_timed // 2, n_timed + n_seqs + 1
    )
    peers = {f"decode, {n_seqs} x {context:,}": fastest_step(network, n_seqs, context - 1, 1)}
    decoding = isobatch_runner.Decoding(model, workload)

    def milliseconds() -> float:
        seconds = decoding.time_steps(STEPS)
        torch.cuda.synchronize()  # the step that we run ahead must not slow the peer
        return 1e3 * seconds

    rows = make_rows(milliseconds, peers, rounds)
    decoding.close()
    return rows


def compare_prefill(
    model: isobatch_runner.Model, network: torch_models.Network, shape: tuple[int, int], rounds: int
) -> list[list[str]]:
    workload = make_even_workload(model.info.vocab_size, *shape)
    peers = {f"prefill, {workload.name}": fastest_step(network, shape[0], 0, shape[1])}
    if shape == PREFILLS[0]:
        works = {"no other kernel": network.products(workload.timed_tokens)}
        peers["against its products alone"] = fastest(works, PREFILL_RUNS)
    runner = isobatch_runner.Runner(model, workload, 0, cache_tokens=2 * workload.timed_tokens)

    def milliseconds() -> float:
        runner.run()
        return 1e3 * sum(runner.run() for _ in range(PREFILL_RUNS)) / PREFILL_RUNS

    rows = make_rows(milliseconds, peers, rounds)
    runner.close()
    return rows


def compare(folder: Path, rounds: int) -> list[list[str]]:
    network = torch_models.load(folder, "cuda")
    model = isobatch_runner.Model(folder, "cuda", random_weights=True)
    rows = []
    for contest, shapes in ((compare_decode, DECODES), (compare_prefill, PREFILLS)):
        for shape in shapes:
            torch.cuda.empty_cache()
            rows += [[folder.name, *row] for row in contest(model, network, shape, rounds)]
            note(" ".join(rows[-1]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help="folders with a config.json")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    rows = [row for folder in arguments.models for row in compare(folder, arguments.rounds)]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.rounds} rounds\n")
    print_table([TITLES, *rows])


if __name__ == "__main__":
    main()
