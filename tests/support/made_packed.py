"""Models in the quantised safetensors formats. Each `pack` turns a matrix into a module's tensors,
and gives what those stand for. compressed-tensors does the unpacking of all but GPTQ."""

import re
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from support import made_tokenizers
from support.tiny_models import ROUND, edit_json, write_model


def decompress(layout, scheme, tensors):
    """In float32, where the package would round to the scales' type."""
    wide = {
        name: tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
        for name, tensor in tensors.items()
    }
    compressor = BaseCompressor.get_value_from_registry(layout)
    if layout != "nvfp4-pack-quantized":
        return compressor.decompress(wide, scheme)["weight"].float()
    # A code times its group's scale is exact in bf16.
    factor = wide.pop("weight_global_scale")
    return compressor.decompress(wide, scheme)["weight"].float() / factor


def without_module(tensors):
    return {name.removeprefix("m."): tensor for name, tensor in tensors.items()}


class Compressed:
    def __init__(self, layout, weights, scale_dtype=torch.bfloat16):
        if isinstance(weights, str):
            self.scheme = preset_name_to_scheme(weights, ["Linear"])
        else:
            self.scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        self.layout, self.scale_dtype = layout, scale_dtype
        groups = {"group_0": self.scheme.model_dump(mode="json")}
        self.config = dict(quant_method="compressed-tensors", format=layout, config_groups=groups)

    def find_ranges(self, weight):
        args = self.scheme.weights
        if args.strategy == "tensor":
            return weight.min().reshape(1), weight.max().reshape(1)
        size = args.block_structure or (1, args.group_size or weight.shape[1])
        largest = torch.nn.MaxPool2d(tuple(size), ceil_mode=True)
        return -largest(-weight[None])[0], largest(weight[None])[0]

    def pack(self, weight):
        tensors, overall = {"weight": weight}, None
        if self.layout == "nvfp4-pack-quantized":
            overall = tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(*self.find_ranges(weight), self.scheme.weights, overall)
        tensors |= dict(weight_scale=scale.to(self.scale_dtype), weight_zero_point=zero)
        tensors = BaseCompressor.get_value_from_registry(self.layout).compress(tensors, self.scheme)
        values = decompress(self.layout, self.scheme, tensors)
        return tensors | {"input_scale": torch.ones(1)}, values


class Fp8(Compressed):
    """The same tensors under another quant_method."""

    def __init__(self, method, preset):
        super().__init__("float-quantized", preset, torch.float32)
        self.config = dict(quant_method=method)


class ModelOpt(Compressed):
    def __init__(self):
        super().__init__("nvfp4-pack-quantized", "NVFP4A16", torch.float32)
        self.config = dict(quant_method="modelopt", quant_algo="W4A16_NVFP4")

    def pack(self, weight):
        own, _ = super().pack(weight)
        tensors = dict(weight=own["weight_packed"], weight_scale=own["weight_scale"])
        tensors["weight_scale_2"] = 1 / own["weight_global_scale"].reshape(())
        converter = ModelOptConverter(quant_algo="W4A16_NVFP4", targets=["m"])
        converted = converter.process({f"m.{name}": each for name, each in tensors.items()})
        return tensors, decompress(self.layout, self.scheme, without_module(converted))


def random_words(generator, *shape):
    return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)


def random_scales(generator, weight, n_groups, bits):
    spread = 0.5 + torch.rand(n_groups, len(weight), generator=generator)
    return (3 * weight.std() / 2**bits * spread).half()


class Awq:
    def __init__(self, group=128):
        self.generator, self.group = torch.Generator().manual_seed(0), group
        self.config = dict(quant_method="awq", bits=4, group_size=group, version="GEMM")

    def pack(self, weight):
        n_outputs, n_inputs = weight.shape
        tensors = dict(
            qweight=random_words(self.generator, n_inputs, n_outputs // 8),
            qzeros=random_words(self.generator, n_inputs // self.group, n_outputs // 8),
            scales=random_scales(self.generator, weight, n_inputs // self.group, 4) / 2,
        )
        converter = AutoAWQConverter(group_size=self.group)
        converted = converter.process({f"m.{name}": each for name, each in tensors.items()})
        (scheme,) = converter.update_config(None).config_groups.values()
        return tensors, decompress("pack-quantized", scheme, without_module(converted))


class Gptq:
    """tests/right/test_packed.py holds this to AutoGPTQ's own layer, where that is installed."""

    def __init__(self, bits=4, group=128, sym=True, desc_act=False, layout="gptq", lowest_zero=0):
        self.generator, self.lowest_zero = torch.Generator().manual_seed(0), lowest_zero
        self.config = dict(quant_method="gptq", bits=bits, group_size=group, sym=sym)
        self.config |= dict(desc_act=desc_act, checkpoint_format=layout)

    def pack_rows(self, codes):
        bits = self.config["bits"]
        shifts = torch.arange(0, 32, bits)[:, None]
        return (codes.reshape(-1, 32 // bits, codes.shape[1]) << shifts).sum(1).int()

    def pack(self, weight):
        config, generator = self.config, self.generator
        bits, n_inputs = config["bits"], weight.shape[1]
        groups = torch.arange(n_inputs) // config["group_size"]
        if config["desc_act"]:
            groups = groups[torch.randperm(n_inputs, generator=generator)]
        scales = random_scales(generator, weight, int(groups.max()) + 1, bits)
        codes = torch.randint(2**bits, weight.T.shape, generator=generator)
        zeros = torch.randint(self.lowest_zero, 2**bits, scales.shape, generator=generator)
        if config["sym"]:
            zeros.fill_(2 ** (bits - 1))
        stored = (zeros - int(config["checkpoint_format"] == "gptq")) % 2**bits
        tensors = dict(qweight=self.pack_rows(codes), qzeros=self.pack_rows(stored.T).T)
        tensors |= dict(scales=scales, g_idx=groups.int())
        return tensors, ((codes - zeros[groups]) * scales[groups].float()).T


class Mixed:
    """Each keyword's packer takes the modules with that word in their names."""

    def __init__(self, usual, **others):
        self.usual, self.others = usual, others
        dynamic = {f"+:.*{word}": {"bits": one.config.get("bits")} for word, one in others.items()}
        self.config = usual.config | dict(dynamic=dynamic)

    def choose(self, name):
        return next((one for word, one in self.others.items() if word in name), self.usual)


def write_source(folder):
    """A chat model to pack, as small as can be."""
    sizes = dict(vocab_size=320, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    write_model(folder, "llama3", ROUND, num_attention_heads=2, **sizes)
    return made_tokenizers.save(folder, template=made_tokenizers.TEMPLATE, vocab_size=259)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({name: change(name, one) for name, one in load_file(path).items()}, path)


def write(source, root, packer, chosen=r"_proj\.weight"):
    """The folders of the packed model, and of its dequantised copy."""
    packed, plain = (shutil.copytree(source, root / name) for name in ("packed", "plain"))
    stored, values = {}, load_file(source / "model.safetensors")
    for name, weight in values.items():
        if weight.ndim != 2 or "visual" in name or not re.search(chosen, name):
            stored[name] = weight
            continue
        own_packer = packer.choose(name) if isinstance(packer, Mixed) else packer
        tensors, values[name] = own_packer.pack(weight.float())
        stored |= {name.removesuffix("weight") + own: each for own, each in tensors.items()}
    assert stored.keys() != values.keys(), "nothing was packed"
    for folder, tensors in ((packed, stored), (plain, values)):
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=packer.config)
    return packed, plain
