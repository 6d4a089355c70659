"""What a model's folder says reaches the Python package too."""

import json

import pytest
import torch

from isobatch import LLM, SamplingParams
from support import made_pieces, made_tokenizers, tiny_models
from support.llms import open_llm
from support.mock_hub import MODEL, MockHub


def test_generate_padded_goes_past_the_tokenizers_end_token(tmp_path):
    made_tokenizers.save(tiny_models.write_model(tmp_path, "llama3"), vocab_size=331)
    ids = torch.tensor([[20, 21, 22]])
    expected = tiny_models.load_reference(tmp_path).generate(ids, max_new_tokens=5)
    first = expected[0, 3].item()
    end = made_tokenizers.load(tmp_path).id_to_token(first)
    tiny_models.edit_json(tmp_path / "tokenizer_config.json", eos_token=end)
    llm = open_llm(tmp_path, dtype="f32", device="cpu")
    (result,) = llm.generate(ids.tolist(), SamplingParams(temperature=0))
    assert list(result.token_ids) == [first]
    assert llm.generate_padded(ids, max_new_tokens=5).tolist() == expected.tolist()


def test_an_unsupported_model_is_refused_before_its_weights_come(tmp_path, monkeypatch):
    config = json.dumps({"model_type": "gemma", "quantization_config": {}}).encode()
    with MockHub({"config.json": config, "model.safetensors": b"x"}) as hub:
        hub.replace_real_hub(monkeypatch, tmp_path)
        with pytest.raises(NotImplementedError, match='model_type "gemma"'):
            LLM(MODEL)
    assert hub.downloads == [("config.json", 0)]


def test_generate_padded_follows_the_llms_options(tmp_path):
    tiny_models.write_model(tmp_path, "llama3")
    path, ids = tmp_path / "generation_config.json", [[20, 21, 22]]
    path.write_text("{}")
    (free,) = open_llm(tmp_path).generate_padded(ids, max_new_tokens=5)
    ending = open_llm(tmp_path, config={"eos_token_id": free[3]})
    assert ending.generate_padded(ids, max_new_tokens=5) == [free[:4]]

    path.write_text(json.dumps({"repetition_penalty": 0.001, "top_h": 0.5, "seed": 1}))
    plain = open_llm(tmp_path, generation_config="none")
    assert plain.generate_padded(ids, max_new_tokens=5) == [free]
    opinionated = open_llm(tmp_path)
    with pytest.raises(NotImplementedError, match="top_h, which the model sets"):
        opinionated.generate_padded(ids)
    options = dict(top_h=None, repetition_penalty=None, do_sample=True, temperature=100.0)
    first, second = (opinionated.generate_padded(ids, **options) for _ in range(2))
    assert first != second


@pytest.fixture(scope="module")
def llm_of_pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    tiny_models.write_model(folder, "llama3", tiny_models.ROUND, num_hidden_layers=1)
    with open_llm(made_pieces.save(folder, "llama2")) as opened:
        yield opened


def test_a_completion_to_score_gains_no_space(llm_of_pieces):
    (scored,) = llm_of_pieces.score(["a"], [", e"])
    assert llm_of_pieces.detokenize(scored.token_ids, skip_special_tokens=True) == "a, e"


def test_a_decoded_token_keeps_its_space(llm_of_pieces):
    vocabulary = made_pieces.describe("llama2")["model"]["vocab"]
    for piece, text in [(made_pieces.MARK, " "), ("<0xE4>", "\ufffd")]:
        token = vocabulary[piece]
        params = SamplingParams(allowed_token_ids=[token], max_tokens=1, logprobs=0)
        (result,) = llm_of_pieces.generate("a", params)
        assert result.logprobs[0][token].decoded_token == result.text == text


def test_generate_padded_ends_at_the_end_token_of_a_text_config(tmp_path):
    tiny_models.write_model(tmp_path, "gemma3", tiny_models.ROUND, wrapped=True)
    (tmp_path / "generation_config.json").unlink()
    ids = [[20, 21, 22]]
    (free,) = open_llm(tmp_path).generate_padded(ids, max_new_tokens=5)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    tiny_models.edit_json(tmp_path / "config.json", text_config=text | {"eos_token_id": free[3]})
    assert open_llm(tmp_path).generate_padded(ids, max_new_tokens=5) == [free[:4]]
