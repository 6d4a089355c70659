"""Each allocation of a load and of the steps that follow fails in turn."""

import subprocess

import pytest

from support import (
    made_gguf,
    made_packed,
    made_tiktoken,
    made_tokenizers,
    pytorch_files,
    tiny_models,
)
from support.adapters import write_adapter

pytestmark = pytest.mark.heavy  # the program counts leaks itself

TEMPLATE = "{% for m in messages %}<|start|>{{ m | tojson }}{{ 1.5 }}{% endfor %}"


def assert_errors_and_no_leaks(build_folder, folder):
    command = [build_folder / "tests/fail_allocations", folder]
    intact, *outcomes = subprocess.check_output(command, text=True).splitlines()
    assert intact.startswith("0,0,0 answered")
    errors = [line for line in outcomes if line != intact]
    assert len(errors) > 50
    assert [line for line in errors if not line.startswith("0,0,0 no-memory")] == []


@pytest.mark.parametrize(
    "variant", ["qwen3", "mamba2", "nemotron-h", "deepseek-v3", "ouro", "gpt-oss"]
)
def test_each_family(build_folder, tmp_path, variant):
    tiny_models.write_model(tmp_path, variant, vocab_size=320, max_shard_size="200KB")
    made_tokenizers.save(tmp_path, "qwen", TEMPLATE, vocab_size=280)
    assert_errors_and_no_leaks(build_folder, tmp_path)


def test_an_adapter(build_folder, tmp_path):
    base = tiny_models.write_model(tmp_path / "base", "qwen3", vocab_size=320, num_hidden_layers=1)
    made_tokenizers.save(base, "qwen", TEMPLATE, vocab_size=280)
    targets = dict(target_modules=["q_proj", "embed_tokens"], rank_pattern={"q_proj": 2})
    write_adapter(base, tmp_path / "adapter", **targets)
    assert_errors_and_no_leaks(build_folder, tmp_path / "adapter")


def test_pytorch_weights_and_a_tiktoken_vocabulary(build_folder, tmp_path):
    tiny_models.write_model(tmp_path / "source", "llama3", vocab_size=512, num_hidden_layers=1)
    folder = pytorch_files.convert(tmp_path / "source", tmp_path / "model")
    made_tiktoken.save(folder, made_tiktoken.BYTES)
    assert_errors_and_no_leaks(build_folder, folder)


def test_a_split_gguf_file(build_folder, gguf_model, tmp_path):
    first, _ = made_gguf.write_parts(tmp_path / "model", *gguf_model[1:], 2)
    assert_errors_and_no_leaks(build_folder, first)


def test_packed_weights(build_folder, tmp_path):
    source = made_packed.write_source(tmp_path / "source")
    packed, _ = made_packed.write(source, tmp_path, made_packed.Gptq(group=32, sym=False))
    assert_errors_and_no_leaks(build_folder, packed)
