"""vLLM's request keys, against transformers' logits processors and its tokenizer."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from served import Server, events

from isobatch import SamplingParams
from support import made_tokenizers, tiny_models
from support.device import DEVICE
from support.llms import open_llm, saying

FLAGS = ("--device", DEVICE, "--cache-tokens", 4096)
MESSAGES = [{"role": "user", "content": "the fish"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    made_tokenizers.save(folder, template=made_tokenizers.TEMPLATE, vocab_size=600)
    size = made_tokenizers.load(folder).get_vocab_size()
    end = made_tokenizers.load(folder).token_to_id("<|end|>")
    tiny_models.write_model(folder, "llama3", tiny_models.ROUND, vocab_size=size, eos_token_id=end)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with open_llm(model) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def server(isobatch, model):
    with Server(isobatch.path, "--model", model, *FLAGS) as running:
        yield running


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def banned_sequences(tokenizer, words):
    """vLLM's rule for which spellings of a word are banned."""
    for word in words:
        bare, spaced = encode(tokenizer, word.lstrip()), encode(tokenizer, " " + word.lstrip())
        yield bare
        if len(spaced) == len(bare) and spaced[0] != bare[0]:
            yield spaced


@pytest.mark.parametrize("seed", range(24))
def test_bans_give_the_distribution_of_transformers_processors(llm, tokenizer, seed):
    draw = random.Random(seed)
    words = draw.sample(["the", " fish", "qz", "zq", "qqz", "zz", "q"], 3)
    sequences = list(banned_sequences(tokenizer, words))
    end, stop, free = encode(tokenizer, "<|end|>#%")
    favoured = sorted({end, stop, free, *encode(tokenizer, "q z"), *sum(sequences, [])})  # noqa: RUF017
    keys = dict(seed=seed, max_tokens=24, min_tokens=draw.randint(0, 20), bad_words=words)
    keys |= dict(stop_token_ids=[stop], repetition_penalty=draw.choice([1.0, 1.3]))
    keys |= dict(logit_bias=dict.fromkeys(favoured[seed % 2 :], 9.0), ignore_eos=seed % 5 == 0)
    keys |= dict(allowed_token_ids=[*favoured, 40, free, 0] if seed % 3 else None)
    params = SamplingParams(**keys, logprobs_mode="processed", top_logprobs=4)
    prompt = encode(tokenizer, "a q")
    (result,) = llm.generate([prompt], params)
    assert len(result.token_ids) > params.min_tokens

    whole = torch.tensor([prompt + result.token_ids])
    logits = torch.tensor(llm.logits(whole.tolist()))[0, len(prompt) - 1 :]
    for at, (token, top) in enumerate(zip(result.token_ids, result.top_logprobs, strict=True)):
        seen = whole[:, : len(prompt) + at]
        scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
            seen, logits[at : at + 1].clone()
        )
        scores[0, list(params.logit_bias)] += 9
        scores = transformers.MinNewTokensLengthLogitsProcessor(
            len(prompt), params.min_tokens, [end, stop]
        )(seen, scores)
        # vLLM matches a word's start in the completion only.
        own = torch.tensor([[free] * 8 + result.token_ids[:at]])
        scores = transformers.NoBadWordsLogitsProcessor(sequences)(own, scores)
        if params.allowed_token_ids:
            others = set(range(scores.shape[1])) - set(params.allowed_token_ids)
            scores = transformers.SuppressTokensLogitsProcessor(list(others))(seen, scores)
        expected = scores[0].log_softmax(0)
        assert result.logprobs[at] == pytest.approx(expected[token].item(), abs=1e-4)
        assert [value for _, value in top] == pytest.approx(
            expected.topk(len(top)).values.tolist(), abs=1e-4
        )
    (scored,) = llm.score([prompt], [result.token_ids], params)
    assert scored.completion_logprobs == result.logprobs


def test_bans_do_not_depend_on_neighbours(llm):
    each = [
        SamplingParams(seed=seed, max_tokens=6, min_tokens=5, allowed_token_ids=range(seed, 200, 7))
        for seed in range(130)
    ]
    with open_llm(llm._model.folder, max_batch=130) as wide:
        together = wide.generate([[5]] * len(each), each)
    assert together[::16] == [llm.generate([5], params)[0] for params in each[::16]]


SHOWN, KEPT = dict(skip_special_tokens=False), dict(include_stop_str_in_output=True)


