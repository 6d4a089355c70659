"""mamba_ssm's Mamba2 module, on the engine's mixer."""

import math
from typing import Any

import torch
from torch import nn

from isobatch import _drop_in, ops
from isobatch._capture import is_capturing

_LEAST_ROOM = 1024

States = tuple[torch.Tensor, torch.Tensor]


def _sums_of_bits(weight: torch.Tensor) -> list[torch.Tensor]:
    """Integers that change with the values. PyTorch's own version misses writes through `.data`.

    A matrix is summed by rows and by columns, so that moving its values about shows too.
    """
    values = weight.detach().contiguous()
    size = values.element_size()
    if values.ndim != 2 or (values.shape[1] * size) % 8 or (values.storage_offset() * size) % 8:
        return [values.flatten().view(torch.int16).long()]
    bits = values.view(torch.int64)
    return [bits.sum(0), bits.sum(1)]


class Mamba2(nn.Module):  # type: ignore[misc]
    """Has the arguments, the parameters and the state_dict of mamba_ssm's.

    It runs from a packed copy of its parameters, which it makes on its first call and again when
    they change or the input outgrows it. So call it once before capturing a graph.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: int = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: object = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner = int(expand * d_model)
        _drop_in.refuse(
            d_ssm=d_ssm not in (None, inner),
            D_has_hdim=D_has_hdim,
            rmsnorm=not rmsnorm,
            norm_before_gate=norm_before_gate,
            process_group=process_group is not None,
        )
        if inner % headdim:
            raise ValueError(f"headdim, {headdim}, does not divide expand * d_model, {inner}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = self.d_ssm = inner
        self.headdim, self.nheads, self.ngroups = headdim, inner // headdim, ngroups
        self.dt_limit, self.chunk_size, self.layer_idx = dt_limit, chunk_size, layer_idx

        place = dict(device=device, dtype=dtype)
        channels = inner + 2 * ngroups * d_state
        self.in_proj = nn.Linear(d_model, inner + channels + self.nheads, bias, **place)
        self.conv1d = nn.Conv1d(
            channels, channels, d_conv, padding=d_conv - 1, groups=channels, bias=conv_bias, **place
        )
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        steps = torch.empty(self.nheads, device=device).uniform_(math.log(dt_min), math.log(dt_max))
        self.dt_bias = nn.Parameter(steps.exp().clamp(min=dt_init_floor).expm1().log().to(dtype))
        decays = torch.empty(self.nheads, device=device).uniform_(*A_init_range)
        self.A_log = nn.Parameter(decays.log().to(dtype))
        self.D = nn.Parameter(torch.ones(self.nheads, device=device))
        self.norm = nn.RMSNorm(inner, eps=1e-5, **place)
        self.out_proj = nn.Linear(inner, d_model, bias, **place)

        self._mixer: ops.Mamba2Mixer | None = None
        self._packed_from: list[object] = []
        self._packed_bits = torch.empty(0)
        self._versions: list[int | None] = []
        self._max_tokens = _LEAST_ROOM
        self._in_graphs: set[ops.Mamba2Mixer] = set()

    def repack(self) -> None:
        """Makes the next call pack the parameters again. Captured graphs keep the old ones."""
        self._mixer = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_mixer": None, "_in_graphs": set()}

    def _packed(self, n_tokens: int) -> ops.Mamba2Mixer:
        weights = dict(self.named_parameters())
        sources: list[object] = [(one.dtype, one.device) for one in weights.values()]
        sources += [self.dt_limit, self.norm.eps]
        # Comparing waits for the GPU, which a capture cannot: there, PyTorch's version must do.
        versions = [None if one.is_inference() else one._version for one in weights.values()]
        if is_capturing():
            is_stale = versions != self._versions
        else:
            bits = torch.cat([part for one in weights.values() for part in _sums_of_bits(one)])
            is_stale = sources != self._packed_from or not torch.equal(bits, self._packed_bits)
            self._packed_bits, self._versions = bits, versions
        if not self._mixer or is_stale or n_tokens > self._max_tokens:
            if is_capturing():
                raise RuntimeError("call the module once, at this size, before capturing a graph")
            self.repack()
            max_tokens = max(self._max_tokens, 1 << (n_tokens - 1).bit_length())
            self._mixer = ops.Mamba2Mixer(
                weights,
                n_groups=self.ngroups,
                epsilon=self.norm.eps,
                dt_limit=self.dt_limit,
                max_tokens=max_tokens,
            )
            self._packed_from, self._max_tokens = sources, max_tokens
        if is_capturing():
            self._in_graphs.add(self._mixer)
        return self._mixer

    def _mix(
        self, u: torch.Tensor, batch: ops.Batch, states: States | None, resumes: bool
    ) -> torch.Tensor:
        def compute() -> torch.Tensor:
            tokens, out = _drop_in.rows(u.flatten(0, -2)), u.new_empty(u.shape)
            mixer = self._packed(u.shape[:-1].numel())
            if states is None:
                mixer(tokens, batch=batch, out=out.flatten(0, -2))
                return out
            state = mixer.new_state(len(states[0]), like=u)
            if resumes:
                state.conv.from_dense(states[0])
                state.scan.from_dense(states[1])
            mixer(tokens, batch=batch, state=state, out=out.flatten(0, -2))
            state.conv.to_dense(out=states[0])
            state.scan.to_dense(out=states[1])
            return out

        return _drop_in.forward_only(compute, u, *self.parameters())

    def forward(
        self,
        u: torch.Tensor,
        seqlen: int | None = None,
        seq_idx: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | None = None,
        inference_params: Any = None,
    ) -> torch.Tensor:
        """u is [batch, length, d_model], or with `seqlen` [batch * seqlen, d_model].

        cu_seqlens, or without it seq_idx, separates sequences. Either may end before u does: the
        rest is padding, which may hold anything and gives zeros.
        """
        n_rows, length, _ = (u if seqlen is None else u.unflatten(0, (-1, seqlen))).shape
        n_seqs = n_rows if cu_seqlens is None else len(cu_seqlens) - 1
        states, resumes = None, False
        if inference_params is not None:
            states = self._cached_states(inference_params, n_seqs)
            resumes = inference_params.seqlen_offset > 0

        if cu_seqlens is not None:
            if n_rows != 1:
                raise ValueError(f"cu_seqlens needs a batch of 1, not {n_rows}")
            batch = ops.Batch(cu_seqlens.int().contiguous())
        elif seq_idx is None:
            batch = ops.Batch(_drop_in.equal_lengths(n_rows, length, u.device))
        elif states is None:
            batch = _drop_in.split_rows(seq_idx, n_rows, length)
        else:
            raise NotImplementedError("with inference_params, seq_idx needs cu_seqlens")
        return self._mix(u, batch, states, resumes)

    def step(
        self, hidden_states: torch.Tensor, conv_state: torch.Tensor, ssm_state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Goes on from the dense states, which it updates in place."""
        n_rows, length, _ = hidden_states.shape
        batch = ops.Batch(_drop_in.equal_lengths(n_rows, length, hidden_states.device))
        out = self._mix(hidden_states, batch, (conv_state, ssm_state), resumes=True)
        return out, conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> States:
        taps, matrix = self.conv1d.weight, self.in_proj.weight
        return (
            taps.new_zeros(batch_size, self.d_conv, len(taps), dtype=dtype).mT,
            matrix.new_zeros(batch_size, self.nheads, self.headdim, self.d_state, dtype=dtype),
        )

    def _cached_states(self, inference_params: Any, n_seqs: int) -> States:
        if self.layer_idx is None:
            raise ValueError("inference_params needs a module that was made with a layer_idx")
        cache: dict[int, States] = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(n_seqs, 0)
        return cache[self.layer_idx]
