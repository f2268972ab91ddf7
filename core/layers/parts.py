"""What a layer is built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from tplocal.core.engine.arena import Weights
from tplocal.core.engine.group import Group
from tplocal.core.families.description import Norm
from tplocal.core.kernels.interface import Kernels, NormWeights, PackedMatrix


@dataclass(frozen=True)
class Parts:
    weights: Weights
    kernels: Kernels
    group: Group
    prefix: str = ""

    def under(self, prefix: str) -> "Parts":
        return replace(self, prefix=prefix)

    def weight(self, role: str) -> Tensor:
        return self.weights.tensors[self.prefix + role]

    def matrix(self, role: str) -> PackedMatrix:
        return self.weights.matrices[self.prefix + role]

    def norm(self, role: str, norm: Norm) -> NormWeights:
        bias = self.weight(f"{role}.bias") if norm.centred else None
        return NormWeights(self.weight(f"{role}.scale"), norm.eps, bias, norm.offset)

    def normaliser(self, role: str, norm: Norm | None) -> Callable[[Tensor], Tensor]:
        """Without a norm, the identity."""
        return partial(self.kernels.add_norm, update=None, norm=self.norm(role, norm)) if norm else lambda x: x
