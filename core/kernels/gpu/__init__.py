"""The kernels in Triton.

A value that changes from step to step is never a compile-time constant and is listed under
`do_not_specialize`, so that every kernel is compiled during the warm-up and none during a request.
"""

from tplocal.core.kernels.gpu.attention import attend
from tplocal.core.kernels.gpu.linear import linear
from tplocal.core.kernels.gpu.pointwise import add_norm, gate
from tplocal.core.kernels.gpu.rotary import rotate_and_store

__all__ = ["add_norm", "attend", "gate", "linear", "rotate_and_store"]
