"""Shows where a step's time goes on a GPU.

    python bench/gpu_profile.py MODEL_FOLDER... [--sequences N] [--tokens T] [--prefill]

Kernels overlap, so each is charged the time from the end of the one before to its own end. They are
told apart by their name, their grid and the kernel before. The weights are random.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import isobatch_runner
import torch
from report import print_table
from workloads import make_even_workload

STEPS = 8
TITLES = ["Kernel", "After", "Calls", "µs each", "Starts early by", "µs a step"]


def trace(work: Callable[[], object]) -> list[dict[str, Any]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    return sorted((e for e in events if e.get("cat") in ("kernel", "gpu_memcpy")), key=end_of)


def end_of(event: dict[str, Any]) -> float:
    return float(event["ts"] + event["dur"])


def name_of(event: dict[str, Any]) -> str:
    name = re.sub(r"^void |\(.*", "", event["name"])
    return f"{name} {'x'.join(str(n) for n in event['args'].get('grid', []) if n > 1)}".strip()


def tabulate(events: list[dict[str, Any]], n_steps: int) -> list[list[str]]:
    calls = defaultdict(list)
    for before, event in pairwise(events):
        times = end_of(event) - end_of(before), end_of(before) - event["ts"]
        calls[name_of(event), name_of(before)].append(times)
    rows = []
    for names, all_times in calls.items():
        spent, early = map(sum, zip(*all_times, strict=True))
        n = len(all_times)
        figures = n / n_steps, spent / n, early / n, spent / n_steps
        rows.append([*names, *(f"{figure:.1f}" for figure in figures)])
    return rows


def profile_model(folder: Path, arguments: argparse.Namespace) -> None:
    model = isobatch_runner.Model(folder, "cuda", True, quantize=arguments.quantize)
    # The first sequence decodes while the others' prompts run, thousands of tokens to a step.
    n_waited = arguments.sequences * arguments.tokens // 2048
    n_new = 1 if arguments.prefill else 4 * STEPS + n_waited
    workload = make_even_workload(
        model.info.vocab_size, arguments.sequences, arguments.tokens, n_new
    )
    if arguments.prefill:
        runner = isobatch_runner.Runner(model, workload, 0, 2 * workload.timed_tokens)
        runner.run()
        rows = tabulate(trace(runner.run), 1)
        runner.close()
    else:
        decoding = isobatch_runner.Decoding(model, workload)
        decoding.time_steps(STEPS)
        rows = tabulate(trace(lambda: decoding.time_steps(STEPS - 1)), STEPS)
        decoding.close()
    print(f"\n{folder.name}, {workload.name}\n")
    print_table([TITLES, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help="folders with a config.json")
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt")
    parser.add_argument("--prefill", action="store_true", help="of the prompts, and not decoding")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    for folder in arguments.models:
        profile_model(folder, arguments)


if __name__ == "__main__":
    main()
