"""Small tokenizers laid out like each family's, trained by the tokenizers library, and texts."""

import json
import random
import unicodedata
from functools import cache

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre

TEMPLATE = "{% for message in messages %}<|start|>{{ message.content }}<|end|>{% endfor %}"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3 = CONTRACTIONS + r"\p{N}{1,3}" + SYMBOLS + SPACES
QWEN = CONTRACTIONS + r"\p{N}" + SYMBOLS + SPACES
TEKKEN = (
    rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{SPACES}"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*" + SPACES,
]
SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]

PIECES = [
    *["the", "The", "THE", "fish", "fishes", "camelCase", "it's", "I'LL", "we'Ve", "'ſ", "naïve"],
    *[
        "1",
        "23",
        "4567",
        "3.14",
        "٣٤",
        "½",
        "Ⅷ",
        "你好",
        "世界",
        "こんにちは",
        "한국어",
        "🦀",
        "👩‍👧",
    ],
    *[
        " ",
        " ",
        " ",
        "  ",
        "    ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\u00a0",
        "\u180e",
        "\u3000",
        "\x85",
    ],
    *["e\u0301", "\u0323\u0307", "\u0307\u0323", "\u1100\u1161", "\u11a8", "\u11a7", "\u212b"],
    *[".", "!?", "//", "_", "<", "|>", "<|", "\x00", "\x1c", "\x7f", "\u00ad", "\u0338"],
    *[*SPECIAL, "<think>", "<think>x", "[L]", "[R]", "word", "é!", "<｜User｜>"],
]


def random_texts(seed, n_texts):
    """Awkward pieces, mixed with any character that is as old as Unicode 3.2."""
    rng = random.Random(seed)

    def piece():
        character = chr(rng.randrange(rng.choice([0x250, 0x3100, 0x10000, 0x21000])))
        is_old = unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs")
        return character if is_old and rng.random() < 0.4 else rng.choice(PIECES)

    return ["".join(piece() for _ in range(rng.randrange(40))) for _ in range(n_texts)]


def splits(*patterns):
    stages = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*stages, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def plain(content, **flags):
    return AddedToken(content, **{"special": False, "normalized": False} | flags)


GPT2 = pre.ByteLevel(add_prefix_space=False)
FAMILIES = {
    "llama3": {"pre": splits(LLAMA3), "ignore_merges": True, "around": "<|bos|> $A"},
    "smollm2": {"pre": pre.Sequence([pre.Digits(True), GPT2]), "lacks_bytes": True},
    "qwen": {"pre": splits(QWEN), "normalizer": normalizers.NFC(), "added": [plain("<think>")]},
    "gpt2": {"pre": GPT2},
    "neox": {
        "pre": GPT2,
        "normalizer": normalizers.NFC(),
        "added": [plain(" " * n, normalized=True) for n in range(2, 25)],
    },
    "nemotron": {"pre": splits(TEKKEN), "ignore_merges": True},
    "deepseek": {
        "pre": splits(*DEEPSEEK),
        "normalizer": normalizers.Sequence([]),
        "added": [plain("<｜User｜>", normalized=True)],
    },
    "other-options": {
        "pre": pre.Sequence(
            [
                pre.Split("_", "removed"),
                pre.Split(Regex(r"[^.]+"), "removed", invert=True),
                pre.Digits(False),
                pre.ByteLevel(add_prefix_space=True),
            ]
        ),
        "normalizer": normalizers.Sequence([normalizers.NFC()]),
        "around": "<|bos|> <|start|> $A <|end|>",
        "added": [
            plain("[L]", lstrip=True),
            plain("[R]", rstrip=True),
            plain("word", single_word=True),
            plain("e\u0301!", normalized=True),
            plain("<think>"),
            plain("<think>x"),
        ],
    },
}


@cache
def train(family, vocab_size=1200):
    """The text of a tokenizer.json."""
    layout = FAMILIES[family]
    tokenizer = Tokenizer(models.BPE(ignore_merges=layout.get("ignore_merges", False)))
    tokenizer.pre_tokenizer, tokenizer.decoder = layout["pre"], decoders.ByteLevel()
    if "normalizer" in layout:
        tokenizer.normalizer = layout["normalizer"]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL,
        initial_alphabet=[] if "lacks_bytes" in layout else pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(random_texts(0, 1000), trainer)
    tokenizer.add_tokens(layout.get("added", []))
    if "around" in layout:
        ids = [(token, tokenizer.token_to_id(token)) for token in SPECIAL]
        around = processors.TemplateProcessing(layout["around"], special_tokens=ids)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), around])
    file = json.loads(tokenizer.to_str())
    if layout.get("ignore_merges"):  # leaves tokens that only a whole word can reach
        del file["model"]["merges"][::3]
    return json.dumps(file)


def save(folder, family="llama3", template=None, edit=None, **training):
    """Writes the files, after `edit` has changed tokenizer.json's object in place."""
    file = json.loads(train(family, **training))
    if edit:
        edit(file)
    config = {"bos_token": "<|bos|>", "eos_token": {"__type": "AddedToken", "content": "<|end|>"}}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
