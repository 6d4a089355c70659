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

_BARE = _SKIP_SPECIAL = 1
_DTYPES = {"bfloat16": "bf16", "float32": "f32"}


def _free(memory: object) -> None:
    function("free", None, quick=True)(memory)


def _take_path(pointer: c_void_p) -> str | None:
    path = ctypes.cast(pointer, c_char_p).value
    _free(pointer)
    return None if path is None else os.fsdecode(path)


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
        self.folder = _take_path(create("model_locate", c_string("model", name), byref(locating)))
        fill(options, progress=progress, tokenizer=self._locate_tokenizer(tokenizer, locating))
        self.pointer = create("model_open", c_string("model", self.folder), byref(options))
        destroy = function("model_destroy", None)
        weakref.finalize(self, release, destroy, self.pointer).atexit = False

        self.info = function("model_describe", POINTER(_structs.ModelInfo))(self.pointer).contents
        self._tokenizer = c_void_p(function("model_tokenizer", c_void_p)(self.pointer))
        if self.info.notice:
            self.notices.append(self.info.notice.decode(errors="replace"))
        self.settings = self._read_settings()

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

    def _read_settings(self) -> dict[str, Any]:
        """generation_config.json, over the special tokens of config.json."""

        def read(name: str) -> dict[str, Any]:
            path = Path(self.folder or "", name)
            keys = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
            return {key: value for key, value in keys.items() if value is not None}

        tokens = {key: v for key, v in read("config.json").items() if key.endswith("_token_id")}
        return tokens | read("generation_config.json")

    def default_request(self) -> Any:
        request = make(_structs.Request)
        function("request_init", None, quick=True)(byref(request), self.pointer)
        return request

    def _call_tokenizer(self, name: str, *arguments: object) -> tuple[c_void_p, int]:
        if not self._tokenizer:
            raise ValueError("the model has no tokenizer: give token ids, or name a tokenizer")
        made, length = c_void_p(), c_size_t()
        call(f"tokenizer_{name}", self._tokenizer, *arguments, byref(made), byref(length))
        return made, length.value

    def _take_ids(self, ids: c_void_p, n_ids: int) -> list[int]:
        listed: list[int] = ctypes.cast(ids, POINTER(c_int32))[:n_ids]
        _free(ids)
        return listed

    def encode(self, text: str, bare: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        utf8 = text.encode()
        flags = _BARE if bare else 0
        return self._take_ids(*self._call_tokenizer("encode", utf8, c_size_t(len(utf8)), flags))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        date: str | None,
        parse_special: bool,
    ) -> list[int]:
        chat = make(
            _structs.Chat,
            messages_json=json.dumps(messages),
            variables_json=json.dumps(dict(variables)),
            date=date,
            parse_special=parse_special,
        )
        return self._take_ids(*self._call_tokenizer("encode_chat", byref(chat)))

    def decode(self, ids: np.ndarray, skip_special: bool) -> str:
        flags = _SKIP_SPECIAL if skip_special else 0
        text, n_bytes = self._call_tokenizer("decode", ids.ctypes, c_size_t(len(ids)), flags)
        decoded = ctypes.string_at(text, n_bytes).decode()
        _free(text)
        return decoded
