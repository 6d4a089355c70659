"""The kernels that take each row by itself."""

from isobatch._frameworks import Array
from isobatch._library import make
from isobatch.ops import _structs
from isobatch.ops._call import Batch, Call, positive


def rms_norm(
    x: Array, weight: Array, *, epsilon: float = 1e-5, batch: Batch | None = None, out: Array = None
) -> Array:
    """weight * x / sqrt(mean(x^2) + epsilon). x is [tokens, width], and weight is float32."""
    call = Call("x", x)
    inputs = call.read("x", x, [None, None])
    out, outputs = call.output("out", out, inputs.shape, inputs.dtype)
    norm = make(
        _structs.RmsNorm,
        width=inputs.shape[1],
        epsilon=positive("epsilon", epsilon),
        weight=call.floats("weight", weight, inputs.shape[1]),
        x=call.rows("x", inputs),
        y=call.rows("out", outputs),
    )
    call.run_batch("rms_norm_run", batch, norm)
    return out


def gated_norm(
    x: Array,
    weight: Array,
    z: Array = None,
    *,
    n_groups: int = 1,
    by_head: bool = False,
    epsilon: float = 1e-5,
    batch: Batch | None = None,
    out: Array = None,
) -> Array:
    """`rms_norm` of x * silu(z), with the mean taken over each of a row's `n_groups` parts.

    `by_head` is Gated DeltaNet's form: it norms x before the gate, and weight is one part's.
    """
    call = Call("x", x)
    inputs = call.read("x", x, [None, None])
    out, outputs = call.output("out", out, inputs.shape, inputs.dtype)
    n_sharing = max(n_groups, 1) if by_head else 1
    norm = make(
        _structs.GatedNorm,
        width=inputs.shape[1],
        n_groups=n_groups,
        epsilon=positive("epsilon", epsilon),
        by_head=by_head,
        weight=call.floats("weight", weight, inputs.shape[1] // n_sharing),
        x=call.rows("x", inputs),
        z=None if z is None else call.read_rows("z", z, inputs.shape),
        y=call.rows("out", outputs),
    )
    call.run_batch("gated_norm_run", batch, norm)
    return out


def log_softmax(x: Array, *, batch: Batch | None = None, out: Array = None) -> Array:
    """Of each row of [tokens, width], as the engine computes it. A new output is float32."""
    call = Call("x", x)
    inputs = call.read("x", x, [None, None])
    out, outputs = call.output("out", out, inputs.shape, "float32")
    softmax = make(
        _structs.LogSoftmax,
        width=inputs.shape[1],
        x=call.rows("x", inputs),
        y=call.rows("out", outputs),
    )
    call.run_batch("log_softmax_run", batch, softmax)
    return out
