"""The server, through the official client, against the command line."""

import http.client
import json
import shutil
import socket
from pathlib import Path

import openai
import pytest
from served import Server, events

from support import made_packed, made_pieces, made_tokenizers, tiny_models

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

QUESTION = [{"role": "user", "content": "Why is the sky blue? é🦀"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "parameters": {"type": "object", "properties": {"a": {"type": "number"}}},
        },
    }
]
# Tokens from which a test makes the model say what it likes.
PIECES = [
    "<think>\nhm",
    "m\n</th",
    "ink>\n\nSure. <tool",
    '_call>{"name": "add", "argum',
    'ents": {"a": 0.1}}</tool_call>',
]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(
    scope="module", params=["chat_model", pytest.param("real_model", marks=pytest.mark.heavy)]
)
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def server(isobatch, model):
    with Server(isobatch.path, "--model", model, "--served-model-name", "a/b") as running:
        yield running


def chat(server, **settings):
    asked = {"model": "a/b", "messages": QUESTION, "max_tokens": 12, "seed": 5} | settings
    return client_of(server).chat.completions.create(**asked)


def complete(server, **settings):
    return client_of(server).completions.create(
        **{"model": "a/b", "max_tokens": 8, "seed": 5} | settings
    )


def test_a_chat_equals_the_command_line(isobatch, model, server):
    request = {"messages": QUESTION, "max_tokens": 12, "seed": 5, "n": 2, "top_logprobs": 3}
    expected = isobatch.answer("generate", model, [request])
    answer = chat(server, n=2, logprobs=True, top_logprobs=3, extra_body={"return_token_ids": True})
    assert answer.system_fingerprint == expected[0]["fingerprint"]
    assert expected[0]["token_ids"] != expected[1]["token_ids"]
    for choice, line in zip(answer.choices, expected, strict=True):
        tokens = choice.logprobs.content
        assert (choice.message.content, choice.token_ids) == (line["text"], line["token_ids"])
        assert (choice.message.role, choice.finish_reason) == ("assistant", line["finish_reason"])
        assert choice.message.model_fields_set == {"role", "content", "refusal"}
        assert [token.logprob for token in tokens] == line["logprobs"]
        assert [[top.logprob for top in token.top_logprobs] for token in tokens] == [
            [value for _, value in top] for top in line["top_logprobs"]
        ]
        raw = b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")
        assert raw == server.ask("/detokenize", {"tokens": line["token_ids"]})[1]["prompt"]
    assert answer.usage.prompt_tokens == expected[0]["prompt_tokens"]
    assert answer.usage.completion_tokens == sum(len(line["token_ids"]) for line in expected)


