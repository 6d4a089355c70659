"""Padded batches as transformers has them: packed at the door, and padded on the way out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isobatch._frameworks import Array, framework_of, to_int32, to_numpy
from isobatch._library import integer
from isobatch._sampling import SamplingParams

# transformers' own, for what neither the call nor generation_config.json sets.
_DEFAULTS = dict(
    max_new_tokens=None,
    max_length=None,
    do_sample=False,
    temperature=1.0,
    top_k=50,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    num_return_sequences=1,
    eos_token_id=None,
    pad_token_id=None,
    seed=None,
)
_IN_PLACE_OF_NONE = _DEFAULTS | dict(top_k=0)
_DEFAULT_NEW_TOKENS = 20
_WITHOUT_EFFECT = (
    *("token_type_ids", "use_cache", "cache_implementation", "bos_token_id"),
    *("length_penalty", "early_stopping", "output_scores"),  # without beams, or a dict to return
)
# Values that ask for nothing that is not done anyway, as None does too.
_NEUTRAL: dict[str, Any] = dict(
    num_beams=1,
    min_length=0,
    min_new_tokens=0,
    no_repeat_ngram_size=0,
    typical_p=1.0,
    epsilon_cutoff=0.0,
    eta_cutoff=0.0,
    guidance_scale=1.0,
    encoder_repetition_penalty=1.0,
    bad_words_ids=[],
    suppress_tokens=[],
    begin_suppress_tokens=[],
    sequence_bias=[],
    stop_strings=[],
    forced_bos_token_id=None,
    forced_eos_token_id=None,
    exponential_decay_length_penalty=None,
    encoder_no_repeat_ngram_size=0,
    penalty_alpha=0.0,
    token_healing=False,
    **dict.fromkeys(("constraints", "dola_layers", "force_words_ids", "max_time", "top_h")),
    watermarking_config=None,
    return_dict_in_generate=False,
)


def choose_options(given: Mapping[str, Any], model_settings: Mapping[str, Any]) -> dict[str, Any]:
    """The call's keywords, over the model's, over transformers' defaults. None turns a key off."""
    # A trainer may leave its own seed in a config, and transformers does not sample from that.
    chosen = {**_DEFAULTS, **model_settings, "seed": None, **given}
    for key in sorted({*given, *_NEUTRAL} - {*_DEFAULTS, *_WITHOUT_EFFECT}):
        if chosen.get(key) is not None and (key not in _NEUTRAL or chosen[key] != _NEUTRAL[key]):
            source = "" if key in given else f", which the model sets: pass {key}=None"
            raise NotImplementedError(
                f"generate_padded does not support this value of {key}{source}"
            )
    options = {
        key: v if chosen[key] is None else chosen[key] for key, v in _IN_PLACE_OF_NONE.items()
    }
    ends = options["eos_token_id"]
    listed: Any = [] if ends is None else np.ravel(to_numpy("eos_token_id", ends))
    options["eos_token_id"] = to_int32("eos_token_id", listed).tolist()
    if options["pad_token_id"] is not None:
        options["pad_token_id"] = integer("pad_token_id", options["pad_token_id"])
    return options


def sampling_params(options: Mapping[str, Any], width: int) -> SamplingParams:
    n_new, max_length = options["max_new_tokens"], options["max_length"]
    if n_new is None and max_length is not None and max_length <= width:
        raise ValueError(f"max_length is {max_length}, and input_ids is already {width} wide")
    if n_new is None:
        n_new = _DEFAULT_NEW_TOKENS if max_length is None else max_length - width
    return SamplingParams(
        n=options["num_return_sequences"],
        max_tokens=n_new,
        temperature=options["temperature"] if options["do_sample"] else 0,
        stop_token_ids=options["eos_token_id"],
        ignore_eos=True,  # the engine's own end tokens include the tokenizer's
        **{key: options[key] for key in ("top_k", "top_p", "min_p", "repetition_penalty", "seed")},
    )


class PaddedBatch:
    def __init__(self, input_ids: Array, attention_mask: Array, pad_to_infer: int | None) -> None:
        self._given = input_ids
        given = to_numpy("input_ids", input_ids)
        self.ids, self._dtype = to_int32("input_ids", given, ndim=2), given.dtype
        if attention_mask is None:
            self.mask = self.ids != pad_to_infer
            return
        mask = to_numpy("attention_mask", attention_mask)
        if mask.shape != self.ids.shape:
            raise ValueError(f"attention_mask has shape {mask.shape}, and input_ids {given.shape}")
        if not np.isin(mask, (0, 1)).all():
            raise ValueError("attention_mask must hold only 0 and 1")
        self.mask = mask != 0

    def prompts(self) -> list[np.ndarray]:
        return [row[real] for row, real in zip(self.ids, self.mask, strict=True)]

    def with_completions(self, completions: Sequence[list[int]], n_each: int, pad: int) -> Array:
        """Each row's padding, then its prompt, then its completion, then `pad`."""
        padding_first = np.argsort(self.mask, axis=1, kind="stable")
        prompts = np.take_along_axis(self.ids, padding_first, axis=1).repeat(n_each, axis=0)
        new = np.full((len(completions), max(map(len, completions), default=0)), pad)
        for row, tokens in zip(new, completions, strict=True):
            row[: len(tokens)] = tokens
        dtype = np.promote_types(self._dtype, np.int32) if self.ids.size else np.int64
        return self.as_given(np.concatenate([prompts, new], axis=1).astype(dtype))

    def as_given(self, values: np.ndarray) -> Array:
        if not hasattr(self._given, "__dlpack__"):
            return values.tolist()
        return framework_of(self._given).from_host(values)
