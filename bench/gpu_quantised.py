"""Times quantised weights against bf16 on a GPU, and PyTorch's own quantised products.

    python bench/gpu_quantised.py MODEL_FOLDER [--sweep]

The folder needs only the config.json of a dense model like Llama: the weights are random. Our time
is that of a whole step, with attention and sampling. PyTorch's is that of the step's products
alone, from CUDA graphs, and its FP8 products are given inputs that are FP8 already.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import chain, product
from pathlib import Path

import isobatch_runner
import torch
from gpu import PROMPTS
from graph_timer import Timer
from report import note, print_table, ratios, spread, take_turns
from workloads import make_even_workload

# Each peer races with bf16 and our schemes of its width. All five caches would not fit in 80 GB.
HEATS = {"FP8": ["q8_0", "fp8"], "int4": ["q4_0", "mxfp4"]}
DECODED = [1, 32]
SWEPT = [1, 8, 16, 32, 64, 128, 256]
CONTEXT = 128
STEPS = 16
GROUP = 128
LAYERS = 4  # more than the L2 cache holds

Product = Callable[[], torch.Tensor]
Clock = Callable[[], float]  # gives milliseconds


def make_int4(n_rows: int, n_outputs: int, n_inputs: int) -> Product:
    codes = torch.randint(256, (n_outputs, n_inputs // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.randn(n_inputs // GROUP, n_outputs, 2, device="cuda").bfloat16()
    inputs = torch.randn(n_rows, n_inputs, device="cuda").bfloat16()
    return partial(torch._weight_int4pack_mm, inputs, packed, GROUP, scales)


def make_fp8(n_rows: int, n_outputs: int, n_inputs: int) -> Product:
    inputs, weights = (
        torch.randn(n, n_inputs, device="cuda").to(torch.float8_e4m3fn) for n in (n_rows, n_outputs)
    )
    one = torch.ones((), device="cuda")
    return partial(torch._scaled_mm, inputs, weights.T, one, one, out_dtype=torch.bfloat16)


def clock_products(
    make: Callable[[int, int, int], Product], config: dict[str, int], n_seqs: int, n_rows: int
) -> Clock:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = [(hidden + 2 * keys, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
    n_layers = LAYERS if n_rows == n_seqs else 1
    products = [make(n_rows, *shape) for shape in shapes * n_layers]
    layers = Timer(lambda: [multiply() for multiply in products][-1], 1)
    head = Timer(make(n_seqs, config["vocab_size"], hidden), 1)
    share = config["num_hidden_layers"] / n_layers
    return lambda: (share * layers.microseconds() + head.microseconds()) / 1e3


def race(clocks: dict[str, Clock], rounds: int) -> list[list[str]]:
    times = [own[1:] for own in take_turns(1 + rounds, *clocks.values())]
    return [
        [name, spread(own, 2), spread(ratios(times[0], own), 2, "x")]
        for name, own in zip(clocks, times, strict=True)
    ]


def time_job(
    models: dict[str, isobatch_runner.Model],
    config: dict[str, int],
    job: tuple[int, int],
    peer: str,
    rounds: int,
) -> list[list[str]]:
    n_seqs, n_tokens = job
    prefills = job == PROMPTS
    n_new = 1 if prefills else (rounds + 2) * (STEPS + 1) + n_seqs // 16
    workload = make_even_workload(config["vocab_size"], n_seqs, n_tokens, n_new)
    clocks: dict[str, Clock] = {}
    runners = []
    for name in ("bf16", *HEATS[peer]):
        model = models[name]
        if prefills:
            runners.append(isobatch_runner.Runner(model, workload, 0, 2 * workload.timed_tokens))
            clocks[name] = partial(lambda runner: 1e3 * runner.run(), runners[-1])
        else:
            decoding = isobatch_runner.Decoding(model, workload)
            runners.append(decoding.runner)
            clocks[name] = partial(lambda one: 1e3 * one.time_steps(STEPS), decoding)
    n_rows = n_seqs * n_tokens if prefills else n_seqs
    make = make_fp8 if peer == "FP8" else make_int4
    clocks[f"PyTorch's {peer} products"] = clock_products(make, config, n_seqs, n_rows)
    rows = race(clocks, rounds)
    for runner in runners:
        runner.close()
    return [[f"{'prefill' if prefills else 'decode'}, {workload.name}", *row] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sweep", action="store_true", help="decode 1 to 256 sequences")
    flags = parser.parse_args()
    config = json.loads((flags.model / "config.json").read_text())
    models = {
        scheme or "bf16": isobatch_runner.Model(flags.model, "cuda", True, quantize=scheme)
        for scheme in (None, *chain(*HEATS.values()))
    }
    jobs = [*((n_seqs, CONTEXT) for n_seqs in (SWEPT if flags.sweep else DECODED)), PROMPTS]
    rows = []
    for job, peer in product(jobs, HEATS):
        heat = time_job(models, config, job, peer, flags.rounds)
        note("\n".join(map(" ".join, heat)))
        rows += heat
    print(f"{torch.cuda.get_device_name()}, {flags.model.name}, {flags.rounds} rounds\n")
    print_table([["Job", "Weights", "ms", "Speed against bf16"], *rows])


if __name__ == "__main__":
    main()
