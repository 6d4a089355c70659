"""Tools, reasoning and /v1/responses, through real clients at their defaults."""

import json
import os

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import Server

from support.scripted import write_scripted_model

# Before these clients are imported: they must report to nobody.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}

NOTE = "a note that is long enough to be streamed"
ARGUMENTS = {"note": NOTE, "a": 2, "b": 3}
SCRIPTS = {
    "add": [
        *["<think>", "\nhm", "m\n", "</think>", "\n\nSure. ", "<tool_call>"],
        *['\n{"name": "add", "arguments": {"note": "', NOTE[:30], NOTE[30:]],
        *['", "a": 2, "b": 3}}\n', "</tool_call>"],
    ],
    "result": ["It is ", "five."],
    "person": ['{"name": "Ann", ', '"age": 31}'],
}
PARAMETERS = {
    "type": "object",
    "properties": {"note": {"type": "string"}, "a": {"type": "integer"}, "b": {"type": "integer"}},
}
FLAT_TOOL = {"type": "function", "name": "add", "parameters": PARAMETERS, "strict": False}
TOOL = {"type": "function", "function": {"name": "add", "parameters": PARAMETERS, "strict": False}}
ADD = [{"role": "user", "content": "add"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPTS, tags)


@pytest.fixture(scope="module")
def server(isobatch, model):
    flags = ["--served-model-name", "m", "--threads", 1]
    with Server(isobatch.path, "--model", model, *flags) as running:
        yield running


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_a_chat_streams_the_arguments_that_it_gives_whole(server):
    request = dict(model="m", messages=ADD, tools=[TOOL], seed=1)
    completions = client_of(server).chat.completions
    whole = completions.create(**request).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.message.reasoning_content, whole.message.content) == ("hmm", "Sure.")
    assert json.loads(call.function.arguments) == ARGUMENTS
    deltas = [chunk.choices[0].delta for chunk in completions.create(**request, stream=True)]
    first, *later = [piece for delta in deltas for piece in delta.tool_calls or []]
    assert (first.id, first.function.name) == (call.id, "add")
    assert len(later) >= 2
    assert {(one.index, one.id, one.function.name) for one in later} == {(0, None, None)}
    assert "".join(one.function.arguments for one in [first, *later]) == call.function.arguments


@pytest.mark.heavy
def test_every_door_gives_the_same_parts(isobatch, server, model):
    from isobatch import LLM, SamplingParams

    request = dict(messages=ADD, tools=[TOOL], seed=1, n=2)
    served = [one["message"] for one in server.ask("/v1/chat/completions", request)[1]["choices"]]
    line = {"custom_id": "a", "url": "/v1/responses"}
    line["body"] = {"input": "add", "tools": [FLAT_TOOL], "seed": 1}
    *printed, batched = isobatch.answer("generate", model, [request, line])
    with LLM(model, device="cpu", threads=1) as llm:
        (result,) = llm.chat(ADD, SamplingParams(seed=1, n=2), tools=[TOOL])
        (after,) = llm.chat([*ADD, result.message, {"role": "tool", "content": "5"}], tools=[TOOL])

    def parts(messages):
        return [
            [one[key] for key in ("reasoning_content", "content", "tool_calls")] for one in messages
        ]

    assert parts(served) == parts(printed) == parts(one.message for one in result.outputs)
    assert parts([batched]) == parts(served[:1])
    assert served[0]["tool_calls"][0]["id"] != served[1]["tool_calls"][0]["id"]
    assert (after.content, after.reasoning_content, after.tool_calls) == ("It is five.", None, [])


def test_a_response_is_the_same_whole_and_streamed(server):
    request = dict(model="m", input="add", tools=[FLAT_TOOL], extra_body={"seed": 1})
    responses = client_of(server).responses
    raw = responses.with_raw_response.create(**request).http_response.json()
    whole = Response.model_validate(raw)
    reasoning, message, call = whole.output
    assert (reasoning.content[0].text, message.content[0].text) == ("hmm", "Sure.")
    assert (call.name, json.loads(call.arguments), whole.status) == ("add", ARGUMENTS, "completed")
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    with responses.with_streaming_response.create(**request, stream=True) as stream:
        lines = [line for line in stream.iter_lines() if line]
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    texts = ["hmm", "Sure.", call.arguments]
    for index, text in enumerate(texts):
        own = [event for event in events if event.get("output_index") == index]
        assert "".join(event.get("delta", "") for event in own) == text
        assert own[-1]["item"] == events[-1]["response"]["output"][index]
        assert own[-1]["item"] | {"id": ""} == raw["output"][index] | {"id": ""}
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_text == "Sure."


def test_a_responses_items_make_the_prompt_of_a_chat(server):
    client = client_of(server)
    first = client.responses.create(model="m", input="add", tools=[FLAT_TOOL])
    call = first.output[-1]
    reply = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
    second = client.responses.create(
        model="m",
        instructions="Be brief.",
        input=[*ADD, *first.output, reply],
        tools=[FLAT_TOOL],
        reasoning={"effort": "low"},
        extra_body={"cache_salt": "items"},
    )
    assert second.output_text == "It is five."
    called = {"function": {"name": "add", "arguments": call.arguments}}
    turn = {"role": "assistant", "reasoning_content": "hmm", "content": "Sure."}
    messages = [{"role": "system", "content": "Be brief."}, *ADD, turn | {"tool_calls": [called]}]
    chat = {"messages": [*messages, {"role": "tool", "content": "5"}], "tools": [TOOL]}
    ids = server.ask("/tokenize", chat | {"reasoning_effort": "low"})[1]["tokens"]
    assert "}]low<|start|>" in server.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    assert second.usage.input_tokens == len(ids)


def test_a_call_that_is_cut_off_is_not_offered_as_one(server):
    request = dict(model="m", input="add", tools=[FLAT_TOOL], max_output_tokens=9)
    responses = client_of(server).responses
    whole = responses.create(**request)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.output_text.endswith(NOTE)
    assert "function_call" not in [item.type for item in whole.output]
    *_, last = responses.create(**request, stream=True)
    assert (last.type, last.response.output[2].status) == ("response.incomplete", "incomplete")


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("previous_response_id", "resp_1", 400),
        ("store", True, 400),
        ("background", True, 400),
        ("messages", ADD, 400),
        ("max_output_tokens", 0, 400),
        ("tools", [{"type": "web_search"}], 400),
        ("tool_choice", {"type": "function", "name": "absent"}, 400),
        ("include", ["message.output_text.logprobs"], 400),
        ("input", [], 400),
        ("input", [{"type": "item_reference", "id": "msg_1"}], 400),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": ""}]}], 400),
        ("input", ADD * 16385, 413),
    ],
)
def test_a_response_is_refused_by_its_parameter(server, name, value, status):
    got, answer = server.ask("/v1/responses", {"input": "add", name: value})
    assert (got, answer["error"]["param"]) == (status, name)
