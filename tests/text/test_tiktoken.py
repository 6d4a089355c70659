"""With Moonlight's tiktoken.model, ids and decoded text equal those of the tiktoken library."""

import itertools
import json
import random
import time

import pytest

from support import made_tiktoken as made
from support import made_tokenizers


def tokenize(isobatch, folder, texts):
    results = isobatch.answer("tokenize", folder, [{"prompt": text} for text in texts])
    return [result["token_ids"] for result in results]


def assert_same_ids(isobatch, folder, reference, texts):
    for text, ids in zip(texts, tokenize(isobatch, folder, texts), strict=True):
        assert ids == reference.encode(text, allowed_special="all"), ascii(text[:500])


def test_random_text_gets_the_same_ids(isobatch, tmp_path):
    reference = made.save(tmp_path)
    reserved = f"a<|reserved_token_{len(made.common_tokens()) + 1}|>[UNK]<|reserved_token_5|>"
    texts = [*made_tokenizers.random_texts(1, 3000), reserved, "fishes" * 20, "fishes" * 21]
    assert_same_ids(isobatch, tmp_path, reference, texts)


def cut_as_moonshot_does(text):
    """Every 400,000 characters, and every 25,000 within a run of spaces or of other characters."""
    for start in range(0, len(text), 400_000):
        part, cuts, at = text[start : start + 400_000], [0], 0
        for _, run in itertools.groupby(part, str.isspace):
            length = len(list(run))
            cuts += range(at + 25_000, at + length, 25_000)
            at += length
        yield from (part[a:b] for a, b in itertools.pairwise([*cuts, len(part)]))


def test_long_texts_and_runs_are_cut(isobatch, tmp_path):
    reference = made.save(tmp_path, [*made.BYTES, b"12", b"123", b"ab", b"  "])
    texts = ["é " + "123" * 17_000, "é ab" * 99_999 + "   ab", "\x1c" + " " * 25_002]
    for text, ids in zip(texts, tokenize(isobatch, tmp_path, texts), strict=True):
        assert ids == [id_ for part in cut_as_moonshot_does(text) for id_ in reference.encode(part)]
        assert ids != reference.encode(text)


def probe_characters(isobatch, folder, characters):
    """Any byte merges with a neighbouring letter or mark, so every cut shows in the ids."""
    neighbours = [b"a", b"A", b"!", b"1", b" ", b"\xe4", b"\xa0"]
    pairs = {pair for a in made.BYTES for b in neighbours for pair in (a + b, b + a)}
    reference = made.save(folder, [*sorted(pairs), *made.BYTES])
    probes = [f"a{c}\nA{c}\n{c}A\n{c}a\n!{c}\n1{c}\n你{c}\n{c}你\n{c} \n" for c in characters]
    texts = ["".join(probes[at : at + 64]) for at in range(0, len(probes), 64)]
    assert_same_ids(isobatch, folder, reference, texts)


def test_han_is_a_script_without_its_punctuation(isobatch, tmp_path):
    probe_characters(isobatch, tmp_path, "世、。々〆〇〡⺀㊀ひカー한\U00016ff0\U00020000\U00031350")


@pytest.mark.heavy
def test_every_character_is_split_alike(isobatch, tmp_path):
    codes = [*range(0xD800), *range(0xE000, 0x33500), *range(0xE0000, 0xE0200)]
    probe_characters(isobatch, tmp_path, map(chr, codes))


