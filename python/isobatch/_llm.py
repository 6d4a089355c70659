"""The LLM class."""

import contextlib
import dataclasses
import os
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from isobatch import _padded, _structs
from isobatch._capture import release, release_postponed
from isobatch._completing import complete
from isobatch._engine import Engine, Order
from isobatch._frameworks import Array, to_int32
from isobatch._library import call, make
from isobatch._model import Model, model_options
from isobatch._outputs import CompletionOutput, RequestOutput, ScoreOutput
from isobatch._progress import ProgressBar
from isobatch._prompts import Conversation, Prompt, encode, list_conversations, list_prompts, named
from isobatch._reader import TO_GENERATE, TO_SCORE, TO_TOKENIZE, Parsed
from isobatch._sampling import Request, SamplingParams, as_keys, samples
from isobatch._weights import Update, Weights
from isobatch._worker import Worker

Params = SamplingParams | Sequence[SamplingParams | None] | None
_Result = TypeVar("_Result")
_TEMPLATE_OPTIONS = {
    *("add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs"),
    *("date", "parse_special"),
}


class LLM:
    """A model and an engine. Any number of threads may call it, and their requests share steps.

    `model` is a folder or a hub id with an optional "@revision". The keywords are the command
    line's engine flags, with `config` as a dict. A limit of 0 is the default.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        device: object = "auto",
        dtype: object = "auto",
        random_weights: bool = False,
        config: Mapping[str, Any] | None = None,
        passes: int = 0,
        generation_config: str = "auto",
        threads: int = 0,
        max_batch: int = 0,
        max_step_tokens: int = 0,
        pad_to: int = 0,
        cache_tokens: int = 0,
        no_prefix_cache: bool = False,
        use_tqdm: bool | None = None,
    ) -> None:
        loading = model_options(device, dtype, random_weights, config or {}, passes)
        if generation_config not in ("auto", "none", "vllm"):  # the last is vLLM's name for none
            raise ValueError(f'generation_config is "{generation_config}", not auto or none')
        loading.no_sampling_defaults = generation_config != "auto"
        self._limits = make(
            _structs.EngineOptions,
            threads=threads,
            max_batch=max_batch,
            max_step_tokens=max_step_tokens,
            pad_to=pad_to,
            cache_tokens=cache_tokens,
            no_prefix_cache=no_prefix_cache,
        )
        release_postponed()
        self._loaded: Model | None = None
        self._worker = worker = Worker()
        self._stop = weakref.finalize(self, release, worker.close)
        bar = ProgressBar(use_tqdm)

        def report(what: str, done: int, total: int) -> bool:
            with contextlib.suppress(OSError, ValueError):
                bar.update(done, total, f"{what}: {done / 1e6:,.0f} MB")
            return not worker.closed

        try:
            self._loaded = worker.run_alone(
                lambda: Model(model, tokenizer, loading, report, config)
            )
            self.wake_up()
        except BaseException:
            self.close()
            raise
        finally:
            bar.close()
        for notice in self._model.notices:
            warnings.warn(notice, stacklevel=2)

    def close(self) -> None:
        """Frees the memory now. Calls in flight raise RuntimeError."""
        self._stop()
        self._loaded = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be copied or pickled: make one in each process")

    @property
    def _model(self) -> Model:
        if (model := self._loaded) is None:
            raise RuntimeError("the LLM was closed")
        return model

    @property
    def fingerprint(self) -> str:
        """A hash of all that results depend on: equal fingerprints promise equal results."""
        model = self._model
        return str(model.info.fingerprint.decode())

    @property
    def device(self) -> str:
        model = self._model
        return str(model.info.device.decode())

    @property
    def max_model_len(self) -> int:
        """The longest sequence, prompt and completion together."""
        model = self._model
        return int(model.info.context_tokens)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        request = {"prompt": text, "add_special_tokens": bool(add_special_tokens)}
        ids: list[int] = self._model.parse(request, TO_TOKENIZE).token_ids.tolist()
        return ids

    def tokenize_chat(self, messages: Conversation, **template_options: Any) -> list[int]:
        """Through the model's chat template.

        The keywords are add_generation_prompt, continue_final_message, tools, chat_template_kwargs,
        parse_special and date: YYYY-MM-DD, for templates that print it.
        """
        ids: list[int] = self._read_chat(messages, template_options, TO_TOKENIZE).token_ids.tolist()
        return ids

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._model.decode(to_int32("token_ids", token_ids), skip_special_tokens)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. `sampling_params` is one for all, or one for each.

        A prompt is a string or token ids. The progress bar is by default shown on a terminal.
        """
        return self._generate(list_prompts(prompts), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list, with the keywords of `tokenize_chat`."""
        template_options.setdefault("date", time.strftime("%Y-%m-%d"))
        prompts, dates = [], []
        for index, conversation in enumerate(list_conversations(messages)):
            with named(f"conversation {index}"):
                parsed = self._read_chat(conversation, template_options)
            prompts.append(parsed.token_ids)
            dates.append(parsed.date)
        return self._generate(prompts, sampling_params, use_tqdm, dates)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each sample gains, as it comes. Closing or dropping it cancels the rest."""
        (requests,) = self._plan([prompt], sampling_params)
        with contextlib.closing(self._worker.run(Order(requests, streamed=True))) as pieces:
            for _, piece in pieces:
                if isinstance(piece, BaseException):
                    raise piece
                yield piece

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: Prompt | Iterable[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        **settings: Any,
    ) -> list[ScoreOutput]:
        """The log-probability of each token of each prompt, and of its completion if it has one.

        A completion that is text is encoded apart from its prompt. With the `sampling_params` that
        made it, it gets the log-probabilities that sampling reported, processed ones too. Keywords
        such as top_logprobs or temperature set fields of those params.
        """
        listed = list_prompts(prompts)
        endings = [[]] * len(listed) if completions is None else list_prompts(completions)
        if len(endings) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts and {len(endings)} completions")
        each = self._read_settings(sampling_params, len(listed), TO_SCORE, settings)
        requests, n_prompt_tokens = [], []
        for index, (prompt, ending) in enumerate(zip(listed, endings, strict=True)):
            with named(f"prompt {index}"):
                start = encode(self._model, prompt)
                if len(start) == 0:
                    raise ValueError("the prompt is empty")
                text = np.concatenate([start, encode(self._model, ending, bare=True)])
            first = 1 if completions is None else len(start)
            requests.append([Request(each[index][0], text, score_from=1, completion_from=first)])
            n_prompt_tokens.append(len(start))

        def output(index: int, scored: list[CompletionOutput]) -> ScoreOutput:
            (one,) = scored
            tops = None if one.top_logprobs is None else [None, *one.top_logprobs]
            ids = requests[index][0].prompt.tolist()
            return ScoreOutput(
                ids, [None, *one.logprobs], tops, n_prompt_tokens[index], one.fingerprint
            )

        return self._complete(requests, output, use_tqdm)

    def generate_padded(
        self, input_ids: Array, attention_mask: Array = None, **generate_options: Any
    ) -> Array:
        """What transformers' `generate` returns for the batch padded on the left, in its type.

        The batch may be padded on either side. The keywords are max_new_tokens, max_length,
        do_sample, temperature, top_k, top_p, min_p, repetition_penalty, num_return_sequences,
        eos_token_id and pad_token_id, with transformers' defaults; and seed.
        """
        options = _padded.choose_options(generate_options, self._model.settings)
        pad, ends = options["pad_token_id"], options["eos_token_id"]
        batch = _padded.PaddedBatch(input_ids, attention_mask, None if pad in ends else pad)
        params = _padded.sampling_params(options, batch.ids.shape[1])
        results = self.generate(batch.prompts(), params, use_tqdm=False)
        completions = [sample.token_ids for result in results for sample in result.outputs]
        return batch.with_completions(completions, params.n, [*ends, 0][0] if pad is None else pad)

    def logits(
        self, input_ids: Array, attention_mask: Array = None, *, token_type_ids: Array = None
    ) -> Array:
        """[batch, length, vocabulary] of float32, in the batch's type. Padding gets zeros."""
        model, batch = self._model, _padded.PaddedBatch(input_ids, attention_mask, None)
        logits = np.zeros((*batch.ids.shape, model.info.vocab_size), np.float32)
        settings = model.parse_settings({}, TO_SCORE).settings
        requests = [
            [Request(settings, prompt, logits=row[: len(prompt)])]
            for prompt, row in zip(batch.prompts(), logits, strict=True)
        ]
        self._complete(requests, lambda *_: None, use_tqdm=False)
        for row, real in zip(logits, batch.mask, strict=True):
            if not real[: real.sum()].all():
                row[real] = row[: real.sum()].copy()
                row[~real] = 0
        return batch.as_given(logits)

    def update_weights(self, weights: Weights) -> None:
        """Replaces any of the weights, given as (name, tensor) pairs or a state_dict.

        It waits for requests in flight, and changes nothing unless every pair fits. The tensors
        must stay as they are until it returns.
        """
        model = self._model
        update = Update(weights, self.device, model.config.get("tie_word_embeddings", True))
        self._worker.run_alone(lambda: update.apply(model))

    def sleep(self, level: int = 1) -> None:
        """Waits for requests in flight, frees the cache and moves a GPU's weights to the host.

        vLLM's two levels are accepted, and both keep the weights.
        """
        if level not in (1, 2):
            raise ValueError(f"level is {level}, not 1 or 2")
        model, worker = self._model, self._worker

        def lend() -> None:
            worker.drop_engine()
            call("model_sleep", model.pointer)

        worker.run_alone(lend)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undoes `sleep`. With tags=["weights"] it leaves the cache for a later call."""
        if tags is not None and not set(tags) <= {"weights", "kv_cache"}:
            raise ValueError(f'tags is {tags}, and may hold "weights" and "kv_cache"')
        model, worker, limits = self._model, self._worker, self._limits

        def take_back() -> None:
            call("model_wake", model.pointer)
            if not worker.engine and (tags is None or "kv_cache" in tags):
                worker.engine = Engine(model, limits)

        worker.run_alone(take_back)

    @property
    def is_sleeping(self) -> bool:
        return self._worker.engine is None

    def _read_chat(
        self, messages: Conversation, options: Mapping[str, Any], purpose: int = TO_GENERATE
    ) -> Parsed:
        if unknown := options.keys() - _TEMPLATE_OPTIONS:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return self._model.parse({**options, "messages": messages}, purpose)

    def _read_settings(
        self, params: Params, n_prompts: int, purpose: int, changes: Mapping[str, Any]
    ) -> list[tuple[Any, int]]:
        """For each prompt, an isb_request and its number of samples."""
        each = params if isinstance(params, Sequence) else [params] * n_prompts
        if len(each) != n_prompts:
            raise ValueError(f"there are {n_prompts} prompts and {len(each)} sampling_params")
        read = {}
        for key, one in {id(one): one for one in each}.items():
            whole = dataclasses.replace(one or SamplingParams(), **changes) if changes else one
            parsed = self._model.parse_settings(as_keys(whole), purpose)
            read[key] = parsed.settings, parsed.n_samples
        return [read[id(one)] for one in each]

    def _plan(self, prompts: Sequence[Prompt], params: Params) -> list[list[Request]]:
        """The requests for each prompt's samples."""
        each = self._read_settings(params, len(prompts), TO_GENERATE, {})
        groups = []
        for index, (prompt, (settings, n)) in enumerate(zip(prompts, each, strict=True)):
            with named(f"prompt {index}"):
                groups.append(samples(settings, encode(self._model, prompt), n))
        return groups

    def _generate(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        use_tqdm: bool | None,
        dates: Sequence[str | None] = (),
    ) -> list[RequestOutput]:
        groups = self._plan(prompts, params)

        def output(index: int, outputs: list[CompletionOutput]) -> RequestOutput:
            prompt, ids = prompts[index], groups[index][0].prompt.tolist()
            date = dates[index] if dates else None
            return RequestOutput(prompt if isinstance(prompt, str) else None, ids, outputs, date)

        return self._complete(groups, output, use_tqdm)

    def _complete(
        self,
        groups: Sequence[Sequence[Request]],
        output: Callable[[int, list[CompletionOutput]], _Result],
        use_tqdm: bool | None,
    ) -> list[_Result]:
        return complete(self._worker, groups, output, ProgressBar(use_tqdm))
