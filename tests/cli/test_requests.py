"""Request keys and result fields of generate, score and tokenize."""

import json
import struct

import pytest

HELLO = {"prompt": "Hello", "max_tokens": 6, "seed": 1}


def test_results_have_the_documented_fields_in_input_order(isobatch, chat_model):
    requests = [
        HELLO | {"id": {"any": ["é", 1]}, "max_tokens": 40},
        {"prompt_token_ids": [5, 6], "max_tokens": 1},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2.0, "top_p": None},
    ]
    results = isobatch.answer("generate", chat_model, requests)
    assert [result["id"] for result in results] == [{"any": ["é", 1]}, 1, 2]
    assert [result["prompt_tokens"] for result in results] == [6, 2, 4]
    assert [len(result["token_ids"]) for result in results] == [40, 1, 2]
    for result in results:
        assert list(result) == [
            *["id", "text", "token_ids", "logprobs", "prompt_tokens", "finish_reason", "seed"],
            "fingerprint",
        ]
        assert result["finish_reason"] == "length"
        assert 0 <= result["seed"] < 2**53
        layout = f"{len(result['token_ids'])}f"
        as_floats = struct.unpack(layout, struct.pack(layout, *result["logprobs"]))
        assert list(as_floats) == result["logprobs"]


def test_samples_share_one_fresh_seed_that_repeats_them(isobatch, chat_model):
    request = {"prompt": "Hello", "max_tokens": 8, "n": 4}
    first = isobatch.answer("generate", chat_model, [request])
    assert len({tuple(result["token_ids"]) for result in first}) == 4
    assert isobatch.answer("generate", chat_model, [request | {"seed": first[0]["seed"]}]) == first


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--genlen", 2], {"max_tokens": 2}),
        (["--temperature=.3"], {"temperature": 0.3}),
        (["--topp", 0.05], {"top_p": 0.05}),
        (["--topk", 2], {"top_k": 2}),
        (["--minp", 0.9], {"min_p": 0.9}),
        (["--repetition_penalty", 0.1], {"repetition_penalty": 0.1}),
        (["--presence-penalty", -9], {"presence_penalty": -9}),
        (["--frequency-penalty", -9], {"frequency_penalty": -9}),
        (["--logit-bias", '{"7": 50}'], {"logit_bias": {"7": 50}}),
        (["--top-logprobs", 2], {"top_logprobs": 2}),
        (["--n", 2], {"n": 2}),
    ],
)
def test_a_flag_sets_the_default_of_its_key(isobatch, chat_model, flags, keys):
    def answer(request, *more):
        common = ["--seed", 3, "--max-tokens", 12, "--logprobs-mode", "processed"]
        return isobatch.answer("generate", chat_model, [{"prompt": "Hi"} | request], *common, *more)

    assert answer({}, *flags) == answer(keys) != answer({})


def test_a_key_wins_over_its_flag(isobatch, chat_model):
    (result,) = isobatch.answer("generate", chat_model, [HELLO], "--max-tokens", 2, "--seed", 9)
    assert (len(result["token_ids"]), result["seed"]) == (6, 1)


def test_stop_strings_and_stop_tokens(isobatch, chat_model):
    (letter,) = isobatch.answer("tokenize", chat_model, [{"prompt": "a"}])
    token = letter["token_ids"][-1]
    forced = HELLO | {"logit_bias": {token: 1000}}
    requests = [forced, forced | {"stop": "aa"}, forced | {"stop_token_ids": [token]}]
    results = isobatch.answer("generate", chat_model, requests, "--stop", "aaaa", "--stop", "b")
    assert [len(result["token_ids"]) for result in results] == [4, 2, 1]
    assert {(result["text"], result["finish_reason"]) for result in results} == {("", "stop")}


def test_score_gives_the_bits_that_generate_gave(isobatch, chat_model):
    request = HELLO | {"top_logprobs": 3, "logit_bias": {"300": 5}}
    (made,) = isobatch.answer("generate", chat_model, [request])
    request["completion_token_ids"] = made["token_ids"]
    (scored,) = isobatch.answer("score", chat_model, [request])
    assert 300 in made["token_ids"]  # which the tokenizer does not know
    assert scored["logprobs"][0] is scored["top_logprobs"][0] is None
    assert scored["prompt_tokens"] == 6
    for key in ("token_ids", "logprobs", "top_logprobs"):
        assert scored[key][6:] == made[key]


def test_a_completion_gets_no_second_bos(isobatch, chat_model):
    requests = [{"prompt": "ab", "completion": "cd"}, {"prompt": "abcd"}, {"prompt": ""}]
    cut, whole, only_bos = isobatch.answer("score", chat_model, requests, "--digest")
    assert cut | {"id": 1, "prompt_tokens": 5} == whole
    assert only_bos["logprobs"] == [None]


def test_the_digest_tells_logits_apart(isobatch, chat_model):
    requests = [HELLO, HELLO, HELLO | {"prompt": "Hellp"}]
    results = isobatch.answer("generate", chat_model, requests, "--digest")
    assert results[0]["digest"] == results[1]["digest"] != results[2]["digest"]


BAD_LINES = {
    b"{": "not valid JSON",
    b'{"prompt": "\xff"}': "not valid JSON",
    b'{"prompt": "a", "prompt": "b"}': "duplicate",
    b"[1]": "must be a JSON object",
    b"{}": "exactly one of",
    b'{"prompt": "a", "messages": []}': "exactly one of",
    b'{"prompt": 5}': "prompt must be a string",
    b'{"prompt": "a", "max_token": 1}': 'unknown key "max_token"',
    b'{"prompt": "a", "max_tokens": "3"}': "max_tokens must be an integer",
    b'{"prompt": "a", "top_p": 1.5}': "top_p is 1.5",
    b'{"prompt": "a", "stop": [""]}': "stop must be",
    b'{"prompt": "a", "logit_bias": {"x": 1}}': '"x" is no token id',
    b'{"prompt": "a", "logprobs_mode": 1}': "logprobs_mode must be",
    b'{"prompt": "a", "completion": "b"}': "for the score command",
    b'{"prompt_token_ids": []}': "empty",
    b'{"prompt_token_ids": [320], "n": 3}': "320",
    b'{"prompt_token_ids": [4294967297]}': "4294967297 is out of range",
    b'{"messages": [{"content": "a"}]}': "messages[0] must be an object with a role",
    b'{"prompt": "%s"}' % (b"a" * 2000): "2001",
}


def test_each_bad_request_fails_alone_in_its_place(isobatch, chat_model):
    good = json.dumps(HELLO).encode()
    lines = b"\n".join([*BAD_LINES, good])
    done = isobatch.run("generate", "--model", chat_model, "--input", "-", stdin=lines, status=1)
    *failures, last = map(json.loads, done.stdout.rstrip("\n").split("\n"))
    for index, (failure, words) in enumerate(zip(failures, BAD_LINES.values(), strict=True)):
        assert failure["id"] == index
        assert failure["error"].startswith(f"line {index + 1}: ")
        assert words in failure["error"]
    assert [last | {"id": 0}] == isobatch.answer("generate", chat_model, [HELLO])
    assert f"{len(BAD_LINES)} of {len(BAD_LINES) + 1} requests failed" in done.stderr
