"""An isb_engine: takes orders, runs steps and sends out what they give. For one thread."""

import ctypes
import functools
import itertools
import operator
import queue
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_bool, c_uint64
from dataclasses import dataclass
from typing import Any, NamedTuple

from isobatch import _structs
from isobatch._library import call, create, function
from isobatch._logprobs import Logprob, TokenLogprobs, TopLogprobs, by_token
from isobatch._model import Model
from isobatch._outputs import CompletionOutput, PromptLogprobs
from isobatch._sampling import Reports, Request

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
        self.notify: Callable[[], None] | None = None  # called after each outcome is put there
        self.ids: list[int] = []
        self.n_refused = 0

    def send(self, index: int, outcome: Outcome) -> None:
        self.outbox.put((index, outcome))
        if self.notify:
            self.notify()

    def fail(self, error: BaseException) -> None:
        self.n_refused = len(self.requests)
        for index in range(len(self.requests)):
            self.send(index, error)


@dataclass(slots=True)
class _InFlight:
    order: Order
    index: int
    n_sent: int = 0
    n_sent_bytes: int = 0
    total: float = 0.0  # of the log-probabilities that were sent


class _Reported(NamedTuple):
    """A run of the positions that an isb_result reports."""

    token_ids: list[int]
    logprobs: list[float]
    tops: list[TopLogprobs] | None

    @classmethod
    def of(cls, result: Any, first: int, end: int, n_top: int) -> "_Reported":
        tops, offset = None, result.first_reported
        if n_top:
            starts = range(first * result.n_top, end * result.n_top, result.n_top)
            rows = (result.top_logprobs[start : start + n_top] for start in starts)
            tops = [[(one.token, one.value) for one in row if one.token >= 0] for row in rows]
        return cls(
            result.token_ids[offset + first : offset + end], result.logprobs[first:end], tops
        )

    def as_dicts(self, model: Model) -> list[dict[int, Logprob]]:
        rows = zip(self.token_ids, self.logprobs, self.tops or itertools.repeat([]), strict=False)
        return [by_token(token, logprob, top, model.spell) for token, logprob, top in rows]


def _stop_reason(result: Any, request: Request) -> str | int | None:
    if result.stop_index < 0:
        return None if result.stop_token < 0 else int(result.stop_token)
    stop = request.settings.stop[result.stop_index]
    return ctypes.string_at(stop.text, stop.n_bytes).decode()


def _keep_within(request: Any, max_length: int) -> None:
    """Treats an isb_request as the library does at the end of the model's context."""
    room = max_length - request.n_prompt_tokens
    if room < (1 if request.max_tokens else -request.scores_past_context):
        n_tokens = request.n_prompt_tokens
        raise ValueError(f"the prompt has {n_tokens} tokens, and max_model_len is {max_length}")
    if request.max_tokens and request.min_tokens <= request.max_tokens:
        request.max_tokens = min(request.max_tokens, room)
        request.min_tokens = min(request.min_tokens, room)


class Engine:
    def __init__(
        self, model: Model, options: Any, max_length: int | None = None, draft: Model | None = None
    ) -> None:
        self._model, self._draft = model, draft
        options.draft_model = draft and draft.pointer
        self._max_length = None if max_length == model.info.context_tokens else max_length
        self._pointer = create("engine_create", model.pointer, byref(options))
        self._in_flight: dict[int, _InFlight] = {}
        self._groups = itertools.count(1)
        self._step = function("engine_step")
        self._next_result = function("engine_next_result", POINTER(_structs.Result), quick=True)

    def close(self) -> None:
        function("engine_destroy", None)(self._pointer)
        for left in self._in_flight.values():
            left.order.send(left.index, RuntimeError("the LLM was closed"))

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def stats(self) -> Any:
        """Its isb_engine_stats, as they are now."""
        describe = function("engine_describe", POINTER(_structs.EngineStats), quick=True)
        return _structs.EngineStats.from_buffer_copy(describe(self._pointer).contents)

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
            whole.records, whole.first_record_row = request.records, request.first_record_row
            try:
                if self._max_length:
                    _keep_within(whole, self._max_length)
                call("engine_submit", self._pointer, byref(whole), byref(given), quick=True)
            except Exception as error:
                order.n_refused += 1
                order.send(index, error)
            else:
                self._in_flight[given.value] = _InFlight(order, index)
                order.ids.append(given.value)

    def cancel(self, order: Order) -> None:
        for request_id in order.ids:
            if request_id in self._in_flight:
                function("engine_cancel", c_bool, quick=True)(self._pointer, c_uint64(request_id))

    def reset_prefix_cache(self) -> bool:
        return bool(function("engine_reset_prefix_cache", c_bool)(self._pointer))

    def step(self) -> None:
        # When the device fails, so does every request, and each says why.
        self._step(self._pointer, None)
        while found := self._next_result(self._pointer):
            result = found.contents
            waiting = self._in_flight[result.id]
            waiting.order.send(waiting.index, self._read(result, waiting))
            if result.finish:
                del self._in_flight[result.id]

    def _read(self, result: Any, waiting: _InFlight) -> Outcome:
        if result.finish == _structs.FAILED:
            error: BaseException = result.error.contents.exception()
            return error
        request = waiting.order.requests[waiting.index]
        reports = request.reports or Reports(result.n_top, -1, as_dicts=False)
        prompt_logprobs: PromptLogprobs | None = None
        if request.reports and request.score_from and not waiting.n_sent:
            waiting.n_sent = min(len(request.prompt) - 1, result.n_reported)
            scored = _Reported.of(result, 0, waiting.n_sent, reports.n_prompt_top)
            prompt_logprobs = [None, *scored.as_dicts(self._model)]
        new = _Reported.of(result, waiting.n_sent, result.n_reported, reports.n_completion_top)
        logprobs = new.logprobs
        # One by one, so that a stream's sum is that of the whole.
        waiting.total = functools.reduce(operator.add, logprobs, waiting.total)
        if reports.as_dicts:
            logprobs = list(map(TokenLogprobs.of, logprobs, new.as_dicts(self._model)))
        n_new_bytes = result.text_bytes - waiting.n_sent_bytes
        text = ctypes.string_at(result.text + waiting.n_sent_bytes, n_new_bytes).decode()
        waiting.n_sent, waiting.n_sent_bytes = result.n_reported, result.text_bytes
        return CompletionOutput(
            index=request.sample_index,
            text=text,
            token_ids=new.token_ids,
            logprobs=logprobs,
            top_logprobs=new.tops,
            finish_reason=_FINISH_REASONS.get(result.finish),
            seed=result.seed,
            fingerprint=self._model.info.fingerprint.decode(),
            cumulative_logprob=waiting.total,
            stop_reason=_stop_reason(result, request),
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=result.n_cached_tokens,
        )
