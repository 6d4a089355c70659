"""Runs the requests of one call to their ends, and loses none that finished."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from isobatch._engine import Order, Outcome
from isobatch._outputs import CompletionOutput
from isobatch._progress import ProgressBar
from isobatch._sampling import Request
from isobatch._worker import Worker

_Result = TypeVar("_Result")


class Call(Generic[_Result]):
    """Gives `output` for each prompt's group of requests. It runs once.

    A refusal raises at once, since no work is done yet. A later failure waits for the rest.
    Whatever is raised, Ctrl-C too, has `results`: that list, with None where a prompt is not done.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Request]],
        output: Callable[[int, list[CompletionOutput]], _Result],
    ) -> None:
        self._groups, self._output = groups, output
        self._order = Order([request for group in groups for request in group], streamed=False)
        self._owners = [index for index, group in enumerate(groups) for _ in group]
        self._done: dict[int, CompletionOutput] = {}
        self._failures: dict[int, BaseException] = {}

    def run(self, worker: Worker, bar: ProgressBar) -> list[_Result]:
        start, n_tokens, total = time.perf_counter(), 0, len(self._owners)
        outcomes = worker.run(self._order)
        with self._keeping_results(), contextlib.closing(bar), contextlib.closing(outcomes):
            bar.update(0, total, f"0 of {total}")
            for index, outcome in outcomes:
                if not self._take(index, outcome):
                    break
                if bar.shown and isinstance(outcome, CompletionOutput):
                    n_tokens += len(outcome.token_ids)
                    rate, n_done = n_tokens / (time.perf_counter() - start), len(self._done)
                    bar.update(n_done, total, f"{n_done} of {total}, {rate:,.0f} tokens/s")
        return self._results()

    async def run_async(self, worker: Worker) -> list[_Result]:
        with self._keeping_results():
            async with contextlib.aclosing(worker.run_async(self._order)) as outcomes:
                async for index, outcome in outcomes:
                    if not self._take(index, outcome):
                        break
        return self._results()

    def _take(self, index: int, outcome: Outcome) -> bool:
        """Says whether to wait for more."""
        if isinstance(outcome, BaseException):
            self._failures.setdefault(self._owners[index], outcome)
            return not self._order.n_refused
        self._done[index] = outcome
        return True

    def _by_prompt(self) -> list[list[CompletionOutput]]:
        finished: list[list[CompletionOutput]] = [[] for _ in self._groups]
        for index in sorted(self._done):
            finished[self._owners[index]].append(self._done[index])
        return finished

    def _results(self) -> list[_Result]:
        return [self._output(index, finished) for index, finished in enumerate(self._by_prompt())]

    @contextlib.contextmanager
    def _keeping_results(self) -> Iterator[None]:
        try:
            yield
            if failures := self._failures:
                first = min(failures)
                others = f" ({len(failures) - 1} more failed too)" if len(failures) > 1 else ""
                raise type(failures[first])(f"prompt {first}: {failures[first]}{others}")
        except BaseException as error:
            error.results = [  # type: ignore[attr-defined]
                self._output(index, finished) if len(finished) == len(self._groups[index]) else None
                for index, finished in enumerate(self._by_prompt())
            ]
            raise
