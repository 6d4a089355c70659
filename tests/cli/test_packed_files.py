"""Quantised safetensors at the command line: what runs, and what is refused."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import made_packed, tiny_models
from support.made_packed import Awq, Compressed, Gptq, ModelOpt
from support.published import PUBLISHED

PACKERS = {
    "awq": Awq(32),
    "gptq": Gptq(group=32, desc_act=True),
    "w4": Compressed("pack-quantized", dict(num_bits=4, group_size=32, symmetric=False)),
    "mxfp4": Compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "modelopt": ModelOpt(),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    source = made_packed.write_source(tmp_path_factory.mktemp("source"))
    return {
        name: made_packed.write(source, tmp_path_factory.mktemp(name), packer)[0]
        for name, packer in PACKERS.items()
    }


def refusal(isobatch, folder):
    return isobatch.run("score", "--model", folder, "--input", "-", status=1).stderr


def test_verify_passes(isobatch, folders):
    assert "Passed" in isobatch.run("verify", "--model", folders["awq"], "--threads", 1).stdout


def test_vllms_flag_changes_nothing(isobatch, folders):
    words = ("generate", "--model", folders["awq"], "-p", "Hi", "--seed", 0, "--json")
    plain = isobatch.run(*words, "--max-tokens", 4).stdout
    assert isobatch.run(*words, "--max-tokens", 4, "--quantization", "awq").stdout == plain
    assert "is quantised already" in isobatch.run(*words, "--quantize", "q4_0", status=1).stderr


def weights_of(**keys):
    return dict(config_groups={"group_0": {"weights": keys}})


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("awq", dict(quant_method="bitsandbytes"), 'with quant_method "bitsandbytes"'),
        ("awq", dict(version="gemv"), 'version "gemv" is not supported'),
        ("awq", dict(backend="llm-awq"), "backend is not supported"),
        ("gptq", dict(bits=3), "bits 3 is not supported"),
        ("gptq", dict(dynamic={"+:.*mlp.*": {"bits": 2}}), "bits 2 is not supported"),
        ("gptq", dict(checkpoint_format="marlin"), 'checkpoint_format "marlin" is not'),
        ("gptq", dict(pack_dtype="int16"), 'pack_dtype "int16" is not supported'),
        ("w4", dict(format="marlin-24"), 'format "marlin-24" is not supported'),
        ("w4", dict(format="dense"), 'format "dense" is not supported'),
        ("w4", weights_of(num_bits=6), "num_bits 6 is not supported"),
        ("w4", weights_of(strategy="attn_head"), 'strategy "attn_head" is not supported'),
        ("w4", dict(transform_config={"R1": {}}), "transform_config is not supported"),
        ("w4", dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("modelopt", dict(quant_algo="W4A16_AWQ"), 'quant_algo "W4A16_AWQ" is not supported'),
        ("modelopt", dict(quantized_layers={"a": {"quant_algo": "MXFP8"}}), '"MXFP8" is not'),
    ],
)
def test_the_config_alone_refuses_an_unknown_scheme(
    isobatch, folders, tmp_path, name, keys, message
):
    config = shutil.copy(folders[name] / "config.json", tmp_path / "config.json")
    tiny_models.edit_json(config, quantization_config=PACKERS[name].config | keys)
    assert message in refusal(isobatch, tmp_path)


@pytest.mark.parametrize(
    ("name", "ending", "change", "message"),
    [
        ("gptq", "qzeros", lambda zeros: zeros + 1, "qweight has a zero point of 9, but sym is"),
        ("gptq", "g_idx", lambda groups: groups + 1, "g_idx names group 4 of 4"),
        ("gptq", "g_idx", None, "g_idx is missing"),
        ("gptq", "scales", None, "scales is missing"),
        ("gptq", "scales", lambda scales: scales * math.nan, "weight has the scale nan"),
        ("awq", "qzeros", lambda zeros: zeros[1:], "qzeros, of I32, has a type or a shape"),
        ("awq", "scales", lambda scales: scales / 0, "weight has the scale inf"),
        ("w4", "weight_zero_point", None, "weight_zero_point is missing"),
        ("w4", "weight_shape", lambda shape: shape * 2**22, "weight_packed, of I32, has a type"),
        ("mxfp4", "weight_scale", lambda scales: scales[1:], "weight_packed has [64, 128] values"),
        ("mxfp4", "weight_scale", lambda scales: scales | 255, "weight has the scale nan"),
        ("modelopt", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt", "weight_scale_2", lambda scale: 0 * scale, "weight_scale_2 is 0"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(128), "pre_quant_scale is not"),
    ],
)
def test_a_damaged_file_names_its_tensor(
    isobatch, folders, tmp_path, name, ending, change, message
):
    shutil.copy(folders[name] / "config.json", tmp_path)
    tensors = load_file(folders[name] / "model.safetensors")
    old = tensors.pop(whole := f"model.layers.0.mlp.down_proj.{ending}", None)
    tensors |= {whole: change(old).clone()} if change else {}
    save_file(tensors, tmp_path / "model.safetensors")
    assert f"down_proj.{message}" in refusal(isobatch, tmp_path)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published files are absent")
@pytest.mark.parametrize("name", ["Qwen3.6-27B-NVFP4", "Qwen3-32B-FP8"])
def test_a_published_config_lacks_only_its_weights(isobatch, name):
    small = json.dumps(dict(num_hidden_layers=1, vocab_size=100, intermediate_size=128))
    words = ("score", "--model", PUBLISHED / name, "--input", "-", "--hf-overrides", small)
    assert "no weights: neither" in isobatch.run(*words, status=1).stderr
