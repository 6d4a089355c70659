"""Times isobatch against llama.cpp on this CPU, on the same weights and threads.

    pip install -r bench/requirements-cpu.txt
    python bench/cpu.py MODEL_FOLDER

A folder with only a config.json gets random weights. For each workload, trials find llama.cpp's
fastest setting in 16 bits. That setting, the same in Q8_0, and isobatch then take turns.
Figures are medians, with the least and the most in brackets.
"""

import argparse
import math
import os
import resource
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import checkpoints
import gguf
import isobatch_runner
import llama_runner
from bandwidth import Bandwidth
from families import read_family
from report import note, print_table, ratios, spread
from workloads import Workload, make_workloads

SETTLING_SECONDS = 0.1  # for the last engine's threads to stop spinning
MAX_LOGPROB_GAP = 0.25  # on average, between two engines that run the same model


def tokens_per_second(runner: isobatch_runner.Runner | llama_runner.Runner) -> float:
    time.sleep(SETTLING_SECONDS)
    return runner.workload.timed_tokens / runner.run()


def trial(runner: llama_runner.Runner, limit_seconds: float) -> float:
    seconds = runner.run(limit_seconds)
    note(f"  llama.cpp {runner.setting}: {'slower' if math.isinf(seconds) else f'{seconds:.2f} s'}")
    return seconds


def describe_memory(model: isobatch_runner.Model, workload: Workload, threads: int) -> str:
    """Must come before anything else that is large. The figure includes Python itself."""
    runner = isobatch_runner.Runner(model, workload, threads)
    runner.run()
    runner.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    cached_tokens = sum(map(len, workload.prompts)) + sum(workload.completion_lengths)
    info = model.info
    cache_bytes = cached_tokens * info.cache_bytes_per_token
    cache_bytes += len(workload.prompts) * info.state_bytes_per_sequence
    bound = 1.15 * info.weight_bytes + cache_bytes + 200e6
    return (
        f"Peak memory in {workload.name}: {peak / 1e6:.0f} MB. "
        f"1.15 x weights + cache and state in use + 200 MB is {bound / 1e6:.0f} MB."
    )


@dataclass
class Contest:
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

    def time_briefly(self, model: llama_runner.Model, workload: Workload) -> float:
        runner = llama_runner.Runner(
            llama_runner.Setting(model), workload.shortened(), self.threads
        )
        seconds = min(runner.run(), runner.run())
        runner.close()
        note(f"  llama.cpp {model.name}, shortened: {seconds:.2f} s")
        return seconds

    def fastest_peer(self, workload: Workload) -> llama_runner.Runner:
        """In 16 bits. The weights' type matters only to the products, so a shortened workload
        settles it. The other factors matter to attention, and get the whole."""
        model = min(
            self.peers["F16"], self.peers["BF16"], key=lambda m: self.time_briefly(m, workload)
        )
        best = llama_runner.Runner(llama_runner.Setting(model), workload, self.threads)
        if not model.attends:
            return best
        best_seconds = trial(best, math.inf)
        others = [replace(best.setting, flash=False)]
        if len(workload.prompts) > 1:
            others += [replace(setting, unified=True) for setting in (best.setting, *others)]
        for setting in others:
            other = llama_runner.Runner(setting, workload, self.threads)
            if (seconds := trial(other, best_seconds)) < best_seconds:
                best, other, best_seconds = other, best, seconds
            other.close()
        return best

    def run(self, workload: Workload) -> list[str]:
        """Returns a row of the table."""
        note(workload.name)
        peer = self.fastest_peer(workload)
        quantised = llama_runner.Runner(
            replace(peer.setting, model=self.peers["Q8_0"]), workload, self.threads
        )
        quantised.saved_prompt = peer.saved_prompt
        self.time_briefly(quantised.setting.model, workload)  # brings its weights in
        ours = isobatch_runner.Runner(self.ours, workload, self.threads)
        runners: list[isobatch_runner.Runner | llama_runner.Runner] = [ours, peer, quantised]
        ours.run()
        speeds: list[list[float]] = [[] for _ in runners]
        bandwidths = []
        for _ in range(self.rounds):
            if workload.decode_only:
                bandwidths.append(self.bandwidth.measure())
            for runner, results in zip(runners, speeds, strict=True):
                results.append(tokens_per_second(runner))
        for runner in runners:
            runner.close()

        reading = ""
        if workload.decode_only:
            info = self.ours.info
            context = len(workload.prompts[0]) + workload.timed_tokens / 2
            step_bytes = info.step_weight_bytes + context * info.cache_bytes_per_token
            step_bytes += info.state_bytes_per_sequence  # read once; writing it is not counted
            percents = ratios([100 * step_bytes * speed for speed in speeds[0]], bandwidths)
            gigabytes = [rate / 1e9 for rate in bandwidths]
            reading = f"{spread(percents, 0, '%')} of {spread(gigabytes, 1, ' GB/s')}"
        return [
            workload.name,
            spread(speeds[0], 1),
            spread(speeds[1], 1),
            spread(ratios(speeds[0], speeds[1]), 2, "x"),
            str(peer.setting),
            spread(speeds[2], 1),
            reading,
        ]


def compare(arguments: argparse.Namespace, work_folder: Path) -> None:
    folder = arguments.model
    workloads = make_workloads(read_family(folder).vocab_size)
    has_weights = any(folder.glob("*.safetensors"))
    if not has_weights:
        note("writing random weights")
        checkpoints.write_random_checkpoint(folder, work_folder)
        folder = work_folder
    ours = isobatch_runner.Model(folder)
    memory = describe_memory(ours, workloads["ragged"], arguments.threads)

    features = llama_runner.start()
    peers = {}
    for name in ("F16", "BF16", "Q8_0"):
        note(f"writing {name}.gguf")
        path = work_folder / f"{name}.gguf"
        checkpoints.write_gguf(folder, path, gguf.GGMLQuantizationType[name])
        peers[name] = llama_runner.Model(path)
    os.sync()  # or the files would be written out while the clock runs

    bandwidth = Bandwidth(arguments.threads, work_folder)
    contest = Contest(ours, peers, arguments.threads, arguments.rounds, bandwidth)
    agreement = contest.describe_agreement(workloads["decode"].prompts[0])
    rows = [contest.run(workloads[name]) for name in arguments.workloads]

    weights = "" if has_weights else " (random weights)"
    print(f"{arguments.model}{weights}, {arguments.threads} threads, {arguments.rounds} rounds")
    print(f"isobatch: {ours.info.device_name.decode()}\nllama.cpp: {features}\n")
    titles = ["tokens/s", "isobatch", "llama.cpp", "ratio", "its fastest setting", "its Q8_0"]
    print_table([[*titles, "isobatch's share of read bandwidth"], *rows])
    print(f"\n{memory}\n{agreement}")


def main() -> None:
    names = list(make_workloads(1))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", type=Path, help="a Hugging Face folder, in bf16 or with no weights"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder:
        compare(arguments, Path(work_folder))


if __name__ == "__main__":
    main()
