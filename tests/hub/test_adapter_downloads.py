"""Adapters and their base models, from a mock hub."""

import json

import pytest

from support import made_tokenizers, tiny_models
from support.adapters import write_adapter
from support.mock_hub import MODEL, MockHub, files_of

ADAPTER = "owner/adapter"
PROMPT = ["--prompt", "Hi", "--max-tokens", "3", "--seed", "0", "--json"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = tiny_models.write_model(tmp_path_factory.mktemp("base"), "llama")
    made_tokenizers.save(base, vocab_size=259)
    adapter = write_adapter(base, tmp_path_factory.mktemp("adapter"))
    tiny_models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=MODEL)
    return base, adapter


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    base, adapter = map(files_of, folders)
    with MockHub(base) as server:
        server.replace_real_hub(monkeypatch, tmp_path)
        server.others[ADAPTER] = adapter
        server.others["owner/both"] = base | adapter
        server.others["owner/with-config"] = adapter | {"config.json": b"{}"}
        yield server


@pytest.mark.parametrize(
    "names", [[MODEL, "--adapter", ADAPTER], [ADAPTER], ["owner/both"], ["owner/with-config"]]
)
def test_an_id_gives_the_results_of_its_folder_and_then_does_offline(isobatch, hub, folders, names):
    expected = isobatch.run("generate", "--model", folders[0], "--adapter", folders[1], *PROMPT)
    for env in ({}, {"HF_HUB_OFFLINE": "1"}):
        done = isobatch.run("generate", "--model", *names, *PROMPT, env=env)
        assert (done.stdout, done.stderr.count("cache does not say")) == (expected.stdout, 0)


def test_a_cached_adapter_does_not_pass_for_the_model_beside_it(isobatch, hub):
    isobatch.run("generate", "--model", MODEL, "--adapter", "owner/both", *PROMPT)
    offline = {"HF_HUB_OFFLINE": "1"}
    done = isobatch.run("generate", "--model", "owner/both", *PROMPT, env=offline, status=1)
    assert "model.safetensors was not downloaded" in done.stderr


def test_tokenizing_downloads_no_weights(isobatch, hub, folders):
    expected = isobatch.run("tokenize", "--model", folders[0], "--prompt", "Hi").stdout
    assert isobatch.run("tokenize", "--model", ADAPTER, "--prompt", "Hi").stdout == expected
    assert [name for name, _ in hub.downloads if "safetensors" in name] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [(dict(use_dora=True), "use_dora is not"), (dict(revision="gone"), "no such revision")],
)
def test_a_refusal_comes_before_the_base_does(isobatch, hub, change, words):
    files = hub.others[ADAPTER]
    settings = json.loads(files["adapter_config.json"]) | change
    files["adapter_config.json"] = json.dumps(settings).encode()
    assert words in isobatch.run("generate", "--model", ADAPTER, *PROMPT, status=1).stderr
    assert ("model.safetensors", 0) not in hub.downloads
