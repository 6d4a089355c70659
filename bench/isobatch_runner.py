"""Runs workloads on libisobatch.so. Structs end at the last field of isobatch.h that is used."""

import ctypes
import time
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    sizeof,
)
from pathlib import Path

from workloads import TEMPERATURE, TOP_K, TOP_P, Workload

FAILED = 4


class Error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 1024))


class ModelOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("dtype", c_char_p),
        ("random_weights", c_bool),
    )


class ModelInfo(Structure):
    _fields_ = (
        ("fingerprint", c_char_p),
        ("family", c_char_p),
        ("device", c_char_p),
        ("device_name", c_char_p),
        ("dtype", c_char_p),
        ("notice", c_char_p),
        ("vocab_size", c_int32),
        ("context_tokens", c_int32),
        ("n_parameters", c_uint64),
        ("weight_bytes", c_uint64),
        ("step_weight_bytes", c_uint64),
        ("cache_bytes_per_token", c_uint64),
        ("state_bytes_per_sequence", c_uint64),
    )


class EngineOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("threads", c_int32),
        ("max_batch", c_int32),
        ("max_step_tokens", c_int32),
        ("pad_to", c_int32),
        ("cache_tokens", c_int64),
        ("no_prefix_cache", c_bool),
    )


class Request(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("user", c_void_p),
        ("prompt", POINTER(c_int32)),
        ("n_prompt_tokens", c_size_t),
        ("score_from", c_size_t),
        ("max_tokens", c_int32),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("logit_bias", c_void_p),
        ("n_logit_bias", c_size_t),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("seed", c_int64),
        ("sample_index", c_int32),
        ("stop", c_void_p),
        ("n_stop", c_size_t),
        ("stop_token_ids", c_void_p),
        ("n_stop_token_ids", c_size_t),
        ("ignore_eos", c_bool),
    )


class Result(Structure):
    _fields_ = (
        ("id", c_uint64),
        ("user", c_void_p),
        ("finish", c_int),
        ("error", POINTER(Error)),
        ("seed", c_int64),
        ("n_prompt_tokens", c_size_t),
        ("n_cached_tokens", c_size_t),
        ("n_tokens", c_size_t),
        ("token_ids", POINTER(c_int32)),
        ("first_reported", c_size_t),
        ("n_reported", c_size_t),
        ("logprobs", POINTER(c_float)),
    )


class Model:
    def __init__(
        self, library: Path, folder: Path, device: str = "cpu", random_weights: bool = False
    ) -> None:
        self.library = ctypes.CDLL(str(library.resolve()))
        self.library.isb_model_describe.restype = POINTER(ModelInfo)
        self.library.isb_engine_next_result.restype = POINTER(Result)
        self.library.isb_engine_busy.restype = c_bool
        self.handle = c_void_p()
        options = ModelOptions(sizeof(ModelOptions), device.encode(), b"bf16", random_weights)
        self.call("isb_model_open", bytes(folder), byref(options), byref(self.handle))
        self.info: ModelInfo = self.library.isb_model_describe(self.handle).contents

    def call(self, function: str, *arguments: object) -> None:
        error = Error()
        if self.library[function](*arguments, byref(error)):
            raise SystemExit(error.message.decode())


class Runner:
    """An engine with default limits, for one workload."""

    def __init__(
        self, model: Model, workload: Workload, threads: int, cache_tokens: int = 0
    ) -> None:
        self.model = model
        self.workload = workload
        self.handle = c_void_p()
        options = EngineOptions(
            sizeof(EngineOptions),
            threads,
            cache_tokens=cache_tokens,
            no_prefix_cache=not workload.decode_only,
        )
        model.call("isb_engine_create", model.handle, byref(options), byref(self.handle))

    def close(self) -> None:
        self.model.library.isb_engine_destroy(self.handle)

    def submit(self, prompt: list[int], max_tokens: int, score_from: int = 0) -> None:
        request = Request(
            size=sizeof(Request),
            prompt=(c_int32 * len(prompt))(*prompt),
            n_prompt_tokens=len(prompt),
            score_from=score_from,
            max_tokens=max_tokens,
            repetition_penalty=1,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            top_p=TOP_P,
            ignore_eos=True,
        )
        self.model.call("isb_engine_submit", self.handle, byref(request), None)

    def step(self) -> list[Result]:
        self.model.call("isb_engine_step", self.handle)
        results = []
        while result := self.model.library.isb_engine_next_result(self.handle):
            if result.contents.finish == FAILED:
                raise SystemExit(result.contents.error.contents.message.decode())
            results.append(result.contents)
        return results

    def first_result(self) -> Result:
        while not (results := self.step()):
            pass
        return results[0]

    def score(self, prompt: list[int]) -> list[float]:
        """The log-probabilities of all but the first token of a prompt that fits one step."""
        self.submit(prompt, 0, score_from=1)
        result = self.first_result()
        return list(result.logprobs[: result.n_reported])

    def run(self) -> float:
        """Returns the seconds taken."""
        start = time.perf_counter()
        workload = self.workload
        for prompt, length in zip(workload.prompts, workload.completion_lengths, strict=True):
            self.submit(prompt, length)
        if workload.decode_only:
            self.first_result()
            start = time.perf_counter()
        while self.model.library.isb_engine_busy(self.handle):
            self.step()
        return time.perf_counter() - start
