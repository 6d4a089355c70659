"""LLM takes a GGUF file as it takes a folder."""

import pytest

from isobatch import SamplingParams
from support import made_gguf
from support.adapters import write_adapter
from support.llms import open_llm

MESSAGES = [{"role": "user", "content": "It's 12 fishes"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


def test_it_chats_as_the_folder_does(gguf_model, tmp_path):
    folder, metadata, tensors = gguf_model
    path = made_gguf.write(tmp_path / "a.gguf", metadata | {"general.sampling.top_k": 7}, tensors)
    with open_llm(path, dtype="f32") as ours, open_llm(folder, dtype="f32") as theirs:
        (answer,), (expected,) = (llm.chat(MESSAGES, GREEDY) for llm in (ours, theirs))
        assert answer.prompt_token_ids == expected.prompt_token_ids
        assert answer.outputs[0].text == expected.outputs[0].text
        assert ours.get_default_sampling_params().top_k == 7
        with pytest.raises(NotImplementedError, match="an update takes a folder"):
            theirs.update_weights(path)


def test_a_script_for_vllm(gguf_model, tmp_path):
    folder, *contents = gguf_model
    path = made_gguf.write(tmp_path / "a.gguf", *contents)
    with open_llm(path, tokenizer=folder, quantization="gguf", load_format="gguf") as llm:
        assert llm.get_tokenizer()("12 fishes").input_ids == llm.tokenize("12 fishes")
    with open_llm(path) as llm, pytest.raises(NotImplementedError, match="name the original model"):
        llm.get_tokenizer()


def test_an_adapter_meets_the_rows_in_their_own_order(gguf_model, tmp_path):
    folder, *contents = gguf_model
    write_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "k_proj"])
    scores = []
    for model in (folder, made_gguf.write(tmp_path / "a.gguf", *contents)):
        with open_llm(model, dtype="f32", adapter=tmp_path / "adapter") as llm:
            scores.append(llm.score([list(range(3, 60))])[0].logprobs[1:])
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
