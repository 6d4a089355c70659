"""SentencePiece-style tokenizers, trained here, in the layouts that published ones have."""

import functools
import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from support import made_tokenizers

MARK = "\u2581"
SPECIAL = ["<unk>", "<s>", "</s>"]
PREPEND = {"type": "Prepend", "prepend": MARK}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
DECODERS = [
    {"type": "Replace", "pattern": {"String": MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": split}


# The normalizer, the pre-tokenizer and how many decoders.
LAYOUTS = {
    "llama2": ({"type": "Sequence", "normalizers": [PREPEND, REPLACE]}, None, 4),
    "gemma": (REPLACE, SPLIT | {"invert": False}, 3),
    "mistral": (None, metaspace("first", False), 4),
    "always": ({"type": "NFC"}, metaspace("always", True), 4),
    "never": (None, metaspace("never", True), 3),
}
WORDS = [*SPECIAL, MARK, "<0x41>", "[R]", "[N]", "two words", "\t", " ", "  "]


def random_texts(seed, n_texts):
    texts = made_tokenizers.random_texts(seed, n_texts)
    ends = [*WORDS, "", "", ""]
    return [
        ends[i % len(ends)]
        + text[:9]
        + ends[i // 3 % len(ends)]
        + text[9:]
        + ends[i // 7 % len(ends)]
        for i, text in enumerate(texts)
    ]


@functools.cache
def train(n_merged):
    """With few characters, so that most fall back to their bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=60 + n_merged, limit_alphabet=60, max_token_length=8, show_progress=False
    )
    tokenizer.train_from_iterator(made_tokenizers.random_texts(0, 500), trainer)
    return json.loads(tokenizer.to_str())["model"]


def describe(layout, n_merged=400):
    """The contents of its tokenizer.json."""
    normalizer, pre_tokenizer, n_decoders = LAYOUTS[layout]
    model = train(n_merged)
    fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
    if layout == "gemma":
        fallbacks[9] = "\t"
    tokens = dict.fromkeys([*SPECIAL, *fallbacks, *model["vocab"]])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [(index, token, {"special": True}) for index, token in enumerate(SPECIAL)]
    others = {
        "[R]": {"rstrip": True},
        "[N]": {"normalized": True},
        "two words": {"normalized": True},
    }
    added += [(len(tokens) + i, *pair) for i, pair in enumerate(others.items())]
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "added_tokens": [{"id": i, "content": token} | flags | own for i, token, own in added],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": DECODERS[:n_decoders]},
        "model": model
        | {"vocab": {token: index for index, token in enumerate(tokens)}}
        | {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }


def save(folder, layout, edit=None, **settings):
    file = describe(layout)
    if edit:
        edit(file)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
