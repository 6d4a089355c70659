"""In place of FlashInfer's attention over ragged keys, forward only."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from isobatch import _drop_in, ops
from isobatch._capture import is_capturing

__all__ = ["BatchPrefillWithRaggedKVCacheWrapper"]


def _dtype(name: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is not a data type")
    return dtype


def _differs(given: torch.Tensor | None, expected: torch.Tensor) -> bool:
    return given is not None and given.flatten().tolist() != expected.tolist()


class BatchPrefillWithRaggedKVCacheWrapper:
    """The workspace only names the device. Each `plan` replaces all of the one before it."""

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: torch.Tensor | None = None,
        kv_indptr_buf: torch.Tensor | None = None,
        custom_mask_buf: torch.Tensor | None = None,
        mask_indptr_buf: torch.Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        _drop_in.refuse(jit_args=jit_args is not None, jit_kwargs=jit_kwargs is not None)
        if kv_layout not in ("NHD", "HND"):
            raise KeyError(f"kv_layout is {kv_layout}, not NHD or HND")
        self.device = float_workspace_buffer.device
        self._heads_first = kv_layout == "HND"
        self._use_cuda_graph = use_cuda_graph
        self._plan: ops.AttentionPlan | None = None
        self._in_graphs: set[ops.AttentionPlan] = set()
        self._make_plan: Callable[..., ops.AttentionPlan] | None = None
        self._variants: dict[tuple[object, ...], ops.AttentionPlan] = {}

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor
    ) -> None:
        """No workspace is used, so there is nothing to do."""

    def plan(
        self,
        qo_indptr: torch.Tensor,
        kv_indptr: torch.Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: torch.Tensor | None = None,
        token_pos_in_items_ptr: torch.Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: torch.Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: torch.Tensor | None = None,
        seq_lens_q: torch.Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: torch.Tensor | None = None,
        o_indptr: torch.Tensor | None = None,
    ) -> None:
        if self._use_cuda_graph and self._in_graphs:
            raise NotImplementedError(
                "a captured graph keeps its plan, and would not follow a new one: "
                "use a wrapper and a graph for each plan"
            )
        self._plan, self._make_plan, self._variants = None, None, {}
        self._dtype = _dtype(q_data_type)
        _drop_in.refuse(
            pos_encoding_mode=pos_encoding_mode != "NONE",
            q_data_type=self._dtype not in (torch.float16, torch.bfloat16, torch.float32),
            kv_data_type=_dtype(kv_data_type or q_data_type) != self._dtype,
            o_data_type=_dtype(o_data_type or q_data_type) != self._dtype,
            prefix_len_ptr=prefix_len_ptr is not None,
            token_pos_in_items_ptr=token_pos_in_items_ptr is not None,
            max_item_len_ptr=max_item_len_ptr is not None,
            seq_lens=_differs(seq_lens, kv_indptr.diff()),
            seq_lens_q=_differs(seq_lens_q, qo_indptr.diff()),
            v_indptr=_differs(v_indptr, kv_indptr),
            o_indptr=_differs(o_indptr, qo_indptr),
        )
        mask = custom_mask if packed_custom_mask is None else packed_custom_mask
        # Copies, since `forward` may plan again after the caller has reused its tensors.
        self._make_plan = functools.partial(
            ops.AttentionPlan,
            qo_indptr.clone(),
            kv_indptr.clone(),
            num_qo_heads,
            num_kv_heads,
            head_dim_qk,
            head_dim_vo,
            mask=None if mask is None else mask.clone(),
            mask_packed=packed_custom_mask is not None,
            device=self.device,
        )
        self._choose(causal, window_left, logits_soft_cap, sm_scale)

    def _choose(
        self, causal: bool, window_left: int, cap: float | None, scale: float | None
    ) -> None:
        if self._make_plan is None:
            raise RuntimeError("call plan before run")
        options = dict(
            causal=causal,
            window=window_left + 1 if window_left >= 0 else None,
            scale=scale,
            soft_cap=cap if cap and cap > 0 else None,
        )
        key = tuple(options.values())
        if key not in self._variants:
            self._variants[key] = self._make_plan(**options)
        self._plan = self._variants[key]

    begin_forward = plan

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *args: object,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: object = None,
    ) -> Any:
        """The log-sum-exp is to base 2. A query that sees no key gives zeros and -inf."""
        scales = dict(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, o_scale=o_scale)
        _drop_in.refuse(
            args=args,
            kv_cache_sf=kv_cache_sf is not None,
            **{name: scale not in (None, 1) for name, scale in scales.items()},
        )
        plan = self._plan
        if plan is None:
            raise RuntimeError("call plan before run")
        if q.dtype != self._dtype:
            raise ValueError(f"q is {q.dtype}, and the plan's q_data_type is {self._dtype}")
        if is_capturing():
            self._in_graphs.add(plan)
        if self._heads_first:
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        run = functools.partial(plan.run, q, k, v, out=out, lse=lse, return_lse=return_lse)
        return _drop_in.forward_only(run, q, k, v)

    run_return_lse = functools.partialmethod(run, return_lse=True)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        """FlashInfer's older call. Its arguments, defaults too, replace the plan's from now on."""
        _drop_in.refuse(pos_encoding_mode=pos_encoding_mode != "NONE")
        self._choose(causal, window_left, logits_soft_cap, sm_scale)
        return self.run(q, k, v, return_lse=return_lse)

    forward_return_lse = functools.partialmethod(forward, return_lse=True)

    def end_forward(self) -> None:
        """Does nothing, as in FlashInfer."""
