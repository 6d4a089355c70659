"""Of a multimodal model, only the shards that hold some of its text part are downloaded."""

import json

from support import tiny_models
from support.mock_hub import MockHub, files_of

NAME = "someone/multimodal"
IDS = {"prompt_token_ids": [9, 8, 7], "seed": 1, "max_tokens": 9}


def test_shards_of_only_vision_stay_on_the_hub(isobatch, tmp_path, monkeypatch):
    folder = tiny_models.write_model(
        tmp_path / "model", "gemma3", max_shard_size="4KB", wrapped=True
    )
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shards.items() if "language_model" in name}
    assert needed < set(shards.values())
    with MockHub({}) as hub:
        hub.others = {NAME: files_of(folder)}
        hub.replace_real_hub(monkeypatch, tmp_path / "home")
        expected = isobatch.answer("generate", folder, [IDS])
        assert isobatch.answer("generate", NAME, [IDS]) == expected
        assert {name for name, _ in hub.downloads if name.endswith(".safetensors")} == needed
        offline = {"HF_HUB_OFFLINE": "1"}
        assert isobatch.answer("generate", NAME, [IDS], env=offline) == expected
