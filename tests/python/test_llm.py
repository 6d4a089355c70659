"""LLM against the command line; streaming, threads, Ctrl-C and errors."""

import copy
import dataclasses
import math
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import isobatch as package
from isobatch import LLM, SamplingParams, _library, _structs
from isobatch.ops import _structs as ops_structs
from support.device import DEVICE
from support.llms import open_llm

FLAGS = ("--device", DEVICE, "--cache-tokens", 4096)
SEEDED = SamplingParams(seed=3, max_tokens=20, ignore_eos=True)
LONG = SamplingParams(n=2000, max_tokens=1000, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "Héllo 🦀"}]


def test_the_structs_mirror_the_headers(tmp_path):
    mirrors = [
        kind
        for module in (_structs, ops_structs)
        for kind in vars(module).values()
        if getattr(kind, "__name__", "").startswith("isb_")
    ]
    assert len(mirrors) > 20
    checks = [
        f"_Static_assert(offsetof({kind.__name__}, {name}) == {getattr(kind, name).offset} && "
        f'sizeof((({kind.__name__} *)0)->{name}) == {getattr(kind, name).size}, "{name}");'
        for kind in mirrors
        for name in kind.kinds
    ]
    (tmp_path / "mirrors.c").write_text("\n".join(["#include <isobatch/ops.h>", *checks]))
    include = Path(__file__).parents[2] / "include"
    subprocess.run(["cc", "-fsyntax-only", "-I", include, tmp_path / "mirrors.c"], check=True)
    assert _library.function("version", _library.ctypes.c_char_p)().decode() == package.__version__


@pytest.mark.parametrize(
    "keys",
    [
        dict(temperature=0, max_tokens=9),
        dict(n=3, top_k=20, top_p=0.9, min_p=0.01, temperature=0.7, max_tokens=30, top_logprobs=2),
        dict(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2, ignore_eos=True),
        dict(logit_bias={5: 4.0}, logprobs_mode="processed", top_k=2, top_logprobs=4, max_tokens=9),
        dict(stop=["a", "bc"], stop_token_ids=[7, 9], top_k=-1),
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_generate_and_chat_equal_the_command_line(llm, isobatch, text_model, keys):
    keys = dict(keys, seed=11)
    inputs = [{"prompt": "One\0two"}, {"prompt_token_ids": [4, 5, 6]}, {"messages": MESSAGES}]
    lines = isobatch.answer("generate", text_model, [one | keys for one in inputs], *FLAGS)
    params = SamplingParams(**keys)
    results = llm.generate(["One\0two", [4, 5, 6]], params) + llm.chat(MESSAGES, params)
    samples = [(result, sample) for result in results for sample in result.outputs]
    for line, (result, sample) in zip(lines, samples, strict=True):
        assert line.pop("prompt_tokens") == len(result.prompt_token_ids)
        tops = [[tuple(entry) for entry in top] for top in line.pop("top_logprobs", [])]
        assert (tops or None) == sample.top_logprobs
        del line["id"]
        assert line == {key: getattr(sample, key) for key in line}


def test_score_equals_the_command_line_and_what_generate_reported(llm, isobatch, text_model):
    (line,) = isobatch.answer("score", text_model, [{"prompt": "a b", "completion": " c"}], *FLAGS)
    (scored,) = llm.score("a b", " c")
    assert line == {"id": 0} | {key: getattr(scored, key) for key in line if key != "id"}
    results = llm.generate(["x", "yes no"], dataclasses.replace(SEEDED, logprobs=3))
    scores = llm.score(["x", "yes no"], [result.token_ids for result in results], top_logprobs=3)
    for result, score in zip(results, scores, strict=True):
        assert score.completion_logprobs == result.logprobs
        assert score.top_logprobs[score.prompt_tokens :] == result.top_logprobs
    assert llm.score([[7]])[0].logprobs == [None]


def test_a_prompt_may_take_any_form(llm):
    ids = llm.tokenize("Hi")
    assert llm.detokenize(ids, skip_special_tokens=True) == "Hi"
    forms = [ids, np.array(ids), torch.tensor(ids, device=DEVICE), {"prompt_token_ids": ids}]
    expected = llm.generate("Hi", SEEDED)[0].outputs
    for form in forms:
        assert llm.generate(form, SEEDED)[0].outputs == expected
    assert [result.outputs for result in llm.generate(iter(forms), SEEDED)] == [expected] * 4
    assert llm.generate([]) == []


def test_a_fresh_seed_is_reported_and_repeats_the_samples(llm):
    first, second = llm.generate(["a", "a"], SamplingParams(n=2, max_tokens=12))
    assert first.seed != second.seed
    assert llm.generate("a", SamplingParams(n=2, max_tokens=12, seed=first.seed)) == [first]


def test_a_stream_adds_up_to_the_whole(llm):
    params = dataclasses.replace(SEEDED, n=2, max_tokens=60, top_logprobs=1)
    pieces = list(llm.stream("Hi", params))
    for whole in llm.generate("Hi", params)[0].outputs:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert [piece.finish_reason for piece in own] == [None] * 59 + ["length"]
        assert "".join(piece.text for piece in own) == whole.text
        for key in ("token_ids", "logprobs", "top_logprobs"):
            assert [value for piece in own for value in getattr(piece, key)] == getattr(whole, key)


def count_steps(llm, monkeypatch, also=lambda: None):
    engine, steps = llm._worker.engine, []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: (steps.append(also()), step()))
    return steps


def test_threads_share_steps_and_get_what_they_get_alone(llm, monkeypatch):
    prompts = [[token] * token for token in range(1, 9)]
    alone = [llm.generate(prompt, SEEDED) for prompt in prompts]
    steps = count_steps(llm, monkeypatch, also=lambda: time.sleep(0.01))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SEEDED), prompts)) == alone
    assert len(steps) < 4 * SEEDED.max_tokens


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("how", ["ctrl-c", "dropped-stream", "failed-neighbour"])
def test_a_call_that_is_given_up_is_cancelled(llm, monkeypatch, how):
    expected, main = llm.generate("a", SEEDED), threading.main_thread().ident

    def interrupt():
        if how == "ctrl-c" and len(steps) == 3:
            signal.pthread_kill(main, signal.SIGINT)

    steps = count_steps(llm, monkeypatch, also=interrupt)
    if how == "dropped-stream":
        next(llm.stream("a", LONG))
    else:
        with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else ValueError):
            llm.generate(["a"] if how == "ctrl-c" else ["a", [999]], LONG)
    assert llm.generate("a", SEEDED) == expected
    assert len(steps) < LONG.max_tokens


