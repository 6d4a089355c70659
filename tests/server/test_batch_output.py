"""--output-format openai answers each line of a batch as the server would."""

import json

import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from served import Server

from support.jobs import Job

TEMPLATE = """{{ strftime_now('%Y %m %d') }}{{ tools | tojson if tools }}
{%- for message in messages %}<|start|>{{ message.content }}<|end|>{% endfor %}"""
HELLO = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ASKED = [
    (CHAT, {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2}),
    (CHAT, {"messages": HELLO, "n": 2, "prompt_logprobs": 1, "return_token_ids": True}),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}], **ONE_CALL}),
    (COMPLETIONS, {"prompt": ["a" * 70, "é"], "n": 2, "echo": True, "logprobs": 1}),
    (COMPLETIONS, {"prompt": "a" * 70, "echo": True, "max_tokens": 0}),
    (RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_object"}}}),
    (CHAT, {"messages": HELLO, "store": True}),
    (COMPLETIONS, {"prompt": [[1], [9999]]}),
    (COMPLETIONS, {"prompt": "a", "n": 2, "logit_bias": dict.fromkeys(range(320), -1e39)}),
    (CHAT, {"messages": HELLO, "n": 2000}),
]
LINES = [
    json.dumps({"custom_id": f"r{i}", "method": "POST", "url": url, "body": body})
    for i, (url, body) in enumerate(ASKED)
]


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    return ["--max-tokens", 5, "--chat-template", tmp_path / "chat.jinja", "--system", "Be brief."]


def steady(value):
    """Without what varies between the server's repeats. A call's id does not."""
    if isinstance(value, list):
        return [steady(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("created", "created_at", "cached_tokens", "" if "function" in value else "id")
    return {key: None if key in varying else steady(item) for key, item in value.items()}


def test_each_body_is_the_servers(isobatch, chat_model, tmp_path, flags):
    flags += ["--seed", 1, "--date", "2031-02-03"]
    unreadable = ['{"custom_id": "cut", ', '{"prompt": "a"}', "[1]"]
    job = Job(isobatch, chat_model, tmp_path, LINES + unreadable, flags=flags)
    job.arguments += ["--output-format", "openai"]
    lines = [json.loads(line) for line in job.unbroken().splitlines()]
    assert {tuple(line) for line in lines} == {("id", "custom_id", "response", "error")}
    assert [line["custom_id"] for line in lines] == [f"r{i}" for i in range(10)] + ["cut", 11, 12]
    assert len({line["id"] for line in lines}) == len(lines)
    assert len({line["response"]["request_id"] for line in lines}) == len(lines)
    statuses = [line["response"]["status_code"] for line in lines]
    assert statuses == [200] * 6 + [400] * 3 + [413] + [400] * 3

    with Server(isobatch.path, "--model", chat_model, "--threads", 1, *flags) as server:
        for (url, body), line in zip(ASKED, lines, strict=False):
            status, served = server.ask(url, body)
            response = line["response"]
            assert (response["status_code"], steady(response["body"])) == (status, steady(served))
    for (url, _), line in zip(ASKED, lines[:6], strict=False):
        body = line["response"]["body"]
        assert line["error"] is None
        if (
            url == COMPLETIONS
        ):  # as at OpenAI, an echo's first token has nulls that its type forbids
            body |= {"choices": [one | {"logprobs": None} for one in body["choices"]]}
        {CHAT: ChatCompletion, COMPLETIONS: Completion, RESPONSES: Response}[url].model_validate(
            body
        )
    assert lines[2]["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    for number, line in enumerate(lines[6:], 7):
        error = ErrorObject.model_validate(line["response"]["body"]["error"])
        assert line["error"] == {"code": error.type, "message": f"line {number}: {error.message}"}


def test_it_resumes_to_the_unbroken_file(isobatch, chat_model, tmp_path, flags):
    flags += ["--output-format", "openai"]
    job = Job(isobatch, chat_model, tmp_path, LINES, flags=[*flags, "--seed", 1])
    job.run("--cache-tokens", 64, "--date", "2031-02-03")
    assert b"raise cache_tokens" in job.output.read_bytes()
    job.run("--resume")
    job.arguments += ["--date", "2031-02-03"]
    whole = job.unbroken()
    assert job.output.read_bytes() == whole
    for n_bytes in (len(whole) - 1, len(whole) // 2, 3):
        job.cut(n_bytes)
        job.run("--resume", "--max-batch", 2)
        assert job.output.read_bytes() == whole
    assert "--served-model-name was" in job.refusal("--served-model-name", "other")
    assert "--system was" in job.refusal("--system", "Be long.")
    (tmp_path / "chat.jinja").write_text(TEMPLATE + "{# edited #}")
    assert "--chat-template was" in job.refusal()


def test_lines_that_the_journal_lost_give_their_seeds_and_date(
    isobatch, chat_model, tmp_path, flags
):
    job = Job(isobatch, chat_model, tmp_path, LINES, flags=[*flags, "--output-format", "openai"])
    job.run("--date", "2031-02-03")
    whole = job.output.read_bytes()
    job.journal.write_bytes(b"")
    job.run("--resume")
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize("words", [["score"], ["generate", "-p", "a"], ["generate", "--digest"]])
def test_it_is_only_for_a_batch(isobatch, words):
    done = isobatch.run(*words, "-m", "absent", "--output-format", "openai", status=2)
    assert "OpenAI batch file" in done.stderr
