"""isobatch.ops: results, kinds of array, streams, graphs and refusals.

The recurrent kernels' own tests, in right/ and same/, go through the package too.
"""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from isobatch import ops
from support.attention import attend, captured, needs_gpu, noise, positions, starts
from support.device import DEVICE, ON_GPU
from support.llms import open_llm
from support.recurrent import assert_same_bits, gated_norm, ints, relative_error

BF16_TOLERANCE = 4e-3
PAGE = 16


def gains(width):
    return noise(width, dtype=torch.float32)


def test_the_row_kernels_follow_their_formulas():
    x, weight, matrix, bias = noise(9, 128), gains(128), noise(72, 128), gains(72)
    exact = x.cpu().double()
    expected = gated_norm(exact, None, weight.cpu(), 1)
    assert relative_error(ops.rms_norm(x, weight), expected) < BF16_TOLERANCE
    assert relative_error(ops.log_softmax(x), exact.log_softmax(1)) < 1e-6
    product = ops.Matmul(matrix, bias)(x, out=torch.empty(9, 72, device=DEVICE))
    assert relative_error(product, exact @ matrix.cpu().double().T + bias.cpu()) < 1e-6


class Layer:
    """A norm, a product, cache appending, paged attention and log-softmax, for 5 and 20 tokens."""

    def __init__(self):
        self.x, self.weight = noise(32, 128), gains(128)
        self.matmul = ops.Matmul(noise(4 * 64, 128) / 11)
        self.caches = [noise(6, PAGE, 1, 64) for _ in "kv"]
        self.ends, self.positions = starts([5, 20]), ints([14, 0])
        self.page_indptr, self.pages = ints([0, 2, 4]), ints([4, 1, 5, 2])
        paging = dict(page_tokens=PAGE, page_indptr=self.page_indptr, pages=self.pages)
        self.plan = ops.AttentionPlan(self.ends, [0, 19, 39], 2, 1, 64, causal=True, **paging)

    def __call__(self):
        batch = ops.Batch(self.ends)
        heads = self.matmul(ops.rms_norm(self.x, self.weight, batch=batch), batch=batch)
        q, k, v = heads.unflatten(1, (4, 64)).split([2, 1, 1], dim=1)
        paging = self.positions, self.page_indptr, self.pages
        ops.cache_append(k, v, *self.caches, *paging, batch=batch)
        out, lse = self.plan.run(q, *self.caches, return_lse=True)
        return q, k, v, out, lse, ops.log_softmax(out.flatten(1), batch=batch)


def test_attention_reads_what_was_appended_to_its_pages():
    layer = Layer()
    layer.x[25:] = torch.nan
    earlier = [cache[4, :14].clone() for cache in layer.caches]
    q, k, v, out, lse, logprobs = layer()
    k, v = (torch.cat([old, new[:25]]) for old, new in zip(earlier, (k, v), strict=True))
    expected, sums = attend(q[:25], k, v, [positions(5, 19) >= 0, positions(20, 20) >= 0])
    assert relative_error(out[:25], expected) < BF16_TOLERANCE
    assert relative_error(lse[:25], sums) < 1e-3
    assert not out[25:].any()
    assert not logprobs[25:].any()


@needs_gpu
def test_a_graph_of_every_kind_of_kernel_follows_its_buffers():
    layer = Layer()
    replay = captured(layer)
    for lengths, first_positions in (([5, 20], [14, 0]), ([9, 3], [2, 17])):
        layer.x.copy_(noise(32, 128))
        layer.ends.copy_(starts(lengths))
        layer.positions.copy_(ints(first_positions))
        before = [cache.clone() for cache in layer.caches]
        replayed = [tensor.clone() for tensor in (*replay(), *layer.caches)]
        assert not torch.equal(before[0], layer.caches[0])
        for cache, old in zip(layer.caches, before, strict=True):
            cache.copy_(old)
        for got, expected in zip(replayed, (*layer(), *layer.caches), strict=True):
            assert_same_bits(got, expected)


@needs_gpu
def test_a_new_stream_and_garbage_do_not_spoil_a_capture(text_model):
    x, unwanted = noise(4, 64), [Layer(), open_llm(text_model)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(priority=-1)):
        y = ops.log_softmax(x)
        unwanted.clear()
        gc.collect()
        with pytest.raises(RuntimeError, match="being captured"):
            ops.Matmul(x)
    graph.replay()
    assert_same_bits(y, ops.log_softmax(x))


