"""Builds the wheel with scikit-build-core, and has auditwheel put in the libraries that it needs.

auditwheel renames them, so they cannot clash with the interpreter's own OpenSSL.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        bare = Path(scratch, build.build_wheel(scratch, config_settings))
        folder = Path(scratch, "repaired")
        repair = ["repair", "--plat", "auto", "--wheel-dir", str(folder), str(bare)]
        subprocess.run([sys.executable, "-m", "auditwheel", *repair], check=True)
        (repaired,) = folder.iterdir()
        Path(wheel_directory, repaired.name).write_bytes(repaired.read_bytes())
    return repaired.name
