"""What the benchmark knows of each family: its tensors, and how llama.cpp wants them."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Floats = NDArray[np.float32]
Shapes = dict[str, tuple[int, ...]]


class Family(ABC):
    architecture: gguf.MODEL_ARCH
    n_layers: int
    vocab_size: int
    hidden: int

    @abstractmethod
    def tensor_shapes(self) -> Shapes:
        """By their names in the checkpoint."""

    def is_offset(self, name: str) -> bool:
        """Whether a norm's gains are one more than the tensor's values."""
        return False

    def prefill_operations(self, n_tokens: int) -> int:
        """Of the products with weights that a prompt's first token needs. All but the last row can
        skip the head, and the last layer after its mixer."""
        total = 2 * self.vocab_size * self.hidden
        for name, shape in self.tensor_shapes().items():
            if len(shape) == 2 and ".layers." in name:
                is_last = f".{self.n_layers - 1}." in name
                feeds_mixer = any(f".{part}_proj" in name for part in ("q", "k", "v", "in"))
                total += 2 * shape[0] * shape[1] * (1 if is_last and not feeds_mixer else n_tokens)
        return total

    @abstractmethod
    def write_sizes(self, writer: gguf.GGUFWriter) -> None: ...

    @abstractmethod
    def for_gguf(self, name: str, values: Floats) -> tuple[str, Floats]:
        """A name that gguf's table knows, and the values as llama.cpp reads them."""


