"""The Policy class."""

import copy
import math
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isobatch import _structs
from isobatch._llm import LLM
from isobatch._padded import PaddedBatch
from isobatch._reader import TO_SCORE
from isobatch._sampling import Request, SamplingParams, as_keys
from isobatch.training._head import Scored, scoring
from isobatch.training._parts import Module, Parts, Tensor, find_router
from isobatch.training._replay import Recording, replaced, replaying
from isobatch.training._weights import Follower

_CACHE_SHARE = 0.25  # of a GPU's free memory, by default: the trainer needs the rest


class _Unrounded(torch.autograd.Function):  # type: ignore[misc]
    """The head's own results, since FSDP may round what the model returns.

    That gets a gradient of zeros, on which the wrappers' hooks wait.
    """

    @staticmethod
    def forward(ctx: Any, results: Tensor, returned: Tensor) -> Tensor:
        return results.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, torch.zeros_like(gradient)


class _FollowingLLM(LLM):
    """Brings its weights up to date before each call that runs the model."""

    _is_given_its_weights = True

    def __init__(self, parts: Parts, follower: Follower, folder: str, **options: Any) -> None:
        self._follower, self._following = follower, threading.Lock()
        self._parts, self._n_blocks = parts, len(parts.blocks)
        device = str(options["device"])
        if (
            device != "cpu"
            and torch.cuda.is_available()
            and "gpu_memory_utilization" not in options
        ):
            n_free_bytes, _ = torch.cuda.mem_get_info(None if device == "auto" else device)
            options.setdefault("kv_cache_memory_bytes", int(_CACHE_SHARE * n_free_bytes))
        super().__init__(folder, random_weights=True, **options)

    def _before_running(self) -> None:
        if len(self._parts.blocks) != self._n_blocks:
            raise RuntimeError("the model's number of blocks has changed: make a new Policy")
        self._parts.refuse_other_adapters()
        with self._following:
            self._follower.catch_up(self)


def _own_tokenizer(config: Any) -> str | None:
    """Where the model came from, if a tokenizer may be there."""
    origin = str(config.name_or_path)
    if getattr(config, "_commit_hash", None) and not os.path.isdir(origin):
        return f"{origin}@{config._commit_hash}"
    files = ("tokenizer.json", "tiktoken.model")
    return origin if origin and any(Path(origin, name).exists() for name in files) else None


def _write_folder(folder: str, parts: Parts, tokenizer: Any) -> Any:
    """All of a model's folder but its weights. Gives the tokenizer to name."""
    config = copy.deepcopy(parts.core.config)
    config.tie_word_embeddings = parts.is_tied
    config.architectures = [type(parts.core).__name__]
    config.to_json_file(Path(folder, "config.json"))
    parts.core.generation_config.to_json_file(Path(folder, "generation_config.json"))
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
        return None
    return _own_tokenizer(config) if tokenizer is None else tokenizer or None


