"""Importing this makes `isobatch` the checkout's, on the library in $ISOBATCH_BUILD or build/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
