"""verify on each of the later families, on the device $ISOBATCH_TEST_DEVICE."""

import pytest

from support.device import DEVICE
from support.tiny_models import LATER_VARIANTS, ODD, ROUND, write_model

# Between them these use every operation. The others are slow only together.
QUICK = (
    "gemma4-shared",
    "gemma4-moe",
    "gpt-oss",
    "ministral3",
    "pythia",
    "gpt2",
    "qwen3.5-moe",
    "lfm2",
)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "variant",
    [pytest.param(one, marks=() if one in QUICK else pytest.mark.slow) for one in LATER_VARIANTS],
)
def test_verify_passes(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, ODD if DEVICE == "cpu" else ROUND)
    assert "Passed" in isobatch.run("verify", "--model", folder, "--device", DEVICE).stdout
