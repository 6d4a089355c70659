"""Model folders as they are published, and as they get damaged."""

import json
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import accuracy
from support.tiny_models import LLAMA3_ROPE, ODD, YARN_ROPE, edit_json, write_model

PROMPT = list(range(20, 60))
Q_PROJ = "model.layers.1.self_attn.q_proj.weight"
EMBEDDINGS = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def folder(tied_llama, tmp_path):
    return shutil.copytree(tied_llama, tmp_path / "model")


@pytest.fixture
def score(isobatch):
    def run(folder, *flags, key="logprobs"):
        requests = [{"prompt_token_ids": PROMPT}]
        return isobatch.answer("score", folder, requests, "--device", "cpu", *flags)[0][key]

    return run


@pytest.fixture
def refusal(isobatch):
    def run(folder, *flags):
        arguments = ("score", "--model", folder, "--input", "-", *flags)
        return isobatch.run(*arguments, stdin='{"prompt_token_ids": [1]}', status=1).stderr

    return run


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_header(folder, change):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


def test_theta_counts_at_the_top_level_or_inside_the_parameters(folder, score):
    default = score(folder)
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 500000})
    inside = score(folder)
    edit_json(folder / "config.json", remove=["rope_parameters"], rope_theta=500000.0)
    assert score(folder) == inside != default


@pytest.mark.parametrize("rope", [LLAMA3_ROPE, YARN_ROPE])
def test_the_old_spelling_of_rope_scaling_gives_the_same_bits(folder, score, rope):
    edit_json(folder / "config.json", rope_parameters=rope)
    new = score(folder)
    scaling = dict(rope, type=rope["rope_type"])
    del scaling["rope_type"]
    theta = scaling.pop("rope_theta")
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert score(folder) == new


def test_a_sliding_window_that_is_switched_off_is_full_attention(tmp_path, score):
    folder = write_model(tmp_path, "qwen2")
    full = score(folder)
    edit_json(folder / "config.json", sliding_window=4, use_sliding_window=False)
    assert score(folder) == full


def test_tied_embeddings_may_be_stored_under_either_name_or_both(folder, score):
    expected = score(folder)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t[EMBEDDINGS].clone()}))
    assert score(folder) == expected
    edit_tensors(folder, lambda t: t.pop(EMBEDDINGS))
    assert score(folder) == expected


def test_a_tied_head_that_differs_is_used_as_transformers_uses_it(isobatch, folder):
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t[EMBEDDINGS].flip(0)}))
    accuracy.assert_f32_matches(isobatch, folder, [PROMPT])


def test_shards_and_mixed_types_change_no_bit(folder, tmp_path, score):
    expected = score(folder, "--dtype", "f32")
    sharded = write_model(tmp_path / "sharded", "llama", max_shard_size="30KB")
    assert score(sharded, "--dtype", "f32") == expected
    assert score(sharded, key="fingerprint") == score(folder, key="fingerprint")
    edit_tensors(folder, lambda t: t.update({Q_PROJ: t[Q_PROJ].float()}))
    assert score(folder, "--dtype", "f32") == expected


def test_auto_is_bf16_only_for_bf16_weights(folder, score):
    assert score(folder) == score(folder, "--dtype", "bf16") != score(folder, "--dtype", "f32")
    edit_tensors(folder, lambda t: t.update({name: t[name].half() for name in t}))
    assert score(folder) == score(folder, "--dtype", "f32")


def test_the_fingerprint_follows_what_changes_results(folder, score):
    def fingerprint(*flags):
        return score(folder, *flags, key="fingerprint")

    first = fingerprint()
    assert fingerprint("--threads", 1, "--max-step-tokens", 3) == first
    others = [
        fingerprint("--dtype", "f32"),
        fingerprint("--config", "rms_norm_eps=0.01"),
        fingerprint("--random-weights"),
    ]
    edit_tensors(folder, lambda t: t[Q_PROJ][3, 4].add_(1))
    assert len({first, *others, fingerprint()}) == 5


def test_tensors_that_the_config_leaves_out_are_mentioned(isobatch, folder):
    arguments = ("score", "--model", folder, "--input", "-", "--config", "num_hidden_layers=1")
    done = isobatch.run(*arguments, stdin='{"prompt_token_ids": [1, 2]}')
    assert "9 of the tensors unused, such as model.layers.1." in done.stderr


