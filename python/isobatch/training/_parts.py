"""Finds the parts of a transformers model, under whatever wraps it."""

import functools
from typing import Any

import torch
import transformers

Module = Any  # a torch.nn.Module
Tensor = Any  # a torch.Tensor


def _as_at_full_context(run: Any, context: int, hidden: Tensor, position_ids: Tensor) -> Any:
    """LongRoPE picks its factors by the largest position, and the engine's are the context's."""
    longer = torch.nn.functional.pad(position_ids, (0, 1), value=context - 1)
    return tuple(table[:, :-1] for table in run(hidden, longer))


class Parts:
    def __init__(self, model: Module) -> None:
        inner = model.modules() if isinstance(model, torch.nn.Module) else ()
        core = next((m for m in inner if isinstance(m, transformers.PreTrainedModel)), None)
        if core is None or core.get_output_embeddings() is None:
            raise TypeError(
                f"{type(model).__name__} holds no causal language model of transformers"
            )
        # What is called, so that DDP and FSDP see the call. There is nothing in it to compile.
        self.outer: Module = getattr(model, "_orig_mod", model)
        self.core = core
        self.config = core.config.get_text_config()
        self.context = 0  # the engine's, once there is one
        self.stack: Module = getattr(core.base_model, "language_model", core.base_model)
        own = {id(parameter) for parameter in core.parameters()}
        for name, parameter in model.named_parameters():
            if id(parameter) not in own:
                raise NotImplementedError(f"{name} is outside the language model")

    @property
    def blocks(self) -> list[Module]:
        return list(self.stack.h if hasattr(self.stack, "h") else self.stack.layers)

    @property
    def final_norm(self) -> Module:
        names = "norm_f", "ln_f", "final_layer_norm", "embedding_norm", "norm"
        return next(getattr(self.stack, name) for name in names if hasattr(self.stack, name))

    @property
    def head(self) -> Module:
        return self.core.get_output_embeddings()

    def finish_logits(self, logits: Tensor) -> Tensor:
        """What the model does after its head."""
        if self.config.model_type.startswith("granite"):
            return logits / self.config.logits_scaling
        cap = getattr(self.config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    @functools.cached_property
    def exact_rotary(self) -> Module | None:
        """Casting a model to bf16 rounds its rotary frequencies too, and the engine's are exact."""
        own = getattr(self.stack, "rotary_emb", None)
        if own is None:
            return None
        exact = type(own)(own.config)
        if getattr(own, "rope_type", None) == "longrope":
            exact.forward = functools.partial(_as_at_full_context, exact.forward, self.context)
        return exact

    @property
    def is_tied(self) -> bool:
        """An adapter on the head or the embeddings unties them."""
        head, table = self.head, self.core.get_input_embeddings()
        are_plain = isinstance(head, torch.nn.Linear) and isinstance(table, torch.nn.Embedding)
        return are_plain and head.weight is table.weight

    def refuse_other_networks(self) -> None:
        config = self.config
        if getattr(config, "total_ut_steps", 1) > 1:
            raise NotImplementedError(f"{config.model_type} runs its layers in a loop")
        for key in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
            if getattr(config, key, 0):
                raise NotImplementedError(
                    f"{config.model_type} has {key}, so its blocks read more than the residual"
                )
        is_capped = config.model_type == "gemma2" and config.attn_logit_softcapping
        if is_capped and config._attn_implementation == "sdpa":
            raise NotImplementedError(
                'sdpa leaves out attn_logit_softcapping: load with attn_implementation="eager"'
            )

    def refuse_other_adapters(self) -> None:
        for name, module in self.core.named_modules():
            kind = type(module)
            if "base_layer" in module._modules and "peft.tuners.lora." not in kind.__module__:
                raise NotImplementedError(
                    f"{name} is a {kind.__module__}.{kind.__name__}: only plain LoRA is supported"
                )

    def refuse_dropout(self) -> None:
        for name, module in self.core.named_modules():
            is_dropout = isinstance(module, torch.nn.Dropout)
            rate = module.p if is_dropout else getattr(module, "attention_dropout", 0)
            if module.training and rate:
                raise NotImplementedError(
                    f"{name} has dropout of {rate}, and sampling has none: "
                    "set it to 0, or call the model's eval()"
                )


def find_router(block: Module) -> Module | None:
    holders = (module._modules for module in block.modules() if "experts" in module._modules)
    return next((own[name] for own in holders for name in ("gate", "router") if name in own), None)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
