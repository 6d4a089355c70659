"""Times isobatch against llama.cpp on this CPU, on the same quantised GGUF files and threads.

    pip install -r bench/requirements-cpu.txt
    python bench/quantised.py FILE.gguf... FOLDER...

A folder is as for cpu.py, and llama.cpp's quantiser makes its Q8_0 and Q4_K_M files. Trials find
llama.cpp's fastest setting for each workload, and the two engines then take turns. Figures are
medians, with the least and the most in brackets.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checkpoints
import gguf
import isobatch_runner
import llama_runner
import llama_settings
import numpy as np
from cpu import describe_memory, take_turns
from report import note, print_table, ratios, spread
from workloads import Workload, make_workloads

WORKLOADS = ["prefill", "decode", "ragged"]
# Long samples of a small model end in loops, where no engine errs.
SCORED_TEXTS, SCORED_TOKENS = 32, 48
TYPES = ["Q8_0", "Q4_K_M"]


def race(
    ours: isobatch_runner.Model,
    peer: llama_runner.Model,
    workload: Workload,
    threads: int,
    rounds: int,
) -> list[str]:
    note(workload.name)
    runner = isobatch_runner.Runner(ours, workload, threads)
    fastest = llama_settings.fastest([peer], workload, threads)
    runner.run()  # the peer has had its trials
    seconds = take_turns(rounds, runner.run, fastest.run)
    runner.close()
    fastest.close()
    speeds = [[workload.timed_tokens / t for t in times] for times in seconds]
    digits = int(min(speeds[1]) < 100)
    both = [spread(figures, digits) for figures in speeds]
    return [workload.name, *both, spread(ratios(*speeds), 2, "x")]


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
    largest = workloads[arguments.workloads[-1]]
    memory = describe_memory(ours, largest, arguments.threads, path.stat().st_size)
    features = llama_runner.start()
    peer = llama_runner.Model(path)
    rows = [
        race(ours, peer, workloads[name], arguments.threads, arguments.rounds)
        for name in arguments.workloads
    ]
    print(f"{path.name}, {arguments.threads} threads, {arguments.rounds} rounds")
    print(f"isobatch: {ours.info.device_name.decode()}\nllama.cpp: {features}\n")
    print_table([["Tokens a second", "isobatch", "llama.cpp", "Speed"], *rows])
    print(f"\n{memory}", flush=True)
    if arguments.errors:
        print(describe_errors(ours, peer, arguments.threads))
    print(flush=True)


def write_files(folder: Path, work_folder: Path) -> list[Path]:
    paths = [work_folder / f"{folder.name}-{kind}.gguf" for kind in TYPES]
    note(f"writing {paths[0].name} and {paths[1].name}")
    if not any(folder.glob("*.safetensors")):
        checkpoints.write_random_checkpoint(folder, work_folder)
        folder = work_folder
    whole = work_folder / "BF16.gguf"
    checkpoints.write_gguf(folder, whole, gguf.GGMLQuantizationType.BF16)
    llama_runner.start()
    for path, kind in zip(paths, TYPES, strict=True):
        llama_runner.quantise(whole, path, kind)
    whole.unlink()
    (work_folder / "model.safetensors").unlink(missing_ok=True)
    os.sync()  # or the files would be written out while the clock runs
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--errors", action="store_true", help="needs room for the model in fp32")
    arguments = parser.parse_args()
    for model in arguments.models:
        # A process for each job, so that its memory does not count against the next.
        with tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder:
            paths = [model]
            if model.is_dir():
                with ProcessPoolExecutor(1) as process:
                    paths = process.submit(write_files, model, Path(work_folder)).result()
            for path in paths:
                with ProcessPoolExecutor(1) as process:
                    process.submit(compare, path, arguments).result()


if __name__ == "__main__":
    main()
