"""Runs the requests of one call to their ends, and loses none that finished."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from isobatch._engine import Order
from isobatch._outputs import CompletionOutput
from isobatch._progress import ProgressBar
from isobatch._sampling import Request
from isobatch._worker import Worker

_Result = TypeVar("_Result")


def _gather(
    worker: Worker,
    order: Order,
    owners: Sequence[int],
    done: dict[int, CompletionOutput],
    bar: ProgressBar,
) -> None:
    """A refusal raises at once, since no work is done yet. A later failure waits for the rest."""
    failures: dict[int, BaseException] = {}
    start, n_tokens = time.perf_counter(), 0
    with contextlib.closing(bar), contextlib.closing(worker.run(order)) as outcomes:
        bar.update(0, len(owners), f"0 of {len(owners)}")
        for index, outcome in outcomes:
            if isinstance(outcome, BaseException):
                failures.setdefault(owners[index], outcome)
                if order.n_refused:
                    break
                continue
            done[index] = outcome
            if bar.shown:
                n_tokens += len(outcome.token_ids)
                rate = n_tokens / (time.perf_counter() - start)
                text = f"{len(done)} of {len(owners)}, {rate:,.0f} tokens/s"
                bar.update(len(done), len(owners), text)
    if failures:
        first = min(failures)
        others = f" ({len(failures) - 1} more failed too)" if len(failures) > 1 else ""
        raise type(failures[first])(f"prompt {first}: {failures[first]}{others}")


def complete(
    worker: Worker,
    groups: Sequence[Sequence[Request]],
    output: Callable[[int, list[CompletionOutput]], _Result],
    bar: ProgressBar,
) -> list[_Result]:
    """`output` for each prompt's group of requests.

    Whatever is raised, Ctrl-C too, has `results`: that list, with None where a prompt is not done.
    """
    order = Order([request for group in groups for request in group], streamed=False)
    owners = [index for index, group in enumerate(groups) for _ in group]
    done: dict[int, CompletionOutput] = {}

    def by_prompt() -> list[list[CompletionOutput]]:
        finished: list[list[CompletionOutput]] = [[] for _ in groups]
        for index in sorted(done):
            finished[owners[index]].append(done[index])
        return finished

    try:
        _gather(worker, order, owners, done, bar)
    except BaseException as error:
        error.results = [  # type: ignore[attr-defined]
            output(index, finished) if len(finished) == len(groups[index]) else None
            for index, finished in enumerate(by_prompt())
        ]
        raise
    return [output(index, finished) for index, finished in enumerate(by_prompt())]
