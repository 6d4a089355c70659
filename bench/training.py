"""Policy beside transformers: the gap from the sampler, and a training pass's time and memory.

Also times the scoring of contexts that have four choices each. A folder that holds only its
config.json gets random weights.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isobatch import SamplingParams
from isobatch.training import Policy


def load(name: str, device: str) -> Any:
    if Path(name).is_dir() and not any(Path(name).glob("*.safetensors")):
        with torch.device(device):
            config = AutoConfig.from_pretrained(name)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)


def plain_logprobs(model: Any, ids: Any) -> Any:
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits
    flat = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none"
    )
    return -flat.view(len(ids), -1)


def in_turns(jobs: dict[str, Callable[[], object]], repeats: int, device: str) -> None:
    """Prints each job's median, and that as a multiple of the first's."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    peaks = dict.fromkeys(jobs, "")
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            if device != "cpu":
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            job()
            if device != "cpu":
                torch.cuda.synchronize()
                peaks[name] = f"  PyTorch's peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
            seconds[name].append(time.perf_counter() - start)
    medians = [statistics.median(timed[1:]) for timed in seconds.values()]
    for (name, timed), median in zip(seconds.items(), medians, strict=True):
        spread = f"({min(timed[1:]):.3f} to {max(timed[1:]):.3f})"
        print(f"  {name:32} {median:7.3f} s {spread} {median / medians[0]:5.2f}x{peaks[name]}")


def measure_gap(model: Any, policy: Policy, prompts: list[list[int]]) -> None:
    params = SamplingParams(n=4, max_tokens=64, ignore_eos=True, seed=0)
    results = policy.generate(prompts, params)
    rollouts = [(result.prompt_token_ids, one) for result in results for one in result.outputs]
    ids = torch.tensor([prompt + one.token_ids for prompt, one in rollouts], device=model.device)
    sampled = torch.tensor([one.logprobs for _, one in rollouts], device=model.device)
    with torch.no_grad():
        trainers = {"transformers": plain_logprobs(model, ids), "Policy": policy.logprobs(ids)}
    for name, logprobs in trainers.items():
        gaps = (logprobs[:, -sampled.shape[1] :] - sampled).abs()
        print(
            f"  {name:32} equals the sampler for {(gaps == 0).float().mean():.1%} of "
            f"{gaps.numel()} tokens; mean gap {gaps.mean():.4f}, largest {gaps.max():.3f}"
        )


def measure_pass(model: Any, policy: Policy, ids: Any, repeats: int) -> None:
    def train(logprobs: Callable[[], Any]) -> None:
        logprobs().mean().backward()
        model.zero_grad()

    model.train().gradient_checkpointing_enable()
    jobs: dict[str, Callable[[], object]] = {
        "transformers, checkpointed": lambda: train(lambda: plain_logprobs(model, ids)),
        "Policy": lambda: train(lambda: policy.logprobs(ids)),
    }
    in_turns(jobs, repeats, model.device.type)


def measure_choices(policy: Policy, contexts: list[list[int]], repeats: int) -> None:
    llm = policy.llm
    llm._before_running = lambda: None  # type: ignore[method-assign]  # as in a plain LLM

    def score(n_choices: int) -> None:
        llm.reset_prefix_cache()
        choices = [[token] * 5 for token in range(n_choices)]
        llm.score([one for one in contexts for _ in choices], choices * len(contexts))

    jobs: dict[str, Callable[[], object]] = {
        f"{len(contexts)} contexts, scored once": lambda: score(1),
        "with 4 choices each": lambda: score(4),
    }
    in_turns(jobs, repeats, "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or hub ids")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--contexts", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in flags.models:
        torch.manual_seed(0)
        model = load(name, flags.device)

        def random_ids(*shape: int, vocab_size: int = model.config.vocab_size) -> Any:
            return torch.randint(vocab_size, shape, device=flags.device)

        with Policy(
            model, dtype="bf16", tokenizer=False, cache_tokens=32768, speculate="off"
        ) as policy:
            print(f"{name} on {policy._info.device_name.decode()}", flush=True)
            measure_gap(model, policy, random_ids(8, 16).tolist())
            measure_pass(model, policy, random_ids(flags.batch, flags.length + 1), flags.repeats)
            measure_choices(policy, random_ids(flags.contexts, 1000).tolist(), flags.repeats)
        del model, policy


if __name__ == "__main__":
    main()
