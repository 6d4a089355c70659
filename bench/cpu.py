"""Times isobatch against llama.cpp and transformers on this CPU, on the same weights and threads.

    pip install -r bench/requirements-cpu.txt
    python bench/cpu.py MODEL_FOLDER...

A folder with only a config.json gets random weights. For each workload, trials find each peer's
fastest setting, llama.cpp's in 16 bits. Those, the same in Q8_0, and isobatch then take turns.
Figures are medians, with the least and the most in brackets.
"""

import argparse
import os
import resource
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import checkpoints
import gguf
import isobatch_runner
import llama_runner
import llama_settings
from cpu_limits import Bandwidth, product_rate
from families import read_family
from report import note, print_table, ratios, spread, take_turns
from workloads import Workload, make_workloads

MAX_LOGPROB_GAP = 0.25  # on average, between two engines that run the same model
TITLES = ["Tokens a second", "isobatch", "llama.cpp", "Speed", "Its Q8_0", "Also"]

Result = TypeVar("Result")


def describe_memory(
    model: isobatch_runner.Model, workload: Workload, threads: int, weight_bytes: int
) -> str:
    """Must come before anything else that is large. The figure includes Python itself."""
    runner = isobatch_runner.Runner(model, workload, threads)
    runner.run()
    runner.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    cached_tokens = sum(map(len, workload.prompts)) + sum(workload.completion_lengths)
    info = model.info
    cache_bytes = cached_tokens * info.cache_bytes_per_token
    cache_bytes += len(workload.prompts) * info.state_bytes_per_sequence
    bound = 1.15 * weight_bytes + cache_bytes + 200e6
    return (
        f"Peak memory in {workload.name}: {peak / 1e6:.0f} MB. "
        f"1.15 x weights + cache and state in use + 200 MB is {bound / 1e6:.0f} MB."
    )


def describe_share(rates: list[float], limits: list[float], unit: str) -> str:
    percents = [100 * share for share in ratios(rates, limits)]
    return f"{spread(percents, 0, '%')} of {statistics.median(limits) / 1e9:.0f} {unit}"


def apart(call: Callable[[], Result]) -> Callable[[], Result]:
    """Runs it on a thread of its own. llama.cpp shapes a thread's AMX tiles only once, and would
    crash on a thread that has since run isobatch."""

    def run() -> Result:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    return run


@dataclass
class Contest:
    folder: Path
    ours: isobatch_runner.Model
    peers: dict[str, llama_runner.Model]
    threads: int
    rounds: int
    bandwidth: Bandwidth

    def describe_agreement(self, prompt: list[int]) -> str:
        workload = Workload("scoring", [prompt], [1])
        ours = isobatch_runner.Runner(self.ours, workload, self.threads)
        peer = llama_runner.Runner(llama_runner.Setting(self.peers["F16"]), workload, self.threads)
        pairs = zip(ours.score(prompt), peer.score(prompt), strict=True)
        gap = statistics.mean(abs(a - b) for a, b in pairs)
        ours.close()
        peer.close()
        if not gap <= MAX_LOGPROB_GAP:
            raise SystemExit(f"not the same model: log-probabilities differ by {gap:.3f}")
        return f"The two engines' log-probabilities differ by {gap:.3f} on average."

    def choose_yardstick(
        self, workload: Workload
    ) -> tuple[Callable[[], float], Callable[[list[float], list[float]], str]]:
        """What else takes a turn, and how our seconds are set against its figures."""
        n_prompt = len(workload.prompts[0])
        if len(workload.prompts) > 1:
            import transformers_runner  # not before the peak memory is known

            peer = transformers_runner.fastest(self.folder, workload, self.threads)
            return (
                peer.run,
                lambda ours, theirs: f"{spread(ratios(theirs, ours), 1, 'x')} transformers",
            )
        if workload.decode_only:
            info = self.ours.info
            step_bytes = self.ours.cache_bytes(n_prompt + workload.timed_tokens / 2)
            # The state is read once; writing it is not counted.
            step_bytes += info.step_weight_bytes + info.state_bytes_per_sequence
            work, measure, unit = step_bytes * workload.timed_tokens, self.bandwidth.measure, "GB/s"
        else:
            work = read_family(self.folder).prefill_operations(n_prompt)
            measure, unit = partial(product_rate, self.threads), "GFLOP/s"
        return measure, lambda ours, limits: describe_share([work / t for t in ours], limits, unit)

    def run(self, workload: Workload) -> list[str]:
        """Returns a row of the table."""
        models = [self.peers["F16"], self.peers["BF16"]]
        peer = llama_settings.fastest(models, workload, self.threads)
        note(f"  llama.cpp's fastest: {peer.setting}")
        quantised = llama_runner.Runner(
            replace(peer.setting, model=self.peers["Q8_0"]), workload, self.threads
        )
        quantised.saved_prompt = peer.saved_prompt
        llama_settings.time_briefly(self.peers["Q8_0"], workload, self.threads)  # warms it up
        measure, compare = self.choose_yardstick(workload)
        ours = isobatch_runner.Runner(self.ours, workload, self.threads)
        run_ours = apart(ours.run)
        run_ours()
        yardstick, *seconds = take_turns(self.rounds, measure, run_ours, peer.run, quantised.run)
        for runner in (ours, peer, quantised):
            runner.close()
        speeds = [[workload.timed_tokens / t for t in times] for times in seconds]
        return make_row(workload, speeds, seconds, compare(seconds[0], yardstick))

    def start(self, workload: Workload) -> list[list[str]]:
        """Each turn is two starts. Only the second is sure to find its files in memory, and free
        pages that a virtual machine's host has not taken back. Neither engine reads a tokenizer."""
        bare = self.peers["F16"].path.parent / "bare"
        bare.mkdir()
        for path in (self.folder / "config.json", *self.folder.glob("*.safetensors")):
            (bare / path.name).symlink_to(path.resolve())
        starts = [apart(partial(isobatch_runner.time_from_start, bare, workload, self.threads))]
        starts += [
            partial(llama_runner.time_from_start, peer.path, workload, self.threads)
            for peer in self.peers.values()
        ]
        times = take_turns(self.rounds, *(start for start in starts for _ in range(2)))
        rows = []
        for name, (ours, f16, bf16, quantised) in (
            (workload.name, times[1::2]),
            ("the start before that one", times[::2]),
        ):
            seconds = [ours, min(f16, bf16, key=statistics.median), quantised]
            figures = [[1000 * t for t in each] for each in seconds]
            rows.append(make_row(replace(workload, name=name), figures, seconds, ""))
        return rows


