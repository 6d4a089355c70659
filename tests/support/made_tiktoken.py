"""Small tokenizers in Moonlight's format, and the tiktoken library's reading of them."""

import base64
import json
import random
from collections import Counter
from functools import cache

import tiktoken

from support import made_tokenizers as made

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{made.LEAD}{UPPER}*{LOWER}+{ENDING}|{made.LEAD}{UPPER}+{LOWER}*{ENDING}"
    rf"|\p{{N}}{{1,3}}{made.SYMBOLS}{made.SPACES}"
)
# By their distance from the last rank. "<think>" is not special.
NAMED = {0: "<|bos|>", 2: "<|start|>", 3: "<|end|>", 9: "<think>", 255: "[UNK]"}
BYTES = [bytes([byte]) for byte in range(256)]


@cache
def common_tokens():
    """Frequent runs of bytes in a random order. Many span words, or no merge reaches them."""
    runs: Counter[bytes] = Counter()
    for text in made.random_texts(0, 300):
        data = text.encode()
        runs.update(data[at : at + n] for n in range(2, 8) for at in range(len(data) - n + 1))
    tokens = [*BYTES, *(run for run, _ in runs.most_common(4000)), b"fishes" * 20]
    random.Random(0).shuffle(tokens)
    return tokens


def save(folder, tokens=None):
    """Writes the files, and returns tiktoken's encoding."""
    ranks = {token: rank for rank, token in enumerate(tokens or common_tokens())}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {len(ranks) + at: name for at, name in NAMED.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {
            id: {"content": name, "special": name != "<think>"} for id, name in named.items()
        },
        "bos_token": "<|bos|>",
        "chat_template": made.TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reserved = range(len(ranks), len(ranks) + 256)
    special = {named.get(id, f"<|reserved_token_{id}|>"): id for id in reserved}
    return tiktoken.Encoding("made", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
