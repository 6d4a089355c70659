"""The quantised safetensors formats, against transformers on what their makers unpack."""

import importlib.util
import json
import runpy
from pathlib import Path

import pytest
import torch

from support import accuracy, made_packed, tiny_models
from support.adapters import load_adapted, write_adapter
from support.made_packed import Awq, Compressed, Fp8, Gptq, Mixed, ModelOpt
from support.packed_formats import FORMATS, SIZES, integers
from support.published import PUBLISHED

pytestmark = pytest.mark.heavy

TEXTS = accuracy.random_texts(100, (2, 40))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return tiny_models.write_model(folder, "qwen2", SIZES, num_hidden_layers=1)


def logprobs(isobatch, folder, *flags):
    (result,) = accuracy.score(isobatch, folder, TEXTS[1:], "--device", "cpu", *flags)
    return torch.tensor(result["logprobs"][1:])


def assert_f32_matches(isobatch, packed, plain):
    assert (
        accuracy.worst_error(accuracy.score(isobatch, packed, TEXTS, "--dtype", "f32"), plain)
        < 1e-3
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(isobatch, source, tmp_path, name):
    packer, is_in_blocks = FORMATS[name]
    packed, plain = made_packed.write(source, tmp_path, packer)
    assert_f32_matches(isobatch, packed, plain)
    fast, widened = logprobs(isobatch, packed), logprobs(isobatch, plain, "--dtype", "bf16")
    # Blocks have a product of their own.
    assert (fast - widened).abs().median() < 0.03
    assert torch.equal(fast, widened) != is_in_blocks


def test_f32_keeps_scales_that_a_half_cannot_hold(isobatch, tmp_path):
    source = tiny_models.write_model(tmp_path / "source", "llama3", SIZES, num_hidden_layers=1)
    factors = dict(up_proj=2.0**-14, down_proj=2.0**14)
    made_packed.rewrite(source, lambda name, one: one * factors.get(name.split(".")[-2], 1))
    assert_f32_matches(isobatch, *made_packed.write(source, tmp_path, FORMATS["w8a16"][0]))


def test_experts_that_are_read_in_several_pieces(isobatch, tmp_path):
    sizes = dict(num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    source = tiny_models.write_model(
        tmp_path / "source", "qwen3-moe", SIZES, moe_intermediate_size=1536, **sizes
    )
    assert_f32_matches(isobatch, *made_packed.write(source, tmp_path, Awq(16)))


def test_an_adapter_is_merged_into_the_dequantised_weights(isobatch, source, tmp_path):
    packed, plain = made_packed.write(source, tmp_path, Awq())
    adapter = write_adapter(plain, tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    expected = tiny_models.reference_logprobs(load_adapted(plain, adapter), TEXTS[1])
    expected = expected[range(39), TEXTS[1][1:]]
    exact = logprobs(isobatch, packed, "--adapter", adapter, "--dtype", "f32")
    assert (exact - expected).abs().max() < 1e-3
    assert (logprobs(isobatch, packed, "--adapter", adapter) - expected).abs().median() < 0.03


def test_modelopts_mixture_under_its_published_config(isobatch, tmp_path):
    path = PUBLISHED / "Qwen3.6-27B-NVFP4/config.json"
    if not path.exists():
        pytest.skip("the published files are absent")
    source = tiny_models.write_model(tmp_path / "source", "qwen3.5", SIZES, wrapped=True)
    packer = Mixed(Fp8("modelopt", "FP8"), mlp=ModelOpt(), lm_head=ModelOpt())
    packer.config = json.loads(path.read_text())["quantization_config"]
    chosen = r"(_proj|in_proj_qkv|in_proj_z|lm_head)\.weight"
    assert_f32_matches(isobatch, *made_packed.write(source, tmp_path, packer, chosen))


@pytest.mark.slow
@pytest.mark.parametrize("variant", [one for one in tiny_models.VARIANTS if one != "gpt2"])
def test_each_family(isobatch, tmp_path, variant):
    source = tiny_models.write_model(tmp_path / "source", variant, tiny_models.ROUND)
    packer = Compressed("pack-quantized", integers(4, "channel", symmetric=False), torch.float16)
    chosen = r"(proj\w*|\.w[123]|dense\w*|query_key_value|put_linear)\.weight"
    packed, plain = made_packed.write(source, tmp_path, packer, chosen)
    assert_f32_matches(isobatch, packed, plain)
    assert "Passed" in isobatch.run("verify", "--model", packed).stdout


class GptqOfConv1d(Gptq):
    def pack(self, weight):
        tensors, values = super().pack(weight.T)
        return tensors, values.T


def test_gpt2s_matrices_are_not_transposed_again(isobatch, tmp_path):
    source = tiny_models.write_model(tmp_path / "source", "gpt2", SIZES, num_hidden_layers=1)
    chosen = r"\.c_\w+\.weight"
    assert_f32_matches(
        isobatch, *made_packed.write(source, tmp_path, GptqOfConv1d(group=32), chosen)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_verify_passes(isobatch, source, tmp_path, name):
    packed, _ = made_packed.write(source, tmp_path, FORMATS[name][0])
    assert "Passed" in isobatch.run("verify", "--model", packed).stdout


def load_makers_file(package, path):
    """By itself, since importing the package would need a GPU's kernels."""
    spec = importlib.util.find_spec(package)
    if not spec:
        pytest.skip(f"{package} is not installed")
    return runpy.run_path(str(Path(spec.origin).parent / path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, dict(bits=8, group=64), dict(group=256, sym=False), dict(desc_act=True)]
)
def test_autogptq_reads_the_same_values(settings):
    packer = Gptq(**settings, lowest_zero=1)  # only its successor, GPTQModel, reads a zero of 0
    tensors, values = packer.pack(torch.randn(128, 384))
    make = load_makers_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    config = packer.config
    layer = make(config["bits"], config["group_size"], 384, 128, False, weight_dtype=torch.float32)
    layer.load_state_dict(tensors)
    assert torch.equal(layer(torch.eye(384)).T, values)


@pytest.mark.slow
def test_autoawq_reads_the_same_values():
    tensors, values = Awq().pack(torch.randn(128, 384))
    unpack = load_makers_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    theirs = unpack(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 128)
    assert torch.equal(theirs.T, values)
