import pytest
import torch

from support import made_tokenizers, tiny_models
from support.llms import open_llm


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """A tiny random model that any device runs, with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("text_model")
    tiny_models.write_model(folder, "llama3", tiny_models.ROUND, vocab_size=259, eos_token_id=257)
    return made_tokenizers.save(folder, template=made_tokenizers.TEMPLATE, vocab_size=259)


@pytest.fixture(scope="session")
def llm(text_model):
    with open_llm(text_model) as opened:
        yield opened


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a variant, written once."""
    root = tmp_path_factory.mktemp("families")

    def folder_of(variant):
        if not (root / variant).exists():
            tiny_models.write_model(root / variant, variant, tiny_models.ROUND)
        return root / variant

    return folder_of
