"""Times 64 sequences that follow a JSON Schema against 64 free ones.

    python bench/constrained.py MODEL_FOLDER TOKENIZER_FOLDER

The model's folder needs only a config.json: the weights are random. Each run is a whole call of
`generate`, and all runs make the same number of tokens. Figures are medians, with the least and the
most in brackets.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
from report import print_table, ratios, spread
from workloads import TEMPERATURE, TOP_K, TOP_P

from isobatch import LLM, SamplingParams

# A random model would never close a free string, and so would use one mask again and again. Bounded
# strings need a new mask for each token.
PROPERTIES = {
    "name": {"type": "string", "maxLength": 40},
    "kind": {"enum": ["person", "company", "place"]},
    "code": {"type": "string", "pattern": "^[A-Za-z0-9_]{3,16}$"},
    "day": {"type": "string", "format": "date"},
    "count": {"type": "integer", "minimum": 0, "maximum": 5000},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    "note": {"type": "string", "maxLength": 200},
}
RECORD = dict(type="object", properties=PROPERTIES, required=list(PROPERTIES))
SCHEMA = {"type": "array", "items": RECORD | {"additionalProperties": False}, "minItems": 1000}


def time_run(llm: LLM, n_seqs: int, n_tokens: int, seed: int, **rule: Any) -> float:
    """Milliseconds a step."""
    sampling: Any = dict(temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P, seed=seed)
    params = SamplingParams(max_tokens=n_tokens, ignore_eos=True, **sampling, **rule)
    prompts = [[1000 + index, 2000 + seed] for index in range(n_seqs)]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    for result in results:
        assert len(result.outputs[0].token_ids) == n_tokens
        assert not rule or result.outputs[0].text.startswith("[")
    return 1e3 * seconds / n_tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    n_seqs, n_tokens = flags.sequences, flags.tokens
    options: Any = dict(device=flags.device, cache_tokens=n_seqs * (n_tokens + 128))
    options["speculate"] = "off"
    rule = {"json": SCHEMA}
    with LLM(flags.model, tokenizer=flags.tokenizer, random_weights=True, **options) as llm:
        time_run(llm, n_seqs, 8, 0, structured_outputs=rule)  # indexes the tokens, captures graphs
        free, constrained = [], []
        for seed in range(1, flags.rounds + 1):
            free.append(time_run(llm, n_seqs, n_tokens, seed))
            constrained.append(time_run(llm, n_seqs, n_tokens, seed, structured_outputs=rule))
    titles = ["Shape", "Sequences", "Free, ms a step", "Constrained", "Speed"]
    figures = spread(free, 2), spread(constrained, 2), spread(ratios(free, constrained), 3, "x")
    print_table([titles, [flags.model.name, str(n_seqs), *figures]])


if __name__ == "__main__":
    main()