def test_a_streamed_chat_equals_the_whole(server):
    whole = chat(server, n=2, logprobs=True)
    *chunks, last = chat(
        server, n=2, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(parts) > 1
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [
            token for part in parts for token in part.logprobs.content
        ] == choice.logprobs.content
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_streamed_completion_equals_the_whole(server):
    settings = {"prompt": ["One, two é", "Three"], "n": 2, "echo": True, "logprobs": 2}
    whole = complete(server, **settings)
    chunks = [chunk.choices[0] for chunk in complete(server, **settings, stream=True)]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [part for part in chunks if part.index == choice.index]
        assert choice.text.startswith(settings["prompt"][choice.index // 2])
        assert "".join(part.text for part in parts) == choice.text
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_stream_arrives_on_a_connection_that_asks_to_be_kept(server, version):
    body = json.dumps({"prompt": "a", "max_tokens": 1, "stream": True})
    head = f"POST /v1/completions HTTP/{version}\r\nConnection: Keep-Alive\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        with http.client.HTTPResponse(connection) as answer:
            answer.begin()
            assert answer.will_close == (version == "1.0")
            assert events(answer.read().decode())[-1]["choices"][0]["finish_reason"]


def test_echo_gives_the_logprobs_of_score(isobatch, model, server):
    ids = [40, 41, 42, 43, 44]
    (scored,) = isobatch.answer("score", model, [{"prompt_token_ids": ids}])
    logprobs = complete(server, prompt=ids, echo=True, logprobs=1, max_tokens=1).choices[0].logprobs
    assert len(logprobs.token_logprobs) == 6
    assert logprobs.token_logprobs[:5] == scored["logprobs"]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.top_logprobs[3][logprobs.tokens[3]] == scored["logprobs"][3]
    only = complete(server, prompt=[ids, ids[:1]], echo=True, logprobs=0, max_tokens=0)
    assert [choice.logprobs.token_logprobs for choice in only.choices] == [
        scored["logprobs"],
        [None],
    ]
    assert only.usage.completion_tokens == 0


def test_offsets_point_at_the_tokens(server):
    choice = complete(server, prompt="é to be", echo=True, logprobs=0, max_tokens=0).choices[0]
    last, offset = choice.logprobs.tokens[-1], choice.logprobs.text_offset[-1]
    assert choice.text[offset:] == last


def test_offsets_leave_out_the_space_that_a_tokenizer_adds(serve, tmp_path):
    made_pieces.save(tmp_path, "llama2", lambda file: file.pop("post_processor"))
    flags = ["--random-weights", "--config", "vocab_size=800", "--served-model-name", "a/b"]
    with serve("--tokenizer", tmp_path, *flags) as other:
        choice = complete(other, prompt="to be", echo=True, logprobs=0, max_tokens=0).choices[0]
    last, offset = choice.logprobs.tokens[-1], choice.logprobs.text_offset[-1]
    assert (choice.text, choice.text[offset:]) == ("to be", last)


def test_a_fallback_byte_does_not_hide_its_characters_token(serve, tmp_path):
    made_pieces.save(tmp_path, "llama2")
    vocabulary = made_pieces.describe("llama2")["model"]["vocab"]
    names = {"a": "a", "<0x61>": r"bytes:\x61", "▁": " ", "<0x20>": r"bytes:\x20", "<0x01>": "\x01"}
    settings = dict(allowed_token_ids=[*map(vocabulary.get, names)], logprobs_mode="processed")
    flags = ["--random-weights", "--config", "vocab_size=800", "--served-model-name", "a/b"]
    with serve("--tokenizer", tmp_path, *flags) as other:
        answer = complete(other, prompt="to", logprobs=5, max_tokens=1, extra_body=settings)
    assert answer.choices[0].logprobs.top_logprobs[0].keys() == set(names.values())


def test_a_stop_string_ends_both_forms(server):
    text = complete(server, prompt="Once", max_tokens=24).choices[0].text
    stop = text[len(text) // 2 :][:2]
    whole = complete(server, prompt="Once", max_tokens=24, stop=stop).choices[0]
    assert (whole.text, whole.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = complete(server, prompt="Once", max_tokens=24, stop=[stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text


def test_the_reported_seed_repeats_an_answer(server):
    first = complete(server, prompt=["a", "b"], seed=None)
    assert complete(server, prompt="a", seed=first.seed).choices[0] == first.choices[0]
    second = first.choices[1]
    assert complete(server, prompt="b", seed=second.seed).choices[0].text == second.text
    assert complete(server, prompt="a", seed=None).seed != first.seed


def test_usage_counts_cached_tokens(server):
    first, second = (complete(server, prompt=list(range(100, 170)), max_tokens=1) for _ in range(2))
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == 64
    assert first.choices == second.choices


def test_the_other_routes(isobatch, model, server):
    client = client_of(server)
    assert [one.id for one in client.models.list()] == [client.models.retrieve("a/b").id] == ["a/b"]
    assert server.ask("/health") == (200, {"status": "ok"})
    requests = [{"prompt": "é\0 x"}, {"messages": QUESTION}]
    for request, line in zip(requests, isobatch.answer("tokenize", model, requests), strict=True):
        answer = server.ask("/tokenize", request)[1]
        assert (answer["tokens"], answer["count"]) == (line["token_ids"], len(line["token_ids"]))
        assert server.ask("/detokenize", {"tokens": answer["tokens"]})[1]["prompt"] == line["text"]
    bare = server.ask("/tokenize", {"prompt": "é x", "add_special_tokens": False})[1]["tokens"]
    assert server.ask("/detokenize", {"tokens": bare})[1]["prompt"] == "é x"
    before = server.figure("generated_tokens_total")
    made = chat(server).usage.completion_tokens
    assert server.figure("generated_tokens_total") == before + made
    assert "sky" not in server.log()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("response_format", {"type": "yaml"}),
        ("reasoning_effort", 1),
        ("tool_choice", "required"),
        ("parallel_tool_calls", "no"),
        ("tools", TOOLS),  # these templates ignore them
        ("top_logprobs", 2),
        ("stream_options", {"include_usage": True}),
        ("temperature", -1),
        ("stream", "yes"),
        ("max_completion_tokens", 3),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(server, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, extra_body={name: value})
    assert caught.value.param == name
    assert name in caught.value.body["message"]


def test_neutral_values_and_text_parts_change_nothing(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    neutral = {
        "store": False,
        "user": "x",
        "safety_identifier": "x",
        "prompt_cache_key": "x",
        "metadata": {},
        "response_format": {"type": "text"},
        "tools": [],
        "stop": None,
    }
    assert chat(server, messages=parts, **neutral).choices == chat(server).choices


def test_errors_have_the_shape_of_openais(server):
    with pytest.raises(openai.NotFoundError) as caught:
        chat(server, model="other")
    assert caught.value.code == "model_not_found"
    for path, body, status, words in [
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "no JSON"),
        ("/v1/completions", [], 400, "JSON object"),
        ("/v1/completions", {}, 400, "prompt must be"),
        ("/v1/completions", {"prompt": [[1], [10**8]], "stream": True}, 400, "out of range"),
        ("/v1/completions", {"prompt": []}, 400, "empty"),
        ("/v1/completions", {"prompt": "a", "n": 2000}, 413, "1024"),
        ("/v1/completions", {"prompt": "a", "stop": ["ab"] * 2049}, 413, "4098 bytes"),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": [1] * 16385}, 413, "16384"),
        ("/v1/completions", b"[" * 65, 413, "64 deep"),
        ("/v1/completions", None, 405, "POST"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    ]:
        got, answer = server.ask(path, body)
        assert (got, list(answer["error"])) == (status, ["message", "type", "param", "code"])
        assert words in answer["error"]["message"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("{}", "the model has no chat template"),
        ('{"chat_template": "{% if 1 %}"}', "tokenizer_config.json: chat template: line 1"),
    ],
)
def test_a_client_is_not_told_the_models_folder(isobatch, chat_model, tmp_path, config, words):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(config)
    with Server(isobatch.path, "--model", folder, "--served-model-name", "a/b") as server:
        status, answer = server.ask("/v1/chat/completions", {"messages": QUESTION})
    assert status == 400
    assert answer["error"]["message"].startswith(words)


@pytest.fixture(scope="module")
def scripted(isobatch, tmp_path_factory):
    """A server whose template takes tools, and the settings that make it say PIECES and stop."""
    folder = tmp_path_factory.mktemp("scripted")
    tiny_models.write_model(folder, "llama3", vocab_size=320)
    template = (Path(__file__).parents[1] / "text/tools.jinja").read_text()
    made_tokenizers.save(folder, template=template, vocab_size=259)
    tokenizer = made_tokenizers.load(folder)
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = [tokenizer.token_to_id(piece) for piece in [*PIECES, "<|end|>"]]
    settings = {
        "logit_bias": {str(token): 1000 - 100 * rank for rank, token in enumerate(ids)},
        "presence_penalty": 2000,
        "extra_body": {"stop_token_ids": ids[-1:], "ignore_eos": True},
    }
    with Server(isobatch.path, "--model", folder, "--served-model-name", "a/b") as running:
        yield running, settings


def test_thinking_and_tool_calls_are_split_from_the_answer(scripted):
    server, settings = scripted
    whole = chat(server, tools=TOOLS, **settings).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.message.reasoning_content, whole.message.content) == ("hmm", "Sure.")
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 0.1}')
    assert whole.finish_reason == "tool_calls"

    parts = [chunk.choices[0] for chunk in chat(server, tools=TOOLS, stream=True, **settings)]
    assert "".join(getattr(part.delta, "reasoning_content", "") for part in parts) == "hmm"
    assert "".join(part.delta.content or "" for part in parts) == "Sure."
    (streamed,) = [call for part in parts for call in part.delta.tool_calls or []]
    assert (streamed.index, streamed.function.model_dump()) == (0, call.function.model_dump())
    assert parts[-1].finish_reason == "tool_calls"

    unparsed = chat(server, tools=TOOLS, tool_choice="none", **settings).choices[0]
    assert (unparsed.message.tool_calls, unparsed.finish_reason) == (None, "stop")
    assert unparsed.message.content.endswith("</tool_call>")


def test_tools_and_earlier_calls_reach_the_template(scripted):
    server, settings = scripted
    message = chat(server, tools=TOOLS, **settings).choices[0].message.model_dump()
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": "x", "content": "0.2"}]
    ids = server.ask("/tokenize", {"messages": messages, "tools": TOOLS})[1]["tokens"]
    prompt = server.ask("/detokenize", {"tokens": ids})[1]["prompt"]
    assert json.dumps(TOOLS[0], indent=4) in prompt
    assert 'add({"a": 0.1})' in prompt


def test_a_quantised_model_answers_as_at_the_command_line(isobatch, tmp_path):
    source = made_packed.write_source(tmp_path / "source")
    packed, _ = made_packed.write(source, tmp_path, made_packed.Awq(32))
    request = dict(messages=QUESTION, max_tokens=6, seed=1)
    (expected,) = isobatch.answer("generate", packed, [request])
    with Server(isobatch.path, "--model", packed, "--threads", 1) as server:
        (choice,) = server.ask("/v1/chat/completions", request | {"logprobs": True})[1]["choices"]
    assert [token["logprob"] for token in choice["logprobs"]["content"]] == expected["logprobs"]
