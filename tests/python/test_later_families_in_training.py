"""update_weights and Policy on each of the later families."""

import shutil

import pytest
import torch

from isobatch import SamplingParams
from support.device import DEVICE
from support.llms import open_llm
from support.policies import (
    gradients,
    open_policy,
    random_texts,
    reference_values,
    sample_and_compare,
    scatter,
    worst_error,
)
from support.tiny_models import LATER_VARIANTS, ROUND, load_reference, write_model

PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)
# One for each way in which transformers holds or routes things. The others are slow only together.
QUICK = ("gemma2", "gemma4-moe", "gpt-oss", "granite-hybrid", "gpt2", "pythia", "qwen3-next")
VARIANTS = [
    pytest.param(one, marks=() if one in QUICK else pytest.mark.slow) for one in LATER_VARIANTS
]


def check_update(folder, tmp_path):
    llm = open_llm(folder)
    (before,) = llm.generate([*range(30)], PARAMS)
    trainer = load_reference(folder, torch.bfloat16).to(torch.bfloat16)
    with torch.no_grad():
        for weight in trainer.parameters():
            weight.mul_(1.1)
    trainer.save_pretrained(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)  # saving again adds keys
    llm.update_weights(trainer.to(DEVICE).state_dict())
    (after,) = llm.generate([*range(30)], PARAMS)
    (expected,) = open_llm(tmp_path).generate([*range(30)], PARAMS)
    assert before.logprobs != after.logprobs == expected.logprobs
    assert before.fingerprint != after.fingerprint == expected.fingerprint


def check_policy(model):
    ids, mask = scatter(random_texts([33, 2, 70]))
    with open_policy(model, dtype="f32" if DEVICE == "cpu" else "bf16") as policy:
        sample_and_compare(policy, 0.7, seed=0)
        found = policy.logprobs(ids, mask, temperature=0.8, return_entropies=True)
        ours = gradients(model, found)
    if DEVICE == "cpu":
        expected = reference_values(model, ids, mask, 0.8)
        assert (torch.stack(found) - expected).abs().max() < 1e-3
        assert worst_error(ours, gradients(model, expected)) < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_update_gives_the_results_of_a_fresh_load(family_model, tmp_path, variant):
    check_update(family_model(variant), tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_policy_has_the_samplers_bits_and_transformers_gradients(family_model, variant):
    model = load_reference(family_model(variant)).to(DEVICE)
    if variant != "gemma4-shared":
        check_policy(model)
        return
    with pytest.raises(NotImplementedError, match="num_kv_shared_layers"):
        open_policy(model)


@pytest.mark.parametrize("variant", ["gemma4-moe", "ministral3", "qwen3.5"])
def test_a_multimodal_model_trains_its_text_part(tmp_path, variant):
    folder = write_model(tmp_path / "old", variant, ROUND, wrapped=True, pad_token_id=0)
    check_update(folder, tmp_path / "new")
    check_policy(load_reference(folder).to(DEVICE))


def test_a_policy_refuses_a_cap_that_its_gradient_would_lack(family_model):
    model = load_reference(family_model("gemma2"))
    model.set_attn_implementation("sdpa")
    with pytest.raises(NotImplementedError, match="attn_logit_softcapping"):
        open_policy(model)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU has f32")
def test_longropes_gradient_has_the_engines_factors(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    keys = dict(hidden_size=96, head_dim=16, partial_rotary_factor=1.0, rope_parameters=rope)
    model = load_reference(
        write_model(tmp_path, "phi3", original_max_position_embeddings=64, **keys)
    )
    text = torch.tensor(random_texts([100]))
    expected = gradients(model, reference_values(model, text, torch.ones_like(text), 1)[:1, :, :40])
    with open_policy(model, dtype="f32") as policy:
        assert worst_error(gradients(model, [policy.logprobs(text[:, :40])]), expected) < 1e-3
    short = text[:, :40]
    expected = gradients(model, reference_values(model, short, torch.ones_like(short), 1)[:1])
    with open_policy(model, dtype="f32", max_model_len=64) as policy:
        assert worst_error(gradients(model, [policy.logprobs(short)]), expected) < 1e-3
