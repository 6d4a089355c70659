"""LLM(quantize=...), with updates and sleep."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from isobatch import LLM
from isobatch.training import Policy
from support.device import DEVICE
from support.llms import outcome
from support.tiny_models import ROUND, load_reference, write_model


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("q4_0", "auto"), ("fp8", "auto"), ("q8_0", "f32" if DEVICE == "cpu" else "bf16")],
)
def test_new_weights_are_quantised_as_a_fresh_load_s_are(tmp_path, scheme, dtype):
    old = write_model(tmp_path / "old", "deepseek-v3", ROUND)
    file = shutil.copytree(old, tmp_path / "new") / "model.safetensors"
    save_file({name: tensor.float() * 1.1 for name, tensor in load_file(file).items()}, file)
    options = dict(device=DEVICE, threads=1, quantize=scheme, dtype=dtype)
    with LLM(old, **options) as llm, LLM(file.parent, **options) as fresh:
        before = outcome(llm)
        llm.update_weights(file.parent)
        assert outcome(llm) == outcome(fresh) != before
        llm.sleep(level=2)
        llm.wake_up()
        tensors = load_file(old / "model.safetensors")
        llm.update_weights(
            {
                name: tensor.to(DEVICE if torch.cuda.is_available() else "cpu")
                for name, tensor in tensors.items()
            }
        )
        llm.sleep()
        llm.wake_up()
        assert outcome(llm) == before


def test_refusals(tmp_path):
    folder = write_model(tmp_path, "llama3", ROUND)
    with pytest.raises(ValueError, match='quantize "q4_k" is not q8_0, q4_0, mxfp4 or fp8'):
        LLM(folder, quantize="q4_k")
    with pytest.raises(TypeError, match="quantize would make the engine's model differ"):
        Policy(load_reference(folder), quantize="q8_0")
