"""The trainer gets the sampler's bits, and transformers' gradients."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from isobatch import SamplingParams
from isobatch.training import Policy, _head
from support import tiny_models
from support.device import DEVICE
from support.llms import FAMILIES, open_llm
from support.policies import (
    gradients,
    open_policy,
    random_texts,
    reference_values,
    sample_and_compare,
    scatter,
    worst_error,
)

TRAINED = [family for family in FAMILIES if not family.startswith("ouro")]
needs_f32 = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU has f32")


@pytest.fixture
def load(family_model):
    return lambda family, dtype=torch.float32: (
        tiny_models.load_reference(family_model(family), dtype).to(DEVICE).train()
    )


@pytest.mark.parametrize("family", TRAINED)
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_logprobs_have_the_samplers_bits_after_each_step(load, family, parameters):
    model = load(family, parameters)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    fingerprints = set()
    with open_policy(model, dtype="bf16", max_step_tokens=48) as policy:
        for seed, temperature in enumerate([1, 0.7, 1.5]):
            sample_and_compare(policy, temperature, seed).sum().backward()
            fingerprints.add(policy.llm.fingerprint)
            optimizer.step()
            optimizer.zero_grad()
    assert len(fingerprints) == 3


def test_raw_logprobs_are_those_of_any_llm(load, family_model):
    texts = random_texts([30])
    with open_policy(load("qwen3"), dtype="bf16", logprobs_mode="raw") as policy:
        sample_and_compare(policy, 1, seed=0)
        expected = open_llm(family_model("qwen3"), dtype="bf16").score(texts)[0].logprobs
        assert policy.logprobs(texts)[0, 1:].tolist() == expected[1:]
        with pytest.raises(ValueError, match="the temperature must be 1"):
            policy.logprobs(texts, temperature=0.5)


def test_a_token_too_unlikely_to_be_drawn_has_its_true_logprob(load):
    model, batch = load("llama"), scatter(random_texts([30]))
    expected = reference_values(model, *batch, 0.05)[0]
    assert expected.min() < -60
    assert torch.allclose(open_policy(model).logprobs(*batch, temperature=0.05), expected, atol=2)


def gradient_error(policy, model, temperature=0.8):
    ids, mask = scatter(random_texts([33, 1, 70, 0, 2, 50]))
    expected = reference_values(model, ids, mask, temperature)
    found = policy.logprobs(ids, mask, temperature=temperature, return_entropies=True)
    assert (torch.stack(found) - expected).abs().max() < 1e-3
    error = worst_error(gradients(model, found), gradients(model, expected))
    found = [policy.logprobs(ids, mask, temperature=temperature)]
    expected = reference_values(model, ids, mask, temperature)[:1]
    return max(error, worst_error(gradients(model, found), gradients(model, expected)))


@needs_f32
@pytest.mark.parametrize("family", [*TRAINED, "llama-biased", "qwen3-moe-mixed"])
def test_gradients_are_those_of_transformers(load, family, monkeypatch):
    monkeypatch.setattr(_head, "_CPU_SLICE_LOGITS", 30 * 1001)
    model = load(family)
    with open_policy(model, dtype="f32", max_step_tokens=29, pad_to=8, cache_tokens=96) as policy:
        assert gradient_error(policy, model) < 1e-3


@pytest.mark.parametrize("family", TRAINED)
def test_bf16_gradients_are_no_worse_than_those_of_transformers(family_model, family):
    """Every token takes all experts, since one choice that rounding flips outweighs all else."""
    config = transformers.AutoConfig.from_pretrained(family_model(family))
    if hasattr(config, "num_experts_per_tok") and family != "nemotron-h":
        config.num_experts_per_tok = config.num_local_experts
        config.n_group = config.topk_group = 1
    exact, model = (
        transformers.AutoModelForCausalLM.from_pretrained(
            family_model(family), config=config, dtype=dtype
        ).to(DEVICE)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ids, mask = scatter(random_texts([60] * 6))

    def flat(of, values):
        return torch.cat([one.flatten() for one in gradients(of, values[:1]).values()])

    expected = flat(exact, reference_values(exact, ids, mask, 1))
    theirs = flat(model, reference_values(model, ids, mask, 1))
    with open_policy(model, dtype="bf16") as policy:
        ours = flat(model, [policy.logprobs(ids, mask)])
    assert (ours - expected).norm() <= (theirs - expected).norm()


class TakingTheLast(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, run, _, args=(), keys=None):
        found = run(*args, **keys or {})
        if run is not torch.topk:
            return found
        last = 8 - torch.arange(3, device=DEVICE) + 0 * found.indices
        return torch.return_types.topk((found.values, last))


def test_the_gradient_goes_to_the_experts_that_the_engine_chose(load):
    """All experts tie. The engine then takes the first ones, and PyTorch's topk any."""
    model = load("qwen3-moe")
    block, mode = model.model.layers[1].mlp, TakingTheLast()
    block.gate.weight.data.zero_()
    block.gate.register_forward_pre_hook(lambda *_: mode.__enter__() and None)
    block.gate.register_forward_hook(lambda *_: mode.__exit__(None, None, None))
    ids, mask = scatter(random_texts([9, 4]))

    def experts_in_use(value):
        model.zero_grad()
        value.sum().backward()
        return block.experts.down_proj.grad.flatten(1).any(1).tolist()

    assert experts_in_use(model(ids).logits) == [False] * 6 + [True] * 3
    with open_policy(model) as policy:
        assert experts_in_use(policy.logprobs(ids, mask)) == [True] * 3 + [False] * 6