class Policy:
    """A transformers model that samples through the engine, and trains on the very same numbers.

    `model` may be wrapped by PEFT's LoRA, DDP or FSDP2. The keywords are those of `LLM`. By default
    the engine runs on the model's device, with the tokenizer from where the model was loaded;
    `tokenizer` may also be one of transformers', or False for none. `logprobs_mode` is
    "processed" by default.

    Every call uses the model's weights as they are then. Under FSDP, every process must make it.
    """

    def __init__(self, model: Module, *, tokenizer: Any = None, **llm_options: Any) -> None:
        self._parts = parts = Parts(model)
        parts.refuse_other_networks()
        changes = {"config", "hf_overrides", "passes", "quantize", "random_weights"}
        for key in llm_options.keys() & changes:
            raise TypeError(f"{key} would make the engine's model differ from the trainer's")
        parts.refuse_other_adapters()
        follower = Follower(parts)
        weights = follower.list_weights()
        llm_options.setdefault("device", weights[0].tensor.device)
        llm_options.setdefault("logprobs_mode", "processed")
        self._folder = tempfile.TemporaryDirectory()
        tokenizer = _write_folder(self._folder.name, parts, tokenizer)
        self.llm: LLM = _FollowingLLM(
            parts, follower, self._folder.name, tokenizer=tokenizer, **llm_options
        )
        parts.context = self.llm.max_model_len
        n_given, n_needed = sum(w.tensor.numel() for w in weights), self._info.n_parameters
        if n_given < n_needed:
            raise ValueError(f"the model has {n_given} parameters, and its config needs {n_needed}")
        self.llm._before_running()
        self.generate, self.chat = self.llm.generate, self.llm.chat

    @property
    def _info(self) -> Any:
        return self.llm._model.info

    def close(self) -> None:
        self.llm.close()
        self._folder.cleanup()

    def __enter__(self) -> "Policy":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def logprobs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor = None,
        *,
        temperature: float = 1.0,
        return_entropies: bool = False,
    ) -> Tensor:
        """[batch, length] of float32: each token's log-probability after the real tokens before it.

        Padding, which may be anywhere, and each row's first token get 0. These are the bits that
        sampling at this temperature reports, and they have a gradient.

        With `return_entropies` it gives a pair: the second holds the entropy of the
        distribution that each token was drawn from.
        """
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be above 0")
        is_raw = self.llm._logprobs_mode == "raw"
        if is_raw and temperature != 1:
            raise ValueError('with logprobs_mode "raw" the temperature must be 1')
        parts, batch = self._parts, PaddedBatch(input_ids, attention_mask, None)
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in parts.core.parameters())
        if trains:
            parts.refuse_dropout()
        self.llm._before_running()
        device = next(parts.core.parameters()).device
        texts = batch.prompts()
        is_scored = batch.mask & (batch.mask.cumsum(1) > 1)
        n_rows = is_scored.sum(1)
        # The model is given each text but its last token, at the left.
        is_row = np.arange(n_rows.max(initial=1)) < n_rows[:, None]
        places = torch.from_numpy(np.flatnonzero(is_row)).to(device)
        recording = self._make_room(places, trains, trains or return_entropies)
        logprobs = self._score(texts, temperature, recording).to(device)

        results = logprobs[None]
        if trains or return_entropies:
            ids = np.zeros(is_row.shape, np.int64)
            ids[is_row] = np.concatenate([text[:-1] for text in texts])
            next_tokens = torch.from_numpy(batch.ids[is_scored]).to(device, torch.int64)
            n_ids = self._info.vocab_size if is_raw else self._info.n_sampled_ids
            scored = Scored(next_tokens, logprobs, places, temperature, n_ids, return_entropies)
            with replaying(parts, recording), scoring(parts, scored):
                results = self._call_model(torch.from_numpy(ids).to(device))
        where = torch.from_numpy(is_scored).to(device)
        padded = [row.new_zeros(where.shape).masked_scatter(where, row) for row in results]
        return tuple(padded) if return_entropies else padded[0]

    def _call_model(self, ids: Tensor) -> Tensor:
        asked = ("output_router_logits", "output_hidden_states", "output_attentions")
        unwanted = {key: False for key in asked if getattr(self._parts.config, key, False)}
        run_head, results = self._parts.head.forward, []

        def keep(hidden: Tensor) -> Tensor:
            results.append(run_head(hidden))
            return results[0].clone()

        with replaced(self._parts.head, "forward", keep):
            output = self._parts.outer(input_ids=ids, use_cache=False, return_dict=True, **unwanted)
        return _Unrounded.apply(results[0], output.logits)

    def _make_room(self, places: Tensor, for_blocks: bool, for_head: bool) -> Recording:
        def empty(is_needed: bool, width: int, dtype: Any) -> Tensor | None:
            shape = len(places), width
            return torch.empty(shape, dtype=dtype, device=self.llm.device) if is_needed else None

        info, blocks = self._info, self._parts.blocks
        inputs = [for_blocks] * len(blocks) + [for_head]
        routed = [for_blocks and find_router(block) is not None for block in blocks]
        return Recording(
            [empty(is_needed, info.hidden_size, torch.float32) for is_needed in inputs],
            [empty(is_needed, info.n_token_experts, torch.int32) for is_needed in routed],
            places,
        )

    def _list_records(self, recording: Recording) -> Any:
        """The engine counts a block's attention and its MLP or experts as two layers."""
        records = (_structs.LayerRecord * (self._info.n_layers + 1))()
        records.memory = recording
        n_block_layers = self._info.n_layers // len(recording.experts)
        for index, inputs in enumerate(recording.inputs):
            if inputs is not None:
                records[index * n_block_layers].inputs = inputs.data_ptr()
        for index, experts in enumerate(recording.experts):
            if experts is not None:
                records[(index + 1) * n_block_layers - 1].experts = experts.data_ptr()
        if self.llm.device != "cpu":  # PyTorch may still be at work in the memory that it gave
            torch.cuda.current_stream(self.llm.device).synchronize()
        return records

    def _score(self, texts: list[np.ndarray], temperature: float, recording: Recording) -> Tensor:
        params = SamplingParams(temperature=temperature, logprobs_mode=self.llm._logprobs_mode)
        settings = self.llm._model.parse_settings(as_keys(params), TO_SCORE).settings
        records = None if recording.inputs[-1] is None else self._list_records(recording)
        common: dict[str, Any] = dict(score_from=1, completion_from=1, records=records)
        groups, n_rows = [], 0
        for text in texts:
            request = Request(settings, text, first_record_row=n_rows, **common)
            groups.append([request] if len(text) else [])
            n_rows += len(text[1:])
        outputs = self.llm._complete(groups, lambda _, done: done, use_tqdm=False)
        values = [value for done in outputs for one in done for value in one.logprobs]
        return torch.tensor(values, dtype=torch.float32, device="cpu")
