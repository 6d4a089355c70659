"""A GGUF file at the commands and the server: whole, split, changed and damaged."""

import json
import struct
import urllib.request

import gguf
import numpy as np
import pytest
from served import Server

from support import made_gguf
from support.jobs import Job

CHAT = {"messages": [{"role": "user", "content": "It's 12 fishes"}], "max_tokens": 6, "seed": 1}
ONES = np.ones(256, np.float32)


@pytest.fixture
def write(gguf_model, tmp_path):
    """Writes the model with some keys and tensors changed. None removes one."""

    def changed(keys=None, tensors=None, name="model.gguf"):
        parts = (gguf_model[1] | (keys or {}), gguf_model[2] | (tensors or {}))
        kept = ({k: v for k, v in part.items() if v is not None} for part in parts)
        return made_gguf.write(tmp_path / name, *kept)

    return changed


@pytest.fixture
def chat(isobatch):
    return lambda path, *flags: isobatch.answer("generate", path, [CHAT], "--digest", *flags)[0]


@pytest.fixture
def refusal(isobatch):
    return lambda path: isobatch.run("generate", "--model", path, "--prompt", "a", status=1).stderr


def test_it_chats_with_the_folders_ids(isobatch, gguf_model, write, chat):
    folder, path = gguf_model[0], write()
    assert isobatch.answer("tokenize", path, [CHAT]) == isobatch.answer("tokenize", folder, [CHAT])
    ours, folders = (chat(model, "--dtype", "f32", "--temperature", 0) for model in (path, folder))
    assert (ours["token_ids"], ours["text"]) == (folders["token_ids"], folders["text"])


def test_the_layout_of_the_files_changes_no_bit(gguf_model, write, chat, tmp_path):
    expected = chat(write())
    first, *_ = made_gguf.write_parts(tmp_path / "model", *gguf_model[1:], 4)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0}')  # another model's
    for path in (first, write(name="sha256-1234"), write({"general.alignment": 256})):
        assert chat(path) == expected


def test_verify_passes(isobatch, write):
    isobatch.run("verify", "--model", write(), "--threads", 1)


def test_the_server_gives_the_commands_answer(isobatch, write, chat):
    with Server(isobatch.path, "--model", write(), "--threads", 1) as server:
        url, body = f"{server.url}/v1/chat/completions", json.dumps(CHAT).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        reply = json.load(
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        )
    assert reply["choices"][0]["message"]["content"] == chat(write())["text"]


def test_it_gives_sampling_defaults(isobatch, write, chat):
    path = write({"general.sampling.top_k": 1, "general.sampling.temp": 0.5}, name="b.gguf")
    told = isobatch.run("generate", "--model", path, "--prompt", "a", "--max-tokens", 1).stderr
    assert "defaults from the GGUF file: temperature 0.5, top_k 1" in told
    assert chat(path)["token_ids"] == chat(write(), "--temperature", 0)["token_ids"]
    assert chat(path, "--generation-config", "none")["token_ids"] == chat(write())["token_ids"]


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], [True, True, False]),
        (["<|end|>", "<|user|>", "<end_of_turn>"], [True, False, True]),
        (["<|end|>", "<|return|>", "<|call|>"], [False, True, True]),
    ],
)
def test_the_end_tokens_that_conversion_drops_are_found(isobatch, gguf_model, write, markers, ends):
    tokens = [*markers, *gguf_model[1]["tokenizer.ggml.tokens"][3:]]
    path = write({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 9})
    requests = [{"prompt": "a", "max_tokens": 2, "allowed_token_ids": [i]} for i in (0, 1, 2, 9)]
    results = isobatch.answer("generate", path, requests)
    assert [result["finish_reason"] == "stop" for result in results] == [*ends, True]


