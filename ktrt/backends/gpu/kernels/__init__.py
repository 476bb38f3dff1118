"""`Kernels` in Triton."""

from ktrt.backends.gpu.kernels.attention import attend, index_scores
from ktrt.backends.gpu.kernels.inputs import round_inputs
from ktrt.backends.gpu.kernels.marlin import multiply
from ktrt.backends.gpu.kernels.recurrent import conv_silu, delta_rule
from ktrt.backends.gpu.kernels.streams import sinkhorn

__all__ = [
    "attend",
    "conv_silu",
    "delta_rule",
    "index_scores",
    "multiply",
    "round_inputs",
    "sinkhorn",
]
