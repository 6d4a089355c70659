"""Figures taken in turns, with their spread, in Markdown tables."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence

SETTLING_SECONDS = 0.1  # for the last engine's threads to stop spinning, and its GPU step to end


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def take_turns(rounds: int, *contestants: Callable[[], float]) -> list[list[float]]:
    results: list[list[float]] = [[] for _ in contestants]
    for _ in range(rounds):
        for contestant, figures in zip(contestants, results, strict=True):
            time.sleep(SETTLING_SECONDS)
            figures.append(contestant())
    return results


def spread(values: Sequence[float], digits: int, unit: str = "") -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
