"""The drop-in for FlashInfer, against float64 and against each sequence alone."""

import numpy as np
import pytest
import torch

from isobatch.flashinfer import BatchPrefillWithRaggedKVCacheWrapper as Wrapper
from support.attention import (
    attend,
    captured,
    either_way,
    needs_gpu,
    noise,
    positions,
    run_eagerly_or_from_a_graph,
    starts,
)
from support.recurrent import assert_same_bits, relative_error

LENGTHS = [(37, 54), (3, 3), (0, 7), (2, 5), (5, 3), (1, 200)]
F16_TOLERANCE = 6e-4


def new_wrapper(*arguments, **options):
    return Wrapper(noise(1), *arguments, **options)


def plan(wrapper, lengths=LENGTHS, **options):
    n_queries, n_keys = zip(*lengths, strict=True)
    wrapper.plan(starts(n_queries), starts(n_keys), 8, 2, 192, head_dim_vo=128, **options)
    return wrapper


@pytest.fixture
def qkv():
    n_queries, n_keys = map(sum, zip(*LENGTHS, strict=True))
    shapes = (n_queries, 8, 192), (n_keys, 2, 192), (n_keys, 2, 128)
    return [noise(*shape, dtype=torch.float16) for shape in shapes]


def random_masks():
    return [torch.rand(shape) < 0.6 for shape in LENGTHS]


def flat(masks):
    return torch.cat([mask.flatten() for mask in masks]).to(noise(1).device)


def assert_right(got, expected):
    assert relative_error(got[0], expected[0]) < F16_TOLERANCE
    torch.testing.assert_close(got[1].cpu().double(), expected[1], atol=2e-3, rtol=0)


@either_way
def test_192_128_in_f16_planned_with_a_mask_and_then_without(qkv, in_graph):
    wrapper, masks = new_wrapper(), random_masks()

    def run():
        return run_eagerly_or_from_a_graph(lambda: wrapper.run_return_lse(*qkv), in_graph)

    plan(wrapper, custom_mask=flat(masks), causal=True)
    assert_right(run(), attend(*qkv, masks))
    plan(wrapper)
    unmasked = run()
    assert_right(unmasked, attend(*qkv, [torch.ones_like(mask) for mask in masks]))
    assert_same_bits(unmasked[0], plan(new_wrapper()).run(*qkv))


def test_each_sequence_gets_the_bits_it_gets_alone(qkv):
    masks = random_masks()
    together = plan(new_wrapper(), custom_mask=flat(masks)).run(*qkv)
    n_queries, n_keys = zip(*LENGTHS, strict=True)
    parts = qkv[0].split(n_queries), qkv[1].split(n_keys), qkv[2].split(n_keys), masks
    alone = [
        plan(new_wrapper(), [mask.shape], custom_mask=mask).run(*inputs)
        for *inputs, mask in zip(*parts, strict=True)
    ]
    assert_same_bits(together, torch.cat(alone))


def test_causal_with_a_window_a_scale_and_a_soft_cap(qkv):
    wrapper = plan(new_wrapper(), causal=True, window_left=4, sm_scale=0.1, logits_soft_cap=2.0)
    masks = [(positions(*shape) >= 0) & (positions(*shape) <= 4) for shape in LENGTHS]
    assert_right(wrapper.run(*qkv, return_lse=True), attend(*qkv, masks, 0.1, 2.0))


def test_a_packed_mask_heads_first_and_given_outputs_change_no_bit(qkv):
    masks = random_masks()
    expected = plan(new_wrapper(), custom_mask=flat(masks)).run_return_lse(*qkv)
    packed = [torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")) for mask in masks]
    wrapper = plan(new_wrapper("HND"), custom_mask=~flat(masks), packed_custom_mask=flat(packed))
    out, lse = map(torch.empty_like, expected)
    k, v = (tensor.transpose(0, 1).contiguous() for tensor in qkv[1:])
    assert wrapper.run(qkv[0], k, v, out=out, lse=lse, return_lse=True)[0] is out
    assert_same_bits(out, expected[0])
    assert_same_bits(lse, expected[1])


@needs_gpu
def test_a_graph_keeps_its_plan_and_a_graph_wrapper_says_so(qkv):
    for wrapper in (new_wrapper(), new_wrapper(use_cuda_graph=True)):
        expected = plan(wrapper, custom_mask=flat(random_masks())).run(*qkv)
        replay = captured(lambda: wrapper.run(*qkv))  # noqa: B023
        if wrapper.is_cuda_graph_enabled:
            with pytest.raises(NotImplementedError, match="keeps its plan"):
                plan(wrapper)
        else:
            plan(wrapper, custom_mask=flat(random_masks()))
        assert_same_bits(replay(), expected)


def test_what_would_change_the_meaning_raises_and_tuning_does_not(qkv):
    tuned = plan(new_wrapper(backend="fa2"), fixed_split_size=64, disable_split_kv=True)
    assert_same_bits(tuned.run(*qkv, enable_pdl=True), plan(new_wrapper()).run(*qkv))
    for name, value in dict(
        pos_encoding_mode="ROPE_LLAMA",
        kv_data_type=torch.float8_e4m3fn,
        o_data_type="bfloat16",
        prefix_len_ptr=starts([1]),
        seq_lens=starts([1]),
    ).items():
        with pytest.raises(NotImplementedError, match=name):
            plan(new_wrapper(), **{name: value})
    with pytest.raises(NotImplementedError, match="v_scale"):
        tuned.run(*qkv, v_scale=0.5)
    with pytest.raises(ValueError, match="q_data_type"):
        tuned.run(*(tensor.bfloat16() for tensor in qkv))
    with pytest.raises(ValueError, match="the mask has 3 bytes"):
        plan(tuned, custom_mask=torch.ones(3, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="call plan"):
        tuned.run(*qkv)


def test_forward_takes_its_own_arguments_in_place_of_the_plans(qkv):
    options = dict(causal=True, window_left=20, logits_soft_cap=3.0, sm_scale=0.2)
    expected = plan(new_wrapper(), **options).run_return_lse(*qkv)
    wrapper = plan(new_wrapper())
    plain = wrapper.run(*qkv)
    for got, wanted in zip(wrapper.forward_return_lse(*qkv, **options), expected, strict=True):
        assert_same_bits(got, wanted)
    assert_same_bits(wrapper.run(*qkv), expected[0])
    wrapper.end_forward()
    assert_same_bits(wrapper.forward(*qkv), plain)
