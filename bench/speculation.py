"""Times speculative decoding against `speculate="off"`, and checks that the results are equal.

    python bench/speculation.py [--model M] [--draft-model M] [--only NAME...]
    python bench/speculation.py --device cuda --model SHAPE_FOLDER...

The first runs a real model on real tasks. The second needs only each config.json. It times a step
that checks four drafts against a plain one, and sweeps the batch size. Its weights are random, so
its text is made repetitive, or not, by the tokens that are allowed.

The two settings take turns, each on a new engine. Times are from the first token to the last.
"""

import argparse
import ctypes
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
from report import print_table, ratios, spread
from workloads import TEMPERATURE, TOP_K, TOP_P

from isobatch import CompletionOutput, _structs
from isobatch._engine import Engine, Order
from isobatch._library import make
from isobatch._model import Model, model_options
from isobatch._sampling import Request
from isobatch._structs import SPECULATE_ALWAYS, SPECULATE_AUTO, SPECULATE_OFF

CODE = '''def read_scores(path, minimum=0):
    """Reads a file of names and scores, one pair to a line."""
    scores = {}
    with open(path, encoding="utf-8") as handle:
        for number, line in enumerate(handle, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, _, value = line.partition(",")
            try:
                score = float(value)
            except ValueError:
                raise ValueError(f"line {number}: {value!r} is not a number")
            if score >= minimum:
                scores[name.strip()] = score
    return scores


def print_ranking(scores, limit=10):
    ranking = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    for place, (name, score) in enumerate(ranking[:limit], start=1):
        print(f"{place:>3}. {name:<20} {score:8.2f}")
'''
TOPICS = "a lighthouse", "two rivals", "a lost key", "the sea", "a robot", "winter", "a fox", "Mars"
GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
PROMPT_TOKENS, NEW_TOKENS = 128, 48


def chat(text: str, start: str = "", **settings: Any) -> dict[str, Any]:
    """`start` is the beginning of the answer."""
    messages = [{"role": "user", "content": text}]
    messages += [{"role": "assistant", "content": start}] * bool(start)
    return {"messages": messages, "continue_final_message": bool(start), "seed": 1} | settings


def on_code(task: str, start: str) -> dict[str, Any]:
    text = f"```python\n{CODE}```\n\n{task}"
    return chat(text, f"```python\n{start}", max_tokens=256, stop="```", **GREEDY)


def stories(n: int, max_tokens: int) -> list[dict[str, Any]]:
    texts = (f"Write story number {i} about {TOPICS[i % len(TOPICS)]}." for i in range(n))
    return [chat(text, max_tokens=max_tokens, **SAMPLED) for text in texts]


COPY = on_code("Repeat this code exactly.", "def read_scores")
RENAME = "Rename `scores` to `points` everywhere, and give the whole code."
TASKS = {
    "copy code": [COPY],
    "edit code": [on_code(RENAME, 'def read_points(path, minimum=0):\n    """Reads')],
    "explain": [chat("Explain how a hash table works.", max_tokens=128, **GREEDY)],
    "story": stories(1, 128),
    "4 samples": [chat("List the planets, with a fact about each.", n=4, max_tokens=64, **SAMPLED)],
    "copy among 3 stories": [COPY | {"max_tokens": 64}, *stories(3, 64)],
    "16 stories": stories(16, 32),
}


class Run(NamedTuple):
    seconds: float
    outputs: list[tuple[list[int], list[float]]]
    n_steps: int
    stats: Any


def open_model(name: str, device: str, random_weights: bool) -> Model:
    options = model_options(device, "auto", random_weights, {}, 0)
    return Model(name, None, options, lambda *progress: True)


def create_engine(model: Model, mode: int, n_tokens: int, draft: Model | None = None) -> Engine:
    options = make(_structs.EngineOptions, speculate=mode, cache_tokens=n_tokens)
    return Engine(model, options, None, draft)


def read(model: Model, asked: Iterable[dict[str, Any]]) -> list[Request]:
    return [
        Request(one.settings, one.token_ids, seed=one.settings.seed, sample_index=index)
        for one in map(model.parse, asked)
        for index in range(one.n_samples)
    ]


def run(engine: Engine, requests: Sequence[Request]) -> Run:
    order = Order(requests, streamed=False)
    engine.submit(order)
    n_prompt_tokens = engine.stats.n_computed_tokens + engine.stats.n_prefix_hit_tokens
    n_prompt_tokens += sum(len(request.prompt) for request in requests)
    while engine.stats.n_computed_tokens + engine.stats.n_prefix_hit_tokens < n_prompt_tokens:
        engine.step()
    n_earlier_steps, start = engine.stats.n_steps, time.perf_counter()
    while engine.busy:
        engine.step()
    seconds = time.perf_counter() - start
    outcomes = dict(order.outbox.get() for _ in requests)
    outputs = []
    for _, outcome in sorted(outcomes.items()):
        if not isinstance(outcome, CompletionOutput):
            raise outcome
        outputs.append((outcome.token_ids, outcome.logprobs))
    return Run(seconds, outputs, engine.stats.n_steps - n_earlier_steps, engine.stats)