@pytest.mark.parametrize(
    ("keys", "text", "n_tokens", "reason"),
    [
        ({}, "q#%zj", 7, None),
        (SHOWN, "q<|start|>#%zj", 7, None),
        (KEPT, "q#%zj", 7, None),
        (SHOWN | KEPT, "q<|start|>#%zj<|end|>", 7, None),
        (dict(stop=["x", "%z"]), "q#", 5, "%z"),
        (dict(stop="%z") | KEPT, "q#%z", 5, "%z"),
        (dict(stop=["x", "<|start|>#"]) | KEPT, "q#", 3, "<|start|>#"),
        (dict(stop="start") | SHOWN, "q<|", 2, "start"),
        (dict(stop="start") | SHOWN | KEPT, "q<|start", 2, "start"),
        (dict(stop_token_ids="%"), "q#", 4, "%"),
        (dict(stop_token_ids="%") | KEPT, "q#%", 4, "%"),
        (dict(stop="%z", min_tokens=4), "q#", 5, "%z"),
        (dict(stop="%z", min_tokens=5), "q#%zj", 7, None),
        (dict(stop=["#%zj", "%"], min_tokens=4), "q", 6, "#%zj"),
        (dict(stop=["#%zx", "%"], min_tokens=4), "q#%zj", 7, None),
    ],
)
def test_the_text_ends_as_in_vllm(llm, server, tokenizer, keys, text, n_tokens, reason):
    ids = encode(tokenizer, "q<|start|>#%zj<|end|>")
    assert (len(ids), tokenizer.eos_token_id in (None, ids[-1])) == (7, True)
    if "stop_token_ids" in keys:
        keys = keys | {"stop_token_ids": encode(tokenizer, reason)}
        (reason,) = keys["stop_token_ids"]
    keys = keys | saying(ids) | dict(max_tokens=len(ids))
    (result,) = llm.generate("x", SamplingParams(**keys))
    assert (result.text, result.token_ids, result.stop_reason) == (text, ids[:n_tokens], reason)
    pieces = list(llm.stream("x", SamplingParams(**keys)))
    assert ("".join(piece.text for piece in pieces), pieces[-1].stop_reason) == (text, reason)
    assert pieces[-1].cumulative_logprob == result.cumulative_logprob
    assert result.cumulative_logprob == pytest.approx(sum(result.logprobs))
    chunks = events(server.ask("/v1/completions", keys | {"prompt": "x", "stream": True})[1])
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ("".join(one["text"] for one in choices), choices[-1]["stop_reason"]) == (text, reason)


@pytest.mark.parametrize(("n_prompt_top", "n_top"), [(0, 2), (3, 1), (2, 0)])
def test_prompt_logprobs_are_the_scores_at_every_door(
    isobatch, model, llm, server, tokenizer, n_prompt_top, n_top
):
    plain = dict(seed=1, n=2, max_tokens=4, top_logprobs=n_top)
    keys = plain | {"prompt_logprobs": n_prompt_top}
    (without,) = llm.chat(MESSAGES, SamplingParams(**plain))
    (result,) = llm.chat(MESSAGES, SamplingParams(**keys))
    ids = result.prompt_token_ids
    for one, other in zip(result.outputs, without.outputs, strict=True):
        assert (one.logprobs, one.top_logprobs) == (other.logprobs, other.top_logprobs)
    reference = torch.tensor(llm.logits([ids]))[0].log_softmax(1)
    assert (len(result.prompt_logprobs), result.prompt_logprobs[0]) == (len(ids), None)
    for token, entries, row in zip(ids[1:], result.prompt_logprobs[1:], reference, strict=False):
        likeliest = row.sort(descending=True, stable=True).indices[:n_prompt_top].tolist()
        assert entries.keys() == {token, *likeliest}
        assert [entries[one].rank for one in likeliest] == list(range(1, n_prompt_top + 1))
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert entries[token].decoded_token == tokenizer.decode(token)

    pairs = list(zip(ids, result.prompt_logprobs, strict=True))
    requests = [{"messages": MESSAGES} | one for one in (keys, plain)]
    line, _, plain_line, _ = isobatch.answer("generate", model, requests, *FLAGS, "--digest")
    assert line.pop("prompt_token_ids") == ids
    assert line.pop("prompt_logprobs") == [row and row[token].logprob for token, row in pairs]
    tops = line.pop("prompt_top_logprobs", [None, []])
    assert (len(tops[-1]), line) == (n_prompt_top, plain_line | {"id": 0})

    def values(rows):
        return [
            row and {int(id): (one["logprob"], one["rank"]) for id, one in row.items()}
            for row in rows
        ]

    expected = values([row and {id: vars(one) for id, one in row.items()} for _, row in pairs])
    chat, plain_chat = (
        server.ask("/v1/chat/completions", one | {"logprobs": True})[1] for one in requests
    )
    assert (values(chat["prompt_logprobs"]), chat["choices"]) == (expected, plain_chat["choices"])
    for echo in (False, True):
        more = {"prompt": ids, "echo": echo, "logprobs": n_top, "top_logprobs": None}
        scored, unscored = (server.ask("/v1/completions", one | more)[1] for one in (keys, plain))
        assert [values(one.pop("prompt_logprobs")) for one in scored["choices"]] == [expected] * 2
        assert scored["choices"] == unscored["choices"]


