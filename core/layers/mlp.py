"""The MLP channel mixer, over this rank's channels."""

from torch import Tensor

from tplocal.core.families.description import Mlp
from tplocal.core.layers.linear import build_linear
from tplocal.core.layers.parts import Parts


class MlpMixer:
    def __init__(self, parts: Parts, mlp: Mlp) -> None:
        self._kernels = parts.kernels
        self._activation = mlp.activation
        self._up = build_linear(parts, "up", mlp.up)
        self._down = build_linear(parts, "down", mlp.down)

    def __call__(self, x: Tensor) -> Tensor:
        """This rank's partial sum."""
        return self._down(self._kernels.gate(self._up(x), self._activation))
