"""A model that says what a test has written for it, under any client's default settings.

Its layers add nothing, so each token follows from the one before. The template ends a prompt with
a cue: the user's last message, or "result" after a tool's answer.
"""

import itertools

import torch
from safetensors.torch import load_file, save_file

from support import made_tokenizers, tiny_models

TEMPLATE = """{{ tools | tojson if tools is not none }}{{ reasoning_effort }}
{%- for message in messages %}<|start|>{{ message.role }}: {{ message.reasoning_content }}
{{- message.content }}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- for cue in CUES if cue == ('result' if messages[-1].role == 'tool' else messages[-1].content) %}
{{- '<|cue ' + cue + '|>' }}{% endfor %}"""


def write_scripted_model(folder, scripts, special=()):
    """`scripts` gives each cue's answer as a list of tokens, none of which comes twice."""
    template = TEMPLATE.replace("CUES", repr(list(scripts))) + "{# <think></think> #}"
    made_tokenizers.save(folder, template=template, vocab_size=259)
    tokenizer = made_tokenizers.load(folder)
    tokenizer.add_special_tokens([*(f"<|cue {cue}|>" for cue in scripts), *special])
    pieces = [piece for script in scripts.values() for piece in script]
    assert len(set(pieces)) == len(pieces)
    tokenizer.add_tokens([piece for piece in pieces if piece not in special])
    tokenizer.save(str(folder / "tokenizer.json"))

    end = tokenizer.token_to_id("<|end|>")
    sizes = dict(vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=8192)
    tiny_models.write_model(
        folder, "llama3", tiny_models.ROUND, eos_token_id=end, tie_word_embeddings=False, **sizes
    )
    weights = load_file(folder / "model.safetensors")
    weights = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    weights["model.norm.weight"] += 1
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings[:, 0], head[end, 0] = 1, 8  # any other token is followed by the end
    dimensions = itertools.count(1)
    for cue, script in scripts.items():
        for pair in itertools.pairwise([f"<|cue {cue}|>", *script]):
            (token, following), own = map(tokenizer.token_to_id, pair), next(dimensions)
            embeddings[token, 0], embeddings[token, own], head[following, own] = 0, 1, 8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
