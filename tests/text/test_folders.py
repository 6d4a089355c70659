"""A tokenizer's files together mean what they mean to transformers."""

import ctypes
import json
import random
import shutil
from datetime import datetime

import pytest
from transformers import AutoTokenizer

from support import made_tokenizers as made
from support import published
from support.made_chats import CHATS, DAY

SKIP_SPECIAL = 1
# Python cannot load a sanitized library.
pytestmark = pytest.mark.heavy


class Tokenizer:
    """The C interface, which alone shows named tokens and bounds."""

    def __init__(self, build_folder, folder):
        self.library = ctypes.CDLL(str(build_folder / "libisobatch.so"))
        self.pointer = ctypes.c_void_p()
        assert self.library.isb_tokenizer_open(bytes(folder), ctypes.byref(self.pointer), None) == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.library.isb_tokenizer_destroy(self.pointer)

    def call(self, name, result, *arguments):
        function = getattr(self.library, f"isb_tokenizer_{name}")
        function.restype = result
        return function(self.pointer, *arguments)

    def named(self, name):
        return self.call("named_token", ctypes.c_int32, name.encode())

    def least(self, data):
        return self.call("least_tokens", ctypes.c_size_t, data, ctypes.c_size_t(len(data)))

    def decode_plain(self, ids):
        text, n_bytes = ctypes.c_void_p(), ctypes.c_size_t()
        given = (ctypes.c_int32 * len(ids))(*ids), ctypes.c_size_t(len(ids)), SKIP_SPECIAL
        self.call("decode", ctypes.c_int, *given, ctypes.byref(text), ctypes.byref(n_bytes), None)
        decoded = ctypes.string_at(text, n_bytes.value).decode()
        self.library.isb_free(text)
        return decoded


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


NEW = [
    "<think>",
    "</think>",
    "<tool>",
    "<pad>",
    "[X]",
    "<think>x",
    "<｜e\u0301｜>",
    "fish",
    "<eot>",
]
OLD = [*made.SPECIAL, "<|endoftext|>", "<|padding|>"]
NAMES = ["bos_token", "eos_token", "unk_token", "pad_token", "mask_token", "image_token"]
TEMPLATE = "|".join(f"{{{{ {name} }}}}" for name in NAMES) + "{{ messages[0].content }}"
# (a layout that the class would build too, tokenizer_class, model_type)
CLASSES = [
    ("llama3", "PreTrainedTokenizerFast", "llama"),
    ("deepseek", "LlamaTokenizerFast", "deepseek_v3"),
    ("qwen", "TokenizersBackend", "qwen3"),
    ("qwen", "Qwen2Tokenizer", "qwen3"),
    ("qwen", "LlamaTokenizerFast", "qwen2"),
    ("qwen", None, "qwen3_moe"),
    ("gpt2", "GPT2TokenizerFast", "llama"),
    ("neox", None, "mamba2"),
]


def vary_files(folder, rng):
    layout, class_name, model_type = rng.choice(CLASSES)
    file = json.loads(made.train(layout, 400))
    vocab = file["model"]["vocab"]
    ids = {token["content"]: token["id"] for token in file["added_tokens"]}

    def flags(**fixed):
        names = ["special", "normalized", "lstrip", "rstrip", "single_word"]
        return {name: rng.random() < 0.3 for name in names} | fixed

    def describe(text):
        ids.setdefault(text, vocab.get(text, max(len(vocab) - 1, *ids.values()) + 1))
        return {"content": text} | flags()

    for text in [*OLD[3:], *rng.sample(NEW, 2)]:
        if text not in ids:
            file["added_tokens"].append(describe(text) | {"id": ids[text]})
    own = {t["id"]: {k: v for k, v in t.items() if k != "id"} for t in file["added_tokens"]}
    more = [describe(text) for text in rng.sample(NEW, 3)]

    def name_some(marks):
        chosen = {name: rng.choice(NEW + OLD) for name in rng.sample(NAMES, rng.randrange(4))}
        described = {name: {"content": text} | flags() | marks for name, text in chosen.items()}
        return {name: rng.choice([chosen, described])[name] for name in chosen}

    config = {"chat_template": TEMPLATE} | name_some({"__type": "AddedToken"})
    optional = {
        "tokenizer_class": class_name,
        "add_prefix_space": rng.choice([None, False, True]),
        "split_special_tokens": rng.choice([None, None, False, True]),
        "add_bos_token": rng.choice([None, False, True]),
        "add_eos_token": rng.choice([None, False, True]),
        "clean_up_tokenization_spaces": rng.choice([None, True]),
        "additional_special_tokens": rng.choice([None, rng.sample(NEW + OLD, 2)]),
        "extra_special_tokens": rng.choice(
            [None, None, {}, {"image_token": rng.choice(NEW)}, rng.sample(NEW, 2)]
        ),
        "added_tokens_decoder": rng.choice([None, own | {ids[t["content"]]: t for t in more}]),
    }
    config |= {key: value for key, value in optional.items() if value is not None}
    if rng.random() < 0.2:
        config[rng.choice(NAMES[:5])] = None
    write(folder, tokenizer=file, tokenizer_config=config, config={"model_type": model_type})
    if rng.random() < 0.6:
        write(folder, added_tokens={token["content"]: ids[token["content"]] for token in more})
    if rng.random() < 0.6:
        extra = rng.choice([{}, {"additional_special_tokens": rng.sample(NEW, 2)}])
        write(folder, special_tokens_map=name_some({}) | extra)


