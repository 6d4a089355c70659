"""In place of the causal_conv1d package, forward only. On a GPU, x is bfloat16."""

from typing import Any

import torch

from isobatch import _drop_in, ops

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _convolve(
    x: torch.Tensor,
    history: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    batch: ops.Batch | None = None,
) -> torch.Tensor:
    """x and the inputs before it are [batch, dim, length]."""
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError("activation must be None, silu, or swish")
    tokens = x.mT if history is None else torch.cat([history.mT.to(x.dtype), x.mT], dim=1)
    n_rows, length, _ = tokens.shape
    out = ops.conv(
        _drop_in.rows(tokens.flatten(0, 1)),
        _drop_in.floats(weight),
        _drop_in.floats(bias),
        silu=activation is not None,
        batch=batch or ops.Batch(_drop_in.equal_lengths(n_rows, length, x.device)),
    )
    return out.view(tokens.shape)[:, length - x.shape[2] :].mT


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: torch.Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """x is [batch, dim, length], weight [dim, width], and the states [batch, dim, width - 1].

    Tokens whose seq_idx is negative, or that lie beyond its end, are padding and give zeros.
    """
    n_rows, dim, length = x.shape
    n_kept = weight.shape[-1] - 1
    _drop_in.check_shape("initial_states", initial_states, n_rows, dim, n_kept)
    _drop_in.check_shape("final_states_out", final_states_out, n_rows, dim, n_kept)
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ValueError("seq_idx excludes initial_states and return_final_states")

    def compute() -> Any:
        batch = None if seq_idx is None else _drop_in.split_rows(seq_idx, n_rows, length)
        out = _convolve(x, initial_states, weight, bias, activation, batch)
        if not return_final_states:
            return out
        before = x.new_zeros(n_rows, dim, n_kept) if initial_states is None else initial_states
        last = torch.cat([before, x[:, :, -n_kept:]], dim=2)[:, :, -n_kept:]
        final = (
            x.new_empty(n_rows, n_kept, dim).mT if final_states_out is None else final_states_out
        )
        return out, final.copy_(last)

    return _drop_in.forward_only(compute, x, weight, bias, initial_states)


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: torch.Tensor | None = None,
    conv_state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """x is [batch, dim] or [batch, dim, length]. conv_state is updated in place.

    With cache_seqlens the state is circular. A negative index gives zeros and touches no state.
    """
    tokens = x[:, :, None] if x.dim() == 2 else x
    n_rows, dim, length = tokens.shape
    n_kept, n_columns = weight.shape[-1] - 1, conv_state.shape[-1]
    n_states = n_rows if conv_state_indices is None else len(conv_state)
    _drop_in.check_shape("conv_state", conv_state, n_states, dim, max(n_columns, n_kept))
    _drop_in.check_shape("cache_seqlens", cache_seqlens, n_rows)
    _drop_in.check_shape("conv_state_indices", conv_state_indices, n_rows)

    def rotate(state: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
        columns = (torch.arange(n_columns, device=x.device) + shifts[:, None]) % n_columns
        return state.gather(2, columns[:, None].expand_as(state))

    def compute() -> torch.Tensor:
        indices = conv_state_indices
        state = conv_state if indices is None else conv_state[indices.clamp(min=0).long()]
        if cache_seqlens is not None:
            state = rotate(state, cache_seqlens)
        ends = _drop_in.equal_lengths(n_rows, n_kept + length, x.device)
        batch = ops.Batch(ends, slots=None if indices is None else indices.int().contiguous())
        out = _convolve(tokens, state[:, :, -n_kept:], weight, bias, activation, batch)

        state = torch.cat([state, tokens.to(state.dtype)], dim=2)[:, :, -n_columns:]
        if cache_seqlens is not None:
            state = rotate(state, -cache_seqlens - length)
        if indices is None:
            conv_state.copy_(state)
        else:
            _drop_in.update_rows(conv_state, indices, state)
        return (out[:, :, 0] if x.dim() == 2 else out).contiguous()

    return _drop_in.forward_only(compute, x, weight, bias)
