"""Times isobatch against llama.cpp on this CPU, on the same weights and threads.

    pip install -r bench/requirements-cpu.txt
    python bench/cpu.py MODEL_FOLDER

A folder with only a config.json gets random weights. Each workload first runs once under every
setting of llama.cpp. Its fastest setting in 16 bits, its fastest in Q8_0 and isobatch then take
turns. Figures are medians, with the least and the most in brackets.
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import checkpoints
import gguf
import isobatch_runner
import llama_runner
from bandwidth import Bandwidth
from report import note, print_table, ratios, spread
from workloads import Workload, make_workloads

SETTLING_SECONDS = 0.1  # for the last engine's threads to stop spinning
MAX_LOGPROB_GAP = 0.25  # on average, between two engines that run the same model


def tokens_per_second(runner: isobatch_runner.Runner | llama_runner.Runner) -> float:
    time.sleep(SETTLING_SECONDS)
    return runner.workload.timed_tokens / runner.run()


def describe_memory(model: isobatch_runner.Model, workload: Workload, threads: int) -> str:
    """Must come before anything else that is large. The figure includes Python itself."""
    runner = isobatch_runner.Runner(model, workload, threads)
    runner.run()
    runner.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    cached_tokens = sum(map(len, workload.prompts)) + sum(workload.completion_lengths)
    bound = (
        1.15 * model.info.weight_bytes + cached_tokens * model.info.cache_bytes_per_token + 200e6
    )
    return (
        f"Peak memory in {workload.name}: {peak / 1e6:.0f} MB. "
        f"1.15 x weights + cache in use + 200 MB is {bound / 1e6:.0f} MB."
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
        peer = llama_runner.Runner(
            self.peers["F16"], workload, self.threads, flash=False, unified=False
        )
        pairs = zip(ours.score(prompt), peer.score(prompt), strict=True)
        gap = statistics.mean(abs(a - b) for a, b in pairs)
        ours.close()
        peer.close()
        if not gap <= MAX_LOGPROB_GAP:
            raise SystemExit(f"not the same model: log-probabilities differ by {gap:.3f}")
        return f"The two engines' log-probabilities differ by {gap:.3f} on average."

    def fastest_peers(self, workload: Workload) -> tuple[llama_runner.Runner, llama_runner.Runner]:
        """In 16 bits, and in Q8_0."""
        speeds: dict[llama_runner.Runner, float] = {}
        for flash in (True, False):
            previous = None
            for model in self.peers.values():
                for unified in (False, True) if len(workload.prompts) > 1 else (False,):
                    runner = llama_runner.Runner(
                        model, workload, self.threads, flash=flash, unified=unified
                    )
                    if previous and workload.decode_only:
                        runner.take_prompt_from(previous)
                    speeds[runner] = tokens_per_second(runner)
                    note(f"  llama.cpp {runner.name}: {speeds[runner]:.1f} tokens/s")
                    previous = runner
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        full = next(runner for runner in ranked if runner.model.name != "Q8_0")
        quantised = next(runner for runner in ranked if runner.model.name == "Q8_0")
        for runner in set(ranked) - {full, quantised}:
            runner.close()
        return full, quantised

    def run(self, workload: Workload) -> list[str]:
        """Returns a row of the table."""
        note(workload.name)
        peer, quantised = self.fastest_peers(workload)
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
            percents = ratios([100 * step_bytes * speed for speed in speeds[0]], bandwidths)
            gigabytes = [rate / 1e9 for rate in bandwidths]
            reading = f"{spread(percents, 0, '%')} of {spread(gigabytes, 1, ' GB/s')}"
        return [
            workload.name,
            spread(speeds[0], 1),
            spread(speeds[1], 1),
            spread(ratios(speeds[0], speeds[1]), 2, "x"),
            peer.name,
            spread(speeds[2], 1),
            reading,
        ]


def compare(arguments: argparse.Namespace, work_folder: Path) -> None:
    folder = arguments.model
    workloads = make_workloads(checkpoints.read_config(folder)["vocab_size"])
    has_weights = any(folder.glob("*.safetensors"))
    if not has_weights:
        note("writing random weights")
        checkpoints.write_random_checkpoint(folder, work_folder)
        folder = work_folder
    ours = isobatch_runner.Model(arguments.library, folder)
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
    parser.add_argument(
        "--library", type=Path, default=Path(__file__).parents[1] / "build/libisobatch.so"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder:
        compare(arguments, Path(work_folder))


if __name__ == "__main__":
    main()
