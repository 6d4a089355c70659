"""Small random models of every family against transformers."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support import accuracy
from support.tiny_models import (
    LLAMA3_ROPE,
    ODD,
    ROUND,
    VARIANTS,
    YARN_ROPE,
    edit_json,
    write_model,
)

DEVICE = os.environ.get("ISOBATCH_TEST_DEVICE", "cpu")
TEXTS = accuracy.random_texts(ODD["vocab_size"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_f32_matches_transformers(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    accuracy.assert_f32_matches(isobatch, folder, TEXTS)
    accuracy.assert_greedy_tokens_match(isobatch, folder, TEXTS[1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_errs_no_more_than_transformers(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, ODD if DEVICE == "cpu" else ROUND)
    accuracy.assert_bf16_no_worse_than_transformers(isobatch, folder, TEXTS, DEVICE)


@pytest.mark.parametrize(
    "options",
    [
        dict(beta_fast=8, beta_slow=2, truncate=False),
        dict(attention_factor=0.8),
        dict(mscale=1.0, mscale_all_dim=0.5),
    ],
)
def test_yarn_options_match_transformers(isobatch, tmp_path, options):
    folder = write_model(tmp_path, "qwen2-yarn", rope_parameters=YARN_ROPE | options)
    accuracy.assert_f32_matches(isobatch, folder, TEXTS)


def test_a_wrong_rotary_misses_the_tolerance(isobatch, tmp_path):
    right = write_model(tmp_path / "right", "llama3")
    wrong = shutil.copytree(right, tmp_path / "wrong")
    edit_json(wrong / "config.json", rope_parameters=LLAMA3_ROPE | {"factor": 7.0})
    results = accuracy.score(isobatch, wrong, TEXTS, "--dtype", "f32")
    assert accuracy.worst_error(results, right) > 0.05


def test_a_dropped_bias_misses_the_tolerance(isobatch, tmp_path):
    right = write_model(tmp_path / "right", "qwen2")
    wrong = shutil.copytree(right, tmp_path / "wrong")
    tensors = load_file(right / "model.safetensors")
    tensors["model.layers.1.self_attn.k_proj.bias"].zero_()
    save_file(tensors, wrong / "model.safetensors")
    results = accuracy.score(isobatch, wrong, TEXTS, "--dtype", "f32")
    assert accuracy.worst_error(results, right) > 0.05