@needs_gpu
def test_a_kernel_waits_its_turn_on_the_callers_stream():
    source, x = noise(4, 64), noise(4, 64)
    expected = ops.log_softmax(source).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.log_softmax(x)
        torch.cuda._sleep(200_000_000)
        assert_same_bits(ops.log_softmax(x.copy_(source)), expected)


class Foreign:
    """Offers nothing but DLPack, in its first form or its versioned one."""

    def __init__(self, tensor, versioned):
        self.tensor, self.versioned = tensor, versioned

    def __dlpack__(self, **options):
        if "max_version" in options and not self.versioned:
            raise TypeError("unexpected keyword")
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.mark.parametrize("versioned", [False, True])
def test_any_producer_of_dlpack_is_read_and_written_in_place(versioned):
    x, weight, out = noise(5, 96)[1:, 32:], gains(64), noise(4, 128)[:, :64]
    arrays = [Foreign(tensor, versioned) for tensor in (x, weight, out, ints([0, 4]))]
    assert ops.rms_norm(*arrays[:2], out=arrays[2], batch=ops.Batch(arrays[3])) is arrays[2]
    assert_same_bits(out, ops.rms_norm(x.contiguous(), weight))


def test_numpy_arrays_give_numpy_arrays_and_carry_state():
    x, weight = torch.randn(7, 24), torch.randn(24, 4)
    state = ops.ConvState(1, 24, 4, like=x.numpy())
    pieces = [ops.conv(piece.numpy(), weight.numpy(), state=state) for piece in x.split(2)]
    assert all(type(piece) is np.ndarray for piece in pieces)
    assert_same_bits(torch.from_numpy(np.concatenate(pieces)), ops.conv(x, weight))
    assert np.array_equal(state.to_dense()[0, :, 1:], x[-3:].T)


@pytest.mark.skipif(not ON_GPU, reason="JAX is not among the tests' requirements")
def test_jax_arrays_work_outside_jit():
    jax = pytest.importorskip("jax")
    x, weight = noise(7, 24), noise(24, 4, dtype=torch.float32)
    theirs, taps = (jax.dlpack.from_dlpack(tensor.clone()) for tensor in (x, weight))
    state = ops.ConvState(1, 24, 4, like=theirs)
    pieces = [ops.conv(piece, taps, state=state) for piece in (theirs[:3], theirs[3:])]
    assert_same_bits(torch.from_dlpack(jax.numpy.concatenate(pieces)), ops.conv(x, weight))
    matrix = jax.numpy.ones((8, 64), "bfloat16")
    assert ops.Matmul(matrix)(matrix).tolist() == [[64] * 8] * 8
    with pytest.raises(ValueError, match="outside jax.jit"):  # noqa: RUF043
        jax.jit(ops.log_softmax)(theirs)
    with pytest.raises(ValueError, match="out is read-only"):
        ops.log_softmax(theirs, out=theirs + 1)


@needs_gpu
def test_cupy_arrays_work_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    x = noise(5, 33, dtype=torch.float16)
    with cupy.cuda.Stream(non_blocking=True):
        y = ops.log_softmax(cupy.asarray(x.cpu().numpy())).get()
    assert_same_bits(torch.from_numpy(y), ops.log_softmax(x))


def test_threads_may_share_the_kernels():
    layers = [Layer() for _ in range(4)]
    expected = [layer()[-1] for layer in layers]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda layer: [layer()[-1] for _ in range(20)], layers))
    for repeats, alone in zip(results, expected, strict=True):
        assert_same_bits(torch.stack(repeats), alone.expand(20, -1, -1))


@pytest.mark.parametrize(
    "view",
    [lambda t: t[::2], lambda t: t[:, 8:40], lambda t: t[:1].expand(1, 64), lambda t: t[:0]],
    ids=["rows", "columns", "one-row", "empty"],
)
def test_a_view_of_whole_rows_is_read_as_it_lies(view):
    x = view(noise(8, 64))
    assert_same_bits(ops.log_softmax(x), ops.log_softmax(x.clone()))


