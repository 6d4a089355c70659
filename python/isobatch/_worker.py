"""The thread that owns an engine.

Callers only wait on queues. So their requests share steps, Ctrl-C reaches them at once, and it can
never land between a step and the handing out of its results.
"""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from isobatch._engine import Engine, Order, Outcome

_Value = TypeVar("_Value")


class _Cancel(NamedTuple):
    order: Order


class _Task(NamedTuple):
    action: Callable[[], Any]
    future: Future[Any]

    def fail(self, error: BaseException) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)

    def run(self) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self.action())
            except BaseException as error:
                self.future.set_exception(error)


def _is_last(outcome: Outcome) -> bool:
    return isinstance(outcome, BaseException) or outcome.finished()


class Worker:
    def __init__(self) -> None:
        self.engine: Engine | None = None  # only for its own thread, and so for tasks
        self.closed = False
        self._inbox: queue.SimpleQueue[Order | _Cancel | _Task | None] = queue.SimpleQueue()
        self._held: collections.deque[Order | _Task] = collections.deque()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="isobatch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.closed = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def run(self, order: Order) -> Generator[tuple[int, Outcome], None, None]:
        """Yields outcomes as they come. Closing it early cancels the rest."""
        n_left = len(order.requests)
        try:
            self._send(order)
            while n_left:
                self._refuse_a_child()
                index, outcome = order.outbox.get()
                n_left -= _is_last(outcome)
                yield index, outcome
        finally:
            if n_left:
                self._inbox.put(_Cancel(order))

    async def run_async(self, order: Order) -> AsyncGenerator[tuple[int, Outcome], None]:
        """`run` for asyncio. Cancelling the task that awaits it cancels the rest."""
        import asyncio  # slow to import, and whoever calls this has done so

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        order.notify, n_left = notify, len(order.requests)
        try:
            self._send(order)
            while n_left:
                while order.outbox.empty():
                    await arrived.wait()
                    arrived.clear()
                index, outcome = order.outbox.get()
                n_left -= _is_last(outcome)
                yield index, outcome
        finally:
            if n_left:
                self._inbox.put(_Cancel(order))

    def run_alone(self, action: Callable[[], _Value]) -> _Value:
        """After the requests that came before it, and before any that come later."""
        future: Future[_Value] = Future()
        try:
            self._send(_Task(action, future))
            return future.result()
        finally:
            future.cancel()

    def _refuse_a_child(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("an LLM does not survive fork: make one in each process")

    def _send(self, message: Order | _Task) -> None:
        self._refuse_a_child()
        self._inbox.put(message)
        # Looked at afterwards: while it is false, the thread has yet to empty its inbox.
        if self.closed:
            raise RuntimeError("the LLM was closed")

    def _serve(self) -> None:
        try:
            while not self.closed:
                self._start_held()
                if self.engine and self.engine.busy:
                    self.engine.step()
                elif not self._held:
                    self._take(self._inbox.get())
                while not self._inbox.empty():
                    self._take(self._inbox.get())
        finally:
            self.closed = True
            while not self._inbox.empty():
                self._take(self._inbox.get())
            while self._held:
                self._held.pop().fail(RuntimeError("the LLM was closed"))
            self.drop_engine()

    def _take(self, message: Order | _Cancel | _Task | None) -> None:
        if not isinstance(message, _Cancel):
            self._held.extend([message] if message else [])
        elif message.order in self._held:
            self._held.remove(message.order)
        elif self.engine:
            self.engine.cancel(message.order)

    def _start_held(self) -> None:
        while self._held:
            if isinstance(self._held[0], _Task) and self.engine and self.engine.busy:
                return
            message = self._held.popleft()
            if isinstance(message, _Task):
                message.run()
            elif self.engine:
                self.engine.submit(message)
            else:
                message.fail(RuntimeError("the LLM is asleep: call wake_up"))

    def drop_engine(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.close()