def test_logprobs_can_be_read_as_floats_and_as_vllms_dicts(llm):
    (floats,) = llm.generate("x", SamplingParams(seed=1, max_tokens=5, top_logprobs=2))
    (both,) = pickle.loads(
        pickle.dumps(llm.generate("x", SamplingParams(seed=1, max_tokens=5, logprobs=2)))
    )
    assert np.array(both.logprobs).tolist() == json.loads(json.dumps(both.logprobs))
    assert both == floats
    for token, entries, top in zip(both.token_ids, both.logprobs, both.top_logprobs, strict=True):
        assert entries[token].logprob == next(iter(entries.values())).logprob == entries
        assert {id: one.logprob for id, one in entries.items()} == {token: entries, **dict(top)}


def test_each_key_is_a_flag(isobatch, model, llm, tokenizer):
    allowed = encode(tokenizer, "<|start|>qz#<|end|>")
    keys = dict(min_tokens=20, bad_words=["qz", "zz"], stop="#", allowed_token_ids=allowed)
    keys |= dict(continue_final_message=True, cache_salt="s", prompt_logprobs=0) | SHOWN | KEPT
    flags = ["--min-tokens", 20, "--bad-words", "qz", "--bad-words", "zz", "--stop", "#"]
    flags += ["--allowed-token-ids", ",".join(map(str, allowed)), "--continue-final-message"]
    flags += ["--cache-salt", "s", "--prompt-logprobs", 0, "--no-skip-special-tokens"]
    flags += ["--include-stop-str-in-output"]
    request = {"messages": MESSAGES, "seed": 4, "temperature": 50}
    (line,) = isobatch.answer("generate", model, [request], *FLAGS, *flags)
    assert [line] == isobatch.answer("generate", model, [request | keys], *FLAGS)
    (result,) = llm.chat(MESSAGES, SamplingParams(seed=4, temperature=50, **keys))
    prompt = tokenizer.apply_chat_template(MESSAGES, continue_final_message=True)["input_ids"]
    assert line["prompt_token_ids"] == result.prompt_token_ids == prompt
    assert line["text"] == result.text == tokenizer.decode(line["token_ids"])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(min_tokens=5, max_tokens=4), "min_tokens is 5"),
        (dict(min_tokens=-1), "min_tokens is -1"),
        (dict(allowed_token_ids=[]), "allowed_token_ids is empty"),
        (dict(allowed_token_ids=[10**6]), "allowed_token_ids is out of range"),
        (dict(bad_words=[""]), "bad_words must be"),
        (dict(bad_words=["a", " \n"]), "more than white space"),
        (dict(prompt_logprobs=-1), "prompt_logprobs is -1"),
        (dict(allowed_token_ids=[9], stop_token_ids=[9], min_tokens=1), "leave no token"),
    ],
)
def test_wrong_keys_are_named(llm, server, keys, words):
    with pytest.raises(ValueError, match=words):
        llm.generate("x", SamplingParams(**keys))
    status, answer = server.ask("/v1/completions", keys | {"prompt": "x"})
    assert (status, words in answer["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        (dict(prompt_logprobs=1, stream=True), 400),
        (dict(bad_words=["ab"] * 5000), 413),
        (dict(allowed_token_ids=[1] * 20000), 413),
    ],
)
def test_the_server_bounds_the_new_keys(server, keys, status):
    given, answer = server.ask("/v1/completions", keys | {"prompt": "x"})
    assert (given, answer["error"]["param"]) == (status, next(iter(keys)))
