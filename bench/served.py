"""Runs `isobatch serve` on a free port of loopback, for the benchmark and the tests."""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def wait_until(is_done: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


class Server:
    """Leaving its `with` block sends SIGTERM, and requires the exit status 0."""

    def __init__(self, command: Path, *flags: object, env: dict[str, str] | None = None) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name, "log")
        with self.log_path.open("w") as log:
            words = [str(word) for word in (command, "serve", "--port", 0, *flags)]
            self.process = subprocess.Popen(words, stderr=log, env=os.environ | (env or {}))
        pattern = r"at http://127\.0\.0\.1:(\d+)\n"
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log()))
        found = re.search(pattern, self.log())
        if not found:
            raise RuntimeError(self.log())
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            if self.process.wait(120) != 0:
                raise RuntimeError(f"status {self.process.returncode}: {self.log()[-4000:]}")
        finally:
            self.process.kill()
            self.folder.cleanup()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def connect(self, source: str | None = None) -> http.client.HTTPConnection:
        """`source` is another address of loopback, to come from as another client."""
        address = (source, 0) if source else None
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 900, address)
        connection.connect()
        return connection

    def send(
        self, path: str, body: object = None, source: str | None = None, **headers: str
    ) -> http.client.HTTPConnection:
        """A connection on which the request is under way."""
        connection = self.connect(source)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(
        self, path: str, body: object = None, source: str | None = None, **headers: str
    ) -> tuple[int, Any]:
        """The status, and the answer: parsed if it is JSON."""
        connection = self.send(path, body, source, **headers)
        answer = connection.getresponse()
        text = answer.read().decode()
        connection.close()
        is_json = answer.getheader("Content-Type") == "application/json"
        return answer.status, json.loads(text) if is_json else text

    def figure(self, name: str) -> float:
        lines = self.ask("/metrics")[1].splitlines()
        return float(dict(line.split() for line in lines if line[0] != "#")[f"isobatch_{name}"])

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")


def events(stream: str) -> list[Any]:
    """The chunks of a whole stream."""
    *chunks, last, rest = stream.split("\n\n")
    if (last, rest) != ("data: [DONE]", ""):
        raise ValueError(f"the stream ends in {stream[-200:]!r}")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
