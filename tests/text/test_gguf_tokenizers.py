"""The tokenizers that GGUF files hold, against the tokenizers library and llama.cpp's own cases."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from support import llama_cpp, made_gguf, made_pieces, made_tokenizers
from support.made_tokenizers import FAMILIES, LEAD, LOWER, SPACES, UPPER, splits
from support.published import PUBLISHED

ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# name: (family, a pre-tokenizer in place of its own)
NAMES = {
    "llama-bpe": ("llama3", None),
    "smollm": ("smollm2", None),
    "qwen2": ("qwen", None),
    "gpt-2": ("gpt2", None),
    "olmo": ("neox", None),
    "tekken": ("nemotron", None),
    "dbrx": ("gpt2", FAMILIES["llama3"]["pre"]),
    "qwen35": (
        "qwen",
        splits(
            rf"{ENDING}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{SPACES}"
        ),
    ),
    "gpt-4o": (
        "gpt2",
        splits(
            rf"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?|\p{{N}}{{1,3}}"
            rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{SPACES}"
        ),
    ),
}


def encode(isobatch, path, texts):
    results = isobatch.answer("tokenize", path, [{"prompt": text} for text in texts])
    return [result["token_ids"] for result in results]


def assert_same_ids(isobatch, path, reference, texts):
    texts = [text for text in texts if text]
    for text, ids in zip(texts, encode(isobatch, path, texts), strict=True):
        assert ids == reference.encode(text).ids, text


@pytest.mark.parametrize("name", NAMES)
def test_a_name_gives_its_models_ids(isobatch, tmp_path, name, monkeypatch):
    family, own = NAMES[name]
    if own:
        monkeypatch.setitem(FAMILIES, name, FAMILIES[family] | {"pre": own})
    file = made_tokenizers.train(name if own else family)
    metadata = made_gguf.describe_tokenizer(json.loads(file), name, bos_token_id=0)
    if name == "tekken":  # the file overrules the name
        metadata["tokenizer.ggml.add_bos_token"] = False
    path = made_gguf.write(tmp_path / "a.gguf", metadata)
    texts = [*made_tokenizers.random_texts(1, 300), "[PAD1201] [PAD1202]"]
    assert_same_ids(isobatch, path, Tokenizer.from_str(file), texts)


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ("llama2", {}),
        ("gemma", {"add_space_prefix": False}),
        ("gemma", {"model": "gemma4"}),
        ("mistral", {"metaspace.prepend_scheme": "first"}),
    ],
)
def test_pieces(isobatch, tmp_path, layout, keys):
    file = made_pieces.describe(layout)
    del file["added_tokens"][3:]  # a file cannot hold their flags
    metadata = made_gguf.describe_tokenizer(file, bos_token_id=1, **keys)
    if "model" in keys:
        metadata["tokenizer.ggml.merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    else:  # a score lets a piece be made from any two of its parts
        vocabulary = file["model"]["vocab"]
        file["model"]["merges"] = [
            [piece[:cut], piece[cut:]]
            for piece in dict.fromkeys(map("".join, file["model"]["merges"]))
            for cut in range(1, len(piece))
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary
        ]
    path = made_gguf.write(tmp_path / "a.gguf", metadata)
    reference = Tokenizer.from_str(json.dumps(file))
    assert_same_ids(isobatch, path, reference, made_pieces.random_texts(1, 300))


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_a_users_text_never_becomes_a_special_token(isobatch, tmp_path, model):
    spelled = [f"<0x{byte:02X}>" for byte in range(256)] + ["a", "b"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) if model == "gpt2" else spelled
    keys = dict(model=model, pre="llama3", merges=["b a"], add_bos_token=False)
    keys |= dict(tokens=["ab", "ba", *alphabet], scores=[0.0] * (2 + len(alphabet)))
    keys |= dict(token_type=[4 if model == "gemma4" else 3] + [1] * (1 + len(alphabet)))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["tokenizer.chat_template"] = "ab{{ messages[0].content }}"
    path = made_gguf.write(tmp_path / "a.gguf", {"general.architecture": "llama"} | metadata)
    request = {"messages": [{"role": "user", "content": "ab"}]}
    (result,) = isobatch.answer("tokenize", path, [request])
    assert result["token_ids"][0] == 0
    assert result["token_ids"][-2:] == [2 + alphabet.index(letter) for letter in "ab"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(pre="falcon"), 'pre-tokenizer "falcon" is not supported'),
        (dict(pre="default"), 'pre-tokenizer "default" is not supported'),
        (dict(pre=None), 'pre-tokenizer "(none)" is not supported'),
        (dict(model="t5"), 'tokenizer "t5" is not supported'),
        ({"normalizer.lowercase": True}, "normalizer.lowercase is not supported"),
        (dict(token_type=[1]), "token_type is not as long as the tokens"),
        (dict(merges=None), "merges is missing"),
        (dict(add_eos_token=True), "adds its eos_token to each text, but names none"),
    ],
)
def test_what_cannot_be_known_is_refused(isobatch, tmp_path, keys, message):
    metadata = made_gguf.describe_tokenizer(json.loads(made_tokenizers.train("gpt2")), "gpt-2")
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = made_gguf.write(tmp_path / "a.gguf", {k: v for k, v in metadata.items() if v})
    assert message in isobatch.run("tokenize", "--model", path, "--prompt", "a", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35"]
)
def test_llama_cpps_own_cases(isobatch, name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    cases = [(text, line) for text, line in zip(texts, lines, strict=False) if text]
    assert len(cases) > 40
    n_added = name in ("gemma-4", "llama-bpe", "llama-spm", "phi-3")
    for (text, line), ids in zip(cases, encode(isobatch, path, [c[0] for c in cases]), strict=True):
        assert ids[n_added:] == list(map(int, line.split())), text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("Llama-2-7B", "llama-spm"), ("Phi-3.5-mini", "phi-3"), ("Mistral-7B-v0.2", None)],
)
def test_published_pieces(isobatch, tmp_path, name, vocabulary):
    if not PUBLISHED.is_dir():
        pytest.skip("the published files are absent")
    path = llama_cpp.source() / f"models/ggml-vocab-{vocabulary}.gguf"
    if not vocabulary:  # without a tokenizer.model, the script writes no scores
        folder = shutil.copytree(PUBLISHED / name, tmp_path / "model")
        path = llama_cpp.convert(folder, tmp_path / "a.gguf", "--vocab-only", "--outtype", "f16")
    reference = Tokenizer.from_file(str(PUBLISHED / name / "tokenizer.json"))
    texts = [*made_pieces.random_texts(2, 2000), "<|user|>\nHi<|end|>\n<|endoftext|>\n"]
    texts += [f"a{' ' * n}b{' ' * n}" for n in range(70)]
    texts += (llama_cpp.source() / "README.md").read_text().split("\n\n")
    start = [1] if name == "Phi-3.5-mini" and reference.encode("a").ids[0] != 1 else []
    for text, ids in zip(
        filter(None, texts), encode(isobatch, path, filter(None, texts)), strict=True
    ):
        assert ids == start + reference.encode(text).ids, text
