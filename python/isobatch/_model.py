"""An isb_model, with its tokenizer."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from isobatch import _structs
from isobatch._capture import release
from isobatch._library import c_string, call, create, fill, function, make
from isobatch._reader import TO_GENERATE, Parsed, to_json

_SKIP_SPECIAL, _RAW = 1, 2
_DTYPES = {"bfloat16": "bf16", "float32": "f32", "float": "f32"}


def _free(memory: object) -> None:
    function("free", None, quick=True)(memory)


def _take_path(pointer: c_void_p) -> str | None:
    path = ctypes.cast(pointer, c_char_p).value
    _free(pointer)
    return None if path is None else os.fsdecode(path)


def _without_nulls(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.endswith("_token_id")}


def model_options(
    device: object, dtype: object, random_weights: bool, config: Mapping[str, Any], passes: int
) -> Any:
    name = str(dtype).removeprefix("torch.")
    overrides = [c_string("config", f"{key}={json.dumps(value)}") for key, value in config.items()]
    return make(
        _structs.ModelOptions,
        device=str(device),
        dtype=_DTYPES.get(name, name),
        random_weights=random_weights,
        config_overrides=(c_char_p * len(overrides))(*overrides),
        n_config_overrides=len(overrides),
        passes=passes,
    )


class Model:
    """It is freed with its last reference, so no thread can lose it in the middle of a call."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None,
        options: Any,
        report: Callable[[str, int, int], bool],
        overrides: Mapping[str, Any] | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        progress = _structs.ProgressFunction(
            lambda _, what, done, total: report(what.decode(errors="replace"), done, total)
        )
        notices: list[str] = []
        locating = make(
            _structs.LocateOptions,
            skip_weights=options.random_weights,
            progress=progress,
            opening=ctypes.addressof(options),
            notice=_structs.NoticeFunction(
                lambda _, message: notices.append(message.decode(errors="replace"))
            ),
        )
        self.notices = notices
        fill(options, tokenizer=tokenizer)  # so that the model's own need not be readable
        if adapter is not None:
            found = create("adapter_locate", c_string("adapter", adapter), byref(locating))
            fill(options, adapter=_take_path(found))
        self.folder = _take_path(create("model_locate", c_string("model", name), byref(locating)))
        base = _take_path(create("model_find_base", c_string("model", self.folder)))
        self._config_folder = base or self.folder or ""
        borrowed = self._locate_tokenizer(tokenizer, locating)
        self.tokenizer_folder = borrowed or self.folder
        self._spellings: dict[int, str] = {}
        fill(options, progress=progress, tokenizer=borrowed)
        self._options = options
        self.pointer = create("model_open", c_string("model", self.folder), byref(options))
        destroy = function("model_destroy", None)
        weakref.finalize(self, release, destroy, self.pointer).atexit = False

        self.info = function("model_describe", POINTER(_structs.ModelInfo))(self.pointer).contents
        self._tokenizer = c_void_p(function("model_tokenizer", c_void_p)(self.pointer))
        if self.info.notice:
            self.notices.append(self.info.notice.decode(errors="replace"))
        # An override of None stays: to generate_padded it means "off", not "the default".
        self.config = self._read_config() | dict(overrides or {})
        self.settings = self._read_settings()
        if options.no_sampling_defaults:
            self.settings = _special_tokens(self.settings)

    def _locate_tokenizer(self, name: str | os.PathLike[str] | None, locating: Any) -> str | None:
        folder, locating.skip_weights = c_string("model", self.folder), True
        if name is not None:
            named = c_string("tokenizer", name)
            return _take_path(create("tokenizer_locate", folder, named, byref(locating)))
        # One that is only borrowed comes from the cache if it can, and may be done without.
        for offline in (True, False):
            locating.offline = offline
            try:
                return _take_path(create("tokenizer_locate", folder, None, byref(locating)))
            except (OSError, ValueError) as error:
                cause = str(error)
        self.notices.append(f"running without a tokenizer: {cause}")
        return None

    def update_from(self, folder: str | os.PathLike[str]) -> None:
        call("model_update_from", self.pointer, c_string("weights", folder), byref(self._options))

    def read_file(self, name: str) -> dict[str, Any]:
        """The keys of one of the model's JSON files, but for those that are null."""
        path = Path(self._config_folder, name)
        return _without_nulls(json.loads(path.read_text("utf-8-sig")) if path.exists() else {})

    def _read_config(self) -> dict[str, Any]:
        """Without nulls. It comes from the library, since a GGUF file has no config.json."""
        text = create("model_config", self.pointer)
        keys = json.loads(ctypes.string_at(text))
        _free(text)
        return _without_nulls(keys)

    @property
    def text_config(self) -> dict[str, Any]:
        """What a multimodal model says of its text part. Empty for other models."""
        keys = self.config.get("text_config")
        return _without_nulls(keys) if isinstance(keys, dict) else {}

    def _read_settings(self) -> dict[str, Any]:
        """generation_config.json, over the special tokens of config.json, or else all of that."""
        config = _special_tokens(self.text_config) | self.config
        if "model_type" not in config:  # Mamba's own format names no end token
            config.setdefault("eos_token_id", 0)
        if not Path(self._config_folder, "generation_config.json").exists():
            return config
        return _special_tokens(config) | self.read_file("generation_config.json")

    def parse(self, request: Mapping[str, Any], purpose: int = TO_GENERATE) -> Parsed:
        if any(
            request.get(key) for key in ("prompt", "completion", "messages", "stop", "bad_words")
        ):
            self._require_tokenizer()
        return Parsed(self.pointer, request, purpose)

    def parse_settings(self, keys: Mapping[str, Any], purpose: int = TO_GENERATE) -> Parsed:
        return self.parse({**keys, "prompt_token_ids": []}, purpose)

    def _require_tokenizer(self) -> c_void_p:
        if not self._tokenizer:
            raise ValueError("the model has no tokenizer: give token ids, or name a tokenizer")
        return self._tokenizer

    def named_token(self, name: str) -> int | None:
        """The id of the tokenizer's "eos_token", "bos_token" and so on."""
        found = function("tokenizer_named_token")(self._require_tokenizer(), name.encode())
        return None if found < 0 else int(found)

    @property
    def chat_template(self) -> str | None:
        source = function("tokenizer_chat_template", c_char_p)(self._require_tokenizer())
        return None if source is None else str(source.decode())

    def _call_tokenizer(self, name: str, *arguments: object) -> tuple[c_void_p, int]:
        made, length = c_void_p(), c_size_t()
        call(f"tokenizer_{name}", self._require_tokenizer(), *arguments, byref(made), byref(length))
        return made, length.value

    def _take_text(self, name: str, *arguments: object) -> str:
        text, n_bytes = self._call_tokenizer(name, *arguments)
        decoded = ctypes.string_at(text, n_bytes).decode(errors="replace")
        _free(text)
        return decoded

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], date: str
    ) -> str:
        texts = dict(messages_json=to_json(messages), variables_json=to_json(variables))
        return self._take_text("render_chat", byref(make(_structs.Chat, date=date, **texts)))

    def spell(self, token: int) -> str | None:
        if self._tokenizer and token not in self._spellings:
            # Raw, since a whole text's first space may be dropped.
            ids = byref(c_int32(token))
            self._spellings[token] = self._take_text("decode", ids, c_size_t(1), _RAW)
        return self._spellings.get(token)

    def decode(self, ids: np.ndarray, skip_special: bool) -> str:
        flags = _SKIP_SPECIAL if skip_special else 0
        return self._take_text("decode", ids.ctypes, c_size_t(len(ids)), flags)
