"""JSONSchemaBench beside llguidance: how many schemas work, and how long their masks take.

Each instance is tokenized and followed token by token, with a mask before each, as in MaskBench.
Times are of one thread's CPU, and include taking the token.
"""

import argparse
import collections
import json
import random
import subprocess
import time
from pathlib import Path
from typing import Any

import llguidance
import numpy as np
from tokenizers import Tokenizer

PROGRAM = Path(__file__).resolve().parent.parent / "build" / "follow-rules"


def follow_ours(program: Any, schema: Any, texts: list[list[int]]) -> Any:
    rule = {"type": "json_schema", "json_schema": schema}
    print(json.dumps({"rule": rule, "texts": texts}), file=program.stdin, flush=True)
    return json.loads(program.stdout.readline())


def follow_theirs(tokenizer: Any, schema: Any, texts: list[list[int]]) -> Any:
    start = time.thread_time_ns()
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    first = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    outcome: Any = {"ns": time.thread_time_ns() - start, "texts": []}
    if first.is_error():
        return outcome | {"error": first.get_error()}
    mask = np.zeros((tokenizer.vocab_size + 31) // 32, np.uint32)
    address, n_bytes = mask.ctypes.data, mask.nbytes
    for tokens in texts:
        matcher, times, allowed = first.deep_copy(), [], True
        for token in tokens:
            start = time.thread_time_ns()
            matcher.unsafe_compute_mask_ptr(address, n_bytes)
            masked = time.thread_time_ns()
            allowed = bool(mask[token // 32] >> token % 32 & 1)
            resumed = time.thread_time_ns()
            allowed = allowed and matcher.consume_token(token)
            times.append(masked - start + time.thread_time_ns() - resumed)
            if not allowed:
                break
        outcome["texts"].append({"accepted": allowed and matcher.is_accepting(), "ns": times})
    return outcome


def judge(outcome: Any, tests: list[Any]) -> str:
    if "error" in outcome:
        return "refused"
    pairs = zip(tests, outcome["texts"], strict=True)
    wrong = {test["valid"] for test, text in pairs if test["valid"] != text["accepted"]}
    return "unsound" if False in wrong else "too strict" if wrong else "right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="maskbench/data of guidance-ai/jsonschemabench")
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--schemas", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list the schemas that we miss")
    flags = parser.parse_args()

    source = (flags.tokenizer / "tokenizer.json").read_text()
    encoder = Tokenizer.from_str(source)
    encoder.encode_special_tokens = True
    peer = llguidance.LLTokenizer(source, slices=llguidance.LLTokenizer.json_slices())
    paths = random.Random(flags.seed).sample(sorted(flags.data.glob("*.json")), flags.schemas)
    names = "isobatch", f"llguidance {llguidance.__version__}"
    verdicts: Any = {name: collections.Counter() for name in names}
    masks: Any = {name: [] for name in names}
    compiles: Any = {name: [] for name in names}
    pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([PROGRAM, flags.tokenizer], **pipes) as program:
        for path in paths:
            case = json.loads(path.read_text())
            tests = case.get("tests", [])
            written = [json.dumps(test["data"], ensure_ascii=False) for test in tests]
            texts = [encoder.encode(text, add_special_tokens=False).ids for text in written]
            ours = follow_ours(program, case["schema"], texts)
            theirs = follow_theirs(peer, case["schema"], texts)
            is_common = judge(ours, tests) == judge(theirs, tests) == "right"
            for name, outcome in zip(names, (ours, theirs), strict=True):
                verdicts[name][judge(outcome, tests)] += 1
                if is_common:
                    compiles[name].append(outcome["ns"])
                    masks[name] += [ns for text in outcome["texts"] for ns in text["ns"]]
            if flags.verbose and judge(ours, tests) != "right":
                print(path.name, judge(ours, tests), ours.get("error", ""), sep="\t")

    print(
        f"{len(paths)} schemas, {peer.vocab_size} tokens. Times are of those that both get right."
    )
    for name in names:
        times = np.array(masks[name]) / 1000
        median, late = np.percentile(times, [50, 99])
        print(f"{name}: {dict(verdicts[name])}")
        print(
            f"  {len(times)} masks: mean {times.mean():.1f} us, median {median:.1f}, "
            f"99th percentile {late:.0f}, longest {times.max():.0f}; "
            f"compiling: mean {np.mean(compiles[name]) / 1000:.0f} us"
        )


if __name__ == "__main__":
    main()
