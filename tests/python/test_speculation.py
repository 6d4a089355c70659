"""Speculation through LLM, against speculate="off"."""

import json

import pytest

from isobatch import SamplingParams
from support import made_tokenizers, tiny_models
from support.llms import open_llm

# Both leave so little choice that the text soon repeats.
LOOPING = [
    SamplingParams(max_tokens=90, seed=1, top_logprobs=2, frequency_penalty=0.1, **keys)
    for keys in (
        dict(structured_outputs={"regex": "(abc ){12}END.*"}, stop="END"),
        dict(allowed_token_ids=[70], n=2),
    )
]


def sample(llm):
    return [llm.generate("abc", params)[0].outputs for params in LOOPING]


def test_drafts_are_on_by_default_and_change_nothing(text_model):
    with open_llm(text_model, speculate="off") as plain, open_llm(text_model) as llm:
        assert sample(llm) == sample(plain)
        counts, plain_counts = llm.metrics(), plain.metrics()
    assert 0 == plain_counts["drafted_tokens"] < counts["accepted_tokens"]
    assert counts["generated_tokens"] == plain_counts["generated_tokens"]
    assert counts["steps"] < plain_counts["steps"]


def test_a_draft_model_keeps_its_weights_in_sleep(text_model, llm):
    with open_llm(text_model, draft_model=text_model) as drafted:
        assert drafted.fingerprint == llm.fingerprint
        drafted.sleep(level=2)
        drafted.wake_up()
        drafted.update_weights(text_model)
        assert sample(drafted) == sample(llm)


def test_wrong_settings_are_refused_by_name(text_model, tmp_path):
    with pytest.raises(ValueError, match='speculate is "on"'):
        open_llm(text_model, speculate="on")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"draft_model: .*config\.json"):
        open_llm(text_model, draft_model=tmp_path)

    made_tokenizers.save(
        tiny_models.write_model(tmp_path, "llama3", tiny_models.ROUND, vocab_size=259),
        vocab_size=259,
    )
    path = tmp_path / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    names = [name for name in vocabulary if len(name) == 1]
    vocabulary.update(zip(names, [vocabulary[name] for name in reversed(names)], strict=True))
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="another tokenizer"):
        open_llm(text_model, draft_model=tmp_path)