UNREADABLE = {
    "transposed": lambda: noise(8, 64).T,
    "spaced": lambda: noise(8, 64)[:, ::2],
    "broadcast": lambda: noise(1, 64).expand(8, 64),
    "overlapping": lambda: noise(200).unfold(0, 64, 8),
    "negated": lambda: torch.randn(8, 1, dtype=torch.complex64).conj().imag,
    "sparse": lambda: torch.eye(8).to_sparse(),
    "meta": lambda: torch.empty(8, 8, device="meta"),
    "reversed": lambda: np.ones((8, 8), np.float32)[::-1],
    "byte-swapped": lambda: np.ones((8, 8), ">f4"),
    "unaligned": lambda: np.zeros(257, np.uint8)[1:].view(np.float32).reshape(8, 8),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_any_other_view_is_refused(kind):
    with pytest.raises(ValueError, match=r"\bx "):
        ops.log_softmax(UNREADABLE[kind]())


def test_a_view_of_freed_storage_is_refused():
    x = noise(1024, 64)[512:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has no memory"):
        ops.log_softmax(x)


def test_wrong_arguments_are_refused_by_name():
    x, weight, heads = noise(4, 64), gains(64), noise(4, 1, 64)
    plan, taps = ops.AttentionPlan(starts([4]), [0, 4], 1, 1, 64), noise(64, 4).float()
    frozen = np.zeros((4, 64), np.float32)
    frozen.flags.writeable = False

    def with_batch(*arguments, **more):
        return lambda: ops.log_softmax(x, batch=ops.Batch(*arguments, **more))

    def planned(*sizes, **more):
        return lambda: ops.AttentionPlan([0, 4], [0, 4], *(sizes or (1, 1, 64)), **more)

    cases = [
        (TypeError, "x must be an array", lambda: ops.log_softmax([[1.0]])),
        (TypeError, "x is float64", lambda: ops.log_softmax(x.double())),
        (TypeError, "weight is bfloat16", lambda: ops.rms_norm(x, x[0])),
        (ValueError, r"weight has shape \[32\]", lambda: ops.rms_norm(x, weight[:32])),
        (ValueError, "weight is NULL", lambda: ops.rms_norm(x, None)),
        (ValueError, "epsilon is 0", lambda: ops.rms_norm(x, weight, epsilon=0)),
        (ValueError, "out has shape", lambda: ops.log_softmax(x, out=x[:3].clone())),
        (ValueError, "out overlaps x", lambda: ops.log_softmax(x[:3], out=x[1:])),
        (ValueError, "out is read-only", lambda: ops.log_softmax(frozen.copy(), out=frozen)),
        (TypeError, "cu_seqlens is int64", with_batch(starts([4]).long())),
        (ValueError, "n_seqs is -1", with_batch([])),
        (ValueError, "seq_idx has shape", with_batch(seq_idx=[0], n_seqs=1)),
        (ValueError, "slots has shape", with_batch([0, 2, 4], slots=[0])),
        (ValueError, "holds 4294967296", with_batch([0, 2**32])),
        (ValueError, "q has shape", lambda: plan.run(heads[:, :, :32], heads, heads)),
        (ValueError, "the plan needs 4 rows", lambda: plan.run(heads, heads[:3], heads[:3])),
        (ValueError, "n_qo_heads is 4294967297", planned(2**32 + 1, 1, 64)),
        (ValueError, "the mask has 15 bytes", planned(mask=[True] * 15)),
        (TypeError, "the mask is float64", planned(mask=np.zeros(16))),
        (ValueError, "pages has 1", planned(page_tokens=2, page_indptr=[0, 2], pages=[0])),
        (ValueError, "tpu", planned(device="tpu")),
        (ValueError, "made for", lambda: ops.conv(x, taps, state=ops.ConvState(1, 8, 4, like=x))),
        (ValueError, "max_tokens is 2", lambda: ops.Matmul(x, max_tokens=2)(x)),
        (ValueError, "cannot be pickled", lambda: copy.deepcopy(plan)),
    ]
    if ON_GPU:
        cases.append((ValueError, "weight is on cpu", lambda: ops.rms_norm(x, weight.cpu())))
    else:
        cases.append((ValueError, r"cu_seqlens\[1\] is 5", with_batch([0, 5])))
    for kind, message, attempt in cases:
        with pytest.raises(kind, match=message):
            attempt()
