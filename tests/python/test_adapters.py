"""LoRA adapters, against PEFT."""

import os
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from isobatch import SamplingParams
from support import made_tokenizers
from support.adapters import load_adapted, write_adapter
from support.llms import open_llm
from support.tiny_models import ROUND, edit_json, load_reference, write_model

PROMPT = [*range(3, 43)]
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OUTPUT = "base_model.model.model.layers.0.self_attn.o_proj"
LINEAR = dict(target_modules="all-linear")
PATTERNS = dict(
    rank_pattern={"proj": 1, "q_proj": 2, r"^model\.layers\.1\..*": 7},
    alpha_pattern={"layers.0.mlp.(up|down)_proj": 2.5},
)


@pytest.fixture(scope="module")
def adapter(text_model, tmp_path_factory):
    return write_adapter(text_model, tmp_path_factory.mktemp("adapter"), **LINEAR)


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


@pytest.fixture(scope="module")
def expected(text_model, adapter):
    return open_llm(text_model, adapter=adapter).generate("Hello", PARAMS)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama3", LINEAR | PATTERNS),
        ("llama3", LINEAR | PATTERNS | dict(use_rslora=True, lora_alpha=3, fan_in_fan_out=True)),
        ("llama3", dict(target_modules=["embed_tokens", "lm_head"], modules_to_save=["norm"])),
        ("qwen2", dict(target_modules=["k_proj"], bias="all", layers_to_transform=[1])),
        # These have tied embeddings.
        ("qwen3", dict(target_modules=["embed_tokens"])),
        ("qwen3", dict(target_modules=["lm_head"])),
        ("qwen3", dict(target_modules=["embed_tokens"], ensure_weight_tying=True)),
        ("qwen3", dict(modules_to_save=["embed_tokens"])),
        ("qwen3", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        ("qwen3-moe", LINEAR),
        ("qwen3-moe", dict(target_parameters=["experts.gate_up_proj"])),
        ("qwen3-moe", dict(target_parameters=["down_proj"], rank_pattern={"down_proj": 3})),
        ("deepseek-v3", dict(target_modules=["kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"])),
        ("deepseek-v3", LINEAR),
        ("mamba2", dict(target_modules=["in_proj"])),
        ("nemotron-h", dict(target_modules=["in_proj", "up_proj", "embeddings"])),
        ("ouro", dict(target_modules=["q_proj", "gate_proj"])),
    ],
)
def test_logits_are_those_of_peft(family_model, tmp_path, variant, settings):
    base, ids = family_model(variant), torch.tensor([PROMPT])
    write_adapter(base, tmp_path, **settings)
    with torch.no_grad():
        theirs = load_adapted(base, tmp_path)(ids, use_cache=False).logits
        without = load_reference(base)(ids, use_cache=False).logits
    ours = open_llm(base, adapter=tmp_path, device="cpu", dtype="f32").logits(ids)
    assert (ours - theirs).abs().max() < 1e-3 < 0.05 < (without - theirs).abs().max()


@pytest.mark.parametrize("variant", ["llama3", "qwen2"])
def test_results_and_fingerprint_are_those_of_pefts_merged_model(family_model, tmp_path, variant):
    base, merged = family_model(variant), tmp_path / "merged"
    write_adapter(base, tmp_path, **LINEAR, lora_alpha=5)
    load_adapted(base, tmp_path, "auto").merge_and_unload().save_pretrained(merged)
    shutil.copy(base / "config.json", merged)
    llm = open_llm(base, adapter=tmp_path)
    assert llm.generate(PROMPT, PARAMS) == open_llm(merged).generate(PROMPT, PARAMS)
    assert llm.fingerprint != open_llm(base).fingerprint


def test_the_merge_is_the_same_on_one_core(tmp_path):
    base = write_model(tmp_path / "base", "llama3", ROUND, intermediate_size=8192)
    write_adapter(base, tmp_path, **LINEAR)
    inexact = {k: v * torch.rand_like(v) for k, v in load_file(tmp_path / WEIGHTS).items()}
    save_file(inexact, tmp_path / WEIGHTS)
    cores, fingerprint = os.sched_getaffinity(0), open_llm(tmp_path).fingerprint
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert open_llm(tmp_path).fingerprint == fingerprint
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("beside", ["", "config.json", "*"])
def test_an_adapters_folder_is_a_model(text_model, copy, expected, beside):
    for path in text_model.glob(beside or "nothing"):
        shutil.copy(path, copy)
    if beside == "*":
        edit_json(copy / CONFIG, base_model_name_or_path="/nowhere")
    assert open_llm(copy).generate("Hello", PARAMS) == expected