def test_the_trainers_settings_change_no_gradient(load):
    model, batch = load("qwen3"), scatter(random_texts([20, 9]))
    with open_policy(model) as policy:
        expected = gradients(model, [policy.logprobs(*batch)])
        model.gradient_checkpointing_enable()
        model.config.output_hidden_states = True
        seen = []
        model.model.layers[0].mlp.up_proj.weight.register_hook(seen.append)
        first, second = policy.logprobs(*batch), policy.logprobs(*batch)
        assert worst_error(gradients(model, [first]), expected) < 1e-6
        assert worst_error(gradients(model, [second]), expected) < 1e-6
        assert len(seen) == 2
        with torch.autocast(DEVICE, torch.bfloat16):
            rounded = policy.logprobs(*batch)
        assert torch.equal(rounded, first)
        assert 1e-4 < worst_error(gradients(model, [rounded]), expected) < 0.1
        with torch.no_grad():
            plain, entropies = policy.logprobs(*batch, return_entropies=True)
        assert torch.equal(plain, first)
        assert torch.equal(entropies, policy.logprobs(*batch, return_entropies=True)[1])
    assert model.model.layers[0].gradient_checkpointing
    assert model(batch[0]).logits.shape == (*batch[0].shape, 1001)


def test_a_batch_with_nothing_to_score_gives_zeros(load):
    model = load("llama")
    with open_policy(model) as policy:
        logprobs, entropies = policy.logprobs(*scatter([[5], []]), return_entropies=True)
        (logprobs + entropies).sum().backward()
    assert not logprobs.any()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def flip_two_signs(model):
    model.model.layers[0].mlp.up_proj.weight.data[0, [1, 3]] *= -1


def swap_two_rows(model):
    table = model.model.embed_tokens.weight.data
    table[[3, 67]] = table[[67, 3]]


def replace_a_parameter(model):
    model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.flip(0))


def move_a_buffer(model):
    model.model.layers[1].mlp.gate.e_score_correction_bias.data[2] += 1


@pytest.mark.parametrize(
    "change", [flip_two_signs, swap_two_rows, replace_a_parameter, move_a_buffer]
)
def test_no_call_sees_stale_weights(load, change, tmp_path):
    model, text = load("deepseek-v3"), [[3, 67, 5, 9, 200, 3]]
    calls = [
        lambda llm: llm.generate(text, SamplingParams(seed=1, max_tokens=4))[0].outputs[0].logprobs,
        lambda llm: [one.logprobs for one in llm.stream(text[0], SamplingParams(seed=1))],
        lambda llm: llm.score(text)[0].logprobs,
        lambda llm: llm.logits(text),
    ]
    before = copy.deepcopy(model.state_dict())
    with open_policy(model, dtype="bf16") as policy:
        kept = policy.llm
        change(model)
        after = copy.deepcopy(model.state_dict())
        model.save_pretrained(tmp_path)
        with open_llm(tmp_path, dtype="bf16", logprobs_mode="processed") as fresh:
            for call in calls:
                model.load_state_dict(before)
                old = call(kept)
                model.load_state_dict(after)
                assert call(kept) == call(fresh) != old
            kept.update_weights({"model.norm.weight": torch.ones(192)})
            assert calls[2](kept) == calls[2](fresh)
            kept.sleep(level=2)
            kept.wake_up()
            assert calls[2](kept) == calls[2](fresh)


