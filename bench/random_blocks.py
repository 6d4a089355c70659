"""Quantised GGUF files of random blocks, which take seconds to write even at 8B."""

import math
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from checkpoints import begin_gguf, finish_gguf
from families import Transformer, read_family
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

DISTINCT_BLOCKS = 65537  # a prime, so that rows differ
# Where a block has its f16 factors, and values for them that give weights of about 0.02.
FACTORS = {Type.Q8_0: {0: 3e-4}, Type.Q4_K: {0: 8e-5, 2: 6e-4}, Type.Q6_K: {208: 1.5e-5}}


@cache
def make_matrix(held: Type, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[held]
    if shape[1] % block_values:
        raise SystemExit(f"rows of {shape[1]} are not whole blocks of {held.name}")
    blocks = np.random.default_rng(0).integers(0, 256, (DISTINCT_BLOCKS, block_bytes), np.uint8)
    for offset, factor in FACTORS[held].items():
        blocks[:, offset : offset + 2] = np.array([factor], np.float16).view(np.uint8)
    return np.resize(blocks, (shape[0], math.prod(shape[1:]) // block_values * block_bytes))


def choose_q4_k_m(name: str, family: Transformer) -> Type:
    """llama.cpp's recipe."""
    if name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, n_layers = int(name.split(".")[1]), family.n_layers
        is_inner = n_layers // 8 <= layer < 7 * n_layers // 8
        return Type.Q4_K if is_inner and (layer - n_layers // 8) % 3 != 2 else Type.Q6_K
    head = "token_embd.weight" if family.config.get("tie_word_embeddings") else "output.weight"
    return Type.Q6_K if name == head else Type.Q4_K


def write_gguf(folder: Path, path: Path, kind: str) -> None:
    family = read_family(folder)
    if type(family) is not Transformer:
        raise SystemExit(f"{folder}: random blocks are written only for Llama, Qwen2 and Qwen3")
    writer = begin_gguf(family, path)
    names = gguf.get_tensor_name_map(family.architecture, family.n_layers)
    for known_name, shape in family.tensor_shapes().items():
        name = str(names.get_name(known_name, try_suffixes=(".weight", ".bias")))
        if len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
        else:
            held = Type.Q8_0 if kind == "Q8_0" else choose_q4_k_m(name, family)
            writer.add_tensor(name, make_matrix(held, shape), raw_dtype=held)
    finish_gguf(writer)
