"""The README's Python example runs in a new virtual environment, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy
import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
# What every Linux has, and so no wheel carries.
SYSTEM = r"lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so"


def run(*command, **options):
    variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "ISOBATCH_BUILD")}
    variables["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    return subprocess.check_output(command, env=variables, text=True, **options)


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--quiet", *arguments)


def check_installation(folder, has_cuda):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    shown = run(folder / "bin/python", "-c", example, cwd=folder)
    assert "Paris" in shown
    assert shown.endswith("True\n")
    assert run(folder / "bin/isobatch", "--version").startswith("isobatch ")

    (native,) = folder.glob("lib/*/site-packages/isobatch/_native")
    assert (native / "libisobatch-cuda.so").exists() == has_cuda
    assert native.with_name("py.typed").exists()
    for path in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "-d", *native.iterdir())):
        assert all(entry.startswith(("$ORIGIN", "/")) for entry in path.split(":"))
    needed = re.findall(r"(\S+) => (\S+)", run("ldd", *native.iterdir()))
    assert any("jansson" in name for name, _ in needed)
    assert [n for n, at in needed if not re.match(SYSTEM, n) and str(folder) not in at] == []


def test_from_a_wheel_of_the_existing_build(build_folder, real_model, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "python", source / "python")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("cmake", "--install", build_folder, "--component", "python", "--prefix", source / "python")
    prebuilt = ["--config-settings=wheel.cmake=false", "--config-settings=wheel.platlib=true"]
    pip("wheel", "--no-build-isolation", "--no-deps", *prebuilt, "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)

    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    pip("--python", folder / "bin/python", "install", "--no-index", *tmp_path.glob("*.whl"))
    check_installation(folder, (build_folder / "libisobatch-cuda.so").exists())


@pytest.mark.slow
@pytest.mark.parametrize("source", [f"git+file://{ROOT}", ROOT], ids=["git-url", "folder"])
def test_from_source(source, build_folder, real_model, tmp_path):
    venv.create(tmp_path)
    pip("--python", tmp_path / "bin/python", "install", source)
    check_installation(tmp_path, (build_folder / "libisobatch-cuda.so").exists())
