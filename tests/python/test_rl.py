"""update_weights, sleep and wake_up."""

import contextlib
import re
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch

from isobatch import SamplingParams
from support.attention import needs_gpu
from support.device import DEVICE
from support.llms import FAMILIES, open_llm
from support.tiny_models import ROUND, VARIANTS, load_reference, write_model

# Long enough for the prefix cache, and for a snapshot of a recurrent state.
PROMPT = [*range(200)]
PARAMS = SamplingParams(seed=0, max_tokens=6, ignore_eos=True)
QUERY = "model.layers.0.self_attn.q_proj.weight"


def trained(folder, dtype):
    trainer = load_reference(folder, dtype)
    for tensor in trainer.state_dict().values():
        tensor.mul_(1 + 0.2 * torch.randn_like(tensor))
    return trainer


@pytest.mark.parametrize("variant", FAMILIES)
def test_after_an_update_results_equal_those_of_a_fresh_load(family_model, variant, tmp_path):
    llm = open_llm(family_model(variant))
    (before,) = llm.generate(PROMPT, PARAMS)
    trainer = trained(family_model(variant), VARIANTS[variant][2])
    trainer.save_pretrained(tmp_path)
    llm.update_weights(trainer.to(DEVICE).state_dict())
    (after,) = llm.generate(PROMPT, PARAMS)
    assert [after] == open_llm(tmp_path).generate(PROMPT, PARAMS)
    assert after.logprobs != before.logprobs
    assert llm.fingerprint == after.fingerprint != before.fingerprint


def test_float32_weights_may_come_in_pieces_in_any_order_and_layout(family_model, tmp_path):
    llm, trainer = open_llm(family_model("qwen3")), trained(family_model("qwen3"), torch.float32)
    trainer.save_pretrained(tmp_path)
    for name, weight in reversed(list(trainer.named_parameters())):
        llm.update_weights([(name, weight.detach().numpy().copy(order="F"))])
    fresh = open_llm(tmp_path, dtype="bf16")
    assert llm.generate(PROMPT, PARAMS)[0].logprobs == fresh.generate(PROMPT, PARAMS)[0].logprobs


def test_one_bad_pair_changes_nothing(text_model):
    llm, weights = open_llm(text_model), trained(text_model, torch.bfloat16).state_dict()
    before, query = llm.generate(PROMPT, PARAMS), weights.pop(QUERY)
    for kind, message, bad in [
        (ValueError, "no weight is named model.typo", [("model.typo", query)]),
        (ValueError, rf"{QUERY} has shape \[192, 384\]", [(QUERY, query.T)]),
        (ValueError, "given twice", [(QUERY, query)] * 2),
        (TypeError, "is float64", [(QUERY, query.double())]),
        (TypeError, "must be an array", [(QUERY, None)]),
    ]:
        with pytest.raises(kind, match=message):
            llm.update_weights([*weights.items(), *bad])
    assert llm.generate(PROMPT, PARAMS) == before


def test_an_iterator_may_share_memory_only_between_tied_embeddings(family_model):
    llm, table = open_llm(family_model("qwen3")), torch.randn(1001, 192, device=DEVICE)
    before, buffer = llm.fingerprint, torch.empty(192, device=DEVICE)
    names = (f"model.layers.{layer}.input_layernorm.weight" for layer in range(2))
    with pytest.raises(ValueError, match="share memory"):
        llm.update_weights((name, buffer.normal_()) for name in names)
    assert llm.fingerprint == before
    llm.update_weights((name, table) for name in ("model.embed_tokens.weight", "lm_head.weight"))
    assert llm.fingerprint != before


NORMS = [f"model.layers.{layer}.input_layernorm.weight" for layer in range(2)]


def refilled(piece_of):
    buffer = torch.empty(2, 400, device=DEVICE)
    return ((name, piece_of(buffer, layer).normal_()) for layer, name in enumerate(NORMS))


class Refilling:
    def __iter__(self):
        return refilled(lambda buffer, _: buffer[0, :192])


def changed_later():
    weight = torch.ones(192, device=DEVICE)
    yield NORMS[0], weight
    weight.zero_()


def freed_later():
    weight = torch.ones(192, device=DEVICE)
    yield NORMS[0], weight
    weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda: list(Refilling()), "share memory"),
        (lambda: dict(Refilling()), "share memory"),
        (Refilling, "share memory"),
        (lambda: refilled(lambda buffer, layer: buffer[0, 8 * layer :][:192]), "share memory"),
        (lambda: list(refilled(lambda buffer, _: buffer[0, :384:2])), "share memory"),
        (changed_later, "changed after it was given"),
        (freed_later, "no memory"),
        (lambda: iter([]), "gave no weights"),
    ],
)
def test_weights_that_may_not_be_the_ones_meant_are_refused(family_model, weights, message):
    llm = open_llm(family_model("qwen3"))
    before = llm.fingerprint
    with pytest.raises(ValueError, match=message):
        llm.update_weights(weights())
    assert llm.fingerprint == before


