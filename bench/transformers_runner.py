"""Runs workloads on transformers: as a left-padded batch, or by its continuous batching."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers
from families import Mamba2, read_family
from report import note
from safetensors.torch import load_file
from workloads import TEMPERATURE, TOP_K, TOP_P, Workload

SAMPLING = {"do_sample": True, "temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
MAMBA2_CHUNK = 16  # without its CUDA kernels, the default of 256 is many times slower
PAGE_TOKENS = 32


def load(folder: Path, dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    family = read_family(folder)
    if not isinstance(family, Mamba2):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    config = transformers.Mamba2Config(
        vocab_size=family.vocab_size,
        hidden_size=family.hidden,
        num_hidden_layers=family.n_layers,
        expand=family.inner // family.hidden,
        num_heads=family.n_heads,
        head_dim=family.inner // family.n_heads,
        n_groups=family.n_groups,
        state_size=family.state_width,
        conv_kernel=family.conv_width,
        tie_word_embeddings=family.tied,
        chunk_size=MAMBA2_CHUNK,
    )
    tensors = {
        name.replace(".embedding.", ".embeddings."): tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    return transformers.Mamba2ForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype
    )


def generate_padded(model: Any, prompts: list[list[int]], n_tokens: int, **settings: Any) -> Any:
    width = max(map(len, prompts))
    return model.generate(
        input_ids=torch.tensor([[0] * (width - len(p)) + p for p in prompts]),
        attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
        max_new_tokens=n_tokens,
        eos_token_id=None,
        pad_token_id=0,
        **settings,
    )


class Runner:
    def __init__(self, model: Any, workload: Workload, continuous: bool) -> None:
        self.model = model
        self.workload = workload
        self.continuous = continuous

    def __str__(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{dtype}, {'continuous batching' if self.continuous else 'padded'}"

    def run(self) -> float:
        """Returns the seconds taken."""
        if self.continuous:
            return self.run_continuously()
        start = time.perf_counter()
        workload = self.workload
        generate_padded(self.model, workload.prompts, max(workload.completion_lengths), **SAMPLING)
        return time.perf_counter() - start

    def run_continuously(self) -> float:
        workload = self.workload
        n_pages = len(workload.prompts) * (workload.longest // PAGE_TOKENS + 1)
        with self.model.continuous_batching_context_manager(
            generation_config=transformers.GenerationConfig(eos_token_id=-1, **SAMPLING),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                block_size=PAGE_TOKENS, num_blocks=n_pages, max_batch_tokens=512
            ),
        ) as manager:
            start = time.perf_counter()
            for prompt, length in zip(workload.prompts, workload.completion_lengths, strict=True):
                manager.add_request(prompt, max_new_tokens=length)
            results = [manager.get_result() for _ in workload.prompts]
            seconds = time.perf_counter() - start
        if sum(len(r.generated_tokens) for r in results) != sum(workload.completion_lengths):
            raise SystemExit("transformers did not finish the workload")
        return seconds


def time_product(dtype: torch.dtype) -> float:
    square = torch.ones(512, 512, dtype=dtype)
    torch.nn.functional.linear(square, square)
    start = time.perf_counter()
    torch.nn.functional.linear(square, square)
    return time.perf_counter() - start


def fastest(folder: Path, workload: Workload, threads: int) -> Runner:
    """In whichever of bf16 and fp32 this CPU multiplies faster."""
    torch.set_num_threads(threads)
    model = load(folder, min(torch.bfloat16, torch.float32, key=time_product))
    if isinstance(read_family(folder), Mamba2):
        return Runner(model, workload, continuous=False)

    def time_briefly(continuous: bool) -> float:
        runner = Runner(model, workload.shortened(), continuous)
        seconds = runner.run()
        note(f"  transformers {runner}, shortened: {seconds:.2f} s")
        return seconds

    return Runner(model, workload, min(True, False, key=time_briefly))
