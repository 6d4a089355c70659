"""Differentiates a transformers model at the activations that the engine recorded.

This is activation checkpointing, with the engine as the first pass. The model is called as usual,
so that DDP's and FSDP's hooks run, but its blocks compute nothing. Going backwards, each block runs
on the input that the engine gave it, with the experts that the engine chose.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from isobatch.training._parts import Module, Parts, Tensor, find_router, is_sharded


class Recording(NamedTuple):
    """A row for each token but each sequence's last, one sequence after another."""

    inputs: list[Tensor | None]  # of each block, and then of the final norm
    experts: list[Tensor | None]  # of each block
    places: Tensor  # of the rows, in the flattened batch that the model is called with


def _adapter_settings(module: Module) -> list[object]:
    return [
        (one.disable_adapters, [*one.active_adapters], one.merged, {**one.scaling})
        if "lora_A" in one._modules
        else (one.disable_adapters, [*one.active_adapters])
        for one in module.modules()
        if one._modules.keys() & {"lora_A", "modules_to_save"}
    ]


class Later(torch.nn.Module):  # type: ignore[misc]
    """Runs a module during the backward pass, without its hooks and under today's autocast.

    It runs on stand-ins for the trainable parameters. Their gradients are handed to autograd, so
    that each real parameter and its hooks get one gradient.
    """

    def __init__(self, module: Module, run: Callable[..., Tensor], device: str) -> None:
        super().__init__()
        self.module, self._run = module, run
        if any(map(is_sharded, module.parameters())):
            raise NotImplementedError(
                f"a part of {type(module).__name__} is sharded apart: shard whole blocks"
            )
        self.trainable = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._adapters = _adapter_settings(module)
        self._modes = [(one, one.training) for one in module.modules()]

    def forward(self, inputs: Tensor) -> Tensor:
        if _adapter_settings(self.module) != self._adapters:
            raise RuntimeError("the adapters in use changed between logprobs and its backward pass")
        with contextlib.ExitStack() as changes:
            for module, was_training in self._modes:
                if module.training != was_training:  # it might drop out now
                    changes.enter_context(replaced(module, "training", was_training))
            changes.enter_context(torch.autocast(*self._autocast))
            return self._run(inputs)

    def differentiate(
        self, inputs: Tensor, parameters: Sequence[Tensor], pull: Callable[[Tensor], Tensor]
    ) -> Sequence[Tensor | None]:
        """The gradients of `inputs` and `parameters`. `pull` gives the output's from its value."""
        inputs = inputs.detach().requires_grad_()
        stand_ins = [torch.nn.Parameter(parameter.detach()) for parameter in parameters]
        with torch.enable_grad():
            by_name = dict(zip(self.trainable, stand_ins, strict=True))
            output = torch.func.functional_call(self, by_name, (inputs,))
        gradient = pull(output.detach()).to(output.dtype)
        found = torch.autograd.grad(output, [inputs, *stand_ins], gradient, allow_unused=True)
        return list(found)


def _pad(rows: Tensor, places: Tensor, batch: Sequence[int], dtype: Any) -> Tensor:
    """[batch, length, width], with zeros after each sequence. No real token looks at those."""
    padded = torch.zeros(batch[0] * batch[1], rows.shape[1], dtype=dtype, device=places.device)
    return padded.index_copy_(0, places, rows.to(places.device, dtype)).view(*batch[:2], -1)


class _Choosing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes a router's top-k give the engine's experts, which a near tie might have lost."""

    def __init__(self, config: Any, experts: Tensor) -> None:
        super().__init__()
        keys = "num_experts", "num_local_experts", "n_routed_experts"
        self._n_experts = next(getattr(config, key) for key in keys if hasattr(config, key))
        self._experts = experts.flatten(0, 1)

    def __torch_function__(self, run: Any, _: Any, args: Any = (), keys: Any = None) -> Any:
        found = run(*args, **keys or {})
        is_top_k = run in (torch.topk, torch.Tensor.topk)
        if not is_top_k or args[0].shape != (len(self._experts), self._n_experts):
            return found
        chosen = self._experts[:, : found.indices.shape[1]].contiguous()  # not the shared ones
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))

    def route(self, run: Any, *args: Any, **keys: Any) -> Any:
        with self:
            return run(*args, **keys)


class _Block(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, later: Later, config: Any, hidden: Tensor, *tensors: Tensor) -> Tensor:
        ctx.later, ctx.config, ctx.dtype = later, config, hidden.dtype
        ctx.save_for_backward(*tensors)
        return hidden.new_empty_strided(hidden.shape, (0, 0, 0)).fill_(0)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, experts, places, *parameters = ctx.saved_tensors
        with contextlib.ExitStack() as hooks:
            if experts is not None:
                padded = _pad(experts, places, gradient.shape, torch.int64)
                router: Module = find_router(ctx.later.module)
                route = functools.partial(_Choosing(ctx.config, padded).route, router.forward)
                hooks.enter_context(replaced(router, "forward", route))
            inputs = _pad(rows, places, gradient.shape, ctx.dtype)
            of_inputs, *others = ctx.later.differentiate(inputs, parameters, lambda _: gradient)
        return None, None, of_inputs, None, None, None, *others


class _Substitute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        return _pad(rows, places, hidden.shape, hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None, None


@contextlib.contextmanager
def replaced(module: Module, name: str, value: object) -> Iterator[None]:
    own = module.__dict__
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextlib.contextmanager
def replaying(parts: Parts, recording: Recording) -> Iterator[None]:
    """Meanwhile, a call of the model brings the recorded activations to its head."""

    def skip(index: int, block: Module, run: Any, hidden: Tensor, *args: Any, **keys: Any) -> Any:
        later = Later(block, lambda inputs: run(inputs, *args, **keys), hidden.device.type)
        kept = recording.inputs[index], recording.experts[index], recording.places
        return _Block.apply(later, parts.config, hidden, *kept, *later.trainable.values())

    def norm(hidden: Tensor) -> Tensor:
        return run_norm(_Substitute.apply(hidden, recording.inputs[-1], recording.places))

    run_norm = parts.final_norm.forward
    with contextlib.ExitStack() as changes:
        changes.enter_context(replaced(parts.final_norm, "forward", norm))
        if parts.exact_rotary is not None:
            rotary = parts.exact_rotary.to(recording.places.device)
            changes.enter_context(replaced(parts.stack.rotary_emb, "forward", rotary))
        for index, block in enumerate(parts.blocks):
            forward = functools.partial(skip, index, block, block.forward)
            changes.enter_context(replaced(block, "forward", forward))
            changes.enter_context(replaced(block, "gradient_checkpointing", False))
        yield
