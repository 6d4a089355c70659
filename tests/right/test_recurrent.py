"""The recurrent kernels against float64."""

import pytest
import torch

from support.device import DEVICE, ON_GPU
from support.recurrent import (
    ConvKernel,
    DeltaKernel,
    MixerKernel,
    ScanKernel,
    assert_same_bits,
    kernel_fixture,  # noqa: F401
    packed,
    relative_error,
)

pytestmark = pytest.mark.heavy

# Of the error's norm to the output's. Rounding an output to bf16 alone gives about 1.7e-3.
TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}
BF16_MIXER_TOLERANCE = 1e-2
EXACT = torch.bfloat16 if ON_GPU else torch.float32


def tolerance_of(kernel, dtype):
    chains_products = isinstance(kernel, MixerKernel) or (
        ON_GPU and isinstance(kernel, DeltaKernel)
    )
    return BF16_MIXER_TOLERANCE if chains_products else TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16] if ON_GPU else list(TOLERANCES), ids=str)
def test_each_sequence_follows_the_formula(kernel, dtype):
    lengths = [1, 0, 2, 3, 70, 31, 33]
    inputs = kernel.inputs(sum(lengths), dtype)
    expected = torch.cat([kernel.reference(part) for part in inputs.split(lengths) if len(part)])
    assert relative_error(kernel(packed(lengths), inputs), expected) < tolerance_of(kernel, dtype)


@pytest.mark.skipif(ON_GPU, reason="a GPU's products are bf16")
def test_a_mixer_in_f32_rounds_nothing():
    mixer = MixerKernel(35, 6, 9, 2, 5, f32=True)
    inputs = mixer.inputs(50, torch.float32)
    assert relative_error(mixer(packed([50]), inputs), mixer.reference(inputs)) < 1e-5


def test_errors_do_not_grow_over_16384_tokens():
    torch.manual_seed(0)
    scan, conv = ScanKernel(4, 64, 2, 128), ConvKernel(64, 4)
    inputs = scan.inputs(16384, EXACT)
    state = scan.new_state(1)
    y = scan(packed([16384]), inputs, state)
    expected, expected_state = scan.reference_with_state(inputs)
    for head in range(4):
        last = (slice(-512, None), slice(64 * head, 64 * (head + 1)))
        assert relative_error(y[last], expected[last]) < TOLERANCES[EXACT]
    assert relative_error(scan.dense(state, [0]), expected_state.flatten()) < TOLERANCES[EXACT]

    inputs = conv.inputs(16384, EXACT)
    assert relative_error(conv(packed([16384]), inputs), conv.reference(inputs)) < TOLERANCES[EXACT]


def test_the_delta_rules_errors_do_not_grow_over_4096_tokens():
    torch.manual_seed(0)
    delta = DeltaKernel(1, 2, 128, 128)
    inputs = delta.inputs(4096, EXACT)
    y, expected = delta(packed([4096]), inputs), delta.reference(inputs)
    for head in range(2):
        last = (slice(-512, None), slice(128 * head, 128 * (head + 1)))
        assert relative_error(y[last], expected[last]) < tolerance_of(delta, EXACT)


def test_groups_that_alternate_miss_the_tolerance():
    scan = ScanKernel(6, 16, 2, 64)
    inputs = scan.inputs(40)
    x, b, c, z, dt, filler = inputs.split(scan.parts, dim=1)
    alternating = ScanKernel(6, 16, 6, 64)
    alternating.d, alternating.dt_bias = scan.d, scan.dt_bias
    spread = torch.cat([x, b.repeat(1, 3), c.repeat(1, 3), z, dt, filler], 1)
    assert relative_error(scan(packed([40]), inputs), alternating.reference(spread)) > 0.3


def test_a_scan_goes_on_from_an_exported_state():
    scan = ScanKernel(6, 80, 2, 64)
    inputs = scan.inputs(120, EXACT)
    whole = scan(packed([120]), inputs)
    first, second = scan.new_state(1), scan.new_state(3, 0xFF)
    scan(packed([45]), inputs[:45], first)
    dense = scan.dense(first, [0, -1])
    _, expected = scan.reference_with_state(inputs[:45])
    assert relative_error(dense[0], expected.flatten()) < TOLERANCES[EXACT]
    assert not dense[1].any()

    second.from_dense(dense.unflatten(1, scan.dense_shape), [2, -1])
    assert (second.buffer[:2] == 0xFF).all()
    assert relative_error(scan.dense(second, [2]), dense[:1].cpu().double()) < 1e-7
    rest = scan(packed([75], slots=[2]), inputs[45:], second)
    assert relative_error(rest, scan.reference(inputs)[45:]) < TOLERANCES[EXACT]
    if not ON_GPU:
        assert_same_bits(rest, whole[45:])


@pytest.mark.parametrize("channels_fastest", [False, True])
@pytest.mark.parametrize(("width", "n_columns"), [(4, 4), (4, 3), (2, 5)])
def test_a_convolution_exports_its_last_inputs(width, n_columns, channels_fastest):
    conv = ConvKernel(24, width)
    inputs = conv.inputs(12)
    first, second = conv.new_state(2), conv.new_state(2, 0xFF)
    conv(packed([2, 6]), inputs[:8], first)
    expected = torch.zeros(2, n_columns, 24, device=DEVICE)
    for seq, part in enumerate(inputs[:8].split([2, 6])):
        kept = part[1 - width :]
        expected[seq, -len(kept) :] = kept
    expected = expected.mT if channels_fastest else expected.mT.contiguous()

    dense = first.to_dense(out=torch.full_like(expected, torch.nan))
    assert dense.stride() == expected.stride()
    assert_same_bits(dense, expected)
    second.from_dense(dense, [1, 0])
    assert_same_bits(conv(packed([4]), inputs[8:], second), conv(packed([10]), inputs[2:])[6:])
