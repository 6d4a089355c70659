"""Counts the distinct greedy completions that each engine gives one prompt as its batch changes.

    pip install -r bench/requirements-cpu.txt
    python bench/distinct.py MODEL_FOLDER

The folder holds a chat model in bf16. Every engine gets the same seeded batches, on the CPU.
"""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
import checkpoints
import gguf
import llama_cpp
import llama_runner
import numpy as np
import torch
import transformers_runner
from families import read_family
from report import note, print_table
from workloads import Workload

from isobatch import LLM, SamplingParams

QUESTION = "Tell me about Richard Feynman."
MAX_NEIGHBOURS = 7
NEIGHBOUR_TOKENS = range(4, 65)


class Batch(NamedTuple):
    prompts: list[list[int]]
    watched: int
    n_tokens: int


Completion = tuple[tuple[int, float], ...]  # each token, with its log-probability


def make_batches(prompt: list[int], vocab_size: int, count: int, n_tokens: int) -> list[Batch]:
    rng = random.Random(0)
    batches = []
    for index in range(count):
        lengths = rng.choices(NEIGHBOUR_TOKENS, k=index % (MAX_NEIGHBOURS + 1))
        prompts = [rng.choices(range(vocab_size), k=length) for length in lengths]
        place = rng.randint(0, len(prompts))
        batches.append(Batch([*prompts[:place], prompt, *prompts[place:]], place, n_tokens))
    return batches


def likeliest(logits: Any) -> tuple[int, float]:
    shifted = np.asarray(logits, np.float64) - np.max(logits)
    return int(shifted.argmax()), -float(np.log(np.exp(shifted).sum()))


def on_isobatch(llm: LLM, batch: Batch) -> Completion:
    greedy = SamplingParams(temperature=0, max_tokens=batch.n_tokens, ignore_eos=True)
    result = llm.generate(batch.prompts, greedy, use_tqdm=False)[batch.watched]
    return tuple(zip(result.token_ids, result.logprobs, strict=True))


def on_llama(setting: llama_runner.Setting, vocab_size: int, batch: Batch) -> Completion:
    workload = Workload("", batch.prompts, [batch.n_tokens] * len(batch.prompts))
    runner = llama_runner.Runner(setting, workload, len(os.sched_getaffinity(0)))
    entries = [
        (token, position, sequence, position == len(prompt) - 1)
        for sequence, prompt in enumerate(batch.prompts)
        for position, token in enumerate(prompt)
    ]
    completion = []
    for _ in range(batch.n_tokens):
        runner.decode(entries)
        following = []
        for index, (_, position, sequence, wanted) in enumerate(entries):
            if wanted:
                pointer = llama_cpp.llama_get_logits_ith(runner.context, index)
                logits = np.ctypeslib.as_array(pointer, (vocab_size,))
                following.append((int(logits.argmax()), position + 1, sequence, True))
                if sequence == batch.watched:
                    completion.append(likeliest(logits))
        entries = following
    runner.close()
    return tuple(completion)


def on_transformers(model: Any, batch: Batch) -> Completion:
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = transformers_runner.generate_padded(model, batch.prompts, batch.n_tokens, **settings)
    return tuple(likeliest(step[batch.watched].numpy()) for step in output.logits)


def count(name: str, complete: Callable[[Batch], Completion], batches: list[Batch]) -> list[str]:
    note(name)
    completions = set(map(complete, batches))
    texts = {tuple(token for token, _ in completion) for completion in completions}
    return [name, str(len(texts)), str(len(completions))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    folder = arguments.model
    vocab_size = read_family(folder).vocab_size

    llm = LLM(folder, device="cpu")
    prompt = llm.tokenize_chat([{"role": "user", "content": QUESTION}])
    batches = make_batches(prompt, vocab_size, arguments.batches, arguments.tokens)
    rows = [count("isobatch, bf16", partial(on_isobatch, llm), batches)]

    llama_runner.start()
    with tempfile.TemporaryDirectory(prefix="isobatch-bench-") as work_folder:
        path = Path(work_folder, "F16.gguf")
        checkpoints.write_gguf(folder, path, gguf.GGMLQuantizationType.F16)
        for kind in "F16", "Q4_K_M":
            own = Path(work_folder, f"{kind}.gguf")
            if own != path:
                llama_runner.quantise(path, own, kind)
                llm = LLM(own, tokenizer=folder, device="cpu")
                rows.append(count(f"isobatch, {kind}", partial(on_isobatch, llm), batches))
            complete = partial(on_llama, llama_runner.Setting(llama_runner.Model(own)), vocab_size)
            rows.append(count(f"llama.cpp, {kind}", complete, batches))

    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        model = transformers_runner.load(folder, dtype)
        rows.append(count(f"transformers, {name}", partial(on_transformers, model), batches))
    print_table([[f"In {len(batches)} batches", "Completions", "Their log-probabilities"], *rows])


if __name__ == "__main__":
    main()
