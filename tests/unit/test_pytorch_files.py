"""What torch.save writes gives the results of the same weights in safetensors, or is refused."""

import collections
import os
import shutil
import zipfile

import pytest
import torch

from support import tiny_models
from support.pytorch_files import WEIGHTS, convert, read_members, shard, write_members

NORM = "model.norm.weight"
MATRIX = "model.layers.0.mlp.up_proj.weight"
REQUESTS = [{"prompt_token_ids": [5, 330, 0, 77]}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_models.write_model(tmp_path_factory.mktemp("source"), "llama")


@pytest.fixture(scope="module")
def score(isobatch):
    return lambda folder: isobatch.answer("score", folder, REQUESTS, "--digest")


@pytest.fixture(scope="module")
def expected(score, source):
    return score(source)


@pytest.fixture
def refusal(isobatch):
    def run(folder):
        message = isobatch.run("score", "--model", folder, status=1).stderr
        assert f"{folder / WEIGHTS}: " in message
        return message

    return run


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("variant", ["llama", "qwen2", "llama-biased"])
def test_a_state_dict_of_each_type(score, tmp_path, variant, protocol):
    source = tiny_models.write_model(tmp_path / "source", variant)
    state = tiny_models.load_reference(source, "auto").state_dict()
    assert state._metadata
    folder = convert(source, tmp_path / "bin", lambda _: state, pickle_protocol=protocol)
    assert score(folder) == score(source)


def as_parameters(state):
    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
    parameters[NORM]._no_weight_decay = True
    return parameters


def in_one_storage(state):
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    parts = flat.split([tensor.numel() for tensor in state.values()])
    return {name: part.view(state[name].shape) for name, part in zip(state, parts, strict=True)}


def with_unused_buffers(state):
    counters = {f"counter.{index}": torch.tensor(index) for index in range(1100)}
    odd = {"mask": torch.ones(3, dtype=torch.bool).expand(1, 3), "empty": torch.ones(0, 2).T}
    return counters | state | odd


@pytest.mark.parametrize("edit", [as_parameters, in_one_storage, with_unused_buffers])
def test_other_dicts_of_tensors(score, source, expected, tmp_path, edit):
    assert score(convert(source, tmp_path, edit)) == expected


def test_shards(score, source, expected, tmp_path):
    assert score(shard(convert(source, tmp_path))) == expected


def test_safetensors_win(score, source, expected, tmp_path):
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    (tmp_path / WEIGHTS).write_text("never read")
    assert score(tmp_path) == expected


def test_a_file_without_checksums(score, source, expected, tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert score(convert(source, tmp_path)) == expected


def test_a_file_from_before_the_byte_order_was_recorded(score, source, expected, tmp_path):
    convert(source, tmp_path, _disable_byteorder_record=True)
    assert score(tmp_path) == expected


@pytest.mark.heavy
def test_weights_that_lie_beyond_4_gb(score, source, expected, tmp_path):
    def after_a_big_storage(state):
        big = torch.empty(2**31 + 999, dtype=torch.bfloat16)  # its pages are never written
        tail = big[-len(state[NORM]) :].copy_(state.pop(NORM))
        return {NORM: tail} | state

    try:
        convert(source, tmp_path, after_a_big_storage)
        assert (tmp_path / WEIGHTS).stat().st_size > 2**32
        assert score(tmp_path) == expected
    finally:
        (tmp_path / WEIGHTS).unlink(missing_ok=True)


def test_a_pickle_that_calls_a_function_runs_nothing(refusal, source, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "holds posix.mkdir" in refusal(convert(source, tmp_path, lambda _: {NORM: Call()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda state: {"model": state}, "tensor model: it is a dict"),
        (lambda state: state | {"epoch": 3}, "tensor epoch: it is an int"),
        (lambda state: state | {"loss": 0.5}, "holds a float"),
        (lambda state: state | {1: state[NORM]}, "a key is an int"),
        (lambda state: list(state.values()), "holds a list"),
        (lambda state: state[NORM], "not a dict of tensors"),
        (lambda state: {}, "holds no tensors"),
        (lambda state: collections.Counter(state), "collections.Counter"),
        (lambda state: torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        (lambda state: {NORM: state[NORM].to_sparse()}, "_rebuild_sparse_tensor"),
        (lambda state: {NORM: state[NORM].to("meta")}, "_rebuild_meta_tensor"),
        (lambda state: state | {NORM: state[NORM].double()}, f"{NORM} is F64"),
        (lambda state: state | {NORM: state[NORM]._neg_view()}, f"{NORM}: it is a negated"),
        (lambda state: state | {NORM: state[NORM][:1].expand(78)}, f"{NORM}: it is a strided"),
        (lambda state: {MATRIX: state[MATRIX].T.contiguous().T}, f"{MATRIX}: it is a strided"),
        (lambda state: {MATRIX: state[MATRIX][:, :5]}, f"{MATRIX}: it is a strided"),
    ],
)
def test_anything_else_is_refused_by_name(refusal, source, tmp_path, edit, words):
    assert words in refusal(convert(source, tmp_path, edit))


def test_the_legacy_format_is_refused(refusal, source, tmp_path):
    convert(source, tmp_path, _use_new_zipfile_serialization=False)
    assert "legacy format" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"byteorder": b"big"}, "it is big-endian"),
        ({"data/0": b"ab"}, "data/0 has 2 bytes"),
        ({"data/0": None}, "has no data/0"),
        ({"data.pkl": None}, "has no data.pkl"),
        ({"data.pkl": b"(" * 99}, "nests deeper"),
        ({"data.pkl": b"N" * 99_999}, "stacks more than"),
        ({"data.pkl": b"\x80\x02" * 5_000_000}, "steps"),
        ({"data.pkl": bytes(40_000_000)}, "data.pkl has more than"),
        ({"data.pkl": b"}q\x00X\x01\x00\x00\x00ah\x00s."}, "tensor a: it is a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_archive_is_refused(refusal, source, tmp_path, changes, words):
    members = read_members(convert(source, tmp_path) / WEIGHTS) | changes
    write_members(tmp_path / WEIGHTS, {name: data for name, data in members.items() if data})
    assert words in refusal(tmp_path)


def test_compressed_weights_are_refused(refusal, source, tmp_path):
    path = convert(source, tmp_path) / WEIGHTS
    write_members(path, read_members(path), zipfile.ZIP_DEFLATED)
    assert "is compressed" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data.replace(b"model.norm", b"model.worm"), "data.pkl is damaged: CRC"),
        (lambda data: b"<!DOCTYPE html>" * 9, "not a file that torch.save wrote"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid", "LFS"),
    ],
)
def test_a_damaged_file_is_refused(refusal, source, tmp_path, damage, words):
    path = convert(source, tmp_path) / WEIGHTS
    path.write_bytes(damage(path.read_bytes()))
    assert words in refusal(tmp_path)
