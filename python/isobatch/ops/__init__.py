"""The kernels of ops.h on DLPack arrays, without copies and on the caller's CUDA stream.

Each gives a sequence the bits it would get alone. The first axis of every buffer is its tokens. An
output is `out`, or else a new array of the first argument's kind. JAX arrays work outside `jit`.
"""

from isobatch.ops._attention import AttentionPlan, cache_append
from isobatch.ops._call import Batch
from isobatch.ops._modules import Mamba2Mixer, Matmul
from isobatch.ops._recurrent import conv, delta_rule, scan
from isobatch.ops._rows import gated_norm, log_softmax, rms_norm
from isobatch.ops._state import ConvState, DeltaState, Mamba2State, ScanState

__all__ = [
    "AttentionPlan",
    "Batch",
    "ConvState",
    "DeltaState",
    "Mamba2Mixer",
    "Mamba2State",
    "Matmul",
    "ScanState",
    "cache_append",
    "conv",
    "delta_rule",
    "gated_norm",
    "log_softmax",
    "rms_norm",
    "scan",
]
