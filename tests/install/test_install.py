"""The example in the public header builds against the installed package, and runs."""

import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy  # a plain program cannot load a sanitized library

PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(example C)
find_package(isobatch 0.1 REQUIRED)
add_executable(example example.c)
target_link_libraries(example PRIVATE isobatch::isobatch)
"""


def run(*command, **variables):
    return subprocess.check_output(command, env=os.environ | variables).decode()


@pytest.fixture(scope="module")
def prefix(build_folder, tmp_path_factory):
    """Moved after installing, which must not matter."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_folder, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def example(prefix, tmp_path):
    opening = (prefix / "include/isobatch/isobatch.h").read_text().split("Conventions")[0]
    (tmp_path / "example.c").write_text("\n".join(re.findall(r"^ \* {5}(.*)", opening, re.M)))
    return tmp_path / "example.c"


@pytest.fixture(scope="module")
def expected(prefix, real_model):
    flags = ["--prompt", "The capital of France is", "--temperature", "0", "--max-tokens", "16"]
    text = run(prefix / "bin/isobatch", "generate", "--model", real_model, *flags)
    assert "Paris" in text
    return text


def test_with_pkg_config(prefix, example, real_model, expected):
    folder = next(prefix.rglob("pkgconfig"))
    flags = run("pkg-config", "--cflags", "--libs", "isobatch", PKG_CONFIG_PATH=folder).split()
    program = example.with_suffix("")
    run("cc", "-std=c11", "-Wall", "-Wextra", "-Werror", example, "-o", program, *flags)
    assert run(program, real_model, LD_LIBRARY_PATH=folder.parent) == expected


def test_with_cmake(prefix, example, real_model, expected, tmp_path):
    example.with_name("CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/example", real_model) == expected


def test_the_library_exports_exactly_the_public_headers(prefix):
    folder = prefix / "include/isobatch"
    header = "".join((folder / name).read_text() for name in ("isobatch.h", "ops.h"))
    symbols = run("nm", "-D", "--defined-only", next(prefix.rglob("libisobatch.so")))
    declared = re.findall(r"^ISB_API [^(]*?(\w+)\(", header, re.M)
    assert sorted(line.split()[-1] for line in symbols.splitlines()) == sorted(declared)


def test_the_demo_shows_equal_bits(isobatch, real_model):
    shown = run(Path(__file__).parents[2] / "scripts/demo", isobatch.path, real_model)
    assert "Paris" in shown
    assert len(re.findall(r"\d+ prompt tokens; logits in the batch (\w{16}), alone \1", shown)) == 4


def test_no_library_is_taken_from_the_working_folder(build_folder, prefix, tmp_path):
    (tmp_path / "libxxhash.so.0").write_text("not a library")
    for program in (build_folder / "isobatch", prefix / "bin/isobatch"):
        assert subprocess.check_output([program, "--version"], cwd=tmp_path).startswith(b"isobatch")
    files = [build_folder / "isobatch", *build_folder.glob("*.so"), *prefix.rglob("*.so")]
    paths = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "-d", *files))
    assert paths
    assert all(entry.startswith(("$ORIGIN", "/")) for path in paths for entry in path.split(":"))
