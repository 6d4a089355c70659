"""Small random models of every family against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import accuracy, choices
from support.device import DEVICE
from support.tiny_models import (
    LLAMA3_ROPE,
    ODD,
    ROUND,
    VARIANTS,
    YARN_ROPE,
    edit_json,
    load_reference,
    write_model,
)

TEXTS = accuracy.random_texts(ODD["vocab_size"])
CHOOSING = ("qwen3-moe", "qwen3-moe-mixed", "deepseek-v3", "moonlight", "ouro-gated")
CHOOSING += (
    "gemma4-moe",
    "mixtral",
    "granite-hybrid",
    "gpt-oss",
    "glm4-moe",
    "glm4-moe-lite",
    "nemotron-3",
    "qwen3.5-moe",
    "qwen3-next",
    "lfm2-moe",
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_f32_matches_transformers(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    accuracy.assert_f32_matches(isobatch, folder, TEXTS)
    accuracy.assert_greedy_tokens_match(isobatch, folder, TEXTS[1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_errs_no_more_than_transformers(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, ODD if DEVICE == "cpu" else ROUND)
    if variant in CHOOSING:
        accuracy.assert_bf16_no_worse_under_the_same_choices(isobatch, folder, TEXTS, DEVICE)
    else:
        accuracy.assert_bf16_no_worse_than_transformers(isobatch, folder, TEXTS, DEVICE)


def test_other_choices_do_not_excuse_one_wrong_token(isobatch, tmp_path):
    folder = write_model(tmp_path, "qwen3-moe")
    results = accuracy.score(isobatch, folder, TEXTS[1:2], "--dtype", "bf16", "--device", "cpu")
    results[0]["logprobs"][20] -= 0.3
    ours, theirs = choices.errors_under_the_same_choices(accuracy.Comparison(results), folder)
    assert (ours > theirs.max()).nonzero().tolist() == [[19]]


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


def test_swapped_experts_miss_the_tolerance(isobatch, tmp_path):
    right = write_model(tmp_path / "right", "deepseek-v3")
    wrong = shutil.copytree(right, tmp_path / "wrong")
    tensors = load_file(right / "model.safetensors")
    first, second = (f"model.layers.1.mlp.experts.{i}.down_proj.weight" for i in (2, 3))
    tensors[first], tensors[second] = tensors[second], tensors[first]
    save_file(tensors, wrong / "model.safetensors")
    results = accuracy.score(isobatch, wrong, TEXTS, "--dtype", "f32")
    assert accuracy.worst_error(results, right) > 0.05


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--passes", 1], dict(total_ut_steps=1)),
        (["--passes", 5], dict(total_ut_steps=5)),
        (["--config", "early_exit_step=1"], dict(early_exit_step=1)),
    ],
)
def test_ouro_runs_the_passes_asked_for(isobatch, tmp_path, flags, keys):
    folder = write_model(tmp_path, "ouro-gated")
    results = accuracy.score(isobatch, folder, TEXTS[:2], "--dtype", "f32", *flags)
    assert accuracy.worst_error(results, folder) > 0.05
    edit_json(folder / "config.json", **keys)
    assert accuracy.worst_error(results, folder) < 1e-3


def test_the_gated_ouro_leaves_at_every_pass(tmp_path):
    model = load_reference(write_model(tmp_path, "ouro-gated"))
    exits = model.choose_exits(model.run_passes(torch.tensor(TEXTS[2:])))
    assert exits[0].bincount(minlength=3).min() >= 10