@pytest.mark.parametrize("seed", [*range(100), 457, 470, 656, 1215])
def test_seeded_variations_of_the_files(isobatch, build_folder, tmp_path, seed):
    rng = random.Random(seed)
    vary_files(tmp_path, rng)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    pieces = [*NEW, *OLD, "<｜é｜>", "a", "the", " ,", " ", "\n", "!"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 9))) for _ in range(60)]
    messages = [{"role": "user", "content": texts[0]}]
    requests = [*({"prompt": text} for text in texts), {"messages": messages}]
    *results, chat = isobatch.answer("tokenize", tmp_path, requests, "--parse-special")
    for text, result in zip(texts, results, strict=True):
        assert result["token_ids"] == reference(text)["input_ids"], ascii(text)
        assert result["text"] == reference.decode(result["token_ids"]) or (
            # tokenizers keeps the composed spelling of a token that was once marked `normalized`.
            result["text"].replace("e\u0301", "é") == reference.decode(result["token_ids"])
        )
    assert chat["token_ids"] == reference.apply_chat_template(messages)["input_ids"]

    with Tokenizer(build_folder, tmp_path) as ours:
        for name in NAMES:
            expected = getattr(reference, f"{name}_id", None)
            assert ours.named(name) == (-1 if expected is None else expected), name
        # tokenizers fails to skip a special token that NFC changes.
        changed = reference.get_added_vocab().get("<｜e\u0301｜>")
        every_id = [id_ for id_ in range(len(reference) + 2) if id_ != changed]
        assert ours.decode_plain(every_id) == reference.decode(every_id, skip_special_tokens=True)
        assert ours.call("chat_template", ctypes.c_char_p) == TEMPLATE.encode()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tokenizer_config": {"fast_tokenizer_files": ["a.json"]}}, "fast_tokenizer_files is not"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": {"content": "a"}}}}, "id is not"),
        ({"tokenizer_config": {"added_tokens_decoder": {"300": {}}}}, "has no content"),
        ({"tokenizer_config": []}, "tokenizer_config.json: not a JSON object"),
        ({"added_tokens": {"a": "1"}}, "added_tokens.json: a token's id"),
    ],
)
def test_a_file_that_cannot_be_followed_is_named(isobatch, tmp_path, files, words):
    write(made.save(tmp_path, vocab_size=0), **files)
    assert words in isobatch.run("tokenize", "--model", tmp_path, "--prompt", "a", status=1).stderr


