"""Times speculative decoding against `speculate="off"`, and checks that the results are equal.

    python bench/speculation.py [--model M] [--draft-model M] [--only NAME...]
    python bench/speculation.py --device cuda --model SHAPE_FOLDER... [--draft-model SHAPE]

The first runs a real model on real tasks. The second needs only each config.json. It times a step
that checks four drafts against a plain one, and sweeps the batch size. Its weights are random, so
its text is made repetitive, or not, by the tokens that are allowed.

Each round has a new engine for each setting, and is timed from the first token to the last. On a
CPU they take turns every few tokens, so that both meet the same noise.
"""

import argparse
import ctypes
import math
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
from report import print_table, spread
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
TURN_TOKENS = 4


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


class Run:
    """Requests on an engine. The clock starts once their prompts are done."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.engine, self.order = engine, Order(requests, streamed=False)
        end = self._count_read() + sum(len(request.prompt) for request in requests)
        engine.submit(self.order)
        engine.step()
        while self._count_read() < end:
            engine.step()
        self.seconds, self.n_steps = 0.0, 0
        self._goal: float = engine.stats.n_generated_tokens

    def _count_read(self) -> int:
        return int(self.engine.stats.n_computed_tokens + self.engine.stats.n_prefix_hit_tokens)

    def advance(self, n_tokens: float = math.inf) -> None:
        """By so many tokens for each sequence."""
        self._goal += n_tokens * len(self.order.requests)
        start = time.perf_counter()
        while self.engine.busy and (
            self._goal == math.inf or self.engine.stats.n_generated_tokens < self._goal
        ):
            self.engine.step()
            self.n_steps += 1
        self.seconds += time.perf_counter() - start

    def finish(self) -> list[tuple[list[int], list[float]]]:
        self.advance()
        outputs = []
        for _, outcome in sorted(self.order.outbox.get() for _ in self.order.requests):
            if not isinstance(outcome, CompletionOutput):
                raise outcome
            outputs.append((outcome.token_ids, outcome.logprobs))
        return outputs


def race(
    engines: list[Engine], asked: Sequence[Request], on_gpu: bool, backwards: bool
) -> list[Run]:
    """A GPU slows as it warms, so neither engine is always the last."""
    runs = {}
    for engine in engines[::-1] if backwards else engines:
        runs[engine] = Run(engine, asked)
        if on_gpu:  # it runs ahead, so a run that paused would get a step for nothing
            runs[engine].advance()
    while engines[0].busy:
        for run in runs.values():
            run.advance(TURN_TOKENS)
    return [runs[engine] for engine in engines]


def compare(model: Model, draft: Model | None, asked: Sequence[Request], rounds: int) -> list[str]:
    n_tokens = sum(len(one.prompt) + one.settings.max_tokens + 64 for one in asked)
    on_gpu = model.info.device != b"cpu"
    rates, speeds, steps, n_drafted, n_accepted = [], [], [], 0, 0
    for turn in range(rounds):
        modes = SPECULATE_OFF, SPECULATE_AUTO
        engines = [create_engine(model, mode, n_tokens, draft) for mode in modes]
        for engine in engines if on_gpu else []:
            Run(engine, asked).finish()  # captures the graphs
        off, auto = race(engines, asked, on_gpu, backwards=turn % 2 == 1)
        outputs = off.finish()
        if auto.finish() != outputs:
            raise SystemExit("speculation changed a result")
        rates.append(sum(len(ids) - 1 for ids, _ in outputs) / off.seconds)
        speeds.append(off.seconds / auto.seconds)
        steps.append(auto.n_steps / off.n_steps)
        n_drafted += auto.engine.stats.n_drafted_tokens
        n_accepted += auto.engine.stats.n_accepted_tokens
        for engine in engines:
            engine.close()
    return [
        f"{statistics.median(rates):,.0f}",
        spread(speeds, 2, "x"),
        f"{statistics.median(steps):.0%}",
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
            rows.append([Path(name).name, task, *compare(model, draft, asked, flags.rounds)])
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
        Run(engine, asked).finish()
        last = Run(engine, asked)
        ((ids, _),) = last.finish()
        engine.close()
        milliseconds.append(1e3 * last.seconds / last.n_steps)
        drafts = (ctypes.c_int32 * len(ids))(*ids)
        asked[0].settings.drafts = _structs.TokenList(ctypes.addressof(drafts), len(ids))
    plain, checking = milliseconds
    return [f"{plain:.2f}", f"{checking:.2f}", f"{checking / plain:.2f}x"]


def time_shapes(flags: argparse.Namespace) -> None:
    steps = [["Shape", "Plain step, ms", "With 4 drafts", "Time"]]
    sweep = [["Shape", "Sequences", "Tokens allowed", *COLUMNS]]
    draft = open_model(flags.draft_model, flags.device, True) if flags.draft_model else None
    for name in flags.model:
        model = open_model(name, flags.device, True)
        steps.append([Path(name).name, *time_checking(model)])
        for n_seqs in flags.sequences:
            for n_allowed in flags.allowed:
                allowed = list(range(100, 100 + n_allowed)) or None
                asked = made_up(model, n_seqs, allowed_token_ids=allowed)
                figures = compare(model, draft, asked, flags.rounds)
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
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--allowed", nargs="+", type=int, default=[0, 4], help="0 is all")
    parser.add_argument("--rounds", type=int, default=4)
    flags = parser.parse_args()
    is_random = flags.random_weights or flags.device != "cpu"
    (time_shapes if is_random else time_tasks)(flags)


if __name__ == "__main__":
    main()
