"""The LLM class."""

import contextlib
import dataclasses
import itertools
import os
import random
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from isobatch import _keywords, _padded, _structs
from isobatch._answers import with_parts
from isobatch._capture import release, release_postponed
from isobatch._completing import Call
from isobatch._engine import Engine, Order
from isobatch._frameworks import Array, to_int32
from isobatch._library import call, fill, function, integer, make
from isobatch._model import Model, model_options
from isobatch._outputs import CompletionOutput, RequestOutput, ScoreOutput
from isobatch._progress import ProgressBar
from isobatch._prompts import (
    Conversation,
    Prompt,
    encode,
    list_conversations,
    list_prompts,
    named,
    salt_of,
    text_of,
)
from isobatch._reader import TO_GENERATE, TO_SCORE, TO_TOKENIZE, Parsed
from isobatch._sampling import Reports, Request, SamplingParams, as_keys, as_params, samples
from isobatch._weights import Update, Weights
from isobatch._worker import Worker

Params = SamplingParams | Sequence[SamplingParams | None] | None
_Result = TypeVar("_Result")
_TEMPLATE_OPTIONS = {
    *("add_generation_prompt", "continue_final_message", "tools", "chat_template_kwargs"),
    *("date", "parse_special", "tool_choice", "parallel_tool_calls", "reasoning_effort"),
}
_NEUTRAL_CHAT_OPTIONS = {
    "lora_request": (),
    "chat_template": (),
    "chat_template_content_format": ("auto", "string"),
}


class _Settings(NamedTuple):
    request: Any  # an isb_request
    n_samples: int
    reports: Reports


def _settings_of(parsed: Parsed, params: SamplingParams | None) -> _Settings:
    as_dicts = params is not None and params.logprobs is not None
    reports = Reports(parsed.n_completion_top, parsed.n_prompt_top, as_dicts)
    return _Settings(parsed.settings, parsed.n_samples, reports)


def _one_for_each(params: Params, n_prompts: int) -> Sequence[SamplingParams | None]:
    each = params if isinstance(params, Sequence) else [params] * n_prompts
    if len(each) != n_prompts:
        raise ValueError(f"there are {n_prompts} prompts and {len(each)} sampling_params")
    return each


