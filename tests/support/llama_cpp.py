"""GGUF files made by llama.cpp's own tools. Tests skip unless LLAMA_CPP_SOURCE names a checkout,
for its conversion script and its vocabularies, and its programs are on the PATH."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

# The script refuses a tokenizer that it does not know, so tiny models go without one.
WITHOUT_TOKENIZER = """
import runpy, sys
sys.argv = sys.argv[1:]
root = sys.argv[0].rpartition("/")[0]
sys.path[:0] = [root, root + "/gguf-py"]
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def prepare_without(self, vocab_only):
    self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
    prepare(self, vocab_only)
TextModel.prepare_metadata = prepare_without
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def source():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    return Path(os.environ["LLAMA_CPP_SOURCE"]).resolve()


def run(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on the PATH")
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]


def convert(folder, path, *flags, tokenizer=True):
    script = source() / "convert_hf_to_gguf.py"
    start = [] if tokenizer else ["-c", WITHOUT_TOKENIZER]
    run(sys.executable, *start, script, folder, "--outfile", path, *flags)
    return path


def quantize(path, recipe):
    quantised = path.with_name(f"{path.stem}-{recipe}.gguf")
    run("llama-quantize", path, quantised, recipe, 1)
    return quantised


def split(path, n_tensors):
    """Gives the first part."""
    stem = path.with_name("split")
    run("llama-gguf-split", "--split-max-tensors", n_tensors, path, stem)
    return min(path.parent.glob("split-*.gguf"))


class Tracer:
    """Makes a folder's weights distinct, so that each value of its F32 conversion shows where it
    came from. A quantised file's values can then be put back with no knowledge of the layout."""

    def __init__(self, folder):
        self.folder = folder
        self.tensors = {k: v.float() for k, v in load_file(folder / "model.safetensors").items()}
        values = torch.cat([tensor.flatten() for tensor in self.tensors.values()]).numpy()
        self.order = np.argsort(np.abs(values), kind="stable")
        steps = np.arange(len(values), dtype=np.int32)
        bits = np.abs(values)[self.order].clip(min=1e-9).view(np.int32)
        self.sizes = (np.maximum.accumulate(bits - steps) + steps).view(np.float32)
        values[self.order] = np.copysign(self.sizes, values[self.order])
        self.values = values
        self.save(values)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))

    def save(self, values):
        parts = torch.from_numpy(values).split([each.numel() for each in self.tensors.values()])
        shaped = zip(self.tensors.items(), parts, strict=True)
        tensors = {name: part.reshape(old.shape).clone() for (name, old), part in shaped}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def dequantise(self, exact, quantised):
        """Gives the folder the quantised file's weights. Returns the types of those."""
        values, types = self.values.copy(), set()
        originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact).tensors}
        for tensor in gguf.GGUFReader(quantised).tensors:
            if tensor.tensor_type == gguf.GGMLQuantizationType.F32:
                continue
            sizes = np.abs(originals[tensor.name]).ravel()
            places = np.searchsorted(self.sizes, sizes)
            assert (self.sizes[places] == sizes).all()
            values[self.order[places]] = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
            types.add(tensor.tensor_type.name)
        self.save(values)
        return types