@pytest.mark.parametrize(
    "more", [{}, {"video_token": "[X]"}, {"extra_special_tokens": {"video_token": "[X]"}}]
)
def test_model_specific_tokens_count_unless_others_are_named(isobatch, tmp_path, more):
    named = {"model_specific_special_tokens": {"image_token": "<tool>"}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | named | more
    write(made.save(tmp_path), tokenizer_config=config)
    (result,) = isobatch.answer("tokenize", tmp_path, [{"prompt": "a<tool>[X]"}])
    assert result["token_ids"] == AutoTokenizer.from_pretrained(tmp_path)("a<tool>[X]")["input_ids"]


def test_the_file_is_followed_where_a_class_of_transformers_would_rebuild_it(isobatch, tmp_path):
    reference = made.load(made.save(tmp_path, "smollm2"))
    write(tmp_path, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    texts = ["Steps:\n\n1. Mix 23", "<|endoftext|>"]
    results = isobatch.answer("tokenize", tmp_path, [{"prompt": text} for text in texts])
    assert [r["token_ids"] for r in results] == [reference.encode(text).ids for text in texts]


@pytest.mark.parametrize("family", made.FAMILIES)
def test_the_bound_never_exceeds_the_count(build_folder, tmp_path, family):
    """Runs of one thing come closest. With few merges, the longest token is short."""
    shrinking = ["\u1fbe\u0308\u0301", "\u212a", "\u1100\u1161\u11a8", "\U000e0001", "\x02"]
    texts = made.random_texts(5, 200)
    for unit in [*made.PIECES, *shrinking]:
        texts += [unit * 300, "[R]" + unit * 300, unit * 300 + "[L]"]

    def strip(file):
        file["added_tokens"][0] |= {"content": "<|bos|>", "lstrip": True, "rstrip": True}

    texts += ["<|bos|>" + " \u3000\x85" * 300, "\u2003" * 900 + "<|bos|>"]
    for edit in (None, strip):
        reference = made.load(made.save(tmp_path, family, edit=edit, vocab_size=300))
        encodings = reference.encode_batch(texts, add_special_tokens=False)
        with Tokenizer(build_folder, tmp_path) as ours:
            for text, encoding in zip(texts, encodings, strict=True):
                assert ours.least(text.encode()) <= len(encoding.ids), ascii(text[:40])


@pytest.mark.parametrize("family", sorted(set(made.FAMILIES) - {"other-options"}))
def test_the_bound_refuses_a_huge_text(build_folder, tmp_path, family):
    with Tokenizer(build_folder, made.save(tmp_path, family)) as ours:
        for unit in (" ", "a", "你"):
            assert ours.least(unit.encode() * 2**20) > 1024


def published_folders():
    if not published.PUBLISHED.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip("the published files are absent"))]
    files = [
        *published.PUBLISHED.glob("*/tokenizer_config.json"),
        *published.PUBLISHED.glob("*/*.jinja"),
    ]
    return [pytest.param(path, id=path.name) for path in sorted({file.parent for file in files})]


def lend_vocabulary(folder):
    """Most have no tokenizer.json. The made one lacks their added tokens, which so get new ids."""
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) if path.exists() else {"bos_token": "<|bos|>"}
    file = json.loads(made.train("qwen", 400))
    file["added_tokens"] = []
    # Other classes would build another kind of tokenizer, or run the folder's code.
    config.pop("auto_map", None)
    if config.get("tokenizer_class") != "Qwen2Tokenizer":
        config["tokenizer_class"] = "TokenizersBackend"
    (folder / "config.json").unlink(missing_ok=True)
    write(folder, tokenizer=file, tokenizer_config={"eos_token": "<|end|>"} | config)


@pytest.mark.parametrize("source", published_folders())
def test_a_published_folder_gives_transformers_ids_and_prompts(
    isobatch, tmp_path, source, monkeypatch
):
    # Kimi's template changes a list of its own, which transformers' sandbox forbids.
    monkeypatch.setattr("jinja2.sandbox.modifies_known_mutable", lambda *_: False)
    for path in source.iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    if not (source / "tokenizer.json").exists():
        lend_vocabulary(tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    texts = [f"a {token} b{token}" for token in list(reference.get_added_vocab())[:300]]
    requests = [{"prompt": text} for text in texts]
    expected = reference(texts)["input_ids"]
    for messages, variables in CHATS:
        defaults = {
            "add_generation_prompt": True,
            "strftime_now": datetime.fromisoformat(DAY).strftime,
        }
        try:
            wanted = published.as_wanted(source.name, messages)
            ids = reference.apply_chat_template(wanted, **defaults | variables)["input_ids"]
        except Exception:
            ids = None
        requests.append({"messages": messages, "chat_template_kwargs": variables})
        expected.append(ids)
    flags = ["--date", DAY, "--parse-special"]
    results = isobatch.answer("tokenize", tmp_path, requests, *flags, status=int(None in expected))
    assert [result.get("token_ids") for result in results] == expected
    assert any(expected[len(texts) :]) or not reference.chat_template
