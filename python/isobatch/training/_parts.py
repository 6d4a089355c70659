"""Finds the parts of a transformers model, under whatever wraps it."""

import functools
from typing import Any

import torch
import transformers

Module = Any  # a torch.nn.Module
Tensor = Any  # a torch.Tensor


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
        self.config = core.config
        own = {id(parameter) for parameter in core.parameters()}
        for name, parameter in model.named_parameters():
            if id(parameter) not in own:
                raise NotImplementedError(f"{name} is outside the language model")

    @property
    def blocks(self) -> list[Module]:
        return list(self.core.base_model.layers)

    @property
    def final_norm(self) -> Module:
        stack = self.core.base_model
        return stack.norm_f if hasattr(stack, "norm_f") else stack.norm

    @property
    def head(self) -> Module:
        return self.core.get_output_embeddings()

    @functools.cached_property
    def exact_rotary(self) -> Module | None:
        """Casting a model to bf16 rounds its rotary frequencies too, and the engine's are exact."""
        own = getattr(self.core.base_model, "rotary_emb", None)
        return None if own is None else type(own)(own.config)

    @property
    def is_tied(self) -> bool:
        """An adapter on the head or the embeddings unties them."""
        head, table = self.head, self.core.get_input_embeddings()
        are_plain = isinstance(head, torch.nn.Linear) and isinstance(table, torch.nn.Embedding)
        return are_plain and head.weight is table.weight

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
    return next((m.gate for m in block.modules() if {"gate", "experts"} <= {*m._modules}), None)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