def test_an_adapters_folder_has_its_own_tokenizer_and_its_bases_settings(
    isobatch, text_model, copy, tmp_path
):
    base = shutil.copytree(text_model, tmp_path / "base")
    edit_json(base / "generation_config.json", max_new_tokens=2)
    edit_json(copy / CONFIG, base_model_name_or_path=str(base))
    made_tokenizers.save(copy, template="x", vocab_size=259)
    messages = [{"role": "user", "content": "Hello"}]
    (output,) = open_llm(copy).chat(messages)
    assert len(output.prompt_token_ids) == 1
    (result,) = isobatch.answer("generate", copy, [dict(messages=messages, ignore_eos=True)])
    assert len(result["token_ids"]) == 2


def test_the_command_takes_an_adapter_either_way(isobatch, text_model, adapter):
    fingerprint = open_llm(text_model, adapter=adapter, device="cpu").fingerprint
    requests, flags = [dict(prompt="Hello", seed=0, max_tokens=3)], ("--device", "cpu")
    results = isobatch.answer("generate", text_model, requests, "--adapter", adapter, *flags)
    assert results == isobatch.answer("generate", adapter, requests, *flags)
    assert results[0]["fingerprint"] == fingerprint


def test_added_tokens_need_the_new_size(text_model, copy):
    tables = {name: torch.randn(300, 192) / 10 for name in ("lm_head", "model.embed_tokens")}
    added = {f"base_model.model.{name}.weight": table for name, table in tables.items()}
    save_file(load_file(copy / WEIGHTS) | added, copy / WEIGHTS)
    base, ids = load_reference(text_model), torch.tensor([[299, 5, 280]])
    base.resize_token_embeddings(300, mean_resizing=False)
    with torch.no_grad():
        theirs = PeftModel.from_pretrained(base, copy)(ids).logits
    ours = open_llm(copy, config=dict(vocab_size=300), device="cpu", dtype="f32").logits(ids)
    assert (ours - theirs).abs().max() < 1e-3


def test_pytorchs_format_is_read(text_model, copy, expected):
    halves = {name: tensor.half() for name, tensor in load_file(copy / WEIGHTS).items()}
    torch.save(halves, copy / "adapter_model.bin")
    (copy / WEIGHTS).unlink()
    assert open_llm(text_model, adapter=copy).generate("Hello", PARAMS) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(peft_type="IA3"), 'peft_type "IA3" is not supported'),
        (dict(task_type="SEQ_CLS"), 'task_type "SEQ_CLS" is not supported'),
        (dict(init_lora_weights="pissa"), 'init_lora_weights "pissa" is not supported'),
        (dict(use_dora=True), "use_dora is not supported"),
        (dict(lora_bias=True), "lora_bias is not supported"),
        (dict(alora_invocation_tokens=[1]), "alora_invocation_tokens is not supported"),
        (dict(layer_replication=[[0, 2]]), "layer_replication is not supported"),
        (dict(trainable_token_indices=[0]), "trainable_token_indices is not supported"),
        (dict(use_what_comes_next=True), "use_what_comes_next is not supported"),
        (dict(r=0), "r is 0"),
        (dict(lora_alpha=None), "lora_alpha is null"),
        (dict(lora_alpha=float("nan")), "adapter_config.json: lora_alpha"),
        (dict(r=5), "at rank 5 the model needs"),
        (dict(rank_pattern={"(": 2}), "no regular expression"),
        (dict(base_model_name_or_path=None), "no base_model_name_or_path"),
        (dict(base_model_name_or_path="/nowhere"), "base model: /nowhere: no such folder"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(copy, change, message):
    edit_json(copy / CONFIG, **change)
    with pytest.raises((ValueError, NotImplementedError, FileNotFoundError), match=message):
        open_llm(copy)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{OUTPUT}.lora_A.weight", None, "o_proj.lora_A.weight is missing"),
        (f"{OUTPUT}.lora_B.weight", None, "o_proj.lora_B.weight is missing"),
        (f"{OUTPUT}.lora_B.weight", torch.ones(3, 4), r"\[3, 4\], but at rank 4"),
        (f"{OUTPUT}.lora_B.weight", torch.ones(192, 4, 1), "is not a matrix"),
        (f"{OUTPUT}.lora_B.weight", torch.ones(192, 4).double(), "is F64"),
        (f"{OUTPUT}.base_layer.weight", torch.ones(3), "the model needs"),
        (f"{OUTPUT}.lora_magnitude_vector", torch.ones(192), "vector fits no weight"),
        ("base_model.model.lm_head.weight", torch.ones(300, 192), r"\[300, 192\], but the config"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(copy, name, tensor, message):
    tensors = load_file(copy / WEIGHTS) | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, copy / WEIGHTS)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        open_llm(copy)


def test_an_adapter_is_never_dropped_silently(text_model, adapter, copy):
    with pytest.raises(NotImplementedError, match="has an adapter of its own"):
        open_llm(adapter, adapter=copy)
    with pytest.raises(ValueError, match="random weights take no adapter"):
        open_llm(text_model, adapter=copy, random_weights=True)
    (copy / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=WEIGHTS):
        open_llm(text_model, adapter=copy)
