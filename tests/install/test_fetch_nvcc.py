"""The toolkit that is fetched suits the driver. The driver and the installers are mocks."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/fetch-nvcc"


def fetch(folder, driver, installers=("python3", "micromamba")):
    mocks = dict.fromkeys(installers, 'echo "${0##*/} $*" >&2; exit 9')
    if driver:
        mocks["nvidia-smi"] = f'echo "| Driver Version: 1.2   CUDA Version: {driver}   |"'
    for name, body in mocks.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    for name in ("bash", "sed", "realpath"):
        (folder / name).symlink_to(shutil.which(name))
    done = subprocess.run(
        [SCRIPT, folder / "nvcc"], env={"PATH": folder}, capture_output=True, text=True, check=False
    )
    assert (done.returncode != 0, done.stdout) == (True, "")
    return done.stderr


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        (None, "python3 -m venv"),
        ("13.1", "python3 -m venv"),
        ("12.8", "cuda-version=12.8"),
        ("12.7", "cuda-version=12.6"),
        ("12.2", "cuda-version=12.4"),
        ("11.8", "needs 12.0 or later"),
    ],
)
def test_the_toolkit_follows_the_driver(tmp_path, driver, words):
    assert words in fetch(tmp_path, driver)


def test_a_missing_installer_is_named(tmp_path):
    assert "supports CUDA 12.2, which needs nvcc 12.4" in fetch(tmp_path, "12.2", ["python3"])
