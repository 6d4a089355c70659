"""Structured output from a random model, at every door."""

import copy
import json
import re

import openai
import pytest
from served import Server

from isobatch import SamplingParams, StructuredOutputsParams
from support import made_pieces, made_tokenizers, rules, tiny_models
from support.device import DEVICE
from support.llms import open_llm

FLAGS = ("--device", DEVICE, "--cache-tokens", 4096)
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.content.split('</think>')[-1] }}<|end|>"
    "{% endfor %}<|start|>{{ opening }}"
)
MESSAGES = [{"role": "user", "content": "the fish"}]
END = made_tokenizers.SPECIAL.index("<|end|>")
OWNER = {"json": rules.SCHEMAS["pydantic-owner"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("structured")
    tokenizer = made_tokenizers.load(made_tokenizers.save(folder, "qwen", TEMPLATE, vocab_size=400))
    tokenizer.add_tokens([made_tokenizers.plain(text) for text in ("</think>", '",', '"}', '":')])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = dict(vocab_size=tokenizer.get_vocab_size() + 9, max_position_embeddings=1024)
    tiny_models.write_model(
        folder, "llama3", tiny_models.ROUND, eos_token_id=END, num_hidden_layers=1, **sizes
    )
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with open_llm(model, cache_tokens=16384, max_batch=64) as opened:
        yield opened


@pytest.fixture(scope="module")
def token(model):
    return made_tokenizers.load(model).token_to_id


@pytest.fixture(scope="module")
def brief(token):
    """A random model closes nothing soon, unless it is pushed to."""
    return {token(text): 3.5 for text in ('"', '",', '"}', "}", "]", ",", "@", ".")}


def sample(llm, rule, **settings):
    params = SamplingParams(structured_outputs=rule, **dict(seed=1, n=16, max_tokens=40) | settings)
    return llm.generate(["the"], params)[0].outputs


@pytest.mark.parametrize("n", [20, pytest.param(1100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", rules.SCHEMAS)
def test_what_finishes_satisfies_its_schema(llm, brief, name, n):
    schema = rules.SCHEMAS[name]
    outputs = sample(llm, {"json": schema}, n=n, max_tokens=600, logit_bias=brief)
    finished = [output.text for output in outputs if output.finish_reason == "stop"]
    print(f"{name}: {len(finished)} finished")
    assert len(finished) > 0.8 * n
    assert len(set(finished)) > n / 50 + 5
    for text in finished:
        assert rules.is_valid(schema, json.loads(text)), text
        if name.startswith("pydantic-"):
            getattr(rules, name[9:].title()).model_validate_json(text)


@pytest.mark.parametrize("layout", made_pieces.LAYOUTS)
def test_a_rule_holds_in_the_text_of_pieces_and_fallback_bytes(tmp_path, layout):
    """Their decoder drops a text's first space, and a byte may have two tokens."""
    vocabulary = made_pieces.describe(layout)["model"]["vocab"]
    sizes = dict(vocab_size=len(vocabulary), num_hidden_layers=1, eos_token_id=vocabulary["</s>"])
    tiny_models.write_model(tmp_path, "llama3", tiny_models.ROUND, **sizes)
    choices = [" a", "a", "  e a", "🦀\t"]
    with open_llm(made_pieces.save(tmp_path, layout), cache_tokens=4096) as llm:
        outputs = sample(llm, {"choice": choices}, n=64, temperature=9)
    assert {output.text for output in outputs} == set(choices)
    firsts = {output.token_ids[0] for output in outputs}
    assert firsts >= {vocabulary[piece] for piece in ("a", "<0x61>", "▁", "<0x20>")}


def test_each_kind_of_rule(llm, brief):
    choices = ["yes", "yes, é🦀", "<|end|>", ""]
    outputs = sample(llm, StructuredOutputsParams(choice=choices), n=64, temperature=5)
    assert {output.text for output in outputs} == set(choices)
    assert all(output.token_ids[-1] == END for output in outputs)
    for output in sample(llm, StructuredOutputsParams(regex=r"\d{3}-[a-c]{1,2}")):
        assert re.fullmatch(r"\d{3}-[a-c]{1,2}", output.text)
    for output in sample(llm, {"json_object": True}, max_tokens=900, logit_bias=brief):
        assert isinstance(json.loads(output.text), dict)
    dog = StructuredOutputsParams(json=rules.Dog, disable_any_whitespace=True)
    for output in sample(llm, dog, max_tokens=200):
        assert output.text.startswith('{"kind": "dog", "weight": ')
    called = rules.tag("<|start|>f", {"type": "regex", "pattern": "[0-9]"}, "<|end|>")
    tagged = {"structural_tag": json.dumps({"type": "structural_tag", "format": called})}
    for output in sample(llm, tagged, skip_special_tokens=False):
        assert re.fullmatch(r"<\|start\|>f\d", output.text)
        assert (output.token_ids[-1], output.finish_reason) == (END, "stop")


def test_a_sequence_has_the_bits_that_it_has_alone(llm, model, brief):
    asked = [OWNER, None, {"regex": "[a-z ]{30,}"}, {"json": {}}, OWNER, None] * 3
    common = dict(max_tokens=70, logit_bias=brief, logprobs_mode="processed", top_logprobs=2, n=2)
    each = [SamplingParams(structured_outputs=r, seed=i, **common) for i, r in enumerate(asked)]
    prompts = ["the fish" * (1 + index % 5) for index in range(len(each))]

    def bits(results):
        return [[(o.token_ids, o.logprobs, o.top_logprobs) for o in r.outputs] for r in results]

    alone = [bits(llm.generate([p], one))[0] for p, one in zip(prompts, each, strict=True)]
    # More start than this cache lets finish, so some are preempted.
    with open_llm(model, cache_tokens=384, max_step_tokens=13) as crowded:
        assert bits(crowded.generate(prompts, each)) == alone


def test_scoring_under_a_rule_gives_the_sampled_bits(llm):
    common = dict(structured_outputs=OWNER, logprobs_mode="processed", temperature=0.7)
    (result,) = llm.generate(["the"], SamplingParams(seed=3, max_tokens=90, **common))
    (output,) = result.outputs
    (scored,) = llm.score([result.prompt_token_ids], [output.token_ids], SamplingParams(**common))
    assert scored.logprobs[-len(output.token_ids) :] == list(output.logprobs)


def test_other_settings_never_end_it_unsatisfied(llm, token):
    letters = [token(letter) for letter in "abc"]
    for settings in (
        dict(stop=["b", "ca"]),
        dict(stop_token_ids=letters[:1]),
        dict(stop_token_ids=letters[:1], include_stop_str_in_output=True),
        dict(ignore_eos=True),
        dict(min_tokens=30),
        dict(allowed_token_ids=letters),
        dict(bad_words=["a"]),
        dict(logit_bias={END: 100}),
        dict(max_tokens=6, allowed_token_ids=letters),
        dict(top_k=1, repetition_penalty=2),
    ):
        for output in sample(llm, {"regex": "[abc]{4,6}"}, **settings):
            assert re.fullmatch("[abc]{4,6}", output.text), settings
            assert output.finish_reason == "stop"


def test_a_stop_string_counts_where_the_rule_is_satisfied(llm):
    outputs = sample(llm, {"regex": "bb[ab]*"}, stop="b", ignore_eos=True)
    assert all(re.fullmatch("bba*", output.text) for output in outputs)
    assert {output.stop_reason for output in outputs} == {"b"}


def test_a_cut_answer_and_a_contradiction_say_so(llm, token):
    assert {output.finish_reason for output in sample(llm, OWNER, max_tokens=3)} == {"length"}
    with pytest.raises(ValueError, match="allows no token"):
        sample(llm, {"choice": ["b"]}, allowed_token_ids=[token("a")])


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("", r"(<think>.*</think>\n*)?(yes|no)"),
        ("<think>\n", r".*</think>\n*(yes|no)"),
        ("<think>\n\n</think>\n\n", "yes|no"),
    ],
)
def test_a_chat_may_think_first(isobatch, llm, model, token, opening, expected):
    request = {
        "messages": MESSAGES,
        "chat_template_kwargs": {"opening": opening},
        "n": 32,
        "seed": 0,
    }
    request |= {"structured_outputs": {"choice": ["yes", "no"]}, "temperature": 2}
    request["logit_bias"] = {token("<think>"): 1, token("</think>"): 7}
    results = isobatch.answer("generate", model, [request], *FLAGS)
    texts = [llm.detokenize(result["token_ids"][:-1]) for result in results]
    messages, variables = request.pop("messages"), request.pop("chat_template_kwargs")
    (chat,) = llm.chat(messages, SamplingParams(**request), chat_template_kwargs=variables)
    assert [list(output.token_ids) for output in chat.outputs] == [r["token_ids"] for r in results]
    assert all(re.fullmatch(expected, text, re.DOTALL) for text in texts)
    assert any(len(text) > 20 for text in texts) == ("think" in expected)
    assert any(len(text) < 4 for text in texts) == (opening != "<think>\n")


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"grammar": "root ::= a"}, "structured_outputs.grammar is not supported"),
        ({"choice": []}, "one or more strings"),
        ({"json": "{"}, "structured_outputs.json must be"),
        ({"json": {"contains": {}}}, "structured_outputs: contains cannot be enforced"),
    ],
)
def test_a_wrong_rule_is_named(llm, rule, cause):
    with pytest.raises(ValueError, match=cause):
        sample(llm, rule)


