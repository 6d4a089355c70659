"""A back end for lm-evaluation-harness, whose scores do not move with the batch size.

Importing this registers it as "isobatch". `python -m isobatch.lm_eval` is the harness's command
with that done.
"""

import collections
import dataclasses
import hashlib
import logging
import math
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from isobatch import LLM, SamplingParams, _padded
from isobatch._prompts import encode
from isobatch._reader import TO_SCORE
from isobatch._sampling import Request

__all__ = ["IsobatchLM"]

# Under the harness's own logger, whose handler and level its command sets.
_log = logging.getLogger("lm_eval.models.isobatch")
_LENGTH_IF_UNSTATED = 2048  # as in the harness's back end for transformers
# Keys of a task that transformers lacks.
_SAMPLING_KEYS = {
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "allowed_token_ids",
    "bad_words",
}
# Keywords of that back end that ask for nothing here.
_WITHOUT_EFFECT = ("use_fast_tokenizer", "logits_cache", "truncation")


class _Plan(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    until: list[str]  # the answer is cut at these


@register_model("isobatch")
class IsobatchLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is an LLM, or a model's name with LLM's keywords. `batch_size` is max_batch.

    `seed` is for tasks that sample. The other keywords are those of the harness's `hf`.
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
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        seed: int = 1234,
        **engine_options: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, to find where answers begin")
        limit = max_batch_size if str(batch_size).startswith("auto") else batch_size
        options = {
            key: value for key, value in engine_options.items() if key not in _WITHOUT_EFFECT
        }
        if options.get("max_num_seqs") is None:
            options.setdefault("max_batch", int(limit or 0))
        # The harness's command passes this unless told otherwise, with a GPU or without.
        if str(options.get("device")) == "cuda:0":
            options["device"] = "auto"
        if not isinstance(pretrained, LLM):
            pretrained = LLM(pretrained, **options)
        self.llm, self._device = pretrained, pretrained.device
        length = int(max_length or options.get("max_model_len") or self._stated_length())
        self.max_length = min(length if length > 0 else sys.maxsize, self.llm.max_model_len)
        self.max_gen_toks, self._seed, self._prefix = max_gen_toks, seed, prefix_token_id
        self._adds_bos = add_bos_token
        self._think_end = self._read_think_end(think_end_token)
        self._variables = dict(chat_template_args or {})
        self._variables |= {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._thinks, self._date = bool(enable_thinking), time.strftime("%Y-%m-%d")

    def _read_think_end(self, given: str | int | None) -> str | int | None:
        if not isinstance(given, str):
            return given
        if given.isdigit():
            return int(given)
        # A special token is left out of the text, so only its id can be found.
        ids = self.llm.tokenize(given, add_special_tokens=False)
        return ids[0] if len(ids) == 1 and self._holds_special_token(given) else given

    def _stated_length(self) -> int:
        model = self.llm._model
        length = (model.text_config or model.config).get("max_position_embeddings")
        if not length and model.info.family != b"mamba2":  # the others' configs have a default
            length = model.info.context_tokens
        length = length or model.read_file("tokenizer_config.json").get("model_max_length")
        return int(length) if length and length < 1e29 else _LENGTH_IF_UNSTATED

    @property
    def eot_token_id(self) -> int:
        model = self.llm._model
        named = model.named_token("eos_token")
        return int(np.ravel(model.settings.get("eos_token_id", 0))[0]) if named is None else named

    @property
    def prefix_token_id(self) -> int:
        chosen = self.llm._model.named_token("bos_token") if self._prefix is None else self._prefix
        return self.eot_token_id if chosen is None else int(chosen)

    def _render(self, messages: list[dict[str, str]], opens_turn: bool) -> str:
        ends = {"add_generation_prompt": opens_turn, "continue_final_message": not opens_turn}
        return self.llm._model.render_chat(messages, self._variables | ends, self._date)

    @property
    def tokenizer_name(self) -> str:
        """The key of the harness's cache of requests, so it covers all that makes a prompt."""
        sample = self._render([{"role": "user", "content": "?"}], opens_turn=True)
        sources = repr((self.llm._model.chat_template, self._variables, sample))
        return f"{self.llm.fingerprint}-{hashlib.sha256(sources.encode()).hexdigest()[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise NotImplementedError(f'isobatch has no chat template named "{chat_template}"')
        return self.llm._model.chat_template if chat_template else None

    def get_model_info(self) -> dict[str, Any]:
        info = self.llm._model.info
        return {
            "model_num_parameters": info.n_parameters,
            "model_dtype": info.dtype.decode(),
            "model_device": self.llm.device,
            "model_fingerprint": self.llm.fingerprint,
        }

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return self._render(chat_history, add_generation_prompt)
        except ValueError as error:
            rest = [message for message in chat_history if message["role"] != "system"]
            if len(rest) == len(chat_history):
                raise
            _log.warning(f"Leaving out the system message, as the template fails with it: {error}")
            return self._render(rest, add_generation_prompt)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: object
    ) -> list[int]:
        if add_special_tokens is None:
            # A chat template may have written the first token already.
            begun = string.startswith(self.llm.detokenize([self.prefix_token_id]))
            add_special_tokens = not begun and self._adds_bos is not False
        bos = self.llm._model.named_token("bos_token")
        if add_special_tokens and self._adds_bos and bos is not None:
            return [bos, *self.llm.tokenize(string, add_special_tokens=False)]
        return self.llm.tokenize(string, add_special_tokens=add_special_tokens)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        start, ending = super()._encode_pair(context, continuation)
        if continuation and not ending:  # it vanished into the context's last token
            ending = encode(self.llm._model, continuation, continues=True).tolist()
            return self.tok_encode(context), ending
        return start, ending

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        if self._thinks:
            raise ValueError(
                "enable_thinking suits only tasks that generate, and not loglikelihood"
            )
        return super().loglikelihood(requests, disable_tqdm)

    def _truncate(self, ids: list[int], n_kept: int) -> list[int]:
        if len(ids) > n_kept:
            _log.warning(
                f"A request of {len(ids)} tokens exceeds model's maximum length "
                f"({self.max_length}). Truncating {len(ids) - n_kept} tokens from the left."
            )
        return ids[-n_kept:]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        settings = self.llm._model.parse_settings({"top_logprobs": 1}, TO_SCORE).settings
        settings.scores_past_context = True
        groups = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                n_tokens, most = len(continuation), self.max_length
                raise ValueError(f"a continuation has {n_tokens} tokens, and max_length is {most}")
            whole = (context or [self.prefix_token_id]) + continuation
            text = np.array(self._truncate(whole, self.max_length + 1), np.int32)
            groups.append([Request(settings, text, score_from=len(text) - len(continuation))])
        answers = []
        scored = self.llm._complete(groups, lambda _, one: one[0], False if disable_tqdm else None)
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

    def _holds_special_token(self, text: str) -> bool:
        ids = self.llm.tokenize(text, add_special_tokens=False)
        return self.llm.detokenize(ids, skip_special_tokens=True) != self.llm.detokenize(ids)

    def _plan(self, context: str, given: Mapping[str, Any]) -> _Plan:
        """What a task leaves out is filled in as transformers' `generate` does it."""
        options = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        n_new, stops = options.pop("max_gen_toks"), options.pop("until")
        if n_new >= self.max_length:
            raise ValueError(f"max_gen_toks is {n_new}, and max_length {self.max_length}")
        prompt = self._truncate(self.tok_encode(context), self.max_length - n_new)
        ours = {key: options.pop(key) for key in options.keys() & _SAMPLING_KEYS}
        options = {
            "seed": self._seed,
            "temperature": 0,
            "max_length": len(prompt) + n_new,
        } | options
        chosen = _padded.choose_options(
            options | {"max_new_tokens": None}, self.llm._model.settings
        )
        params = _padded.sampling_params(chosen, len(prompt))
        ignores_ends = ours.pop("ignore_eos", False)
        ends = [] if ignores_ends else chosen["eos_token_id"]
        ours["stop_token_ids"] = [*ends, *(ours.get("stop_token_ids") or ())]
        eot = "" if ignores_ends else self.llm.detokenize([self.eot_token_id])
        until = [stop for stop in (*stops, eot) if stop]
        # A task's stops are meant for the answer, and thinking is full of them.
        thinks = self._think_end is not None
        early = [s for s in until if not thinks or s == eot or self._holds_special_token(s)]
        return _Plan(prompt, dataclasses.replace(params, stop=early, **ours), until)

    def _answer(self, ids: list[int], until: list[str]) -> str:
        end = self._think_end
        if end in ids:
            ids = ids[len(ids) - ids[::-1].index(int(end or 0)) :]
        text = self.llm.detokenize(ids, skip_special_tokens=True)
        text = text.lstrip() if isinstance(end, int) else text
        return str(postprocess_generated_text(text, until, end if isinstance(end, str) else None))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        plans = [self._plan(*request.args) for request in requests]
        prompts, params = [plan.prompt for plan in plans], [plan.params for plan in plans]
        n_seen = collections.Counter[str]()
        for request, one in zip(requests, params, strict=True):
            # A task that wants several samples sends the same request again.
            one.seed = (one.seed or 0) + n_seen[repr(request.args)]
            n_seen[repr(request.args)] += 1
        results = self.llm.generate(prompts, params, use_tqdm=False if disable_tqdm else None)
        answers = [self._answer(r.token_ids, p.until) for r, p in zip(results, plans, strict=True)]
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer)
        return answers


def _run_harness() -> None:
    """The harness records the device that it asked for, and lets no back end correct that."""
    import lm_eval
    from lm_eval.__main__ import cli_evaluate

    evaluate = lm_eval.simple_evaluate

    def evaluate_and_name_device(*arguments: Any, **keywords: Any) -> Any:
        results = evaluate(*arguments, **keywords)
        if results and "model_device" in results["config"]:
            results["config"]["device"] = results["config"]["model_device"]
        return results

    lm_eval.simple_evaluate = evaluate_and_name_device
    cli_evaluate()


if __name__ == "__main__":
    _run_harness()