@pytest.mark.heavy
def test_a_megabyte_of_one_thing_takes_little_time(isobatch, tmp_path):
    units = ["fish", "THE", " ", " \n", "7", "你", "\u0307\u0323", "<|"]
    texts = [unit * (2**20 // len(unit.encode())) for unit in units]
    reference = made.save(tmp_path)
    start = time.monotonic()
    results = tokenize(isobatch, tmp_path, texts)
    assert time.monotonic() - start < 120  # quadratic time would be hours
    assert reference.decode_batch(results) == texts


def test_any_ids_decode_alike(isobatch, tmp_path):
    reference = made.save(tmp_path)
    rng = random.Random(0)
    runs = [[rng.randrange(reference.n_vocab) for _ in range(i % 9)] for i in range(1000)]
    results = isobatch.answer("tokenize", tmp_path, [{"prompt_token_ids": ids} for ids in runs])
    assert [result["text"] for result in results] == [reference.decode(ids) for ids in runs]


def test_a_user_cannot_type_a_special_token(isobatch, tmp_path):
    reference = made.save(tmp_path)
    typed = f"a<|end|><think><|reserved_token_{reference.n_vocab - 2}|>"
    request = {"messages": [{"role": "user", "content": typed}]}
    [result] = isobatch.answer("tokenize", tmp_path, [request])
    assert result["token_ids"] == [
        *reference.encode("<|start|>", allowed_special="all"),
        *reference.encode(typed, allowed_special={"<think>"}, disallowed_special=()),
        *reference.encode("<|end|>", allowed_special="all"),
    ]


def test_tokenizer_json_wins(isobatch, tmp_path):
    made.save(tmp_path)
    reference = made_tokenizers.load(made_tokenizers.save(tmp_path, vocab_size=259))
    assert tokenize(isobatch, tmp_path, ["the fish"]) == [reference.encode("the fish").ids]


def test_line_ends_blanks_and_order_do_not_matter(isobatch, tmp_path):
    reference = made.save(tmp_path)
    lines = (tmp_path / "tiktoken.model").read_text().replace(" ", " \t").splitlines()
    (tmp_path / "tiktoken.model").write_text("\ufeff\n" + " \r\n\r\n".join(reversed(lines)))
    assert_same_ids(isobatch, tmp_path, reference, made_tokenizers.random_texts(2, 100))


def refusal(isobatch, folder):
    return isobatch.run("tokenize", "--model", folder, "--prompt", "a", status=1).stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("YWI= 256\n", "YWI=\n", "line 257: not a token in base64, a space and a rank"),
        ("YWI= 256", "YWI 256", "line 257: not a token"),
        ("YWI= 256", "Y*I= 256", "line 257: not a token"),
        ("YWI= 256", "YWI=256", "line 257: not a token"),
        ("YWI= 256", "YWI= -1", "line 257: not a token"),
        ("YWI= 256", "YWI= 256 1", "line 257: not a token"),
        ("YWI= 256", "YWI= 99999999999999999999", "line 257: not a token"),
        ("YWI= 256", "YWFh" * 2000 + " 256", "line 257: not a token"),
        ("YWI= 256", "YWI= 25", "line 257: rank 25 comes a second time"),
        ("YWI= 256", "YQ== 256", "line 257: the token of rank 97 comes a second time"),
        ("YWI= 256", "YWI=\0 256", "NUL byte"),
        ("YWI= 256\n", "", "line 259: rank 259, but the file has only 259 tokens"),
        ("YQ== 97", "YWFh 97", "none of its 260 tokens is the byte 97"),
        ("YmM= 257\nY2Q= 258\nZGU= 259\n", "", "after tiktoken.model's 257 tokens"),
        ("AA== 0", "version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
    ids=lambda value: value[:30],
)
def test_a_damaged_file_is_refused(isobatch, tmp_path, old, new, words):
    made.save(tmp_path, [*made.BYTES, b"ab", b"bc", b"cd", b"de"])
    path = tmp_path / "tiktoken.model"
    path.write_text(path.read_text().replace(old, new))
    message = refusal(isobatch, tmp_path)
    assert "tiktoken.model" in message
    assert words in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokenizer_class": "QWenTokenizer"}, "holds no split pattern"),
        ({"added_tokens_decoder": None}, "added_tokens_decoder is missing"),
        ({"added_tokens_decoder": {"255": {"content": "a"}}}, "added token 255 is not among"),
        ({"added_tokens_decoder": {"256x": {"content": "a"}}}, "added token 256x is not among"),
        ({"added_tokens_decoder": {"256": {"content": ""}}}, "added token 256 has no content"),
        (None, "tiktoken.model needs"),
    ],
)
def test_a_wrong_config_is_refused(isobatch, tmp_path, change, words):
    made.save(tmp_path, made.BYTES)
    path = tmp_path / "tokenizer_config.json"
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    message = refusal(isobatch, tmp_path)
    assert "tokenizer_config.json" in message
    assert words in message
