"""The quantised encodings against the `gguf` package, which is llama.cpp's own."""

import subprocess

import gguf
import numpy as np
import pytest

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
TYPES += [f"Q{bits}_K" for bits in range(2, 7)]


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_decode_to_the_same_bits(build_folder, name):
    kind = gguf.GGMLQuantizationType[name]
    shape = (4096, gguf.GGML_QUANT_SIZES[kind][1])
    blocks = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, kind).ravel()
    program = [build_folder / "tests/decode_blocks", name]
    done = subprocess.run(program, input=blocks.tobytes(), capture_output=True, check=True)
    actual = np.frombuffer(done.stdout, np.float32)
    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.9
    assert np.array_equal(np.isnan(actual), ~numbers)
    assert np.array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))
