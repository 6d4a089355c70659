import shutil

import pytest
from safetensors.torch import load_file, save_file

from isobatch import LLM
from support import tiny_models
from support.llms import outcome

FAMILIES = {model_type: name for name, (model_type, *_) in tiny_models.VARIANTS.items()}


@pytest.mark.filterwarnings("ignore:running without a tokenizer", "ignore:the override of")
@pytest.mark.parametrize("variant", FAMILIES.values())
def test_a_folder_gives_the_bits_of_a_fresh_load(variant, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Mamba2 would borrow a tokenizer
    old, new = tmp_path / "old", tmp_path / "new"
    tiny_models.write_model(old, variant, max_shard_size="100KB")
    for file in shutil.copytree(old, new).glob("*.safetensors"):
        save_file({name: tensor * 1.25 for name, tensor in load_file(file).items()}, file)
    # GPT-2's context is the shape of a weight.
    change = {"layer_norm_epsilon": 1e-4} if variant == "gpt2" else {"max_position_embeddings": 512}
    options = dict(device="cpu", threads=1, config=change)
    with LLM(old, **options) as llm, LLM(new, **options) as fresh:
        before = outcome(llm)
        with pytest.raises(FileNotFoundError):
            llm.update_weights(str(tmp_path))
        assert outcome(llm) == before
        llm.update_weights(new)
        assert outcome(llm) == outcome(fresh) != before
