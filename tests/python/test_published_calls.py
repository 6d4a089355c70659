"""What a published template writes of an assistant's turn parses back to that turn."""

import ctypes
import itertools
import json
import os
import random
import re
import shutil
from ctypes import POINTER, c_bool, c_int64, c_size_t

import pytest

from isobatch import _structs
from isobatch._library import call, create, function
from support import made_tokenizers, published
from support.llms import open_llm
from support.made_chats import DAY

QUESTION = {"role": "user", "content": "Which?"}
TEXTS = [
    *["", " ", "a", "Zürich", "🦀", "12", "1.5", "true", "null", "None", "[1]", '{"a": 1}', "\n"],
    *['"', "'", "\\", "\\n", "\t", "x, y=1", "(", ")", "}", "<", "<b>", "]", ",", ":", "```"],
    *["<tool_call>", "</tool_call>", "</think>", "</parameter>", "</arg_value>", "[TOOL_CALLS]"],
]
SCHEMAS = {
    "text": {"type": "string"},
    "more_text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}], "type": "integer"},
    "rows": {"type": "array", "items": {"type": "object"}},
    "options": {"type": "object"},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": key} for key, schema in SCHEMAS.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": PARAMETERS}}
    for name in ("f", "get_weather", "look-up")
]
ENDS = r"(<\|(end|im_end|eot_id|end_of_text|tool_response)\|?>|<SPECIAL_12>|<｜end.*｜>|\s)*$"
# Where a syntax escapes nothing, these read as the end of a value or of a call.
AMBIGUOUS = (
    r"</arg_value>\s*</tool_call>|</tool_call>\s*<tool_call>|'\s*,\s*[^\s]*\s*=|'\s*\)\s*[],]"
)
ONE_CALL = ("Llama-3", "gpt-oss")


def writes_calls(template):
    return "tool_calls" in template


def random_text(draw):
    text = "".join(draw.choices(TEXTS, k=draw.choice([1, 1, 3, 12])))
    return random_text(draw) if re.search(AMBIGUOUS, text) else text


def random_value(draw, depth=0):
    scalars = [random_text(draw), draw.randrange(-9, 99), draw.random(), 1e-7, True, False, None]
    if depth == 2 or draw.random() < 0.6:
        return draw.choice(scalars)
    items = [random_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    return items if draw.random() < 0.5 else dict(zip(("k", "a key"), items, strict=False))


def random_call(draw):
    values = {
        "text": random_text(draw),
        "more_text": random_text(draw),
        "count": draw.choice([0, -7, 10**20]),
        "ratio": draw.uniform(-1, 1) * 10 ** draw.randrange(-9, 20),
        "flag": draw.random() < 0.5,
        "maybe": draw.choice([None, 3]),
        "rows": [{"k": random_value(draw)} for _ in range(draw.randrange(3))],
        "options": {"é": random_value(draw), "z": random_value(draw)},
    }
    arguments = dict(draw.sample(list(values.items()), draw.randrange(len(values))))
    called = {"name": draw.choice(TOOLS)["function"]["name"], "arguments": arguments}
    return {"id": "abcdefghi", "type": "function", "function": called}


def random_turn(draw, name):
    most = 2 if name == "R1-Distill-Qwen" else 3  # its template ends the turn after the second
    n_calls = 1 if name.startswith(ONE_CALL) else draw.randint(1, most)
    calls = [random_call(draw) for _ in range(n_calls)]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    if draw.random() < 0.5 and name != "Nemotron-Nano-12B-v2":  # it makes two turns of that
        turn["content"] = "I look."
    if draw.random() < 0.5:
        turn["reasoning_content"] = "Let me\nthink."
    return turn


def answer_of(name, turn):
    """What the model would generate after its prompt, without the end token."""
    prompt = published.render(name, [QUESTION], tools=TOOLS, enable_thinking=True)
    whole = published.render(
        name, [QUESTION, turn], tools=TOOLS, enable_thinking=True, add_generation_prompt=False
    )
    shared = re.sub("<[^>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    answer = re.sub(ENDS, "", whole[len(shared) :], count=1)
    is_open = "<think>" in prompt[len(shared) :]  # and the template has left the thinking out
    return "</think>" + answer.removeprefix("</think>") if is_open else answer


def parse(chat, pieces):
    """Through the C API: each part's kind, state, name and text."""
    parser = create("answer_parser_create", chat.pointer, c_int64(1), 0)
    for index, piece in enumerate(pieces, 1):
        text = piece.encode()
        call("answer_parser_feed", parser, text, c_size_t(len(text)), c_bool(index == len(pieces)))
    part_at = function("answer_parser_part", POINTER(_structs.AnswerPart))
    found = itertools.takewhile(bool, (part_at(parser, c_size_t(i)) for i in itertools.count()))
    parts = [
        (one.kind, one.state, one.name, ctypes.string_at(one.text.text, one.text.n_bytes).decode())
        for one in (pointer.contents for pointer in found)
    ]
    function("answer_parser_destroy", None)(parser)
    return parts


def cut(text, draw):
    ends = sorted(draw.choices(range(len(text) + 1), k=len(text) // 4))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


def with_template(text_model, folder, name):
    shutil.copytree(text_model, folder, dirs_exist_ok=True)
    made_tokenizers.save(folder, template=published.template_of(name), vocab_size=259)
    return open_llm(folder, config={"max_position_embeddings": 32768}, cache_tokens=32768)


@pytest.mark.parametrize("n_turns", [25, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", published.names(writes_calls))
def test_calls_parse_back_whole_and_in_pieces(text_model, tmp_path, name, n_turns):
    draw = random.Random(name)
    with with_template(text_model, tmp_path, name) as llm:
        request = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}, "date": DAY}
        chat = llm._model.parse(request | {"messages": [QUESTION]})
        assert "get_weather" in llm.detokenize(chat.token_ids)
    for _ in range(n_turns):
        turn = random_turn(draw, name)
        answer = answer_of(name, turn)
        parts = parse(chat, [answer])
        calls = [
            {"name": called.decode(), "arguments": json.loads(text)}
            for _, _, called, text in parts
            if called
        ]
        # As text, since Python holds 1 equal to True.
        expected = [one["function"] for one in turn["tool_calls"]]
        assert json.dumps(calls, sort_keys=True) == json.dumps(expected, sort_keys=True), answer
        content_kind = 0 if name == "gpt-oss-20b" else 1  # its template calls that analysis
        said = [(0, "Let me\nthink."), (content_kind, "I look.")]
        assert [(kind, text) for kind, _, called, text in parts if not called] == [
            (kind, text) for kind, text in said if text in answer
        ], answer
        assert parse(chat, list(answer)) == parts, answer
        assert parse(chat, cut(answer, draw)) == parts, answer


@pytest.mark.parametrize("name", published.names(writes_calls))
def test_earlier_calls_are_rendered_as_jinja2_renders_them(text_model, tmp_path, name):
    draw = random.Random(name)
    with with_template(text_model, tmp_path, name) as llm:
        for _ in range(5):
            turn = random_turn(draw, name)
            if "message.thinking" in published.template_of(name):
                turn["content"] = ""
            reply = {"role": "tool", "tool_call_id": "abcdefghi", "content": "wet"}
            messages = [QUESTION, turn, *[reply] * len(turn["tool_calls"])]
            ours = llm._model.render_chat(messages, {"tools": TOOLS}, DAY)
            assert ours == published.render(name, messages, tools=TOOLS)
