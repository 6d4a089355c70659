"""A request means one thing at every door: commands, batch files, the server, Python and Ray."""

import contextlib
import json
import random
import shutil
import time

import pyarrow
import pytest
from served import Server, events
from transformers import AutoTokenizer

from isobatch import SamplingParams
from support import made_tokenizers, tiny_models
from support.device import DEVICE
from support.llms import open_llm, saying

FLAGS = ("--device", DEVICE, "--cache-tokens", 4096)
DATE = "2031-02-03"
TEMPLATE = """{{ strftime_now('%d %b %Y %H:%M') if dated }}{{ tools | tojson if tools is not none }}
{% for message in messages %}<|start|>{{ message.role }}{{ message.name }}:{{ message.content }}
{%- if 'reasoning_content' in message %}({{ message.reasoning_content }}){% endif %}
{%- if 'tool_calls' in message %}{% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endif %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>{{ mood }}{{ tone }}{% endif %}"""
SCHEMA = {"maximum": 2**64 - 1, "multipleOf": 0.1, "a\0b": 1e22}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
ARGUMENTS = {"y": 1, "x": 19.99, "big": 2**70}


def call_of(arguments, **more):
    return {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}} | more


# Each as clients send it, and as a template should see it.
MESSAGES = [
    ({"role": "user", "content": "é 🦀"},) * 2,
    ({"role": "developer", "content": "Be"}, {"role": "system", "content": "Be"}),
    (
        {"role": "user", "name": None, "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "user", "content": "a\nb"},
    ),
    (
        {"role": "assistant", "content": None, "tool_calls": [call_of(json.dumps(ARGUMENTS))]},
        {"role": "assistant", "content": "", "tool_calls": [call_of(ARGUMENTS)]},
    ),
    (
        {"role": "assistant", "tool_calls": [{"function": {"arguments": "", "name": "f"}}]},
        {"role": "assistant", "content": "", "tool_calls": [call_of({})]},
    ),
    (
        {"role": "assistant", "content": "c", "tool_calls": [], "reasoning_content": None},
        {"role": "assistant", "content": "c"},
    ),
    (
        {"role": "assistant", "content": None, "refusal": "No", "reasoning": "hm", "audio": None},
        {"role": "assistant", "content": "No", "reasoning_content": "hm"},
    ),
    ({"role": "tool", "tool_call_id": "1", "content": "2"},) * 2,
]
SETTINGS = dict(
    temperature=[0, 0.7, 1],
    top_k=[-1, 3, 40.0],
    top_p=[0.5, 1],
    min_p=[0.1],
    repetition_penalty=[1.5],
    presence_penalty=[0.5],
    frequency_penalty=[-0.3],
    logit_bias=[{5: 3, 257: 2.5}],
    stop=["a", ["<|end|>", "e"]],
    stop_token_ids=[[7, 9]],
    ignore_eos=[True],
    logprobs_mode=["processed"],
    cache_salt=["s"],
    min_tokens=[3, 10],
    allowed_token_ids=[[5, 7, 9, 64, 65, 68, 257, 258], list(range(0, 259, 2))],
    bad_words=[["a", "bb"], ["e", " ab"]],
    skip_special_tokens=[False],
    include_stop_str_in_output=[True],
    prompt_logprobs=[0, 2],
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors")
    tiny_models.write_model(folder, "llama3", tiny_models.ROUND, vocab_size=264)
    return made_tokenizers.save(folder, template=TEMPLATE, vocab_size=259)


@pytest.fixture(scope="module")
def llm(model):
    with open_llm(model) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(isobatch, model):
    with Server(isobatch.path, "--model", model, *FLAGS) as running:
        yield running


def run_stage(model, rows, params):
    from isobatch._sampling import as_keys
    from isobatch.ray import _Stage

    stage = _Stage(str(model), as_keys(params), dict(device=DEVICE, cache_tokens=4096))
    return stage(pyarrow.Table.from_pylist(rows)).to_pylist()


def make_request(seed):
    """The chat's keys, the sampler's keys, and the messages that the template should see."""
    draw = random.Random(seed)
    given, seen = zip(*draw.choices(MESSAGES, k=draw.randint(1, 4)), strict=True)
    chat = {"messages": list(given)} | ({"tools": TOOLS} if draw.random() < 0.4 else {})
    keys = {key: draw.choice(SETTINGS[key]) for key in draw.sample(sorted(SETTINGS), 6)}
    return chat, keys | {"seed": seed, "max_tokens": 10}, list(seen)


def test_seeded_chats_get_one_answer_at_every_door(isobatch, model, llm, server):
    requests = [make_request(seed) for seed in range(40)]
    bodies = [chat | keys for chat, keys, _ in requests]
    lines = isobatch.answer("generate", model, bodies, *FLAGS)
    envelopes = [{"custom_id": 0, "url": "/v1/chat/completions", "body": body} for body in bodies]
    batch = isobatch.answer("generate", model, envelopes, *FLAGS)
    reference = AutoTokenizer.from_pretrained(model)
    for (chat, keys, seen), line, batched in zip(requests, lines, batch, strict=True):
        prompt = reference.apply_chat_template(
            seen, tools=chat.get("tools"), add_generation_prompt=True
        )["input_ids"]
        expected = (line["token_ids"], line["logprobs"], line["text"])
        assert line["prompt_tokens"] == len(prompt)
        assert batched | {"id": 0} == line | {"id": 0}

        (result,) = llm.chat(chat["messages"], SamplingParams(**keys), tools=chat.get("tools"))
        assert result.prompt_token_ids == prompt
        assert (result.token_ids, result.logprobs, result.text) == expected

        more = {"logprobs": True, "return_token_ids": True}
        (choice,) = server.ask("/v1/chat/completions", chat | keys | more)[1]["choices"]
        assert choice["prompt_token_ids"] == prompt
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert (choice["token_ids"], logprobs) == expected[:2]
        assert (choice["message"]["content"], choice["stop_reason"]) == (
            result.text,
            result.stop_reason,
        )

        as_text = {key: json.dumps(value) for key, value in chat.items()}
        (row,) = run_stage(model, [as_text], SamplingParams(**keys))
        assert (row["generated_tokens"], row["logprobs"], row["generated_text"]) == expected


@pytest.mark.parametrize("seed", range(12))
def test_scoring_gives_the_processed_bits_that_sampling_gave(isobatch, model, llm, seed):
    keys = make_request(seed)[1] | dict(logprobs_mode="processed", top_logprobs=3, stop=None)
    keys |= dict(max_tokens=40, temperature=[0.7, 0, 1.3][seed % 3], presence_penalty=-1.5)
    (made,) = llm.generate("abcabc", SamplingParams(**keys))
    (scored,) = llm.score("abcabc", [made.token_ids], SamplingParams(**keys))
    assert scored.completion_logprobs == made.logprobs
    assert scored.top_logprobs[scored.prompt_tokens :] == made.top_logprobs
    assert llm.score("abcabc", [made.token_ids], **keys) == [scored]
    assert scored.logprobs[: scored.prompt_tokens] == llm.score("abcabc")[0].logprobs
    request = keys | {"prompt": "abcabc", "completion_token_ids": made.token_ids}
    (line,) = isobatch.answer("score", model, [request], *FLAGS, "--max-step-tokens", 7)
    assert line["logprobs"] == scored.logprobs


def test_a_token_that_the_sampler_would_drop_scores_minus_infinity(llm, server):
    ranked = [token for token, _ in llm.score([[4, 5]], top_logprobs=3)[0].top_logprobs[1]]
    scores = llm.score([[4, token] for token in ranked], top_k=2, logprobs_mode="processed")
    assert [one.logprobs[1] == float("-inf") for one in scores] == [False, False, True]
    body = dict(prompt=[4, ranked[1]], echo=True, logprobs=0, max_tokens=0, top_k=2)
    answer = server.ask("/v1/completions", body | {"logprobs_mode": "processed"})[1]
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == scores[1].logprobs


def test_unseeded_copies_of_a_prompt_get_their_own_samples(model, server):
    body = {"prompt": ["same"] * 8, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    for no_seed in ({}, {"seed": -1}):
        answer = server.ask("/v1/completions", body | no_seed)[1]
        assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 8
    last = answer["choices"][-1]
    again = server.ask("/v1/completions", body | {"seed": last["seed"]})[1]["choices"]
    assert [choice["token_ids"] for choice in again] == [last["token_ids"]] * 8
    rows = run_stage(model, [{"prompt": "same"}] * 8, SamplingParams(max_tokens=12))
    assert len({row["seed"] for row in rows}) == 8


def test_unseeded_prompts_draw_independently(server):
    """At this temperature the draw alone decides, so a shared seed would give one token."""
    body = {"prompt": [[i] for i in range(4, 20)], "max_tokens": 1, "temperature": 1e6}
    choices = server.ask("/v1/completions", body | {"return_token_ids": True})[1]["choices"]
    assert len({choice["token_ids"][0] for choice in choices}) > 8
    assert len({choice["seed"] for choice in choices[1:]}) == 15


def test_given_params_are_complete_and_none_are_the_models(isobatch, model, llm, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    narrow = dict(top_k=2, top_p=0.8, repetition_penalty=1.2)
    (folder / "generation_config.json").write_text(json.dumps(narrow | {"max_new_tokens": 5}))
    opinionated = open_llm(folder)
    given = SamplingParams(temperature=1, seed=1, ignore_eos=True)
    (complete,) = opinionated.generate("a", given)
    assert (complete, len(complete.token_ids)) == (llm.generate("a", given)[0], 256)
    (default,) = opinionated.generate("a")
    assert [default] == llm.generate("a", SamplingParams(seed=default.seed, max_tokens=5, **narrow))
    (line,) = isobatch.answer("generate", folder, [{"prompt": "a", "seed": default.seed}], *FLAGS)
    assert line["token_ids"] == default.token_ids


def test_max_tokens_none_runs_to_the_end_of_the_context(llm):
    (result,) = llm.generate([5] * 500, SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.token_ids) == llm.max_model_len - 500


def scripted(ids):
    return saying(ids) | dict(max_tokens=len(ids), ignore_eos=True)


@pytest.mark.parametrize(
    ("stop", "text", "n_tokens"),
    [
        ("<|end|>", "ab", 4),
        ("b<|end|>c", "a", 5),
        ("<|start|>b<|end|>", "a", 4),
        ("b<|end|>x", "abcd", 6),
        ("bc", "a", 5),
        ("end", "abcd", 6),
    ],
)
def test_a_stop_string_may_spell_special_tokens(llm, stop, text, n_tokens):
    ids = llm.tokenize("a<|start|>b<|end|>cd", add_special_tokens=False)
    params = SamplingParams(stop=stop, **scripted(ids))
    (result,) = llm.generate("x", params)
    assert (result.text, result.token_ids) == (text, ids[:n_tokens])
    assert "".join(piece.text for piece in llm.stream("x", params)) == text


def test_offsets_count_the_character_that_a_token_begins_in(llm, server):
    ids = llm.tokenize("añ中b", add_special_tokens=False)

    def offsets(**body):
        answer = server.ask("/v1/completions", body | {"logprobs": 0})[1]
        return answer["choices"][0]["logprobs"]["text_offset"]

    assert offsets(prompt=ids, echo=True, max_tokens=0) == [0, 1, 1, 2, 2, 2, 3]
    assert offsets(prompt="x", **scripted(ids)) == [0, 1, 1, 2, 2, 2, 3]
    special = llm.tokenize("a<|start|>b", add_special_tokens=False)
    assert offsets(prompt="x", skip_special_tokens=False, **scripted(special)) == [0, 1, 10]
    # A stray byte, then a character that is cut short: one U+FFFD each.
    assert offsets(prompt="x", **scripted([ids[2], ids[3], ids[4], ids[6]])) == [0, 1, 1, 2]


def test_keys_that_ask_for_nothing_are_answered(isobatch, model, server):
    plain = {"messages": [MESSAGES[0][0]], "max_tokens": 4, "temperature": 0}
    neutral = dict(seed=-1, min_tokens=0, continue_final_message=False, skip_special_tokens=True)
    first, second = isobatch.answer("generate", model, [plain, plain | neutral], *FLAGS)
    assert first["token_ids"] == second["token_ids"]
    body = plain | neutral | dict(metadata={"a": "b"}, service_tier="default", stream=True)
    status, text = server.ask(
        "/v1/chat/completions", body | {"stream_options": {"include_usage": True}}
    )
    *chunks, last = events(text)
    assert (status, last["usage"]["completion_tokens"]) == (200, len(first["token_ids"]))
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)


def test_a_result_says_which_date_its_template_was_given(llm, server):
    chat = {"messages": [MESSAGES[0][0]], "chat_template_kwargs": {"dated": True}}
    days = {time.strftime("%Y-%m-%d")}
    answer = server.ask("/v1/chat/completions", chat | {"max_tokens": 1})[1]
    (result,) = llm.chat(**chat, sampling_params=SamplingParams(max_tokens=1))
    assert {answer["date"], result.date} <= days | {time.strftime("%Y-%m-%d")}
    assert llm.tokenize_chat(**chat, date=result.date) == result.prompt_token_ids
    ids = server.ask("/tokenize", chat | {"date": DATE})[1]["tokens"]
    assert llm.detokenize(ids).startswith("03 Feb 2031 00:00")
    assert llm.chat(chat["messages"], SamplingParams(max_tokens=1))[0].date is None


def test_a_requests_variables_are_laid_over_the_flags(isobatch, model):
    request = {"messages": [MESSAGES[0][0]], "chat_template_kwargs": {"tone": "B"}}
    flag = ("--chat-template-kwargs", '{"mood": "A", "tone": "x"}')
    assert isobatch.answer("tokenize", model, [request], *flag)[0]["text"].endswith("AB")


@pytest.mark.parametrize("start", ["Code:\n", "s", ""])
def test_the_final_message_is_continued_as_written(model, llm, start):
    messages = [MESSAGES[0][0], {"role": "assistant", "content": start}]
    reference = AutoTokenizer.from_pretrained(model)
    expected = reference.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert llm.tokenize_chat(messages, continue_final_message=True) == expected


def test_tools_that_a_template_ignores_are_refused_at_every_door(isobatch, text_model):
    request = {"messages": [MESSAGES[0][0]], "tools": TOOLS}
    (line,) = isobatch.answer("tokenize", text_model, [request], status=1)
    assert "ignores them" in line["error"]
    with pytest.raises(ValueError, match="ignores them"):
        open_llm(text_model).chat(**request)


@pytest.mark.parametrize("content", ["\ud83e", [{"type": "text", "text": "\ud83e"}]])
def test_text_that_was_cut_inside_a_character_is_named(server, content):
    body = {"messages": [{"role": "user", "content": content}]}
    status, answer = server.ask("/v1/chat/completions", body)
    assert (status, answer["error"]["param"]) == (400, "messages")
    assert "half of a surrogate pair" in answer["error"]["message"]


def test_a_row_of_ray_does_not_depend_on_its_neighbours(model, llm):
    def row(arguments, seed):
        return {
            "messages": [{"role": "assistant", "tool_calls": [call_of(arguments)]}],
            "seed": seed,
        }

    params = SamplingParams(max_tokens=4)
    for rows in (
        [row({"y": 1, "x": 2}, 1)],
        [row({"x": 0.5, "y": 3}, 1), row({"y": 1, "x": 2}, 1)],
    ):
        assert "as JSON text" in run_stage(model, rows, params)[-1]["error"]
    data = {"messages": [{"role": "tool", "content": [{"y": "1", "x": "2"}]}]}
    assert "as JSON text" in run_stage(model, [data], params)[0]["error"]
    assert run_stage(model, [{"messages": [MESSAGES[2][0]]}], params)[0]["error"] is None
    rows = [row('{"x": 0.5}', float("nan")), row('{"y": 1, "x": 2}', 7.0), row("{}", 2.0**53)]
    unseeded, seeded, rounded = run_stage(model, rows, params)
    (alone,) = llm.chat(rows[1]["messages"], SamplingParams(max_tokens=4, seed=7))
    assert (seeded["seed"], seeded["logprobs"]) == (7, alone.logprobs)
    assert unseeded["error"] is None
    assert "seed must be an integer" in rounded["error"]


@contextlib.contextmanager
def serving_with(isobatch, model, folder, template, special=(), pieces=()):
    shutil.copytree(model, folder)
    made_tokenizers.save(folder, template=template, vocab_size=259)
    tokenizer = made_tokenizers.load(folder)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(pieces))
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server(isobatch.path, "--model", folder, *FLAGS) as running:
        yield running, tokenizer


def test_tags_that_are_special_tokens_and_an_unclosed_call_are_parsed(isobatch, model, tmp_path):
    tags, call = ["<think>", "</think>", "<tool_call>"], '{"name": "f", "arguments": {"a": 1}}'
    with serving_with(isobatch, model, tmp_path / "m", TEMPLATE, tags, [call]) as (server, tokens):
        ids = [tokens.token_to_id(piece) for piece in (tags[0], "h", tags[1], tags[2], call)]
        body = {"messages": [MESSAGES[0][0]], "tools": TOOLS} | scripted(ids)
        message = server.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("h", None)
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 1}'}


def test_tools_are_refused_where_calls_would_come_back_as_text(isobatch, model, tmp_path):
    template = TEMPLATE.replace("tool_call>", "unheard_of>")
    with serving_with(isobatch, model, tmp_path / "m", template) as (server, _):
        body = {"messages": [MESSAGES[0][0]], "tools": TOOLS, "max_tokens": 1}
        status, answer = server.ask("/v1/chat/completions", body)
    assert (status, answer["error"]["param"]) == (400, "tools")