def test_disjoint_parts_of_one_buffer_are_taken(family_model):
    llm, expected = open_llm(family_model("qwen3")), open_llm(family_model("qwen3"))
    for piece_of in (lambda buffer, layer: buffer[layer, :192], lambda b, i: b[0, i:384:2]):
        weights = list(refilled(piece_of))
        llm.update_weights(iter(weights))
        expected.update_weights({name: tensor.clone() for name, tensor in weights})
        assert llm.fingerprint == expected.fingerprint


@pytest.mark.parametrize("variant", ["qwen3", "qwen3-moe"])
def test_the_names_that_wrappers_add_are_left_out(family_model, variant):
    llm, expected = open_llm(family_model(variant)), open_llm(family_model(variant))
    weights = trained(family_model(variant), torch.bfloat16).state_dict()
    expected.update_weights(weights)
    inner = "._checkpoint_wrapped_module._orig_mod.self_attn"
    wrapped = {f"module._orig_mod.{k}".replace(".self_attn", inner): v for k, v in weights.items()}
    llm.update_weights(wrapped)
    assert llm.fingerprint == expected.fingerprint


def test_tied_embeddings_under_both_names_must_be_equal(family_model):
    llm, table = open_llm(family_model("qwen3")), torch.randn(1001, 192, device=DEVICE)
    before = llm.fingerprint
    with pytest.raises(ValueError, match="the model ties them"):
        llm.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": table + 1})
    assert llm.fingerprint == before
    llm.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": table.cpu().clone()})
    assert llm.fingerprint != before


@pytest.mark.parametrize("variant", ["qwen3", "deepseek-v3", "nemotron-h"])
def test_an_f32_model_takes_float32_values_over_a_16_bit_checkpoint(
    family_model, variant, tmp_path
):
    load_reference(family_model(variant), torch.bfloat16).save_pretrained(tmp_path / "old")
    llm = open_llm(tmp_path / "old", device="cpu", dtype="f32")
    before = llm.generate(PROMPT, PARAMS)[0].logprobs
    name, weight = next(load_reference(tmp_path / "old", torch.float32).named_parameters())
    llm.update_weights({name: weight})
    assert llm.generate(PROMPT, PARAMS)[0].logprobs == before

    trainer = trained(tmp_path / "old", torch.float32)
    trainer.save_pretrained(tmp_path / "new")
    llm.update_weights(trainer.state_dict())
    fresh = open_llm(tmp_path / "new", device="cpu")
    assert llm.generate(PROMPT, PARAMS)[0].logprobs == fresh.generate(PROMPT, PARAMS)[0].logprobs


def test_an_update_waits_for_requests_in_flight(text_model, monkeypatch):
    llm, weights = open_llm(text_model), trained(text_model, torch.bfloat16).state_dict()
    params = SamplingParams(seed=0, max_tokens=50, ignore_eos=True)
    (expected,) = llm.generate("a", params)

    # After its first step the engine stands still until the update has been asked for.
    worker, asked = llm._worker, threading.Event()
    step, send = worker.engine.step, worker._send
    monkeypatch.setattr(worker.engine, "step", lambda: (step(), asked.wait(20)))
    pieces = llm.stream("a", params)
    first = next(pieces)
    monkeypatch.setattr(worker, "_send", lambda message: (send(message), asked.set()))
    llm.update_weights(weights)
    assert [value for piece in (first, *pieces) for value in piece.logprobs] == expected.logprobs
    assert llm.generate("a", params)[0].logprobs != expected.logprobs


@pytest.mark.parametrize("variant", ["nemotron-h", "deepseek-v3"])
def test_sleeping_changes_no_result(family_model, variant):
    llm = open_llm(family_model(variant))
    before = llm.generate(PROMPT, PARAMS)
    llm.sleep()
    llm.sleep()
    with pytest.raises(ValueError, match="asleep"):
        llm.update_weights({})
    llm.wake_up(tags=["weights"])
    llm.update_weights({})
    assert llm.is_sleeping
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate(PROMPT, PARAMS)
    llm.wake_up()
    llm.wake_up()
    assert llm.generate(PROMPT, PARAMS) == before