def test_a_named_tokenizer_replaces_one_that_is_refused(gguf_model, write, chat):
    expected = chat(write())
    path = write({"tokenizer.ggml.pre": "falcon"}, name="b.gguf")
    assert chat(path, "--tokenizer", gguf_model[0]) == expected
    assert chat(path, "--tokenizer", write()) == expected


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({}, {"output_norm.weight": ONES}),
        ({"llama.rope.freq_base": 1000.0}, {}),
        ({"general.sampling.temp": 0.5}, {}),
        ({"tokenizer.ggml.eos_token_id": 9}, {}),
        ({"tokenizer.chat_template": "{{ messages[0].content }}"}, {}),
    ],
)
def test_a_journal_notices_a_changed_file(isobatch, write, tmp_path, keys, tensors):
    job = Job(isobatch, write(), tmp_path, [json.dumps(CHAT)] * 3)
    job.run(status=0)
    whole = job.output.read_bytes()
    job.cut(len(whole) // 2)
    write(keys, tensors)
    job.refusal()
    write({"general.name": "renamed"})
    job.run("--resume", status=0)
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "falcon"}, {}, 'architecture "falcon" is not supported'),
        ({"general.type": "adapter"}, {}, 'general.type "adapter" is not supported'),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard is not supported"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv is not supported"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is supported only if"),
        ({"llama.rope.scaling.type": "new"}, {}, 'rope.scaling.type "new" is not supported'),
        ({"llama.rope.dimension_count": 32}, {}, "partial_rotary_factor"),
        ({"llama.rope.freq_base": float("nan")}, {}, "llama.rope.freq_base is not a number"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length is missing"),
        ({"llama.block_count": 2}, {}, "tensor model.layers.1.input_layernorm.weight is missing"),
        ({}, {"blk.0.ffn_up.scale": ONES}, "tensor blk.0.ffn_up.scale is not supported"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "no use for its tensor"),
        ({}, {"rope_freqs.weight": 0 * ONES}, "tensor rope_freqs.weight holds the factor 0"),
        ({}, {"rope_freqs.weight": ONES}, "rope_freqs must hold 32"),
        ({}, {"blk.0.attn_k.weight": ONES[:3]}, "tensor blk.0.attn_k.weight does not fit"),
        (
            {},
            {"output.weight": ("IQ2_XXS", np.zeros((320, 66), np.uint8))},
            "tensor output.weight: type IQ2_XXS is not supported",
        ),
    ],
)
def test_what_is_not_known_is_refused_by_name(write, refusal, keys, tensors, message):
    assert message in refusal(write(keys, tensors))


def test_a_truncated_file_names_its_tensor(write, refusal):
    path = write()
    whole = path.read_bytes()
    tensors = [(tensor.name, int(tensor.data_offset)) for tensor in gguf.GGUFReader(path).tensors]
    for name, offset in (tensors[0], tensors[4], tensors[-1]):
        path.write_bytes(whole[: offset + 5])
        assert f"model.gguf: tensor {name}: the file is truncated" in refusal(path)
    for n_bytes in (0, 3, 20, 1000, whole.index(b"blk.0.attn_q") + 25):
        path.write_bytes(whole[:n_bytes])
        assert "it ends inside its header" in refusal(path)


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (0, struct.pack("<I", 9), "it has 9 dimensions"),
        (4, struct.pack("<Q", 250), "its rows of 250 are not whole blocks"),
        (12, struct.pack("<Q", 1 << 60), "it has a size of"),
        (12, struct.pack("<Q", 64), "does not begin where blk.0.attn_q.weight ends"),
        (20, struct.pack("<I", 99), "type 99 is not supported"),
        (24, struct.pack("<Q", 0), "does not begin where"),
    ],
)
def test_a_damaged_entry_names_its_tensor(write, refusal, at, value, message):
    path, name = write(), b"blk.0.attn_q.weight"
    data = bytearray(path.read_bytes())
    at += data.index(name) + len(name)
    data[at : at + len(value)] = value
    path.write_bytes(data)
    told = refusal(path)
    assert message in told
    assert name.decode() in told


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1 is not supported"),
        (b"GGUF\3\0\0\0" + 16 * b"\x7f", "more than 65536 keys"),
    ],
)
def test_another_kind_of_file_is_named(refusal, tmp_path, start, message):
    (tmp_path / "a.gguf").write_bytes(start + bytes(64))
    assert message in refusal(tmp_path / "a.gguf")


def test_mistakes_with_names_say_what_to_do(gguf_model, refusal, tmp_path):
    first, second, third = made_gguf.write_parts(tmp_path / "m", *gguf_model[1:], 3)
    assert "a later part of a split model: name the first" in refusal(second)
    assert f"Name a GGUF file itself: {first.name}\n" in refusal(tmp_path)
    assert "absent.gguf: no such file" in refusal("absent.gguf")
    assert "is named OWNER/NAME:FILE.gguf" in refusal("owner/name/absent.gguf")
    third.replace(second)
    assert f"{second.name}: its header is not that of part 2" in refusal(first)
    second.unlink()
    assert f"{second.name}: No such file" in refusal(first)
    assert "must be named NAME-00001-of-00003.gguf" in refusal(first.rename(tmp_path / "m.gguf"))
