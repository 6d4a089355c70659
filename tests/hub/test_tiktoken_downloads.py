"""A repository's tiktoken.model is downloaded where it has no tokenizer.json."""

import json

import pytest

from support import made_tiktoken, made_tokenizers
from support.mock_hub import MODEL, MockHub, files_of


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize("flag", ["--model", "--tokenizer"])
def test_only_the_vocabulary_in_use_is_fetched(isobatch, tmp_path, monkeypatch, flag, has_json):
    folder = tmp_path / "model"
    folder.mkdir()
    expected = made_tiktoken.save(folder, [*made_tiktoken.BYTES, b"fish"]).encode("fish!")
    if has_json:
        made_tokenizers.save(folder, vocab_size=259)
        expected = made_tokenizers.load(folder).encode("fish!").ids
    files = files_of(folder) | {"config.json": b"{}"}

    names = ["--model", MODEL] if flag == "--model" else ["--model", folder, "--tokenizer", MODEL]
    with MockHub(files) as hub:
        hub.replace_real_hub(monkeypatch, tmp_path)
        done = isobatch.run("tokenize", *names, "--prompt", "fish!", "--json")
    assert json.loads(done.stdout)["token_ids"] == expected
    assert any(tmp_path.glob("hub/*/snapshots/*/tiktoken.model")) != has_json
