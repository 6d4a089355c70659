"""A model's files together mean what they mean to transformers."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import made_tokenizers
from support.tiny_models import (
    YARN_ROPE,
    edit_json,
    load_reference,
    reference_logprobs,
    write_model,
)

PROMPT = list(range(20, 60))
CPU = ("--device", "cpu", "--dtype", "f32")
VARIANTS = ["llama", "qwen2", "qwen3", "qwen3-moe"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), name) for name in VARIANTS}


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models["llama"], tmp_path / "model")


def vary_config(folder, rng):
    config = json.loads((folder / "config.json").read_text())
    name = config["architectures"][0]
    config["architectures"] = rng.choice([[name], [f"FSDP{name}"], None])
    if rng.random() < 0.5:
        rope = YARN_ROPE | rng.choice([{}, {"attn_factor": 0.87}, {"attention_factor": 0.87}])
        del config["rope_parameters"]
        config[rng.choice(["rope_parameters", "rope_scaling"])] = rope
    config["use_sliding_window"] = rng.random() < 0.7
    if config["model_type"] != "llama":
        config["sliding_window"] = rng.choice([None, 8, 8, 1024])
        config["max_window_layers"] = rng.choice([1, 2, 28])
        if rng.random() < 0.7:
            config.pop("layer_types", None)
    if rng.random() < 0.4:
        tensors = load_file(folder / "model.safetensors")
        other = {name: tensor.flip(0) for name, tensor in tensors.items()}
        save_file(other, folder / "other.safetensors", metadata={"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(other, "other.safetensors")}
        edit_json(folder / "other.safetensors.index.json", **index)
        config["transformers_weights"] = "other.safetensors" + rng.choice(["", ".index.json"])
    (folder / "config.json").write_text(json.dumps(config))


def vary_generation(folder, rng):
    """Greedy, as transformers and isobatch differ in what they do when a file does not say."""
    settings = dict(do_sample=False, max_new_tokens=rng.randrange(2, 9))
    settings |= rng.choice([{}, {"repetition_penalty": 1.7}])
    settings |= rng.choice([{}, {"eos_token_id": rng.sample(range(331), 60)}])
    if rng.random() < 0.5:
        (folder / "generation_config.json").unlink()
        edit_json(folder / "config.json", **settings)
    else:
        (folder / "generation_config.json").write_text(json.dumps(settings))


def slides(config):
    if getattr(config, "sliding_window", None) != 8:
        return False
    return config.model_type == "qwen3_moe" or "sliding_attention" in config.layer_types


@pytest.mark.parametrize("seed", range(40))
def test_seeded_variations_of_the_files(isobatch, models, tmp_path, seed):
    rng = random.Random(seed)
    folder = shutil.copytree(models[rng.choice(VARIANTS)], tmp_path / "model")
    vary_config(folder, rng)
    vary_generation(folder, rng)
    reference = load_reference(folder)
    request = {"prompt_token_ids": PROMPT}
    if slides(reference.config):
        done = isobatch.run(
            "score", "--model", folder, "--input", "-", stdin=json.dumps(request), status=1
        )
        assert "sliding_window is not supported" in done.stderr
        return
    (scored,) = isobatch.answer("score", folder, [request], *CPU)
    expected = reference_logprobs(reference, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert scored["logprobs"][-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)
    (generated,) = isobatch.answer("generate", folder, [request], *CPU)
    ids = torch.tensor([PROMPT])
    tokens = reference.generate(ids, attention_mask=torch.ones_like(ids))[0].tolist()
    assert PROMPT + generated["token_ids"] == tokens


def generate(isobatch, folder, status=0, **request):
    request = json.dumps({"prompt_token_ids": [5], "max_tokens": 3} | request)
    return isobatch.run(
        "generate", "--model", folder, "--input", "-", *CPU, stdin=request, status=status
    )


def test_the_tokenizers_end_token_ends_a_completion_too(isobatch, folder):
    made_tokenizers.save(folder, vocab_size=259)
    edit_json(folder / "generation_config.json", eos_token_id=7)
    end = made_tokenizers.SPECIAL.index("<|end|>")
    for token, ignore, n_tokens in [(7, False, 1), (end, False, 1), (end, True, 3), (1, False, 3)]:
        done = generate(isobatch, folder, logit_bias={token: 100}, ignore_eos=ignore)
        assert json.loads(done.stdout)["token_ids"] == [token] * n_tokens


def test_a_token_that_mamba2_would_take_for_padding_is_named(isobatch, tmp_path):
    made_tokenizers.save(write_model(tmp_path, "mamba2"), vocab_size=259)
    assert "never generates" not in generate(isobatch, tmp_path).stderr
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={259: {"content": "<a>"}})
    assert "ids from 259 on are not in tokenizer.json" in generate(isobatch, tmp_path).stderr
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    added.append(added[0] | dict(id=259, content="<a>", special=False))
    edit_json(tmp_path / "tokenizer.json", added_tokens=added)
    done = generate(isobatch, tmp_path, logit_bias={259: 50, 260: 100})
    assert json.loads(done.stdout)["text"] == "<a>" * 3
    assert "never generates" not in done.stderr


def test_one_notice_names_the_settings_that_are_not_applied(isobatch, folder):
    path = folder / "generation_config.json"
    edit_json(path, num_beams=1, suppress_tokens=[], typical_p=1.0, max_length=1024)
    assert "not applied" not in generate(isobatch, folder).stderr
    settings = dict(
        bad_words_ids=[[1]],
        forced_eos_token_id=0,
        no_repeat_ngram_size=2,
        num_beams=4,
        stop_strings="a",
        suppress_tokens=[1],
        max_length=9,
    )
    edit_json(path, **settings)
    assert f"are not applied: {', '.join(settings)}\n" in generate(isobatch, folder).stderr


def test_the_commands_say_once_which_defaults_they_took(isobatch, folder):
    def notices(command, *flags):
        request = '{"prompt_token_ids": [5, 6]}\n' * 2
        done = isobatch.run(command, "--model", folder, "--input", "-", *flags, stdin=request)
        return [
            line.partition(" from ")[2] for line in done.stderr.split("\n") if "defaults" in line
        ]

    assert notices("generate") == []
    edit_json(folder / "generation_config.json", temperature=0.7, top_k=20, top_p=0.8)
    assert notices("generate", "--top-k", 5) == [
        "generation_config.json: temperature 0.7, top_p 0.8"
    ]
    assert notices("score") == []
    assert len(notices("score", "--logprobs-mode", "processed")) == 1


def test_generation_config_none_takes_only_the_end_tokens(isobatch, folder):
    def tokens(*flags, **settings):
        request = {"prompt_token_ids": [5], "max_tokens": 9, "seed": 1} | settings
        return isobatch.answer("generate", folder, [request], *CPU, *flags)[0]["token_ids"]

    sampled = tokens()
    edit_json(folder / "generation_config.json", do_sample=False, eos_token_id=7)
    assert tokens("--generation-config", "none") == sampled != tokens()
    assert tokens("--generation-config", "none", logit_bias={7: 100}) == [7]