def test_a_token_whose_embedding_is_nan_fails_its_request_alone(isobatch, tmp_path, score):
    folder = write_model(tmp_path, "llama3")
    edit_tensors(folder, lambda t: t[EMBEDDINGS][7].fill_(torch.nan))
    requests = [{"prompt_token_ids": [*PROMPT, 7, 8]}, {"prompt_token_ids": PROMPT}]
    bad, good = isobatch.answer("score", folder, requests, "--device", "cpu", status=1)
    assert "position 40: the model's logits are not finite" in bad["error"]
    assert good["logprobs"] == score(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (dict(model_type="gemma"), 'model_type "gemma" is not supported'),
        (dict(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (dict(hidden_act="gelu"), 'hidden_act "gelu" is not supported'),
        (dict(quantization_config={"bits": 4}), "quantization_config is not supported"),
        (dict(sliding_window=16), "sliding_window is not supported"),
        (dict(configuration_files=["config.5.0.0.json"]), "configuration_files is not"),
        (dict(model_type="gemma", quantization_config={"bits": 4}), 'model_type "gemma"'),
        (dict(transformers_weights="../model.safetensors"), "is no safetensors file or index in"),
        (dict(layer_types=["full_attention", "sliding_attention"]), '"sliding_attention"'),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor 0.5"),
        (dict(rope_interleaved=True), "rope_interleaved true"),
        (dict(rope_scaling={"type": "dynamic", "factor": 2}), 'rope_type "dynamic"'),
        (dict(rope_parameters={"mrope_section": [4, 4]}), "mrope_section is not supported"),
        (dict(rope_parameters={"rope_type": "llama3"}), "factor is missing"),
        (dict(rope_scaling={"rope_type": "yarn", "factor": 4}), "needs the rope_theta too"),
        (dict(hidden_size=None), "hidden_size is missing"),
        (dict(hidden_size="78"), 'hidden_size is "78", but must be an integer'),
        (dict(vocab_size=2**40), "vocab_size is 1099511627776"),
        (dict(num_key_value_heads=4), "num_key_value_heads 4 does not divide"),
        (dict(head_dim=21), "head_dim 21 is odd"),
        (dict(rms_norm_eps=float("inf")), "rms_norm_eps"),
        (dict(eos_token_id="x"), "eos_token_id"),
    ],
    ids=str,
)
def test_a_config_feature_is_refused_by_name(folder, refusal, change, words):
    edit_json(folder / "config.json", **change)
    message = refusal(folder)
    assert "config.json: " in message
    assert words in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(Q_PROJ), "is missing"),
        (
            lambda t: t.update({Q_PROJ: t[Q_PROJ].T.contiguous()}),
            "has shape [78, 132], but the config needs [132, 78]",
        ),
        (lambda t: t.update({Q_PROJ: t[Q_PROJ].to(torch.int8)}), "is I8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, refusal, change, words):
    edit_tensors(folder, change)
    assert f"model.safetensors: tensor {Q_PROJ} {words}" in refusal(folder)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (dict(shape=[132, 79]), "its shape does not match"),
        (dict(shape=[2**62, 2**62]), "its shape does not match"),
        (dict(data_offsets=[8, 0]), "malformed"),
        (dict(data_offsets=[0, 132 * 78 * 2]), "overlap"),
    ],
)
def test_a_damaged_header_names_its_tensor(folder, refusal, entry, words):
    edit_header(folder, lambda header: header[Q_PROJ].update(entry))
    message = refusal(folder)
    assert Q_PROJ in message
    assert words in message


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20] + b"\0" + data[21:], "not valid JSON"),
        (lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(folder, refusal, damage, words):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(folder)
    assert str(path) in message
    assert words in message


def test_missing_files_are_named(tmp_path, refusal):
    folder = write_model(tmp_path, "llama", max_shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"{shard}: No such file" in refusal(folder)
    index = folder / "model.safetensors.index.json"
    for outside in ("../outside.safetensors", "a/../../outside.safetensors", str(shard)):
        edit_json(index, weight_map={EMBEDDINGS: outside})
        assert "is not in a file of this folder" in refusal(folder)
    index.unlink()
    assert "no weights" in refusal(folder)
    (folder / "config.json").unlink()
    assert "config.json" in refusal(folder)


def test_a_folder_of_links_loads_and_a_dangling_one_is_named(folder, tmp_path, score, refusal):
    links = tmp_path / "links"
    links.mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(f"../model/{file.name}")
    assert score(links) == score(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors: a link to a file that is missing" in refusal(links)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_any_file_may_be_a_git_lfs_pointer(folder, refusal, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name}: a Git LFS pointer" in refusal(folder)


def test_a_model_too_big_for_memory_says_what_it_needs(folder, refusal):
    sizes = dict(ODD, hidden_size=2**17, intermediate_size=2**20, num_hidden_layers=100)
    edit_json(folder / "config.json", **sizes)
    message = refusal(folder, "--random-weights", "--device", "cpu")
    assert "the weights need 82" in message
    assert "GB free" in message


def test_an_override_that_nothing_reads_is_mentioned(isobatch, folder):
    arguments = ("score", "--model", folder, "--input", "-", "--config", "rms_norm_eps=0.1")
    request = '{"prompt_token_ids": [1, 2]}'
    assert "override" not in isobatch.run(*arguments, stdin=request).stderr
    done = isobatch.run(*arguments, "--config", "n_layer=1", stdin=request)
    assert "the override of n_layer does nothing" in done.stderr


def test_a_lone_failure_brings_no_stale_message(isobatch, folder):
    arguments = ("score", "--model", folder, "--input", "-")
    done = isobatch.run(*arguments, stdin='{"prompt_token_ids": [999]}', status=1)
    assert "token id 999" in done.stdout
    assert "No such file" not in done.stderr


MAMBA = dict(d_model=32, n_layer=1, vocab_size=70, ssm_cfg={"layer": "Mamba2"})
NEMOTRON = dict(
    model_type="nemotron_h",
    vocab_size=70,
    hidden_size=16,
    intermediate_size=16,
    num_attention_heads=2,
    mamba_num_heads=4,
    mamba_head_dim=4,
    ssm_state_size=8,
)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (MAMBA | dict(ssm_cfg={}), 'ssm_cfg.layer "Mamba1"'),
        (MAMBA | dict(d_intermediate=64), "d_intermediate 64"),
        (MAMBA | dict(attn_layer_idx=[0]), "attn_layer_idx"),
        (MAMBA | dict(rms_norm=False), "rms_norm false"),
        (MAMBA | dict(ssm_cfg={"layer": "Mamba2", "norm_before_gate": True}), "norm_before_gate"),
        (MAMBA | dict(ssm_cfg={"layer": "Mamba2", "d_ssm": 32}), "d_ssm"),
        (MAMBA | dict(ssm_cfg={"layer": "Mamba2", "d_conv": 5}), "width 5"),
        (NEMOTRON | dict(hybrid_override_pattern="E", moe_latent_size=8), "moe_latent_size"),
        (NEMOTRON | dict(layers_block_type=["rnn"]), "layer 0 is of an unknown kind"),
    ],
)
def test_a_recurrent_feature_is_refused_by_name(tmp_path, refusal, config, words):
    edit_json(tmp_path / "config.json", **config)
    assert words in refusal(tmp_path, "--random-weights")


def test_nemotrons_two_spellings_give_the_same_bits(tmp_path, score):
    def run(**keys):
        (tmp_path / "config.json").write_text(json.dumps(NEMOTRON | keys))
        return score(tmp_path, "--random-weights")

    layers = dict(layers_block_type=["mamba", "full_attention", "mlp"], n_groups=2, head_dim=6)
    new = run(**layers, conv_kernel=3, time_step_limit=[0.1, {"__float__": "Infinity"}])
    old = run(
        hybrid_override_pattern="M*-",
        mamba_n_groups=2,
        attention_head_dim=6,
        mamba_d_conv=3,
        mamba_dt_limit=[0.1, float("inf")],
    )
    assert old == new != run(**layers, conv_kernel=3)


def test_neox_padding_is_never_sampled_even_without_its_tokenizer(isobatch, tmp_path):
    sizes = dict(vocab_size=50288, hidden_size=8, num_heads=2, head_dim=8, n_groups=1)
    edit_json(tmp_path / "config.json", model_type="mamba2", num_hidden_layers=1, **sizes)
    request = {"prompt_token_ids": [1], "max_tokens": 1, "logit_bias": {"50277": 99, "50276": 50}}
    flags = ("--random-weights", "--device", "cpu")
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    (result,) = isobatch.answer("generate", tmp_path, [request], *flags, env=environment)
    assert result["token_ids"] == [50276]


@pytest.mark.parametrize(
    ("named", "n_tokens"), [({}, 1), ({"eos_token_id": 5}, 3), ({"eos_token_id": [5, 0]}, 1)]
)
def test_an_original_mamba2_ends_at_zero_unless_it_names_a_token(
    isobatch, tmp_path, named, n_tokens
):
    mixer = {"layer": "Mamba2", "headdim": 8}
    edit_json(tmp_path / "config.json", d_model=8, n_layer=1, vocab_size=16, ssm_cfg=mixer, **named)
    request = {"prompt_token_ids": [1], "max_tokens": 3, "logit_bias": {"0": 99}}
    flags = ("--random-weights", "--device", "cpu")
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    (result,) = isobatch.answer("generate", tmp_path, [request], *flags, env=environment)
    assert result["token_ids"] == [0] * n_tokens
