"""GGUF files written with the gguf package, for where llama.cpp's own tools are absent. A file is
described by two dicts, which a test may change before it is written."""

import itertools
import json

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

BLOCK_TYPES = [
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
]
# The package cannot quantise to these, so they get random blocks. Where their f16 scales lie:
SCALES = dict(Q2_K=(80, 82), Q3_K=(108,), Q4_K=(0, 2), Q5_K=(0, 2), Q6_K=(208,))
SCALES |= dict(IQ4_NL=(0,), IQ4_XS=(0,))
ARCHITECTURES = dict(
    llama="llama",
    qwen3_moe="qwen3moe",
    qwen3_5_text="qwen35",
    gemma3_text="gemma3",
    gpt_oss="gpt-oss",
    mamba2="mamba2",
)
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
MAMBA2_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "conv_kernel": "ssm.conv_kernel",
    "state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "num_heads": "ssm.time_step_rank",
}
ROTARY_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "rope_type": "rope.scaling.type",
}


def write(path, metadata, tensors=None):
    """A tensor is an array of float32, or a type's name and an array of its bytes."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        kind, data = tensor if isinstance(tensor, tuple) else ("F32", tensor)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_parts(stem, metadata, tensors, n_parts):
    paths = []
    for index in range(n_parts):
        own = {"split.no": index, "split.count": n_parts, "split.tensors.count": len(tensors)}
        own |= {"general.architecture": "llama"} if index else metadata
        path = stem.with_name(f"{stem.name}-{index + 1:05}-of-{n_parts:05}.gguf")
        paths.append(write(path, own, dict(list(tensors.items())[index::n_parts])))
    return paths


def encode(values, kind):
    """Blocks of that type, with these values or else with values of their size."""
    if kind not in SCALES:
        return gguf.quantize(values, Type[kind])
    n_values, n_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (values.size // n_values, n_bytes), np.uint8)
    scale = 2**-10
    for _ in range(2):
        for at in SCALES[kind]:
            blocks[:, at : at + 2] = np.float16([scale]).view(np.uint8)
        scale *= np.sqrt(np.mean(values**2) / np.mean(gguf.dequantize(blocks, Type[kind]) ** 2))
    return blocks.reshape(*values.shape[:-1], -1)


def describe_config(config, model):
    keys = config.to_dict()
    names = MAMBA2_KEYS if config.model_type == "mamba2" else KEYS
    own = {theirs: keys[ours] for ours, theirs in names.items() if keys.get(ours)}
    if config.model_type == "mamba2":
        return own | {"ssm.inner_size": config.expand * config.hidden_size}, {}
    both = keys["rope_parameters"]
    rotary = both.get("full_attention", both)
    scaled = rotary["rope_type"] in ("linear", "yarn")
    own |= {ROTARY_KEYS[k]: v for k, v in rotary.items() if k in ROTARY_KEYS and scaled}
    own["rope.freq_base"] = float(rotary["rope_theta"])
    own["rope.dimension_count"] = int(config.head_dim * rotary.get("partial_rotary_factor", 1))
    if "sliding_attention" in both:
        own["rope.freq_base_swa"] = both["sliding_attention"]["rope_theta"]
        own["attention.sliding_window_pattern"] = ["slid" in kind for kind in config.layer_types]
    if config.model_type == "qwen3_5_text":
        own["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        own["attention.recurrent_layers"] = ["linear" in kind for kind in config.layer_types]
    if rotary["rope_type"] != "llama3":
        return own, {}
    plain = rotary["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    return own, {"rope_freqs.weight": (plain / model.model.rotary_emb.inv_freq).numpy()}


def tile_heads(config, places, axis=0, n_skipped=0):
    before, heads = np.split(np.moveaxis(places, axis, 0), [n_skipped])
    n_key_heads = config.linear_num_key_heads
    grouped = heads.reshape(n_key_heads, config.linear_num_value_heads // n_key_heads, -1)
    tiled = grouped.swapaxes(0, 1).reshape(heads.shape)
    return np.moveaxis(np.concatenate([before, tiled]), 0, axis)


def arrange(config, name, places):
    """The tensors that conversion makes of one, as the places of their values in it."""
    if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
        halves = places.reshape(-1, 2, config.head_dim // 2, *places.shape[1:])
        places = halves.swapaxes(1, 2).reshape(places.shape)
    if "conv1d.weight" in name:
        places = places[:, 0]
    if "linear_attn" in name and ".norm." not in name:
        n_keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        has_keys = "qkv" in name or "conv1d" in name
        places = tile_heads(config, places, int("out_proj" in name), n_keys * has_keys)
    if name.endswith(("mixer.A_log", "mixer.D")):
        places = places[:, None]
    if ".experts." in name or name.endswith("sinks"):
        name = name.replace("_bias", ".bias") if "_bias" in name else name + ".weight"
        if config.model_type == "gpt_oss" and places.ndim == 3:
            places = places.swapaxes(1, 2)
    if "gate_up_proj" not in name:
        return {name.replace("dt_bias", "dt_proj.bias"): places}
    interleaved = config.model_type == "gpt_oss"
    halves = (places[:, ::2], places[:, 1::2]) if interleaved else np.split(places, 2, axis=1)
    return {
        name.replace("gate_up", x): half for x, half in zip(("gate", "up"), halves, strict=True)
    }


def describe_model(folder, types=("F32",)):
    """Matrices take the types in turn, and the folder's weights become what those decode to."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    own, tensors = describe_config(config, model)
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    kinds = itertools.cycle(types)
    for name, weight in model.named_parameters():
        flat = weight.detach().numpy().reshape(-1)
        is_matrix = weight.ndim > 1 and weight.shape[-1] % 256 == 0 and "bias" not in name
        kind = next(kinds) if is_matrix else "F32"
        whole = np.arange(flat.size).reshape(weight.shape)
        for part, places in arrange(config, name, whole).items():
            values = flat[places]
            if "A_log" in name:
                values = -np.exp(values)
            if architecture in ("gemma3", "qwen35") and name.endswith("norm.weight"):
                values = values + ("linear_attn" not in name)
            if kind != "F32":
                values = (kind, encode(values, kind))
                flat[places] = gguf.dequantize(values[1], Type[kind])
            tensors[names.get_name(part, (".weight", ".bias"))] = values
    model.save_pretrained(folder)
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture} | metadata, tensors


