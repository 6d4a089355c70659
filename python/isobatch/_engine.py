"""An isb_engine: takes orders, runs steps and sends out what they give. For one thread."""

import ctypes
import itertools
import queue
from collections.abc import Sequence
from ctypes import POINTER, byref, c_bool, c_uint64
from dataclasses import dataclass
from typing import Any

from isobatch import _structs
from isobatch._library import call, create, function
from isobatch._model import Model
from isobatch._outputs import CompletionOutput, TopLogprobs
from isobatch._sampling import Request

_FINISH_REASONS = {_structs.STOP: "stop", _structs.LENGTH: "length"}

Outcome = CompletionOutput | BaseException


class Order:
    """The requests of one call. Its outbox gets (index, outcome) for each, or each new piece.

    A request that the engine refuses counts in `n_refused` before any result comes.
    """

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.requests = requests
        self.streamed = streamed
        self.outbox: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()
        self.ids: list[int] = []
        self.n_refused = 0

    def fail(self, error: BaseException) -> None:
        self.n_refused = len(self.requests)
        for index in range(len(self.requests)):
            self.outbox.put((index, error))


@dataclass(slots=True)
class _InFlight:
    order: Order
    index: int
    n_sent: int = 0
    n_sent_bytes: int = 0


def _top_logprobs(result: Any, first: int) -> list[TopLogprobs] | None:
    n_top = result.n_top
    if not n_top:
        return None
    positions = range(first, result.n_reported)
    rows = (result.top_logprobs[at * n_top : (at + 1) * n_top] for at in positions)
    return [[(entry.token, entry.value) for entry in row if entry.token >= 0] for row in rows]


class Engine:
    def __init__(self, model: Model, options: Any) -> None:
        self._model = model
        self._pointer = create("engine_create", model.pointer, byref(options))
        self._in_flight: dict[int, _InFlight] = {}
        self._groups = itertools.count(1)
        self._step = function("engine_step")
        self._next_result = function("engine_next_result", POINTER(_structs.Result), quick=True)

    def close(self) -> None:
        function("engine_destroy", None)(self._pointer)
        for left in self._in_flight.values():
            left.order.outbox.put((left.index, RuntimeError("the LLM was closed")))

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def submit(self, order: Order) -> None:
        given = c_uint64()
        group = next(self._groups)  # so that calls from several threads take turns
        for index, request in enumerate(order.requests):
            whole = _structs.Request.from_buffer_copy(request.settings)
            whole.prompt, whole.n_prompt_tokens = request.prompt.ctypes.data, len(request.prompt)
            whole.seed, whole.sample_index = request.seed, request.sample_index
            whole.score_from, whole.final_only = request.score_from, not order.streamed
            whole.completion_from, whole.group = request.completion_from, group
            whole.prompt_logits = None if request.logits is None else request.logits.ctypes.data
            try:
                call("engine_submit", self._pointer, byref(whole), byref(given), quick=True)
            except Exception as error:
                order.n_refused += 1
                order.outbox.put((index, error))
            else:
                self._in_flight[given.value] = _InFlight(order, index)
                order.ids.append(given.value)

    def cancel(self, order: Order) -> None:
        for request_id in order.ids:
            if request_id in self._in_flight:
                function("engine_cancel", c_bool, quick=True)(self._pointer, c_uint64(request_id))

    def step(self) -> None:
        # When the device fails, so does every request, and each says why.
        self._step(self._pointer, None)
        while found := self._next_result(self._pointer):
            result = found.contents
            waiting = self._in_flight[result.id]
            waiting.order.outbox.put((waiting.index, self._read(result, waiting)))
            if result.finish:
                del self._in_flight[result.id]

    def _read(self, result: Any, waiting: _InFlight) -> Outcome:
        if result.finish == _structs.FAILED:
            error: BaseException = result.error.contents.exception()
            return error
        first, end, offset = waiting.n_sent, result.n_reported, result.first_reported
        n_new_bytes = result.text_bytes - waiting.n_sent_bytes
        text = ctypes.string_at(result.text + waiting.n_sent_bytes, n_new_bytes).decode()
        waiting.n_sent, waiting.n_sent_bytes = end, result.text_bytes
        return CompletionOutput(
            index=waiting.order.requests[waiting.index].sample_index,
            text=text,
            token_ids=result.token_ids[offset + first : offset + end],
            logprobs=result.logprobs[first:end],
            top_logprobs=_top_logprobs(result, first),
            finish_reason=_FINISH_REASONS.get(result.finish),
            seed=result.seed,
            fingerprint=self._model.info.fingerprint.decode(),
        )
