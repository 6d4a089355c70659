"""The rates at which this machine's cores can read memory and multiply."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkout  # noqa: F401
import numpy as np

from isobatch._library import native_folder

BUFFER_BYTES = 2 << 30  # well past any cache
LINE_BYTES = 64


def product_rate(threads: int) -> float:
    """Operations a second of our product kernel, on operands that stay in cache."""
    return float(subprocess.check_output([native_folder() / "product-rate", str(threads)]))


class Bandwidth:
    def __init__(self, threads: int, work_folder: Path) -> None:
        library = work_folder / "read_memory.so"
        source = Path(__file__).with_name("read_memory.c")
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        self.read = ctypes.CDLL(str(library)).read_memory
        self.read.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.parts = np.array_split(np.ones(BUFFER_BYTES, np.uint8), threads)

    def measure(self) -> float:
        """Bytes a second, at the best number of streams a thread."""
        return max(BUFFER_BYTES / self.time_reading(streams) for streams in (1, 3, 7))

    def time_reading(self, streams: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(self.parts)) as pool:
            for part in self.parts:
                pool.submit(self.read, part.ctypes.data, part.size // LINE_BYTES, streams)
        return time.perf_counter() - start
