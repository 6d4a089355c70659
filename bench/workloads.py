"""The jobs that every engine is timed on."""

import random
from dataclasses import dataclass, replace

TEMPERATURE = 0.7
TOP_K = 40
TOP_P = 0.9


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    completion_lengths: list[int]
    # The clock starts once the only prompt is in the cache, which may keep it between runs.
    decode_only: bool = False

    @property
    def timed_tokens(self) -> int:
        """The tokens that go through the model while the clock runs."""
        decoded = sum(length - 1 for length in self.completion_lengths)
        return decoded if self.decode_only else decoded + sum(map(len, self.prompts))

    @property
    def longest(self) -> int:
        return max(map(len, self.prompts)) + max(self.completion_lengths)

    def shortened(self) -> "Workload":
        """As many sequences, for a fraction of the time. Attention is a smaller part of it."""
        return replace(
            self,
            prompts=[prompt[: min(len(prompt) // 8 + 1, 64)] for prompt in self.prompts],
            completion_lengths=[length // 8 + 1 for length in self.completion_lengths],
        )


def make_even_workload(vocab_size: int, n_seqs: int, n_tokens: int, n_new: int = 1) -> Workload:
    rng = random.Random(0)
    prompts = [rng.choices(range(vocab_size), k=n_tokens) for _ in range(n_seqs)]
    return Workload(f"{n_seqs} x {n_tokens:,}", prompts, [n_new] * n_seqs)


def make_workloads(vocab_size: int) -> dict[str, Workload]:
    rng = random.Random(0)

    def prompt(length: int) -> list[int]:
        return [rng.randrange(vocab_size) for _ in range(length)]

    # Prompts of 4 to 128 tokens, evenly spread in the logarithm.
    ragged_prompts = [prompt(round(4 * 32 ** (i / 31))) for i in range(32)]
    rng.shuffle(ragged_prompts)
    return {
        "prefill": Workload("prefill of 512 tokens", [prompt(512)], [1]),
        "decode": Workload("one-sequence decode", [prompt(16)], [65], decode_only=True),
        "ragged": Workload(
            "32 ragged sequences", ragged_prompts, [rng.randint(16, 64) for _ in range(32)]
        ),
        "long": Workload("decode at 4,096 tokens", [prompt(4096)], [33], decode_only=True),
        "start": Workload("start to first token, ms", [prompt(16)], [1]),
    }
