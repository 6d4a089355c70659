"""Ids and decoded text equal those of the tokenizers library."""

import time
import unicodedata

import pytest

from support import made_tokenizers as made


def assert_same_ids(isobatch, folder, texts):
    reference = made.load(folder)
    results = isobatch.answer("tokenize", folder, [{"prompt": text} for text in texts])
    for text, result in zip(texts, results, strict=True):
        assert result["token_ids"] == reference.encode(text).ids, ascii(text[:500])


@pytest.mark.parametrize("family", made.FAMILIES)
def test_random_text_gets_the_same_ids(isobatch, tmp_path, family):
    assert_same_ids(isobatch, made.save(tmp_path, family), made.random_texts(1, 4000))


def test_the_real_tokenizer_gives_the_same_ids(isobatch, real_model):
    assert_same_ids(isobatch, real_model, [*made.random_texts(2, 4000), "<|im_start|>a<|im_end|>"])


def test_any_ids_decode_alike_and_unknown_ones_to_nothing(isobatch, tmp_path):
    reference = made.load(made.save(tmp_path))
    runs = [[(i * 37 + j * j * 11) % 1300 for j in range(i % 9)] for i in range(2000)]
    results = isobatch.answer("tokenize", tmp_path, [{"prompt_token_ids": ids} for ids in runs])
    assert [result["text"] for result in results] == reference.decode_batch(runs, False)


def test_merges_may_be_strings_or_pairs(isobatch, tmp_path):
    def join_pairs(file):
        assert isinstance(file["model"]["merges"][0], list)
        file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]

    requests = [{"prompt": text} for text in made.random_texts(3, 200)]
    paired = isobatch.answer("tokenize", made.save(tmp_path), requests)
    assert isobatch.answer("tokenize", made.save(tmp_path, edit=join_pairs), requests) == paired


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["qwen", "neox", "nemotron", "deepseek"])
def test_a_megabyte_of_one_thing_takes_little_time(isobatch, tmp_path, family):
    units = ["fish", "THE", " ", " \n", "7", "你", "\u0307\u0323", "<|"]
    texts = [unit * (2**20 // len(unit.encode())) for unit in units]
    made.save(tmp_path, family)
    start = time.monotonic()
    results = isobatch.answer("tokenize", tmp_path, [{"prompt": text} for text in texts])
    assert time.monotonic() - start < 120  # quadratic time would be hours
    assert results[0]["token_ids"] == made.load(tmp_path).encode(texts[0]).ids


def split_on(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


EVERY_CHARACTER = [chr(code) for code in range(0x32400) if not 0xD800 <= code < 0xE000]


@pytest.mark.heavy
@pytest.mark.parametrize("category", ["Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S", "space"])
def test_every_character_is_in_the_same_class(isobatch, tmp_path, category):
    def keep_only_matches(file):
        pattern = r"\s+" if category == "space" else rf"\p{{{category}}}+"
        file["pre_tokenizer"]["pretokenizers"][0] = split_on(pattern, "Removed") | {"invert": True}

    made.save(tmp_path, edit=keep_only_matches, vocab_size=0)
    assert_same_ids(isobatch, tmp_path, ["".join(EVERY_CHARACTER)])


@pytest.mark.heavy
def test_every_character_is_normalized_alike(isobatch, tmp_path):
    reference = made.load(made.save(tmp_path, "qwen", vocab_size=0)).normalizer
    texts = [
        "".join(f"a\u0345{c}\u0301 {unicodedata.normalize('NFD', c)} " for c in characters)
        for characters in (EVERY_CHARACTER[at : at + 64] for at in range(0, 0x1F800, 64))
    ]
    results = isobatch.answer("tokenize", tmp_path, [{"prompt": text} for text in texts])
    for text, result in zip(texts, results, strict=True):
        assert result["text"] == reference.normalize_str(text)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("normalizer", {"type": "NFKC"}, "normalizer NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, "pre_tokenizer Metaspace"),
        ("pre_tokenizer", None, "only byte-level BPE"),
        ("pre_tokenizer", split_on("a", "Contiguous"), "behavior Contiguous"),
        ("pre_tokenizer", split_on(r"[\p{L}&&[^a]]"), "&&"),
        ("pre_tokenizer", split_on("(a"), "in the pattern (a"),
        ("post_processor", {"type": "RobertaProcessing"}, "post_processor RobertaProcessing"),
        ("decoder", {"type": "WordPiece"}, "decoder WordPiece"),
        ("added_tokens", [{"id": -1, "content": "a"}], "id is not an integer from 0"),
        ("model.type", "Unigram", "model Unigram"),
        ("model.dropout", 0.1, "model.dropout"),
        ("model.end_of_word_suffix", "</w>", "model.end_of_word_suffix"),
        ("model.merges", ["no such"], "model.merges[0] needs a token"),
        ("model.merges", [7], "model.merges[0] is not a pair"),
        ("model.vocab", {}, "model.vocab"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(isobatch, tmp_path, path, value, words):
    def edit(file):
        (file["model"] if "." in path else file)[path.split(".")[-1]] = value

    made.save(tmp_path, edit=edit)
    message = isobatch.run("tokenize", "--model", tmp_path, "--prompt", "a", status=1).stderr
    assert "tokenizer.json" in message
    assert words in message