def test_a_rule_that_passes_the_limit_fails_alone(isobatch, model):
    pattern = "(?=.*a.{14}b$)(?=.*c.{12}d).{300,}"
    lines = [{"prompt": "a", "structured_outputs": {"regex": each}} for each in (pattern, "b")]
    failed, answered = isobatch.answer("generate", model, lines, *FLAGS, status=1)
    assert re.search("too many ways|too large", failed["error"])
    assert answered["text"] == "b"


def test_every_door_gives_the_same_answer(isobatch, llm, model):
    schema = rules.Dog.model_json_schema()
    closed = {"opening": "<think></think>"}
    keys = dict(seed=5, max_tokens=200)
    params = SamplingParams(structured_outputs={"json": json.dumps(schema)}, **keys)
    text = llm.chat(MESSAGES, params, chat_template_kwargs=closed)[0].outputs[0].text
    rules.Dog.model_validate_json(text)

    request = {"messages": MESSAGES, "chat_template_kwargs": closed} | keys
    format_ = {"type": "json_schema", "json_schema": {"name": "dog", "schema": schema}}
    lines = [request | {"response_format": format_}, request]
    flag = ("--structured-outputs", json.dumps({"choice": ["a"]}))
    results = isobatch.answer("generate", model, lines, *FLAGS, *flag)
    assert [result["text"] for result in results] == [text, "a"]

    with Server(isobatch.path, "--model", model, *FLAGS) as server:
        chats = openai.OpenAI(base_url=server.url + "/v1", api_key="x").chat.completions
        asked = dict(
            model=str(model), messages=MESSAGES, extra_body={"chat_template_kwargs": closed}, **keys
        )
        assert chats.create(response_format=format_, **asked).choices[0].message.content == text
        assert isinstance(
            chats.parse(response_format=rules.Dog, **asked).choices[0].message.parsed, rules.Dog
        )
        wrong = copy.deepcopy(format_)
        wrong["json_schema"]["schema"]["properties"]["weight"]["multipleOf"] = 0.1234
        with pytest.raises(openai.BadRequestError, match="multipleOf"):
            chats.create(response_format=wrong, **asked)


def test_verify_takes_a_rule(isobatch, model):
    flag = ("--structured-outputs", json.dumps(OWNER))
    done = isobatch.run("verify", "--model", model, "--device", DEVICE, "--prompt", "the", *flag)
    assert "Passed" in done.stdout
