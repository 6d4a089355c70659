"""Inference in which every sequence gets, bit for bit, the logits it would get alone."""

from isobatch import ops
from isobatch._llm import LLM
from isobatch._logprobs import Logprob
from isobatch._outputs import CompletionOutput, RequestOutput, ScoreOutput
from isobatch._prompts import TextPrompt, TokensPrompt
from isobatch._sampling import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "ScoreOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ops",
]
