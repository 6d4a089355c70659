"""The recurrent kernels give each sequence the bits it has alone."""

import random

import pytest
import torch

from isobatch.ops import Batch
from support.device import DEVICE, ON_GPU
from support.recurrent import (
    MixerKernel,
    ScanKernel,
    assert_same_bits,
    ints,
    kernel_fixture,  # noqa: F401
    packed,
)

pytestmark = pytest.mark.heavy

LENGTHS = [10, 5, 22]
SLOTS = [0, 1, 2]


def alone(kernel, inputs):
    state = kernel.new_state(1)
    return kernel(packed([len(inputs)]), inputs, state), kernel.dense(state, [0])


def assert_zero(padding):
    assert_same_bits(padding, torch.zeros_like(padding))


@pytest.fixture(scope="module")
def nemotron():
    """Nemotron-Nano-12B-v2's mixer, 128 tokens, and what their first 37 give unpadded."""
    torch.manual_seed(0)
    mixer = MixerKernel(5120, 128, 80, 8, 128)
    inputs = mixer.inputs(128)
    state = mixer.new_state(3)
    y = mixer(packed(LENGTHS), inputs[:37], state)
    assert y.isfinite().all()

    def assert_equals_unpadded(other_y, other_state):
        assert_same_bits(other_y[:37], y)
        assert_same_bits(mixer.dense(other_state, SLOTS), mixer.dense(state, SLOTS))

    return mixer, inputs, assert_equals_unpadded


@pytest.mark.parametrize("nan", [False, True], ids=["noise", "nan"])
@pytest.mark.parametrize("dummy", [[], [91]], ids=["uncovered", "dummy-sequence"])
def test_37_tokens_in_a_buffer_of_128(nemotron, dummy, nan):
    mixer, inputs, assert_equals_unpadded = nemotron
    inputs = inputs.clone()
    if nan:
        inputs[37:] = torch.nan
    state = mixer.new_state(4)
    y = mixer(packed(LENGTHS + dummy), inputs, state)
    assert_equals_unpadded(y, state)
    if not dummy:
        assert_zero(y[37:])
        assert_zero(state.buffer[3])


@pytest.mark.parametrize("piece", [37, 1], ids=["each-alone", "token-by-token"])
def test_37_tokens_one_sequence_at_a_time(nemotron, piece):
    mixer, inputs, assert_equals_unpadded = nemotron
    state = mixer.new_state(3)
    outputs = [
        mixer(packed([len(part)], slots=[slot]), part, state)
        for slot, sequence in enumerate(inputs[:37].split(LENGTHS))
        for part in sequence.split(piece)
    ]
    assert_equals_unpadded(torch.cat(outputs), state)


