"""What becomes of a job when the GPU cannot be opened. The driver is a mock."""

import json
import re
import shutil
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("first_release") / "model"
# CUDA's numbers for its errors.
STUB, INSUFFICIENT_DRIVER, UNAVAILABLE, NO_JIT, NEWER_PTX, MISMATCH = 34, 35, 46, 221, 222, 803


@pytest.fixture
def score(isobatch, build_folder, tmp_path):
    library = build_folder / "tests/failing_gpu/libisobatch-cuda.so"
    if not library.exists():
        pytest.skip("the CUDA back end was not built")
    for path in (isobatch.path, build_folder / "libisobatch.so.0", library):
        shutil.copy(path, tmp_path)
    command = type(isobatch)(tmp_path / "isobatch")

    def run(stage, error, *flags, status=0):
        arguments = ["score", "--model", MODEL, "--random-weights", "--prompt", "a", *flags]
        return command.run(*arguments, env={f"FAILING_GPU_{stage}": str(error)}, status=status)

    return run


@pytest.mark.parametrize(
    ("stage", "error", "words"),
    [
        ("COUNT", INSUFFICIENT_DRIVER, r"supports CUDA 12\.2, .* with CUDA 1\d\.\d: update the"),
        ("KERNEL", NEWER_PTX, r"supports CUDA 12\.2, .* with CUDA 1\d\.\d: update the"),
        ("KERNEL", NO_JIT, "cannot compile the kernels for Mock GPU"),
    ],
)
def test_a_lasting_fault_takes_the_cpu_and_says_why(score, stage, error, words):
    done = score(stage, error)
    assert re.search(f"running on the CPU: .*{words}", done.stderr)
    assert json.loads(done.stdout) == json.loads(score(stage, error, "--device", "cpu").stdout)
    assert re.search(words, score(stage, error, "--device", "cuda", status=1).stderr)


@pytest.mark.parametrize(
    ("stage", "error", "words"),
    [("CONTEXT", UNAVAILABLE, "exclusive mode"), ("COUNT", MISMATCH, "driver")],
)
def test_a_fault_that_may_pass_does_not_change_the_bits(score, stage, error, words):
    done = score(stage, error, status=1)
    assert done.stdout == ""
    assert re.search(f'{words}.*device "cpu"', done.stderr)


def test_the_toolkits_stub_is_no_driver(score):
    assert "running on the CPU" not in score("COUNT", STUB).stderr
