"""A Ray Data stage that runs a dataset through one engine on each worker.

A row's result depends on nothing but the row and its seed, so the output is the same with any
number of workers, and when Ray gives a dead worker's rows to another.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import ray.data

from isobatch import LLM, SamplingParams
from isobatch._engine import Order, Outcome
from isobatch._sampling import Request, as_keys, samples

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


# The order in which clients write a message's keys. Arrow takes it from the block's first row.
_KEY_ORDER = ("role", "content", "id", "type", "text", "function", "name", "arguments")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _TEXT_PARTS


def _as_written(value: Any, key: str = "") -> Any:
    """Undoes what Arrow does to messages, or refuses what it may have changed past undoing.

    Arrow gives all of a block's objects the same keys in the same order, and makes integers floats
    beside a float.
    """
    if isinstance(value, list):
        return [_as_written(item, "a part" if _is_text_part(item) else key) for item in value]
    is_free_form = isinstance(value, dict) and key in ("arguments", "content")
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_free_form or (is_number and key != "index"):
        raise ValueError(
            f"Arrow may have changed {key or 'a list'} in messages to suit other rows: "
            "give messages as JSON text"
        )
    if not isinstance(value, dict):
        return value
    names = [*(name for name in _KEY_ORDER if name in value), *sorted(value.keys() - _KEY_ORDER)]
    return {name: _as_written(value[name], name) for name in names if value[name] is not None}


def _read_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """As keys of a request. A data frame's NaN is a missing value."""
    keys = {
        name: value
        for name, value in row.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    if sum(name in keys for name in _INPUTS) != 1:
        raise ValueError(f"a row needs exactly one of {', '.join(_INPUTS)}")
    if not isinstance(keys.get("tools", ""), str):
        raise ValueError("Arrow may have changed tools to suit other rows: give them as JSON text")
    for name in keys.keys() & {"messages", "tools"}:
        given = keys[name]
        keys[name] = json.loads(given) if isinstance(given, str) else _as_written(given)
    return keys


class _Stage:
    def __init__(
        self, model: str, settings: Mapping[str, Any], engine_options: Mapping[str, Any]
    ) -> None:
        self.llm, self.settings = LLM(model, **engine_options), settings

    def __call__(self, table: pa.Table) -> pa.Table:
        names = [name for name in (*_INPUTS, "tools", "seed") if name in table.column_names]
        if not set(names) & set(_INPUTS):
            raise ValueError(f"the dataset has none of the columns {', '.join(_INPUTS)}")
        outcomes: dict[int, Outcome] = {}
        requests: dict[int, Request] = {}
        dates: list[str | None] = [None] * len(table)
        for index, row in enumerate(table.select(names).to_pylist()):
            try:
                parsed = self.llm._model.parse({**self.settings, **_read_row(row)})
            except (ValueError, TypeError, NotImplementedError, RecursionError) as error:
                outcomes[index] = ValueError(str(error))
            else:
                (requests[index],) = samples(parsed.settings, parsed.token_ids, 1)
                dates[index] = parsed.date
        rows, order = list(requests), Order(list(requests.values()), streamed=False)
        with contextlib.closing(self.llm._worker.run(order)) as results:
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
        columns["template_date"] = pa.array(dates, pa.string())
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
    """Each row has a `prompt`, `prompt_token_ids` or `messages`, and perhaps `tools` and a `seed`.

    It gains generated_text, generated_tokens, logprobs, finish_reason, seed, fingerprint and
    template_date, or else an `error`. `num_gpus` and `num_cpus` are for each of the `concurrency`
    workers, and `engine_kwargs` are LLM's.
    """
    # The day is chosen once, here, so that no worker chooses for itself.
    settings = as_keys(sampling_params) | {"date": time.strftime("%Y-%m-%d")}
    if settings.get("n", 1) != 1 or settings.get("top_logprobs"):
        raise NotImplementedError("the stage gives one sample a row, without top_logprobs")
    if settings.get("prompt_logprobs") is not None:
        raise NotImplementedError("the stage gives no prompt_logprobs")
    for keyword in ("seed", "logprobs_mode"):
        if (engine_kwargs or {}).get(keyword) is not None:
            raise ValueError(f"give {keyword} in sampling_params, not in engine_kwargs")
    options = {
        "device": "cuda" if num_gpus else "cpu",
        "threads": num_cpus,
        **(engine_kwargs or {}),
    }
    name = os.path.abspath(model) if os.path.exists(model) else os.fspath(model)
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(name, settings, options),
        compute=ray.data.ActorPoolStrategy(size=concurrency),
        batch_size=batch_size,
        batch_format="pyarrow",
        num_gpus=num_gpus,
        num_cpus=num_cpus,
        **ray_remote_args,
    )