def test_only_what_changed_is_sent(load, monkeypatch):
    model, sent = load("llama"), []
    with open_policy(model) as policy:
        update = policy.llm.update_weights
        monkeypatch.setattr(policy.llm, "update_weights", lambda w: (sent.extend(w), update(w)))
        policy.logprobs([[1, 2]])
        model.model.norm.weight.data[0] += 1
        policy.logprobs([[1, 2]])
        policy.logprobs([[1, 2]])
    assert sent == ["model.norm.weight"]


def with_lora(model, **keys):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **keys))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", dict(target_modules="all-linear", use_rslora=True)),
        ("llama", dict(target_modules=["v_proj", "embed_tokens", "lm_head"])),
        ("llama", dict(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])),
        ("qwen3-moe", dict(target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"])),
    ],
)
def test_lora(load, family, keys):
    batch = scatter(random_texts([12, 5]))
    with open_policy(load(family)) as plain:
        of_base = plain.logprobs(*batch)
    model = with_lora(load(family), lora_alpha=1, **keys)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with open_policy(model) as policy:
        for seed in range(2):
            sample_and_compare(policy, 0.9, seed).sum().backward()
            optimizer.step()
        with model.disable_adapter():
            assert torch.equal(policy.logprobs(*batch), of_base)
        assert not torch.equal(policy.logprobs(*batch), of_base)
    if DEVICE == "cpu":
        with open_policy(model, dtype="f32") as policy:
            assert gradient_error(policy, model) < 1e-3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_differentiated_is_refused_by_name(load, family_model):
    import peft

    def refusal(model, kind=NotImplementedError, **options):
        with pytest.raises(kind) as caught:
            open_policy(model, **options).logprobs([[1, 2, 3]])
        return str(caught.value)

    dropping = transformers.AutoModelForCausalLM.from_pretrained(
        family_model("llama"), attention_dropout=0.1
    ).to(DEVICE)
    assert open_policy(dropping).logprobs([[1, 2, 3]]).requires_grad
    assert "layers.0.self_attn has dropout of 0.1" in refusal(dropping.train())
    query = dict(target_modules=["q_proj"])
    assert "lora_dropout" in refusal(with_lora(load("llama"), lora_dropout=0.2, **query).train())
    assert "Dora" in refusal(with_lora(load("llama"), use_dora=True, **query))
    ranked = peft.AdaLoraConfig(total_step=9, **query)
    assert "adalora" in refusal(peft.get_peft_model(load("llama"), ranked))
    tokens = with_lora(load("llama"), trainable_token_indices=[1], **query)
    assert "TrainableTokens" in refusal(tokens)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "prompt_encoder" in refusal(peft.get_peft_model(load("llama"), prompted))
    assert "ouro runs its layers in a loop" in refusal(load("ouro"))
    assert "LlamaModel holds no causal" in refusal(load("llama").model, TypeError)
    assert "config would make" in refusal(load("llama"), TypeError, config={"rms_norm_eps": 1})
    shortened = load("llama")
    del shortened.model.layers[1]
    assert "its config needs" in refusal(shortened, ValueError)
    with pytest.raises(ValueError, match="temperature is 0"):
        open_policy(load("llama")).logprobs([[1, 2]], temperature=0)


def test_a_step_between_forward_and_backward_is_refused(load):
    model = load("llama")
    logprobs = open_policy(model).logprobs([[1, 2, 3]])
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logprobs.sum().backward()


def test_it_takes_the_models_tokenizer_or_a_given_one(text_model, llm):
    model = tiny_models.load_reference(text_model, torch.bfloat16).to(DEVICE)
    messages, params = [{"role": "user", "content": "hi"}], SamplingParams(seed=1, max_tokens=6)
    expected = llm.chat(messages, params)[0].outputs[0]
    for tokenizer in (None, transformers.AutoTokenizer.from_pretrained(text_model)):
        with Policy(model, tokenizer=tokenizer, logprobs_mode="raw") as policy:
            found = policy.chat(messages, params)[0].outputs[0]
        assert (found.text, found.logprobs) == (expected.text, expected.logprobs)


@needs_f32
@pytest.mark.heavy
def test_two_processes_under_ddp_and_fsdp2(family_model, tmp_path):
    tests = Path(__file__).parents[1]
    folders = [family_model("qwen3"), family_model("qwen3-moe")]
    command = [sys.executable, "-m", "support.two_trainers", tmp_path / "store", *folders]
    paths = f"{tests}:{tests.parent / 'python'}"
    subprocess.run(["env", f"PYTHONPATH={paths}", *command], check=True, timeout=600)
