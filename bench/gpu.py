"""Times decoding on a GPU against the memory's rate, or prefill against cuBLAS's.

    python bench/gpu.py MODEL_FOLDER... [--case SEQUENCES CONTEXT]... [--prefill]

A folder needs only a config.json: the weights are random. The limiting rate is measured in each
round. Figures are medians, with the least and the most in brackets.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import isobatch_runner
import torch
from report import note, print_table, ratios, spread
from workloads import Workload, make_even_workload

READ_BYTES = 8 << 30
LONE = ((1, 128), (1, 2048))
BATCH = (64, 2048)
# With experts a batch reads more than is counted here. The writes of states are not counted either.
BATCHED_FAMILIES = (b"llama", b"qwen2", b"qwen3", b"qwen3_5_text")
PROMPTS = (16, 512)
STEPS = 64
SQUARE = 8192
SUSTAINED_PRODUCTS = 128  # long enough for the clock to settle under the power limit


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_bandwidth(values: torch.Tensor) -> float:
    """Bytes a second: the better of reading and of copying, which counts both ways."""
    first, second = values.chunk(2)
    works = (values.sum, lambda: second.copy_(first))
    return READ_BYTES / min(seconds_of(work) for work in works for _ in range(3))


def time_decode(
    model: isobatch_runner.Model, values: torch.Tensor, workload: Workload, rounds: int
) -> list[str]:
    decoding = isobatch_runner.Decoding(model, workload)
    milliseconds, rates, bandwidths = [], [], []
    for _ in range(rounds):
        bandwidths.append(measure_bandwidth(values) / 1e9)
        cached_tokens = decoding.cached_tokens + decoding.n_seqs * STEPS / 2  # on average
        seconds = decoding.time_steps(STEPS)
        step_bytes = model.info.step_weight_bytes
        step_bytes += decoding.n_seqs * model.cache_bytes(cached_tokens / decoding.n_seqs)
        step_bytes += decoding.n_seqs * model.info.state_bytes_per_sequence / 2  # its bf16 half
        milliseconds.append(1e3 * seconds)
        rates.append(step_bytes / seconds / 1e9)
    decoding.close()
    share = [100 * ratio for ratio in ratios(rates, bandwidths)]
    return [workload.name, spread(milliseconds, 2), spread(bandwidths, 0), spread(share, 0, "%")]


def time_prefill(model: isobatch_runner.Model, workload: Workload, rounds: int) -> list[str]:
    """Counts only the operations of the layers' products."""
    left, right = torch.randn(2, SQUARE, SQUARE, device="cuda", dtype=torch.bfloat16)
    info = model.info
    per_token = info.step_weight_bytes - 2 * info.vocab_size * info.hidden_size
    runner = isobatch_runner.Runner(model, workload, 0, 2 * workload.timed_tokens)
    runner.run()

    def multiply() -> None:
        for _ in range(SUSTAINED_PRODUCTS):
            torch.mm(left, right.T)

    multiply()  # the first call starts cuBLAS
    milliseconds, limits, share = [], [], []
    for _ in range(rounds):
        limits.append(SUSTAINED_PRODUCTS * 2 * SQUARE**3 / seconds_of(multiply) / 1e12)
        milliseconds.append(1e3 * runner.run())
        share.append(100 * per_token * workload.timed_tokens / milliseconds[-1] / 1e9 / limits[-1])
    runner.close()
    return [workload.name, spread(milliseconds, 1), spread(limits, 0), spread(share, 0, "%")]


def time_model(folder: Path, values: torch.Tensor, flags: argparse.Namespace) -> list[list[str]]:
    note(folder.name)
    model = isobatch_runner.Model(folder, "cuda", random_weights=True)
    vocab_size, rounds = model.info.vocab_size, flags.rounds
    if flags.prefill:
        workloads = [make_even_workload(vocab_size, *shape) for shape in flags.case or [PROMPTS]]
        return [[folder.name, *time_prefill(model, workload, rounds)] for workload in workloads]
    shapes = flags.case or ([*LONE, BATCH] if model.info.family in BATCHED_FAMILIES else LONE)
    n_new = (rounds + 1) * (STEPS + 1)
    workloads = [make_even_workload(vocab_size, n, length, n_new) for n, length in shapes]
    return [[folder.name, *time_decode(model, values, workload, rounds)] for workload in workloads]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, help="folders with a config.json")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--case", nargs=2, type=int, action="append", default=[], metavar=("SEQUENCES", "CONTEXT")
    )
    parser.add_argument("--prefill", action="store_true")
    flags = parser.parse_args()
    values = torch.randn(READ_BYTES // 4, device="cuda")
    tables = [time_model(folder, values, flags) for folder in flags.models]
    print(f"{torch.cuda.get_device_name()}, {flags.rounds} rounds\n")
    limit = "cuBLAS's TFLOP/s" if flags.prefill else "The memory's GB/s"
    titles = ["Shape", "Sequences x context", "ms a step", limit, "Share"]
    print_table([titles, *(row for table in tables for row in table)])


if __name__ == "__main__":
    main()
