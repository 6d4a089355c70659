"""Keeps the engine's weights equal to the trainer's.

Fused optimisers and writes to `.data` change a tensor without raising its version, so each call
compares checksums of the values themselves.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from isobatch._llm import LLM
from isobatch.training._parts import Module, Parts, Tensor, is_sharded

_ROW_WORDS = 1024
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 64, 1 << 15  # to stay in the cache; to need few launches
_MOST_COPIED_BYTES = 1 << 30  # of gathered or merged weights, before they are handed over


class _Adapter(NamedTuple):
    layer: Module  # PEFT's LoraLayer
    name: str

    def factors(self) -> list[Tensor]:
        layer, name = self
        if name in layer.lora_A:
            return [layer.lora_A[name].weight, layer.lora_B[name].weight]
        return [layer.lora_embedding_A[name], layer.lora_embedding_B[name]]


class _Weight(NamedTuple):
    name: str  # as in a checkpoint
    tensor: Tensor
    adapters: tuple[_Adapter, ...] = ()

    def value(self) -> Tensor:
        whole = _gather(self.tensor.detach())
        for layer, name in self.adapters:
            whole = whole.float() + _gather(layer.get_delta_weight(name))
        return whole

    def checksum(self) -> list[Tensor]:
        tensors = [self.tensor, *(one for adapter in self.adapters for one in adapter.factors())]
        return [part for tensor in tensors for part in _checksum_parts(tensor)]

    def facts(self) -> object:
        """What else its value depends on."""
        return self.tensor.dtype, [layer.scaling[name] for layer, name in self.adapters]


def _gather(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@functools.cache
def _odd_factors(device: object) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(1 << 62, (_ROW_WORDS,), generator=generator, device="cpu")
    return (2 * drawn + 1).to(device)


def _checksum_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The bits as a table of 64-bit words: each row's weighted sum, and each column's sum."""
    flat = (tensor.to_local() if is_sharded(tensor) else tensor).reshape(-1)
    if flat.nbytes % 8 or flat.data_ptr() % 8 or not len(flat):
        flat = torch.cat([flat, flat.new_zeros(4 - len(flat) % 4)])
    words = flat.view(torch.int64)
    if n_left := len(words) % _ROW_WORDS:
        yield words[-n_left:]
        words = words[:-n_left]
    if len(words):
        table = words.view(-1, _ROW_WORDS)
        n_rows = _GPU_CHUNK_ROWS if table.is_cuda else _CPU_CHUNK_ROWS
        for rows in table.split(n_rows) if len(table) > n_rows else [table]:
            yield (rows * _odd_factors(table.device)).sum(1)
        yield table.sum(0)


class _Checksums:
    """Those of all weights in one tensor, so that a comparison takes few operations."""

    def __init__(self, weights: list[_Weight], device: object) -> None:
        each = [weight.checksum() for weight in weights]
        self.words = torch.cat([part.to(device) for parts in each for part in parts])
        lengths = [sum(map(len, parts)) for parts in each]
        self.ends = list(itertools.accumulate(lengths))
        self.layout: dict[str, tuple[Any, ...]] = {
            weight.name: (end - length, length, weight.facts())
            for weight, end, length in zip(weights, self.ends, lengths, strict=True)
        }

    def changes_since(self, old: "_Checksums | None") -> Tensor:
        """For each weight, a number that is 0 if it is the same."""
        if old is None or old.words.device != self.words.device:
            before = ~self.words
        elif old.layout == self.layout:
            before = old.words
        else:
            before = ~self.words
            for name, (start, *form) in self.layout.items():
                old_start, *old_form = old.layout.get(name, (0,))
                if form == old_form:
                    before[start : start + form[0]] = old.words[old_start : old_start + form[0]]
        n_so_far = (self.words != before).cumsum(0)[[end - 1 for end in self.ends]]
        return n_so_far.diff(prepend=n_so_far.new_zeros(1))


def _active_adapters(layer: Module, place: str) -> tuple[_Adapter, ...]:
    own = {*layer.lora_A, *layer.lora_embedding_A}
    names = [name for name in layer.active_adapters if name in own]
    if layer.merged and layer.disable_adapters:
        raise NotImplementedError(f"{place}: the adapter is disabled but merged: unmerge it")
    for name in names:
        if name in layer.lora_variant or layer.lora_bias.get(name):
            kind = type(layer.lora_variant[name]).__name__ if layer.lora_variant else "lora_bias"
            raise NotImplementedError(f"{place} has {kind}, and only plain LoRA is supported")
    if layer.merged or layer.disable_adapters:
        return ()
    return tuple(_Adapter(layer, name) for name in names)


def _list_weights(module: Module, prefix: str) -> Iterator[_Weight]:
    """Under their plain names, however PEFT has wrapped their modules."""
    children = dict(module.named_children())
    if "lora_A" in children:
        adapted = prefix + getattr(module, "parameter_name", "weight")
        adapters = _active_adapters(module, adapted)
        for weight in _list_weights(module.base_layer, prefix):
            own = adapters if weight.name == adapted else ()
            yield weight._replace(adapters=weight.adapters + own)
    elif "modules_to_save" in children:
        copies = module.modules_to_save
        in_use = (
            [] if module.disable_adapters else [n for n in module.active_adapters if n in copies]
        )
        yield from _list_weights(copies[in_use[0]] if in_use else module.original_module, prefix)
    else:
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield _Weight(prefix + name, tensor)
        for name, child in children.items():
            yield from _list_weights(child, f"{prefix}{name}.")


class Follower:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.is_tied = parts.is_tied
        self._sent: _Checksums | None = None
        self._fingerprint = ""

    def list_weights(self) -> list[_Weight]:
        for module in self._parts.outer.modules():
            if hasattr(module, "reshard"):  # FSDP's whole copies do not follow the optimiser
                module.reshard()
        if self.is_tied and not self._parts.is_tied:
            raise RuntimeError("the head is no longer tied to the embeddings: make a new Policy")
        weights = _list_weights(self._parts.core, "")
        return [one for one in weights if not (self.is_tied and one.name == "lm_head.weight")]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def catch_up(self, llm: LLM) -> None:
        """Under FSDP every process must call this, since it gathers what any of them changed."""
        if llm.fingerprint != self._fingerprint:  # someone else wrote, or an update failed
            self._sent = None
        weights = self.list_weights()
        mesh = next((one.tensor.device_mesh for one in weights if is_sharded(one.tensor)), None)
        device = weights[0].tensor.device
        now = _Checksums(weights, device)
        changes = now.changes_since(self._sent)
        if mesh is not None:
            changes = changes.to(mesh.device_type)
            for group in mesh.get_all_groups():
                torch.distributed.all_reduce(changes, group=group)
        with torch.autocast(device.type, enabled=False):
            self._send(llm, list(itertools.compress(weights, changes.tolist())))
        self._sent, self._fingerprint = now, llm.fingerprint

    def _send(self, llm: LLM, weights: list[_Weight]) -> None:
        batch, n_copied_bytes = {}, 0
        for index, weight in enumerate(weights):
            batch[weight.name] = value = weight.value()
            n_copied_bytes += value.nbytes if weight.adapters or is_sharded(weight.tensor) else 0
            # The head goes alone, since a disabled adapter may leave it the embeddings' memory.
            is_last = index + 1 == len(weights) or weights[index + 1].name == "lm_head.weight"
            if is_last or n_copied_bytes >= _MOST_COPIED_BYTES:
                llm.update_weights(batch)
                batch, n_copied_bytes = {}, 0
