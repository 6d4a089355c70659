"""LoRA adapters for the tiny models, made by PEFT."""

import warnings

import peft
import torch

from support.tiny_models import load_reference


def write_adapter(base, folder, **settings):
    """Its values are multiples of 1/64, so that B @ A is exact in any order."""
    generator = torch.Generator().manual_seed(2)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(**dict(r=4, target_modules=["o_proj"]) | settings)
        model = peft.get_peft_model(load_reference(base), config)
        for weight in model.parameters():
            if weight.requires_grad:
                noise = torch.randint(-4, 5, weight.shape, generator=generator)
                weight.copy_(((64 * weight).round() + noise) / 64)
        model.save_pretrained(folder)
    return folder


def load_adapted(base, adapter, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load_reference(base, dtype), adapter).eval()
