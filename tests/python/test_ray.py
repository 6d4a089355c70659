"""The Ray Data stage, on a real cluster on this machine."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from isobatch import SamplingParams
from support.llms import open_llm

PARAMS = SamplingParams(seed=5, max_tokens=24)
N_ROWS = 48


def make_row(index):
    row = dict(id=index, prompt=None, messages=None, seed=7 if index == 3 else None)
    if index % 5 == 4:
        return row | dict(messages=[{"role": "user", "content": "Hi" * index}])
    return row | dict(prompt="word " * (1000 if index == 11 else index + 1))


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Without this file Ray asks each cloud's metadata address where it is, even so.
        # It must outlive the processes of a start that fails half way.
        home = tmp_path_factory.mktemp("home")
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
        patch.setenv("HOME", str(home))
        patch.setenv("TPU_VISIBLE_CHIPS", "")  # it would ask there about a TPU too
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too: loopback only
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "python"))
        # Or each of a dozen processes would compile Ray again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setattr("sys.dont_write_bytecode", False)
        module = pytest.importorskip("ray")
        module.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield module
        module.shutdown()


def test_one_worker_two_and_one_killed_give_identical_output(ray, text_model, tmp_path):
    import pyarrow

    from isobatch.ray import generate

    rows = [make_row(index) for index in range(N_ROWS)]
    table = pyarrow.Table.from_pylist(rows)

    def run(dataset, concurrency):
        options = dict(concurrency=concurrency, batch_size=4, engine_kwargs=dict(cache_tokens=1024))
        answered = generate(dataset, text_model, PARAMS, **options).take_all()
        return sorted(answered, key=lambda row: row["id"])

    def in_blocks(n_rows):
        return ray.data.from_arrow([table.slice(at, n_rows) for at in range(0, N_ROWS, n_rows)])

    def die_once_in_the_middle(block):
        """Ray runs this in the stage's own worker, which the test checks."""
        if 24 in block["id"].to_pylist() and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(Path("/proc/self/maps").read_text())
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    one = run(in_blocks(N_ROWS), 1)
    assert run(in_blocks(4), 2) == one
    deadly = in_blocks(4).map_batches(die_once_in_the_middle, batch_format="pyarrow", batch_size=4)
    assert run(deadly, 2) == one
    assert "libisobatch" in (tmp_path / "killed").read_text()

    llm = open_llm(text_model, device="cpu")
    assert "context is 1024" in one.pop(11)["error"]
    for row in one:
        params = SamplingParams(seed=7 if row["id"] == 3 else 5, max_tokens=24)
        given = rows[row["id"]]
        (alone,) = llm.generate(given["prompt"] or llm.tokenize_chat(given["messages"]), params)
        assert (row["generated_text"], row["error"]) == (alone.text, None)
        assert (row["generated_tokens"], row["logprobs"]) == (alone.token_ids, alone.logprobs)