def test_closing_ends_the_calls_in_flight(text_model):
    llm = open_llm(text_model)
    pieces = llm.stream("a", LONG)
    next(pieces)
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        list(pieces)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_a_dropped_llm_ends_its_thread(text_model):
    before = threading.active_count()
    open_llm(text_model).generate("a", SEEDED)
    assert threading.active_count() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_rather_than_left_waiting(llm):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            llm.generate("a")
        except RuntimeError as error:
            os._exit(7 if "fork" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_progress_bar_is_on_standard_error_when_asked_for(llm, capsys):
    llm.generate(["a", "b"], SEEDED)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], SEEDED, use_tqdm=True)
    out, err = capsys.readouterr()
    assert not out
    assert "] 2 of 2, " in err


def test_the_flags_that_change_results_change_the_fingerprint(llm, text_model):
    assert open_llm(text_model, max_step_tokens=3, pad_to=2).fingerprint == llm.fingerprint
    assert open_llm(text_model, random_weights=True).fingerprint != llm.fingerprint
    with pytest.warns(UserWarning, match="unused"):
        shallow = LLM(text_model, config={"num_hidden_layers": 1}, device=DEVICE, cache_tokens=64)
    assert shallow.fingerprint != llm.fingerprint


def test_errors_are_of_the_usual_kinds_and_name_the_cause(llm, text_model, family_model, tmp_path):
    def sampled(**keys):
        return lambda: llm.generate("a", SamplingParams(**keys))

    small, mute = open_llm(text_model, cache_tokens=64), open_llm(family_model("llama"))
    cases = [
        (FileNotFoundError, "missing", lambda: LLM(tmp_path / "missing")),
        (NotImplementedError, "gpt9", lambda: LLM(text_model, config={"model_type": "gpt9"})),
        (ValueError, "float16", lambda: LLM(text_model, dtype=torch.float16)),
        (ValueError, "max_batch", lambda: open_llm(text_model, max_batch=-1)),
        (ValueError, "NUL", lambda: LLM("a\0b")),
        (TypeError, "model must be a string", lambda: LLM(None)),
        (ValueError, "prompt 1: token id 259", lambda: llm.generate([[1], [259]])),
        (ValueError, "prompt 0: .* holds 4294967297", lambda: llm.generate([[2**32 + 1]])),
        (ValueError, "prompt 0: the prompt is empty", lambda: llm.generate([[]])),
        (ValueError, "prompt 0: .*surrogates", lambda: llm.generate("\ud800")),
        (TypeError, "prompt 1: .*integers", lambda: llm.generate(["a", None])),
        (ValueError, "context is 1024", lambda: llm.score([1] * 1025)),
        (ValueError, "2 prompts and 1", lambda: llm.generate(["a", "b"], [SEEDED])),
        (TypeError, "SamplingParams", lambda: llm.generate("a", {"seed": 1})),
        (ValueError, "temperature is -1", sampled(temperature=-1)),
        (TypeError, "temperature", sampled(temperature="hot")),
        (TypeError, "stop must be", sampled(stop=[1])),
        (TypeError, "logit_bias must be", sampled(logit_bias={1: "up"})),
        (ValueError, "max_tokens is 4294967297", sampled(max_tokens=2**32 + 1)),
        (ValueError, "seed is -2", sampled(seed=-2)),
        (ValueError, "n is 0", sampled(n=0)),
        (ValueError, "conversation 0", lambda: llm.chat([[1]])),
        (MemoryError, "raise cache_tokens", lambda: small.generate("a", LONG)),
        (ValueError, "no tokenizer", lambda: mute.generate("a")),
        (TypeError, "cannot be copied", lambda: copy.copy(llm)),
    ]
    for kind, message, attempt in cases:
        with pytest.raises(kind, match=message):
            attempt()


def test_texts_that_share_a_failing_context_each_fail_as_they_would_alone(family_model):
    context = [5] * 70 + [9] + [6] * 200
    texts = [[*context, choice] for choice in (1, 2, 3)] + [[5] * 70 + [8]]
    with open_llm(family_model("qwen2")) as llm:
        table = torch.ones(1001, 192)
        table[9] = float("nan")
        llm.update_weights({"model.embed_tokens.weight": table})
        for _ in range(2):
            with pytest.raises(ValueError, match=r"position 70: .* \(2 more failed") as caught:
                llm.score(texts)
            assert all(map(math.isfinite, caught.value.results[-1].logprobs[1:]))
        with pytest.raises(ValueError, match="position 70: the model's logits are not finite"):
            llm.score(texts[1:2])
