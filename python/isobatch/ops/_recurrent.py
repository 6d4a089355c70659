"""The causal convolution, the selective scan and the gated delta rule."""

from isobatch._frameworks import Array
from isobatch._library import make
from isobatch.ops import _structs
from isobatch.ops._call import Batch, Call, positive
from isobatch.ops._state import ConvState, DeltaState, ScanState, state_struct


def limit_pair(dt_limit: tuple[float, float] | None) -> tuple[float, float] | None:
    if dt_limit is None:
        return None
    least, most = dt_limit
    if least == most == 0:
        raise ValueError("dt_limit is (0, 0), which would stop every step")
    return least, most


def conv(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    silu: bool = False,
    batch: Batch | None = None,
    state: ConvState | None = None,
    out: Array = None,
) -> Array:
    """A causal depthwise convolution of x, [tokens, channels].

    weight is [channels, width], the newest tap last. It and bias are float32. Without a state every
    sequence starts afresh.
    """
    call = Call("x", x)
    inputs = call.read("x", x, [None, None])
    n_channels = inputs.shape[1]
    taps = call.read("weight", weight, [n_channels, None], "float32")
    sizes = dict(n_channels=n_channels, width=taps.shape[1])
    out, outputs = call.output("out", out, inputs.shape, inputs.dtype)
    arguments = make(
        _structs.Conv,
        **sizes,
        weight=call.address("weight", taps),
        bias=call.floats("bias", bias, n_channels),
        silu=silu,
        x=call.rows("x", inputs),
        y=call.rows("out", outputs),
        state=state_struct(call, state, ConvState, sizes),
    )
    call.run_batch("conv_run", batch, arguments)
    return out


def scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array = None,
    z: Array = None,
    *,
    dt_bias: Array = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    batch: Batch | None = None,
    state: ScanState | None = None,
    out: Array = None,
) -> Array:
    """Mamba2's selective scan.

    x and z are [tokens, heads, head_width], dt is [tokens, heads], and b and c are
    [tokens, groups, state_width]. a (negative), d and dt_bias are [heads] of float32. Without a
    state every sequence starts afresh.
    """
    call = Call("x", x)
    inputs = call.read("x", x, [None, None, None])
    n_tokens, n_heads, head_width = inputs.shape
    grouped = call.read("b", b, [n_tokens, None, None])
    _, n_groups, state_width = grouped.shape
    sizes = dict(n_heads=n_heads, head_width=head_width, state_width=state_width, n_groups=n_groups)
    out, outputs = call.output("out", out, inputs.shape, inputs.dtype)
    arguments = make(
        _structs.Scan,
        **sizes,
        a=call.floats("a", a, n_heads),
        d=call.floats("d", d, n_heads),
        dt_bias=call.floats("dt_bias", dt_bias, n_heads),
        dt_softplus=dt_softplus,
        dt_limit=limit_pair(dt_limit),
        x=call.rows("x", inputs),
        dt=call.read_rows("dt", dt, [n_tokens, n_heads]),
        b=call.rows("b", grouped),
        c=call.read_rows("c", c, grouped.shape),
        z=None if z is None else call.read_rows("z", z, inputs.shape),
        y=call.rows("out", outputs),
        state=state_struct(call, state, ScanState, sizes),
    )
    call.run_batch("scan_run", batch, arguments)
    return out


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    a: Array = None,
    dt_bias: Array = None,
    beta_sigmoid: bool = False,
    batch: Batch | None = None,
    state: DeltaState | None = None,
    out: Array = None,
) -> Array:
    """The gated delta rule of Gated DeltaNet and Qwen3.5.

    q and k are [tokens, key heads, key_width], v is [tokens, value heads, value_width], and g (the
    decay's logarithm) and beta are [tokens, value heads]. With a (negative) and dt_bias, which are
    [value heads] of float32, g first becomes a * softplus(g + dt_bias). Without a state every
    sequence starts afresh.
    """
    call = Call("v", v)
    values = call.read("v", v, [None, None, None])
    n_tokens, n_heads, value_width = values.shape
    keys = call.read("k", k, [n_tokens, None, None])
    sizes = dict(
        n_key_heads=keys.shape[1],
        n_value_heads=n_heads,
        key_width=keys.shape[2],
        value_width=value_width,
    )
    out, outputs = call.output("out", out, values.shape, values.dtype)
    arguments = make(
        _structs.Delta,
        **sizes,
        scale=positive("scale", scale),
        l2_norm=l2_norm,
        beta_sigmoid=beta_sigmoid,
        a=call.floats("a", a, n_heads),
        dt_bias=call.floats("dt_bias", dt_bias, n_heads),
        q=call.read_rows("q", q, keys.shape),
        k=call.rows("k", keys),
        v=call.rows("v", values),
        g=call.read_rows("g", g, [n_tokens, n_heads]),
        beta=call.read_rows("beta", beta, [n_tokens, n_heads]),
        y=call.rows("out", outputs),
        state=state_struct(call, state, DeltaState, sizes),
    )
    call.run_batch("delta_run", batch, arguments)
    return out
