"""Runs workloads step by step, which takes the layer beneath the package's LLM."""

import time
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from workloads import TEMPERATURE, TOP_K, TOP_P, Workload

from isobatch import CompletionOutput, _model, _structs
from isobatch._engine import Engine, Order
from isobatch._library import fill, make
from isobatch._sampling import Request


class Model(_model.Model):
    def __init__(
        self,
        folder: Path,
        device: str = "cpu",
        random_weights: bool = False,
        dtype: str = "bf16",
        quantize: str | None = None,
    ) -> None:
        options = _model.model_options(device, dtype, random_weights, {}, 0)
        fill(options, quantize=quantize)
        super().__init__(folder, None, options, lambda *progress: True)

    def _locate_tokenizer(self, *unused: object) -> None:
        """Workloads are token ids, so none is worth a download."""

    def cache_bytes(self, n_tokens: float) -> float:
        """What attention must read of a sequence's cache."""
        n_passed = max(n_tokens - self.info.window_tokens, 0)
        all_bytes = n_tokens * self.info.cache_bytes_per_token
        return float(all_bytes - n_passed * self.info.window_bytes_per_token)


class Runner:
    """An engine with default limits, for one workload."""

    def __init__(
        self, model: Model, workload: Workload, threads: int, cache_tokens: int = 0
    ) -> None:
        self.model = model
        self.workload = workload
        options = make(
            _structs.EngineOptions,
            threads=threads,
            cache_tokens=cache_tokens,
            no_prefix_cache=not workload.decode_only,
            speculate=_structs.SPECULATE_OFF,
        )
        self.engine = Engine(model, options)

    def close(self) -> None:
        self.engine.close()

    def submit(
        self, prompt: list[int], max_tokens: int, score_from: int = 0, streamed: bool = False
    ) -> Order:
        settings = make(_structs.Request, max_tokens=max_tokens, repetition_penalty=1)
        fill(settings, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P, ignore_eos=True)
        request = Request(settings, np.array(prompt, np.int32), score_from=score_from)
        order = Order([request], streamed)
        self.engine.submit(order)
        return order

    def next_result(self, order: Order) -> CompletionOutput:
        while order.outbox.empty():
            self.engine.step()
        _, outcome = order.outbox.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def score(self, prompt: list[int]) -> list[float]:
        """The log-probabilities of all but the first token."""
        return self.next_result(self.submit(prompt, 0, score_from=1)).logprobs

    def run(self) -> float:
        """Returns the seconds taken."""
        start = time.perf_counter()
        workload = self.workload
        orders = [
            self.submit(prompt, length, streamed=workload.decode_only)
            for prompt, length in zip(workload.prompts, workload.completion_lengths, strict=True)
        ]
        if workload.decode_only:
            self.next_result(orders[0])
            start = time.perf_counter()
        for order in orders:
            while not self.next_result(order).finish_reason:
                pass
        return time.perf_counter() - start


class Decoding:
    """Sequences that are all past their prompts, and go on a step at a time."""

    def __init__(self, model: Model, workload: Workload) -> None:
        self.n_seqs = len(workload.prompts)
        self.runner = Runner(model, workload, 0, cache_tokens=self.n_seqs * workload.longest)
        # All the prompts are done once the last has a token. Only that one reports each step.
        *others, last = zip(workload.prompts, workload.completion_lengths, strict=True)
        self.silent = [self.runner.submit(*request) for request in others]
        self.runner.next_result(self.runner.submit(*last, streamed=True))
        self.cached_tokens = sum(map(len, workload.prompts))  # at least

    def time_steps(self, n_steps: int) -> float:
        """Seconds a step, after one that is not timed."""
        self.runner.engine.step()
        start = time.perf_counter()
        for _ in range(n_steps):
            self.runner.engine.step()
        seconds = time.perf_counter() - start
        if not self.runner.engine.busy or not all(order.outbox.empty() for order in self.silent):
            raise SystemExit("a sequence ended before the clock stopped")
        self.cached_tokens += self.n_seqs * (1 + n_steps)
        return seconds / n_steps

    def close(self) -> None:
        self.runner.close()


def time_from_start(folder: Path, workload: Workload, threads: int) -> float:
    """Seconds to load the weights, make an engine and run the workload."""
    start = time.perf_counter()
    runner = Runner(Model(folder), workload, threads)
    runner.run()
    seconds = time.perf_counter() - start
    runner.close()
    return seconds
