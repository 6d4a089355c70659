"""Log-probabilities in vLLM's form: for each position, a mapping from token ids."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import dataclass

TopLogprobs = list[tuple[int, float]]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token that is not among the likeliest reported
    decoded_token: str | None  # None without a tokenizer


def by_token(
    token: int, logprob: float, top: TopLogprobs, spell: Callable[[int], str | None]
) -> dict[int, Logprob]:
    """The token that stands there, and then the likeliest."""
    ranked = {other: Logprob(value, at + 1, spell(other)) for at, (other, value) in enumerate(top)}
    return {token: Logprob(logprob, None, spell(token))} | ranked


class TokenLogprobs(float):
    """A token's log-probability, which can also be read as vLLM's dict for its position."""

    entries: dict[int, Logprob]

    @classmethod
    def of(cls, logprob: float, entries: dict[int, Logprob]) -> "TokenLogprobs":
        made = cls(logprob)
        made.entries = entries
        return made

    def __getitem__(self, token: int) -> Logprob:
        return self.entries[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __bool__(self) -> bool:
        """A certain token has the log-probability 0, and is not missing."""
        return True

    def get(self, token: int, default: Logprob | None = None) -> Logprob | None:
        return self.entries.get(token, default)

    def keys(self) -> KeysView[int]:
        return self.entries.keys()

    def values(self) -> ValuesView[Logprob]:
        return self.entries.values()

    def items(self) -> ItemsView[int, Logprob]:
        return self.entries.items()