@pytest.mark.parametrize("variant", ["qwen3", "nemotron-h", "deepseek-v3"])
def test_after_level_2_requests_are_refused_until_every_weight_is_back(family_model, variant):
    llm = open_llm(family_model(variant))
    weights = load_reference(family_model(variant), torch.bfloat16).to(DEVICE).state_dict()
    llm.update_weights(weights)
    before, fingerprint = llm.generate(PROMPT, PARAMS), llm.fingerprint
    for levels in ([2], [1, 2, 1]):
        for level in levels:
            llm.sleep(level)
        assert llm.fingerprint != fingerprint
        llm.wake_up()
        with pytest.raises(ValueError, match="discarded in sleep"):
            llm.generate(PROMPT, PARAMS)
        last = next(name for name in weights if "layers.1." in name and "norm" in name)
        llm.update_weights({name: tensor for name, tensor in weights.items() if name != last})
        llm.sleep()
        llm.wake_up()
        assert llm.fingerprint != fingerprint
        with pytest.raises(ValueError, match=f"1 of them, such as .*{last.partition('.')[2]}"):
            llm.score([PROMPT])
        llm.update_weights({last: weights[last]})
        assert llm.fingerprint == fingerprint
        assert llm.generate(PROMPT, PARAMS) == before


def test_each_sleep_keeps_the_weights_of_its_time(family_model):
    sizes = dict(intermediate_size=4096)  # enough to be pinned
    llm = open_llm(family_model("qwen3"), random_weights=True, config=sizes)
    for _ in range(2):
        llm.update_weights({NORMS[0]: torch.randn(192)})
        before = llm.generate(PROMPT, PARAMS)
        llm.sleep()
        llm.wake_up()
        assert llm.generate(PROMPT, PARAMS) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_an_update_is_the_same_from_any_device_and_address_in_one_call_or_many(family_model, dtype):
    sizes = dict(intermediate_size=16384)  # enough for several threads
    one, many = (open_llm(family_model("qwen3"), random_weights=True, config=sizes) for _ in "ab")
    shapes = dict(gate=(16384, 192), up=(16384, 192), down=(192, 16384))
    weights = {
        f"model.layers.{layer}.mlp.{name}_proj.weight": (torch.randn(shape) / 20).to(dtype)
        for layer in range(2)
        for name, shape in shapes.items()
    } | {"model.embed_tokens.weight": torch.randn(1001, 192).to(dtype)}
    shifted = {}
    for offset, (name, weight) in enumerate(weights.items()):
        many.update_weights({name: weight})
        buffer = torch.empty(offset + weight.numel(), dtype=dtype, device=DEVICE)
        shifted[name] = buffer[offset:].view_as(weight).copy_(weight)
    one.update_weights(shifted)
    assert one.fingerprint == many.fingerprint
    assert one.generate(PROMPT, PARAMS) == many.generate(PROMPT, PARAMS)


@needs_gpu
def test_sleeping_gives_back_the_gpus_memory(family_model):
    def free_bytes():
        return torch.cuda.mem_get_info()[0]

    sizes = dict(hidden_size=4096, intermediate_size=32768)
    llm = open_llm(family_model("llama"), random_weights=True, config=sizes, cache_tokens=2**21)
    before, awake = llm.generate(PROMPT, PARAMS), free_bytes()
    llm.sleep()
    weight_bytes, cache_bytes = 2 * 3 * 4096 * 32768 * 2, 2**21 * 1024
    assert free_bytes() - awake > weight_bytes + cache_bytes
    taken = torch.full([weight_bytes + cache_bytes], 255, dtype=torch.uint8, device=DEVICE)
    llm.wake_up()
    del taken
    assert llm.generate(PROMPT, PARAMS) == before


def test_the_example_shows_a_difference_of_exactly_0(text_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollouts.py", str(text_model)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/rollouts.py"))
    shown = re.findall(r"weights (\w+): the largest difference is (.*)", capsys.readouterr().out)
    assert [difference for _, difference in shown] == ["0.0", "0.0"]
    assert shown[0][0] != shown[1][0]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_that_must_be_copied_shares_memory_only_with_tied_embeddings(tmp_path, is_tied):
    write_model(tmp_path, "llama3", ROUND, tie_word_embeddings=is_tied)
    llm = open_llm(tmp_path)
    table = load_reference(tmp_path).lm_head.weight.detach().T.contiguous().T
    with pytest.raises(ValueError, match="share memory"):
        llm.update_weights({"model.norm.weight": table[0], "lm_head.weight": table})
    both = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    with contextlib.nullcontext() if is_tied else pytest.raises(ValueError, match="share memory"):
        llm.update_weights(both)
