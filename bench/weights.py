"""Times loading, updating, sleeping and waking on a GPU, with loading beside transformers'."""

import argparse
import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import checkout  # noqa: F401
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isobatch import LLM, SamplingParams

PROMPT = [*range(100)]
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)


def timed(what: str, work: Callable[[], Any], repeats: int) -> None:
    """What `work` returns is freed outside the timing."""
    seconds = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        made = work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if isinstance(made, LLM):
            made.close()
        if made is not None:
            del made
            gc.collect()
            torch.cuda.empty_cache()
    each = ", ".join(f"{one:.2f}" for one in seconds)
    print(f"{what:40} {statistics.median(seconds):6.2f} s   ({each})", flush=True)


def measure(trainer: Any, folder: str, cache_tokens: int, repeats: int) -> None:
    def load() -> LLM:
        with warnings.catch_warnings(action="ignore"):
            return LLM(folder, device="cuda", cache_tokens=cache_tokens, use_tqdm=False)

    def load_theirs() -> Any:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")

    timed("load, isobatch", load, repeats)
    timed("load, transformers", load_theirs, repeats)
    llm = load()
    loaded = llm.generate(PROMPT, PARAMS)

    def update() -> None:
        llm.update_weights(trainer.state_dict())

    def nap(level: int) -> None:
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            update()

    def check(what: str) -> None:
        if llm.generate(PROMPT, PARAMS) != loaded:
            raise SystemExit(f"{what} changed the results or the fingerprint")

    timed("sleep and wake, the first time", lambda: nap(1), 1)
    timed("sleep and wake", lambda: nap(1), repeats)
    check("sleeping")
    timed("update from bf16", update, repeats)
    check("an update with the same weights")
    timed("sleep at level 2, wake and update", lambda: nap(2), repeats)
    check("sleeping at level 2")
    trainer.float()
    timed("update from fp32", update, repeats)
    if llm.generate(PROMPT, PARAMS)[0].logprobs != loaded[0].logprobs:
        raise SystemExit("an update with the same weights in fp32 changed the results")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a folder or id with a config.json; the weights are random")
    parser.add_argument("--cache-tokens", type=int, default=65536)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(args.config)
        trainer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, {trainer.num_parameters() / 1e9:.2f}B parameters")
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_pretrained(folder, max_shard_size="5GB")
        measure(trainer, folder, args.cache_tokens, args.repeats)


if __name__ == "__main__":
    main()
