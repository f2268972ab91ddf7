"""Linear layers, one class for each kind of storage."""

from collections.abc import Callable

from torch import Tensor

from tplocal.core.families.description import Dense, Linear
from tplocal.core.layers.parts import Parts

Product = Callable[[Tensor], Tensor]


class DenseProduct:
    def __init__(self, parts: Parts, role: str, bias: Tensor | None) -> None:
        self._kernels = parts.kernels
        self._weight = parts.weight(f"{role}.weight")
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._weight, self._bias)


_PRODUCTS = {Dense: DenseProduct}


def build_linear(parts: Parts, role: str, linear: Linear) -> Product:
    """A layer cut along its inputs gives a partial sum, which the caller must all-reduce."""
    partial_sum = any(part.cut and part.cut.axis == 1 for part in linear.projections)
    adds_bias = linear.bias and (parts.group.rank == 0 or not partial_sum)
    return _PRODUCTS[type(linear.storage)](parts, role, parts.weight(f"{role}.bias") if adds_bias else None)
