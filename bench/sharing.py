"""Times a decoding step of samples that share prompts, with the prefix cache on and off.

    python bench/sharing.py MODEL_FOLDER...

A folder needs only a config.json: the weights are random. The clock starts a round after the last
prompt is read. Figures are medians, with the least and the most in brackets.
"""

import argparse
import itertools
import time
from dataclasses import replace
from pathlib import Path

import isobatch_runner
from report import note, print_table, ratios, spread
from workloads import Workload, make_even_workload

TITLES = ["Shape", "Prompts x tokens x samples", "Cache off, ms", "Cache on, ms", "Speed-up"]
PAGE_TOKENS = 64  # or a divisor of it


def time_steps(
    model: isobatch_runner.Model, workload: Workload, cached: bool, rounds: int, n_steps: int
) -> list[float]:
    """Milliseconds a step, in each round."""
    n_seqs = len(workload.prompts)
    tokens = n_seqs * (workload.longest + PAGE_TOKENS)
    # A runner has the prefix cache for such workloads only.
    runner = isobatch_runner.Runner(model, replace(workload, decode_only=cached), 0, tokens)
    # As one call, in order: all the prompts are then done once the last has a token.
    runner.engine._groups = itertools.count(1, 0)
    *others, last = zip(workload.prompts, workload.completion_lengths, strict=True)
    silent = [runner.submit(*request) for request in others]
    runner.next_result(runner.submit(*last, streamed=True))
    milliseconds = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        for _ in range(n_steps):
            runner.engine.step()
        milliseconds.append(1e3 * (time.perf_counter() - start) / n_steps)
    if not all(order.outbox.empty() for order in silent):
        raise SystemExit("a sequence ended before the clock stopped")
    runner.close()
    return milliseconds[1:]


def time_model(folder: Path, arguments: argparse.Namespace) -> list[str]:
    note(folder.name)
    model = isobatch_runner.Model(folder, arguments.device, random_weights=True)
    n_prompts, n_tokens, n_samples = arguments.prompts, arguments.tokens, arguments.samples
    prompts = make_even_workload(model.info.vocab_size, n_prompts, n_tokens).prompts
    repeated = [prompt for prompt in prompts for _ in range(n_samples)]
    # The first sequences decode while the later prompts are read.
    step_tokens = 256 if model.info.device == b"cpu" else 4096  # at least
    n_new = len(repeated) * n_tokens // step_tokens + (2 + arguments.rounds) * arguments.steps
    workload = Workload(
        f"{n_prompts} x {n_tokens:,} x {n_samples}", repeated, [n_new] * len(repeated)
    )
    off, on = (
        time_steps(model, workload, cached, arguments.rounds, arguments.steps)
        for cached in (False, True)
    )
    return [
        folder.name,
        workload.name,
        spread(off, 2),
        spread(on, 2),
        spread(ratios(off, on), 2, "x"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help="folders with a config.json")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=2048, help="in a prompt")
    parser.add_argument("--samples", type=int, default=16, help="of each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=16, help="in a round")
    arguments = parser.parse_args()
    print_table([TITLES, *(time_model(folder, arguments) for folder in arguments.models)])


if __name__ == "__main__":
    main()
