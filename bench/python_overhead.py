"""Compares the throughput of LLM.generate with the command line's, on the same requests.

    python bench/python_overhead.py --model M [--random-weights]

Both hold the model throughout, and take turns. A turn of the command runs from writing its first
request to reading its last answer. Figures are medians, with the least and the most in brackets.
"""

import argparse
import json
import random
import subprocess
import threading
import time
from typing import Any

import checkout  # noqa: F401
from report import ratios, spread

from isobatch import LLM, SamplingParams
from isobatch._library import native_folder


def ask_command(command: subprocess.Popen[bytes], lines: list[bytes]) -> list[bytes]:
    requests, answers = command.stdin, command.stdout
    assert requests
    assert answers

    def write() -> None:
        requests.write(b"".join(lines))
        requests.flush()

    threading.Thread(target=write).start()
    return [answers.readline() for _ in lines]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    rng = random.Random(0)
    prompts = [rng.choices(range(1000), k=rng.randint(8, 256)) for _ in range(given.sequences)]
    keys: dict[str, Any] = dict(max_tokens=given.new_tokens, temperature=1, seed=0, ignore_eos=True)
    lines = [json.dumps({"prompt_token_ids": ids, **keys}).encode() + b"\n" for ids in prompts]
    cache_tokens = min(given.sequences, 256) * (320 + given.new_tokens)
    llm = LLM(
        given.model,
        device=given.device,
        random_weights=given.random_weights,
        cache_tokens=cache_tokens,
        no_prefix_cache=True,
        speculate="off",
    )
    flags = ["--model", given.model, "--device", given.device, "--cache-tokens", str(cache_tokens)]
    flags += ["--speculate", "off"]
    flags += ["--no-prefix-cache", "--quiet", *["--random-weights"] * given.random_weights]

    ours, theirs, n_tokens = [], [], given.sequences * given.new_tokens
    program = [str(native_folder() / "isobatch"), "generate", *flags]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        for _ in range(1 + given.rounds):
            start = time.perf_counter()
            answers = ask_command(command, lines)
            middle = time.perf_counter()
            results = llm.generate(prompts, SamplingParams(**keys), use_tqdm=False)
            ours.append(n_tokens / (time.perf_counter() - middle))
            theirs.append(n_tokens / (middle - start))
            if [json.loads(line)["logprobs"] for line in answers] != [r.logprobs for r in results]:
                raise SystemExit("not the same computation: the log-probabilities differ")

    ours, theirs = ours[1:], theirs[1:]
    print(f"{given.sequences} sequences on {llm.device}, new tokens a second:")
    print(f"LLM.generate {spread(ours, 0)}, the command {spread(theirs, 0)}")
    print(f"ratio {spread(ratios(ours, theirs), 3, 'x')}")


if __name__ == "__main__":
    main()
