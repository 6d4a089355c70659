"""Mamba2 as its authors publish it: pytorch_model.bin, and a tokenizer from elsewhere."""

import json
import shutil

import pytest
import torch

from support import accuracy, made_tokenizers, pytorch_files, tiny_models
from support.mock_hub import MockHub, files_of

MAMBA2 = "state-spaces/mamba2-2.7b"
LENDER = "EleutherAI/gpt-neox-20b"
N_TOKENS = 277
TEXT = "My cat wrote all this CUDA code for a new language model and"
SAMPLING = ["--topp", 0.9, "--temperature", 0.7, "--repetition-penalty", 1.2]
IDS = {"prompt_token_ids": [9, 8, 7], "seed": 1, "max_tokens": 9}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tmp_path_factory.mktemp("reference")


@pytest.fixture(scope="module")
def original(tmp_path_factory, reference):
    folder = tmp_path_factory.mktemp("original")
    return pytorch_files.write_original_mamba2(folder, reference, N_TOKENS)


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    return made_tokenizers.save(tmp_path_factory.mktemp("lender"), "neox", vocab_size=N_TOKENS)


@pytest.fixture
def hub(original, lender, tmp_path, monkeypatch):
    unwanted = {"config.json": b"{}", "model.safetensors": b"x"}
    with MockHub({}) as server:
        server.others = {MAMBA2: files_of(original), LENDER: files_of(lender) | unwanted}
        server.replace_real_hub(monkeypatch, tmp_path / "home")
        yield server


def test_the_command_of_mambas_readme(isobatch, hub, reference, lender):
    command = ["generate", "--model-name", MAMBA2, "--prompt", TEXT, *SAMPLING]
    assert isobatch.run(*command).stdout.endswith("\n")
    fetched = [*["config.json"] * 2, "pytorch_model.bin", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(name for name, _ in hub.downloads) == fetched

    result = json.loads(isobatch.run(*command, "--seed", 3, "--ignore-eos", "--json").stdout)
    tokenizer = made_tokenizers.load(lender)
    prompt, tokens = tokenizer.encode(TEXT).ids, result["token_ids"]
    assert (result["prompt_tokens"], len(tokens)) == (len(prompt), 256)
    assert result["text"] == tokenizer.decode(tokens)
    assert max(tokens) < N_TOKENS
    rows = tiny_models.reference_logprobs(tiny_models.load_reference(reference), prompt + tokens)
    expected = rows[len(prompt) - 1 : -1].gather(1, torch.tensor(tokens)[:, None]).flatten()
    assert (expected - torch.tensor(result["logprobs"])).abs().max() < 1e-3


def test_the_original_format_matches_transformers(isobatch, hub, original, reference):
    results = accuracy.score(isobatch, original, accuracy.random_texts(N_TOKENS))
    assert accuracy.worst_error(results, reference) < 1e-3


def test_shards_are_downloaded(isobatch, hub, original, tmp_path):
    sharded = pytorch_files.shard(shutil.copytree(original, tmp_path / "sharded"))
    hub.others[MAMBA2] = files_of(sharded)
    assert isobatch.answer("generate", MAMBA2, [IDS]) == isobatch.answer("generate", sharded, [IDS])
    assert sorted(name for name, _ in hub.downloads) == sorted(files_of(sharded))


def test_no_pickle_is_downloaded_beside_safetensors(isobatch, hub, reference):
    hub.others[MAMBA2] |= files_of(reference)
    isobatch.answer("generate", MAMBA2, [IDS])
    assert sorted(name for name, _ in hub.downloads) == sorted(files_of(reference))


@pytest.mark.parametrize("weights", [[], ["--random-weights"]])
def test_token_ids_never_wait_for_the_hub(isobatch, hub, original, weights):
    done = isobatch.run("generate", "--model", original, *weights, stdin=json.dumps(IDS))
    assert "running without a tokenizer" in done.stderr
    isobatch.run("bench", "--model", original, *weights, "--prompt-tokens", 2, "--new-tokens", 2)
    assert not hub.authorizations


def test_text_after_token_ids_brings_the_tokenizer(isobatch, hub, original, tmp_path):
    (without,) = isobatch.answer("generate", original, [IDS])
    lines = [json.dumps(IDS) + " " * 100_000, json.dumps({"prompt": TEXT, "max_tokens": 1})]
    (tmp_path / "input").write_text("\n".join(lines))
    done = isobatch.run("generate", "--model", original, "--input", tmp_path / "input")
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["text"]
    assert first | {"text": ""} == without
    assert (second["id"], len(second["token_ids"])) == (1, 1)

    hub.authorizations.clear()
    assert isobatch.answer("generate", original, [IDS]) == [first]
    assert not hub.authorizations


def test_text_without_a_tokenizer_names_the_flag(isobatch, hub, original):
    del hub.others[LENDER]
    for command in ("generate", "tokenize"):
        message = isobatch.run(command, "--model", original, "--prompt", TEXT, status=1).stderr
        assert LENDER in message
        assert "--tokenizer" in message
    requests = [{"prompt": TEXT}, IDS | {"stop": "a"}, IDS]
    *failed, answered = isobatch.answer("generate", original, requests, status=1)
    assert all("--tokenizer" in result["error"] for result in failed)
    assert answered["token_ids"]


def test_a_tokenizer_that_masks_ids_shows_in_the_fingerprint(isobatch, hub, reference, tmp_path):
    smaller = made_tokenizers.save(tmp_path, "neox", vocab_size=260)
    padding_id = made_tokenizers.load(smaller).get_vocab_size()
    request = IDS | {"logit_bias": {str(padding_id): 100}}
    (without,) = isobatch.answer("generate", reference, [request])
    (masked,) = isobatch.answer("generate", reference, [request], "--tokenizer", smaller)
    assert padding_id in without["token_ids"]
    assert max(masked["token_ids"]) < padding_id
    assert masked["fingerprint"] != without["fingerprint"]


def test_the_flag_names_a_folder_or_an_id(isobatch, hub, original, lender, chat_model):
    requests = [{"prompt": TEXT}]
    hub.others["owner/tokenizer"] = files_of(lender)
    expected = made_tokenizers.load(lender).encode(TEXT).ids
    for name in (lender, "owner/tokenizer"):
        for command, model in [("tokenize", original), ("score", chat_model)]:
            (result,) = isobatch.answer(command, model, requests, "--tokenizer", name)
            assert result["token_ids"] == expected
    done = isobatch.run("bench", "--model", original, "--tokenizer", "owner/absent", status=1)
    assert "--tokenizer: owner/absent" in done.stderr


def test_a_model_with_a_tokenizer_of_another_kind_borrows_none(isobatch, hub, original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "tokenizer.model").touch()
    done = isobatch.run("generate", "--model", folder, "--prompt", TEXT, status=1)
    assert "--tokenizer" in done.stderr
    assert not hub.authorizations
