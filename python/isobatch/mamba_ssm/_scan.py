"""mamba_ssm's two scans, on its dense states."""

import math
from typing import Any

import torch

from isobatch import _drop_in, ops
from isobatch._capture import is_capturing
from isobatch._drop_in import check_shape, floats, rows


def _per_head(name: str, tensor: torch.Tensor | None, n_axes: int) -> torch.Tensor | None:
    """Drops the axes after the first `n_axes`, along which it must be a broadcast."""
    if tensor is None:
        return None
    for size, stride in zip(tensor.shape[n_axes:], tensor.stride()[n_axes:], strict=True):
        if size > 1 and stride != 0:
            raise NotImplementedError(
                f"{name} must have one value a head: pass a broadcast, as Tensor.expand makes"
            )
    return tensor[(..., *[0] * (tensor.dim() - n_axes))]


def _lay_out(
    x: torch.Tensor, seq_idx: torch.Tensor | None, cu_seqlens: torch.Tensor | None, has_state: bool
) -> tuple[ops.Batch, int, torch.Tensor | None, torch.Tensor | None]:
    """The batch, its number of sequences, and the first and the last sequence of each row."""
    n_rows, length = x.shape[:2]
    if cu_seqlens is not None:
        n_seqs = len(cu_seqlens) - 1
        first = torch.zeros(1, dtype=torch.int32, device=x.device)
        return ops.Batch(cu_seqlens.int().contiguous()), n_seqs, first, first + (n_seqs - 1)
    if seq_idx is None:
        return ops.Batch(_drop_in.equal_lengths(n_rows, length, x.device)), n_rows, None, None
    if has_state and is_capturing():
        raise NotImplementedError("in a graph, states with seq_idx need return_varlen_states")
    batch = _drop_in.split_rows(seq_idx, n_rows, length)
    if not has_state:
        return batch, 0, None, None
    numbers = batch.seq_idx.view(n_rows, length)
    # As in mamba_ssm, an initial state is that of the sequence whose seq_idx is 0.
    first = torch.where(seq_idx[:, 0] == 0, numbers[:, 0], -1)
    return batch, batch.n_seqs or 0, first, numbers.amax(1)


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """x is [batch, length, heads, headdim]. Returns out, then the final and varlen states if asked.

    Tokens whose seq_idx is negative, or that lie beyond its end, are padding and give zeros.
    cu_seqlens counts only with return_varlen_states, and must then agree with seq_idx.
    """
    n_rows, length, n_heads, head_width = x.shape
    n_groups, state_width = B.shape[-2:]
    check_shape("dt", dt, n_rows, length, n_heads)
    check_shape("B", B, n_rows, length, n_groups, state_width)
    check_shape("C", C, *B.shape)
    check_shape("z", z, *x.shape)
    check_shape("initial_states", initial_states, n_rows, n_heads, head_width, state_width)
    if return_varlen_states and (cu_seqlens is None or n_rows != 1):
        raise ValueError("return_varlen_states needs cu_seqlens and a batch of 1")
    ends = cu_seqlens if return_varlen_states else None
    if ends is not None and seq_idx is None and len(ends) > 2:
        raise ValueError("return_varlen_states needs seq_idx, which is what separates sequences")
    has_state = initial_states is not None or return_final_states or return_varlen_states

    def tokens(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else rows(tensor.flatten(0, 1))

    def compute() -> Any:
        batch, n_seqs, first, last = _lay_out(x, seq_idx, ends, has_state)
        sizes = (n_heads, head_width, state_width)
        state = ops.ScanState(n_seqs, *sizes, n_groups, like=x) if has_state else None
        if state and initial_states is not None:
            state.from_dense(initial_states.contiguous(), first)
        out = x.new_empty(x.shape)
        ops.scan(
            *(tokens(x), tokens(dt), floats(A), tokens(B), tokens(C)),
            *(floats(_per_head("D", D, 1)), tokens(z)),
            dt_bias=floats(dt_bias),
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            batch=batch,
            state=state,
            out=out.flatten(0, 1),
        )
        results = [out]
        if state and return_final_states:
            results.append(state.to_dense(last))
        if state and return_varlen_states:
            varlen = x.new_empty(n_seqs, *sizes, dtype=state_dtype or C.dtype)
            results.append(state.to_dense(out=varlen))
        return tuple(results) if len(results) > 1 else out

    return _drop_in.forward_only(compute, x, dt, A, B, C, D, z, dt_bias, initial_states)


def selective_state_update(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """One token for each sequence. state, [batch, heads, headdim, dstate], is updated in place.

    dt, A, D and dt_bias must be broadcasts of one value a head, as Mamba2 passes them. A negative
    index gives zeros and touches no state.
    """

    def with_heads(tensor: Any, ndim: int, axis: int) -> Any:
        return tensor.unsqueeze(axis) if tensor is not None and tensor.dim() < ndim else tensor

    out_shape = x.shape
    state, A = with_heads(state, 4, 1), with_heads(A, 3, 0)
    x, dt, B, C, z = (with_heads(tensor, 3, 1) for tensor in (x, dt, B, C, z))
    D, dt_bias = with_heads(D, 2, 0), with_heads(dt_bias, 2, 0)
    n_seqs, sizes, indices = len(x), state.shape[1:], state_batch_indices
    check_shape("state", state, n_seqs if indices is None else len(state), *sizes)
    check_shape("state_batch_indices", indices, n_seqs)
    check_shape("dt", dt, *x.shape)
    check_shape("A", A, *sizes)

    def compute() -> torch.Tensor:
        ends = _drop_in.equal_lengths(n_seqs, 1, x.device)
        if indices is None:
            dense, slots = state.contiguous(), None
        else:
            dense = state[indices.clamp(min=0).long()].contiguous()
            slots = torch.where(indices >= 0, ends[:-1], -1)
        n_heads, head_width, state_width = sizes
        kept = ops.ScanState(n_seqs, n_heads, head_width, state_width, B.shape[1], like=x)
        kept.from_dense(dense)
        out = ops.scan(
            *(rows(x), rows(_per_head("dt", dt, 2)), floats(_per_head("A", A, 1))),
            *(rows(B), rows(C), floats(_per_head("D", D, 1)), rows(z)),
            dt_bias=floats(_per_head("dt_bias", dt_bias, 1)),
            dt_softplus=dt_softplus,
            batch=ops.Batch(ends, slots=slots),
            state=kept,
        )
        kept.to_dense(out=dense)
        if indices is not None:
            _drop_in.update_rows(state, indices, dense)
        elif dense is not state:
            state.copy_(dense)
        return out.view(out_shape)

    return _drop_in.forward_only(compute, x, dt, A, B, C, D, z, dt_bias)
