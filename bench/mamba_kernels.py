"""mamba_ssm's Triton kernels. Its source must be importable; its extensions are not needed."""

import importlib
import importlib.util
import sys
from types import ModuleType

from torch import Tensor

CHUNKS = (64, 128, 256)


def import_peer(module: str) -> ModuleType:
    """Skips the package's __init__, which asks for the compiled extensions."""
    if "mamba_ssm" not in sys.modules:
        spec = importlib.util.find_spec("mamba_ssm")
        if spec is None:
            raise SystemExit("mamba_ssm is not importable: put its source on PYTHONPATH")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"mamba_ssm.ops.triton.{module}")


def scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, chunk: int
) -> Tensor:
    """Of a batch of equal sequences. Their final states are written too."""
    y, _ = import_peer("ssd_combined").mamba_chunk_scan_combined(
        x, dt, a, b, c, chunk, d, dt_bias=dt_bias, dt_softplus=True, return_final_states=True
    )
    return y


def update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt_bias: Tensor,
) -> Tensor:
    dt, d, dt_bias = (t[..., None].expand(*t.shape, x.shape[-1]) for t in (dt, d, dt_bias))
    a = a[:, None, None].expand(state.shape[1:])
    return import_peer("selective_state_update").selective_state_update(
        state, x, dt, a, b, c, d, dt_bias=dt_bias, dt_softplus=True
    )
