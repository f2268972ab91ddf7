"""What a layer is built from."""

from dataclasses import dataclass, replace

from torch import Tensor

from tplocal.core.engine.group import Group
from tplocal.core.families.description import Norm
from tplocal.core.kernels.interface import Kernels, NormWeights


@dataclass(frozen=True)
class Parts:
    weights: dict[str, Tensor]  # by prefix and role, as families/weights.py names them
    kernels: Kernels
    group: Group
    prefix: str = ""

    def under(self, prefix: str) -> "Parts":
        return replace(self, prefix=prefix)

    def weight(self, role: str) -> Tensor:
        return self.weights[self.prefix + role]

    def norm(self, role: str, norm: Norm) -> NormWeights:
        return NormWeights(
            self.weight(f"{role}.scale"), norm.eps, self.weight(f"{role}.bias") if norm.centred else None
        )
