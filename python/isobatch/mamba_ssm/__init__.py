"""In place of mamba_ssm's Mamba2 and its kernels, forward only. On a GPU they run in bfloat16."""

from isobatch.mamba_ssm._module import Mamba2
from isobatch.mamba_ssm._scan import mamba_chunk_scan_combined, selective_state_update

__all__ = ["Mamba2", "mamba_chunk_scan_combined", "selective_state_update"]
