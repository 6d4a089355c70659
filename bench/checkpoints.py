"""One set of weights in two forms: a bf16 Hugging Face folder, and GGUF files made from it."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Bf16 = NDArray[np.uint16]

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def read_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in ARCHITECTURES:
        raise SystemExit(f"{folder}: the benchmark knows only {', '.join(ARCHITECTURES)}")
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("rope_theta", (config.get("rope_parameters") or {}).get("rope_theta", 1e4))
    return config


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    for letter, rows in (("q", queries), ("k", keys), ("v", keys)):
        layer[f"self_attn.{letter}_proj.weight"] = (rows, hidden)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{letter}_proj.bias"] = (rows,)
    if config["model_type"] == "qwen3":
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (width,)

    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_random_checkpoint(source: Path, folder: Path) -> None:
    """Seeded weights for the source's config, made in pieces so as not to raise peak memory."""
    shapes = tensor_shapes(read_config(source))
    entries, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    shutil.copyfile(source / "config.json", folder / "config.json")
    rng = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            for left in range(math.prod(shape), 0, -(1 << 20)):
                values = (rng.random(min(left, 1 << 20), dtype=np.float32) - 0.5) / 12
                values += "norm" in name
                file.write((values.view(np.uint32) >> 16).astype(np.uint16).tobytes())


def map_tensors(folder: Path) -> dict[str, Bf16]:
    tensors: dict[str, Bf16] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(header_bytes))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] != "BF16":
                raise SystemExit(f"{path}: {name} is {entry['dtype']}; the benchmark needs BF16")
            offset = 8 + header_bytes + entry["data_offsets"][0]
            tensors[name] = np.memmap(path, np.uint16, "r", offset, tuple(entry["shape"]))
    return tensors


def write_gguf(folder: Path, path: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    """Leaves out the tokenizer and any rotary scaling, which cost no time."""
    config = read_config(folder)
    architecture = ARCHITECTURES[config["model_type"]]
    width = config["head_dim"]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = map_tensors(folder)
    for name in tensor_shapes(config):
        values = (np.asarray(tensors[name], np.uint32) << 16).view(np.float32)
        if config["model_type"] == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates this family's neighbours, not its halves.
            halves = values.reshape(-1, 2, width // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        held = matrix_type if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(gguf_name), gguf.quantize(values, held), raw_dtype=held)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
