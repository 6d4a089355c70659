"""A model that is large enough for several threads to share its loading."""

import json
import os
import shutil
import subprocess
import threading

import pytest

from isobatch._model import Model, model_options
from support.tiny_models import ROUND, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_model(folder, "llama3", ROUND, intermediate_size=8192, num_hidden_layers=6)


def load(folder, report):
    return Model(folder, None, model_options("cpu", "f32", False, {}, 0), report)


def test_one_core_loads_what_several_do(isobatch, model):
    cores = os.sched_getaffinity(0)
    if len(cores) == 1:
        pytest.skip("there is only one core")
    command = [isobatch.path, "generate", "--model", model, "--device", "cpu", "--input", "-"]
    request = json.dumps({"prompt_token_ids": [1, 2, 3], "max_tokens": 2, "seed": 1})
    alone, shared = (
        subprocess.check_output(
            ["taskset", "-c", ",".join(map(str, chosen)), *command, "--digest"],
            input=request,
            text=True,
        )
        for chosen in ([min(cores)], cores)
    )
    assert {"digest", "fingerprint"} <= json.loads(alone).keys()
    assert alone == shared


@pytest.mark.heavy
def test_progress_rises_to_the_total_on_the_callers_thread(model):
    reports = []
    loaded = load(model, lambda _, done, total: not reports.append((done, threading.get_ident())))
    amounts, threads = zip(*reports, strict=True)
    assert list(amounts) == sorted(set(amounts))
    assert amounts[-1] == loaded.info.weight_bytes > 32 << 20
    assert set(threads) == {threading.get_ident()}


@pytest.mark.heavy
def test_a_refusing_callback_stops_the_load(model):
    with pytest.raises(KeyboardInterrupt, match="interrupted"):
        load(model, lambda *_: False)


@pytest.mark.heavy
def test_a_file_that_shrinks_during_the_load_gives_an_error_or_the_whole_model(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")

    def shrink(*_):
        os.truncate(folder / "model.safetensors", 0)
        return True

    whole = load(model, lambda *_: True)
    try:
        loaded = load(folder, shrink)
        outcome = loaded.info.fingerprint
    except (OSError, ValueError) as error:
        outcome = "refused" if "model.safetensors" in str(error) else error
    # The other threads may have read everything before the first report.
    assert outcome in ("refused", whole.info.fingerprint)
