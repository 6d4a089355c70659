"""What a trainer does to its model around a Policy's calls."""

import gc
import weakref

import pytest
import torch

from support import tiny_models
from support.device import DEVICE
from support.policies import (
    gradients,
    open_policy,
    random_texts,
    sample_and_compare,
    scatter,
    worst_error,
)


@pytest.fixture
def model(family_model):
    return tiny_models.load_reference(family_model("qwen3"), torch.float32).to(DEVICE).train()


@pytest.fixture
def batch():
    return scatter(random_texts([90, 9]))


def test_fsdps_output_dtype_rounds_nothing(model, batch, tmp_path):
    from torch.distributed import fsdp

    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group(init_method=store, rank=0, world_size=1)
    try:
        with open_policy(model) as policy:
            expected = gradients(model, [policy.logprobs(*batch)])
        mixed = fsdp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mp_policy=mixed)
        with open_policy(model) as policy:
            sample_and_compare(policy, 0.8, seed=0)
            found = gradients(model, [policy.logprobs(*batch)])
        assert worst_error({name: one.full_tensor() for name, one in found.items()}, expected) < 0.1
    finally:
        torch.distributed.destroy_process_group()


def test_rotary_frequencies_that_a_cast_rounded_change_no_gradient(model, batch):
    with open_policy(model) as policy:
        expected = gradients(model, [policy.logprobs(*batch)])
    model.model.rotary_emb.bfloat16()  # as model.to(torch.bfloat16) does
    with open_policy(model) as policy:
        assert worst_error(gradients(model, [policy.logprobs(*batch)]), expected) < 1e-5


def test_train_before_the_backward_pass_brings_no_dropout(model, batch):
    model.model.layers[0].self_attn.attention_dropout = 0.5
    with open_policy(model.eval()) as policy:
        expected = gradients(model, [policy.logprobs(*batch)])
        logprobs = policy.logprobs(*batch)
    assert worst_error(gradients(model.train(), [logprobs]), expected) < 1e-5
    assert all(module.training for module in model.modules())


def test_other_adapters_in_the_backward_pass_are_refused(model, batch):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    with open_policy(model) as policy:
        first, second = policy.logprobs(*batch), policy.logprobs(*batch)
        with model.disable_adapter():
            policy.logprobs(*batch)
        first.sum().backward()
        model.set_adapter("other")
        with pytest.raises(RuntimeError, match="adapters"):
            second.sum().backward()


def test_a_block_that_is_removed_later_is_refused(model):
    with open_policy(model) as policy:
        del model.model.layers[-1]
        with pytest.raises(RuntimeError, match="make a new Policy"):
            policy.generate([[1, 2]])


@pytest.mark.parametrize("level", [1, 2])
def test_a_change_during_sleep_arrives(model, batch, level):
    with open_policy(model) as policy:
        policy.llm.sleep(level)
        model.model.norm.weight.data *= 2
        policy.llm.wake_up()
        with torch.inference_mode():
            found = policy.logprobs(*batch)
    with open_policy(model) as fresh:
        assert torch.equal(found, fresh.logprobs(*batch))


def test_a_dropped_policy_is_freed_without_the_collector(model):
    gc.disable()
    try:
        policy = open_policy(model)
        sample_and_compare(policy, 1, seed=0).sum().backward()
        llm = weakref.ref(policy.llm)
        del policy
        assert llm() is None
    finally:
        gc.enable()
