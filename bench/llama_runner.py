"""Runs workloads on llama.cpp, through llama-cpp-python's low-level calls."""

import ctypes
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
from workloads import TEMPERATURE, TOP_K, TOP_P, Workload

BATCH_TOKENS = 2048  # llama.cpp's default; it computes 512 at a time

# A token, its position, its sequence, and whether its logits are wanted.
Entry = tuple[int, int, int, bool]


def start() -> str:
    """Returns the features that llama.cpp was compiled with."""
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    llama_cpp.llama_backend_init()
    return str(llama_cpp.llama_print_system_info().decode())


def quantise(source: Path, path: Path, kind: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise SystemExit(f"llama.cpp cannot quantise {source}")


class Model:
    def __init__(self, path: Path, mapped: bool = False) -> None:
        self.path = path
        self.name = path.stem
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        # Mapped weights can be dropped from memory between turns, and then be read from disk.
        if not mapped:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self.attends = not llama_cpp.llama_model_is_recurrent(self.handle)

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)


@dataclass(frozen=True)
class Setting:
    model: Model
    flash: bool = True
    unified: bool = False

    def __str__(self) -> str:
        flash = f", flash attention {'on' if self.flash else 'off'}" if self.model.attends else ""
        return self.model.name + flash + (", unified cache" if self.unified else "")


class Runner:
    """A context for one workload."""

    def __init__(self, setting: Setting, workload: Workload, threads: int) -> None:
        self.setting = setting
        self.workload = workload
        # What all but the last token of a decode_only prompt leave in memory. To save a long
        # prefill, it may be taken from a runner with the same choice of flash attention.
        self.saved_prompt: ctypes.Array[ctypes.c_uint8] | None = None

        params = llama_cpp.llama_context_default_params()
        params.n_seq_max = len(workload.prompts)
        params.n_ctx = params.n_seq_max * -(-workload.longest // 256) * 256
        params.n_batch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(setting.flash)
        params.kv_unified = setting.unified
        self.context = llama_cpp.llama_init_from_model(setting.model.handle, params)
        if not self.context:
            raise SystemExit(f"llama.cpp cannot make a context for {setting}")
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)

        self.sampler = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_default_params()
        )
        for stage in (
            llama_cpp.llama_sampler_init_top_k(TOP_K),
            llama_cpp.llama_sampler_init_temp(TEMPERATURE),
            llama_cpp.llama_sampler_init_top_p(TOP_P, 1),
            llama_cpp.llama_sampler_init_dist(0),
        ):
            llama_cpp.llama_sampler_chain_add(self.sampler, stage)

    def close(self) -> None:
        llama_cpp.llama_sampler_free(self.sampler)
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)

    def decode(self, entries: list[Entry]) -> None:
        batch = self.batch
        batch.n_tokens = len(entries)
        tokens, positions, counts, wanted = batch.token, batch.pos, batch.n_seq_id, batch.logits
        for i, entry in enumerate(entries):
            tokens[i], positions[i], batch.seq_id[i][0], wanted[i] = entry
            counts[i] = 1
        if llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode failed for {self.setting}")

    def advance(self, entries: list[Entry]) -> list[Entry]:
        """Runs the entries, and samples the next one of each sequence whose logits are wanted."""
        following = []
        for first in range(0, len(entries), BATCH_TOKENS):
            part = entries[first : first + BATCH_TOKENS]
            self.decode(part)
            for i, (_, position, sequence, wanted) in enumerate(part):
                if wanted:
                    token = llama_cpp.llama_sampler_sample(self.sampler, self.context, i)
                    following.append((token, position + 1, sequence, True))
        return following

    def score(self, prompt: list[int]) -> list[float]:
        """The log-probabilities of all but the first token of a short prompt."""
        llama_cpp.llama_memory_clear(self.memory, False)
        self.decode([(token, position, 0, True) for position, token in enumerate(prompt)])
        vocab = llama_cpp.llama_model_get_vocab(self.setting.model.handle)
        shape = (len(prompt), llama_cpp.llama_vocab_n_tokens(vocab))
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)
        return [
            float(row[token] - np.logaddexp.reduce(row.astype(np.float64)))
            for row, token in zip(logits, prompt[1:], strict=False)
        ]

    def restore_prompt(self) -> None:
        """A recurrent state cannot be wound back, so it is loaded from a copy."""
        if self.saved_prompt is None:
            start = self.workload.prompts[0][:-1]
            self.advance([(token, position, 0, False) for position, token in enumerate(start)])
            size = llama_cpp.llama_state_seq_get_size(self.context, 0)
            self.saved_prompt = (ctypes.c_uint8 * size)()
            llama_cpp.llama_state_seq_get_data(self.context, self.saved_prompt, size, 0)
        elif not llama_cpp.llama_state_seq_set_data(
            self.context, self.saved_prompt, len(self.saved_prompt), 0
        ):
            raise SystemExit(f"llama.cpp cannot restore a prompt for {self.setting}")

    def run(self, limit_seconds: float = math.inf) -> float:
        """Returns the seconds taken, or infinity if it gave up at the limit."""
        workload = self.workload
        llama_cpp.llama_memory_clear(self.memory, False)
        first = len(workload.prompts[0]) - 1 if workload.decode_only else 0
        if workload.decode_only:
            self.restore_prompt()
        entries = [
            (prompt[position], position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(workload.prompts)
            for position in range(first, len(prompt))
        ]
        started = time.perf_counter()
        entries = self.advance(entries)
        if workload.decode_only:
            started = time.perf_counter()
        for n_generated in range(1, max(workload.completion_lengths)):
            if time.perf_counter() - started > limit_seconds:
                return math.inf
            going = [e for e in entries if workload.completion_lengths[e[2]] > n_generated]
            entries = self.advance(going)
        return time.perf_counter() - started


def time_from_start(path: Path, workload: Workload, threads: int) -> float:
    """Seconds to map the weights, make a context and run the workload."""
    start = time.perf_counter()
    model = Model(path, mapped=True)
    runner = Runner(Setting(model), workload, threads)
    runner.run()
    seconds = time.perf_counter() - start
    runner.close()
    model.close()
    return seconds
