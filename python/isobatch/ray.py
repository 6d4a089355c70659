"""A Ray Data stage that runs a dataset through one engine on each worker.

A row's result depends on nothing but the row, so the output is the same with any number of workers,
and when Ray gives a dead worker's rows to another.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray.data

from isobatch import LLM, SamplingParams
from isobatch._engine import Outcome
from isobatch._sampling import Request, fresh_seed

__all__ = ["generate"]

_INPUTS = ("prompt", "prompt_token_ids", "messages")
# Each column's field of a CompletionOutput, and its type.
_OUTPUTS = {
    "generated_text": ("text", pa.string()),
    "generated_tokens": ("token_ids", pa.list_(pa.int32())),
    "logprobs": ("logprobs", pa.list_(pa.float32())),
    "finish_reason": ("finish_reason", pa.string()),
    "seed": ("seed", pa.int64()),
    "fingerprint": ("fingerprint", pa.string()),
}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each message the keys of all the others in its block."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


class _Stage:
    def __init__(
        self, model: str, params: SamplingParams, date: str, engine_options: Mapping[str, Any]
    ) -> None:
        self.llm, self.params, self.date = LLM(model, **engine_options), params, date

    def _request(self, row: Mapping[str, Any]) -> Request:
        given = {key: row[key] for key in _INPUTS if row.get(key) is not None}
        if len(given) != 1:
            raise ValueError(f"a row needs exactly one of {', '.join(_INPUTS)}")
        prompt: Any = given
        if "messages" in given:
            prompt = self.llm.tokenize_chat(_without_nulls(given["messages"]), date=self.date)
        seed = self.params.seed if row.get("seed") is None else row["seed"]
        return self.llm._plan([prompt], dataclasses.replace(self.params, seed=seed))[0][0]

    def __call__(self, table: pa.Table) -> pa.Table:
        names = [name for name in (*_INPUTS, "seed") if name in table.column_names]
        if not set(names) & set(_INPUTS):
            raise ValueError(f"the dataset has none of the columns {', '.join(_INPUTS)}")
        outcomes: dict[int, Outcome] = {}
        requests: dict[int, Request] = {}
        for index, row in enumerate(table.select(names).to_pylist()):
            try:
                requests[index] = self._request(row)
            except (ValueError, TypeError) as error:
                outcomes[index] = ValueError(str(error).removeprefix("prompt 0: "))
        rows = list(requests)
        with contextlib.closing(self.llm._outcomes(list(requests.values()))) as results:
            for index, outcome in results:
                # A device that fails is no fault of the row's.
                if isinstance(outcome, RuntimeError):
                    raise outcome
                outcomes[rows[index]] = outcome

        ordered = [outcomes[index] for index in range(len(table))]
        columns = {name: table[name] for name in table.column_names}
        for name, (field, kind) in _OUTPUTS.items():
            columns[name] = pa.array([getattr(one, field, None) for one in ordered], kind)
        errors = [str(one) if isinstance(one, BaseException) else None for one in ordered]
        return pa.table(columns | {"error": pa.array(errors, pa.string())})


def generate(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    concurrency: int = 1,
    batch_size: int = 1024,
    num_gpus: float = 0,
    num_cpus: int = 1,
    engine_kwargs: Mapping[str, Any] | None = None,
    **ray_remote_args: Any,
) -> ray.data.Dataset:
    """Each row has a `prompt`, `prompt_token_ids` or `messages`, and perhaps its own `seed`.

    It gains generated_text, generated_tokens, logprobs, finish_reason, seed and fingerprint, or
    else an `error`. `num_gpus` and `num_cpus` are for each of the `concurrency` workers, and
    `engine_kwargs` are LLM's.
    """
    params = sampling_params or SamplingParams()
    if params.n != 1 or params.top_logprobs or params.logprobs:
        raise NotImplementedError("the stage gives one sample a row, without top_logprobs")
    # Chosen once, here, so that no worker chooses for itself.
    params = dataclasses.replace(params, seed=fresh_seed() if params.seed is None else params.seed)
    options = {
        "device": "cuda" if num_gpus else "cpu",
        "threads": num_cpus,
        **(engine_kwargs or {}),
    }
    name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(name, params, time.strftime("%Y-%m-%d"), options),
        compute=ray.data.ActorPoolStrategy(size=concurrency),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_gpus=num_gpus,
        num_cpus=num_cpus,
        **ray_remote_args,
    )
