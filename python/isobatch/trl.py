"""TRL's GRPOTrainer, with isobatch as its sampler and as its forward pass."""

import copy
import dataclasses
import random
from collections import Counter
from typing import Any

import torch
import trl

from isobatch import _padded
from isobatch.training import Policy
from isobatch.training._parts import Module, Parts, Tensor

__all__ = ["GRPOTrainer"]

_REFERENCE_CACHE_BYTES = 4 << 30  # it only scores, a batch at a time


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments, and in `llm_options` keywords for `Policy`.

    isobatch samples, so `use_vllm` only brings in the limits on memory and length.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        llm_options: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        self._llm_options: dict[str, Any] = dict(llm_options or {})
        if args is not None:
            if args.neftune_noise_alpha is not None:
                raise NotImplementedError("neftune_noise_alpha is not supported")
            if args.use_vllm:
                share = args.vllm_gpu_memory_utilization
                self._llm_options.setdefault("gpu_memory_utilization", share)
                self._llm_options.setdefault("max_model_len", args.vllm_max_model_length)
            args = copy.copy(args)
            args.use_vllm = args.use_transformers_continuous_batching = False
        super().__init__(model, reward_funcs, args, *others, **keywords)
        if self.aux_loss_enabled:
            raise NotImplementedError(
                "the routers' auxiliary loss is not supported: set router_aux_loss_coef=0"
            )
        if self.args.cast_lm_head_to_fp32:
            raise NotImplementedError("leave out cast_lm_head_to_fp32: the logits are fp32 anyway")
        options = _padded.choose_options(self.generation_kwargs, {})
        regex = self.args.vllm_structured_outputs_regex
        rule = None if regex is None else {"regex": regex}
        sampling = _padded.sampling_params(options, 0)
        self._sampling = dataclasses.replace(sampling, structured_outputs=rule)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self._llm_options.setdefault("tokenizer", tokenizer if rule else False)
        self._policies: dict[Module, Policy] = {}
        self._n_turns: Counter[tuple[int, bool]] = Counter()

    def _policy_of(self, model: Module) -> Policy:
        """Made at first use, when the model has been moved and sharded."""
        parts = Parts(model)
        if parts.core not in self._policies:
            options = dict(self._llm_options)
            if model is self.ref_model:
                options["kv_cache_memory_bytes"] = _REFERENCE_CACHE_BYTES
            self._policies[parts.core] = Policy(model, **options)
        policy = self._policies[parts.core]
        policy._parts.outer = parts.outer  # TRL calls it both with and without DDP's wrapper
        return policy

    def _draw_seeds(self, n_seeds: int) -> list[int]:
        """TRL repeats each prompt, so each needs its own. A resumed run draws the same ones."""
        when = self.state.global_step, self.model.training
        self._n_turns = Counter({when: self._n_turns[when] + 1})
        source = self.args.seed, self.accelerator.process_index, *when, self._n_turns[when]
        seeds = random.Random(str(source))
        return [seeds.getrandbits(53) for _ in range(n_seeds)]

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: Any, *_: Any, **__: Any
    ) -> tuple[list[list[int]], list[list[float]] | None, None]:
        if images and any(images):
            raise NotImplementedError("images are not supported")
        common = self._sampling
        each = [dataclasses.replace(common, seed=one) for one in self._draw_seeds(len(prompt_ids))]
        results = self._policy_of(self.model).generate(prompt_ids, each, use_tqdm=False)
        samples = [result.outputs[0] for result in results]
        # TRL takes these to be of the distribution that it trains.
        changes = common.top_k, common.min_p, common.top_p != 1, common.repetition_penalty != 1
        is_free = common.structured_outputs is None and not any(changes)
        is_same = is_free and common.temperature == self.temperature
        logprobs = [list(one.logprobs) for one in samples] if is_same else None
        return [list(one.token_ids) for one in samples], logprobs, None

    def _get_per_token_logps_and_entropies(
        self,
        model: Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None, None]:
        policy, n_rows = self._policy_of(model), batch_size or len(input_ids)
        keywords: dict[str, Any] = dict(
            temperature=self.temperature, return_entropies=compute_entropy
        )
        found = []
        for ids, mask in zip(input_ids.split(n_rows), attention_mask.split(n_rows), strict=True):
            with self.accelerator.autocast():
                values = policy.logprobs(ids, mask, **keywords)
            found.append(torch.stack(values if compute_entropy else [values]))
        kept = torch.cat(found, dim=1)[:, :, -logits_to_keep:]
        return kept[0], kept[1] if compute_entropy else None, None