def describe_tokenizer(file, pre=None, **more):
    """Of the object in a tokenizer.json. Without `pre` it has pieces, scored by their merges."""
    ids = file["model"]["vocab"] | {token["content"]: token["id"] for token in file["added_tokens"]}
    tokens = [f"[PAD{index}]" for index in range(max(ids.values()) + 3)]
    types = [TokenType.UNUSED] * len(tokens)
    for token, index in ids.items():
        tokens[index] = token
        types[index] = TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL
    for token in file["added_tokens"]:
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    own = dict(model="gpt2" if pre else "llama", tokens=tokens, token_type=list(map(int, types)))
    if pre:
        own |= dict(pre=pre, merges=[" ".join(pair) for pair in file["model"]["merges"]])
    else:
        ranks = {"".join(pair): rank for rank, pair in enumerate(file["model"]["merges"])}
        own["scores"] = [-float(ranks.get(token, len(tokens))) for token in tokens]
    keys = {f"tokenizer.ggml.{key}": value for key, value in (own | more).items() if value != []}
    return {"general.architecture": "llama"} | keys


def describe_chat_model(folder, types=("F32",)):
    """Of a folder with a tokenizer of support.made_tokenizers."""
    metadata, tensors = describe_model(folder, types)
    file = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    text = describe_tokenizer(file, "llama-bpe", bos_token_id=0, eos_token_id=2)
    return text | metadata | {"tokenizer.chat_template": settings["chat_template"]}, tensors
