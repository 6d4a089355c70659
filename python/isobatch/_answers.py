"""The library's parser of a chat's answers, which the commands and the server use too."""

import ctypes
import dataclasses
from ctypes import POINTER, c_bool, c_int64, c_size_t
from typing import Any

from isobatch import _structs
from isobatch._library import call, create, function
from isobatch._outputs import CompletionOutput
from isobatch._reader import Parsed

_REASONING, _CONTENT, _CALL = range(3)  # isb_part_kind
_WHOLE = 1  # isb_part_state


def with_parts(chat: Parsed, sample: CompletionOutput) -> CompletionOutput:
    texts = {_REASONING: "", _CONTENT: ""}
    calls: list[dict[str, Any]] = []
    written = sample.text.encode()
    part_at = function("answer_parser_part", POINTER(_structs.AnswerPart), quick=True)
    parser = create("answer_parser_create", chat.pointer, c_int64(sample.seed), sample.index)
    try:
        call("answer_parser_feed", parser, written, c_size_t(len(written)), c_bool(True))
        index = 0
        while found := part_at(parser, c_size_t(index)):
            part, index = found.contents, index + 1
            text = ctypes.string_at(part.text.text, part.text.n_bytes).decode()
            if part.kind != _CALL:
                texts[part.kind] += text
            elif part.state == _WHOLE:
                called = {"name": part.name.decode(), "arguments": text}
                calls.append({"id": part.id.decode(), "type": "function", "function": called})
    finally:
        function("answer_parser_destroy", None, quick=True)(parser)
    return dataclasses.replace(
        sample,
        content=texts[_CONTENT],
        reasoning_content=texts[_REASONING] or None,
        tool_calls=calls,
    )
