"""The build's check that folders include only downwards, on small trees of its own."""

import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "cmake" / "CheckLayers.cmake"


def check(sources, file, header):
    """What the check says of a file that includes one header of the tree."""
    for name, text in ((header[1:-1], ""), (file, f"#include {header}\n#include <sys/stat.h>\n")):
        (sources / name).parent.mkdir(parents=True, exist_ok=True)
        (sources / name).write_text(text)
    command = ["cmake", f"-DSOURCES={sources}", "-P", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode, " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("model/layers/a.c", '"backend/backend.h"'),
        ("backend/cuda/rows/a.cu", '"backend/cuda/shared/launch.cuh"'),
        ("engine/a.c", '"model/forward.h"'),
    ],
)
def test_a_downward_include_passes(tmp_path, file, header):
    assert check(tmp_path, file, header) == (0, "")


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("base/a.c", '"engine/flight.h"'),
        ("base/a.c", "<engine/flight.h>"),
        ("base/a.c", '"base/../engine/flight.h"'),
        ("engine/a.c", '"backend/backend.h"'),
        ("app/cli/a.c", '"model/model.h"'),
        ("model/layers/a.c", '"model/families/families.h"'),
        ("model/layers/a.c", '"backend/cpu/runner.h"'),
        ("ops/a.c", '"backend/cuda/runner.h"'),
        ("backend/cuda/a.cu", '"backend/cpu/runner.h"'),
    ],
)
def test_an_upward_or_sideways_include_fails(tmp_path, file, header):
    status, message = check(tmp_path, file, header)
    assert status != 0
    assert f"src/{file} may not have: #include {header}" in message


def test_a_folder_without_a_rule_fails(tmp_path):
    status, message = check(tmp_path, "new/a.c", '"base/error.h"')
    assert status != 0
    assert "src/new/a.c lies in a folder that has no rule" in message
