"""Each byte of a small pytorch_model.bin is damaged in turn."""

import subprocess

import pytest
import torch

from support.pytorch_files import WEIGHTS, read_members


@pytest.fixture
def sweep(build_folder, tmp_path):
    def run(first, end):
        """The intact file's hash, and (offset, hash) for each damaged one that was read."""
        command = [build_folder / "tests/damage_checkpoint", tmp_path, tmp_path / WEIGHTS]
        lines = subprocess.check_output([*command, str(first), str(end)]).decode().split("\n")
        intact, *outcomes = (line.split(" ", 2) for line in lines[:-1])
        assert intact[1] == "read"
        assert len(outcomes) == 5 * (end - first)
        assert all(WEIGHTS in text for _, verdict, text in outcomes if verdict == "refused")
        return intact[2], [(int(at), text) for at, verdict, text in outcomes if verdict == "read"]

    return run


def save(folder, **options):
    torch.manual_seed(0)
    state = torch.nn.Linear(4, 3).state_dict()
    state["row"] = torch.nn.Parameter(state["weight"][1])
    torch.save(state, folder / WEIGHTS, **options)
    return (folder / WEIGHTS).read_bytes()


def test_damage_outside_the_values_is_refused_or_harmless(sweep, tmp_path):
    whole = save(tmp_path)
    members = read_members(tmp_path / WEIGHTS)
    storages = [(whole.index(members[name]), len(members[name])) for name in ("data/0", "data/1")]
    values = {at for start, length in storages for at in range(start, start + length)}
    intact, read = sweep(0, len(whole))
    assert {at for at, digest in read if digest != intact} == values


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_damaged_pickle_without_a_checksum_never_reads_out_of_bounds(sweep, tmp_path, protocol):
    save(tmp_path, pickle_protocol=protocol)
    pickle = read_members(tmp_path / WEIGHTS)["data.pkl"]
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        start = save(tmp_path, pickle_protocol=protocol).index(pickle)
    _, read = sweep(start, start + len(pickle))
    assert 0 < len(read) < 5 * len(pickle)


def test_a_file_cut_anywhere_is_refused(isobatch, chat_model, tmp_path):
    whole = save(tmp_path)
    (tmp_path / "config.json").write_bytes((chat_model / "config.json").read_bytes())
    for end in [*range(0, len(whole), 97), len(whole) - 1]:
        (tmp_path / WEIGHTS).write_bytes(whole[:end])
        assert (
            f"{WEIGHTS}: truncated" in isobatch.run("score", "--model", tmp_path, status=1).stderr
        )
