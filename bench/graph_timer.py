"""Times GPU kernels from CUDA graphs, taking turns."""

import statistics
from collections.abc import Callable, Mapping

import torch
from report import note, ratios, spread

# One chunk of the scan, so that a decode's time includes the chunk's end.
CALLS = 32
MAX_RELATIVE_GAP = 0.02

Work = Callable[[], torch.Tensor]


class Timer:
    def __init__(self, work: Work, n_calls: int = CALLS) -> None:
        self.work = work
        self.n_calls = n_calls
        work()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for _ in range(n_calls):
                work()

    def microseconds(self, n_replays: int = 1) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        for _ in range(n_replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / self.n_calls / n_replays)


def take_turns(works: list[Work], rounds: int) -> list[list[float]]:
    timers = [Timer(work) for work in works]
    turns = [[timer.microseconds() for timer in timers] for _ in range(rounds)]
    return [list(times) for times in zip(*turns, strict=True)]


def compare(name: str, work: Work, peers: Mapping[str, Work], rounds: int) -> list[str]:
    """A table's row: our time, that of the peer's fastest setting, their ratio and that setting."""
    note(name)
    y = work().flatten().float()
    for peer in peers.values():
        gap = (peer().flatten() - y).norm() / y.norm()
        if not gap < MAX_RELATIVE_GAP:
            raise SystemExit(f"not the same computation: the outputs differ by {gap:.3f}")
    ours, *others = take_turns([work, *peers.values()], rounds)
    setting, best = min(zip(peers, others, strict=True), key=lambda p: statistics.median(p[1]))
    return [name, spread(ours, 1), spread(best, 1), spread(ratios(best, ours), 2, "x"), setting]
