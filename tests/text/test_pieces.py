"""SentencePiece-style BPE gives the ids and the text of tokenizers and transformers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from support import made_pieces as made
from support import made_tokenizers, tiny_models
from support.published import PUBLISHED


def tokenize(isobatch, folder, texts):
    results = isobatch.answer("tokenize", folder, [{"prompt": text} for text in texts])
    return [(result["token_ids"], result["text"]) for result in results]


def assert_as_transformers(isobatch, folder, texts):
    reference = AutoTokenizer.from_pretrained(folder)
    for text, got in zip(texts, tokenize(isobatch, folder, texts), strict=True):
        ids = reference.encode(text)
        assert got == (ids, reference.decode(ids)), ascii(text)


@pytest.mark.parametrize("layout", made.LAYOUTS)
@pytest.mark.parametrize("adds_bos", [True, False])
def test_random_text_gets_the_same_ids_and_comes_back_alike(isobatch, tmp_path, layout, adds_bos):
    edit = None if adds_bos else lambda file: file.pop("post_processor")
    reference = made_tokenizers.load(made.save(tmp_path, layout, edit))
    texts = made.random_texts(1, 1000)
    for text, got in zip(texts, tokenize(isobatch, tmp_path, texts), strict=True):
        ids = reference.encode(text).ids
        assert got == (ids, reference.decode(ids, False)), ascii(text)


@pytest.mark.parametrize(
    ("model_type", "layout", "settings"),
    [
        ("llama", "llama2", {}),
        ("llama", "llama2", {"legacy": True}),
        ("llama", "mistral", {"legacy": True, "add_prefix_space": False}),
        ("mistral", "llama2", {"legacy": False}),
        ("phi3", "llama2", {"add_prefix_space": False}),
        ("gemma2", "gemma", {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>"}),
    ],
)
def test_a_class_decides_as_in_transformers(isobatch, tmp_path, model_type, layout, settings):
    def drop_added(file):
        del file["added_tokens"][len(made.SPECIAL) :]

    made.save(tmp_path, layout, drop_added, **{"tokenizer_class": "LlamaTokenizer"} | settings)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_as_transformers(isobatch, tmp_path, made.random_texts(2, 300))


@pytest.mark.parametrize("name", ["Llama-2-7B", "Mistral-7B-v0.2", "Phi-3.5-mini"])
def test_a_published_tokenizer_gives_transformers_ids(isobatch, name):
    if not (PUBLISHED / name).is_dir():
        pytest.skip("the published files are absent")
    texts = [*made.random_texts(3, 1000), "<|user|>\n Hi<|end|>\n<|assistant|>"]
    assert_as_transformers(isobatch, PUBLISHED / name, texts)


def test_a_completion_keeps_its_first_space_and_joins_its_bytes(isobatch, tmp_path):
    reference = made_tokenizers.load(made.save(tmp_path, "llama2"))
    tiny_models.write_model(tmp_path, "llama3", vocab_size=reference.get_vocab_size())
    space, euro = reference.token_to_id(made.MARK), [3 + byte for byte in "\u20ac".encode()]
    rng = random.Random(0)
    # Each draws from few tokens, so that some come out as whole characters.
    settings = {"allowed_token_ids": [space, *euro], "max_tokens": 30, "temperature": 100}
    requests = [{"prompt": "a", "seed": rng.randrange(10**6)} | settings for _ in range(20)]
    results = isobatch.answer("generate", tmp_path, requests)
    for result in results:
        data = bytes(32 if token == space else token - 3 for token in result["token_ids"])
        assert result["text"] == data.decode(errors="replace")
    assert any(result["text"].startswith(" ") for result in results)
    assert any("\u20ac" in result["text"] for result in results)


@pytest.mark.parametrize("layout", made.LAYOUTS)
def test_a_completion_to_score_gains_no_space(isobatch, tmp_path, layout):
    made.save(tmp_path, layout, lambda file: file.pop("post_processor"))
    endings = [", e", " e", "  e", "\n", "\u20ac", ""]
    requests = [{"prompt": "a", "completion": ending} for ending in endings]
    results = isobatch.answer("tokenize", tmp_path, requests)
    assert [result["text"] for result in results] == ["a" + ending for ending in endings]


def test_a_special_token_in_a_message_stays_text(isobatch, tmp_path):
    template = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"

    def normalize_all(file):
        for token in file["added_tokens"]:
            token["normalized"] = True

    made.save(tmp_path, "gemma", normalize_all, chat_template=template)
    chat = {"messages": [{"role": "user", "content": "a b </s> c"}]}
    (result,) = isobatch.answer("tokenize", tmp_path, [chat])
    assert result["text"] == "<s>a b </s> c</s>"
    assert [token for token in result["token_ids"] if token < 3] == [1, 2]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda file: file["model"]["vocab"].pop("<0xE4>"), "needs the token <0xE4>"),
        (lambda file: file.update(pre_tokenizer={"type": "Digits"}), "pre_tokenizer Digits"),
        (lambda file: file.update(decoder={"type": "Metaspace"}), "decoder Metaspace"),
        (
            lambda file: file.update(normalizer=made.REPLACE | {"content": "_"}),
            "normalizer Replace",
        ),
        (lambda file: file["pre_tokenizer"].update(replacement="_"), "must be U+2581"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(isobatch, tmp_path, edit, words):
    def edit_a_copy(file):
        file |= json.loads(json.dumps(file))
        edit(file)

    made.save(tmp_path, "mistral", edit_a_copy)
    assert words in isobatch.run("tokenize", "--model", tmp_path, "--prompt", "a", status=1).stderr
