"""A back end for lm-evaluation-harness, whose scores do not move with the batch size.

Importing this registers it as "isobatch". `python -m isobatch.lm_eval` is the harness's command
with that done.
"""

import math
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from isobatch import LLM, SamplingParams

__all__ = ["IsobatchLM"]


@register_model("isobatch")
class IsobatchLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is an LLM, or a model's name with LLM's keywords. `batch_size` is max_batch.

    `seed` is for tasks that sample.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        *,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        prefix_token_id: int | None = None,
        seed: int = 1234,
        **engine_options: Any,
    ) -> None:
        super().__init__()
        limit = max_batch_size if str(batch_size).startswith("auto") else batch_size
        engine_options.setdefault("max_batch", int(limit or 0))
        # The harness's command passes this unless told otherwise, with a GPU or without.
        if engine_options.get("device") == "cuda:0":
            engine_options["device"] = "auto"
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **engine_options)
        # The harness's limit leaves out the last token, and the engine's does not.
        self.max_length = min(max_length or self.llm.max_model_len, self.llm.max_model_len - 1)
        self.max_gen_toks, self._seed, self._prefix = max_gen_toks, seed, prefix_token_id

    @property
    def eot_token_id(self) -> int:
        return int(np.ravel(self.llm._model.settings.get("eos_token_id", 0))[0])

    @property
    def prefix_token_id(self) -> int:
        default = self.llm._model.settings.get("bos_token_id", self.eot_token_id)
        return int(default if self._prefix is None else self._prefix)

    @property
    def tokenizer_name(self) -> str:
        return self.llm.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ids = self.llm.tokenize_chat(chat_history, add_generation_prompt=add_generation_prompt)
        text, last = self.llm.detokenize(ids), chat_history[-1]["content"].strip()
        # Without a new turn, the harness means the last message to go on.
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: object
    ) -> list[int]:
        if add_special_tokens is None:
            # A chat template may have written the first token already.
            add_special_tokens = not string.startswith(self.llm.detokenize([self.prefix_token_id]))
        return self.llm.tokenize(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        texts = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                n_tokens, most = len(continuation), self.max_length
                raise ValueError(f"a continuation has {n_tokens} tokens, and max_length is {most}")
            text = ((context or [self.prefix_token_id]) + continuation)[-self.max_length - 1 :]
            texts.append((np.array(text, np.int32), len(text) - len(continuation)))
        answers = []
        scored = self.llm._score(texts, 1, False if disable_tqdm else None)
        for (key, _, _), result in zip(requests, scored, strict=True):
            likeliest = [top[0][0] for top in result.top_logprobs or ()]
            answers.append((math.fsum(result.logprobs), likeliest == result.token_ids))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answers[-1])
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows_of(text: str) -> list[Any]:
            ids = self.tok_encode(text)
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return [(None, *make_disjoint_window(window)) for window in rolling]

        groups = [windows_of(request.args[0]) for request in requests]
        windows = [window for group in groups for window in group]
        scores = iter(self._loglikelihood_tokens(windows, disable_tqdm))
        totals = [math.fsum(next(scores)[0] for _ in group) for group in groups]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, params, n_repeats = [], [], dict[int, int]()
        for request in requests:
            context, given = request.args
            options = dict(normalize_gen_kwargs(given, self.max_gen_toks))
            n_new, stops = options.pop("max_gen_toks"), options.pop("until")
            if not options.pop("do_sample"):
                options["temperature"] = 0
            if options.pop("num_beams", 1) != 1:
                raise NotImplementedError("isobatch has no beam search")
            if n_new >= self.max_length:
                raise ValueError(f"max_gen_toks is {n_new}, and max_length {self.max_length}")
            # A task that wants several samples sends the same request again.
            repeat = n_repeats[id(request)] = n_repeats.get(id(request), -1) + 1
            options["seed"] = options.get("seed", self._seed) + repeat
            prompts.append(self.tok_encode(context)[n_new - self.max_length :])
            stops = [stop for stop in stops if stop]
            params.append(SamplingParams(max_tokens=n_new, stop=stops, **options))
        results = self.llm.generate(prompts, params, use_tqdm=False if disable_tqdm else None)
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, result.text)
        return [result.text for result in results]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
