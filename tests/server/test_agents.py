"""Tools, reasoning and /v1/responses, through real clients at their defaults."""

import asyncio
import json
import os
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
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
    "break": [
        '<tool_call>\n{"name": "add", "arguments": {"b": 1, "note": "',
        NOTE,
        '", "a": 2 3}}',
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


class Name(BaseModel):
    name: str
    age: int


class Person(BaseModel):
    """Someone who is mentioned."""

    name: str = Field(max_length=20)
    age: int
    mood: Literal["glad", "sad"] = "glad"


@pytest.fixture(scope="module")
def real_server(isobatch, real_model):
    flags = ["--served-model-name", "m", "--seed", 1, "--temperature", 0]
    with Server(isobatch.path, "--model", real_model, *flags) as running:
        yield running


ABOUT_ANN = 'Ann is 31 years old. Give her "name" and "age" as a JSON object.'


def test_the_real_model_fills_in_a_class_for_the_openai_client(real_server):
    client = client_of(real_server)
    messages = [{"role": "user", "content": ABOUT_ANN}]
    chat = client.chat.completions.parse(model="m", messages=messages, response_format=Person)
    person = chat.choices[0].message.parsed
    assert (person.name, person.age) == ("Ann", 31)
    assert (
        client.responses.parse(model="m", input=ABOUT_ANN, text_format=Person).output_parsed
        == person
    )
    with client.responses.stream(model="m", input=ABOUT_ANN, text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == person
    tools = [openai.pydantic_function_tool(Person)]
    forced = client.chat.completions.parse(
        model="m", messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert isinstance(forced.choices[0].message.tool_calls[0].function.parsed_arguments, Person)


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_the_real_model_fills_in_a_class_for_langchain(real_server, method):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="m", base_url=f"{real_server.url}/v1", api_key="none")
    person = chat.with_structured_output(Person, method=method).invoke(ABOUT_ANN)
    assert (person.name, person.age) == ("Ann", 31)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_an_agent_runs_its_tool_and_answers(server, api, streams):
    import agents

    seen = []

    @agents.function_tool
    def add(note: str, a: int, b: int) -> int:
        """Adds two numbers."""
        seen.append({"note": note, "a": a, "b": b})
        return a + b

    async def run(agent, question):
        if not streams:
            return await agents.Runner.run(agent, question)
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
        return result

    async def run_both():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent(name="a", instructions="Be brief.", model="m", tools=[add])
            return await run(agent, "add"), await run(agent.clone(output_type=Name), "person")

    agents.set_tracing_disabled(True)
    agents.set_default_openai_api(api)
    added, typed = asyncio.run(run_both())
    assert (seen, added.final_output) == ([ARGUMENTS], "It is five.")
    assert typed.final_output == Name(name="Ann", age=31)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_does_not_complete_a_call_that_broke_in_a_stream(server, use_responses_api):
    from langchain_openai import ChatOpenAI

    address = dict(base_url=f"{server.url}/v1", api_key="none")
    chat = ChatOpenAI(model="m", use_responses_api=use_responses_api, **address).bind_tools([TOOL])
    first, *later = chat.stream("break")
    message = sum(later, first)
    assert message.tool_calls == []
    assert NOTE in message.invalid_tool_calls[0]["args"]


def test_a_call_that_broke_in_a_stream_can_be_sent_back(server):
    completions = client_of(server).chat.completions
    asked = [{"role": "user", "content": "break"}]
    with completions.stream(model="m", messages=asked, tools=[TOOL]) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "stop"
    reply = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "no JSON"}
    after = completions.create(model="m", messages=[*asked, choice.message, reply], tools=[TOOL])
    assert after.choices[0].message.content == "It is five."


def test_content_after_thinking_keeps_the_space_that_its_rule_demands(server):
    request = {"messages": ADD, "structured_outputs": {"choice": [" yes"]}, "seed": 1}
    message = server.ask("/v1/chat/completions", request)[1]["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hmm", " yes")


def test_the_chat_command_keeps_thinking_out_of_a_pipe(isobatch, model):
    done = isobatch.run("chat", model, "--seed", 1, stdin="add\n")
    assert (done.stdout[:5], done.stderr.splitlines()[-1]) == ("Sure.", "hmm")


def test_a_given_template_decides_the_syntax_of_calls(serve, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}"
    )
    chat = {"messages": ADD, "tools": [{"type": "function", "function": {"name": "f"}}]}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "return_token_ids": True}
    with serve("--chat-template", tmp_path / "t.jinja", "--system", "S") as given:
        (choice,) = given.ask("/v1/chat/completions", chat | forced | {"seed": 1})[1]["choices"]
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        text = given.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    assert "system:Suser:add[TOOL_CALLS]f[ARGS]{" in text
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


def test_a_rule_overrules_what_the_model_would_say(server):
    narrow = PARAMETERS | {"properties": {"a": {"const": 7}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "add", "parameters": narrow, "strict": True}}
    request = {"messages": ADD, "tools": [tool], "seed": 1, "parallel_tool_calls": False}
    message = server.ask("/v1/chat/completions", request)[1]["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("hmm", "Sure.")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ['{"a": 7}']


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(server):
    odd = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    for strict, status in [(True, 400), (False, 200)]:
        function = {"name": "add", "parameters": odd, "strict": strict}
        request = {"messages": ADD, "tools": [TOOL | {"function": function}], "max_tokens": 1}
        got, answer = server.ask("/v1/chat/completions", request | {"tool_choice": "required"})
        assert got == status
        assert not strict or "uniqueItems" in answer["error"]["message"]


@pytest.mark.parametrize("body", [10**30, {"input": "add", "a\0": 1}])
def test_an_odd_body_is_the_clients_fault(server, body):
    assert server.ask("/v1/responses", body)[0] == 400