def compare(
    model: Model, draft: Model | None, asked: Sequence[Request], rounds: int, warms: bool
) -> list[str]:
    """`warms` first runs each engine on the same work, so that a GPU has its graphs."""
    n_tokens = sum(len(one.prompt) + one.settings.max_tokens + 64 for one in asked)
    runs: dict[int, list[Run]] = {SPECULATE_OFF: [], SPECULATE_AUTO: []}
    for turn in range(rounds):
        for mode in sorted(runs, reverse=turn % 2 == 0):
            engine = create_engine(model, mode, n_tokens, draft)
            runs[mode] += [run(engine, asked) for _ in range(1 + warms)][-1:]
            engine.close()
    off, auto = runs.values()
    if any(one.outputs != off[0].outputs for one in auto):
        raise SystemExit("speculation changed a result")
    n_timed = sum(len(ids) - 1 for ids, _ in off[0].outputs)
    speeds = ratios([one.seconds for one in off], [one.seconds for one in auto])
    n_drafted = sum(one.stats.n_drafted_tokens for one in auto)
    n_accepted = sum(one.stats.n_accepted_tokens for one in auto)
    return [
        f"{n_timed / statistics.median(one.seconds for one in off):,.0f}",
        spread(speeds, 2, "x"),
        f"{statistics.median(one.n_steps for one in auto):.0f} of {off[0].n_steps}",
        f"{n_accepted / n_drafted:.0%}" if n_drafted else "no drafts",
    ]


COLUMNS = ["Off, tokens/s", "Auto against off", "Steps", "Drafts accepted"]


def time_tasks(flags: argparse.Namespace) -> None:
    draft = open_model(flags.draft_model, flags.device, False) if flags.draft_model else None
    rows = [["Model", "Task", *COLUMNS]]
    for name in flags.model:
        model = open_model(name, flags.device, False)
        for task in flags.only or TASKS:
            asked = read(model, TASKS[task])
            rows.append([Path(name).name, task, *compare(model, draft, asked, flags.rounds, False)])
    print_table(rows)


def made_up(model: Model, n_seqs: int, **settings: Any) -> list[Request]:
    rng = random.Random(0)
    settings = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": 1} | SAMPLED | settings
    prompts = (rng.choices(range(model.info.vocab_size), k=PROMPT_TOKENS) for _ in range(n_seqs))
    return read(model, ({"prompt_token_ids": prompt} | settings for prompt in prompts))


def time_checking(model: Model) -> list[str]:
    """Milliseconds for a plain step, and for one with four drafts, all of them right."""
    asked = made_up(model, 1, max_tokens=1 + 5 * 12)
    milliseconds = []
    for mode in SPECULATE_OFF, SPECULATE_ALWAYS:
        engine = create_engine(model, mode, 1024)
        *_, last = (run(engine, asked) for _ in range(2))
        engine.close()
        milliseconds.append(1e3 * last.seconds / last.n_steps)
        ids = last.outputs[0][0]
        drafts = (ctypes.c_int32 * len(ids))(*ids)
        asked[0].settings.drafts = _structs.TokenList(ctypes.addressof(drafts), len(ids))
    plain, checking = milliseconds
    return [f"{plain:.2f}", f"{checking:.2f}", f"{checking / plain:.2f}x"]


def time_shapes(flags: argparse.Namespace) -> None:
    steps = [["Shape", "Plain step, ms", "With 4 drafts", "Time"]]
    sweep = [["Shape", "Sequences", "Tokens allowed", *COLUMNS]]
    for name in flags.model:
        model = open_model(name, flags.device, True)
        steps.append([Path(name).name, *time_checking(model)])
        for n_seqs in flags.sequences:
            for n_allowed in flags.allowed:
                allowed = list(range(100, 100 + n_allowed)) or None
                asked = made_up(model, n_seqs, allowed_token_ids=allowed)
                figures = compare(model, None, asked, flags.rounds, True)
                sweep.append([Path(name).name, str(n_seqs), str(n_allowed or "all"), *figures])
        del model, asked
    print_table(steps)
    print()
    print_table(sweep)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--draft-model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="the default on a GPU")
    parser.add_argument("--only", nargs="+", choices=TASKS, metavar="NAME")
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 8, 32, 128])
    parser.add_argument("--allowed", nargs="+", type=int, default=[0, 4, 1], help="0 is all")
    parser.add_argument("--rounds", type=int)
    flags = parser.parse_args()
    is_random = flags.random_weights or flags.device != "cpu"
    flags.rounds = flags.rounds or (1 if is_random else 3)
    (time_shapes if is_random else time_tasks)(flags)


if __name__ == "__main__":
    main()
