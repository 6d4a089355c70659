"""generate_padded and logits, against transformers and against each row alone."""

import json
import shutil

import numpy as np
import pytest
import torch

from support.device import DEVICE, ON_GPU
from support.llms import FAMILIES, open_llm
from support.recurrent import assert_same_bits
from support.tiny_models import load_reference

# The pad id, 0, is also a real token.
PROMPTS = [[5, 0, 9], [0], [*range(70)], [8] * 19 + [0]]
WIDTH = 72


def pad(prompts, side, pad_id=0):
    ids = torch.full((len(prompts), WIDTH), pad_id, device=DEVICE)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        start = dict(left=WIDTH - len(prompt), right=0, both=1)[side]
        ids[row, start : start + len(prompt)] = torch.tensor(prompt)
        mask[row, start : start + len(prompt)] = 1
    return dict(input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("variant", FAMILIES)
def test_left_padded_right_padded_and_single_runs_give_equal_bits(family_model, variant):
    llm = open_llm(family_model(variant), max_step_tokens=50, no_prefix_cache=True)
    options = dict(max_new_tokens=12, do_sample=True, seed=1, repetition_penalty=1.5)
    singles = [(torch.tensor([prompt], device=DEVICE), [[1] * len(prompt)]) for prompt in PROMPTS]
    logits = torch.cat([llm.logits(*single)[0] for single in singles])
    tokens = torch.cat([llm.generate_padded(*single, **options)[:, -12:] for single in singles])
    assert logits.abs().sum(1).min() > 0
    for side in ("left", "right", "both"):
        batch = pad(PROMPTS, side)
        real, padded = batch["attention_mask"].bool(), llm.logits(**batch)
        assert_same_bits(padded[real], logits)
        assert not padded[~real].any()
        expected = torch.cat([pad(PROMPTS, "left")["input_ids"], tokens], dim=1)
        assert_same_bits(llm.generate_padded(**batch, **options, pad_token_id=0), expected)


@pytest.fixture(scope="module")
def exact(family_model):
    folder = family_model("qwen3")
    return open_llm(folder, device="cpu", dtype="f32"), load_reference(folder)


def on_cpu(batch):
    return {key: tensor.cpu() for key, tensor in batch.items()}


def test_logits_match_transformers(exact):
    llm, reference = exact
    batch = on_cpu(pad(PROMPTS, "right"))
    real = batch["attention_mask"].bool()
    torch.testing.assert_close(
        llm.logits(**batch)[real], reference(**batch).logits[real], atol=1e-3, rtol=0
    )
    assert llm.logits([[3] * 1024])[0][:2] == llm.logits([[3, 3]])[0]


def test_generate_padded_returns_what_transformers_returns(exact):
    llm, reference = exact
    batch = on_cpu(pad(PROMPTS, "left"))
    free = reference.generate(**batch, max_new_tokens=9, do_sample=False)[:, WIDTH:]
    for options in (
        dict(max_new_tokens=9, do_sample=False, eos_token_id=int(free[0, 2]), pad_token_id=0),
        dict(max_new_tokens=30, eos_token_id=free[:, 4].tolist()),
        dict(max_length=WIDTH + 3, num_beams=1, use_cache=True),
        {},
    ):
        expected = reference.generate(**batch, **options)
        assert_same_bits(llm.generate_padded(**batch, **options), expected)
    ids, options = pad([[5, 6], [7]], "left", pad_id=1)["input_ids"].cpu(), dict(pad_token_id=1)
    assert_same_bits(llm.generate_padded(ids, **options), reference.generate(ids, **options))


def test_the_models_settings_hold_until_none_turns_them_off(exact, family_model, tmp_path):
    (plain, _), ids = exact, torch.tensor([[5, 6, 7]])
    free = plain.generate_padded(ids, max_new_tokens=6)
    settings = dict(eos_token_id=int(free[0, 3]), top_k=1, no_repeat_ngram_size=2)
    shutil.copytree(family_model("qwen3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    llm, reference = open_llm(tmp_path, device="cpu", dtype="f32"), load_reference(tmp_path)
    reference.generation_config.update(**settings)
    with pytest.raises(NotImplementedError, match="no_repeat_ngram_size, which the model sets"):
        llm.generate_padded(ids)
    options = dict(max_new_tokens=6, no_repeat_ngram_size=None)
    for more, expected in ({}, free[:, :4]), (dict(eos_token_id=None), free):
        assert_same_bits(reference.generate(ids, **options, **more), expected)
        assert_same_bits(llm.generate_padded(ids, **options, **more), expected)
    options |= dict(do_sample=True, seed=1, temperature=100.0)
    unlimited = llm.generate_padded(ids, **options, top_k=0)
    assert_same_bits(llm.generate_padded(ids, **options, top_k=None), unlimited)


def test_a_penalty_never_counts_padding(llm):
    options = dict(max_new_tokens=1, repetition_penalty=1.5)
    ((*_, favourite),) = llm.generate_padded([[4, 5, 6]], **options)
    assert favourite not in (4, 5, 6)
    batch = pad([[4, 5, 6]], "left", pad_id=favourite)
    assert llm.generate_padded(**batch, **options, pad_token_id=favourite)[0, -1] == favourite


def test_the_result_has_the_callers_type(llm):
    batch = pad(PROMPTS, "right")
    options = dict(max_new_tokens=3, do_sample=True, seed=0, num_return_sequences=2)
    expected = llm.generate_padded(**batch, **options)
    assert expected.shape == (8, WIDTH + 3)
    assert (expected.device, expected.dtype) == (batch["input_ids"].device, torch.int64)
    converters = [torch.Tensor.tolist, lambda tensor: tensor.int().cpu().numpy()]
    if ON_GPU:
        jax = pytest.importorskip("jax")
        converters.append(lambda tensor: jax.numpy.asarray(tensor.tolist()))
    for convert in converters:
        given = {key: convert(tensor) for key, tensor in batch.items()}
        result = llm.generate_padded(**given, **options)
        assert type(result) is type(given["input_ids"]) is type(llm.logits(**given))
        assert np.array_equal(result, expected.cpu())
        assert getattr(result, "dtype", "int32") == "int32"


def test_what_cannot_be_honoured_raises(llm):
    for kind, message, arguments in [
        (NotImplementedError, "num_beams", dict(num_beams=4)),
        (NotImplementedError, "streamer", dict(streamer=object())),
        (ValueError, "attention_mask has shape", dict(attention_mask=[[1]])),
        (ValueError, "only 0 and 1", dict(attention_mask=[[1, 2]])),
        (ValueError, "prompt 0: the prompt is empty", dict(attention_mask=[[0, 0]])),
        (ValueError, "max_length is 2", dict(max_length=2)),
    ]:
        with pytest.raises(kind, match=message):
            llm.generate_padded([[1, 2]], **arguments)
