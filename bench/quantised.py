"""Times isobatch against llama.cpp on this CPU, on the same quantised GGUF files and threads.

    pip install -r bench/requirements-cpu.txt
    python bench/quantised.py FILE.gguf... FOLDER...

A folder is as for cpu.py, and llama.cpp's quantiser makes its Q8_0 and Q4_K_M files. Trials find
llama.cpp's fastest setting for each workload, and the two engines then take turns. Figures are
medians, with the least and the most in brackets.

--brief is for large models, with which that takes many minutes. It fills the files with random
blocks, tries llama.cpp's settings for decoding on shortened workloads, and skips the peak memory.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import checkpoints
import gguf
import isobatch_runner
import llama_runner
import llama_settings
import numpy as np
import random_blocks
from cpu import apart, describe_memory
from report import note, print_table, ratios, spread, take_turns
from workloads import Workload, make_workloads

WORKLOADS = ["prefill", "decode", "ragged", "start"]
# Long samples of a small model end in loops, where no engine errs.
SCORED_TEXTS, SCORED_TOKENS = 32, 48
TYPES = ["Q8_0", "Q4_K_M"]


def race(
    ours: isobatch_runner.Model,
    peer: llama_runner.Model,
    workload: Workload,
    arguments: argparse.Namespace,
) -> list[str]:
    note(workload.name)
    threads = arguments.threads
    decodes = max(workload.completion_lengths) > 1
    rehearsal = workload.shortened() if arguments.brief and decodes else workload
    fastest = llama_settings.fastest([peer], rehearsal, threads)
    if rehearsal is not workload:
        fastest.close()
        fastest = llama_runner.Runner(fastest.setting, workload, threads)
    runner = isobatch_runner.Runner(ours, rehearsal, threads)
    apart(runner.run)()  # the peer has had its trials
    runner.workload = workload
    seconds = take_turns(arguments.rounds, apart(runner.run), fastest.run)
    runner.close()
    fastest.close()
    speeds = [[workload.timed_tokens / t for t in times] for times in seconds]
    digits = int(min(speeds[1]) < 100)
    both = [spread(figures, digits) for figures in speeds]
    row = [workload.name, *both, spread(ratios(*speeds), 2, "x")]
    note("  " + " | ".join(row))
    return row


def race_to_start(path: Path, workload: Workload, arguments: argparse.Namespace) -> list[str]:
    """The second of two starts, as in cpu.py."""
    ours, peer = (
        partial(runner.time_from_start, path, workload, arguments.threads)
        for runner in (isobatch_runner, llama_runner)
    )
    seconds = take_turns(arguments.rounds, apart(ours), apart(ours), peer, peer)[1::2]
    both = [spread([1000 * t for t in times], 0) for times in seconds]
    return [workload.name, *both, spread(ratios(seconds[1], seconds[0]), 2, "x")]


def describe_errors(ours: isobatch_runner.Model, peer: llama_runner.Model, threads: int) -> str:
    """On texts that the model samples, against f32 on the dequantised weights."""
    workload = Workload("scoring", [[0]], [SCORED_TOKENS])
    exact = isobatch_runner.Runner(isobatch_runner.Model(peer.path, dtype="f32"), workload, threads)
    orders = {
        first: exact.submit([first], SCORED_TOKENS) for first in range(1000, 1000 + SCORED_TEXTS)
    }
    texts = [[first, *exact.next_result(order).token_ids] for first, order in orders.items()]
    expected = np.array([exact.score(text) for text in texts])
    exact.close()
    runners: list[isobatch_runner.Runner | llama_runner.Runner] = [
        isobatch_runner.Runner(ours, workload, threads),
        llama_runner.Runner(llama_runner.Setting(peer), workload, threads),
    ]
    errors = [np.abs(expected - [*map(runner.score, texts)]).mean() for runner in runners]
    for runner in runners:
        runner.close()
    return f"Mean error of a log-probability: ours {errors[0]:.4f}, llama.cpp's {errors[1]:.4f}."


def compare(path: Path, arguments: argparse.Namespace) -> None:
    ours = isobatch_runner.Model(path)
    workloads = make_workloads(ours.info.vocab_size)
    largest = max((workloads[name] for name in arguments.workloads), key=lambda w: len(w.prompts))
    memory = ""
    if not arguments.brief:
        memory = describe_memory(ours, largest, arguments.threads, path.stat().st_size)
    features = llama_runner.start()
    peer = llama_runner.Model(path)
    rows = [
        race_to_start(path, workloads[name], arguments)
        if name == "start"
        else race(ours, peer, workloads[name], arguments)
        for name in arguments.workloads
    ]
    print(f"{path.name}, {arguments.threads} threads, {arguments.rounds} rounds")
    print(f"isobatch: {ours.info.device_name.decode()}\nllama.cpp: {features}\n")
    print_table([["Tokens a second", "isobatch", "llama.cpp", "Speed"], *rows])
    print(f"\n{memory}", flush=True)
    if arguments.errors:
        print(apart(partial(describe_errors, ours, peer, arguments.threads))())
    print(flush=True)


def quantise(folder: Path, work_folder: Path, paths: dict[str, Path]) -> None:
    if not any(folder.glob("*.safetensors")):
        checkpoints.write_random_checkpoint(folder, work_folder)
        folder = work_folder
    whole = work_folder / "BF16.gguf"
    checkpoints.write_gguf(folder, whole, gguf.GGMLQuantizationType.BF16)
    llama_runner.start()
    for kind, path in paths.items():
        llama_runner.quantise(whole, path, kind)
    whole.unlink()
    (work_folder / "model.safetensors").unlink(missing_ok=True)


def write_files(folder: Path, work_folder: Path, arguments: argparse.Namespace) -> list[Path]:
    paths = {kind: work_folder / f"{folder.name}-{kind}.gguf" for kind in arguments.types}
    note("writing " + " and ".join(path.name for path in paths.values()))
    if arguments.brief:
        for kind, path in paths.items():
            random_blocks.write_gguf(folder, path, kind)
    else:
        quantise(folder, work_folder, paths)
    os.sync()  # or the files would be written out while the clock runs
    return list(paths.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--brief", action="store_true")
    parser.add_argument("--errors", action="store_true", help="needs room for the model in fp32")
    arguments = parser.parse_args()
    for model in arguments.models:
        # A process for each job, so that its memory does not count against the next.
        with tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder:
            paths = [model]
            if model.is_dir():
                with ProcessPoolExecutor(1) as process:
                    paths = process.submit(
                        write_files, model, Path(work_folder), arguments
                    ).result()
            for path in paths:
                with ProcessPoolExecutor(1) as process:
                    process.submit(compare, path, arguments).result()


if __name__ == "__main__":
    main()
