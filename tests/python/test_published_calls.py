"""What a published template writes of an assistant's turn parses back to that turn."""

import ctypes
import dataclasses
import itertools
import json
import os
import random
import re
import shutil
from ctypes import POINTER, c_bool, c_int64, c_size_t

import jsonschema
import numpy as np
import pytest

from isobatch import SamplingParams, _structs
from isobatch._library import call, create, function
from isobatch._sampling import Request
from support import made_tokenizers, published, tiny_models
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
THINKING_ENDS = ["</think>", "[/THINK]", "<channel|>", "<|end|>"]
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
    """Each of the template's tags is a special token, as most are in the real models."""
    template = published.template_of(name)
    made_tokenizers.save(folder, template=template, vocab_size=259)
    tokenizer = made_tokenizers.load(folder)
    tags = re.findall(r'</?[\w|｜▁"]+>|\[/?[A-Z_]+\]', template)
    tokenizer.add_special_tokens(["<|stop|>", *THINKING_ENDS, *sorted(set(tags))])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(text_model / "config.json", folder)
    sizes = {"max_position_embeddings": 32768, "vocab_size": tokenizer.get_vocab_size()}
    # <|end|> is a tag of gpt-oss's, and must end nothing.
    tiny_models.edit_json(folder / "tokenizer_config.json", eos_token="<|stop|>")
    config = sizes | {"num_hidden_layers": 1, "eos_token_id": tokenizer.token_to_id("<|stop|>")}
    return open_llm(folder, random_weights=True, config=config, cache_tokens=32768)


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
            assert ours == published.render(name, messages, tools=TOOLS, eos_token="<|stop|>")


STRICT_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "", "maxLength": 6},
        "days": {"type": "integer", "description": "", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "description": "", "enum": ["1", "true", "a'\"b"]},
        "wet": {"type": ["boolean", "null"], "description": ""},
        "zones": {
            "type": "array",
            "description": "",
            "items": {"type": "string", "maxLength": 3},
            "maxItems": 2,
        },
    },
    "required": ["city", "days", "unit", "wet", "zones"],
    "additionalProperties": False,
}
STRICT = {"description": "d", "parameters": STRICT_PARAMETERS, "strict": True}
STRICT_TOOLS = [{"type": "function", "function": {"name": name} | STRICT} for name in ("f", "g-2")]
NAMED = {"type": "function", "function": {"name": "g-2"}}


ONE_OF_EACH_SYNTAX = [
    *["Qwen3-0.6B", "Qwen3.5-27B", "GLM-4.5", "Gemma-4-E", "Mistral-Nemo", "Ministral-3"],
    *["DeepSeek-V3.1", "Kimi-K2", "LFM2.5", "Llama-3.2-Instruct", "gpt-oss-20b"],
]


def sizes_of_trials():
    everyone = published.names(writes_calls)
    if not published.PUBLISHED.is_dir():
        return [pytest.param(None, 0, marks=everyone[0].marks)]
    slow = [pytest.param(name, 32, marks=pytest.mark.slow) for name in everyone]
    return [(name, 3) for name in ONE_OF_EACH_SYNTAX] + slow


def ids_of(llm, tags):
    return [llm.tokenize(tag, add_special_tokens=False)[0] for tag in tags]


def check_call(made, names):
    assert made["function"]["name"] in names
    jsonschema.validate(json.loads(made["function"]["arguments"]), STRICT_PARAMETERS)


@pytest.mark.parametrize(("name", "n_samples"), sizes_of_trials())
def test_a_random_model_makes_the_calls_that_are_demanded(text_model, tmp_path, name, n_samples):
    with with_template(text_model, tmp_path, name) as llm:
        bias = dict.fromkeys(ids_of(llm, THINKING_ENDS), 4)  # so that the thinking ends soon
        bias |= dict.fromkeys(ids_of(llm, ["<|stop|>"]), 3)  # and the calls, before max_tokens
        params = SamplingParams(n=n_samples, seed=1, max_tokens=3000, logit_bias=bias)
        for options, names, most in [
            ({"tool_choice": NAMED}, {"g-2"}, 1),
            ({"tool_choice": "required", "parallel_tool_calls": False}, {"f", "g-2"}, 1),
            ({"tool_choice": "required"}, {"f", "g-2"}, 99),
        ]:
            (result,) = llm.chat([QUESTION], params, tools=STRICT_TOOLS, **options)
            for sample in result.outputs:
                assert 1 <= len(sample.tool_calls) <= most, sample.text
                assert (sample.content, sample.finish_reason) == ("", "stop"), sample.text
                for made in sample.tool_calls:
                    check_call(made, names)

        # With a format and a free choice, an answer is calls or else that format.
        params = dataclasses.replace(params, structured_outputs={"choice": ["yes", "no"]})
        (result,) = llm.chat([QUESTION], params, tools=STRICT_TOOLS)
        for sample in result.outputs:
            assert sample.content in ([""] if sample.tool_calls else ["yes", "no"]), sample.text
            for made in sample.tool_calls:
                check_call(made, {"f", "g-2"})


def rule_allows(llm, text, **options):
    """Whether the rule of a chat with these options lets the model write `text` and stop."""
    ids = [*llm.tokenize(text, add_special_tokens=False), *ids_of(llm, ["<|stop|>"])]
    chat = llm._model.parse(options | {"messages": [QUESTION], "logprobs_mode": "processed"})
    whole = np.concatenate([chat.token_ids, np.array(ids, np.int32)])
    settings = chat.settings
    settings.max_tokens = 0
    request = Request(
        settings, whole, score_from=len(whole) - len(ids), completion_from=len(whole) - len(ids)
    )
    try:
        ((scored,),) = llm._complete([[request]], lambda _, outputs: outputs, use_tqdm=False)
    except ValueError as error:  # it has gone on past a token that the rule forbids
        if "allows no token" in str(error):
            return False
        raise
    return min(scored.logprobs) > -np.inf


@pytest.mark.parametrize("name", published.names(writes_calls))
def test_a_strict_tool_allows_the_templates_calls_but_no_wrong_one(text_model, tmp_path, name):
    def answer(days):
        arguments = {"city": "Bern", "days": days, "unit": "1", "wet": True, "zones": ["a"]}
        called = {"name": "f", "arguments": arguments}
        calls = [{"id": "abcdefghi", "type": "function", "function": called}]
        text = answer_of(name, {"role": "assistant", "content": "", "tool_calls": calls})
        if name == "R1-Distill-Qwen":  # its template forgets this after a single call
            text += "<｜tool▁calls▁end｜>"
        if name == "LFM2.5":  # the rule takes the quotes within which it can escape
            text = text.replace("'", '"')
        return text.replace(', "id": "abcdefghi"', "")

    options = {"tools": STRICT_TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
    with with_template(text_model, tmp_path, name) as llm:
        assert rule_allows(llm, answer(3), **options), answer(3)
        assert not rule_allows(llm, answer(10), **options)
        words = answer_of(name, {"role": "assistant", "content": "No <need>."})
        # These templates write an earlier answer without its channel, or the end of its thinking.
        words = {
            "gpt-oss-20b": "<|channel|>final<|message|>No.",
            "Nemotron-Nano-12B-v2": "</think>No.",
        }.get(name, words)
        assert rule_allows(llm, words, **options), words
