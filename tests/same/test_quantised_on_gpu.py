"""On a GPU, quantised files stay quantised and give the bits of their widened copies."""

import gguf
import pytest
import torch

from support import made_gguf, made_packed, tiny_models
from support.device import DEVICE
from support.llms import open_llm
from support.packed_formats import FORMATS, SIZES

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

TEXTS = [list(range(3, 90)), [5, 6, 7]]
# Their makers multiply by the two scales in another order.
INEXACT = ("nvfp4", "modelopt")
HELD_AS_FP8 = ("fp8-tensor", "fp8-channel", "fp8", "fbgemm")


def scores(llm):
    return [value for result in llm.score(TEXTS) for value in result.logprobs[1:]]


def outcome(model):
    with open_llm(model) as llm:
        return scores(llm), llm._model.info.weight_bytes


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return tiny_models.write_model(folder, "qwen2", SIZES, num_hidden_layers=1)


@pytest.mark.parametrize("name", FORMATS)
def test_each_safetensors_format(source, tmp_path, name):
    packer, is_in_blocks = FORMATS[name]
    packed, plain = made_packed.write(source, tmp_path, packer)
    (ours, n_bytes), (widened, n_widened_bytes) = outcome(packed), outcome(plain)
    assert ours == (pytest.approx(widened, abs=0.02) if name in INEXACT else widened)
    if is_in_blocks or name in HELD_AS_FP8:
        assert n_bytes < 0.65 * n_widened_bytes
    else:
        assert n_bytes == n_widened_bytes


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("llama3", {}),
        ("qwen3-moe", dict(num_experts=4, moe_intermediate_size=256)),
        ("gpt-oss", dict(num_local_experts=4)),
        ("mamba2", {}),
    ],
)
@pytest.mark.parametrize("turn", [0, 5])
def test_gguf_files_with_every_type_mixed(tmp_path, variant, changes, turn):
    sizes = SIZES | dict(intermediate_size=256)
    folder = tiny_models.write_model(tmp_path / "model", variant, sizes, **changes)
    types = [*made_gguf.BLOCK_TYPES, "F16"]
    metadata, tensors = made_gguf.describe_model(folder, types[turn:] + types[:turn])
    decoded = {
        name: gguf.dequantize(each[1], gguf.GGMLQuantizationType[each[0]])
        for name, each in tensors.items()
        if isinstance(each, tuple)
    }
    ours, n_bytes = outcome(made_gguf.write(tmp_path / "blocks.gguf", metadata, tensors))
    widened, n_widened_bytes = outcome(
        made_gguf.write(tmp_path / "wide.gguf", metadata, tensors | decoded)
    )
    assert ours == widened
    assert n_bytes < 0.85 * n_widened_bytes


def test_an_update_widens_fp8_and_changes_only_what_it_names(source, tmp_path):
    packed, plain = made_packed.write(source, tmp_path, FORMATS["fp8"][0])
    name = "model.layers.0.mlp.up_proj.weight"
    new = {name: torch.randn(SIZES["intermediate_size"], SIZES["hidden_size"]).bfloat16() / 16}
    with open_llm(packed) as narrow, open_llm(plain) as wide:
        before = scores(narrow)
        narrow.update_weights(new)
        wide.update_weights(new)
        assert scores(narrow) == scores(wide) != before
        assert narrow._model.info.weight_bytes == wide._model.info.weight_bytes


@pytest.mark.parametrize("name", ["fp8", "fbgemm", "fp8-channel"])
def test_fp8_is_sized_as_fp8_before_its_files_are_there(isobatch, source, tmp_path, name):
    packed, _ = made_packed.write(source, tmp_path, FORMATS[name][0])
    (packed / "model.safetensors").unlink()
    sizes = dict(hidden_size=16384, intermediate_size=65536, num_attention_heads=128)
    sizes |= dict(num_key_value_heads=128, head_dim=128, num_hidden_layers=100, layer_types=None)
    tiny_models.edit_json(packed / "config.json", **sizes)
    error = isobatch.run("verify", "--model", packed, "--device", DEVICE, status=1).stderr
    assert "the weights need 44" in error  # 429 billion, of 8.25 bits


def test_the_cache_gives_way_to_widened_weights_after_a_sleep(source, tmp_path):
    packed, plain = made_packed.write(source, tmp_path, FORMATS["fp8"][0])
    with open_llm(packed, gpu_memory_utilization=0.01) as llm:
        share = llm._model.info.weight_bytes + llm._limits.max_cache_bytes
        narrow_bytes = llm._model.info.weight_bytes
        llm.sleep()
        llm.wake_up(["weights"])
        llm.update_weights(plain)
        llm.wake_up()
        assert llm._model.info.weight_bytes > narrow_bytes
        assert llm._model.info.weight_bytes + llm._limits.max_cache_bytes == share
