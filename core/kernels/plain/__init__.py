"""The kernels in plain torch: the CPU path, the fallback without Triton, and the tests' oracle."""

from tplocal.core.kernels.plain.attention import attend, rotate_and_store
from tplocal.core.kernels.plain.delta_net import delta_net
from tplocal.core.kernels.plain.draw import draw
from tplocal.core.kernels.plain.pointwise import activate, add_norm
from tplocal.core.kernels.plain.products import (
    gated_linear,
    linear,
    mix_experts,
    mix_packed_experts,
    packed_linear,
    route,
)

__all__ = [
    "activate",
    "add_norm",
    "attend",
    "delta_net",
    "draw",
    "gated_linear",
    "linear",
    "mix_experts",
    "mix_packed_experts",
    "packed_linear",
    "rotate_and_store",
    "route",
]
