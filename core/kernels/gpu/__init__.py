"""The kernels for a GPU: in Triton, or in CUDA C where their speed hangs on the layout of registers.

A value that changes from step to step is never a compile-time constant and is listed under
`do_not_specialize`, so that every kernel is compiled during the warm-up and none during a request.
"""

from tplocal.core.kernels.gpu.attention import attend
from tplocal.core.kernels.gpu.delta_net import delta_net
from tplocal.core.kernels.gpu.draw import draw
from tplocal.core.kernels.gpu.experts import mix_experts
from tplocal.core.kernels.gpu.linear import gated_linear, linear
from tplocal.core.kernels.gpu.pointwise import activate, add_norm
from tplocal.core.kernels.gpu.quant_gemm import packed_linear
from tplocal.core.kernels.gpu.quant_moe import mix_packed_experts
from tplocal.core.kernels.gpu.rotary import rotate_and_store
from tplocal.core.kernels.gpu.routing import route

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