@pytest.mark.skipif(not ON_GPU, reason="graphs are a GPU's")
@pytest.mark.parametrize("form", ["cu_seqlens", "seq_idx"])
def test_37_tokens_from_a_graph_captured_with_other_lengths(nemotron, form):
    mixer, inputs, assert_equals_unpadded = nemotron
    captured, replayed = {
        "cu_seqlens": ([0, 100, 100, 127], [0, 10, 15, 37]),
        "seq_idx": ([0] * 100 + [2] * 28, [0] * 10 + [1] * 5 + [2] * 22 + [-1] * 91),
    }[form]
    layout, state, y = ints(captured), mixer.new_state(3), torch.empty_like(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mixer(Batch(n_seqs=3, **{form: layout}), inputs, state, y)
    graph.replay()
    layout.copy_(ints(replayed))
    state.buffer.zero_()
    graph.replay()
    assert_equals_unpadded(y, state)
    assert_zero(y[37:])


def lay_out(rng, pieces):
    """Puts NaN around the pieces. Returns the buffer, its seq_idx and a way to describe it."""
    scattered = rng.random() < 0.5
    order = rng.sample(range(len(pieces)), len(pieces)) if scattered else range(len(pieces))
    seq_idx, cu_seqlens = [-1] * rng.choice([0, 5]), []
    for seq in order:
        cu_seqlens.append(len(seq_idx))
        seq_idx += [seq] * len(pieces[seq]) + [-1] * (rng.choice([0, 1, 20]) * scattered)
    cu_seqlens.append(len(seq_idx))
    owners = ints(seq_idx + [-1] * rng.choice([0, 1, 40]))
    buffer = pieces[0].new_full((len(owners), pieces[0].shape[1]), torch.nan)
    for seq, piece in enumerate(pieces):
        buffer[owners == seq] = piece
    return buffer, owners, dict(seq_idx=owners) if scattered else dict(cu_seqlens=ints(cu_seqlens))


@pytest.mark.parametrize("seed", range(3))
def test_random_lengths_cuts_slots_and_padding_change_nothing(kernel, seed):
    rng = random.Random(seed)
    sequences = [kernel.inputs(n) for n in (1, 2, 32, 64, rng.randint(3, 40), rng.randint(65, 200))]
    slots = rng.sample(range(9), len(sequences))
    state = kernel.new_state(9, 0xFF)
    outputs = [[] for _ in sequences]
    done = [0] * len(sequences)
    while done != [len(sequence) for sequence in sequences]:
        cuts = [rng.choice([0, 1, 1, 2, 3, 31, 32, rng.randint(4, 90)]) for _ in sequences]
        pieces = [s[at : at + cut] for s, at, cut in zip(sequences, done, cuts, strict=True)]
        # One more, whose negative slot makes it padding.
        buffer, owners, layout = lay_out(rng, [*pieces, kernel.inputs(rng.choice([0, 4]))])
        batch = Batch(
            n_seqs=len(pieces) + 1,
            slots=ints([*slots, -1]),
            resumes=ints([*done, 1]),
            **layout,
        )
        y = kernel(batch, buffer, state)
        assert_zero(y[(owners < 0) | (owners == len(pieces))])
        for seq, piece in enumerate(pieces):
            outputs[seq].append(y[owners == seq])
            done[seq] += len(piece)

    for sequence, slot, output in zip(sequences, slots, outputs, strict=True):
        y, dense = alone(kernel, sequence)
        assert_same_bits(torch.cat(output), y)
        assert_same_bits(kernel.dense(state, [slot]), dense)
        assert_same_bits(kernel(packed([len(sequence)]), sequence), y)
    assert (state.buffer[[slot for slot in range(9) if slot not in slots]] == 0xFF).all()


def test_three_tokens_left_padded_to_twenty(kernel):
    inputs = kernel.inputs(20)
    state = kernel.new_state(1)
    y = kernel(Batch(n_seqs=1, seq_idx=ints([-1] * 17 + [0] * 3)), inputs, state)
    expected, dense = alone(kernel, inputs[17:])
    assert_zero(y[:17])
    assert_same_bits(y[17:], expected)
    assert_same_bits(kernel.dense(state, [0]), dense)


def test_a_batch_with_no_sequence_is_all_padding(kernel):
    assert_zero(kernel(packed([]), kernel.inputs(7)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_no_earlier_one(kernel, value):
    inputs = kernel.inputs(60)
    expected = kernel(packed([60]), inputs)
    inputs[45] = value
    y = kernel(packed([60]), inputs)
    assert_same_bits(y[:45], expected[:45])
    assert not y[45].isfinite().any()


@pytest.mark.skipif(not ON_GPU, reason="takes 13 GB; the CPU's test is the next one")
def test_420000_packed_tokens_pass_2_to_the_31():
    scan = ScanKernel(80, 64, 1, 128)
    inputs = torch.randn(420_000, scan.n_inputs, dtype=torch.bfloat16, device=DEVICE)
    y = scan(packed([419_900, 100]), inputs)
    assert_same_bits(y[-100:], scan(packed([100]), inputs[-100:]))


def test_rows_far_apart_pass_2_to_the_31(kernel):
    """Few of the buffer's pages are touched, so it takes little memory."""
    inputs = kernel.inputs(40)
    buffer = torch.empty(40, 2**26, dtype=inputs.dtype, device=DEVICE)
    x, y = buffer[:, : kernel.n_inputs], buffer[:, -kernel.n_outputs :]
    assert_same_bits(kernel(packed([35, 5]), x.copy_(inputs), y=y), kernel(packed([35, 5]), inputs))