class Transformer(Family):
    """Llama, Qwen2 or Qwen3, without any rotary scaling, which costs no time."""

    turning_share = 1.0

    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_type = config["model_type"]
        name = self.model_type.removesuffix("_text").replace("_", "")
        self.architecture = gguf.MODEL_ARCH[name.upper()]
        self.n_layers = config["num_hidden_layers"]
        self.vocab_size = config["vocab_size"]
        self.hidden = config["hidden_size"]
        self.n_heads = config["num_attention_heads"]
        self.n_kv_heads = config.get("num_key_value_heads") or self.n_heads
        self.width = config.get("head_dim", self.hidden // self.n_heads)

    def layer_shapes(self, index: int) -> Shapes:
        hidden, inner = self.hidden, self.config["intermediate_size"]
        queries, keys = self.n_heads * self.width, self.n_kv_heads * self.width
        layer: Shapes = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.o_proj.weight": (hidden, queries),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }
        for letter, rows in (("q", queries), ("k", keys), ("v", keys)):
            layer[f"self_attn.{letter}_proj.weight"] = (rows, hidden)
            if self.model_type == "qwen2":
                layer[f"self_attn.{letter}_proj.bias"] = (rows,)
        if self.model_type not in ("llama", "qwen2"):
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.width,)
        return layer

    def tensor_shapes(self) -> Shapes:
        shapes: Shapes = {
            "model.embed_tokens.weight": (self.vocab_size, self.hidden),
            "model.norm.weight": (self.hidden,),
        }
        if not self.config.get("tie_word_embeddings"):
            shapes["lm_head.weight"] = (self.vocab_size, self.hidden)
        for index in range(self.n_layers):
            layer = self.layer_shapes(index)
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    def write_sizes(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self.n_heads)
        writer.add_head_count_kv(self.n_kv_heads)
        writer.add_key_length(self.width)
        writer.add_value_length(self.width)
        writer.add_rope_dimension_count(int(self.turning_share * self.width))
        writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 1e4))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def for_gguf(self, name: str, values: Floats) -> tuple[str, Floats]:
        if self.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates this family's neighbours, not its halves.
            halves = values.reshape(-1, 2, self.width // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        return name, values


class Gemma3(Transformer):
    """With its default pattern of windows, and no scaling."""

    def __init__(self, config: Config) -> None:
        super().__init__({"tie_word_embeddings": True} | config)

    def layer_shapes(self, index: int) -> Shapes:
        norms = {f"{side}_feedforward_layernorm.weight": (self.hidden,) for side in ("pre", "post")}
        return super().layer_shapes(index) | norms

    def write_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().write_sizes(writer)
        writer.add_sliding_window(self.config["sliding_window"])

    def is_offset(self, name: str) -> bool:
        return "norm" in name


class Qwen35(Transformer):
    """Dense, with attention in every fourth layer, and a value head for each key head of 128."""

    turning_share = 0.25

    def layer_shapes(self, index: int) -> Shapes:
        layer = super().layer_shapes(index)
        if index % 4 == 3:
            return layer | {"self_attn.q_proj.weight": (2 * self.n_heads * self.width, self.hidden)}
        n_heads = self.config["linear_num_key_heads"]
        inner = 128 * n_heads
        mixer: Shapes = {
            "in_proj_qkv.weight": (3 * inner, self.hidden),
            "in_proj_z.weight": (inner, self.hidden),
            "in_proj_a.weight": (n_heads, self.hidden),
            "in_proj_b.weight": (n_heads, self.hidden),
            "conv1d.weight": (3 * inner, 1, 4),
            "A_log": (n_heads,),
            "dt_bias": (n_heads,),
            "norm.weight": (128,),
            "out_proj.weight": (self.hidden, inner),
        }
        others = {name: shape for name, shape in layer.items() if "self_attn" not in name}
        return others | {f"linear_attn.{name}": shape for name, shape in mixer.items()}

    def write_sizes(self, writer: gguf.GGUFWriter) -> None:
        super().write_sizes(writer)
        n_heads = self.config["linear_num_key_heads"]
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(128)
        writer.add_ssm_inner_size(128 * n_heads)
        writer.add_ssm_group_count(n_heads)
        writer.add_ssm_time_step_rank(n_heads)

    def for_gguf(self, name: str, values: Floats) -> tuple[str, Floats]:
        if "conv1d" in name:
            values = values[:, 0]
        elif "A_log" in name:
            values = -np.exp(values)
        return name.replace("dt_bias", "dt_proj.bias"), values

    def is_offset(self, name: str) -> bool:
        return "norm" in name and "linear_attn" not in name


class Mamba2(Family):
    """In its authors' form, with their default biases."""

    architecture = gguf.MODEL_ARCH.MAMBA2

    def __init__(self, config: Config) -> None:
        mixer = config["ssm_cfg"]
        multiple = config.get("pad_vocab_size_multiple", 8)
        self.n_layers = config["n_layer"]
        self.vocab_size = -(-config["vocab_size"] // multiple) * multiple
        self.tied = config.get("tie_embeddings", True)
        self.hidden = config["d_model"]
        self.inner = mixer.get("expand", 2) * self.hidden
        self.n_heads = self.inner // mixer.get("headdim", 64)
        self.n_groups = mixer.get("ngroups", 1)
        self.state_width = mixer.get("d_state", 128)
        self.conv_width = mixer.get("d_conv", 4)

    def tensor_shapes(self) -> Shapes:
        channels = self.inner + 2 * self.n_groups * self.state_width
        layer: Shapes = {
            "norm.weight": (self.hidden,),
            "mixer.in_proj.weight": (self.inner + channels + self.n_heads, self.hidden),
            "mixer.conv1d.weight": (channels, 1, self.conv_width),
            "mixer.conv1d.bias": (channels,),
            "mixer.A_log": (self.n_heads,),
            "mixer.D": (self.n_heads,),
            "mixer.dt_bias": (self.n_heads,),
            "mixer.norm.weight": (self.inner,),
            "mixer.out_proj.weight": (self.hidden, self.inner),
        }
        shapes: Shapes = {
            "backbone.embedding.weight": (self.vocab_size, self.hidden),
            "backbone.norm_f.weight": (self.hidden,),
        }
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab_size, self.hidden)
        for index in range(self.n_layers):
            shapes |= {f"backbone.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    def write_sizes(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(1 << 20)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_inner_size(self.inner)
        writer.add_ssm_time_step_rank(self.n_heads)
        writer.add_ssm_group_count(self.n_groups)
        writer.add_ssm_state_size(self.state_width)
        writer.add_ssm_conv_kernel(self.conv_width)
        writer.add_layer_norm_rms_eps(1e-5)

    def for_gguf(self, name: str, values: Floats) -> tuple[str, Floats]:
        match name.partition(".mixer.")[2]:
            case "conv1d.weight":
                values = values[:, 0]
            case "A_log":
                values = -np.exp(values[:, None])
            case "D":
                values = values[:, None]
            case "norm.weight":
                values = values.reshape(self.n_groups, -1)
        return name.replace("dt_bias", "dt_proj.bias"), values


def read_family(folder: Path) -> Family:
    config: Config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") in ("llama", "qwen2", "qwen3"):
        return Transformer(config)
    if config.get("model_type") == "gemma3_text":
        return Gemma3(config)
    if config.get("model_type") == "qwen3_5_text":
        return Qwen35(config)
    if config.get("ssm_cfg", {}).get("layer") == "Mamba2":
        return Mamba2(config)
    raise SystemExit(f"{folder}: bench/README.md lists the families that the benchmark knows")
