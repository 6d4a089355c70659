"""Attention over ragged or paged keys, and filling such pages."""

from ctypes import byref
from typing import Any

import numpy as np

from isobatch._capture import is_capturing
from isobatch._frameworks import Array, element_of, to_int32, to_numpy, view_of
from isobatch._library import fill, make
from isobatch.ops import _structs
from isobatch.ops._call import Batch, Call, device_name, positive
from isobatch.ops._handles import Handle, context


def _mask_bytes(mask: Array, packed: bool) -> np.ndarray:
    values = to_numpy("the mask", mask)
    if values.size and values.dtype != np.uint8 and (packed or values.dtype != np.bool_):
        kind = "uint8" if packed else "bool"
        raise TypeError(f"the mask is {values.dtype}, and must be {kind}")
    return np.ascontiguousarray(values)


class AttentionPlan:
    """The lengths and the mask of a batch, for any number of calls. It never changes.

    The arguments are those of isb_attention_options, as lists or as arrays on any device; they are
    copied. `device` is by default that of `qo_indptr`. Keep the plan as long as any graph that
    runs it.
    """

    def __init__(
        self,
        qo_indptr: Array,
        kv_indptr: Array,
        n_qo_heads: int,
        n_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        *,
        causal: bool = False,
        window: int | None = None,
        mask: Array = None,
        mask_packed: bool = False,
        scale: float | None = None,
        soft_cap: float | None = None,
        page_tokens: int | None = None,
        page_indptr: Array = None,
        pages: Array = None,
        device: object = None,
    ) -> None:
        if is_capturing():
            raise RuntimeError("a plan cannot be made while a graph is being captured")
        if device is None:
            is_array = hasattr(qo_indptr, "__dlpack__")
            device = view_of("qo_indptr", qo_indptr).device if is_array else "cpu"
        given = dict(qo_indptr=qo_indptr, kv_indptr=kv_indptr, page_indptr=page_indptr, pages=pages)
        lists = {name: to_int32(name, v) for name, v in given.items() if v is not None}
        n_ends = len(lists.get("qo_indptr", ()))
        for name in ("kv_indptr", "page_indptr"):
            if name in lists and len(lists[name]) != n_ends:
                raise ValueError(f"{name} has {len(lists[name])} entries, and qo_indptr {n_ends}")
        if "pages" in lists and "page_indptr" in lists:
            n_listed, n_needed = len(lists["pages"]), lists["page_indptr"].max(initial=0)
            if n_listed < n_needed:
                raise ValueError(f"pages has {n_listed} entries, and page_indptr needs {n_needed}")
        self._options = make(
            _structs.AttentionOptions,
            n_seqs=n_ends - 1,
            n_qo_heads=n_qo_heads,
            n_kv_heads=n_kv_heads,
            head_dim_qk=head_dim_qk,
            head_dim_vo=head_dim_qk if head_dim_vo is None else head_dim_vo,
            page_tokens=page_tokens,
            causal=causal,
            window=positive("window", window),
            scale=positive("scale", scale),
            soft_cap=positive("soft_cap", soft_cap),
            **{name: values.ctypes.data for name, values in lists.items()},
        )
        if mask is not None:
            mask = _mask_bytes(mask, mask_packed)
            fill(self._options, mask=mask.ctypes.data, mask_bytes=mask.size)
            self._options.mask_packed = mask_packed
        self._device = device_name(device)
        self._handle = Handle("attention_plan", context(self._device).pointer, byref(self._options))

    def run(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        out: Array = None,
        lse: Array = None,
        return_lse: bool = False,
    ) -> Any:
        """q is [queries, heads, width]; k and v are [keys, heads, width], or with pages
        [pages, page_tokens, heads, width]. Returns the output, and with `return_lse` also each
        row's log-sum-exp to base 2, as [queries, heads] of float32.
        """
        plan, call = self._options, Call("q", q)
        call.require("plan", self._device)
        queries = call.read("q", q, [None, plan.n_qo_heads, plan.head_dim_qk])
        outer = [None, plan.page_tokens] if plan.page_tokens else [None]
        keys = call.read("k", k, [*outer, plan.n_kv_heads, plan.head_dim_qk], queries.dtype)
        values = call.read("v", v, [*keys.shape[:-1], plan.head_dim_vo], queries.dtype)
        shape = (*queries.shape[:2], plan.head_dim_vo)
        out, outputs = call.output("out", out, shape, queries.dtype, any_dtype=False)
        buffers = make(
            _structs.AttentionBuffers,
            element=element_of("q", queries),
            n_queries=shape[0],
            n_keys=keys.shape[0],
            q=call.heads("q", queries),
            k=call.heads("k", keys),
            v=call.heads("v", values),
            out=call.heads("out", outputs),
            stream=call.stream,
        )
        if return_lse or lse is not None:
            lse, sums = call.output("lse", lse, shape[:2], "float32", any_dtype=False)
            buffers.lse = call.address("lse", sums)
        call.run("attention_run", self._handle.pointer, byref(buffers))
        return (out, lse) if return_lse else out


def cache_append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    page_indptr: Array,
    pages: Array,
    *,
    batch: Batch | None = None,
) -> None:
    """Copies k and v, [tokens, heads, width], into caches of [pages, page_tokens, heads, width].

    `positions` has that of each sequence's first token here. The last three are int32.
    """
    call = Call("k", k)
    keys = call.read("k", k, [None, None, None])
    values = call.read("v", v, [*keys.shape[:2], None], keys.dtype)
    key_pages = call.write("k_cache", k_cache, [None, None, *keys.shape[1:]], keys.dtype)
    shape = [*key_pages.shape[:2], *values.shape[1:]]
    value_pages = call.write("v_cache", v_cache, shape, keys.dtype)
    tokens = call.batch(batch, keys.shape[0])
    listed = call.indices("pages", pages, None)
    append = make(
        _structs.CacheAppend,
        element=element_of("k", keys),
        n_kv_heads=keys.shape[1],
        head_dim_qk=keys.shape[2],
        head_dim_vo=values.shape[2],
        page_tokens=key_pages.shape[1],
        n_pages=key_pages.shape[0],
        n_listed=listed.shape[0],
        positions=call.indices("positions", positions, tokens.n_seqs).address,
        page_indptr=call.indices("page_indptr", page_indptr, tokens.n_seqs + 1).address,
        pages=listed.address,
        k=call.heads("k", keys),
        v=call.heads("v", values),
        k_cache=call.heads("k_cache", key_pages),
        v_cache=call.heads("v_cache", value_pages),
    )
    call.run("cache_append_run", byref(tokens), byref(append))
