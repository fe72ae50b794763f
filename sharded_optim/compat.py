"""Other libraries' optimizers, by their constructors and state dicts, on our kernels.

Like the originals they leave gradients to the caller and do not communicate, unless they are
given a `sharding=` or DTensor parameters.
"""

from sharded_optim.optimizers.compat.cerebras import CerebrasAdam, CerebrasAdamW
from sharded_optim.optimizers.compat.npu import NpuFusedLamb
from sharded_optim.optimizers.compat.transformer_engine import FusedAdam

__all__ = ["CerebrasAdam", "CerebrasAdamW", "FusedAdam", "NpuFusedLamb"]