def make_row(
    workload: Workload, figures: list[list[float]], seconds: list[list[float]], also: str
) -> list[str]:
    ours, peer, quantised = figures
    digits = int(min(peer) < 100)
    return [
        workload.name,
        spread(ours, digits),
        spread(peer, digits),
        spread(ratios(seconds[1], seconds[0]), 2, "x"),
        f"{statistics.median(quantised):.{digits}f}",
        also,
    ]


def compare(model: Path, arguments: argparse.Namespace, work_folder: Path) -> None:
    folder = model
    workloads = make_workloads(read_family(folder).vocab_size)
    has_weights = any(folder.glob("*.safetensors"))
    if not has_weights:
        note("writing random weights")
        checkpoints.write_random_checkpoint(folder, work_folder)
        folder = work_folder
    ours = isobatch_runner.Model(folder)
    memory = describe_memory(ours, workloads["ragged"], arguments.threads, ours.info.weight_bytes)

    features = llama_runner.start()
    peers = {}
    for name in ("F16", "BF16", "Q8_0"):
        note(f"writing {name}.gguf")
        path = work_folder / f"{name}.gguf"
        checkpoints.write_gguf(folder, path, gguf.GGMLQuantizationType[name])
        peers[name] = llama_runner.Model(path)
    os.sync()  # or the files would be written out while the clock runs

    bandwidth = Bandwidth(arguments.threads, work_folder)
    contest = Contest(folder, ours, peers, arguments.threads, arguments.rounds, bandwidth)
    agreement = contest.describe_agreement(workloads["decode"].prompts[0])
    rows = []
    for name in arguments.workloads:
        note(workloads[name].name)
        workload = workloads[name]
        rows += contest.start(workload) if name == "start" else [contest.run(workload)]

    weights = "" if has_weights else " (random weights)"
    print(f"{model}{weights}, {arguments.threads} threads, {arguments.rounds} rounds")
    print(f"isobatch: {ours.info.device_name.decode()}\nllama.cpp: {features}\n")
    print_table([TITLES, *rows])
    print(f"\n{memory}\n{agreement}\n", flush=True)


def main() -> None:
    names = list(make_workloads(1))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "models", nargs="+", type=Path, help="Hugging Face folders, in bf16 or with no weights"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    for model in arguments.models:
        # A process each, so that one model's memory does not count against the next.
        with (
            tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder,
            ProcessPoolExecutor(1) as process,
        ):
            process.submit(compare, model, arguments, Path(work_folder)).result()


if __name__ == "__main__":
    main()
