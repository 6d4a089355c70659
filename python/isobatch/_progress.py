"""A progress bar on standard error."""

import sys
import time

_WIDTH = 24
_REDRAW_SECONDS = 0.1


class ProgressBar:
    """If `wanted` is None, it is shown only on a terminal."""

    def __init__(self, wanted: bool | None) -> None:
        self.shown = bool(sys.stderr and sys.stderr.isatty()) if wanted is None else wanted
        self._drawn_at = 0.0
        self._n_drawn = 0

    def update(self, done: int, total: int, text: str) -> None:
        if not self.shown or (
            done != total and time.monotonic() < self._drawn_at + _REDRAW_SECONDS
        ):
            return
        line = f"[{'#' * (_WIDTH * done // total if total else 0):{_WIDTH}}] {text}"
        print(f"\r{line:{self._n_drawn}}", end="", file=sys.stderr, flush=True)
        self._drawn_at, self._n_drawn = time.monotonic(), len(line)

    def close(self) -> None:
        if self._n_drawn:
            print(file=sys.stderr)
        self._n_drawn = 0
