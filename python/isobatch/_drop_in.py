"""What the drop-ins for PyTorch share. They move and convert values, and compute none."""

from collections.abc import Callable
from typing import Any

import torch

from isobatch import ops
from isobatch._capture import is_capturing

_MAX_SEQS = 32767


def refuse(**changed: object) -> None:
    """Raises for the first argument that is marked true."""
    for name, is_changed in changed.items():
        if is_changed:
            raise NotImplementedError(f"isobatch does not support this value of {name}")


class _ForwardOnly(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, compute: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise NotImplementedError("isobatch's kernels are forward only")


def forward_only(compute: Callable[[], Any], *inputs: torch.Tensor | None) -> Any:
    """A backward pass through the result raises, where it would quietly miss these inputs."""
    trained = [tensor for tensor in inputs if getattr(tensor, "requires_grad", False)]
    return _ForwardOnly.apply(compute, *trained) if trained else compute()


def check_shape(name: str, tensor: torch.Tensor | None, *shape: int) -> None:
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and must have {list(shape)}")


def floats(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """As the kernels take their small weights."""
    if tensor is None:
        return None
    dense = tensor.float().contiguous()
    return dense.clone() if dense.data_ptr() % 16 else dense


def rows(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """One whose first axis is tokens, copied only if the kernels could not take it as it lies."""
    if tensor is None or tensor.numel() == 0:
        return tensor
    step = tensor.stride(0)
    aligned = tensor.data_ptr() % 16 == 0 and step % 8 == 0
    if tensor[0].is_contiguous() and step >= tensor[0].numel() and (aligned or tensor.is_cpu):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def equal_lengths(n_seqs: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(n_seqs + 1, dtype=torch.int32, device=device) * length


def split_rows(seq_idx: torch.Tensor, n_rows: int, length: int) -> ops.Batch:
    """A sequence is a run of equal values in one row. Negative or missing ones are padding."""
    if seq_idx.dim() != 2 or len(seq_idx) != n_rows or seq_idx.shape[1] > length:
        shape = list(seq_idx.shape)
        raise ValueError(f"seq_idx has shape {shape}, and must have [{n_rows}, at most {length}]")
    framed = torch.nn.functional.pad(seq_idx, (1, length - seq_idx.shape[1]), value=-1)
    is_real = (framed[:, 1:] >= 0).flatten()
    starts = (framed[:, 1:] != framed[:, :-1]).flatten() & is_real
    numbers = torch.where(is_real, starts.cumsum(0) - 1, -1).int()
    # A graph cannot stop to count, so it has room for as many as there could be.
    n_seqs = min(seq_idx.numel(), _MAX_SEQS) if is_capturing() else int(starts.sum())
    return ops.Batch(seq_idx=numbers, n_seqs=max(n_seqs, 1))


def update_rows(table: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """table[indices] = values, but for negative indices. It never waits for the device."""
    if len(indices) == 0:
        return
    is_real, places = indices >= 0, indices.clamp(min=0).long()
    values = torch.where(is_real.view(-1, *[1] * (table.dim() - 1)), values, table[places])
    # A skipped row repeats another's write, so that no two writes disagree.
    own = torch.arange(len(indices), device=indices.device)
    sources = torch.where(is_real, own, is_real.int().argmax())
    table[places[sources]] = values[sources]
