"""Builds the libFuzzer targets and runs each briefly. ISOBATCH_SOAK=1 gives each ten minutes."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support.fuzz_seeds import SEEDS

pytestmark = pytest.mark.heavy  # they have sanitizers of their own

SOAKS = "ISOBATCH_SOAK" in os.environ
RUNS = 1000


@pytest.fixture(scope="module")
def fuzzers(build_folder):
    folder = build_folder / ("fuzzers-optimized" if SOAKS else "fuzzers")
    flags = ["-DCMAKE_C_COMPILER=clang", f"-DCMAKE_C_FLAGS=-O{int(SOAKS)}"]
    subprocess.check_call(["cmake", "-S", Path(__file__).parent / "targets", "-B", folder, *flags])
    subprocess.check_call(["cmake", "--build", folder, "-j", "2"])
    return folder


@pytest.mark.parametrize("name", SEEDS)
def test_a_fuzzer_finds_nothing(fuzzers, tmp_path, name):
    (tmp_path / "corpus").mkdir()
    for index, seed in enumerate(SEEDS[name]()):
        (tmp_path / "corpus" / str(index)).write_bytes(seed)
    length = ["-max_total_time=600"] if SOAKS else ["-seed=1", f"-runs={RUNS}"]
    # Older sanitizers can crash at start where the kernel randomizes many address bits.
    fixed = ["setarch", "-R"] if subprocess.call(["setarch", "-R", "true"]) == 0 else []
    done = subprocess.run(
        [*fixed, fuzzers / name, "corpus", "-max_len=8192", "-rss_limit_mb=4096", *length],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        check=False,
    )
    log = done.stderr.decode(errors="replace")
    assert done.returncode == 0, f"the input is in {tmp_path}\n{log[-6000:]}"
    # Seeds that are refused at once would leave the parser unvisited.
    least = 40 if name == "head" else 100  # that parser has only 55 edges
    assert int(re.findall(r"INITED cov: (\d+)", log)[0]) > least