class LLM:
    """A model and an engine. Any number of threads may call it, and their requests share steps.

    `model` is a folder or a hub id with an optional "@revision". The keywords are the command
    line's engine flags, with `config` as a dict. A limit of 0 is the default.

    The rest, from `seed` on, are vLLM's. `seed` fixes the series of seeds that prompts without one
    get. Others of vLLM's keywords are accepted where they ask for nothing.
    """

    # If so, its random ones only stand in, and a draft model's are real.
    _is_given_its_weights = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        device: object = "auto",
        dtype: object = "auto",
        quantize: str | None = None,
        random_weights: bool = False,
        config: Mapping[str, Any] | None = None,
        passes: int = 0,
        generation_config: str = "auto",
        chat_template: str | os.PathLike[str] | None = None,
        system: str | None = None,
        threads: int = 0,
        max_batch: int = 0,
        max_step_tokens: int = 0,
        pad_to: int = 0,
        cache_tokens: int = 0,
        no_prefix_cache: bool = False,
        speculate: str = "auto",
        draft_model: str | os.PathLike[str] | None = None,
        use_tqdm: bool | None = None,
        seed: int | None = None,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        trust_remote_code: bool = False,
        hf_overrides: Mapping[str, Any] | None = None,
        quantization: str | None = None,
        logprobs_mode: str = "raw",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_prefix_caching: bool | None = None,
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        **vllm_options: Any,
    ) -> None:
        _keywords.check_unused(vllm_options)
        _keywords.check_memory_share(gpu_memory_utilization)
        if tokenizer is not None or tokenizer_revision is not None:
            source = os.fspath(model).partition("@")[0] if tokenizer is None else tokenizer
            shared = revision if source == model else None
            tokenizer = _keywords.pin(source, tokenizer_revision or shared)
        model = _keywords.pin(model, revision)
        config = _keywords.merge_overrides(config, hf_overrides)
        random_weights = random_weights or vllm_options.get("load_format") == "dummy"
        self._seeds = (
            random.SystemRandom() if seed is None else random.Random(str(integer("seed", seed, 64)))
        )
        self._request_ids = itertools.count()
        self._logprobs_mode = _keywords.read_logprobs_mode(logprobs_mode)
        self._trusts_remote_code = trust_remote_code
        self._hf_tokenizer: Any = None
        loading = model_options(device, dtype, random_weights, config, passes)
        if generation_config not in ("auto", "none", "vllm"):  # the last is vLLM's name for none
            raise ValueError(f'generation_config is "{generation_config}", not auto or none')
        loading.no_sampling_defaults = generation_config != "auto"
        fill(loading, chat_template=chat_template, system=system, quantize=quantize)
        if max_model_len is not None and integer("max_model_len", max_model_len) > 0:
            fill(loading, max_context=max_model_len)
        caches_nothing = None if enable_prefix_caching is None else not enable_prefix_caching
        self._limits = make(
            _structs.EngineOptions,
            threads=threads,
            max_batch=_keywords.either("max_batch", max_batch, "max_num_seqs", max_num_seqs),
            max_step_tokens=_keywords.either(
                "max_step_tokens", max_step_tokens, "max_num_batched_tokens", max_num_batched_tokens
            ),
            pad_to=pad_to,
            cache_tokens=cache_tokens,
            no_prefix_cache=_keywords.either(
                "no_prefix_cache", no_prefix_cache, "enable_prefix_caching", caches_nothing
            ),
            speculate=_keywords.read_speculate(speculate),
        )
        release_postponed()
        self._loaded: Model | None = None
        self._draft: Model | None = None
        self._worker = worker = Worker()
        self._stop = weakref.finalize(self, release, worker.close)
        bar = ProgressBar(use_tqdm)

        def report(what: str, done: int, total: int) -> bool:
            with contextlib.suppress(OSError, ValueError):
                bar.update(done, total, f"{what}: {done / 1e6:,.0f} MB")
            return not worker.closed

        try:
            self._loaded = worker.run_alone(
                lambda: Model(model, tokenizer, loading, report, config, adapter)
            )
            _keywords.check_quantization(self._model, quantization)
            self._max_length = _keywords.longest_sequence(self._model, max_model_len)
            if draft_model is not None and speculate != "off":
                is_random = random_weights and not self._is_given_its_weights
                drafting = model_options(self.device, "auto", is_random, {}, 0)
                fill(drafting, max_context=self._max_length)
                with named("draft_model"):
                    self._draft = worker.run_alone(
                        lambda: Model(draft_model, None, drafting, report)
                    )
            self._cache_bytes, self._gpu_share = kv_cache_memory_bytes, gpu_memory_utilization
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
        self._loaded = self._draft = None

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
        return self._max_length

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for the model, as in vLLM. isobatch itself does not use it."""
        if os.path.isfile(self._model.tokenizer_folder or ""):
            raise NotImplementedError(
                "transformers may give other ids for a GGUF file: name the original model as "
                "LLM's tokenizer, or use tokenize and tokenize_chat"
            )
        if self._hf_tokenizer is None:
            from transformers import AutoTokenizer

            self._hf_tokenizer = AutoTokenizer.from_pretrained(
                self._model.tokenizer_folder, trust_remote_code=self._trusts_remote_code
            )
        return self._hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without params uses: the model's generation_config.json."""
        return as_params(self._model.parse_settings({}).settings)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        request = {"prompt": text, "add_special_tokens": bool(add_special_tokens)}
        ids: list[int] = self._model.parse(request, TO_TOKENIZE).token_ids.tolist()
        return ids

    def tokenize_chat(self, messages: Conversation, **template_options: Any) -> list[int]:
        """Through the model's chat template.

        The keywords are add_generation_prompt, continue_final_message, tools, tool_choice,
        parallel_tool_calls, reasoning_effort, chat_template_kwargs, parse_special and date:
        YYYY-MM-DD, for templates that print it.
        """
        ids: list[int] = self._read_chat(
            messages, template_options, {}, TO_TOKENIZE
        ).token_ids.tolist()
        return ids

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._model.decode(to_int32("token_ids", token_ids), skip_special_tokens)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. `sampling_params` is one for all, or one for each.

        A prompt is a string or token ids. The progress bar is by default shown on a terminal.
        """
        _keywords.refuse_unless("lora_request", lora_request)
        generation = self._generation(list_prompts(prompts), sampling_params)
        return generation.run(self._worker, ProgressBar(use_tqdm))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list, with the keywords of `tokenize_chat`."""
        chat = self._chat(messages, sampling_params, template_options)
        return chat.run(self._worker, ProgressBar(use_tqdm))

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
        scoring = self._scoring(prompts, completions, sampling_params, settings)
        return scoring.run(self._worker, ProgressBar(use_tqdm))

    async def generate_async(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """For asyncio, as are the next three. Cancelling the task cancels its requests."""
        generation = self._generation(list_prompts(prompts), sampling_params)
        return await generation.run_async(self._worker)

    async def chat_async(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        return await self._chat(messages, sampling_params, template_options).run_async(self._worker)

    async def score_async(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: Prompt | Iterable[Prompt] | None = None,
        sampling_params: Params = None,
        **settings: Any,
    ) -> list[ScoreOutput]:
        scoring = self._scoring(prompts, completions, sampling_params, settings)
        return await scoring.run_async(self._worker)

    async def stream_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> AsyncGenerator[CompletionOutput, None]:
        (requests,) = self._plan([prompt], sampling_params)
        pieces = self._worker.run_async(Order(requests, streamed=True))
        async with contextlib.aclosing(pieces):
            async for _, piece in pieces:
                if isinstance(piece, BaseException):
                    raise piece
                yield piece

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
        self._before_running()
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

    def update_weights(self, weights: Weights | str | os.PathLike[str]) -> None:
        """Replaces any of the weights, given as (name, tensor) pairs, a state_dict or a folder.

        It waits for requests in flight, and changes nothing unless every pair fits. The tensors
        must stay as they are until it returns.
        """
        model = self._model
        if isinstance(weights, str | os.PathLike):
            folder = weights
            self._worker.run_alone(lambda: model.update_from(folder))
            return
        update = Update(weights, self.device, model.config.get("tie_word_embeddings", True))
        self._worker.run_alone(lambda: update.apply(model))

    def reset_prefix_cache(self) -> bool:
        """Waits for requests in flight, and forgets every cached prefix."""
        worker = self._worker
        return worker.run_alone(lambda: not worker.engine or worker.engine.reset_prefix_cache())

    def metrics(self) -> dict[str, int]:
        """Waits for requests in flight, and gives counts since the LLM was made or last woke."""
        worker = self._worker
        stats = worker.run_alone(
            lambda: worker.engine.stats if worker.engine else _structs.EngineStats()
        )
        names = "steps", "generated_tokens", "drafted_tokens", "accepted_tokens"
        return {name: getattr(stats, f"n_{name}") for name in names}

    def sleep(self, level: int = 1) -> None:
        """Waits for requests in flight, frees the cache and moves a GPU's weights to the host.

        Level 2 discards the weights instead: after waking, `update_weights` must give them all.
        """
        if level not in (1, 2):
            raise ValueError(f"level is {level}, not 1 or 2")
        model, draft, worker = self._model, self._draft, self._worker

        def lend() -> None:
            worker.drop_engine()
            if draft:
                call("model_sleep", draft.pointer)
            if level == 1:
                call("model_sleep", model.pointer)
            else:
                function("model_discard", None)(model.pointer)

        worker.run_alone(lend)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undoes `sleep`. With tags=["weights"] it leaves the cache for a later call."""
        if tags is not None and not set(tags) <= {"weights", "kv_cache"}:
            raise ValueError(f'tags is {tags}, and may hold "weights" and "kv_cache"')
        model, worker, limits, length = self._model, self._worker, self._limits, self._max_length
        draft, cache_bytes, share = self._draft, self._cache_bytes, self._gpu_share

        def take_back() -> None:
            call("model_wake", model.pointer)
            if draft:
                call("model_wake", draft.pointer)
            if not worker.engine and (tags is None or "kv_cache" in tags):
                # An update may have widened the weights.
                fill(
                    limits,
                    max_cache_bytes=cache_bytes or _keywords.cache_bytes(model, share, draft),
                )
                worker.engine = Engine(model, limits, length, draft)

        worker.run_alone(take_back)

    @property
    def is_sleeping(self) -> bool:
        return self._worker.engine is None

    def _before_running(self) -> None:
        """Each call that runs the model begins with this."""

    def _read_chat(
        self,
        messages: Conversation,
        options: Mapping[str, Any],
        keys: Mapping[str, Any],
        purpose: int,
    ) -> Parsed:
        if unknown := options.keys() - _TEMPLATE_OPTIONS:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return self._model.parse({**options, **keys, "messages": messages}, purpose)

    def _read_settings(
        self, params: Params, prompts: Sequence[Prompt], purpose: int, changes: Mapping[str, Any]
    ) -> list[_Settings]:
        """One for each prompt."""
        self._before_running()
        read: dict[tuple[int, str | None], _Settings] = {}
        each = []
        for one, prompt in zip(_one_for_each(params, len(prompts)), prompts, strict=True):
            key = id(one), salt_of(prompt)
            if key not in read:
                whole = dataclasses.replace(one or SamplingParams(), **changes) if changes else one
                keys = self._as_keys(whole, salt_of(prompt), purpose)
                read[key] = _settings_of(self._model.parse_settings(keys, purpose), whole)
            each.append(read[key])
        return each

    def _as_keys(
        self, params: SamplingParams | None, salt: str | None, purpose: int
    ) -> dict[str, Any]:
        keys = as_keys(params) | ({} if salt is None else {"cache_salt": salt})
        if keys.get("logprobs_mode") is None and (params or purpose == TO_GENERATE):
            keys["logprobs_mode"] = self._logprobs_mode
        return keys

    def _plan(self, prompts: Sequence[Prompt], params: Params) -> list[list[Request]]:
        """The requests for each prompt's samples."""
        each = self._read_settings(params, prompts, TO_GENERATE, {})
        groups = []
        for index, (prompt, (settings, n, reports)) in enumerate(zip(prompts, each, strict=True)):
            with named(f"prompt {index}"):
                ids = encode(self._model, prompt)
            groups.append(samples(settings, ids, n, reports, self._seeds.getrandbits))
        return groups

    def _generation(self, prompts: Sequence[Prompt], params: Params) -> Call[RequestOutput]:
        groups = self._plan(prompts, params)
        names = [str(next(self._request_ids)) for _ in groups]

        def output(index: int, outputs: list[CompletionOutput]) -> RequestOutput:
            ids = groups[index][0].prompt.tolist()
            return RequestOutput(text_of(prompts[index]), ids, outputs, None, names[index])

        return Call(groups, output)

    def _chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        template_options: Mapping[str, Any],
    ) -> Call[RequestOutput]:
        options = {"date": time.strftime("%Y-%m-%d"), **template_options}
        for name, neutral in _NEUTRAL_CHAT_OPTIONS.items():
            _keywords.refuse_unless(name, options.pop(name, None), *neutral)
        conversations = list_conversations(messages)
        self._before_running()
        chats, groups = [], []
        for index, one in enumerate(_one_for_each(params, len(conversations))):
            # Read together, since the tools and the prompt's end shape the settings.
            keys = self._as_keys(one, None, TO_GENERATE)
            with named(f"conversation {index}"):
                chat = self._read_chat(conversations[index], options, keys, TO_GENERATE)
            settings, n, reports = _settings_of(chat, one)
            chats.append(chat)
            groups.append(samples(settings, chat.token_ids, n, reports, self._seeds.getrandbits))
        names = [str(next(self._request_ids)) for _ in groups]

        def output(index: int, outputs: list[CompletionOutput]) -> RequestOutput:
            chat = chats[index]
            parsed = [with_parts(chat, sample) for sample in outputs]
            return RequestOutput(None, chat.token_ids.tolist(), parsed, chat.date, names[index])

        return Call(groups, output)

    def _scoring(
        self,
        prompts: Prompt | Iterable[Prompt],
        completions: Prompt | Iterable[Prompt] | None,
        sampling_params: Params,
        settings: Mapping[str, Any],
    ) -> Call[ScoreOutput]:
        listed = list_prompts(prompts)
        endings = [[]] * len(listed) if completions is None else list_prompts(completions)
        if len(endings) != len(listed):
            raise ValueError(f"there are {len(listed)} prompts and {len(endings)} completions")
        each = self._read_settings(sampling_params, listed, TO_SCORE, settings)
        requests, n_prompt_tokens = [], []
        for index, (prompt, ending) in enumerate(zip(listed, endings, strict=True)):
            with named(f"prompt {index}"):
                start = encode(self._model, prompt)
                if len(start) == 0:
                    raise ValueError("the prompt is empty")
                text = np.concatenate([start, encode(self._model, ending, continues=True)])
            first = 1 if completions is None else len(start)
            requests.append(
                [Request(each[index].request, text, score_from=1, completion_from=first)]
            )
            n_prompt_tokens.append(len(start))

        def output(index: int, scored: list[CompletionOutput]) -> ScoreOutput:
            (one,) = scored
            tops = None if one.top_logprobs is None else [None, *one.top_logprobs]
            ids = requests[index][0].prompt.tolist()
            return ScoreOutput(
                ids, [None, *one.logprobs], tops, n_prompt_tokens[index], one.fingerprint
            )

        return Call(requests, output)

    def _complete(
        self,
        groups: Sequence[Sequence[Request]],
        output: Callable[[int, list[CompletionOutput]], _Result],
        use_tqdm: bool | None,
    ) -> list[_Result]:
        return Call(groups, output).run(self._worker, ProgressBar(use_tqdm))
