"""The LLM class."""

import contextlib
import itertools
import os
import time
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from isobatch import _padded, _structs
from isobatch._capture import release, release_postponed
from isobatch._engine import Engine, Outcome
from isobatch._frameworks import Array, to_int32
from isobatch._library import call, fill, make
from isobatch._model import Model, model_options
from isobatch._outputs import CompletionOutput, RequestOutput, ScoreOutput
from isobatch._progress import ProgressBar
from isobatch._prompts import Conversation, Prompt, encode, list_conversations, list_prompts, named
from isobatch._sampling import Request, SamplingParams, apply, samples
from isobatch._weights import Update, Weights
from isobatch._worker import Worker

Params = SamplingParams | Sequence[SamplingParams] | None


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
        threads: int = 0,
        max_batch: int = 0,
        max_step_tokens: int = 0,
        pad_to: int = 0,
        cache_tokens: int = 0,
        no_prefix_cache: bool = False,
        use_tqdm: bool | None = None,
    ) -> None:
        loading = model_options(device, dtype, random_weights, config or {}, passes)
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
            self._loaded = worker.run_alone(lambda: Model(model, tokenizer, loading, report))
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
        return self._model.encode(text, bare=not add_special_tokens)

    def tokenize_chat(
        self,
        messages: Conversation,
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
        parse_special: bool = False,
    ) -> list[int]:
        """Through the model's chat template. `date`, as YYYY-MM-DD, is for those that print it."""
        variables: dict[str, Any] = {"add_generation_prompt": add_generation_prompt}
        variables |= {} if tools is None else {"tools": tools}
        variables |= chat_template_kwargs or {}
        return self._model.encode_chat(messages, variables, date, parse_special)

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
        listed = list_prompts(prompts)
        groups = self._plan(listed, sampling_params)
        requests = [request for group in groups for request in group]
        owners = [index for index, group in enumerate(groups) for _ in group]
        completions = iter(self._complete(requests, use_tqdm, owners))
        return [
            RequestOutput(
                prompt if isinstance(prompt, str) else None,
                group[0].prompt.tolist(),
                list(itertools.islice(completions, len(group))),
            )
            for prompt, group in zip(listed, groups, strict=True)
        ]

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
        prompts = []
        for index, conversation in enumerate(list_conversations(messages)):
            with named(f"conversation {index}"):
                prompts.append(self.tokenize_chat(conversation, **template_options))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each sample gains, as it comes. Closing or dropping it cancels the rest."""
        (requests,) = self._plan([prompt], sampling_params)
        with contextlib.closing(self._worker.run(requests, streamed=True)) as pieces:
            for _, piece in pieces:
                if isinstance(piece, BaseException):
                    raise piece
                yield piece

    def score(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: Prompt | Iterable[Prompt] | None = None,
        *,
        top_logprobs: int = 0,
        use_tqdm: bool | None = None,
    ) -> list[ScoreOutput]:
        """The log-probability of each token of each prompt, and of its completion if it has one.

        A completion that is text is encoded apart from its prompt.
        """
        listed = list_prompts(prompts)
        endings = [[]] * len(listed) if completions is None else list_prompts(completions)
        if len(endings) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts and {len(endings)} completions")
        starts, texts = [], []
        for index, (prompt, ending) in enumerate(zip(listed, endings, strict=True)):
            with named(f"prompt {index}"):
                starts.append(encode(self._model, prompt))
                if len(starts[-1]) == 0:
                    raise ValueError("the prompt is empty")
                texts.append(np.concatenate([starts[-1], encode(self._model, ending, bare=True)]))
        scored = self._score([(text, 1) for text in texts], top_logprobs, use_tqdm)
        return [
            ScoreOutput(
                text.tolist(),
                [None, *result.logprobs],
                None if result.top_logprobs is None else [None, *result.top_logprobs],
                len(start),
                result.fingerprint,
            )
            for start, text, result in zip(starts, texts, scored, strict=True)
        ]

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
        settings = fill(model.default_request(), max_tokens=0)
        requests = [
            Request(settings, prompt, logits=row[: len(prompt)])
            for prompt, row in zip(batch.prompts(), logits, strict=True)
        ]
        self._complete(requests, use_tqdm=False)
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
        update = Update(weights, self.device)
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

    def _plan(self, prompts: Sequence[Prompt], params: Params) -> list[list[Request]]:
        """The requests for each prompt's samples."""
        model = self._model
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        )
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts and {len(each)} sampling_params")
        distinct = {id(one): one for one in each}
        settings = {key: apply(one, model.default_request()) for key, one in distinct.items()}
        groups = []
        for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
            with named(f"prompt {index}"):
                groups.append(samples(settings[id(one)], encode(model, prompt), one.n))
        return groups

    def _score(
        self, texts: Sequence[tuple[np.ndarray, int]], top_logprobs: int, use_tqdm: bool | None
    ) -> list[CompletionOutput]:
        """Each text comes with the index of its first token to report."""
        settings = fill(self._model.default_request(), max_tokens=0, top_logprobs=top_logprobs)
        requests = [Request(settings, text, score_from=first) for text, first in texts]
        return self._complete(requests, use_tqdm)

    def _outcomes(self, requests: Sequence[Request]) -> Generator[tuple[int, Outcome], None, None]:
        return self._worker.run(requests, streamed=False)

    def _complete(
        self, requests: Sequence[Request], use_tqdm: bool | None, owners: Sequence[int] = ()
    ) -> list[CompletionOutput]:
        """The first failure raises, naming the request's owner, and cancels the rest."""
        done: dict[int, CompletionOutput] = {}
        bar, start, n_tokens = ProgressBar(use_tqdm), time.perf_counter(), 0
        with contextlib.closing(bar), contextlib.closing(self._outcomes(requests)) as outcomes:
            bar.update(0, len(requests), f"0 of {len(requests)}")
            for index, outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise type(outcome)(f"prompt {owners[index] if owners else index}: {outcome}")
                done[index] = outcome
                if bar.shown:
                    n_tokens += len(outcome.token_ids)
                    rate = n_tokens / (time.perf_counter() - start)
                    text = f"{len(done)} of {len(requests)}, {rate:,.0f} tokens/s"
                    bar.update(len(done), len(requests), text)
        return [done[index] for index in range(len(requests))]
