"""Shows what ten times the requests, or ten times the context, costs beside what the job needs.

    python bench/scaling.py MODEL_FOLDER

The folder holds the config.json of a dense transformer, which gets random weights on the CPU.
Figures are medians, with the least and the most in brackets.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import isobatch_runner
from families import Transformer, read_family
from report import note, print_table, ratios, spread
from workloads import Workload

from isobatch._library import native_folder

REQUESTS = (320, 3200)
CONTEXTS = (800, 8000)
DECODE_STEPS = 32


def run_job(folder: Path, n_requests: int) -> tuple[float, float]:
    """The seconds that `generate` takes, and the most megabytes that it holds."""
    with tempfile.TemporaryFile("w+") as requests:
        for index in range(n_requests):
            print(json.dumps({"prompt_token_ids": [index], "seed": index}), file=requests)
        requests.seek(0)
        command = [native_folder() / "isobatch", "generate", "--model", folder, "--input", "-"]
        flags = ["--device", "cpu", "--random-weights", "--max-tokens", "2", "--ignore-eos"]
        words = [*map(str, command), *flags, "--quiet"]
        start = time.perf_counter()
        with subprocess.Popen(words, stdin=requests, stdout=subprocess.PIPE) as job:
            n_answers = sum(b"token_ids" in line for line in job.stdout or ())
            peak_bytes = 1024 * os.wait4(job.pid, 0)[2].ru_maxrss
    if n_answers != n_requests:
        raise SystemExit("a request failed")
    return time.perf_counter() - start, peak_bytes / 1e6


def make_row(name: str, rounds: list[list[float]], needed: float) -> list[str]:
    small, large = zip(*rounds, strict=True)
    figures = [f"{statistics.median(figures):.3g}" for figures in (small, large)]
    return [name, *figures, spread(ratios(large, small), 2, "x"), f"{needed:.2f}x"]


def grow_requests(folder: Path, n_rounds: int) -> list[list[str]]:
    """Must come before anything large: a child's peak memory starts from its parent's."""
    seconds, megabytes = [], []
    for _ in range(n_rounds):
        note("a round of requests")
        starting, _ = run_job(folder, 1)
        jobs = [run_job(folder, count) for count in REQUESTS]
        seconds.append([taken - starting for taken, _ in jobs])
        megabytes.append([peak for _, peak in jobs])
    return [
        make_row(f"{REQUESTS[0]} requests, seconds", seconds, REQUESTS[1] / REQUESTS[0]),
        make_row("their peak memory, MB", megabytes, 1),
    ]


def grow_context(folder: Path, family: Transformer, n_rounds: int) -> list[list[str]]:
    model = isobatch_runner.Model(folder, random_weights=True)
    prompts = [random.Random(0).choices(range(family.vocab_size), k=k) for k in CONTEXTS]

    def take_turns(length: int, decode_only: bool) -> list[list[float]]:
        workloads = [Workload("", [prompt], [length], decode_only) for prompt in prompts]
        runners = [isobatch_runner.Runner(model, workload, 0) for workload in workloads]
        note("decoding" if decode_only else "prefilling")
        return [[runner.run() for runner in runners] for _ in range(n_rounds)]

    per_pair = 4 * family.n_heads * family.width * family.n_layers  # of a query and a key
    operations = [family.prefill_operations(n) + per_pair * n * (n + 1) / 2 for n in CONTEXTS]
    info = model.info
    step_bytes = [info.step_weight_bytes + n * info.cache_bytes_per_token for n in CONTEXTS]
    prefills = take_turns(1, decode_only=False)
    decodes = take_turns(DECODE_STEPS + 1, decode_only=True)
    steps = [[1000 * seconds / DECODE_STEPS for seconds in pair] for pair in decodes]
    return [
        make_row(f"prefill of {CONTEXTS[0]}, seconds", prefills, operations[1] / operations[0]),
        make_row("a step after it, ms", steps, step_bytes[1] / step_bytes[0]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    family = read_family(arguments.model)
    if not isinstance(family, Transformer):
        raise SystemExit(f"{arguments.model}: the model has no context to grow")
    rows = grow_requests(arguments.model, arguments.rounds)
    rows += grow_context(arguments.model, family, arguments.rounds)
    print_table([["", "Once", "Ten times", "Cost", "What the job needs"], *rows])


if __name__ == "__main__":
    main()
