"""Compares the server's throughput with the command line's, and watches its memory.

    python bench/server.py MODEL [ENGINE FLAG]...

The two take turns at the same requests, 32 at a time. The server streams its answers. Figures are
medians, with the least and the most in brackets.

It also counts the steps that a 2-token request waits for its first token behind n=256, and behind
a prompt that nearly fills the context.
"""

import argparse
import json
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from report import note, ratios, spread
from served import Server, wait_until

CLIENTS = 32
NEW_TOKENS = 64

Request = dict[str, Any]


def make_requests(count: int, lengths: range, max_tokens: int) -> list[Request]:
    draw = random.Random(0)
    return [
        {
            "prompt": [draw.randrange(200) for _ in range(draw.choice(lengths))],
            "max_tokens": max_tokens,
            "seed": seed,
            "ignore_eos": True,
        }
        for seed in range(count)
    ]


def offline_seconds(command: Path, flags: list[str], requests: list[Request]) -> float:
    """Timed from when the last request but these is answered, so that loading does not count."""
    words = [str(command), "generate", "--input", "-", *flags]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdin
        assert job.stdout
        for batch in (requests[:CLIENTS], requests):
            lines = [one | {"prompt": None, "prompt_token_ids": one["prompt"]} for one in batch]
            start = time.perf_counter()
            with ThreadPoolExecutor(1) as reader:
                answers = reader.map(job.stdout.readline, [-1] * len(lines))
                print(*map(json.dumps, lines), sep="\n", file=job.stdin, flush=True)
                if not all("token_ids" in answer for answer in answers):
                    raise SystemExit("a request failed")
        return time.perf_counter() - start


def served_seconds(server: Server, requests: list[Request]) -> float:
    def ask(request: Request) -> bool:
        status, stream = server.ask("/v1/completions", request | {"stream": True})
        return status == 200 and '"finish_reason":"length"' in stream

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        if not all(clients.map(ask, requests)):
            raise SystemExit("a request failed")
    return time.perf_counter() - start


def count_steps_behind(server: Server, load: Request) -> tuple[int, float]:
    """Steps that end between sending a request and its first token, and the seconds they take.

    The count includes the step that was under way, and the one that gives the token.
    """
    holder = server.send("/v1/completions", load)
    wait_until(lambda: server.figure("sequences_running") > 0)
    short = {"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True, "stream": True}
    start, n_steps = time.perf_counter(), server.figure("steps_total")
    asker = server.send("/v1/completions", short)
    if asker.getresponse().status != 200:
        raise SystemExit("a request failed")
    waited = int(server.figure("steps_total") - n_steps), time.perf_counter() - start
    asker.close()
    holder.close()
    wait_until(lambda: server.figure("sequences_running") == 0)
    return waited


def report_waits(server: Server) -> None:
    context = server.ask("/v1/models")[1]["data"][0]["max_model_len"]
    n_tokens = min(12_000, context - NEW_TOKENS)
    (many,) = make_requests(1, range(8, 9), NEW_TOKENS)
    (long,) = make_requests(1, range(n_tokens, n_tokens + 1), NEW_TOKENS)
    for name, load in (("n=256", many | {"n": 256}), (f"a prompt of {n_tokens:,} tokens", long)):
        n_steps, seconds = count_steps_behind(server, load)
        print(f"Behind {name}, a 2-token request starts in {n_steps} steps ({seconds:.2f} s).")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument(
        "--command", type=Path, default=Path(__file__).parents[1] / "build/isobatch"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=3 * CLIENTS)
    parser.add_argument("--memory-requests", type=int, default=10_000)
    arguments, more = parser.parse_known_args()
    flags = ["--model", arguments.model, "--max-batch", str(CLIENTS), "--quiet"]
    flags += ["--speculate", "off", *more]

    requests = make_requests(arguments.requests, range(8, 64), NEW_TOKENS)
    offline, served = [], []
    for _ in range(arguments.rounds):
        note("a round")
        uncached = [*flags, "--no-prefix-cache"]
        offline.append(offline_seconds(arguments.command, uncached, requests))
        with Server(arguments.command, *uncached) as server:
            served_seconds(server, requests[:CLIENTS])
            served.append(served_seconds(server, requests))
    if arguments.rounds:
        rates = [[len(requests) * NEW_TOKENS / t for t in times] for times in (offline, served)]
        print(
            f"Generated tokens a second: {spread(rates[0], 0)} offline and {spread(rates[1], 0)} "
            f"served: {spread(ratios(offline, served), 3, 'x')}."
        )

    with Server(arguments.command, *flags) as server:
        report_waits(server)

    requests = make_requests(arguments.memory_requests, range(1, 4), 2)
    with Server(arguments.command, *flags) as server:
        for start in range(0, len(requests), 2000):
            served_seconds(server, requests[start : start + 2000])
            done = min(start + 2000, len(requests))
            print(f"After {done:,} requests: {server.resident_bytes() / 1e6:.1f} MB resident.")


if __name__ == "__main__":
    main()
