"""The drop-ins for mamba_ssm and causal_conv1d, against float64 and against sequences alone."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu, softplus

from isobatch.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from isobatch.mamba_ssm import Mamba2, mamba_chunk_scan_combined, selective_state_update
from support.attention import captured, either_way, noise, run_eagerly_or_from_a_graph, starts
from support.device import DEVICE
from support.recurrent import MixerKernel, assert_same_bits, convolve, ints, recur, relative_error

TOLERANCE = 4e-3
MIXER_TOLERANCE = 1e-2
LENGTHS = [10, 5, 22]
SEQ_IDX = [0] * 10 + [1] * 5 + [2] * 22


def exact(tensor):
    return tensor.cpu().double()


@pytest.fixture
def kernel():
    return MixerKernel(128, 8, 32, 2, 64)


@pytest.fixture
def module(kernel):
    made = Mamba2(
        128, 64, headdim=32, ngroups=2, bias=True, layer_idx=0, chunk_size=7, device=DEVICE
    )
    made.load_state_dict(kernel.weights)
    made.in_proj.weight.data = made.in_proj.weight.data.bfloat16()
    return made


@either_way
@pytest.mark.parametrize("given", [["seq_idx"], ["cu_seqlens"], ["seq_idx", "cu_seqlens"]], ids=str)
def test_37_tokens_in_128_through_the_module(kernel, module, given, in_graph):
    u = noise(1, 128, 128)
    u[:, 37:] = torch.nan
    alone = torch.cat([module(part) for part in u[:, :37].split(LENGTHS, dim=1)], dim=1)
    layout = dict(seq_idx=ints([SEQ_IDX]), cu_seqlens=starts(LENGTHS))
    layout = {name: layout[name] for name in given}
    with torch.no_grad():
        y = run_eagerly_or_from_a_graph(lambda: module(u, **layout), in_graph)
    assert_same_bits(y[:, :37], alone.detach())
    assert_same_bits(y[:, 37:], torch.zeros_like(y[:, 37:]))
    expected = torch.cat([kernel.reference(part) for part in u[0, :37].split(LENGTHS)])
    assert relative_error(y[0, :37], expected) < MIXER_TOLERANCE


@either_way
@torch.no_grad()
def test_the_module_decodes_from_the_states_of_a_prefill(kernel, module, in_graph):
    u, more = noise(1, 40, 128), noise(3, 4, 128)
    cache = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={})
    module(u, seq_idx=ints([SEQ_IDX]), cu_seqlens=starts(LENGTHS), inference_params=cache)
    cache.seqlen_offset, token = 22, more[:, :1].clone()

    def step():
        return module(token, inference_params=cache)

    step, outputs = captured(step) if in_graph else step, []
    for following in more.split(1, dim=1):
        token.copy_(following)
        outputs.append(step().clone())
    for y, prompt, rest in zip(torch.cat(outputs, 1), u[0, :37].split(LENGTHS), more, strict=True):
        assert relative_error(y, kernel.reference(torch.cat([prompt, rest]))[-4:]) < MIXER_TOLERANCE


@torch.no_grad()
def test_cu_seqlens_separates_the_sequences_of_a_decoding_step(module):
    cache, tokens = SimpleNamespace(seqlen_offset=0, key_value_memory_dict={}), noise(3, 1, 128)
    module(noise(1, 40, 128), cu_seqlens=starts(LENGTHS), inference_params=cache)
    cache.seqlen_offset = 22
    expected = module(tokens, inference_params=copy.deepcopy(cache))
    packed = module(tokens.transpose(0, 1), cu_seqlens=starts([1] * 3), inference_params=cache)
    assert_same_bits(packed[0], expected[:, 0])


def test_the_module_follows_its_parameters_and_its_inputs_size(module):
    u = noise(2, 600, 128)
    first = module(u[:1, :9]).detach()
    assert_same_bits(module(u.flatten(0, 1), seqlen=600)[:9].detach(), first[0])
    twin = copy.deepcopy(module)
    with torch.no_grad():
        module.D.add_(1)
        assert not torch.equal(module(u[:1, :9]), first)
    with torch.inference_mode():
        assert_same_bits(twin(u[:1, :9]), first)
    with pytest.raises(NotImplementedError, match="forward only"):
        module(u[:1, :9]).sum().backward()


@pytest.mark.parametrize("name", ["in_proj.weight", "conv1d.weight", "D"])
def test_the_module_follows_writes_that_pytorch_does_not_record(module, name):
    u, values = noise(1, 9, 128), module.get_parameter(name).data
    values.uniform_(-0.1, 0.1)
    first = module(u).detach()
    values.copy_(values.flip(0))
    assert_same_bits(module(u).detach(), copy.deepcopy(module)(u).detach())
    assert not torch.equal(module(u), first)


@pytest.mark.parametrize(
    "option",
    [dict(d_ssm=64), dict(D_has_hdim=True), dict(rmsnorm=False), dict(norm_before_gate=True)],
    ids=str,
)
def test_a_module_that_would_compute_something_else_is_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        Mamba2(64, **option)


class Scan:
    """Six heads of 16 in two groups."""

    def __init__(self, n_rows, length):
        shapes = dict(x=(6, 16), dt=(6,), B=(2, 64), C=(2, 64), z=(6, 16))
        self.tokens = {name: noise(n_rows, length, *shape) for name, shape in shapes.items()}
        self.fixed = dict(A=-noise(6).float().exp() / 4, D=noise(6), dt_bias=noise(6) - 2)

    def __call__(self, part=(), **options):
        tokens = {name: tensor[part] for name, tensor in self.tokens.items()}
        return mamba_chunk_scan_combined(
            **tokens, **self.fixed, chunk_size=256, dt_softplus=True, **options
        )

    def reference(self, row, part=slice(None), limit=(0, torch.inf)):
        x, dt, b, c, z = (exact(tensor[row, part]) for tensor in self.tokens.values())
        a, d, dt_bias = map(exact, self.fixed.values())
        y, state = recur(x, softplus(dt + dt_bias).clamp(*limit), b, c, a, d)
        return y.view(z.shape) * silu(z), state

    def update(self, state, position, **options):
        x, dt, b, c, z = (tensor[:, position] for tensor in self.tokens.values())
        a, d, dt_bias = (tensor[:, None].expand(6, 16) for tensor in self.fixed.values())
        a, dt = a[..., None].expand(6, 16, 64), dt[..., None].expand(x.shape)
        return selective_state_update(state, x, dt, a, b, c, d, z, dt_bias, True, **options)


@either_way
def test_the_scan_goes_on_from_its_final_states(in_graph):
    scan, options = Scan(2, 70), dict(dt_limit=(0.05, 0.3), return_final_states=True)

    def work():
        first, states = scan((slice(None), slice(45)), **options)
        rest, states = scan((slice(None), slice(45, 70)), initial_states=states, **options)
        return torch.cat([first, rest], dim=1), states

    out, states = run_eagerly_or_from_a_graph(work, in_graph)
    assert states.dtype == torch.float32
    for row in range(2):
        expected, state = scan.reference(row, limit=(0.05, 0.3))
        assert relative_error(out[row], expected) < TOLERANCE
        assert relative_error(states[row], state) < TOLERANCE


@either_way
def test_the_scans_varlen_states_are_those_of_each_sequence_alone(in_graph):
    scan = Scan(1, 50)
    scan.tokens["x"][:, 37:] = torch.nan
    options = dict(seq_idx=ints([SEQ_IDX]), cu_seqlens=starts(LENGTHS), state_dtype=torch.float32)
    out, final, varlen = run_eagerly_or_from_a_graph(
        lambda: scan(return_final_states=True, return_varlen_states=True, **options), in_graph
    )
    for seq, part in enumerate([slice(0, 10), slice(10, 15), slice(15, 37)]):
        alone, state = scan((slice(None), part), return_final_states=True)
        assert_same_bits(out[:, part], alone)
        assert_same_bits(varlen[seq], state[0])
    assert_same_bits(final[0], varlen[2])


def test_seq_idx_separates_runs_within_each_row():
    scan, initial = Scan(2, 9), noise(2, 6, 16, 64)
    seq_idx = ints([[0] * 4 + [7] * 5, [7] * 2 + [0] * 6 + [-1]])
    out, final = scan(seq_idx=seq_idx, initial_states=initial, return_final_states=True)
    assert_same_bits(out[:1, :4], scan((slice(1), slice(4)), initial_states=initial[:1]))
    assert_same_bits(out[1:, :2], scan((slice(1, 2), slice(2))))
    for row, part in enumerate([slice(4, 9), slice(2, 8)]):
        alone, state = scan((slice(row, row + 1), part), return_final_states=True)
        assert_same_bits(out[row, part], alone[0])
        assert_same_bits(final[row], state[0])
    assert not out[1, 8].any()


@either_way
def test_the_update_changes_only_the_states_it_is_given(in_graph):
    scan, table, indices = Scan(3, 6), noise(5, 6, 16, 64).float(), ints([3, -1, 0])
    _, states = scan((slice(None), slice(5)), return_final_states=True)
    table[[3, 0]] = states[[0, 2]]
    before = table.clone()
    out = run_eagerly_or_from_a_graph(
        lambda: scan.update(table, 5, state_batch_indices=indices), in_graph
    )
    assert_same_bits(out[::2], scan.update(states, 5)[::2])
    assert_same_bits(table[[3, 0]], states[::2])
    assert_same_bits(table[[1, 2, 4]], before[[1, 2, 4]])
    assert not out[1].any()


def test_updates_follow_the_formula():
    scan, states = Scan(2, 40), torch.zeros(2, 6, 16, 64, device=DEVICE)
    out = torch.stack([scan.update(states, position) for position in range(40)], dim=1)
    expected, state = scan.reference(1)
    assert relative_error(out[1], expected) < TOLERANCE
    assert relative_error(states[1], state) < TOLERANCE


def test_scans_with_more_than_one_value_a_head_are_refused():
    scan = Scan(1, 3)
    scan.fixed["D"] = noise(6, 16)
    with pytest.raises(NotImplementedError, match="D must have one value a head"):
        scan()
    x, b = noise(1, 16), noise(1, 64)
    with pytest.raises(NotImplementedError, match="dt must have one value a head"):
        selective_state_update(noise(1, 16, 64), x, x, noise(16, 64), b, b)


@either_way
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_convolution_follows_its_formula_and_its_states(channels_last, in_graph):
    x, weight, bias = noise(2, 20, 24).mT, noise(24, 4), noise(24)
    x, seq_idx = x if channels_last else x.contiguous(), ints([[0] * 2 + [1] * 15] * 2)

    def run(part, **options):
        return causal_conv1d_fn(part, weight, bias, activation="silu", **options)

    def work():
        first, states = run(x[..., :2], return_final_states=True)
        rest = run(x[..., 2:], initial_states=states)
        return run(x), torch.cat([first, rest], dim=2), run(x, seq_idx=seq_idx)

    whole, pieces, packed = run_eagerly_or_from_a_graph(work, in_graph)
    expected = silu(convolve(exact(x[1].T), exact(weight), exact(bias)))
    assert relative_error(whole[1].T, expected) < TOLERANCE
    assert_same_bits(pieces, whole)
    assert_same_bits(packed[..., 2:17], run(x[..., 2:17]))
    assert not packed[..., 17:].any()


@either_way
@pytest.mark.parametrize("circular", [False, True])
@pytest.mark.parametrize("n_columns", [3, 5])
def test_the_convolutions_update_equals_the_whole(n_columns, circular, in_graph):
    x, weight, indices = noise(3, 24, 8), noise(24, 4), ints([2, -1, 0])
    table = x.new_zeros(3, n_columns, 24).mT
    seen = {at: ints([at] * 3) if circular else None for at in (0, 1, 7)}

    def update(part, at):
        return causal_conv1d_update(part, table, weight, None, None, seen[at], indices)

    def work():
        first, middle, last = update(x[..., 0], 0), update(x[..., 1:7], 1), update(x[..., 7], 7)
        return torch.cat([first[..., None], middle, last[..., None]], dim=2)

    out = run_eagerly_or_from_a_graph(work, in_graph)
    assert_same_bits(out[::2], causal_conv1d_fn(x, weight)[::2])
    assert not out[1].any()
    assert not table[1].any()
    assert_same_bits(table[[2, 0]], x[::2, :, -n_columns:].roll(8 * circular, dims=2))
