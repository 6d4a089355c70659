"""Times isobatch on a GPU against the memory's limit and against transformers.

    python bench/gpu.py MODEL_FOLDER

The folder needs only a config.json: both engines get random weights. They take turns, and figures
are medians, with the least and the most in brackets. Use --one-sequence for Ouro, which
transformers lacks, and with experts, of which a batch reads more than is counted here.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import isobatch_runner
import torch
import transformers
from report import note, print_table, ratios, spread
from workloads import Workload

READ_BYTES = 8 << 30
PREFILLS = ((16, 512), (1, 8192))
DECODES = ((1, 128), (1, 2048), (64, 2048))
DECODE_STEPS = 64


def seconds_of(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Limits:
    """What the GPU does at best, through PyTorch."""

    def __init__(self) -> None:
        self.values = torch.randn(READ_BYTES // 4, device="cuda")

    def bandwidth(self) -> float:
        """Bytes a second: the better of reading and of copying, which counts both ways."""
        first, second = self.values.chunk(2)
        works = (self.values.sum, lambda: second.copy_(first))
        return READ_BYTES / min(seconds_of(work) for work in works for _ in range(3))


class Peer:
    """transformers in bf16, with the faster of PyTorch's attention kernels."""

    def __init__(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).eval()

    def prefill(self, prompts: list[list[int]]) -> float:
        token_ids = torch.tensor(prompts, device="cuda")
        kernels = torch.nn.attention.SDPBackend
        times = []
        for kernel in (kernels.CUDNN_ATTENTION, kernels.FLASH_ATTENTION):
            with torch.inference_mode(), torch.nn.attention.sdpa_kernel(kernel):
                times.append(seconds_of(lambda: self.model(token_ids, logits_to_keep=1)))
        return min(times)


def make_workload(model: isobatch_runner.Model, n_seqs: int, n_tokens: int, new: int) -> Workload:
    rng = random.Random(0)
    prompts = [rng.choices(range(model.info.vocab_size), k=n_tokens) for _ in range(n_seqs)]
    return Workload(f"{n_seqs} x {n_tokens:,}", prompts, [new] * n_seqs)


def compare_prefill(
    model: isobatch_runner.Model, peer: Peer, workload: Workload, rounds: int
) -> list[str]:
    runner = isobatch_runner.Runner(model, workload, 0, cache_tokens=2 * workload.timed_tokens)
    turns = [(runner.run(), peer.prefill(workload.prompts)) for _ in range(rounds + 1)][1:]
    runner.close()
    ours, theirs = ([workload.timed_tokens / turn[side] for turn in turns] for side in (0, 1))
    return [workload.name, spread(ours, 0), spread(theirs, 0), spread(ratios(ours, theirs), 2, "x")]


def time_decode(
    model: isobatch_runner.Model, limits: Limits, workload: Workload, rounds: int
) -> list[str]:
    n_seqs = len(workload.prompts)
    runner = isobatch_runner.Runner(model, workload, 0, cache_tokens=n_seqs * workload.longest)
    # All the prompts are done once the last has a token. Only that one reports each step.
    *others, last = zip(workload.prompts, workload.completion_lengths, strict=True)
    for request in others:
        runner.submit(*request)
    runner.next_result(runner.submit(*last, streamed=True))
    step = runner.engine.step
    step()

    milliseconds, rates, bandwidths = [], [], []
    for turn in range(rounds):
        bandwidths.append(limits.bandwidth() / 1e9)
        step()
        n_decoded = 3 + turn * (1 + DECODE_STEPS) + DECODE_STEPS / 2  # at least, on average
        cached_tokens = sum(map(len, workload.prompts)) + n_seqs * n_decoded
        seconds = seconds_of(lambda: [step() for _ in range(DECODE_STEPS)]) / DECODE_STEPS
        step_bytes = model.info.step_weight_bytes + cached_tokens * model.info.cache_bytes_per_token
        milliseconds.append(1e3 * seconds)
        rates.append(step_bytes / seconds / 1e9)
    runner.close()
    share = [100 * ratio for ratio in ratios(rates, bandwidths)]
    return [
        workload.name,
        spread(milliseconds, 2),
        spread(rates, 0),
        spread(bandwidths, 0),
        spread(share, 0, "%"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-sequence", action="store_true", help="time only its decoding")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    model = isobatch_runner.Model(arguments.model, "cuda", random_weights=True)
    print(f"{arguments.model} (random weights), {model.info.device_name.decode()}, {rounds} rounds")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")

    note("decode")
    limits = Limits()
    new_tokens = (rounds + 1) * (DECODE_STEPS + 1)
    rows = [
        time_decode(model, limits, make_workload(model, *shape, new_tokens), rounds)
        for shape in DECODES
        if shape[0] == 1 or not arguments.one_sequence
    ]
    print_table([["decode after", "ms a step", "GB/s", "the memory's GB/s", "share"], *rows])
    if arguments.one_sequence:
        return

    note("prefill")
    peer = Peer(arguments.model)
    rows = [
        compare_prefill(model, peer, make_workload(model, *shape, 1), rounds) for shape in PREFILLS
    ]
    print()
    print_table([["prefill, tokens/s", "isobatch", "transformers", "ratio"], *rows])


if __name__ == "__main__":
    main()
