"""What an LLM returns."""

from dataclasses import dataclass, field
from typing import Any

from isobatch._logprobs import Logprob, TopLogprobs

PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass(frozen=True)
class CompletionOutput:
    """One sample, or in a stream what it has gained."""

    index: int
    text: str  # by default without special tokens, the end token or a stop string
    token_ids: list[int]  # a final end token included
    logprobs: list[float]  # one for each token
    top_logprobs: list[TopLogprobs] | None  # if asked: for each token, the likeliest first
    finish_reason: str | None  # "stop" or "length"; None in the middle of a stream
    seed: int
    fingerprint: str  # equal fingerprints promise equal results
    cumulative_logprob: float = 0.0  # of all the sample's tokens so far
    stop_reason: str | int | None = None  # the stop string or token; None at the usual end token
    prompt_logprobs: PromptLogprobs | None = None  # if asked, with the first of sample 0
    num_cached_tokens: int = field(default=0, compare=False)  # of the prompt
    # A chat's text in parts. They follow from it, so they take no part in comparisons.
    content: str | None = field(default=None, compare=False)
    reasoning_content: str | None = field(default=None, compare=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)  # as OpenAI's

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a conversation."""
        parts = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        content = self.text if self.content is None else self.content
        return {"role": "assistant", "content": content} | {k: v for k, v in parts.items() if v}

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestOutput:
    """A prompt's samples. The properties are those of the first."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    date: str | None = None  # the day that the chat template was given, if it asked for one
    request_id: str = field(default="", compare=False)  # counts the LLM's prompts
    finished = True

    @property
    def prompt_logprobs(self) -> PromptLogprobs | None:
        return self.outputs[0].prompt_logprobs

    @property
    def num_cached_tokens(self) -> int:
        return self.outputs[0].num_cached_tokens

    @property
    def cumulative_logprob(self) -> float:
        return self.outputs[0].cumulative_logprob

    @property
    def stop_reason(self) -> str | int | None:
        return self.outputs[0].stop_reason

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def content(self) -> str | None:
        return self.outputs[0].content

    @property
    def reasoning_content(self) -> str | None:
        return self.outputs[0].reasoning_content

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.outputs[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.outputs[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[float]:
        return self.outputs[0].logprobs

    @property
    def top_logprobs(self) -> list[TopLogprobs] | None:
        return self.outputs[0].top_logprobs

    @property
    def finish_reason(self) -> str | None:
        return self.outputs[0].finish_reason

    @property
    def seed(self) -> int:
        return self.outputs[0].seed

    @property
    def fingerprint(self) -> str:
        return self.outputs[0].fingerprint


@dataclass(frozen=True)
class ScoreOutput:
    token_ids: list[int]  # the prompt, then the completion
    logprobs: list[float | None]  # one for each token; the first is None
    top_logprobs: list[TopLogprobs | None] | None  # likewise, if asked
    prompt_tokens: int
    fingerprint: str

    @property
    def completion_logprobs(self) -> list[float]:
        """Exactly the `logprobs` that generating the completion gives."""
        return [value for value in self.logprobs[self.prompt_tokens :] if value is not None]
